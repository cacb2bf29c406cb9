"""The enums. Fields that take one also take its value as a string."""

import enum


class TransformerLayerType(enum.Enum):
    ENCODER = "encoder"
    DECODER = "decoder"


class SoftmaxType(enum.Enum):
    SCALED = "scaled"
    SCALED_MASKED = "scaled_masked"
    SCALED_UPPER_TRIANG_MASKED = "scaled_upper_triang_masked"


class AttnBiasType(enum.Enum):
    NO_BIAS = "no_bias"
    PRE_SCALE_BIAS = "pre_scale_bias"
    POST_SCALE_BIAS = "post_scale_bias"


class AttnMaskType(enum.Enum):
    NO_MASK = "no_mask"
    PADDING_MASK = "padding"
    CAUSAL_MASK = "causal"
    PADDING_CAUSAL_MASK = "padding_causal"
    CAUSAL_BOTTOM_RIGHT_MASK = "causal_bottom_right"
    PADDING_CAUSAL_BOTTOM_RIGHT_MASK = "padding_causal_bottom_right"

    @classmethod
    def _missing_(cls, value: object) -> "AttnMaskType | None":
        spelt = {
            "causal_padding": cls.PADDING_CAUSAL_MASK,
            "causal_padding_bottom_right": cls.PADDING_CAUSAL_BOTTOM_RIGHT_MASK,
        }
        return spelt.get(str(value))


class QKVLayout(enum.Enum):
    BS3HD = "bs3hd"
    BSHD_BS2HD = "bshd_bs2hd"
    BSHD_BSHD_BSHD = "bshd_bshd_bshd"


class Format(enum.Enum):
    HYBRID = "hybrid"
    E4M3 = "e4m3"


def member[E: enum.Enum](kind: type[E], field: str, value: object) -> E:
    try:
        return kind(value.lower() if isinstance(value, str) else value)
    except ValueError:
        raise ValueError(
            f"{field} must be one of {[m.value for m in kind]}, but is {value!r}."
        ) from None
