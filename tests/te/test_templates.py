import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util
from praxis import base_layer
from praxis.pax_fiddle import Config

from examples import te_encoder
from te_praxis import te
from tests.helpers.meshes import mesh_of, shapes
from tests.helpers.models import assert_same_results, context, initial_variables, perturbed, step
from tests.helpers.numerics import assert_close, float64, native_calls, normal
from tests.helpers.toy_recipe import BlockScaling
from tests.te import reference

X, SOURCE = normal(0, 2, 12, 16), normal(1, 2, 7, 16)
MASK, CROSS_MASK = (
    np.broadcast_to(np.arange(n) >= np.array([n, 5])[:, None, None, None], (2, 1, 12, n))
    for n in (12, 7)
)
NO_DROPOUT = dict.fromkeys(("hidden_dropout", "attention_dropout", "intermediate_dropout"), 0.0)
LORA = {"low_rank_adaptation_dim": 3, "low_rank_adaptation_alpha": 6.0}


def check(config, child, expected, *args, kernels=(), mesh=None, **kwargs):
    """`expected` computes the first result from the variables under `child`/cld."""
    config.name = "template"
    variables = perturbed(initial_variables(config, *args, **kwargs))
    assert list(variables["params"]) == [child] and list(variables["params"][child]) == ["cld"]
    compiled, found = step(config, variables, *args, mesh=mesh, **kwargs)

    def loss(variables):
        y = expected(variables["params"][child]["cld"])
        return jnp.sum(y * np.cos(np.arange(y.size)).reshape(y.shape)), (y, [])

    gradients, values = jax.jit(jax.grad(loss, has_aux=True))(variables)
    assert_same_results(found, (values, gradients), 1e-4)
    assert set(kernels) <= set(native_calls(compiled))
    return compiled


@pytest.mark.parametrize("fields", [{}, {"layernorm_type": "rmsnorm", "zero_centered_gamma": True}])
def test_layer_norm(fields):
    config = Config(te.LayerNorm, epsilon=0.1, **fields)
    check(
        config,
        "layer_norm",
        lambda p: reference.norm(p, X, config, 0.1),
        X,
        kernels=["norm_backward"],
    )


def test_linear_over_two_axes_and_with_lora():
    check(
        Config(te.Linear, out_features=5, axis=(0, 2)),
        "linear",
        lambda p: jnp.einsum("btd,bdo->to", X, p["kernel"]) + p["bias"],
        X,
    )
    config = Config(te.Linear, out_features=5, enable_low_rank_adaptation=True, **LORA)
    check(config, "linear", lambda p: reference.dense(p, X, config), X)


def test_layer_norm_linear():
    config = Config(te.LayerNormLinear, out_features=(2, 5), use_bias=True, depth_scaling=3.0)
    check(
        config,
        "ln_linear",
        lambda p: reference.dense(p, reference.norm(p, X, config), config) / 3,
        X,
        kernels=["norm_backward"],
    )
    assert not initial_variables(config, X)["params"]["ln_linear"]["cld"]["ln_bias"].any()


@pytest.mark.parametrize(
    "activations",
    [("relu",), ("gelu", "linear"), ("linear", "silu"), ("tanh", "relu")],
    ids="_".join,
)
@pytest.mark.wide_after(2)
def test_layer_norm_mlp(activations):
    config = Config(
        te.LayerNormMLP,
        intermediate_dim=9,
        use_bias=True,
        activations=activations,
        enable_low_rank_adaptation=True,
        **LORA,
    )
    check(
        config,
        "ln_mlp",
        lambda p: reference.mlp(p, reference.norm(p, X, config), config, activations),
        X,
        deterministic=True,
        kernels=["activation_backward"],
    )


@pytest.mark.parametrize("bidirectional", [True, False])
def test_relative_position_biases(bidirectional):
    layer = te.RelativePositionBiases(name="table", num_attention_heads=2, max_distance=40)
    with context():
        found, variables = layer.init_with_output(jax.random.PRNGKey(0), 70, 60, bidirectional)
    table = base_layer.maybe_unbox_value(variables)["params"]["relative_position_bias"]["cld"][
        "rel_embedding"
    ]
    np.testing.assert_array_equal(found, reference.relative_bias(table, 70, 60, bidirectional, 40))


def check_stateless(layer, expected, arrays, kernel, **kwargs):
    def gradients(function):
        def loss(xs):
            terms = jnp.sin(function(*xs))
            return terms.sum(), terms

        return jax.jit(jax.grad(loss, has_aux=True))

    with context():
        compiled = (
            gradients(lambda *xs: layer.apply({}, *xs[:-1], bias=xs[-1], **kwargs))
            .lower(arrays)
            .compile()
        )
    assert kernel in native_calls(compiled)
    found, wanted = compiled(arrays), gradients(expected)(arrays)
    assert_close(found, wanted, 2e-5)
    # The terms nearly cancel, so a sum in float32 would be mostly its own rounding.
    assert_close(float64(found[1]).sum(), float64(wanted[1]).sum(), 2e-5)


@pytest.mark.parametrize("kind", te.SoftmaxType)
def test_fused_softmax(kind):
    hidden = MASK | (kind is te.SoftmaxType.SCALED_UPPER_TRIANG_MASKED) & ~np.tri(12, dtype=bool)
    layer = te.FusedSoftmax(name="softmax", scale_factor=0.5, softmax_type=kind)
    arrays = [normal(0, 2, 3, 12, 12), normal(1, 1, 3, 12, 12)]
    check_stateless(
        layer,
        lambda x, bias: jax.nn.softmax(jnp.where(hidden, -jnp.inf, (x + bias) / 2)),
        arrays,
        "softmax_backward",
        mask=MASK,
    )


@pytest.mark.parametrize(
    ("mask_type", "bias_type", "window", "queries"),
    [
        ("causal", None, None, 12),
        ("padding", "pre_scale_bias", None, 12),
        ("no_mask", None, (3, 1), 12),
        ("causal_bottom_right", "post_scale_bias", None, 5),
    ],
)
def test_dot_product_attention_sequence_first(mask_type, bias_type, window, queries):
    layer = te.DotProductAttention(
        name="core",
        head_dim=4,
        num_attention_heads=4,
        num_gqa_groups=2,
        attn_mask_type=mask_type,
        attn_bias_type=bias_type,
        window_size=window,
    )
    arrays = [
        normal(0, queries, 2, 4, 4),
        normal(1, 12, 2, 2, 4),
        normal(2, 12, 2, 2, 4),
        normal(3, 1, 4, queries, 12),
    ]

    def expected(*xs):
        return reference.attend(
            *(x.swapaxes(0, 1) for x in xs[:3]),
            mask_type,
            MASK,
            xs[3],
            0.5,
            bias_type == "pre_scale_bias",
            window,
        ).swapaxes(0, 1)

    check_stateless(layer, expected, arrays, "attention_bias_gradient", mask=MASK)


def test_packed_layouts_are_only_layouts():
    qkv = normal(0, 2, 12, 3, 2, 4)
    inputs = {
        "bs3hd": [qkv],
        "bshd_bs2hd": [qkv[:, :, 0], qkv[:, :, 1:]],
        "bshd_bshd_bshd": jnp.unstack(qkv, axis=2),
    }
    with context():
        found = [
            te.DotProductAttention(
                name="core",
                head_dim=4,
                num_attention_heads=2,
                qkv_layout=n,
                transpose_batch_sequence=False,
            ).apply({}, *xs)
            for n, xs in inputs.items()
        ]
    assert_close(found[:2], found[1:], 0)


@pytest.mark.parametrize(
    ("fields", "cross"),
    [
        ({"use_bias": True}, False),
        (
            {
                "fuse_qkv_params": False,
                "num_gqa_groups": 1,
                "scale_attn_logits": True,
                "low_rank_adaptation_scope": "qkv_proj",
                **LORA,
            },
            False,
        ),
        (
            {
                "input_layernorm": False,
                "attn_mask_type": "padding",
                "enable_rotary_pos_emb": True,
                "rotary_pos_emb_group_method": "alternate",
            },
            True,
        ),
    ],
)
def test_multi_head_attention_sequence_first(fields, cross):
    config, x = (
        Config(te.MultiHeadAttention, head_dim=6, num_attention_heads=2, **fields),
        X.swapaxes(0, 1),
    )
    source, mask = (SOURCE, CROSS_MASK) if cross else (None, MASK)

    def expected(p):
        return reference.attention(p, X, source, config, 6, config.attn_mask_type, mask, None)[
            0
        ].swapaxes(0, 1)

    check(
        config,
        "multi_head_attn",
        expected,
        x,
        SOURCE.swapaxes(0, 1) if cross else x,
        mask,
        kernels=["attention_backward"],
    )


def layer(**fields):
    return Config(
        te.TransformerLayer,
        name="layer",
        hidden_size=16,
        mlp_hidden_size=24,
        num_attention_heads=4,
        **NO_DROPOUT,
        **fields,
    )


DECODER = {"layer_type": te.TransformerLayerType.DECODER}
MODERN = {
    "num_gqa_groups": 2,
    "enable_rotary_pos_emb": True,
    "mlp_activations": ("silu", "linear"),
    "layernorm_type": "rmsnorm",
    "enable_relative_embedding": False,
}


def check_layer(config, **options):
    encoded = SOURCE if config.layer_type is DECODER["layer_type"] else None
    kernels = ["attention_backward", "norm_backward", "activation_backward"]
    return check(
        config,
        "transformerlayer",
        lambda p: reference.layer(p, X, encoded, config, MASK, CROSS_MASK),
        X,
        encoded,
        MASK,
        CROSS_MASK,
        kernels=kernels,
        **options,
    )


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {
            **DECODER,
            "use_bias": True,
            "low_rank_adaptation_scope": "all",
            **LORA,
            "apply_residual_connection_post_layernorm": True,
        },
        {
            **MODERN,
            "output_layernorm": True,
            "self_attn_mask_type": "padding_causal",
            "window_size": (8, 0),
        },
    ],
    ids=["defaults", "decoder", "modern"],
)
def test_transformer_layer(fields):
    check_layer(layer(**fields))


@pytest.mark.parametrize("tp", [2, 4])
@pytest.mark.wide_after(1)
def test_sequence_parallelism_with_gqa_and_rope(tp):
    config = layer(
        **MODERN,
        enable_sequence_parallel=True,
        ici_mesh_shape=[2, tp],
        mesh_axis_names=["fsdp", "tp"],
    )
    with te.fp8_autocast(mesh_resource=te.MeshResource(fsdp_resource="fsdp", tp_resource="tp")):
        compiled = check_layer(config, mesh=mesh_of(fsdp=2, tp=tp))
    assert (1, 12 // tp, 16) in shapes(compiled, "reduce-scatter") and (1, 12, 16) not in shapes(
        compiled, "all-reduce"
    )


@pytest.mark.parametrize("recipe", [None, BlockScaling(bits=23)], ids=["plain", "quantized"])
@pytest.mark.wide_after(1)
def test_overlap_and_a_new_recipe_reach_these_templates_too(recipe):
    config = layer(**MODERN, overlap=True, ici_mesh_shape=[2, 2], mesh_axis_names=["fsdp", "tp"])
    resource = te.MeshResource(fsdp_resource="fsdp", tp_resource="tp")
    with te.fp8_autocast(recipe is not None, recipe, resource):
        compiled = check_layer(config, mesh=mesh_of(fsdp=2, tp=2))
    assert shapes(compiled, "collective-permute") and not shapes(compiled, "reduce-scatter")
    assert ("round-nearest-even" in compiled.as_text()) == (recipe is not None)


def test_variable_paths_shapes_and_axes():
    with (
        te.fp8_autocast(mesh_resource=te.MeshResource(tp_resource="tp", fsdp_resource="fsdp")),
        context(),
    ):
        config = layer(
            **DECODER, use_bias=True, ici_mesh_shape=[1, 1], mesh_axis_names=["fsdp", "tp"]
        )
        hparams = base_layer.instantiate(config).abstract_init_with_metadata(X, SOURCE)
        assert dict(te.extend_logical_axis_rules([("mine", "tp")])).items() >= {
            ("mine", "tp"),
            (te.BATCH_AXES, "fsdp"),
            (te.SEQLEN_TP_AXES, "tp"),
        }
        with pytest.raises(ValueError, match="nvte_head gives 'fsdp'"):
            te.extend_logical_axis_rules([(te.HEAD_AXES, "fsdp")])
    flat = traverse_util.flatten_dict(hparams["params"]["transformerlayer"]["cld"], sep="/")
    found = {
        name: (
            h.shape,
            "".join(axes[0][0] if axes else "_" for axes in h.tensor_split_dims_mapping),
        )
        for name, h in flat.items()
    }
    assert (
        len(found) == 21
        and found.items()
        >= {
            "self_attention/qkv/kernel": ([16, 3, 16], "f_t"),
            "self_attention/qkv/ln_bias": ([16], "_"),
            "self_attention/out/kernel": ([16, 16], "tf"),
            "encoder_decoder_attention/query/scale": ([16], "_"),
            "encoder_decoder_attention/kv/bias": ([2, 16], "_t"),
            "mlp/wi_kernel": ([16, 1, 24], "f_t"),
            "mlp/wo_bias": ([16], "_"),
            "relpos_bias/rel_embedding": ([4, 32], "__"),
        }.items()
    )


def test_decoding_equals_the_full_pass():
    config = layer(**DECODER, num_gqa_groups=2, enable_rotary_pos_emb=True)
    model, options = (
        base_layer.instantiate(config),
        {"deterministic": True, "decode": True, "max_decode_length": 12, "mutable": ["cache"]},
    )
    variables = perturbed(initial_variables(config, X, SOURCE, deterministic=True))
    with context():
        run = jax.jit(
            lambda cache, x, mask: model.apply(variables | cache, x, SOURCE, None, mask, **options)
        )
        full, cache = run({}, X, CROSS_MASK)
        for position in range(12):
            found, cache = run(cache, X[:, position, None], CROSS_MASK[:, :, :1])
            assert_close(found[:, 0], full[:, position], 2e-5)


def test_dropout_shares_its_mask_along_the_dimensions_given():
    config = Config(
        te.LayerNormMLP,
        name="mlp",
        intermediate_dim=16,
        activations=("linear",),
        intermediate_dropout_rate=0.5,
        intermediate_hidden_dropout_dims=(1,),
    )
    variables = initial_variables(config, X, deterministic=True)
    variables["params"]["ln_mlp"]["cld"]["wo_kernel"] = np.eye(16, dtype=np.float32)
    with context():
        dropped, whole = (
            base_layer.instantiate(config).apply(
                variables, X, flag, rngs={"dropout": jax.random.PRNGKey(0)}
            )[0]
            for flag in (False, True)
        )
    kept = dropped != 0
    assert (kept == kept[:, :1]).all() and 0.2 < kept.mean() < 0.8
    assert_close(dropped, 2 * whole * kept, 1e-6)


def test_fp8_autocast_applies_its_recipe_and_restores_the_outer_one():
    config = layer(**MODERN)
    exact = step(config, initial_variables(config, X, deterministic=True), X, deterministic=True)[
        1
    ][0]
    with te.fp8_autocast(
        enabled=True, fp8_recipe=te.DelayedScaling(amax_history_len=4, fp8_format=te.Format.E4M3)
    ):
        with te.fp8_autocast(enabled=False):
            assert "fp8" not in str(
                jax.tree.structure(initial_variables(config, X, deterministic=True))
            )
        compiled, (values, gradients) = step(
            config, initial_variables(config, X, deterministic=True), X, deterministic=True
        )
    assert (
        "cast" in native_calls(compiled)
        and gradients["params"]["transformerlayer"]["cld"]["mlp"]["te_fp8_state"][
            "wo_gradient"
        ].any()
    )
    assert_close(values, exact, 0.1)


@pytest.mark.wide
def test_the_example_reaches_the_same_loss_with_and_without_sequence_parallelism():
    plain, parallel = (te_encoder.train(flag, steps=30) for flag in (False, True))
    np.testing.assert_allclose(parallel, plain, rtol=1e-3)
    assert plain[-1] < plain[0] / 3
