"""The transformer's feed-forward block."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from praxis import base_layer, pax_fiddle
from praxis.layers import activations, linears, transformers

from te_praxis import ops
from te_praxis.layers import collective, fallback, norms

_ACTIVATIONS = {
    activations.GELU: "gelu",
    activations.ReLU: "relu",
    activations.SiLU: "silu",
    activations.SquaredReLU: "squared_relu",
    activations.Swish: "silu",
}


class MLP(transformers.TransformerFeedForward):
    """Praxis's TransformerFeedForward, with biases, activation, gate and padding in one kernel.

    Attributes:
      sequence_parallel: gather tokens before the first products, and scatter them after the last.
        The tensor axis is the one that the `ffn0` annotation gives to the hidden dimension.
      overlap: do so in rings that overlap with the products.
      backend: that of `te_praxis.ops`.
    """

    ln_tpl: pax_fiddle.Config[base_layer.BaseLayer] = base_layer.template_field(norms.LayerNorm)
    sequence_parallel: bool = False
    overlap: bool = False
    backend: str = "auto"

    @staticmethod
    def stock_reason(layer: Any) -> str | None:
        """Why the activation of this layer, or of this config of one, cannot be fused."""
        if layer.activation_tpl.cls not in _ACTIVATIONS:
            return f"no kernel has the activation {layer.activation_tpl.cls.__name__}"
        return fallback.replaced_template(
            layer, "fflayer_tpl", linears.FeedForward
        ) or fallback.replaced_template(layer.fflayer_tpl, "bias_tpl", linears.Bias)

    def _compute_ffns(
        self, inputs: jax.Array, paddings: jax.Array | None, ap_ff0: Any = None
    ) -> jax.Array:
        first = [self.ffn_layer1_gate] if self._is_ffn1_gated else []
        first.append(self.ffn_layer1)
        *columns, row = (getattr(layer, "linear", layer) for layer in (*first, self.ffn_layer2))
        with collective.products(self, ap_ff0, [(linear, inputs) for linear in columns], row):
            if fallback.is_stock(self, self.stock_reason(self)):
                return super()._compute_ffns(inputs, paddings, ap_ff0)
            hidden = self._activate(first, inputs, None if self.apply_padding_first else paddings)
            hidden = base_layer.maybe_shard(hidden, ap_ff0, self.mesh_axis_names)
            self.add_summary("activation_rms", lambda: transformers._rms(hidden), verbosity=4)
            return self.ffn_layer2(self.relu_dropout(hidden))

    def _activate(
        self, layers: list[linears.FeedForward], inputs: jax.Array, paddings: jax.Array | None
    ) -> jax.Array:
        products = [checkpoint_name(layer.linear(inputs), layer.checkpoint_str) for layer in layers]
        biases = [layer.bias.theta.b if self.has_bias else None for layer in layers]
        exact = not getattr(self.activation_tpl, "approximate", True)
        options: dict[str, Any] = {
            "activation": "exact_gelu" if exact else _ACTIVATIONS[self.activation_tpl.cls],
            "row_scale": None if paddings is None else 1.0 - paddings[..., 0],
            "backend": self.backend,
        }
        dtype = jnp.result_type(*products, *jax.tree.leaves([biases, options["row_scale"]]))
        fused: Any = ops.gated_activation if self._is_ffn1_gated else ops.bias_activation
        return fused(*(x.astype(dtype) for x in products), *biases, **options)
