"""What a request gives back, and what an engine says of itself."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from torch import Tensor


@dataclass(frozen=True)
class Result:
    """A finished request.

    Attributes:
        token_ids: the output, with the end token if there was one.
        text: their text without special tokens, cut before a stop string. Empty without a tokenizer.
        finish_reason: "stop", "length" or "cancelled".
        logprobs: of each token, from the model's own logits, before any penalty or temperature.
        top_logprobs: the likeliest ids at each place, with theirs.
        hidden_states: [positions, hidden], after the final norm, for the prompt and all but the last token.
        cached_tokens: how many of the prompt's the prefix cache supplied.
        prompt_logprobs, prompt_top_logprobs: as for the output, for each prompt token but the first.
        stop_string: the one that ended it, if any.
    """

    token_ids: list[int]
    text: str
    finish_reason: str
    prompt_token_ids: list[int] = field(repr=False)
    logprobs: list[float] | None = field(default=None, repr=False)
    top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False)
    hidden_states: Tensor | None = field(default=None, repr=False, compare=False)
    cached_tokens: int = field(default=0, repr=False, compare=False)
    prompt_logprobs: list[float] | None = field(default=None, repr=False)
    prompt_top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False)
    stop_string: str | None = field(default=None, repr=False, compare=False)


class Piece(str):
    """The next text of a stream. It is empty while its tokens' text is held back.

    Attributes:
        request_id: the `id` of its job.
        finish_reason: None until the last piece. In a queue it may be "error", and `error` then says what.
        logprobs, top_logprobs: of its tokens, if they were asked for. A queue does not carry them.
    """

    request_id: int
    token_ids: list[int]
    finish_reason: str | None
    error: str | None
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None

    def __new__(
        cls,
        text: str = "",
        request_id: int = 0,
        token_ids: Sequence[int] = (),
        finish_reason: str | None = None,
        error: str | None = None,
    ) -> Self:
        piece = super().__new__(cls, text)
        piece.request_id, piece.token_ids = request_id, list(token_ids)
        piece.finish_reason, piece.error = finish_reason, error
        return piece

    @property
    def text(self) -> str:
        return str(self)


def joined(pieces: Sequence[Piece]) -> Piece:
    """Neighbouring pieces of one request, as one."""
    *earlier, last = pieces
    if not earlier:
        return last
    token_ids = [id_ for piece in pieces for id_ in piece.token_ids]
    whole = Piece("".join(pieces), last.request_id, token_ids, last.finish_reason)
    if last.logprobs is not None:
        whole.logprobs = [each for piece in pieces for each in piece.logprobs or ()]
        whole.top_logprobs = [each for piece in pieces for each in piece.top_logprobs or ()] or None
    return whole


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
