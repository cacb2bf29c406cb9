"""The transformer layer and the stack of them, which carry compact masks down to attention."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name
from praxis import base_layer, py_utils
from praxis.layers import checkpoint_policy, stats, transformers

from te_praxis.layers import attention, fallback, fusion, masks, mlp, norms
from te_praxis.layers.base import Replacement
from te_praxis.layers.masks import CompactMask, Mask
from te_praxis.layers.projection import MatmulInput
from te_praxis.layers.templates import LayerTpl


class TransformerLayer(transformers.Transformer, Replacement):
    """Praxis's Transformer, with fused norms, attention and MLP as its default templates."""

    ln_tpl: LayerTpl = base_layer.template_field(norms.LayerNorm)
    tr_atten_tpl: LayerTpl = base_layer.template_field(attention.DotProductAttention)
    tr_fflayer_tpl: LayerTpl = base_layer.template_field(mlp.MLP)

    def _setup_attention(self, atten_tpl: LayerTpl, name: str) -> None:
        is_borrowed = name == "cross_attention" and self.cross_atten_tpl is None
        if is_borrowed and getattr(atten_tpl, "sliding_window", None):
            atten_tpl = atten_tpl.clone().set(sliding_window=None)
        super()._setup_attention(atten_tpl, name)

    def __call__(
        self,
        inputs: jax.Array,
        paddings: jax.Array,
        attention_mask: Mask | None,
        cross_inputs: jax.Array | None = None,
        cross_attention_mask: Mask | None = None,
        segment_pos: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> tuple[jax.Array, py_utils.NestedMap]:
        if not fusion.takes_compact_mask(self.self_attention):
            attention_mask = masks.as_dense(attention_mask, inputs, inputs)
        if self.use_cross_attention and not fusion.takes_compact_mask(self.cross_attention):
            cross_attention_mask = masks.as_dense(cross_attention_mask, inputs, cross_inputs)
        if not fallback.merges_steps(self):
            return super().__call__(
                inputs,
                paddings,
                attention_mask,
                cross_inputs,
                cross_attention_mask,
                segment_pos,
                segment_ids,
            )

        summary = stats.compute_stats(inputs, paddings[..., None])
        self.add_summary("xformer_input_mean", summary.mean_v, verbosity=3)
        self.add_summary("xformer_input_std", summary.std_v, verbosity=3)
        self.add_summary("xformer_input_abs_max", summary.max_v, verbosity=3)
        probabilities = py_utils.NestedMap()
        x, y, probabilities.self_atten = self._self_attend(inputs, attention_mask, segment_pos)
        skips_cross = self.allow_skip_cross_attention and cross_inputs is None
        if self.use_cross_attention and not skips_cross:
            x = self._add_residual(x, y)
            y, probabilities.cross_atten = self._cross_attend(x, cross_inputs, cross_attention_mask)
        can_add = fusion.is_ours(self.ff_layer, transformers.TransformerFeedForward)
        if can_add and self.residual_droppath_prob == 0:
            return self.ff_layer(x, paddings, addend=self.residual_dropout(y)), probabilities
        return self.ff_layer(self._add_residual(x, y), paddings=paddings), probabilities

    def _self_attend(
        self, x: jax.Array, mask: Mask | None, positions: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """Runs the self-attention branch, up to the residual sum.

        It returns x for the skip connection, what to add to it, and the probabilities.
        """
        is_hybrid = self.norm_policy == "primer_hybrid"
        x, normed = norms.with_skip(self.pre_layer_norm if is_hybrid else self.layer_norm, x)
        y, probabilities = self.self_attention(normed, normed, normed, mask, positions, positions)
        return x, self.post_layer_norm(y) if is_hybrid else y, probabilities

    def _cross_attend(
        self, x: jax.Array, encoded: jax.Array | None, mask: Mask | None
    ) -> tuple[jax.Array, jax.Array | None]:
        if encoded is None or mask is None:
            raise ValueError(
                f"{self.name} has cross-attention: pass cross_inputs and cross_attention_mask."
            )
        is_hybrid = self.norm_policy == "primer_hybrid"
        norm = self.pre_cross_layer_norm if is_hybrid else self.cross_layer_norm
        is_fused = fusion.is_ours(self.cross_attention, *fusion.ATTENTION)
        query: jax.Array | MatmulInput = norms.for_matmul(norm, x) if is_fused else norm(x)
        y, probabilities = self.cross_attention(query, encoded, encoded, atten_mask=mask)
        return self.post_cross_layer_norm(y) if is_hybrid else y, probabilities

    def _add_residual(self, x: jax.Array, y: jax.Array) -> jax.Array:
        y = self.residual_dropout(y)
        return self.residual_droppath(x, y) if self.residual_droppath_prob > 0 else y + x


def _run_layer(
    layer: base_layer.BaseLayer,
    inputs: jax.Array,
    paddings: jax.Array,
    mask: Mask | None,
    cross_inputs: jax.Array | None,
    cross_mask: Mask | None,
    segment_pos: jax.Array | None,
) -> jax.Array:
    if not fusion.takes_compact_mask(layer):
        mask = masks.as_dense(mask, inputs, inputs)
        cross_mask = masks.as_dense(cross_mask, inputs, cross_inputs)
    return layer(inputs, paddings, mask, cross_inputs, cross_mask, segment_pos=segment_pos)[0]


class StackedTransformer(transformers.StackedTransformer, Replacement):
    """Praxis's StackedTransformer. It makes no dense mask unless it is given one.

    Attributes:
      layer_pattern: local and global layers, such as "LLLG", repeated through the stack. Only the
        local ones keep the attention template's `sliding_window`. N is a global layer with no
        RoPE. Each block of a scan or stage of a pipeline holds the pattern a whole number of times.
      local_rope_tpl: RoPE for the local layers, in place of the attention template's.
    """

    transformer_layer_params_tpl: LayerTpl | list[LayerTpl] = base_layer.template_field(
        TransformerLayer
    )
    layer_pattern: str = ""
    local_rope_tpl: LayerTpl | None = base_layer.template_field(None)

    def setup(self) -> None:
        pattern = self.layer_pattern
        if not isinstance(pattern, str) or set(pattern) - set("LGN"):
            raise ValueError(f"layer_pattern must be made of L, G and N, but is {pattern!r}.")
        if pattern and self.num_layers % len(pattern):
            raise ValueError(
                f"layer_pattern is {pattern!r}, whose length must divide num_layers, "
                f"{self.num_layers}. In a scan or a pipeline, that is one block or stage."
            )
        if self.local_rope_tpl is not None and not pattern:
            raise ValueError("local_rope_tpl needs a layer_pattern, to say which layers are local.")
        super().setup()

    @nn.nowrap
    def create_children(self, name: str, params: Sequence[LayerTpl], **options: Any) -> Any:
        if name == "x_layers" and self.layer_pattern:
            params = list(map(self._of_kind, params, itertools.cycle(self.layer_pattern)))
        return super().create_children(name, params, **options)

    @nn.nowrap
    def _of_kind(self, layer: LayerTpl, kind: str) -> LayerTpl:
        attention = layer.tr_atten_tpl.clone()
        has_window = getattr(attention, "sliding_window", None) is not None
        if kind == "L" and not has_window:
            raise ValueError("layer_pattern needs an attention template with a sliding_window.")
        if kind != "L" and has_window:
            attention.sliding_window = None
        has_own_rope = kind == "L" and self.local_rope_tpl is not None
        if (has_own_rope or kind == "N") and not getattr(
            attention, "use_rotary_position_emb", False
        ):
            what = "local_rope_tpl" if has_own_rope else "N in layer_pattern"
            raise ValueError(f"{what} needs use_rotary_position_emb in the attention.")
        if kind == "N":
            attention.set(use_rotary_position_emb=False, consolidate_rope_key_state=False)
        elif kind == "L" and self.local_rope_tpl is not None:
            attention.rotary_position_emb_tpl = self.local_rope_tpl.clone()
        return layer.clone().set(tr_atten_tpl=attention)

    def __call__(
        self,
        inputs: jax.Array,
        paddings: jax.Array,
        segment_mask: Mask | None = None,
        cross_inputs: jax.Array | None = None,
        cross_paddings: jax.Array | None = None,
        cross_segment_mask: Mask | None = None,
        segment_pos: jax.Array | None = None,
    ) -> jax.Array:
        if segment_mask is None and (self.packed_input or self.fold_padding_with_segment_mask):
            raise ValueError(f"{self.name} has packed or folded input, so it needs segment_mask.")
        if self.use_cross_attention and (cross_inputs is None or cross_paddings is None):
            raise ValueError(
                f"{self.name} has cross-attention: pass cross_inputs and cross_paddings."
            )
        if self.use_cross_attention and self.packed_input and cross_segment_mask is None:
            raise ValueError(f"{self.name} has packed input, so it needs cross_segment_mask.")

        mask = self._self_mask(inputs, paddings, segment_mask)
        cross_mask = None
        if cross_inputs is not None:
            assert cross_paddings is not None
            cross_mask = self._cross_mask(cross_inputs, cross_paddings, cross_segment_mask)
        run = _run_layer
        if self.remat:
            run = nn.remat(run, policy=checkpoint_policy.custom_policy(self.checkpoint_policy))
        x = self.input_dropout(inputs) if self.input_dropout_prob > 0 else inputs
        for layer in self.x_layers:
            x = run(layer, x, paddings, mask, cross_inputs, cross_mask, segment_pos)
            x = checkpoint_name(x, "transformer_layer_out")
        return x

    def _self_mask(self, inputs: jax.Array, paddings: jax.Array, segments: Mask | None) -> Mask:
        if segments is not None and not isinstance(segments, CompactMask):
            return transformers.compute_attention_masks_for_fprop(
                inputs,
                paddings,
                self.mask_self_attention,
                segments,
                fold_padding_with_segment_mask=self.fold_padding_with_segment_mask,
            )[0]
        mask = segments or CompactMask()
        if self.mask_self_attention:
            mask = dataclasses.replace(mask, causal=True, key_prefix=None)
        if self.fold_padding_with_segment_mask:
            return mask
        # Merged with any other mask, Praxis's padding mask hides padded queries' rows as well.
        padding, merged = masks.is_padding(paddings), segments is not None or mask.causal
        return dataclasses.replace(
            mask, key_padding=padding, query_padding=padding if merged else None
        )

    def _cross_mask(self, inputs: jax.Array, paddings: jax.Array, segments: Mask | None) -> Mask:
        if segments is not None and not isinstance(segments, CompactMask):
            padding = transformers.attentions.convert_paddings_to_mask(paddings, inputs.dtype)
            return jax.numpy.minimum(padding, segments)
        return dataclasses.replace(
            segments or CompactMask(), key_padding=masks.is_padding(paddings)
        )
