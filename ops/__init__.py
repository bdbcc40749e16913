"""The ops that a step is made of. The names in `__all__` are public; the submodules are not."""

from .activations import activation, gated_activation
from .activations import apply_gate as apply_gate
from .activations import clamped_swiglu as clamped_swiglu
from .adapters import LowRank, add_low_rank
from .adapters import RoutedLowRank as RoutedLowRank
from .adapters import add_routed_low_rank as add_routed_low_rank
from .attention import paged_attention
from .dense_attention import attention_by_token as attention_by_token
from .dense_attention import dense_attention
from .dense_attention import packed_attention as packed_attention
from .experts import combine_experts, routed_linear
from .experts import reweigh_experts as reweigh_experts
from .latent import latent_cache_write, rope_join
from .long_rope import long_rope_angles as long_rope_angles
from .lookup import embedding
from .lookup import replace_token as replace_token
from .lossless import Packed as Packed
from .matmul import Dense, linear
from .matmul import bulk_linear as bulk_linear
from .mxfp4 import mxfp4_routed_linear as mxfp4_routed_linear
from .norms import layer_norm, rms_norm
from .norms import unit_heads as unit_heads
from .packing import last_tokens, pack_tokens
from .penalties import apply_penalties
from .quantised import Quantised, quantised_embedding, quantised_linear, quantised_routed_linear
from .quantised_cache import quantised_cache_write
from .quantiser import quantise
from .recurrent import causal_conv as causal_conv
from .recurrent import gated_delta as gated_delta
from .rope import rope_angles, rope_cache_write, rope_heads
from .routing import expert_load, route_experts
from .sampling import filter_logits, sample_tokens
from .scaling import position_scales as position_scales
from .scaling import rescale
from .scaling import update_residual as update_residual
from .speculation import Reasoning, speculate_verify
from .state import Finish, update_state
from .steering import steer_logits as steer_logits
from .stretch import stretched_rope_angles

__all__ = [
    "Dense",
    "Finish",
    "LowRank",
    "Quantised",
    "Reasoning",
    "activation",
    "add_low_rank",
    "apply_penalties",
    "combine_experts",
    "dense_attention",
    "embedding",
    "expert_load",
    "filter_logits",
    "gated_activation",
    "last_tokens",
    "latent_cache_write",
    "layer_norm",
    "linear",
    "pack_tokens",
    "paged_attention",
    "quantise",
    "quantised_cache_write",
    "quantised_embedding",
    "quantised_linear",
    "quantised_routed_linear",
    "rescale",
    "rms_norm",
    "rope_angles",
    "rope_cache_write",
    "rope_heads",
    "rope_join",
    "route_experts",
    "routed_linear",
    "sample_tokens",
    "speculate_verify",
    "stretched_rope_angles",
    "update_state",
]
