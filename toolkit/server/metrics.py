"""What `/metrics` says, in Prometheus's format."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graphswitch.engine.engine import Engine

_GAUGES = {
    "running": "Sequences in the batch",
    "waiting": "Sequences that wait for a place in it",
    "blocks_in_use": "Cache blocks that running sequences hold",
    "num_blocks": "The most cache blocks",
    "preemptions": "Sequences that have had to give up their blocks",
}
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self, engine: Engine | None) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.responses = Counter("graphswitch_responses", "By route and status", ["route", "status"], registry=registry)
        self._tokens = Counter("graphswitch_tokens", "Of finished requests, by kind", ["kind"], registry=registry)
        self.first_token = Histogram(
            "graphswitch_time_to_first_token_seconds", "Of streams", buckets=_SECONDS, registry=registry
        )
        if engine is not None:
            for field, meaning in _GAUGES.items():
                Gauge(f"graphswitch_{field}", meaning, registry=registry).set_function(partial(_stat, engine, field))

    def count_tokens(self, prompt: int, cached: int, new: int) -> None:
        for kind, count in (("prompt", prompt), ("cached", cached), ("completion", new)):
            self._tokens.labels(kind).inc(count)

    def text(self) -> bytes:
        return generate_latest(self._registry)


class ResponseCounter:
    """A path that is no route's counts as "other", so that clients cannot make labels."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(getattr(scope.get("route"), "path", "other"), message["status"]).inc()
            await send(message)

        await self._app(scope, receive, counted)


def _stat(engine: Engine, field: str) -> float:
    return float(getattr(engine.stats, field))
