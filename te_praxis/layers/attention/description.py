"""What an attention layer computes, whichever of Praxis's classes spells it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from praxis import base_layer, py_utils

from te_praxis.layers.base import AttentionLayer
from te_praxis.layers.masks import CompactMask, Mask
from te_praxis.layers.templates import LayerTpl


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description:
    """The settings of one attention computation, in a form common to all three layers.

    It computes softmax(cap(scale * q k + bias), sinks) v, for queries and keys that are normed and
    rotated.

    Attributes:
      logit_cap: 0 for none.
      sinks: for each head or for all, one more logit that has no value.
      zero_if_blind: a query that sees no key gives zeros, and not the mean of all values.
      annotation: the sharding of [batch, tokens, heads, head_dim].
    """

    scale: float
    logit_cap: float
    sinks: jax.Array | float | None
    dropout_rate: float = 0.0
    dropout_rng: jax.Array | None = None
    zero_if_blind: bool = False
    annotation: Sequence[Any] | None


class AttentionVariants(AttentionLayer):
    """The fields that current architectures add. At their defaults they change nothing.

    Attributes:
      sliding_window: a query sees only keys fewer than this many tokens away, so under a causal
        mask this many, with its own. It is for self-attention.
      qk_norm_tpl: a norm for each head's queries and keys, before RoPE.
      qk_norm_over_heads: that norm takes all of a token's heads together, as OLMo 2's does.
      learned_sinks: each head learns one more logit for its softmax, which has no value.
      query_scale: multiplies the logits, in place of 1 / sqrt(head size).
    """

    sliding_window: int | None = None
    qk_norm_tpl: LayerTpl | None = base_layer.template_field(None)
    qk_norm_over_heads: bool = False
    learned_sinks: bool = False
    query_scale: float | None = None


def set_up(layer: AttentionVariants) -> None:
    """Checks the `AttentionVariants` fields, and creates their norms and sinks.

    Call it after the stock layer's `setup`.
    """
    window = layer.sliding_window
    if not (window is None or (isinstance(window, int) and window > 0)):
        raise ValueError(f"sliding_window must be a positive integer or None, but is {window!r}.")
    if layer.learned_sinks and getattr(layer, "attention_extra_logit", None) is not None:
        raise ValueError("learned_sinks takes the place of attention_extra_logit. Set only one.")
    if layer.qk_norm_tpl is not None:
        dim = layer.dim_per_head or layer.hidden_dim // layer.num_heads
        key_heads = getattr(layer, "num_kv_heads", layer.num_heads)
        for name, heads in (("query_norm", layer.num_heads), ("key_norm", key_heads)):
            size = heads * dim if layer.qk_norm_over_heads else dim
            layer.create_child(name, layer.qk_norm_tpl.clone().set(dim=size))
    elif layer.qk_norm_over_heads:
        raise ValueError("qk_norm_over_heads needs a qk_norm_tpl.")
    if layer.learned_sinks:
        sinks = base_layer.WeightHParams(
            shape=[layer.num_heads],
            init=base_layer.WeightInit.Constant(0.0),
            mesh_shape=layer.mesh_shape,
            tensor_split_dims_mapping=[None] if layer.mesh_shape else None,
        )
        layer.create_variable("sinks", sinks)


def of(
    layer: AttentionVariants, *, dropout_source: base_layer.BaseLayer, **own: Any
) -> Description:
    """Builds a layer's `Description` from its cap, its sinks and the class's `own` settings.

    Args:
      dropout_source: the layer whose random stream dropout draws from.
    """
    extra_logit = getattr(layer, "attention_extra_logit", None)
    fixed_sink = None if extra_logit is None else float(extra_logit)
    return Description(
        logit_cap=max(layer.atten_logit_cap or 0.0, 0.0),
        sinks=layer.theta.sinks if layer.learned_sinks else fixed_sink,
        dropout_rng=dropout_source.next_prng_key() if own.get("dropout_rate") else None,
        **own,
    )


def _window(layer: AttentionVariants, *, is_cross_attention: bool) -> int | None:
    if layer.sliding_window is not None and is_cross_attention:
        raise ValueError(
            f"{layer.name} has a sliding_window, which is for self-attention. "
            "Give the layer a cross_atten_tpl without one."
        )
    return layer.sliding_window


def _hide_distant(mask: jax.Array, distances: jax.Array, window: int) -> jax.Array:
    hidden = py_utils.get_large_negative_number(mask.dtype)
    return jnp.where(jnp.abs(distances) < window, mask, hidden)


def within_window(layer: AttentionVariants, mask: Mask, queries: int, keys: int) -> Mask:
    """The mask of whole sequences, without the keys that the layer's window hides."""
    # Praxis passes no flag here, but its Transformer gives the child this name.
    is_cross_attention = queries != keys or layer.name == "cross_attention"
    if (window := _window(layer, is_cross_attention=is_cross_attention)) is None:
        return mask
    if isinstance(mask, CompactMask):
        return dataclasses.replace(mask, window=(window - 1, window - 1))
    return _hide_distant(mask, jnp.arange(queries)[:, None] - jnp.arange(keys), window)


def step_within_window(
    layer: AttentionVariants,
    x: jax.Array,
    mask: jax.Array,
    time_step: jax.Array,
    is_cross_attention: bool,
) -> jax.Array:
    """The mask of a decoding step, without the keys that the layer's window hides.

    `x` is [batch, model], or [batch, tokens, model].
    """
    if (window := _window(layer, is_cross_attention=is_cross_attention)) is None:
        return mask
    steps = jnp.arange(x.shape[1] if x.ndim == 3 else 1) + jnp.asarray(time_step, jnp.int32)
    return _hide_distant(mask, steps[:, None] - jnp.arange(mask.shape[-1]), window)
