"""The LoRA adapters that an engine's requests choose among by name."""

import itertools
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from graphswitch.models.adapter_pool import AdapterPool, PooledModel, rank_of, sites_of
from graphswitch.models.loaded import LoadedModel
from graphswitch.models.parts import Linear
from graphswitch.models.protocol import NO_ADAPTER, Adapter, Model

from . import checks
from .params import MAX_NAME_LENGTH

MIN_RANKS = 256  # that a pool has room for
Source = str | os.PathLike[str]


class Adapters:
    """There is no pool until `open`. A pool that is full is replaced by one of twice the size.

    Args:
        read: gives the model's linear layers with the adapter of that source, or with none.
    """

    def __init__(self, read: Callable[[Model, Source | None], list[Linear]]) -> None:
        self._read, self._lock, self._serials = read, threading.Lock(), itertools.count(1)
        self._pool: AdapterPool | None = None
        self._pooled: PooledModel | None = None
        self._by_name: dict[str, Adapter] = {}
        self._ranks: WeakKeyDictionary[Adapter, int] = WeakKeyDictionary()  # of those that a name or a request holds

    @property
    def names(self) -> list[str]:
        return list(self._by_name)

    def open(self, model: Model, sources: Any) -> None:
        """Make a pool with room for twice those adapters, and load them."""
        if not isinstance(sources, Mapping):
            raise TypeError("adapters must map each name to an adapter's folder or its Hugging Face name")
        read = {_checked(name, source): self._read(model, source) for name, source in sources.items()}
        with self._lock:
            self._make_room(model, 2 * sum(map(rank_of, read.values())))
            for name, linears in read.items():
                self._add(model, name, linears)

    def load(self, model: Model, name: str, source: Source) -> None:
        _checked(name, source)
        linears = self._read(model, source)
        with self._lock:
            self._add(model, name, linears)

    def unload(self, name: str) -> None:
        with self._lock:
            self._find(name)
            del self._by_name[name]

    def with_pool(self, model: Model) -> Model:
        """The model on the pool as it is now, which has every adapter that has been chosen so far."""
        if (pool := self._pool) is None:
            return model
        model = model.base if isinstance(model, PooledModel) else model
        if not isinstance(model, LoadedModel) or model.decoder.device != pool.device:
            raise ValueError("the model has changed so that its adapters cannot apply; make a new engine")
        pooled = self._pooled
        if pooled is None or pooled.base is not model or pooled.pool is not pool:
            pooled = self._pooled = PooledModel(model, pool)
        return pooled

    def chosen(self, name: str | None) -> Adapter:
        return NO_ADAPTER if name is None else self._find(name)

    def _find(self, name: str) -> Adapter:
        if (adapter := self._by_name.get(name)) is None:
            known = f"this engine has {', '.join(map(repr, self.names))}" if self._by_name else "use load_adapter"
            raise ValueError(f"there is no adapter {name!r}; {known}")
        return adapter

    def _add(self, model: Model, name: str, linears: list[Linear]) -> None:
        first, ranks = 0, max(rank_of(linears), 1)
        for other, its_ranks in sorted(self._ranks.items(), key=lambda item: item[0].choice):
            if other.choice < first + ranks:
                first = other.choice + its_ranks
        pool = self._make_room(model, first + ranks)
        pool.write(first, linears)
        adapter = Adapter(first, next(self._serials))
        self._ranks[adapter], self._by_name[name] = ranks, adapter

    def _make_room(self, model: Model, ranks: int) -> AdapterPool:
        if self._pool is None:
            sites = list(map(sites_of, self._read(model, None)))
            self._pool = AdapterPool(sites, max(ranks, MIN_RANKS), model.spec.dtype, model.spec.device)
        elif ranks > self._pool.ranks:
            self._pool = self._pool.grown(max(ranks, 2 * self._pool.ranks))
        return self._pool


def _checked(name: Any, source: Any) -> str:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"an adapter must be a folder or a Hugging Face name, not {type(source).__name__}")
    if not checks.text("an adapter's name", name, MAX_NAME_LENGTH):
        raise ValueError("an adapter's name is empty")
    return str(name)
