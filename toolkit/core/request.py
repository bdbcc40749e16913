"""One sequence being generated."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from graphswitch.models.loaded import LoadedModel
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
    def widths(self) -> tuple[int, ...]:
        """As in a batch's layout."""
        longest_stop = max(map(len, self.stops), default=0)
        return len(self.end_ids), len(self.stops), longest_stop, len(self.bans), len(self.ids_after_reasoning)


@dataclass(eq=False, repr=False)
class Request:
    """The core writes to a request only while it is runnable. While it is paused, its client may.

    Attributes:
        pause_at: with this many tokens it is left out of steps, and keeps its blocks.
        holds_blocks: it keeps its blocks after it has finished, until it is aborted.
        runs_ahead: nothing changes the model between its steps, so a GPU may start one before the last is read.
        is_processed: its client picks its tokens. A step leaves `unsampled` for that, and then it waits.
        logits, scores: if they are lists, they get a row for each new token.
        hidden: if it is a list, it gets runs of final hidden states, each with its first position.
        last_token_time: at first, when it came. With None, it counts in no report's figures.
        error: why it has ended, if it failed.
        matcher: follows its settings' grammar.
        salt: only requests with the same one share prefixes. With None, it shares none.
        caller: if it is not 0, the scheduler is fair between those who have different ones.
        prompt_scores: if it is a list, it gets the log-probability of each prompt token but the first, and those of the
            `prompt_alternatives` likeliest there.
        reused: how many of its prompt's tokens the cache supplied.
        keeps_windows: its blocks stay whole after the sliding windows have passed them.
        states: of its recurrent layers, by the number of tokens that they have seen.
        rewinds_to: its client may `rewrite` it from here on, so the states since then are kept.
        waypoints: numbers of tokens at which a chunk ends, since others will want to start from there.
        forked_at: the waypoint at which its forks start.
        recompute_after: with more tokens than this, those that it has computed are no longer right.
    """

    tokens: list[int]  # the prompt, then the output
    settings: Settings
    seed: int = 0
    pause_at: int = FOREVER
    holds_blocks: bool = False
    is_processed: bool = False
    runs_ahead: bool = False
    takes_prefix: bool = True  # False if every position must be computed
    logits: list[Tensor] | None = None
    scores: list[Tensor] | None = None
    hidden: list[tuple[int, Tensor]] | None = None
    last_token_time: float | None = None
    media: Media | None = None
    keeps_windows: bool = False
    matcher: GrammarMatcher | None = None
    salt: str | None = ""
    caller: int = 0
    prompt_scores: list[tuple[float, dict[int, float]]] | None = None
    prompt_alternatives: int = 0

    prompt_len: int = field(init=False)
    computed: int = 0  # how many of the tokens are in the cache
    reused: int = 0
    blocks: list[int] = field(default_factory=list)
    states: dict[int, StateSlot] = field(default_factory=dict)
    rewinds_to: int = FOREVER
    waypoints: set[int] = field(default_factory=set)
    forked_at: int = 0
    recompute_after: int = FOREVER
    finish: Finish = Finish.RUNNING
    reasoning: Reasoning = Reasoning.THINKING
    drafts: list[int] = field(default_factory=list)  # for the coming step to check
    unsampled: Output | None = None
    error: BaseException | None = None

    model: LoadedModel = field(init=False)
    scope: Scope = field(init=False)  # the requests of one call have the same, and fail together
    speculator: Any = None  # a `Speculator`, whose module needs this one
    fork_of: "Request | None" = None  # an earlier one with the same prompt, whose blocks it shares
    revision: int = field(init=False)  # unique, and replaced whenever it changes otherwise than by a step
    last_step: int = 0
    runs_alone: bool = False  # it was in a step that failed

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)

    def __getstate__(self) -> dict[str, Any]:
        """Another rank binds it to its own model."""
        local = "model", "scope", "speculator", "matcher"
        return {name: value for name, value in vars(self).items() if name not in local}

    def bind(self, model: LoadedModel, scope: Scope) -> "Request":
        self.model, self.scope, self.revision = model, scope, next(_revisions)
        return self

    def unbind(self) -> None:
        """An ended request must not keep the weights alive."""
        vars(self).pop("model", None)
        self.speculator = None

    def rewrite(self, start: int, tokens: list[int]) -> None:
        """Replace the tokens from `start` on. The blocks that hold those must not be shared."""
        self.computed = min(self.computed, start)
        self.tokens[start:] = tokens
        self.revise()

    def revise(self) -> None:
        self.revision = next(_revisions)

    def checkpoint(self) -> tuple[Any, ...]:
        """What a step changes."""
        return len(self.tokens), self.computed, self.reasoning, len(self.logits or ()), len(self.scores or ())

    def restore(self, checkpoint: tuple[Any, ...]) -> None:
        length, self.computed, self.reasoning, logits, scores = checkpoint
        self.rewrite(length, [])
        del (self.logits or [])[logits:], (self.scores or [])[scores:]
        self.finish, self.drafts, self.unsampled = Finish.RUNNING, [], None
        if self.speculator is not None:
            self.speculator.forget(self)

    def start_again(self) -> None:
        """Forget all that has been computed for it. It must be in no core."""
        self.restore((self.prompt_len, 0, Reasoning.THINKING, 0, 0))
        del (self.hidden or [])[:], (self.prompt_scores or [])[:]
        self.error, self.last_step = None, 0

    @property
    def is_runnable(self) -> bool:
        return not self.finish and len(self.tokens) < self.pause_at and self.unsampled is None

    @property
    def step_key(self) -> tuple[object, ...]:
        """Requests share a step only if this is the same."""
        scope = self.scope
        alone = scope if self.runs_alone else None
        return self.model.structure, scope.mode, scope.strict, scope.invariant, scope.interceptor, scope.audit, alone

    @property
    def needs_hidden(self) -> bool:
        return self.hidden is not None or (self.prompt_scores is not None and self.computed < self.prompt_len)

    @property
    def keeps_only_tokens(self) -> bool:
        return not (self.is_processed or self.needs_hidden) and self.logits is None and self.scores is None

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_decoding(self) -> bool:
        return self.prompt_len <= self.computed == len(self.tokens) - 1

    @property
    def is_reasoning(self) -> bool:
        return self.settings.reasoning_ids[0] >= 0 and self.reasoning != Reasoning.ANSWERING

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_len :]
