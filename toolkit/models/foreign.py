"""Models written in another framework, which the engine drives on its own buffers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from graphswitch.choices import DTYPES
from graphswitch.ops.packing import locate_tokens
from graphswitch.ops.runtime.dlpack import as_tensor

from .parts import CacheShape, LayerShape
from .protocol import ModelSpec, StepBytes
from .step import LayerCache, Output, Step
from .weights import digest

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


class OpaqueModel(ABC):
    """The `Model` for code that computes its own steps on our cache. Logits stand in for its hidden states."""

    def __init__(self, spec: ModelSpec, weight_bytes: int = 0) -> None:
        self.spec = spec
        self.structure = os.urandom(16)  # nothing is known of it, so it shares nothing with another
        self.weight_bytes, self.step_bytes = weight_bytes, StepBytes(weight_bytes)

    @property
    def plain(self) -> Self:
        return self

    @property
    def compiled(self) -> Self:
        return self

    def __call__(self, step: Step, cache: Sequence[LayerCache], needs_hidden: bool = True) -> Output:
        if len(step.token_ids) == len(step.seq_lens):
            logits = self.logits(step, cache)
            return Output(hidden=logits, logits=logits)
        if not needs_hidden:
            logits = self.logits(step, cache)
            return Output(hidden=logits.new_empty(len(step.token_ids), 0), logits=logits)
        logits = self.logits(_row_for_each_token(step), cache)
        return Output(hidden=logits, logits=logits[step.query_starts[1:] - 1])

    @abstractmethod
    def logits(self, step: Step, cache: Sequence[LayerCache]) -> Tensor:
        """Of each row's last token, in float32."""

    @abstractmethod
    def values(self) -> bytes | None: ...

    @abstractmethod
    def marks(self) -> object: ...


def uniform_layers(shape: CacheShape) -> tuple[LayerShape, ...]:
    """Layers that all keep every token."""
    return (LayerShape("blocks", shape._replace(layers=1)),) * shape.layers


class LoadedForeign(OpaqueModel):
    """Only a foreign model knows its weights. If it is borrowed, its `weights_version` stands for them."""

    def __init__(self, model: ForeignModel, is_borrowed: bool) -> None:
        super().__init__(_checked_spec(model))
        self._model, self._is_borrowed = model, is_borrowed

    def logits(self, step: Step, cache: Sequence[LayerCache]) -> Tensor:
        convert = type(self._model).from_dlpack
        foreign_step = ForeignStep(
            token_ids=convert(step.token_ids),
            positions=convert(step.positions),
            slot_mapping=convert(step.slot_mapping),
            query_starts=convert(step.query_starts),
            query_lens=convert(step.query_starts.diff()),
            seq_lens=convert(step.seq_lens),
            block_tables=convert(step.block_tables),
            mask=lambda: convert(dense_mask(step)),
        )
        returned = self._model.forward(foreign_step, [tuple(map(convert, layer)) for layer in cache])
        logits, expected = as_tensor(returned, "what forward returns"), [len(step.seq_lens), self.spec.vocab]
        if list(logits.shape) != expected:
            raise ValueError(f"forward must return logits of shape {expected}, not {list(logits.shape)}")
        return logits.float()

    def values(self) -> bytes | None:
        if not self._is_borrowed:
            return b""
        version = self._model.weights_version
        return None if version is None else digest(version)

    def marks(self) -> object:
        return self._model.weights_version if self._is_borrowed else None


def _checked_spec(model: ForeignModel) -> ModelSpec:
    name, head_dim = type(model).__name__, model.latent_dim or model.head_dim
    sizes = {field: getattr(model, field, None) for field in ("layers", "vocab_size", "kv_heads")}
    sizes["head_dim or latent_dim"] = head_dim
    for field, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must set {field} to a positive integer, not {size!r}")
    if model.dtype not in DTYPES:
        raise ValueError(f"{name}.dtype must be 'float32', 'float16' or 'bfloat16', not {model.dtype!r}")
    return ModelSpec(
        device=torch.empty(0, device=model.device).device,  # which turns "cuda" into the current GPU
        dtype=getattr(torch, model.dtype),
        vocab=model.vocab_size,
        layers=uniform_layers(CacheShape(model.layers, model.kv_heads, head_dim, model.latent_dim)),
        context=model.context,
    )


def dense_mask(step: Step) -> Tensor:
    _, seen = _rows_and_lengths(step)
    return torch.arange(int(step.seq_lens.max()), device=seen.device) < seen[:, None]


def _row_for_each_token(step: Step) -> Step:
    row, seen = _rows_and_lengths(step)
    starts = torch.arange(len(row) + 1, device=row.device)
    return step._replace(
        query_starts=starts, seq_lens=seen, block_tables=step.block_tables[row], prompt_lens=step.prompt_lens[row]
    )


def _rows_and_lengths(step: Step) -> tuple[Tensor, Tensor]:
    """For each token, its row, and how many of the row's tokens it sees."""
    row, offset, _ = locate_tokens(step.query_starts, len(step.token_ids))
    return row, (step.seq_lens - step.query_starts.diff())[row] + offset + 1
