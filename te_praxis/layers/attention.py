"""Praxis's three attention layers, on the flash attention kernel.

Each adds these fields:
  sequence_parallel: gather tokens before the input projections, and scatter them after the output
    projection. The tensor axis is the one that the activation annotation gives to heads.
  overlap: do so in rings that overlap with the products.
  context_parallel: "ring" or "all_gather", over the axis that the annotation gives to tokens.
  fp8: a recipe from `te_praxis.fp8`, for the projections.
  backend: that of `te_praxis.ops`.

`extend_step` attends with one query, which gains nothing from tiles, and is the stock code.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from praxis import base_layer
from praxis.layers import (
    attentions,
    base_ops,
    grouped_query_attention,
    multi_query_attention,
    sharding,
    stochastics,
)

from te_praxis import ops
from te_praxis.fp8 import Recipe
from te_praxis.layers import fallback, fp8_state, masks
from te_praxis.layers.attention_core import attend
from te_praxis.layers.masks import CompactMask, Mask
from te_praxis.layers.products import Products
from te_praxis.layers.rotary import RotaryPositionalEmbedding
from te_praxis.layers.templates import LayerTpl

type _Attended = tuple[jax.Array, jax.Array | None]


def _replaced_parts(layer: Any) -> str | None:
    reason = (
        fallback.replaced_template(layer, "qk_einsum_tpl", base_ops.EinsumOp)
        or fallback.replaced_template(layer, "pv_einsum_tpl", base_ops.EinsumOp)
        or fallback.replaced_template(layer, "dropout_tpl", stochastics.Dropout)
    )
    if reason is None and (
        layer.dropout_tpl.noise_shape or layer.dropout_tpl.noise_shape_broadcast_dims
    ):
        return "its dropout has a noise shape"
    return reason


def _dot_product_options(layer: Any) -> dict[str, Any]:
    """What DotProductAttention and the multi-query layer spell alike."""
    options = {
        "annotation": layer.activation_split_dims_mapping.blnh,
        "logit_cap": max(layer.atten_logit_cap or 0.0, 0.0),
        "sinks": None if (extra := layer.attention_extra_logit) is None else float(extra),
    }
    dropout = layer.atten_dropout
    if dropout.keep_prob < 1 and (dropout.dropout_at_eval or not layer.do_eval):
        options |= {"dropout_rate": 1 - dropout.keep_prob, "dropout_rng": dropout.next_prng_key()}
    return options


def _query_scale(layer: Any) -> float:
    by_head = layer.scale_query_by_dim_per_head and layer.dim_per_head is not None
    return float(layer.dim_per_head if by_head else layer.hidden_dim // layer.num_heads) ** -0.5


def _visible(mask: Mask) -> Mask:
    return mask if isinstance(mask, CompactMask) else masks.visible_in(mask)


def _projection_names(layer: Any) -> tuple[str, ...]:
    combined = getattr(layer, "combine_qkv", False)
    return ("combined_qkv", "post") if combined else ("query", "key", "value", "post")


def _our_products(layer: Any, annotation: Any, inputs: tuple[jax.Array, ...]) -> Any:
    projections = {name: getattr(layer, name) for name in _projection_names(layer)}
    products = Products.of(layer, annotation, inputs[0], projections)
    return products.answering(*inputs[: len(projections) - 1])


class DotProductAttention(attentions.DotProductAttention):
    """Praxis's DotProductAttention."""

    rotary_position_emb_tpl: LayerTpl | None = base_layer.template_field(RotaryPositionalEmbedding)
    sequence_parallel: bool = False
    overlap: bool = False
    context_parallel: str | None = None
    fp8: Recipe | None = None
    backend: str = "auto"

    def setup(self) -> None:
        super().setup()
        fp8_state.add_to(self, *_projection_names(self))

    @staticmethod
    def stock_reason(layer: Any) -> str | None:
        """Why this layer, or this config of one, cannot be fused."""
        if layer.attention_mask_summary:
            return "attention_mask_summary needs the dense mask"
        if layer.ngrammer_tpl is not None and layer.ngrammer_tpl.ngram_using_attention_scores:
            return "its ngrammer reads the attention probabilities"
        return _replaced_parts(layer)

    def __call__(
        self,
        query_vec: jax.Array,
        key_vec: jax.Array,
        value_vec: jax.Array,
        atten_mask: Mask,
        query_segment_pos: jax.Array | None = None,
        key_segment_pos: jax.Array | None = None,
    ) -> _Attended:
        inputs = query_vec, key_vec, value_vec
        with _our_products(self, self.activation_split_dims_mapping.blnh, inputs):
            return super().__call__(*inputs, atten_mask, query_segment_pos, key_segment_pos)

    def _dot_atten(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        atten_mask: Mask,
        relative_bias: jax.Array | None = None,
    ) -> _Attended:
        reason = self.stock_reason(self)
        if fallback.wants_detailed_summaries():
            reason = "summaries of verbosity 4 read the logits"
        if fallback.is_stock(self, reason):
            dense = masks.as_dense(atten_mask, query, key)
            return super()._dot_atten(query, key, value, dense, relative_bias)

        query, key, value = map(self._shard_blnh, (query, key, value))
        scale = 1.0
        if self.internal_enable_per_dim_scale:
            query = self._scale_query(query)
        elif self.internal_enable_query_scale:
            scale = _query_scale(self)
        if self.scale_logits_by_head_dims:  # applied after the bias is added
            late = query.shape[-1] ** -0.5
            scale *= late
            relative_bias = None if relative_bias is None else relative_bias * late
        encoded, probabilities = attend(
            self,
            query,
            key,
            value,
            _visible(atten_mask),
            bias=relative_bias,
            scale=scale,
            zero_if_blind=self.zero_fully_masked,
            **_dot_product_options(self),
        )
        return self._shard_blnh(encoded), probabilities


class MultiQueryDotProductAttention(multi_query_attention.MultiQueryDotProductAttention):
    """Praxis's MultiQueryDotProductAttention, with any number of key/value heads."""

    rotary_position_emb_tpl: LayerTpl = base_layer.template_field(RotaryPositionalEmbedding)
    sequence_parallel: bool = False
    overlap: bool = False
    context_parallel: str | None = None
    fp8: Recipe | None = None
    backend: str = "auto"

    def setup(self) -> None:
        super().setup()
        fp8_state.add_to(self, *_projection_names(self))

    @staticmethod
    def stock_reason(layer: Any) -> str | None:
        """Why this layer, or this config of one, cannot be fused."""
        if layer.chunked_attn_num_seq_split > 1:
            return "chunked_attn_num_seq_split hides keys that the mask does not"
        return _replaced_parts(layer)

    def __call__(
        self,
        query_vec: jax.Array,
        key_vec: jax.Array,
        value_vec: jax.Array,
        atten_mask: Mask,
        query_segment_pos: jax.Array | None = None,
        key_segment_pos: jax.Array | None = None,
    ) -> _Attended:
        inputs, positions = (query_vec, key_vec, value_vec), (query_segment_pos, key_segment_pos)
        if fallback.is_stock(self, self.stock_reason(self)):
            dense = masks.as_dense(atten_mask, query_vec, key_vec)
            with _our_products(self, self.activation_split_dims_mapping.blnh, inputs):
                return super().__call__(*inputs, dense, *positions)

        # The stock method maps over key/value heads, which would transpose everything.
        with _our_products(self, self.activation_split_dims_mapping.blnh, inputs):
            query, key, value = (
                checkpoint_name(getattr(self, name)(self._with_whole_features(x)), f"{name}_proj")
                for name, x in zip(("query", "key", "value"), inputs, strict=True)
            )
            query, key = self._rotate_and_cache(query, key, value, *positions)
            if self.num_kv_heads == 1:
                key, value = (self._shard_blh(x)[:, :, None] for x in (key, value))
            else:
                key, value = map(self._shard_blnh, (key, value))
            encoded, probabilities = attend(
                self,
                self._shard_blnh(query),
                key,
                value,
                _visible(atten_mask),
                bias=self.relative_bias(*positions) if self.relative_bias_tpl else None,
                scale=_query_scale(self),
                zero_if_blind=False,
                **_dot_product_options(self),
            )
            encoded = self.post(self._shard_blnh(encoded))
        if probabilities is not None and self.num_kv_heads > 1:
            batch, heads, queries, keys = probabilities.shape
            probabilities = probabilities.reshape(batch, queries, heads, keys)  # as stock does
        return checkpoint_name(self._shard_bld(encoded), "out_proj"), probabilities

    def _with_whole_features(self, x: jax.Array) -> jax.Array:
        free = range(x.ndim - 1)
        return base_layer.maybe_shard(x, [None] * x.ndim, self.mesh_axis_names, free)

    def _rotate_and_cache(
        self, query: jax.Array, key: jax.Array, value: jax.Array, *positions: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        self._fprop_update_decode_state("key_state", key)
        self._fprop_update_decode_state("value_state", value)
        if self.use_rotary_position_emb:
            query = self.rotary_position_emb(query, positions[0])
            by_head = key.reshape(*key.shape[:2], self.num_kv_heads, -1)
            key = self.rotary_position_emb(by_head, positions[1]).reshape(key.shape)
            name = "key_state" if self.consolidate_rope_key_state else "key_post_rotary_pos_emb"
            self._fprop_update_decode_state(name, key)
        return query, key


class GroupedQueryAttention(grouped_query_attention.GroupedQueryAttention):
    """Praxis's GroupedQueryAttention."""

    sequence_parallel: bool = False
    overlap: bool = False
    context_parallel: str | None = None
    fp8: Recipe | None = None
    backend: str = "auto"

    def setup(self) -> None:
        super().setup()
        fp8_state.add_to(self, *_projection_names(self))

    def __call__(
        self,
        query_vec: jax.Array,
        key_vec: jax.Array,
        value_vec: jax.Array,
        atten_mask: Mask,
        query_segment_pos: jax.Array | None = None,
        key_segment_pos: jax.Array | None = None,
    ) -> _Attended:
        inputs, annotations = (query_vec, key_vec, value_vec), self.activation_split_dims_mapping
        options: dict[str, Any] = {}
        if self.atten_dropout_prob > 0 and not self.do_eval:
            options = {"dropout_rate": self.atten_dropout_prob, "dropout_rng": self.next_prng_key()}
        with _our_products(self, annotations.btnh, inputs):
            query, key, value = self._qkv(*inputs, unshard_kv_d=True)
            key = self._rotate(key, key_segment_pos)
            self.update_decode_state("key_state", key)
            self.update_decode_state("value_state", value)
            encoded, probabilities = attend(
                self,
                self._rotate(query, query_segment_pos),
                key,
                value,
                atten_mask if isinstance(atten_mask, CompactMask) else jnp.asarray(atten_mask) == 0,
                annotation=annotations.btnh,
                scale=self.dim_per_head**-0.5 / self.atten_temp,
                logit_cap=max(self.atten_logit_cap or 0.0, 0.0),
                zero_if_blind=False,
                **options,
            )
            encoded = self.post(sharding.shard(encoded, annotations.btnh))
        if probabilities is not None:
            batch, _, queries, keys = probabilities.shape
            probabilities = probabilities.reshape(batch, self.num_kv_heads, -1, queries, keys)
        return checkpoint_name(sharding.shard(encoded, annotations.btd), "out_proj"), probabilities

    def _rotate(self, x: jax.Array, positions: jax.Array | None) -> jax.Array:
        if self.rope_min_max_timescales is None:
            return x
        low, high = self.rope_min_max_timescales
        return ops.rope(x, positions, min_timescale=low, max_timescale=high, backend=self.backend)


FUSED = (DotProductAttention, GroupedQueryAttention, MultiQueryDotProductAttention)
