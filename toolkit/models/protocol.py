"""All that the core and the engine know of a model, whether the built-in decoder computes it or its own code does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from .parts import LayerShape
from .step import LayerCache, Output, Step


class ModelSpec(NamedTuple):
    """A model's sizes, and what its steps need.

    Attributes:
        layers: what each layer keeps between steps.
        context: the most tokens that the model is meant for.
        is_built_in: its steps are made only of ops, so they can be padded, compiled and captured.
        is_sharded: its steps wait for other ranks.
        max_positions: the length past which it cannot run at all.
        rope_scales_from: the length past which RoPE scaling makes a prompt's keys depend on the prompt's length.
        recomputes_past: the length at which a growing sequence is computed again, as in Phi-3's LongRoPE.
    """

    device: torch.device
    dtype: torch.dtype
    vocab: int
    layers: tuple[LayerShape, ...]
    context: int | None = None
    is_built_in: bool = False
    is_sharded: bool = False
    max_positions: int | None = None
    rope_scales_from: int | None = None
    recomputes_past: int | None = None
    has_dynamic_rope: bool = False
    has_multimodal_rope: bool = False


@dataclass(frozen=True)
class Adapter:
    """One of a model's routed adapters. Its memory is not given to another while this object lives.

    Attributes:
        choice: for `add_routed_low_rank`.
        serial: tells apart those that have had the same choice.
    """

    choice: int
    serial: int = 0


NO_ADAPTER = Adapter(-1)


class StepBytes(NamedTuple):
    """The bytes of weights that a decode step reads."""

    shared: int
    experts: int = 0  # of all of them
    share_of_experts: float = 0.0  # that one token reads

    def for_rows(self, rows: int) -> float:
        """If the rows pick their experts independently."""
        return self.shared + self.experts * (1 - (1 - self.share_of_experts) ** rows)


class ModelForward(Protocol):
    """Runs one step, and writes its tokens into the cache."""

    spec: ModelSpec

    def __call__(self, step: Step, cache: Sequence[LayerCache], needs_hidden: bool = True) -> Output: ...


class Model(Protocol):
    """A model whose weights stay where they are for as long as this object lives.

    Attributes:
        structure: a digest of all but the weights' values. Captures are keyed by it, and cached prefixes by it and
            `values`.
    """

    spec: ModelSpec
    structure: bytes
    weight_bytes: int

    @property
    def step_bytes(self) -> StepBytes: ...

    @property
    def plain(self) -> ModelForward: ...

    @property
    def compiled(self) -> ModelForward: ...

    def values(self) -> bytes | None:
        """A digest of the weights as they are now, or None if that cannot be known. It may take a decode step."""

    def marks(self) -> object:
        """A value that changes with nearly any write to the weights, and is quick enough to read at each step."""
