"""The encoder or decoder layer."""

import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from praxis import base_layer, pax_fiddle
from praxis.base_layer import WeightInit

from te_praxis.te import attention, functions
from te_praxis.te import resources as axes
from te_praxis.te.attention import Attention, AttentionFields, RelativePositionBiases, swapped
from te_praxis.te.base import Site
from te_praxis.te.enums import TransformerLayerType, member


class TransformerLayer(AttentionFields):
    """Self-attention, cross-attention in a DECODER, and an MLP. A GPT layer is an ENCODER."""

    hidden_size: int = 512
    mlp_hidden_size: int = 2048
    num_attention_heads: int = 8
    hidden_dropout: float = 0.1
    hidden_dropout_dims: Sequence[int] = ()
    attention_dropout: float = 0.1
    intermediate_dropout: float = 0.1
    intermediate_dropout_dims: Sequence[int] = ()
    mlp_activations: Sequence[Any] = ("relu",)
    apply_residual_connection_post_layernorm: bool = False
    output_layernorm: bool = False
    float32_attention_logits: bool = False
    layer_type: TransformerLayerType = TransformerLayerType.ENCODER
    self_attn_mask_type: Any = "causal"
    self_attn_bias_type: Any = None
    enable_relative_embedding: bool = True
    relative_embedding: pax_fiddle.Config[RelativePositionBiases] | None = (
        base_layer.template_field(None)
    )
    drop_path: float = 0.0
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool = False

    def _relative_bias(self, site: Site, length: int, bidirectional: bool) -> jax.Array | None:
        if not self.enable_relative_embedding:
            return None
        if (table := self.relative_embedding) is not None:
            name, init = "relative_embedding", attention.embedding_init(table)
        else:
            name, init = "relpos_bias", WeightInit.Xavier()
            table = types.SimpleNamespace(
                num_buckets=32,
                max_distance=128,
                num_attention_heads=self.num_attention_heads,
                embedding_axes=("heads", "relpos_buckets"),
            )
        return attention.relative_bias(site.child(name), table, init, length, length, bidirectional)

    def __call__(
        self,
        inputs: jax.Array,
        encoded: jax.Array | None = None,
        attention_mask: Any = None,
        encoder_decoder_mask: Any = None,
        deterministic: bool = False,
        decode: bool = False,
        max_decode_length: int | None = None,
    ) -> jax.Array:
        is_decoder = (
            member(TransformerLayerType, "layer_type", self.layer_type)
            is TransformerLayerType.DECODER
        )
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) must divide hidden_size "
                f"({self.hidden_size})."
            )
        if is_decoder and encoded is None:
            raise ValueError(
                "A DECODER layer needs `encoded`. For a GPT, use an ENCODER with a causal mask."
            )
        if self.output_layernorm and self.apply_residual_connection_post_layernorm:
            raise ValueError(
                "output_layernorm leaves no input norm for "
                "apply_residual_connection_post_layernorm."
            )
        site, first = self.site("transformerlayer"), self.transpose_batch_sequence
        x = self._residual(site, swapped(jnp.asarray(inputs), first))

        def dropout(y: jax.Array, rate: float, dims: Sequence[int]) -> jax.Array:
            """`dims` count in the caller's layout."""
            return swapped(
                site.dropout(
                    swapped(y, first), 0 if deterministic else rate, dims, self.dropout_rng_name
                ),
                first,
            )

        def add(x: jax.Array, normed: jax.Array, y: jax.Array, drop_path: float) -> jax.Array:
            y = dropout(
                dropout(y, self.hidden_dropout, self.hidden_dropout_dims),
                drop_path,
                (int(not first), 2),
            )
            return self._residual(
                site, y + (normed if self.apply_residual_connection_post_layernorm else x)
            )

        def attend(input_layernorm: bool, mask_type: Any, bias_type: Any) -> Attention:
            heads, rate = self.num_attention_heads, 0 if deterministic else self.attention_dropout
            return Attention(
                self,
                heads,
                self.hidden_size // heads,
                self.fuse_qkv_params,
                input_layernorm,
                mask_type,
                bias_type,
                rate,
            )

        length = max_decode_length if decode and max_decode_length else x.shape[1]
        bias = self._relative_bias(site, length, bidirectional=not is_decoder)
        own = site.child("self_attention" if is_decoder else "attention")
        y, normed = attend(
            not self.output_layernorm, self.self_attn_mask_type, self.self_attn_bias_type
        )(own, x, None, attention_mask, bias, decode=decode)
        x = add(x, normed, y, self.drop_path)
        if is_decoder:
            cross = site.child("encoder_decoder_attention")
            position = (
                own.scope.get_variable("cache", "cache_index") - 1
                if decode and x.shape[1] == 1
                else None
            )
            y, normed = attend(True, "padding", None)(
                cross,
                x,
                swapped(encoded, first),
                encoder_decoder_mask,
                None,
                decode=False,
                position=position,
            )
            x = add(x, normed, y, 0)

        def between(hidden: jax.Array) -> jax.Array:
            hidden = site.constrain(hidden, axes.BATCH_AXES, axes.SEQLEN_AXES, axes.HIDDEN_TP_AXES)
            return dropout(hidden, self.intermediate_dropout, self.intermediate_dropout_dims)

        own = site.child("mlp")
        normed = self._norm()(own, x)
        expand = self._dense(
            "mlp", (len(self.mlp_activations), self.mlp_hidden_size), x, prefix="wi_"
        )
        contract = self._dense("mlp", x.shape[-1:], x, row=True, prefix="wo_")
        x = add(
            x,
            normed,
            functions.mlp(own, normed, expand, contract, self.mlp_activations, between),
            self.drop_path,
        )
        return swapped(
            self._norm()(site.child("output_layernorm"), x) if self.output_layernorm else x, first
        )
