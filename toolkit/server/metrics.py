"""What `/metrics` says, in Prometheus's format."""

from collections.abc import Sequence
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from graphswitch.engine.engine import Engine
from graphswitch.graphs.idle import idle_memory

_GAUGES = {
    "running": "Sequences in the batch",
    "waiting": "Sequences that wait for a place in it",
    "blocks_in_use": "Cache blocks that running sequences hold",
    "num_blocks": "The most cache blocks",
    "preemptions": "Sequences that have had to give up their blocks",
}
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self, engines: Sequence[Engine]) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.responses = Counter("graphswitch_responses", "By route and status", ["route", "status"], registry=registry)
        self._tokens = Counter("graphswitch_tokens", "Of finished requests, by kind", ["kind"], registry=registry)
        self.first_token = Histogram(
            "graphswitch_time_to_first_token_seconds", "Of streams", buckets=_SECONDS, registry=registry
        )
        idle = Gauge("graphswitch_idle_bytes", "Of captures and prefixes, up to the idle limit", registry=registry)
        idle.set_function(idle_memory)
        if engines:
            for field, meaning in _GAUGES.items():
                Gauge(f"graphswitch_{field}", meaning, registry=registry).set_function(partial(_stat, engines, field))

    def count_tokens(self, prompt: int, cached: int, new: int) -> None:
        for kind, count in (("prompt", prompt), ("cached", cached), ("completion", new)):
            self._tokens.labels(kind).inc(count)

    def text(self) -> bytes:
        return generate_latest(self._registry)


def _stat(engines: Sequence[Engine], field: str) -> float:
    return float(sum(getattr(engine.stats, field) for engine in engines))
