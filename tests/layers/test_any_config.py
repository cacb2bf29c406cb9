"""Stock configs, drawn at random, against their accelerated forms."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from praxis import layers
from praxis.layers import attentions, grouped_query_attention, multi_query_attention
from praxis.pax_fiddle import Config

from tests.helpers.models import SEGMENTS, assert_matches_stock, stack
from tests.helpers.numerics import normal

BATCH, LENGTH, SOURCE, WIDTH = 2, 11, 7, 16
POSITIONS = np.array([[0, 1, 2, 3, 0, 1, 2, 3, 4, 0, 0], range(11)])
flag, one_of = st.booleans(), lambda *values: st.sampled_from(values)

ATTENTIONS = st.one_of(
    st.builds(
        Config,
        st.just(layers.DotProductAttention),
        combine_qkv=flag,
        use_bias=flag,
        internal_enable_per_dim_scale=flag,
        scale_query_by_dim_per_head=flag,
        scale_logits_by_head_dims=flag,
        atten_logit_cap=one_of(0.0, 2.0),
        use_rotary_position_emb=flag,
        ln_tpl=st.none() | st.builds(Config, st.just(layers.RmsNorm)),
        attention_extra_logit=one_of(None, 0.0, 1.5),
        relative_bias_tpl=st.none()
        | st.builds(Config, st.just(layers.RelativeBias), bidirectional=flag),
        output_proj_use_nhd_shape=flag,
        zero_fully_masked=flag,
    ),
    st.builds(
        Config,
        st.just(multi_query_attention.MultiQueryDotProductAttention),
        num_kv_heads=one_of(1, 2, 4),
        use_bias=flag,
        atten_logit_cap=one_of(0.0, 2.0),
        use_rotary_position_emb=flag,
        attention_extra_logit=one_of(None, 0.0),
    ),
    st.builds(
        Config,
        st.just(grouped_query_attention.GroupedQueryAttention),
        num_kv_heads=one_of(1, 2),
        use_bias=flag,
        atten_temp=one_of(1.0, 0.5),
        atten_logit_cap=one_of(0.0, 2.0),
        rope_min_max_timescales=one_of(None, (1, 100)),
    ),
)
NORMS = st.one_of(
    st.builds(
        Config,
        st.just(layers.LayerNorm),
        direct_scale=flag,
        use_bias=flag,
        epsilon=one_of(1e-6, 0.1),
    ),
    st.builds(Config, st.just(layers.RmsNorm), direct_scale=flag),
)
ACTIVATIONS = st.builds(
    Config, one_of(layers.GELU, layers.ReLU, layers.SiLU, layers.SquaredReLU)
) | st.builds(Config, st.just(layers.GELU), approximate=st.just(False))
MLPS = st.builds(
    Config,
    st.just(layers.TransformerFeedForward),
    ln_tpl=NORMS,
    activation_tpl=ACTIVATIONS,
    use_gated_activation=flag,
    has_bias=flag,
    apply_padding_first=flag,
    residual_weight=one_of(1.0, 0.5),
)
LAYERS = st.builds(
    Config,
    st.just(layers.Transformer),
    ln_tpl=NORMS,
    tr_atten_tpl=ATTENTIONS,
    tr_fflayer_tpl=MLPS,
    norm_policy=one_of("pre", "primer_hybrid", "post", "post_skip"),
)


@pytest.mark.parametrize("part", [0, 1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.wide_after(1)
def test_a_stack_agrees_in_variables_outputs_and_gradients(part):
    @settings(
        max_examples=7,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(LAYERS, flag, one_of("padded", "packed", "cross"))
    def check(layer, causal, kind):
        config = stack(
            layer,
            mask_self_attention=causal,
            packed_input=kind == "packed",
            use_cross_attention=kind == "cross",
        )
        inputs = {"segment_pos": POSITIONS}
        if kind == "packed":
            inputs["segment_mask"] = attentions.segment_mask(SEGMENTS)
        if kind == "cross":  # the second example's source is all padding
            layer.cross_atten_tpl = Config(layers.DotProductAttention)
            inputs |= {
                "cross_inputs": normal(1, BATCH, SOURCE, WIDTH),
                "cross_paddings": np.float32(np.arange(SOURCE) >= np.array([[5], [0]])),
            }
        norm = "norm_backward" if layer.norm_policy.startswith("post") else "add_norm_backward"
        kernels = ["attention_backward", norm, "activation_backward"]
        assert_matches_stock(
            config,
            normal(0, BATCH, LENGTH, WIDTH),
            np.float32(SEGMENTS == 0),
            kernels=kernels,
            tolerance=1e-4,
            **inputs,
        )

    seed(part)(check)()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16], ids=["f32", "bf16"])
@pytest.mark.parametrize("fprop_dtype", [jnp.float32, jnp.bfloat16], ids=["f32", "bf16"])
@pytest.mark.wide_after(1)
def test_weight_and_activation_dtypes(dtype, fprop_dtype):
    config = stack(
        Config(layers.Transformer), mask_self_attention=True, dtype=dtype, fprop_dtype=fprop_dtype
    )
    config.transformer_layer_params_tpl.tr_fflayer_tpl.activation_tpl = Config(layers.GELU)
    x, paddings = (
        normal(0, BATCH, LENGTH, WIDTH, dtype=fprop_dtype),
        (SEGMENTS == 0).astype(fprop_dtype),
    )
    exact = dtype == fprop_dtype == jnp.float32
    assert_matches_stock(
        config, x, paddings, kernels=["attention_backward"], tolerance=2e-5 if exact else 0.08
    )
