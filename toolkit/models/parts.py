"""What a description is made of: references to a model's weights, and the few numbers that say how to use them."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from graphswitch.ops import Dense, Quantised

Weights = tuple[Any, ...]  # all Packed, or else Dense or Quantised; of stacks, all are Dense or none is
Entry = tuple[tuple[int, ...], torch.dtype]  # a cache tensor's shape for one block or one state, and its dtype
Group = Literal["blocks", "windows", "states"]


class Linear(NamedTuple):
    """Weights whose outputs lie side by side."""

    weights: Weights
    adapters: tuple[Any, ...] = ()  # any LowRank, and then any RoutedLowRank


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    bias: Tensor | None = None  # a layer norm has one; an RMS norm does not
    offset: float = 0.0  # added to an RMS norm's weight


class NoNorm(NamedTuple):
    """In place of a norm: the residual stream as it is, in the dtype of that name."""

    dtype: str


class DynamicScaling(NamedTuple):
    """Dynamic NTK scaling of RoPE: the last arguments of `stretched_rope_angles`."""

    rule: str
    base: float
    trained: int
    factor: float
    unit: int


class LongRope(NamedTuple):
    inv_freq: Tensor  # for more than `trained` tokens
    trained: int
    recomputes: bool  # a sequence that grows past that is computed again, with these throughout


class Rope(NamedTuple):
    inv_freq: Tensor
    scale: float = 1.0
    stretch: DynamicScaling | None = None
    long: LongRope | None = None
    axes: tuple[int, ...] = ()  # in multimodal RoPE, whether each pair turns by an image token's time, row or column


class Attention(NamedTuple):
    qkv: Linear
    out: Linear
    scale: float
    window: int = 0
    q_norm: Norm | None = None
    k_norm: Norm | None = None  # with q_norm's eps and offset
    alternating: bool = False  # the keys and values come as k0, v0, k1, v1
    cap: float | None = None  # of the scores
    sinks: Tensor | None = None
    is_gated: bool = False  # in qkv, each query is followed by a gate for its head's result
    value_eps: float | None = None  # if so, the values are RMS-normalised
    sees_ahead: bool = False  # an image's tokens see each other both ways
    sizes: tuple[int, int] | None = None  # its KV heads and their size, in place of the cache's
    source: int | None = None  # the earlier layer whose keys and values it reads; qkv then has only queries
    wide_norms: tuple[Norm, Norm] | None = None  # of all the queries together, and of all the keys
    head_gate: Linear | None = None  # the sigmoid of each output scales one head's result
    sharpening: tuple[float, int] | None = None  # the last arguments of `position_scales`, by which queries grow


class LatentAttention(NamedTuple):
    """Queries are taken into the latent space and results back out of it, so no key or value is ever expanded."""

    q_down: tuple[Linear, Norm] | None
    q: Linear  # for each head, a plain part and then a rotary part
    kv: Linear  # the latent, then the rotary key
    kv_norm: Norm
    into_latent: Dense  # [heads, rank, plain dims]
    out_of_latent: Dense  # [heads, value dims, rank]
    out: Linear
    scale: float
    interleaved: bool
    window: int = 0


class ShortConv(NamedTuple):
    """In place of attention: a gated `causal_conv`."""

    into: Linear
    out: Linear
    weight: Tensor  # [channels, taps]
    bias: Tensor | None = None


class DeltaRule(NamedTuple):
    """The last arguments of `gated_delta`."""

    log_rate: Tensor
    step_bias: Tensor
    norm: Tensor
    eps: float


class DeltaNet(NamedTuple):
    """In place of attention: `causal_conv`, and then `gated_delta`."""

    into: Linear  # queries, keys and values, which are the convolution's channels, and then the gates
    out: Linear
    weight: Tensor  # [channels, taps]
    key_dim: int
    rule: DeltaRule


class Mlp(NamedTuple):
    up: Linear  # gate and up, if gated
    down: Linear
    activation: str
    gated: bool = True


class Router(NamedTuple):
    """Its weight, and then the arguments of `route_experts`."""

    weight: Dense
    top_k: int
    scoring: str = "softmax"
    normalise: bool = True
    scale: float = 1.0
    bias: Tensor | None = None
    groups: int = 1
    kept_groups: int = 1


class Mxfp4(NamedTuple):
    """A stack of experts, for `mxfp4_routed_linear`."""

    blocks: Tensor
    exponents: Tensor
    bias: Tensor


class Reweighing(NamedTuple):
    """The last arguments of `reweigh_experts`."""

    floor: float
    scale: float = 1.0
    scales: Tensor | None = None


class Mixture(NamedTuple):
    """Gated experts, as stacks for `routed_linear`."""

    router: Router
    up: Weights
    down: Weights
    activation: str
    shared: Mlp | None = None
    parts: int = 1  # 2 if `up` lists the gates and then the ups
    shared_gate: Linear | None = None  # the sigmoid of its one output scales the shared expert
    clamp: tuple[float, float] | None = None  # the numbers of `clamped_swiglu`, which is then the activation
    reweighing: Reweighing | None = None


class MlpAndMixture(NamedTuple):
    """Gemma 4's sum of the two. The router and the experts read the residual stream, each through a norm of its own."""

    mlp: Mlp
    after_mlp: Norm
    router_norm: Norm
    router_scale: float
    mixture_norm: Norm
    mixture: Mixture
    after_mixture: Norm


class PerLayerInput(NamedTuple):
    """A third part of a layer, in which the residual stream gates that layer's own embedding of the token."""

    gate: Linear
    activation: str
    out: Linear
    scale: float
    norm: Norm


class Scalar(NamedTuple):
    value: Tensor  # [1], in any floating dtype


class Layer(NamedTuple):
    attention_norm: Norm | NoNorm
    attention: Attention | LatentAttention | ShortConv | DeltaNet
    mlp_norm: Norm | NoNorm
    mlp: Mlp | Mixture | MlpAndMixture
    rope: int | None = 0  # which of the decoder's
    after_attention: Norm | None = None
    after_mlp: Norm | None = None
    residual_scale: float = 1.0  # of what each half adds, before an RMS norm
    group: int | None = None  # of the ranks over which each half's result is summed
    own_input: PerLayerInput | None = None
    scalar: Scalar | None = None  # by which the residual stream is multiplied at the end


class VocabShard(NamedTuple):
    """The token ids that one rank of a group has."""

    group: int
    rank: int
    bounds: tuple[int, ...]  # each rank's first id, and then the size of the vocabulary

    @property
    def start(self) -> int:
        return self.bounds[self.rank]

    @property
    def end(self) -> int:
        return self.bounds[self.rank + 1]


class Embedding(NamedTuple):
    table: Tensor | Quantised
    scale: float = 1.0
    position_table: Tensor | None = None
    norm: Norm | None = None
    scales_given: bool = True  # whether the scale applies to `inputs_embeds` too
    share: VocabShard | None = None
    replaced: tuple[tuple[int, int], ...] = ()  # ids that are looked up as others


class PerLayerEmbedding(NamedTuple):
    """Each layer's own input is its part of a second table's row, plus its part of a projection of the embedding."""

    embedding: Embedding
    projection: Linear
    scale: float
    norm: Norm


class Head(NamedTuple):
    linear: Linear
    scale: float = 1.0
    cap: float | None = None
    share: VocabShard | None = None
    exact: Dense | None = None  # the weight that `linear` is a quantised copy of, which scores the best tokens again

    @property
    def is_one_matmul(self) -> bool:
        """If so, its logits can be rounded as they are made."""
        has_more = self.cap is not None or self.share is not None or self.exact is not None
        return self.scale == 1 and not has_more and not self.linear.adapters


class CacheShape(NamedTuple):
    layers: int
    kv_heads: int
    head_dim: int
    latent: int = 0  # if so, a layer has one cache, of this many dims and then the rotary key's
    is_quantised: bool = False  # if so, a layer has 8-bit keys and values, and then their scales

    def of_block(self, size: int, dtype: torch.dtype) -> list[Entry]:
        """The shape and dtype of each of a layer's tensors."""
        if self.latent:
            return [((size, self.head_dim), dtype)]
        shapes = (self.kv_heads, self.head_dim, size), (self.kv_heads, size, self.head_dim)
        if self.is_quantised:
            return [*((shape, torch.int8) for shape in shapes), ((self.kv_heads, 2, size), torch.float32)]
        return [(shape, dtype) for shape in shapes]


class LayerShape(NamedTuple):
    """What a layer keeps between steps. A group's layers are allocated together. With none, it reads another's."""

    group: Group | None
    heads: CacheShape | None = None
    window: int = 0
    states: tuple[Entry, ...] = ()

    def entries(self, block_size: int, dtype: torch.dtype) -> list[Entry]:
        return list(self.states) if self.heads is None else self.heads.of_block(block_size, dtype)


class Decoder(NamedTuple):
    embedding: Embedding
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Head
    cache: CacheShape
    ropes: tuple[Rope, ...] = ()
    context: int | None = None  # the most tokens that the model is meant for
    per_layer: PerLayerEmbedding | None = None

    @property
    def device(self) -> torch.device:
        return self.final_norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.final_norm.weight.dtype

    @property
    def vocab(self) -> int:
        if self.embedding.share is not None:
            return self.embedding.share.bounds[-1]
        table = self.embedding.table
        return len(table) if isinstance(table, Tensor) else table.outputs

    @property
    def hidden_size(self) -> int:
        return len(self.final_norm.weight)


def windows_of(decoder: Decoder) -> list[int]:
    """Each layer's sliding window, or 0 for none."""
    return [getattr(layer.attention, "window", 0) for layer in decoder.layers]
