"""One sequence being generated: what was asked, what the scheduler owns, and what is collected."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphswitch.choices import Speculate
from graphswitch.models.protocol import NO_ADAPTER, Adapter, Model
from graphswitch.models.step import Output
from graphswitch.ops import Finish, Reasoning
from graphswitch.ops.runtime.scope import Scope

from .grammar_matcher import GrammarMatcher
from .media import Media

FOREVER = 2**62
_revisions = itertools.count()


class NoValidToken(RuntimeError):
    def __str__(self) -> str:
        return (
            "cannot sample: the scores hold inf or nan (NaN), or every token is ruled out; "
            "check the weights, the dtype, the temperature and any logits processors"
        )


class StateSlot:
    """A recurrent state's slot, in use while this object lives. Its `index` may change after the core's turn."""

    def __init__(self, index: int) -> None:
        self.index = index


@dataclass(frozen=True)
class Settings:
    """How a request picks its tokens and when it ends. The ops' docstrings give each one's meaning."""

    max_new_tokens: int = FOREVER
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    bans: tuple[tuple[int, int], ...] = ()  # a token id, and the output length below which it is banned
    end_ids: tuple[int, ...] = ()
    stops: tuple[tuple[int, ...], ...] = ()
    reasoning_ids: tuple[int, int] = (-1, -1)  # end-of-thinking and newline
    ids_after_reasoning: tuple[int, ...] = ()  # if any, the only ones allowed in `Reasoning.ENDED`
    biases: tuple[tuple[int, float], ...] = ()
    grammar: str | None = None  # in llguidance's Lark
    model_end_ids: tuple[int, ...] = ()  # those of `end_ids` that are not the request's own, and that end a grammar
    refuses_nan: bool = False  # otherwise greedy decoding takes NaN for the maximum, as transformers' does

    @cached_property
    def longest_stop(self) -> int:
        return max(map(len, self.stops), default=0)


@dataclass
class RequestOptions:
    """What a request's client asks of the core, apart from how tokens are picked.

    Attributes:
        holds_blocks: it keeps its blocks after it has finished, until it is aborted.
        is_processed: its client picks its tokens. A step leaves `unsampled` for that, and the request then waits.
        runs_ahead: nothing changes the model between its steps, so a GPU may start one before the last is read.
        takes_prefix: False if every position must be computed.
        salt: only requests with the same one share prefixes. With None, it shares none.
        caller: if it is not 0, the scheduler is fair between requests that have different ones.
        speculate: the option of that name.
        adapter: among its model's routed adapters.
    """

    holds_blocks: bool = False
    is_processed: bool = False
    runs_ahead: bool = False
    takes_prefix: bool = True
    salt: str | None = ""
    caller: int = 0
    speculate: Speculate = None
    adapter: Adapter = NO_ADAPTER


class PromptHidden:
    """A prompt's final hidden states [tokens, hidden], as far as they have been computed or reused."""

    def __init__(self, tokens: int) -> None:
        self.states = torch.empty(tokens, 0)

    def write(self, start: int, hidden: Tensor) -> None:
        """Those past the prompt's end are left out."""
        if not self.states.shape[1]:
            self.states = hidden.new_empty(len(self.states), hidden.shape[1])
        place = self.states[start : start + len(hidden)]
        place.copy_(hidden[: len(place)])


class PromptLogits(PromptHidden):
    """For a model that gives logits in place of hidden states. They are large, so only the last step's are kept."""

    def __init__(self) -> None:
        super().__init__(tokens=0)
        self.start = 0

    def write(self, start: int, hidden: Tensor) -> None:
        self.start, self.states = start, hidden


@dataclass
class Collected:
    """What steps give a request besides its tokens. A field that is None is not collected.

    Attributes:
        logits, scores: a row for each new token, before and after the penalties and filters.
        hidden: runs of final hidden states, each with its first position.
        prompt_logprobs: for each prompt token but the first, its log-probability, and those of the
            `prompt_alternatives` likeliest tokens there. They are made from `prompt_hidden`.
    """

    logits: list[Tensor] | None = None
    scores: list[Tensor] | None = None
    hidden: list[tuple[int, Tensor]] | None = None
    prompt_hidden: PromptHidden | None = None
    prompt_logprobs: list[tuple[float, dict[int, float]]] | None = None
    prompt_alternatives: int = 0


@dataclass(eq=False)
class KVState:
    """What a sequence has in the cache. A row of a direct call has one too.

    Attributes:
        computed: how many of its tokens are there.
        states: of its recurrent layers, by the number of tokens that they have seen.
        keeps_windows: its blocks stay whole after the sliding windows have passed them.
        rewinds_to: its tokens may be rewritten from here on, so the states since then are kept.
        forked_at: the number of tokens after which its forks start, so that state is kept too.
    """

    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    states: dict[int, StateSlot] = field(default_factory=dict)
    keeps_windows: bool = False
    rewinds_to: int = FOREVER
    forked_at: int = 0


@dataclass
class SchedulerState:
    """What the scheduler notes of a request.

    Attributes:
        fork_of: an earlier request with the same prompt, whose blocks it shares.
        chunk_ends: numbers of tokens at which a chunk ends, since other requests will want to start from there.
        recompute_after: with more tokens than this, those that it has computed are no longer right.
        reused: how many of its prompt's tokens the cache supplied.
        last_step: the number of the last step that it could run in, or 0.
        runs_alone: it was in a step that failed.
    """

    fork_of: "Request | None" = None
    chunk_ends: set[int] = field(default_factory=set)
    recompute_after: int = FOREVER
    reused: int = 0
    last_step: int = 0
    runs_alone: bool = False


class Checkpoint(NamedTuple):
    """What a step changes in a request. The lists are given by their lengths."""

    tokens: int
    computed: int = 0
    reasoning: Reasoning = Reasoning.THINKING
    logits: int = 0
    scores: int = 0


@dataclass(eq=False, repr=False)
class Request:
    """The core writes to a request only while it is runnable. While it is paused, its client may.

    Attributes:
        tokens: the prompt, then the output.
        matcher: follows its settings' grammar.
        pause_at: with this many tokens it is left out of steps, and keeps its blocks.
        last_token_time: at first, when it came. With None, it counts in no report's figures.
        drafts, draft_source: for the coming step to check, and the report's name for where they are from.
        scope: the requests of one call have the same one, and fail together.
        revision: a unique number, which is replaced whenever anything but a step changes the request.
    """

    tokens: list[int]
    settings: Settings
    seed: int = 0
    media: Media | None = None
    matcher: GrammarMatcher | None = None
    options: RequestOptions = field(default_factory=RequestOptions)
    collected: Collected = field(default_factory=Collected)
    kv: KVState = field(default_factory=KVState)
    scheduling: SchedulerState = field(default_factory=SchedulerState)
    pause_at: int = FOREVER
    last_token_time: float | None = None

    prompt_len: int = field(init=False)
    finish: Finish = Finish.RUNNING
    reasoning: Reasoning = Reasoning.THINKING
    drafts: list[int] = field(default_factory=list)
    draft_source: str = ""
    unsampled: Output | None = None
    error: BaseException | None = None

    model: Model = field(init=False)
    scope: Scope = field(init=False)
    speculator: Any = None  # a `Speculator`, whose module imports this one
    revision: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)

    def __getstate__(self) -> dict[str, Any]:
        """Another rank binds the request to its own model."""
        local = "model", "scope", "speculator", "matcher"
        return {name: value for name, value in vars(self).items() if name not in local}

    def bind(self, model: Model, scope: Scope) -> "Request":
        self.model, self.scope = model, scope
        self.revise()
        return self

    def unbind(self) -> None:
        """An ended request must not keep the weights alive."""
        vars(self).pop("model", None)
        self.speculator = None

    def rewrite(self, start: int, tokens: list[int]) -> None:
        """Replace the tokens from `start` on. The blocks that hold those must not be shared."""
        self.kv.computed = min(self.kv.computed, start)
        self.tokens[start:] = tokens
        self.revise()

    def revise(self) -> None:
        self.revision = next(_revisions)

    def checkpoint(self) -> Checkpoint:
        logits, scores = self.collected.logits or (), self.collected.scores or ()
        return Checkpoint(len(self.tokens), self.kv.computed, self.reasoning, len(logits), len(scores))

    def restore(self, checkpoint: Checkpoint) -> None:
        self.kv.computed, self.reasoning = checkpoint.computed, checkpoint.reasoning
        self.rewrite(checkpoint.tokens, [])
        if self.collected.logits:
            del self.collected.logits[checkpoint.logits :]
        if self.collected.scores:
            del self.collected.scores[checkpoint.scores :]
        self.finish, self.drafts, self.unsampled = Finish.RUNNING, [], None
        if self.speculator is not None:
            self.speculator.forget(self)

    def start_again(self) -> None:
        """Forget all that has been computed for the request. It must be in no core."""
        self.restore(Checkpoint(tokens=self.prompt_len))
        for kept in (self.collected.hidden, self.collected.prompt_logprobs):
            if kept:
                kept.clear()
        self.error, self.scheduling.last_step = None, 0

    @property
    def is_runnable(self) -> bool:
        return not self.finish and len(self.tokens) < self.pause_at and self.unsampled is None

    @property
    def step_key(self) -> tuple[object, ...]:
        """Requests share a step only if this is the same."""
        scope = self.scope
        alone = scope if self.scheduling.runs_alone else None
        return self.model.structure, scope.mode, scope.strict, scope.invariant, scope.interceptor, scope.audit, alone

    @property
    def is_scoring_prompt(self) -> bool:
        return self.collected.prompt_hidden is not None and self.kv.computed < self.prompt_len

    @property
    def needs_hidden(self) -> bool:
        return self.is_scoring_prompt or self.collected.hidden is not None

    @property
    def keeps_only_tokens(self) -> bool:
        keeps_logits = self.collected.logits is not None or self.collected.scores is not None
        return not (keeps_logits or self.options.is_processed or self.needs_hidden)

    @property
    def pending(self) -> int:
        """How many of its tokens are still to be computed."""
        return len(self.tokens) - self.kv.computed

    @property
    def tokens_left(self) -> int:
        """How many more it may generate."""
        return self.prompt_len + self.settings.max_new_tokens - len(self.tokens)

    @property
    def is_decoding(self) -> bool:
        return self.prompt_len <= self.kv.computed == len(self.tokens) - 1

    @property
    def is_reasoning(self) -> bool:
        return self.settings.reasoning_ids[0] >= 0 and self.reasoning != Reasoning.ANSWERING

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_len :]
