"""Praxis's three attention layers, on the flash attention kernel.

`AttentionLayer` describes the fields that each adds, and `AttentionVariants` those that the first
two add as well. An input may be a `MatmulInput`, as a fused norm gives it.

`extend_step` attends with one query, which gains nothing from tiles, and is the stock code.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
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
from te_praxis.layers import attention_variants as variants
from te_praxis.layers import fallback, fp8_state, masks, vectors
from te_praxis.layers import relative_bias as biases
from te_praxis.layers.attention_core import attend
from te_praxis.layers.attention_variants import AttentionVariants
from te_praxis.layers.base import AttentionLayer
from te_praxis.layers.masks import CompactMask, Mask
from te_praxis.layers.projection import MatmulInput
from te_praxis.layers.rotary import RotaryPositionalEmbedding
from te_praxis.layers.stock_projections import StockProjections
from te_praxis.layers.templates import LayerOrTpl, LayerTpl

type _Input = jax.Array | MatmulInput
type _Attended = tuple[jax.Array, jax.Array | None]

_QKV = ("query", "key", "value")


def _replaced_parts(layer: LayerOrTpl) -> str | None:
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


def _dot_product_options(layer: AttentionVariants) -> dict[str, Any]:
    """What DotProductAttention and the multi-query layer spell alike."""
    options = {
        "annotation": layer.activation_split_dims_mapping.blnh,
        "logit_cap": max(layer.atten_logit_cap or 0.0, 0.0),
        "sinks": variants.sinks(layer),
    }
    if not fallback.drops_nothing(dropout := layer.atten_dropout):
        options |= {"dropout_rate": 1 - dropout.keep_prob, "dropout_rng": dropout.next_prng_key()}
    return options


def _query_scale(layer: AttentionVariants) -> float:
    if layer.query_scale is not None:
        return layer.query_scale
    by_head = layer.scale_query_by_dim_per_head and layer.dim_per_head is not None
    return float(layer.dim_per_head if by_head else layer.hidden_dim // layer.num_heads) ** -0.5


def _visible(mask: Mask) -> Mask:
    return mask if isinstance(mask, CompactMask) else masks.visible_in(mask)


def _arrays(inputs: Sequence[_Input]) -> list[jax.Array]:
    return [MatmulInput.of(x).array for x in inputs]


def _projection_names(layer: AttentionLayer) -> tuple[str, ...]:
    return ("combined_qkv", "post") if getattr(layer, "combine_qkv", False) else (*_QKV, "post")


def _projections(layer: AttentionLayer, annotation: Any, query: _Input) -> StockProjections:
    children = {name: getattr(layer, name) for name in _projection_names(layer)}
    return StockProjections.of(layer, children, annotation, MatmulInput.of(query).array)


def _project(
    projections: StockProjections, query: _Input, key: _Input, value: _Input
) -> list[jax.Array]:
    """Praxis asks for self-attention by passing one input three times. It is then gathered once."""
    if query is key is value:
        return projections.columns(MatmulInput.of(query), *_QKV)
    projected = projections.columns(MatmulInput.of(query), "query")
    if key is value:
        return projected + projections.columns(MatmulInput.of(key), "key", "value")
    projected += projections.columns(MatmulInput.of(key), "key")
    return projected + projections.columns(MatmulInput.of(value), "value")


def _named_for_remat(qkv: Sequence[jax.Array]) -> list[jax.Array]:
    return [checkpoint_name(x, f"{name}_proj") for name, x in zip(_QKV, qkv, strict=True)]


def _rotate_and_cache(
    layer: AttentionLayer, query: jax.Array, key: jax.Array, *positions: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """RoPE, if the layer has it. Keys with one head may lack that dimension."""
    if not layer.use_rotary_position_emb:
        return query, key
    query = layer.rotary_position_emb(query, positions[0])
    by_head = key.reshape(*key.shape[:2], -1, key.shape[-1])
    key = layer.rotary_position_emb(by_head, positions[1]).reshape(key.shape)
    name = "key_state" if layer.consolidate_rope_key_state else "key_post_rotary_pos_emb"
    layer._fprop_update_decode_state(name, key)
    return query, key


def _norm_rotate_and_cache(
    layer: AttentionVariants, query: jax.Array, key: jax.Array, *positions: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    if variants.norms_can_rotate(layer):
        return variants.normed_and_rotated(layer, query, key, *positions)
    query, key = variants.normed(layer, query, key)
    layer._fprop_update_decode_state("key_state", key)
    return _rotate_and_cache(layer, query, key, *positions)


class DotProductAttention(attentions.DotProductAttention, AttentionVariants):
    """Praxis's DotProductAttention."""

    rotary_position_emb_tpl: LayerTpl | None = base_layer.template_field(RotaryPositionalEmbedding)

    def setup(self) -> None:
        has_plain_scale = (
            self.internal_enable_query_scale and not self.internal_enable_per_dim_scale
        )
        if self.query_scale is not None and not has_plain_scale:
            raise ValueError(
                "query_scale needs internal_enable_query_scale=True and "
                "internal_enable_per_dim_scale=False."
            )
        super().setup()
        variants.set_up(self)
        fp8_state.add_to(self, _projection_names(self))

    @nn.nowrap
    def create_child(self, name: str, params: LayerTpl, **options: Any) -> Any:
        return super().create_child(name, variants.child_template(self, name, params), **options)

    @staticmethod
    def stock_reason(layer: LayerOrTpl) -> str | None:
        """Why this layer, or this config of one, cannot be fused."""
        if layer.attention_mask_summary:
            return "attention_mask_summary needs the dense mask"
        if layer.ngrammer_tpl is not None and layer.ngrammer_tpl.ngram_using_attention_scores:
            return "its ngrammer reads the attention probabilities"
        return _replaced_parts(layer)

    def __call__(
        self,
        query_vec: _Input,
        key_vec: _Input,
        value_vec: _Input,
        atten_mask: Mask,
        query_segment_pos: jax.Array | None = None,
        key_segment_pos: jax.Array | None = None,
    ) -> _Attended:
        inputs, positions = (query_vec, key_vec, value_vec), (query_segment_pos, key_segment_pos)
        projections = _projections(self, self.activation_split_dims_mapping.blnh, query_vec)
        if not self.combine_qkv:
            query, key, value = _project(projections, *inputs)
        elif query_vec is key_vec is value_vec:
            x = MatmulInput.of(query_vec)
            query, key, value = projections.combined(x, "combined_qkv", self.backend)
        else:
            raise ValueError(f"{self.name} has combine_qkv, which is only for self-attention.")
        self._fprop_update_decode_state("value_state", value)
        if self.dconv_qkv:
            query, key = variants.normed(self, query, key)
            self._fprop_update_decode_state("key_state", key)
            self._fprop_update_decode_state("query_state", query)
            query = self.dconv_q(query, axis=1, segment_pos=query_segment_pos)
            key = self.dconv_k(key, axis=1, segment_pos=key_segment_pos)
            value = self.dconv_v(value, axis=1, segment_pos=key_segment_pos)
            self._fprop_update_decode_state("key_post_dconv", key)
            self._fprop_update_decode_state("value_post_dconv", value)
            query, key = _rotate_and_cache(self, query, key, *positions)
        else:
            query, key = _norm_rotate_and_cache(self, query, key, *positions)
        if self.ln_tpl is not None:
            query, key = self.layer_norm_q(query), self.layer_norm_k(key)
        mask = variants.within_window(self, atten_mask, query.shape[1], key.shape[1])
        bias = biases.of(self.relative_bias, mask, *positions) if self.relative_bias_tpl else None
        encoded, probabilities = self._dot_atten(query, key, value, mask, bias)
        if self.ngrammer_tpl is not None:
            self._fprop_update_decode_state("encoded_pre_ngrammer", encoded)
            reads_scores = self.ngrammer_tpl.ngram_using_attention_scores
            encoded = self.ngrammer(
                input_ids=None,
                input_embs=encoded,
                segment_pos=key_segment_pos,
                merge_heads=False,
                attention_scores=probabilities if reads_scores else None,
            )
        output = projections.row(MatmulInput(encoded), "post")
        return checkpoint_name(self._shard_bld(output), "out_proj"), probabilities

    def _dot_atten(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        atten_mask: Mask,
        relative_bias: biases.Bias | None = None,
    ) -> _Attended:
        reason = self.stock_reason(self)
        if fallback.wants_detailed_summaries():
            reason = "summaries of verbosity 4 read the logits"
        if variants.is_stock(self, reason):
            dense = masks.as_dense(atten_mask, query, key)
            return super()._dot_atten(query, key, value, dense, biases.whole(relative_bias))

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

    def _scale_query(self, query: jax.Array) -> jax.Array:
        if self.query_scale is not None:
            return query * self.query_scale
        is_learned = self.internal_enable_query_scale and self.internal_enable_per_dim_scale
        if not is_learned or fallback.is_captured(self.per_dim_scale):
            return super()._scale_query(query)
        return vectors.multiply(query, self.per_dim_scale(jnp.ones(query.shape[-1], query.dtype)))

    def extend_step(
        self,
        query_vec: jax.Array,
        *,
        atten_mask: jax.Array,
        time_step: jax.Array,
        segment_pos: jax.Array | None,
        is_cross_attention: bool = False,
    ) -> jax.Array:
        return variants.extend_step(
            self,
            attentions.DotProductAttention.extend_step,
            query_vec,
            atten_mask=atten_mask,
            time_step=time_step,
            segment_pos=segment_pos,
            is_cross_attention=is_cross_attention,
        )

    def _dot_atten_one_step(
        self,
        query: jax.Array,
        key_state_name: str,
        value_state_name: str,
        atten_mask: jax.Array,
        relative_bias: jax.Array | None = None,
        time_step: jax.Array | None = None,
    ) -> _Attended:
        names = (key_state_name, value_state_name)
        if not self.learned_sinks:
            return super()._dot_atten_one_step(query, *names, atten_mask, relative_bias, time_step)
        return variants.attend_to_cache(
            self, self._dot_atten, query, names, atten_mask, relative_bias
        )


class MultiQueryDotProductAttention(
    multi_query_attention.MultiQueryDotProductAttention, AttentionVariants
):
    """Praxis's MultiQueryDotProductAttention, with any number of key/value heads."""

    rotary_position_emb_tpl: LayerTpl = base_layer.template_field(RotaryPositionalEmbedding)

    def setup(self) -> None:
        super().setup()
        variants.set_up(self)
        fp8_state.add_to(self, _projection_names(self))

    @nn.nowrap
    def create_child(self, name: str, params: LayerTpl, **options: Any) -> Any:
        return super().create_child(name, variants.child_template(self, name, params), **options)

    @staticmethod
    def stock_reason(layer: LayerOrTpl) -> str | None:
        """Why this layer, or this config of one, cannot be fused."""
        if layer.chunked_attn_num_seq_split > 1:
            return "chunked_attn_num_seq_split hides keys that the mask does not"
        return _replaced_parts(layer)

    def __call__(
        self,
        query_vec: _Input,
        key_vec: _Input,
        value_vec: _Input,
        atten_mask: Mask,
        query_segment_pos: jax.Array | None = None,
        key_segment_pos: jax.Array | None = None,
    ) -> _Attended:
        inputs, positions = (query_vec, key_vec, value_vec), (query_segment_pos, key_segment_pos)
        projections = _projections(self, self.activation_split_dims_mapping.blnh, query_vec)
        if projections.are_plain:
            qkv = _project(projections, *map(self._with_whole_features, _arrays(inputs)))
        else:
            qkv = _project(projections, *inputs)
        query, key, value = _named_for_remat(qkv)
        self._fprop_update_decode_state("value_state", value)
        query, key = _norm_rotate_and_cache(self, query, key, *positions)

        query = self._shard_blnh(query)
        if self.num_kv_heads == 1:
            key, value = (self._shard_blh(x)[:, :, None] for x in (key, value))
        else:
            key, value = map(self._shard_blnh, (key, value))
        mask = variants.within_window(self, atten_mask, query.shape[1], key.shape[1])
        bias = biases.of(self.relative_bias, mask, *positions) if self.relative_bias_tpl else None
        encoded, probabilities = self._attend(query, key, value, mask, bias)
        if probabilities is not None and self.num_kv_heads > 1:
            batch, queries, heads, _ = query.shape
            probabilities = probabilities.reshape(batch, queries, heads, -1)  # as stock does
        output = projections.row(MatmulInput(self._shard_blnh(encoded)), "post")
        return checkpoint_name(self._shard_bld(output), "out_proj"), probabilities

    def _attend(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        mask: Mask,
        bias: biases.Bias | None,
    ) -> _Attended:
        if variants.is_stock(self, self.stock_reason(self)):
            return self._stock_attend(query, key, value, mask, biases.whole(bias))
        return attend(
            self,
            query,
            key,
            value,
            _visible(mask),
            bias=bias,
            scale=_query_scale(self),
            zero_if_blind=False,
            **_dot_product_options(self),
        )

    def _scale_query(self, query: jax.Array) -> jax.Array:
        return query * _query_scale(self)

    def extend_step(
        self,
        query_vec: jax.Array,
        *,
        atten_mask: jax.Array,
        time_step: jax.Array,
        segment_pos: jax.Array | None,
        is_cross_attention: bool = False,
    ) -> jax.Array:
        return variants.extend_step(
            self,
            multi_query_attention.MultiQueryDotProductAttention.extend_step,
            query_vec,
            atten_mask=atten_mask,
            time_step=time_step,
            segment_pos=segment_pos,
            is_cross_attention=is_cross_attention,
        )

    def _dot_atten_one_step(
        self,
        query: jax.Array,
        key_state_name: str,
        value_state_name: str,
        atten_mask: jax.Array,
        relative_bias: jax.Array | None = None,
        time_step: jax.Array | None = None,
    ) -> _Attended:
        names = (key_state_name, value_state_name)
        if not self.learned_sinks:
            return super()._dot_atten_one_step(query, *names, atten_mask, relative_bias, time_step)
        return variants.attend_to_cache(self, self._attend, query, names, atten_mask, relative_bias)

    def _with_whole_features(self, x: jax.Array) -> jax.Array:
        free = range(x.ndim - 1)
        return base_layer.maybe_shard(x, [None] * x.ndim, self.mesh_axis_names, free)

    def _stock_attend(
        self, query: jax.Array, key: jax.Array, value: jax.Array, mask: Mask, bias: jax.Array | None
    ) -> _Attended:
        """The stock method takes one key/value head, so it is mapped over them."""
        dense, groups = masks.as_dense(mask, query, key), self.num_kv_heads
        if groups == 1:
            return self._dot_atten(query, key[:, :, 0], value[:, :, 0], dense, bias)
        by_group = query.reshape(*query.shape[:2], groups, -1, query.shape[-1])
        if bias is not None:
            bias = bias.reshape(len(bias), groups, -1, *bias.shape[2:])
        each_group = jax.vmap(self._dot_atten, in_axes=(2, 2, 2, None, 1), out_axes=(2, 1))
        with self._context_for_kv_vmap():
            encoded, probabilities = each_group(by_group, key, value, dense, bias)
        return encoded.reshape(query.shape), probabilities


class GroupedQueryAttention(grouped_query_attention.GroupedQueryAttention, AttentionLayer):
    """Praxis's GroupedQueryAttention."""

    def setup(self) -> None:
        super().setup()
        fp8_state.add_to(self, _projection_names(self))

    def __call__(
        self,
        query_vec: _Input,
        key_vec: _Input,
        value_vec: _Input,
        atten_mask: Mask,
        query_segment_pos: jax.Array | None = None,
        key_segment_pos: jax.Array | None = None,
    ) -> _Attended:
        inputs, annotations = (query_vec, key_vec, value_vec), self.activation_split_dims_mapping
        options: dict[str, Any] = {}
        if self.atten_dropout_prob > 0 and not self.do_eval:
            options = {"dropout_rate": self.atten_dropout_prob, "dropout_rng": self.next_prng_key()}
        projections = _projections(self, annotations.btnh, query_vec)
        has_own_qkv = type(self)._qkv is not GroupedQueryAttention._qkv
        if projections.are_plain or (has_own_qkv and projections.are_only_faster):
            query, key, value = self._qkv(*_arrays(inputs), unshard_kv_d=True)
        else:
            query, key, value = self._by_head(*_named_for_remat(_project(projections, *inputs)))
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
        if probabilities is not None:
            batch, _, queries, keys = probabilities.shape
            probabilities = probabilities.reshape(batch, self.num_kv_heads, -1, queries, keys)
        output = projections.row(MatmulInput(sharding.shard(encoded, annotations.btnh)), "post")
        return checkpoint_name(sharding.shard(output, annotations.btd), "out_proj"), probabilities

    def _by_head(
        self, query: jax.Array, key: jax.Array, value: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Shards the projections' results. Those with one head come without that dimension."""
        annotations = self.activation_split_dims_mapping
        equation = "bskh->bs1h" if self.num_kv_heads == 1 else "bskh->bskh"
        key, value = (
            sharding.shard(x.reshape(*x.shape[:2], -1, x.shape[-1]), annotations.bskh, equation)
            for x in (key, value)
        )
        return sharding.shard(query, annotations.btnh), key, value

    def _rotate(self, x: jax.Array, positions: jax.Array | None) -> jax.Array:
        if self.rope_min_max_timescales is None:
            return x
        low, high = self.rope_min_max_timescales
        return ops.rope(x, positions, min_timescale=low, max_timescale=high, backend=self.backend)


FUSED = (DotProductAttention, GroupedQueryAttention, MultiQueryDotProductAttention)
