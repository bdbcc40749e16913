"""The ops that a step is made of. The names in `__all__` are public; the submodules are not."""

from .activations import activation, gated_activation
from .attention import paged_attention
from .lookup import embedding
from .matmul import Dense, linear
from .norms import layer_norm, rms_norm
from .packing import last_tokens, pack_tokens
from .penalties import apply_penalties
from .rope import rope_angles, rope_cache_write
from .sampling import filter_logits, sample_tokens
from .speculation import Reasoning, speculate_verify
from .state import Finish, update_state

__all__ = [
    "Dense",
    "Finish",
    "Reasoning",
    "activation",
    "apply_penalties",
    "embedding",
    "filter_logits",
    "gated_activation",
    "last_tokens",
    "layer_norm",
    "linear",
    "pack_tokens",
    "paged_attention",
    "rms_norm",
    "rope_angles",
    "rope_cache_write",
    "sample_tokens",
    "speculate_verify",
    "update_state",
]
