"""One run of the user's function in one mode: it is held to that mode, fed the leader's tokens, and recorded."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from graphswitch.core.core import EngineCore
from graphswitch.core.kv.pages import Pages
from graphswitch.core.request import Request
from graphswitch.ops import Finish
from graphswitch.ops.runtime.scope import FallbackError, FallbackWarning, is_invariant
from graphswitch.ops.runtime.torch_internals import tree_leaves
from graphswitch.switch import scopes
from graphswitch.switch.decoder.call import Call
from graphswitch.switch.traced.step import continued_cache

from .audit import Audit
from .baseline import Numbers, Prompt, by_layer, forked_rng
from .own_code import JudgedCall, judged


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
    hidden: int  # the model's hidden size
    rope_scales_from: int | None  # the length past which the model's RoPE changes
    recomputes_past: int | None  # the length at which a growing sequence is computed again
    request: Request
    is_plain: bool  # its token is simply the highest logit
    prompt: Prompt | None = None  # if it has images
    picks: list[int] = field(default_factory=list)  # up to the step at which it finished
    logits: list[Tensor] = field(default_factory=list)
    scores: list[Tensor] = field(default_factory=list)
    cached: Tensor | None = None  # its keys and values, as in `Numbers`

    def numbers(self) -> Numbers:
        assert self.cached is not None
        return Numbers(torch.stack(self.logits), self.cached)


class CapturedCall(NamedTuple):
    name: str
    indices: list[Tensor]  # its integer arguments, which stay the same until a token flips
    results: list[Tensor]


class Run:
    """Runs the function as it is constructed, and is the `Observer` of that run's scope.

    The leader is the run in `reference`. It picks the tokens, and every later run is fed those.
    """

    def __init__(self, function: Callable[[], Any], mode: str, leader: "Run | None", audit: Audit | None) -> None:
        self.mode = mode
        self.audit = audit
        self._leader = leader
        self._cores: WeakSet[EngineCore] = WeakSet()
        self.rows: list[Row] = []
        self.captured: list[CapturedCall] = []
        self.judged: list[JudgedCall] = []
        self.returned: list[Any] = []
        self.error: Exception | None = None
        with scopes.opened(scopes.Options(mode, invariant=is_invariant()), None) as scope:
            scope.observer = self
            scope.audit = audit
            self.report = scope.report
            try:
                with forked_rng(), warnings.catch_warnings():
                    warnings.simplefilter("ignore", FallbackWarning)  # the result lists them
                    self.returned = _copies(tree_leaves(function()))
            except Exception as error:
                if isinstance(error, Unrepeatable) or (leader is None and not isinstance(error, FallbackError)):
                    raise
                self.error = error

    def generating(self, call: Call, requests: Sequence[Request], is_plain: bool) -> "_Generation":
        if call.core not in self._cores:  # so that every run computes the same tokens, in the same blocks
            self._cores.add(call.core)
            call.core.in_turn(call.core.cache.forget_prefixes)
        decoder, spec = call.model.decoder, call.model.spec
        rows = []
        for index, request in enumerate(requests):
            request.collected.logits, request.collected.scores = [], []
            row = Row(
                model=call.module,
                hidden=decoder.hidden_size,
                rope_scales_from=spec.rope_scales_from,
                recomputes_past=spec.recomputes_past,
                request=request,
                is_plain=is_plain,
                prompt=Prompt(call.input_ids, call.mask, call.arguments, index) if request.media else None,
            )
            rows.append(row)
        fed = None if self._leader is None else self._leader.rows[len(self.rows) : len(self.rows) + len(rows)]
        if fed is not None and list(map(_prompt, fed)) != list(map(_prompt, rows)):
            raise Unrepeatable(self.mode)
        self.rows += rows
        if self.audit is not None:
            self.audit.begin(decoder)
        return _Generation(self, call, rows, fed)

    def own_code(self, model: nn.Module, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        if self.audit is not None:
            self.audit.enter(model, is_next_step=continued_cache(kwargs) is not None)
        result, judgement = judged(model, (args, kwargs), run)
        if judgement is not None:
            self.judged.append(judgement)
        self.returned_from("model", (args, kwargs), result)
        return result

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

    def stepped(self, finished: Sequence[bool]) -> None:
        """The requests are paused, with their new tokens."""
        for index, row in enumerate(self.rows):
            request, fed = row.request, None if self.fed is None else self.fed[index].request
            logits, scores = request.collected.logits, request.collected.scores
            assert logits is not None and scores is not None
            # The call takes from the front of these lists whatever it returns.
            logits_at, scores_at = len(logits) - len(request.output), len(scores) - len(request.output)
            while (step := len(row.logits)) < len(request.output):
                place = request.prompt_len + step
                if not finished[index]:
                    row.picks.append(request.tokens[place])
                row.logits.append(logits[logits_at + step].cpu())
                row.scores.append(scores[scores_at + step].cpu())
                if fed is None or (place >= len(fed.tokens) and request.speculator is not None):
                    continue  # drafts may go past the end that a criterion has yet to make
                if place >= len(fed.tokens):
                    raise Unrepeatable(self.run.mode)
                if request.tokens[place] != fed.tokens[place]:
                    request.rewrite(place, fed.tokens[place : place + 1])
                    del logits[logits_at + step + 1 :], scores[scores_at + step + 1 :]
                    request.finish = fed.finish if place + 1 == len(fed.tokens) else Finish.RUNNING
        if self.run.audit is not None:
            self.run.audit.step += 1

    def ended(self) -> None:
        for row in self.rows:
            for kept in (row.picks, row.logits, row.scores):
                del kept[len(row.request.output) :]
        if self.fed is not None and [len(row.logits) for row in self.fed] != [len(row.logits) for row in self.rows]:
            raise Unrepeatable(self.run.mode)
        cache = self.call.core.cache
        for row in self.rows:
            pages = Pages(cache, np.ones((1, row.request.kv.computed), bool), [row.request.kv.blocks])
            row.cached = by_layer([pages.read(i, slice(None)) if x.heads else [] for i, x in enumerate(cache.shapes)])


def _prompt(row: Row) -> list[int]:
    return row.request.tokens[: row.request.prompt_len]


def _copies(leaves: list[Any]) -> list[Any]:
    return [leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
