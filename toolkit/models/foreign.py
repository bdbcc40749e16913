"""Models written in another framework, which the engine drives on its own buffers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from graphswitch.ops import Dense
from graphswitch.ops.packing import locate_tokens
from graphswitch.ops.runtime.dlpack import as_tensor

from .parts import CacheShape, Decoder, Embedding, Head, Linear, Norm
from .step import LayerCache, Step

FOREIGN: "dict[str, type[ForeignModel]]" = {}


class ForeignStep(NamedTuple):
    """Packed tokens and their places, as int64 arrays. A row's queries are the last of its `seq_lens` tokens.

    Attributes:
        slot_mapping: block * block_size + offset for each token.
        mask: makes booleans [tokens, longest sequence], true where a token may see that position of its row.
    """

    token_ids: Any
    positions: Any
    slot_mapping: Any
    query_starts: Any
    query_lens: Any
    seq_lens: Any
    block_tables: Any
    mask: Callable[[], Any]


class ForeignModel:
    """Subclass it, set the attributes and write `forward`. Then give an instance to `gs.Engine`.

    With `class Mine(ForeignModel, architectures=[...])`, a folder whose config names one of those is opened by `load`.

    Attributes:
        latent_dim: if set, each layer has one cache [blocks, block_size, latent_dim] in place of keys and values.
        context: the most tokens in a request.
        weights_version: a number that you raise whenever you change the weights. With None, no prefix is reused.
    """

    layers: int
    vocab_size: int
    kv_heads: int = 1
    head_dim: int = 0
    latent_dim: int = 0
    context: int | None = None
    weights_version: int | None = None
    eos_token_ids: Sequence[int] = ()
    dtype: str = "float32"
    device: str = "cpu"
    from_dlpack: ClassVar[Any] = staticmethod(lambda tensor: tensor)

    def __init_subclass__(cls, architectures: Sequence[str] = ()) -> None:
        FOREIGN.update(dict.fromkeys([architectures] if isinstance(architectures, str) else architectures, cls))

    @classmethod
    def load(cls, folder: Path, config: dict[str, Any]) -> Self:
        raise NotImplementedError(f"{cls.__name__} names architectures, so it needs a load(folder, config)")

    def forward(self, step: ForeignStep, cache: list[tuple[Any, ...]]) -> Any:
        """Write the step's tokens into the cache, and return the logits [rows, vocab] of each row's last one.

        Each layer has keys [blocks, kv_heads, head_dim, block_size] and values [blocks, kv_heads, block_size,
        head_dim], as `gs.ops` takes them. Slots that have not been written may hold anything. A row may read what an
        earlier row of the same step writes.
        """
        raise NotImplementedError


def opaque_decoder(
    forward: Any, no_table: Tensor, cache: CacheShape, context: int | None, weights: Sequence[Tensor] = ()
) -> Decoder:
    """A model that computes its own steps. `no_table` is [vocab, 0], and gives the vocabulary, dtype and device."""
    return Decoder(
        embedding=Embedding(no_table),
        layers=(),
        final_norm=Norm(no_table, 0),
        head=Head(Linear(tuple(map(Dense, weights)))),
        cache=cache,
        context=context,
        foreign=forward,
    )


def read_foreign(model: ForeignModel) -> Decoder:
    sizes = {name: getattr(model, name, None) for name in ("layers", "vocab_size", "kv_heads")}
    for name, size in (sizes | {"head_dim or latent_dim": model.latent_dim or model.head_dim}).items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{type(model).__name__} must set {name} to a positive integer, not {size!r}")
    if model.dtype not in ("float32", "float16", "bfloat16"):
        raise ValueError(
            f"{type(model).__name__}.dtype must be 'float32', 'float16' or 'bfloat16', not {model.dtype!r}"
        )

    def forward(step: Step, cache: Sequence[LayerCache]) -> tuple[Tensor, Tensor]:
        cross = type(model).from_dlpack
        arrays = map(cross, (*step[:4], step.query_starts.diff(), step.seq_lens, step.block_tables))
        given = ForeignStep._make((*arrays, lambda: cross(dense_mask(step))))
        logits = as_tensor(model.forward(given, [tuple(map(cross, layer)) for layer in cache]), "what forward returns")
        if list(logits.shape) != (shape := [len(step.seq_lens), model.vocab_size]):
            raise ValueError(f"forward must return logits of shape {shape}, not {list(logits.shape)}")
        return nothing.new_empty(len(step.token_ids), 0), logits.float()

    nothing = torch.empty(model.vocab_size, 0, dtype=getattr(torch, model.dtype), device=model.device)
    shape = CacheShape(model.layers, model.kv_heads, model.latent_dim or model.head_dim, model.latent_dim)
    return opaque_decoder(forward, nothing, shape, model.context)


def dense_mask(step: Step) -> Tensor:
    row, offset, _ = locate_tokens(step.query_starts, len(step.token_ids))
    last_seen = (step.seq_lens - step.query_starts.diff())[row] + offset
    return torch.arange(int(step.seq_lens.max()), device=row.device) <= last_seen[:, None]
