"""The engine's side of a request: its steps' results become pieces, and then a result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphswitch.core.request import NoValidToken, Request
from graphswitch.core.sampler import Sampler
from graphswitch.core.speculation import AcceptanceRule
from graphswitch.ops import Finish
from graphswitch.ops.runtime.report import Report

from .delivery.job import Job
from .delivery.results import Piece, Result
from .detokenizer import IncrementalDetokenizer
from .params import SamplingParams

_MAX_STARTS = 4
_REASONS = {Finish.END_TOKEN: "stop", Finish.STOP_SEQUENCE: "stop", Finish.LENGTH: "length"}


def error_piece(id_: int, error: BaseException) -> Piece:
    return Piece("", id_, (), "error", f"{type(error).__name__}: {error}")


class RequestState:
    """One request, and what it has made so far.

    Attributes:
        reports: the caller's, in which the steps count.
        on_logits: is given the logits [vocab] of each token in turn.
        marks, values: the model's, when the request came.
    """

    def __init__(
        self,
        job: Job,
        request: Request,
        params: SamplingParams,
        tokenizer: Any,
        reports: tuple[Report, ...] = (),
    ) -> None:
        self.job, self.request, self.params, self.reports = job, request, params, reports
        self.on_logits: Callable[[Tensor], None] | None = None
        request.logits = None if params.logprobs is None else []
        request.hidden = [] if params.hidden_states else None
        self.marks: object = None
        self.values: bytes | None = None
        self._starts = 1
        self._sampler: Sampler | None = None
        self._text = (
            None
            if tokenizer is None
            else IncrementalDetokenizer(tokenizer, params.stop, request.tokens, params.skip_special_tokens)
        )
        self._tokens: list[int] = []
        self._texts: list[str] = []
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []
        self._hidden: list[Tensor] = []
        self._positions = 0  # that `_hidden` covers

    def send_logits_to(self, on_logits: Callable[[Tensor], None] | None) -> None:
        """Before it starts."""
        if on_logits is not None:
            self.on_logits, self.request.logits = on_logits, []

    @property
    def can_start_again(self) -> bool:
        """Its images have been through the old weights, and a training loop could keep it starting for ever."""
        return not self._tokens and self.request.media is None and self._starts < _MAX_STARTS

    def start_again(self, marks: object) -> None:
        self.marks, self._starts, self._hidden, self._positions = marks, self._starts + 1, [], 0
        self.request.start_again()

    def process(self, rule: AcceptanceRule) -> None:
        """Pick the next token through the request's logits processors."""
        request = self.request

        def process(logits: Tensor) -> Tensor:
            ids, rows = torch.tensor([request.tokens + request.drafts], device=logits.device), []
            for width, scores in enumerate(logits[:, None], len(request.tokens)):
                for processor in self.params.logits_processors:
                    scores = processor(ids[:, :width], scores)
                    if not isinstance(scores, Tensor) or scores.shape != logits[:1].shape:
                        raise ValueError(f"a logits processor must return scores of shape {list(logits[:1].shape)}")
                rows.append(scores)
            return torch.cat(rows)

        self._sampler = self._sampler or Sampler([request], rule)
        self._sampler.sample(process)

    def take(self) -> Piece | None:
        """The piece that a step gave, if any."""
        request, given, texts = self.request, len(self._tokens), len(self._texts)
        while request.hidden:
            position, states = request.hidden.pop(0)
            self._hidden.append(states[self._positions - position :])  # after a preemption, some come twice
            self._positions += len(self._hidden[-1])
        if request.finish == Finish.NO_VALID_TOKEN:
            problem = request.matcher and request.matcher.problem
            raise ValueError(f"the schema or grammar cannot be followed: {problem}") if problem else NoValidToken()
        for token in request.tokens[request.prompt_len + given :]:
            self._tokens.append(token)
            if request.logits is not None:
                self._note_logits(request.logits.pop(0), token)
            is_hidden = token in request.settings.model_end_ids and (
                request.matcher or not self.params.skip_special_tokens
            )
            if self._text is not None and not is_hidden:
                self._texts.append(self._text.add(token))
                if self._text.has_stopped:
                    break
        if request.finish or (self._text is not None and self._text.has_stopped):
            return self.last_piece(_REASONS.get(request.finish, "stop"), given, texts)
        return self._piece(given, texts, None) if self._tokens[given:] else None

    def last_piece(self, reason: str, given: int | None = None, texts: int | None = None) -> Piece:
        """With the tokens and texts from those places on, and what was held back."""
        given, texts = len(self._tokens) if given is None else given, len(self._texts) if texts is None else texts
        if self._text is not None:
            self._texts.append(self._text.end())
            reason = "stop" if self._text.has_stopped else reason
        return self._piece(given, texts, reason)

    def _piece(self, given: int, texts: int, reason: str | None) -> Piece:
        piece = Piece("".join(self._texts[texts:]), self.job.id, self._tokens[given:], reason)
        if self.params.logprobs is not None:
            piece.logprobs, piece.top_logprobs = self._logprobs[given:], self._top_logprobs[given:] or None
        return piece

    def result(self, reason: str) -> Result:
        prompt, scores = self.request.tokens[: self.request.prompt_len], self.request.prompt_scores
        return Result(
            self._tokens,
            "".join(self._texts),
            reason,
            prompt,
            None if self.params.logprobs is None else self._logprobs,
            self._top_logprobs if self.params.logprobs else None,
            torch.cat(self._hidden)[: len(prompt) + max(len(self._tokens) - 1, 0)] if self._hidden else None,
            self.request.reused,
            None if scores is None else [own for own, _ in scores],
            [likeliest for _, likeliest in scores or ()] if self.params.prompt_logprobs else None,
        )

    def _note_logits(self, logits: Tensor, token: int) -> None:
        if self.on_logits is not None:
            self.on_logits(logits)
        if (likeliest := self.params.logprobs) is None:
            return
        logprobs = logits.log_softmax(0)
        self._logprobs.append(float(logprobs[token]))
        if likeliest:
            values, ids = logprobs.topk(min(likeliest, len(logprobs)))
            self._top_logprobs.append(dict(zip(ids.tolist(), values.tolist(), strict=True)))
