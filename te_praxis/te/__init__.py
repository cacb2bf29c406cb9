"""Transformer Engine 2.2's Praxis templates, with its fields, defaults and variable paths."""

from te_praxis.compat import versions

versions.check_pax()

from te_praxis.te.attention import DotProductAttention, MultiHeadAttention, RelativePositionBiases  # noqa: E402
from te_praxis.te.base import TransformerEngineBaseLayer  # noqa: E402
from te_praxis.te.dense import FusedSoftmax, LayerNorm, LayerNormLinear, LayerNormMLP, Linear  # noqa: E402
from te_praxis.te.enums import AttnBiasType, AttnMaskType, Format, QKVLayout, SoftmaxType, TransformerLayerType  # noqa: E402
from te_praxis.te.resources import (  # noqa: E402
    BATCH_AXES,
    HEAD_AXES,
    HIDDEN_AXES,
    HIDDEN_TP_AXES,
    JOINED_AXES,
    SEQLEN_AXES,
    SEQLEN_CP_AXES,
    SEQLEN_TP_AXES,
    W_FSDP_AXES,
    W_JOINED_AXES,
    W_NO_SHARD_AXES,
    W_TP_AXES,
    DelayedScaling,
    MeshResource,
    extend_logical_axis_rules,
    fp8_autocast,
)
from te_praxis.te.transformer import TransformerLayer  # noqa: E402

__all__ = ['AttnBiasType', 'AttnMaskType', 'BATCH_AXES', 'DelayedScaling', 'DotProductAttention', 'Format', 'FusedSoftmax', 'HEAD_AXES', 'HIDDEN_AXES', 'HIDDEN_TP_AXES', 'JOINED_AXES', 'LayerNorm', 'LayerNormLinear', 'LayerNormMLP', 'Linear', 'MeshResource', 'MultiHeadAttention', 'QKVLayout', 'RelativePositionBiases', 'SEQLEN_AXES', 'SEQLEN_CP_AXES', 'SEQLEN_TP_AXES', 'SoftmaxType', 'TransformerEngineBaseLayer', 'TransformerLayer', 'TransformerLayerType', 'W_FSDP_AXES', 'W_JOINED_AXES', 'W_NO_SHARD_AXES', 'W_TP_AXES', 'extend_logical_axis_rules', 'fp8_autocast']
