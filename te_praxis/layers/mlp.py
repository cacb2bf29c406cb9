"""The transformer's feed-forward block."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from praxis import base_layer, pax_fiddle
from praxis.layers import activations, linears, transformers

from te_praxis import ops
from te_praxis.fp8 import Recipe
from te_praxis.fp8.products import Activation
from te_praxis.layers import fallback, fp8_state, norms
from te_praxis.layers.products import Products

_ACTIVATIONS = {
    activations.GELU: "gelu",
    activations.ReLU: "relu",
    activations.SiLU: "silu",
    activations.SquaredReLU: "squared_relu",
    activations.Swish: "silu",
}


def activation_name(template: Any) -> str:
    return _ACTIVATIONS[template.cls] if getattr(template, "approximate", True) else "exact_gelu"


def unknown_activation(template: Any) -> str | None:
    return (
        None
        if template.cls in _ACTIVATIONS
        else f"no kernel has the activation {template.cls.__name__}"
    )


class MLP(transformers.TransformerFeedForward):
    """Praxis's TransformerFeedForward, with biases, activation, gate and padding in one kernel.

    Attributes:
      sequence_parallel: gather tokens before the first products, and scatter them after the last.
        The tensor axis is the one that the `ffn0` annotation gives to the hidden dimension.
      overlap: do so in rings that overlap with the products.
      fp8: a recipe from `te_praxis.fp8`, for the products.
      backend: that of `te_praxis.ops`.
    """

    ln_tpl: pax_fiddle.Config[base_layer.BaseLayer] = base_layer.template_field(norms.LayerNorm)
    sequence_parallel: bool = False
    overlap: bool = False
    fp8: Recipe | None = None
    backend: str = "auto"

    @staticmethod
    def stock_reason(layer: Any) -> str | None:
        """Why the activation of this layer, or of this config of one, cannot be fused."""
        return (
            unknown_activation(layer.activation_tpl)
            or fallback.replaced_template(layer, "fflayer_tpl", linears.FeedForward)
            or fallback.replaced_template(layer.fflayer_tpl, "bias_tpl", linears.Bias)
        )

    def setup(self) -> None:
        super().setup()
        fp8_state.add_to(self, *self._feed_forward_names)

    @property
    def _feed_forward_names(self) -> tuple[str, ...]:
        return ("ffn_layer1_gate", "ffn_layer1", "ffn_layer2")[not self._is_ffn1_gated :]

    def __call__(
        self,
        inputs: jax.Array,
        paddings: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> jax.Array:
        with fp8_state.taking_offers():
            return super().__call__(inputs, paddings, segment_ids)

    def _compute_ffns(
        self, inputs: jax.Array, paddings: jax.Array | None, ap_ff0: Any = None
    ) -> jax.Array:
        children = {name: getattr(self, name) for name in self._feed_forward_names}
        *first, last = children.values()
        if self.norm_policy in (
            "pre",
            "primer_hybrid",
        ):  # stock has only constrained the norm's result
            fp8_state.same_as_last_offer(inputs)
        products = Products.of(
            self, ap_ff0, inputs, {n: getattr(c, "linear", c) for n, c in children.items()}
        )
        if fallback.is_stock(self, self.stock_reason(self)):
            with products.answering(*[inputs] * len(first)):
                return super()._compute_ffns(inputs, paddings, ap_ff0)

        with products.answering(*[inputs] * (0 if products.in_fp8 else len(first))):
            hidden = self._activate(
                first, inputs, None if self.apply_padding_first else paddings, products
            )
            hidden = fp8_state.passing_on(
                hidden, base_layer.maybe_shard(hidden, ap_ff0, self.mesh_axis_names)
            )
            self.add_summary("activation_rms", lambda: transformers._rms(hidden), verbosity=4)
            return last(self.relu_dropout(hidden))

    def _activate(
        self,
        layers: list[linears.FeedForward],
        inputs: jax.Array,
        paddings: jax.Array | None,
        products: Products,
    ) -> jax.Array:
        biases = [layer.bias.theta.b if self.has_bias else None for layer in layers]
        row_scale = None if paddings is None else 1.0 - paddings[..., 0]
        activation = activation_name(self.activation_tpl)
        if products.in_fp8:
            given = dict(zip(("bias", "up_bias"), biases, strict=False)) | {"row_scale": row_scale}
            operands = {name: x.astype(jnp.float32) for name, x in given.items() if x is not None}
            names = tuple(layer.checkpoint_str for layer in layers)
            return products.activated(
                inputs, Activation(operands, ops.ACTIVATIONS.index(activation), names)
            )
        xs = [checkpoint_name(layer.linear(inputs), layer.checkpoint_str) for layer in layers]
        dtype = jnp.result_type(*xs, *jax.tree.leaves([biases, row_scale]))
        fused: Any = ops.gated_activation if self._is_ffn1_gated else ops.bias_activation
        return fused(
            *(x.astype(dtype) for x in xs),
            *biases,
            activation=activation,
            row_scale=row_scale,
            backend=self.backend,
        )
