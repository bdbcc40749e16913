"""A reply as blocks of reasoning, text and calls that begin, grow and end, as Responses and Messages send it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from graphswitch.engine.chat.replies import Reply

from .scores import ScoredToken, scored

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """A call's text is its arguments. A call that has broken off is not whole, and what was written comes as text."""

    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    is_whole: bool = False
    pieces: list[str] = field(default_factory=list)
    tokens: list[ScoredToken] = field(default_factory=list)  # of a text, if log-probabilities were asked for

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Event(NamedTuple):
    kind: Literal["begin", "delta", "end"]
    block: Block
    text: str = ""
    tokens: tuple[ScoredToken, ...] = ()


class Blocks:
    """One block is open at a time.

    Attributes:
        reasoning_tokens: those up to the last that gave any reasoning.
    """

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.finish_reason: str | None = None
        self.reasoning_tokens = self._tokens = 0
        self._open: Block | None = None
        self._whole_calls: set[str] = set()
        self._scored: list[ScoredToken] = []  # whose text has not come yet

    @property
    def kept(self) -> list[Block]:
        """A call that has broken off is left out, so that no client runs it."""
        return [block for block in self.blocks if block.is_whole or block.kind != "call"]

    def read_all(self, parts: Iterable[Reply]) -> None:
        """For an answer that is sent whole, and so needs no events."""
        for part in parts:
            list(self.read(part))

    def read(self, part: Reply) -> Iterator[Event]:
        if (piece := part.piece) is not None:
            self._tokens += len(piece.token_ids)
            if piece.logprobs is not None:
                self._scored += scored(piece.token_ids, piece.logprobs, piece.top_logprobs)
        self._whole_calls.update(call["id"] for call in part.tool_calls)
        for delta in part.tool_call_deltas:
            if "id" not in delta:  # the open call goes on, before anything else in this part
                yield from self._add("call", delta["function"]["arguments"])
        if part.reasoning:
            self.reasoning_tokens = self._tokens
            yield from self._add("reasoning", part.reasoning)
        yield from self._add("text", part.content)
        for delta in part.tool_call_deltas:
            if "id" in delta:
                yield from self._begin("call", delta["id"], delta["function"]["name"])
                yield from self._add("call", delta["function"]["arguments"])
        if part.finish_reason is not None:
            self.finish_reason = part.finish_reason
            yield from self._end()

    def _add(self, kind: Kind, text: str) -> Iterator[Event]:
        if not text:
            return
        if self._open is None or self._open.kind != kind:
            yield from self._begin(kind)
        block = self.blocks[-1]
        tokens = self._scored if kind == "text" else []
        self._scored = []
        block.pieces.append(text)
        block.tokens += tokens
        yield Event("delta", block, text, tuple(tokens))

    def _begin(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Event]:
        yield from self._end()
        self._open = Block(kind, len(self.blocks), call_id, name)
        self.blocks.append(self._open)
        yield Event("begin", self._open)

    def _end(self) -> Iterator[Event]:
        block, self._open = self._open, None
        if block is not None:
            if block.kind == "call":
                block.is_whole = block.call_id in self._whole_calls
            else:
                block.is_whole = self.finish_reason != "length"
            yield Event("end", block)
