"""Llama with a mixture of experts in place of each MLP."""

from typing import Any

from paxml.experiment_registry import register
from praxis.pax_fiddle import Config

from te_praxis import layers

from .llama import Llama7B, SmallLlama


class _Experts:
    NUM_EXPERTS, TOP_K = 8, 2

    def stack(self: Any, **settings: Any) -> Config:
        experts = Config(
            layers.MixtureOfExperts,
            top_k=self.TOP_K,
            z_loss_weight=1e-3,
            ln_tpl=self.norm(),
            activation_tpl=self.mlp().activation_tpl,
            use_gated_activation=self.USE_GATED_ACTIVATION,
            internal_gshard_variance_scaling_fan_in_init=False,
        )
        every_layer = list(range(1 if self.USE_REPEATED_LAYER else self.NUM_LAYERS))
        own = {
            "num_experts": self.NUM_EXPERTS,
            "moe_layers": every_layer,
            "moe_layer_tpl": experts,
        }
        return super().stack(**own | settings)  # type: ignore[misc]


@register
class Mixtral8x7B(_Experts, Llama7B):
    """Eight hosts with eight GPUs: each expert is split over four, in two replicas."""

    HIDDEN_DIMS, NUM_KV_HEADS, ROPE_THETA = 14_336, 8, 1e6
    ICI_MESH_SHAPE, DCN_MESH_SHAPE = [1, 2, 4], [2, 4, 1]
    SEQUENCE_PARALLEL = True
    GLOBAL_BATCH = 64


@register
class SmallMixtral(_Experts, SmallLlama):
    """Trains on two cores."""

    HIDDEN_DIMS = 192
