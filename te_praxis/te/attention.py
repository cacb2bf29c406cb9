"""The attention templates. In masks, True hides a key."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from praxis.base_layer import WeightInit

from te_praxis import ops
from te_praxis.layers.attention_core import with_a_head_for_each_shard
from te_praxis.parallel import mesh as meshes
from te_praxis.te import functions
from te_praxis.te import resources as axes
from te_praxis.te.base import LogicalAxes, Site, TransformerEngineBaseLayer
from te_praxis.te.enums import AttnBiasType, AttnMaskType, QKVLayout, member
from te_praxis.te.functions import Dense, Norm

_LORA_PARTS = ("qkv_proj", "output_proj", "mlp")


def swapped(x: Any, sequence_first: bool) -> Any:
    return jnp.swapaxes(x, 0, 1) if sequence_first and x is not None else x


def relative_bias(
    site: Site, layer: Any, init: Any, queries: int, keys: int, bidirectional: bool
) -> jax.Array:
    """T5's: exact buckets for near tokens, and logarithmic ones up to `max_distance`."""
    buckets, behind = layer.num_buckets, np.arange(queries)[:, None] - np.arange(keys)
    table = site.weight(
        "rel_embedding", (layer.num_attention_heads, buckets), init, layer.embedding_axes
    )
    buckets //= 1 + bidirectional
    distance, exact = np.abs(behind) if bidirectional else np.maximum(behind, 0), buckets // 2
    ratio = np.maximum(distance, 1).astype(np.float32) / exact + np.finfo(np.float32).eps
    far = exact + (np.log(ratio) / np.log(layer.max_distance / exact) * (buckets - exact)).astype(
        int
    )
    index = np.where(
        distance < exact, distance, np.minimum(far, buckets - 1)
    ) + bidirectional * buckets * (behind < 0)
    return table.astype(jnp.float32)[None, :, index].astype(table.dtype)


def embedding_init(layer: Any) -> WeightInit:
    return layer.embedding_init or WeightInit.Gaussian(
        (layer.num_attention_heads * layer.num_buckets) ** -0.5
    )


class RelativePositionBiases(TransformerEngineBaseLayer):
    """Returns [1, heads, q_seqlen, k_seqlen]."""

    num_buckets: int = 32
    max_distance: int = 128
    num_attention_heads: int = 64
    embedding_init: WeightInit | None = None
    embedding_axes: LogicalAxes = ()

    def __call__(self, q_seqlen: int, k_seqlen: int, bidirectional: bool = True) -> jax.Array:
        return relative_bias(
            self.site("relative_position_bias"),
            self,
            embedding_init(self),
            q_seqlen,
            k_seqlen,
            bidirectional,
        )


@dataclasses.dataclass(frozen=True)
class Core:
    """Attention over batch-first heads. `dropout` is 0 when deterministic."""

    mask_type: Any
    bias_type: Any
    window: Sequence[int] | None
    scale: float
    dropout: float
    rng_name: str

    def __call__(
        self, site: Site, qkv: Sequence[jax.Array], mask: Any, bias: Any, position: Any = None
    ) -> jax.Array:
        """With a `position`, there is one query, which sees no later key."""
        (query, key, value), kind = (
            qkv,
            member(AttnMaskType, "attn_mask_type", self.mask_type).value,
        )
        default = AttnBiasType.NO_BIAS if bias is None else AttnBiasType.POST_SCALE_BIAS
        bias_kind = member(AttnBiasType, "attn_bias_type", self.bias_type or default)
        if (bias is None) != (bias_kind is AttnBiasType.NO_BIAS):
            raise ValueError(
                f"attn_bias_type is {bias_kind.value!r}, "
                f"but bias is {'None' if bias is None else 'given'}."
            )
        causal = "causal" in kind or position is not None
        if position is None and kind.endswith("bottom_right"):
            position = key.shape[1] - query.shape[1]
        window: Any = self.window and tuple(None if side < 0 else side for side in self.window)
        if heads := site.split(axes.HEAD_AXES):
            shards = meshes.size(meshes.resolve(None), heads)
            key, value = (
                with_a_head_for_each_shard(x, query.shape[2], shards) for x in (key, value)
            )
        query, key, value = (
            site.constrain(x, axes.BATCH_AXES, axes.SEQLEN_AXES, axes.HEAD_AXES, None)
            for x in (query, key, value)
        )
        return ops.attention(
            query,
            key,
            value,
            ops.Visibility(
                causal=causal,
                window=None if window == (None, None) else window,
                query_positions=None
                if position is None
                else position + jnp.arange(query.shape[1])[None],
            ),
            mask=jnp.asarray(mask) == 0 if mask is not None and "padding" in kind else None,
            bias=bias * self.scale if bias_kind is AttnBiasType.PRE_SCALE_BIAS else bias,
            scale=self.scale,
            dropout_rate=self.dropout,
            dropout_rng=site.scope.make_rng(self.rng_name) if self.dropout else None,
            backend=site.backend,
        )


def _check_heads(head_dim: int, heads: int, groups: int) -> None:
    if head_dim <= 0 or heads <= 0 or groups <= 0 or heads % groups:
        raise ValueError(
            f"head_dim ({head_dim}) and num_attention_heads ({heads}) must be set, and "
            f"num_gqa_groups ({groups}) must divide the heads."
        )


class DotProductAttention(TransformerEngineBaseLayer):
    """Logits are always float32, whatever `float32_logits` is."""

    head_dim: int = 0
    num_attention_heads: int = 0
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    attn_mask_type: Any = "causal"
    attn_bias_type: Any = None
    dropout_rng_name: str = "dropout"
    float32_logits: bool = False
    qkv_layout: Any = "bshd_bshd_bshd"
    scale_factor: float | None = None
    transpose_batch_sequence: bool = True
    window_size: Sequence[int] | None = None

    def __call__(
        self,
        query: jax.Array,
        key: Any = None,
        value: Any = None,
        mask: Any = None,
        bias: Any = None,
        *,
        deterministic: bool = False,
    ) -> jax.Array:
        _check_heads(
            self.head_dim, self.num_attention_heads, self.num_gqa_groups or self.num_attention_heads
        )
        layout = member(QKVLayout, "qkv_layout", self.qkv_layout)
        if layout is QKVLayout.BS3HD:
            query, key, value = jnp.unstack(query, axis=2)
        elif layout is QKVLayout.BSHD_BS2HD:
            key, value = jnp.unstack(key, axis=2)
        scale = self.head_dim**-0.5 if self.scale_factor is None else self.scale_factor
        core = Core(
            self.attn_mask_type,
            self.attn_bias_type,
            self.window_size,
            scale,
            0 if deterministic else self.attention_dropout,
            self.dropout_rng_name,
        )
        qkv = [swapped(x, self.transpose_batch_sequence) for x in (query, key, value)]
        return swapped(
            core(self.site("dot_product_attention"), qkv, mask, bias), self.transpose_batch_sequence
        )


class AttentionFields(TransformerEngineBaseLayer):
    """What MultiHeadAttention and TransformerLayer spell alike."""

    num_gqa_groups: int | None = None
    dropout_rng_name: str = "dropout"
    layernorm_type: str = "layernorm"
    layernorm_epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    use_bias: bool = False
    bias_init: WeightInit | None = functions.zeros_field()
    enable_rotary_pos_emb: bool = False
    rotary_pos_emb_windows: Sequence[int] = (1, 10000)
    rotary_pos_emb_group_method: str = "consecutive"
    low_rank_adaptation_scope: str = "none"
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    enable_sequence_parallel: bool = False
    scale_attn_logits: bool = False
    scaled_query_init: bool = True
    window_size: Sequence[int] | None = None

    def _norm(self) -> Norm:
        return Norm(self.layernorm_type, self.layernorm_epsilon, self.zero_centered_gamma)

    def _residual(self, site: Site, x: jax.Array) -> jax.Array:
        splits = self.enable_sequence_parallel and x.shape[1] > 1
        return site.constrain(x, axes.BATCH_AXES, axes.SEQLEN_TP_AXES if splits else None, None)

    def _dense(
        self,
        part: str,
        features: tuple[int, ...],
        x: jax.Array,
        *,
        row: bool = False,
        **settings: Any,
    ) -> Dense:
        """A column product of `x`, or the row product that follows."""
        scopes = {"none": (), "all": _LORA_PARTS, **{p: (p,) for p in _LORA_PARTS}}
        scopes |= {f"exclude_{p}": tuple(set(_LORA_PARTS) - {p}) for p in _LORA_PARTS}
        if (scope := self.low_rank_adaptation_scope.lower()) not in scopes:
            raise ValueError(
                f"low_rank_adaptation_scope must be one of {list(scopes)}, but is {scope!r}."
            )
        outputs = (axes.W_JOINED_AXES, axes.W_TP_AXES)[-len(features) :]
        return Dense(
            features,
            (axes.W_TP_AXES, axes.W_FSDP_AXES) if row else (axes.W_FSDP_AXES, *outputs),
            self.use_bias,
            self.bias_init,
            (axes.W_NO_SHARD_AXES,) if row else outputs,
            (self.low_rank_adaptation_dim, self.low_rank_adaptation_alpha)
            if part in scopes[scope]
            else None,
            sequence_parallel=("row" if row else "column")
            if self.enable_sequence_parallel and x.shape[1] > 1
            else None,
            **settings,
        )


@dataclasses.dataclass(frozen=True)
class Attention:
    """Projections, RoPE, the cache and `Core`, for batch-first inputs."""

    layer: AttentionFields
    heads: int
    head_dim: int
    fuse_qkv: bool
    input_layernorm: bool
    mask_type: Any
    bias_type: Any
    dropout: float

    def _project(
        self, site: Site, x: jax.Array, source: jax.Array | None
    ) -> tuple[list[jax.Array], jax.Array]:
        layer, groups = self.layer, self.layer.num_gqa_groups or self.heads
        _check_heads(self.head_dim, self.heads, groups)
        width, kv_width = self.heads * self.head_dim, groups * self.head_dim
        joined = self.fuse_qkv and source is None and groups == self.heads
        first = site.child("qkv" if joined else "query")
        x = layer._residual(site, x)
        x = layer._norm()(first, x) if self.input_layernorm else x
        source = x if source is None else source
        scale = self.head_dim**-0.5 if layer.scaled_query_init else 1.0
        y = layer._dense("qkv_proj", (3, width) if joined else (width,), x, first_scale=scale)(
            first, x
        )
        if joined:
            parts = list(jnp.unstack(checkpoint_name(y, "combined_qkv_proj"), axis=2))
        elif self.fuse_qkv:
            both = layer._dense("qkv_proj", (2, kv_width), source)(site.child("kv"), source)
            parts = [y, *jnp.unstack(checkpoint_name(both, "combined_kv_proj"), axis=2)]
        else:
            parts = [
                y,
                *(
                    layer._dense("qkv_proj", (kv_width,), source)(site.child(n), source)
                    for n in ("key", "value")
                ),
            ]
        named = map(checkpoint_name, parts, ("query_proj", "key_proj", "value_proj"))
        return [part.reshape(*part.shape[:2], -1, self.head_dim) for part in named], x

    def _rotated(self, site: Site, x: jax.Array, position: Any) -> jax.Array:
        layer = self.layer
        if not layer.enable_rotary_pos_emb:
            return x
        if (method := layer.rotary_pos_emb_group_method.lower()) not in (
            "consecutive",
            "alternate",
        ):
            raise ValueError(
                "rotary_pos_emb_group_method must be 'consecutive' or 'alternate', "
                f"but is {method!r}."
            )
        low, high = layer.rotary_pos_emb_windows
        return ops.rope(
            x,
            position,
            interleaved=method == "consecutive",
            min_timescale=low,
            max_timescale=high,
            backend=site.backend,
        )

    def __call__(
        self,
        site: Site,
        x: jax.Array,
        source: jax.Array | None,
        mask: Any,
        bias: Any,
        *,
        decode: bool,
        position: Any = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the result and the normalised input.

        Args:
          source: None for self-attention.
          position: the one query's, for cross-attention while decoding.
        """
        layer, scope = self.layer, site.scope
        (query, key, value), x = self._project(site, x, source)
        position = scope.get_variable("cache", "cache_index") if decode else position
        own_position = position if decode else None
        query, key = self._rotated(site, query, position), self._rotated(site, key, own_position)
        if decode:
            key, value = _cached(scope, key, value, position)
        if position is not None:
            mask, bias = (
                m
                if m is None or m.shape[-2] == 1
                else jax.lax.dynamic_slice_in_dim(m, position, 1, m.ndim - 2)
                for m in (mask, bias)
            )
        scale = self.head_dim**-0.5 if layer.scale_attn_logits else 1.0
        window = layer.window_size if source is None else None
        core = Core(
            self.mask_type, self.bias_type, window, scale, self.dropout, layer.dropout_rng_name
        )
        context = core(site, (query, key, value), mask, bias, own_position).reshape(
            *x.shape[:2], -1
        )
        out = layer._dense("output_proj", x.shape[-1:], x, row=True)(site.child("out"), context)
        return checkpoint_name(layer._residual(site, out), "out_proj"), x


def _cached(
    scope: Any, key: jax.Array, value: jax.Array, position: Any
) -> tuple[jax.Array, jax.Array]:
    """The first call, with the full length, makes the cache. Each later one adds a token."""
    state = {
        "cached_key": jnp.zeros_like(key),
        "cached_value": jnp.zeros_like(value),
        "cache_index": jnp.int32(0),
    }
    if position is not None:
        if key.shape[1] != 1:
            raise ValueError(f"Decoding takes one token at a time, but there are {key.shape[1]}.")
        key, value = (
            jax.lax.dynamic_update_slice_in_dim(scope.get_variable("cache", n), x, position, 1)
            for n, x in zip(state, (key, value), strict=False)
        )
        state = dict(zip(state, (key, value, position + 1), strict=True))
    for name, x in state.items():
        scope.put_variable("cache", name, x)
    return key, value


class MultiHeadAttention(AttentionFields):
    """Returns the result, and the normalised input or None. The last five fields are deprecated."""

    head_dim: int = 0
    num_attention_heads: int = 0
    attention_dropout: float = 0.0
    input_layernorm: bool = True
    return_layernorm_output: bool = False
    attn_mask_type: Any = "causal"
    attn_bias_type: Any = None
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool = True
    float32_logits: bool = False
    num_heads: int | None = None
    dropout_rate: float | None = None
    output_layernorm: bool | None = None
    apply_residual_connection_post_layernorm: bool | None = None
    fuse_qkv: bool | None = None

    def _setting(self, name: str, old_name: str) -> Any:
        if (old := getattr(self, old_name)) is None:
            return getattr(self, name)
        warnings.warn(f"{old_name} is deprecated: use {name}.", DeprecationWarning, stacklevel=2)
        return not old if old_name == "output_layernorm" else old

    def __call__(
        self,
        inputs_q: jax.Array,
        inputs_kv: jax.Array,
        mask: Any = None,
        bias: Any = None,
        *,
        decode: bool = False,
        deterministic: bool = False,
    ) -> tuple[jax.Array, jax.Array | None]:
        attention = Attention(
            self,
            self._setting("num_attention_heads", "num_heads"),
            self.head_dim,
            self._setting("fuse_qkv_params", "fuse_qkv"),
            self._setting("input_layernorm", "output_layernorm"),
            self.attn_mask_type,
            self.attn_bias_type,
            0 if deterministic else self._setting("attention_dropout", "dropout_rate"),
        )
        first = self.transpose_batch_sequence
        source = None if inputs_kv is inputs_q else swapped(inputs_kv, first)
        y, normed = attention(
            self.site("multi_head_attn"),
            swapped(inputs_q, first),
            source,
            mask,
            bias,
            decode=decode,
        )
        returns = attention.input_layernorm and self._setting(
            "return_layernorm_output", "apply_residual_connection_post_layernorm"
        )
        return swapped(y, first), swapped(normed, first) if returns else None
