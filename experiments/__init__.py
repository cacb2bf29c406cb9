"""Registered Paxml experiments. `te-praxis train --exp=NAME` takes any of these names."""

from .encoder_decoder import EncoderDecoder220M
from .gpt import Gpt3_5B, Gpt3_126M, Gpt3_175B
from .llama import Llama7B, Llama70B, LlamaLongContext, SmallLlama
from .mixtral import Mixtral8x7B, SmallMixtral

__all__ = [
    "EncoderDecoder220M",
    "Gpt3_5B",
    "Gpt3_126M",
    "Gpt3_175B",
    "Llama7B",
    "Llama70B",
    "LlamaLongContext",
    "Mixtral8x7B",
    "SmallLlama",
    "SmallMixtral",
]
