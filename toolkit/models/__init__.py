"""The one decoder, and the descriptions that read a model into it. The names in `__all__` are public."""

from .architectures import llama, gpt2, dense, mixtures, gemma, hybrids, telechat2, multimodal  # noqa: F401, I001 - the manual's order
from .architectures.llama import LlamaLike
from .foreign import ForeignModel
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
from .unsupported import Unsupported
from .inspection.reading import linears
from .inspection.registry import Description, register
from .inspection.registry import read_model as read_model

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
