"""The models that a server has, by the names that requests give."""

import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

from graphswitch.engine.engine import Engine

from .errors import ApiError
from .protocols.fields import Json
from .retrieval.encoders import Embedder, Reranker

Model = Engine | Embedder | Reranker


class Generator(NamedTuple):
    engine: Engine
    adapter: str | None = None


Served = Generator | Embedder | Reranker
T = TypeVar("T", bound=Served)
_PURPOSES = {Generator: "generates text", Embedder: "makes embeddings", Reranker: "reranks"}


class Catalog:
    """Each of an engine's adapters counts as a model. Only the event loop touches the counts of sequences in flight.

    Args:
        max_sequences: that may run or wait on each model, with its adapters.
    """

    def __init__(self, models: Mapping[str, Model], max_sequences: int) -> None:
        self.max_sequences, self._created = max_sequences, int(time.time())
        self.engines = [model for model in models.values() if isinstance(model, Engine)]
        self._by_name: dict[str, Served] = {
            name: Generator(model) if isinstance(model, Engine) else model for name, model in models.items()
        }
        self._by_name |= {name: Generator(engine, name) for engine in self.engines for name in engine.adapters}
        self._in_flight = dict.fromkeys(models.values(), 0)

    @property
    def names(self) -> list[str]:
        return list(self._by_name)

    def named(self, name: str) -> Served:
        if name not in self._by_name:
            problem = f"there is no model {name[:200]!r} here; use {' or '.join(map(repr, self._by_name))}"
            raise ApiError(404, problem, "model", "model_not_found")
        return self._by_name[name]

    def of_kind(self, name: str, kind: type[T]) -> T:
        if not isinstance(served := self.named(name), kind):
            others = [repr(other) for other, its in self._by_name.items() if isinstance(its, kind)]
            advice = f"use {' or '.join(others)}" if others else f"no model here {_PURPOSES[kind]}"
            raise ApiError(400, f"{name} only {_PURPOSES[type(served)]}; {advice}", "model")
        return served

    def card(self, name: str, for_anthropic: bool) -> Json:
        self.named(name)
        if not for_anthropic:
            return {"id": name, "object": "model", "created": self._created, "owned_by": "graphswitch"}
        created = datetime.fromtimestamp(self._created, UTC).isoformat()
        return {"id": name, "type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}

    def reserve(self, served: Served, count: int) -> Callable[[], None]:
        """Returns the function that gives the places back."""
        model = served.engine if isinstance(served, Generator) else served
        if self._in_flight[model] + count > self.max_sequences:
            problem = f"the server is at its limit of {self.max_sequences:,} sequences; try again soon"
            raise ApiError(503, problem, code="overloaded")
        self._in_flight[model] += count

        def release() -> None:
            self._in_flight[model] -= count

        return release
