"""The one decoder, and the descriptions that read a model into it. The names in `__all__` are public."""

from . import llama, gpt2, dense, mixtures, gemma, hybrids, telechat2, multimodal  # noqa: F401, I001 - the manual's order
from .foreign import ForeignModel
from .llama import LlamaLike
from .parts import (
    Attention,
    CacheShape,
    Decoder,
    Embedding,
    Head,
    LatentAttention,
    Layer,
    Mixture,
    Mlp,
    Norm,
    Rope,
    Router,
)
from .reading import Unsupported, linears
from .registry import Description, register
from .registry import read_model as read_model

__all__ = [
    "Attention",
    "CacheShape",
    "Decoder",
    "Description",
    "Embedding",
    "ForeignModel",
    "Head",
    "LatentAttention",
    "Layer",
    "LlamaLike",
    "Mixture",
    "Mlp",
    "Norm",
    "Rope",
    "Router",
    "Unsupported",
    "linears",
    "register",
]
