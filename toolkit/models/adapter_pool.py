"""Memory that many LoRA adapters share. Steps read it through tables, so a new adapter needs no new capture."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.ops import RoutedLowRank
from graphswitch.ops.runtime.trees import mapped

from .loaded import LoadedModel
from .parts import Linear
from .protocol import StepBytes


class Site(NamedTuple):
    """One weight of a linear layer, to which an adapter may be added."""

    inputs: int
    outputs: int
    column: int


def linears_in(layers: object) -> list[Linear]:
    found: list[Linear] = []
    mapped(layers, Linear, found.append)
    return found


def sites_of(linear: Linear) -> list[Site]:
    sites, column = [], 0
    for weight in linear.weights:
        outputs, inputs = weight.matrix.shape
        sites.append(Site(inputs, outputs, column))
        column += outputs
    return sites


def rank_of(linears: Sequence[Linear]) -> int:
    """The most that an adapter has at any site."""
    return max((len(adapter.down) for linear in linears for adapter in linear.adapters), default=0)


class AdapterPool:
    """An adapter has the same run of ranks at every site, and its choice is the first of that run.

    On the CPU, ranks that have never been written take no memory.
    """

    def __init__(self, sites: Sequence[Sequence[Site]], ranks: int, dtype: torch.dtype, device: torch.device) -> None:
        def room(site: Site) -> RoutedLowRank:
            return RoutedLowRank(
                down=torch.empty(ranks, site.inputs, dtype=dtype, device=device),
                up=torch.empty(ranks, site.outputs, dtype=dtype, device=device).T,
                spans=torch.zeros(ranks, 2, dtype=torch.int64, device=device),
                scales=torch.zeros(ranks, dtype=torch.float32, device=device),
                column=site.column,
            )

        self.ranks, self._sites, self._dtype, self.device = ranks, sites, dtype, device
        with outside_inference_mode():
            self.by_linear = [tuple(map(room, own)) for own in sites]

    @torch.no_grad()
    def write(self, first: int, linears: Sequence[Linear]) -> None:
        """Copy in the adapter that those layers have, from that rank on."""
        for rooms, linear in zip(self.by_linear, linears, strict=True):
            by_column = {adapter.column: adapter for adapter in linear.adapters}
            for room in rooms:
                room.spans[first] = 0
                if (adapter := by_column.get(room.column)) is not None:
                    end = first + len(adapter.down)
                    room.down[first:end], room.up[:, first:end] = adapter.down, adapter.up
                    room.spans[first], room.scales[first] = room.spans.new_tensor([first, end]), adapter.scale
        if self.device.type == "cuda":  # steps may run on another stream
            torch.cuda.current_stream(self.device).synchronize()

    def grown(self, ranks: int) -> Self:
        """A larger copy. Requests that are running keep this one."""
        larger = type(self)(self._sites, ranks, self._dtype, self.device)
        for rooms, new_rooms in zip(self.by_linear, larger.by_linear, strict=True):
            for old, new in zip(rooms, new_rooms, strict=True):
                new.down[: self.ranks], new.up[:, : self.ranks] = old.down, old.up
                new.spans[: self.ranks], new.scales[: self.ranks] = old.spans, old.scales
        return larger


class PooledModel(LoadedModel):
    """A model whose layers also read a pool. A write to the pool is no change of the model."""

    def __init__(self, base: LoadedModel, pool: AdapterPool) -> None:
        rooms = iter(pool.by_linear)
        layers = mapped(base.decoder.layers, Linear, lambda each: each._replace(adapters=each.adapters + next(rooms)))
        super().__init__(base.decoder._replace(layers=layers))
        self.base, self.pool, self.weight_bytes = base, pool, base.weight_bytes

    @property
    def step_bytes(self) -> StepBytes:
        return self.base.step_bytes

    def values(self) -> bytes:
        return self.base.values()

    def marks(self) -> object:
        return self.base.marks()
