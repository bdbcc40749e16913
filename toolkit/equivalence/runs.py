"""One run of the user's function in one mode: it is held to that mode, fed the leader's tokens, and recorded."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from graphswitch.adapter.call import Call
from graphswitch.engine.loop import Loop
from graphswitch.engine.pages import Pages
from graphswitch.engine.request import Request
from graphswitch.ops.scope import FallbackError, FallbackWarning, is_invariant
from graphswitch.switch import scopes

from .audit import Audit
from .baseline import Numbers, by_token


class Unrepeatable(ValueError):
    def __init__(self, mode: str) -> None:
        super().__init__(
            f"the function called generate differently when it ran again, in {mode}; "
            "gs.verify runs it several times, so it must start from the same prompts each time"
        )


@dataclass
class Row:
    """One row of one `generate` call."""

    model: nn.Module
    hidden: int
    stretches_from: int | None
    request: Request
    is_plain: bool  # its token is simply the highest logit
    picks: list[int] = field(default_factory=list)  # up to the step at which it finished
    logits: list[Tensor] = field(default_factory=list)
    scores: list[Tensor] = field(default_factory=list)
    cached: Tensor | None = None

    def numbers(self) -> Numbers:
        assert self.cached is not None
        return Numbers(torch.stack(self.logits), self.cached)


class CapturedCall(NamedTuple):
    name: str
    indices: list[Tensor]  # its integer arguments, which stay the same until a token flips
    results: list[Tensor]


class Run:
    """The `Observer` of its scope. It is made by running the function.

    The leader is the run in `reference`. It picks the tokens, and every later run is fed those.
    """

    def __init__(self, function: Callable[[], Any], mode: str, leader: "Run | None", audit: Audit | None) -> None:
        self.mode, self.audit, self._leader = mode, audit, leader
        self.rows: list[Row] = []
        self.captured: list[CapturedCall] = []
        self.returned: list[Any] = []
        self.error: Exception | None = None
        with scopes.opened(scopes.Options(mode, invariant=is_invariant()), None) as scope:
            scope.observer, scope.audit, self.report = self, audit, scope.report
            gpus = range(torch.cuda.device_count() * torch.cuda.is_initialized())
            try:
                with torch.random.fork_rng(gpus), warnings.catch_warnings():
                    warnings.simplefilter("ignore", FallbackWarning)  # the result lists them
                    self.returned = _copies(tree_leaves(function()))
            except Exception as error:
                if isinstance(error, Unrepeatable) or (leader is None and not isinstance(error, FallbackError)):
                    raise
                self.error = error

    def generating(self, call: Call, requests: Sequence[Request], is_plain: bool) -> "_Generation":
        rows = [
            Row(call.model, len(call.decoder.final_norm.weight), call.decoder.stretches_from, request, is_plain)
            for request in requests
        ]
        fed = None if self._leader is None else self._leader.rows[len(self.rows) : len(self.rows) + len(rows)]
        if fed is not None and list(map(_prompt, fed)) != list(map(_prompt, rows)):
            raise Unrepeatable(self.mode)
        self.rows += rows
        if self.audit is not None:
            self.audit.begin(call.decoder)
        return _Generation(self, call, rows, fed)

    def returned_from(self, name: str, arguments: Any, result: Any) -> None:
        indices = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor) and not leaf.is_floating_point()]
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        self.captured.append(CapturedCall(name, _copies(indices), _copies(results)))


class _Generation(NamedTuple):
    """Follows one `generate` call of a run. `fed` are the leader's rows for the same call."""

    run: Run
    call: Call
    rows: list[Row]
    fed: list[Row] | None

    def stepped(self, loop: Loop, finished: Sequence[bool]) -> None:
        logits, scores = (tensor.cpu() for tensor in loop.emitted())
        for index, row in enumerate(self.rows):
            if not finished[index]:
                row.picks.append(row.request.tokens[-1])
            if self.fed is not None:
                if len(row.logits) == len(self.fed[index].logits):
                    raise Unrepeatable(self.run.mode)
                loop.replace_last_token(row.request, self.fed[index].request.output[len(row.logits)])
            row.logits.append(logits[index])
            row.scores.append(scores[index])
        if self.run.audit is not None:
            self.run.audit.step += 1

    def ended(self) -> None:
        if self.fed is not None and len(self.fed[0].logits) != len(self.rows[0].logits):
            raise Unrepeatable(self.run.mode)
        cache = self.call.resources.kv_cache
        for row in self.rows:
            pages = Pages(cache, np.ones((1, row.request.computed), bool), [row.request.blocks])
            row.cached = torch.stack([by_token(*pages.read(i, slice(None))) for i in range(cache.shape.layers)])


def _prompt(row: Row) -> list[int]:
    return row.request.tokens[: row.request.prompt_len]


def _copies(leaves: list[Any]) -> list[Any]:
    return [leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
