"""An engine's requests, one step at a time. It has no thread or lock of its own."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from torch import Tensor

from graphswitch.eager.cpu import select_instruction_set
from graphswitch.engine.drafts import DraftModel, PromptLookup
from graphswitch.engine.kv_cache import KVCache
from graphswitch.engine.loop import Loop
from graphswitch.engine.request import Request
from graphswitch.engine.resources import Resources
from graphswitch.engine.scheduler import Policy
from graphswitch.engine.speculation import Speculator, Verification
from graphswitch.graphs.runner import Runner
from graphswitch.models.parts import Decoder
from graphswitch.ops.report import Report
from graphswitch.ops.scope import innermost
from graphswitch.ops.tolerance import same_values
from graphswitch.switch.scopes import new_scope

from .fingerprint import fingerprint
from .results import Piece, Result
from .ticket import Ticket, error_piece


class Plan(NamedTuple):
    """What an engine was made with."""

    policy: Policy
    block_size: int
    num_blocks: int
    reserves_all: bool  # or else the cache grows as it is needed
    draft_tokens: int  # 0 without speculation
    verification: Verification
    weights_may_change: bool
    draft_cost: float | None = None  # for the ranks of a group, whose own shares would each give another


class Way(NamedTuple):
    """How steps run."""

    mode: str
    strict: bool = False
    invariant: bool = False


class Reading(NamedTuple):
    """The models, as they were when a request came."""

    decoder: Decoder
    drafter: Decoder | None = None


class Stats(NamedTuple):
    """What an engine is doing, and has done.

    Attributes:
        running, waiting: requests.
        reused_tokens: prompt tokens that the prefix cache supplied.
    """

    running: int
    waiting: int
    blocks_in_use: int
    num_blocks: int
    steps: int
    preemptions: int
    reused_tokens: int


class Dispatcher:
    def __init__(self, plan: Plan, report: Report, send: Callable[[Piece], None] | None = None) -> None:
        self.tickets: dict[int, Ticket] = {}  # the unfinished, by id
        self._plan, self._report, self._send = plan, report, send
        self._by_request: dict[Request, Ticket] = {}
        self._reports: Counter[Report] = Counter()
        self._resources: dict[str, Resources] = {}
        self._loop: Loop | None = None
        self._weights: Tensor | None = None  # a fingerprint
        self._bits: tuple[object, ...] = ()  # what else the cached prefixes depend on
        self._totals: Counter[str] = Counter()

    @property
    def stats(self) -> Stats:
        loop, resources = self._loop, self._resources.get("target")
        running = 0 if loop is None else len(loop.running)
        counts = self._totals + (Counter() if loop is None else loop.scheduler.counts)
        in_use = 0 if resources is None else resources.kv_cache.pool.in_use
        history = (counts[name] for name in ("steps", "preemptions", "reused_tokens"))
        return Stats(running, max(len(self.tickets) - running, 0), in_use, self._plan.num_blocks, *history)

    def add(self, ticket: Ticket, reading: Reading) -> None:
        self.tickets[ticket.job.id] = self._by_request[ticket.request] = ticket
        self._reports.update(ticket.reports)
        try:
            self._loop = self._loop or self._start(reading)
            self._loop.submit(ticket.request)
        except Exception as error:
            self._fail(ticket, error)

    def cancel(self, id_: int) -> None:
        if (ticket := self.tickets.get(id_)) is not None:
            self._pass_on(ticket, partial(ticket.last_piece, "cancelled"))

    def step(self, way: Way) -> BaseException | None:
        """If it fails, so do the requests that were running, and the error is returned. Those that waited go on."""
        loop = self._loop
        assert loop is not None
        scope = new_scope(*way)
        scope.report_to([*self._reports, self._report])
        token = innermost.set(scope)
        try:
            bits = "eager" if way.mode == "replay" else way.mode, way.invariant, select_instruction_set()
            if bits != self._bits and loop.scheduler.prefixes is not None:
                loop.scheduler.prefixes.clear()
            self._bits = bits
            progress = loop.step()
        except BaseException as error:  # a user's kernel may raise anything, and nobody else would tell the callers
            spared = set(loop.scheduler.waiting) if loop.running else set()
            for ticket in [ticket for ticket in self.tickets.values() if ticket.request not in spared]:
                self._fail(ticket, error)
            return error
        finally:
            innermost.reset(token)
            scope.is_open = False
        for each in progress:
            ticket = self._by_request[each.request]
            self._pass_on(ticket, partial(ticket.take, each, loop.stepped))
        return None

    def free(self) -> None:
        self._resources = {}

    def _start(self, reading: Reading) -> Loop:
        plan, decoder = self._plan, reading.decoder
        cache, runner = self._resources_for("target", decoder, plan.block_size, plan.num_blocks)
        if not cache.pool.capacity:  # growth drops the captured steps, and only blocks that exist keep prefixes
            cache.pool.release(cache.pool.allocate(plan.num_blocks if plan.reserves_all else cache.least_blocks))
        if plan.policy.prefix_cache and plan.weights_may_change and decoder.foreign is None:
            earlier, self._weights = self._weights, fingerprint(decoder)
            if earlier is None or earlier.device != self._weights.device or not same_values(earlier, self._weights):
                cache.pool.forget_keys()
        speculator = None
        if plan.draft_tokens:
            source: PromptLookup | DraftModel = PromptLookup()
            if (drafter := reading.drafter) is not None:
                source = DraftModel(drafter, self._resources_for("drafter", drafter), decoder)
                source.cost = plan.draft_cost or source.cost
            speculator = Speculator(source, decoder.device, plan.draft_tokens, plan.verification.rule)
        return Loop(decoder, cache, runner, plan.policy, speculator, plan.verification)

    def _resources_for(self, role: str, decoder: Decoder, *sizes: int) -> Resources:
        if role not in self._resources or not self._resources[role].kv_cache.suits(decoder):
            self._resources[role] = Resources(KVCache(decoder, *sizes), Runner())
        return self._resources[role]

    def _pass_on(self, ticket: Ticket, next_piece: Callable[[], Piece | None]) -> None:
        """What goes wrong with one request's text or result is that request's alone."""
        try:
            piece = next_piece()
            result = ticket.result(piece.finish_reason) if piece is not None and piece.finish_reason else None
        except BaseException as error:  # `tokenizers` panics with one that is no Exception
            self._fail(ticket, error)
            return
        if piece is not None:
            (self._deliver if result is None else self._end)(ticket, piece, result)

    def _fail(self, ticket: Ticket, error: BaseException) -> None:
        self._end(ticket, error_piece(ticket.job.id, error), error)

    def _end(self, ticket: Ticket, piece: Piece, outcome: Result | BaseException | None) -> None:
        """The caller is told last, so that it finds the blocks free, and may then change the model."""
        del self.tickets[ticket.job.id], self._by_request[ticket.request]
        self._reports -= Counter(ticket.reports)
        if self._loop is not None:
            if not ticket.request.finish:
                with suppress(ValueError):  # it never got in
                    self._loop.remove(ticket.request)
            if not self.tickets:
                loop, self._loop = self._loop, None
                self._totals = self._totals + loop.scheduler.counts
                loop.close()
        self._deliver(ticket, piece, outcome)

    def _deliver(self, ticket: Ticket, piece: Piece, outcome: Result | BaseException | None) -> None:
        if self._send is not None:
            self._send(piece)
        ticket.job._deliver(None if piece.error else piece, outcome)
