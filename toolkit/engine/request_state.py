"""The engine's side of a request: its steps' results become pieces, and then a result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphswitch.core.prompt_logprobs import logprobs_of
from graphswitch.core.request import NoValidToken, Request
from graphswitch.core.sampler import Sampler
from graphswitch.core.speculation import AcceptanceRule
from graphswitch.ops import Finish
from graphswitch.ops.runtime.report import Report

from .delivery.job import Job
from .delivery.results import Piece, Result
from .detokenizer import IncrementalDetokenizer
from .params import ReplyParams, SamplingParams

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
        self.marks: object = None
        self.values: bytes | None = None
        self._starts = 1
        self._sampler: Sampler | None = None
        self._text: IncrementalDetokenizer | None = None
        self._hidden_ids: set[int] = set()  # end tokens that would otherwise be in the text
        if request.matcher is not None or not params.skip_special_tokens:
            self._hidden_ids.update(request.settings.model_end_ids)
        if isinstance(params, ReplyParams):
            self._hidden_ids.update(params.turn_end_ids, request.settings.model_end_ids)
            continued = request.tokens if params.continues else ()
            self._text = IncrementalDetokenizer(
                tokenizer, params.stop, continued, params.skip_special_tokens, params.mark_ids
            )
        elif tokenizer is not None:
            self._text = IncrementalDetokenizer(tokenizer, params.stop, request.tokens, params.skip_special_tokens)
        self._tokens: list[int] = []
        self._texts: list[str] = []
        self._sent_tokens = self._sent_texts = 0  # how many have gone into pieces
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []
        self._hidden: list[Tensor] = []
        self._positions = 0  # that `_hidden` covers

    def send_logits_to(self, on_logits: Callable[[Tensor], None] | None) -> None:
        """Before it starts."""
        if on_logits is not None:
            self.on_logits, self.request.collected.logits = on_logits, []

    @property
    def can_start_again(self) -> bool:
        """Its images have been through the old weights, and a training loop could keep it starting for ever."""
        return not self._tokens and self.request.media is None and self._starts < _MAX_STARTS

    def start_again(self, marks: object) -> None:
        self.marks, self._starts, self._hidden, self._positions = marks, self._starts + 1, [], 0
        self.request.start_again()

    def process(self, rule: AcceptanceRule) -> None:
        """Pick the next token through the request's logits processors."""
        request, device = self.request, self.request.model.spec.device

        def processors(input_ids: Tensor, scores: Tensor) -> Tensor:
            shape = scores.shape
            for processor in self.params.logits_processors:
                scores = processor(input_ids, scores)
                if not isinstance(scores, Tensor) or scores.shape != shape:
                    raise ValueError(f"a logits processor must return scores of shape {list(shape)}")
            return scores

        self._sampler = self._sampler or Sampler([request], rule)
        self._sampler.sample(torch.tensor([request.tokens], device=device), processors)

    def take(self) -> Piece | None:
        """The piece that a step gave, if any."""
        request, collected = self.request, self.request.collected
        while collected.hidden:
            position, states = collected.hidden.pop(0)
            self._hidden.append(states[self._positions - position :])  # after a preemption, some come twice
            self._positions += len(self._hidden[-1])
        if request.finish == Finish.NO_VALID_TOKEN:
            if request.matcher is not None and (problem := request.matcher.problem):
                raise ValueError(f"the schema or grammar cannot be followed: {problem}")
            raise NoValidToken
        for token in request.tokens[request.prompt_len + len(self._tokens) :]:
            self._tokens.append(token)
            if collected.logits is not None:
                self._note_logits(collected.logits.pop(0), token)
            if self._text is not None and token not in self._hidden_ids:
                self._texts.append(self._text.add(token))
                if self._text.has_stopped:
                    return self.last_piece("stop")
        if request.finish:
            return self.last_piece(_REASONS[request.finish])
        return self._piece(reason=None) if len(self._tokens) > self._sent_tokens else None

    def last_piece(self, reason: str) -> Piece:
        """With the text that was held back."""
        if self._text is not None:
            self._texts.append(self._text.end())
            reason = "stop" if self._text.has_stopped else reason
        return self._piece(reason)

    def _piece(self, reason: str | None) -> Piece:
        new = slice(self._sent_tokens, None)
        piece = Piece("".join(self._texts[self._sent_texts :]), self.job.id, self._tokens[new], reason)
        if self.params.logprobs is not None:
            piece.logprobs, piece.top_logprobs = self._logprobs[new], self._top_logprobs[new] or None
        self._sent_tokens, self._sent_texts = len(self._tokens), len(self._texts)
        return piece

    def result(self, reason: str) -> Result:
        request, params = self.request, self.params
        positions = request.prompt_len + max(len(self._tokens) - 1, 0)  # the last token is never fed to the model
        scored = request.collected.prompt_logprobs
        return Result(
            token_ids=self._tokens,
            text="".join(self._texts),
            finish_reason=reason,
            prompt_token_ids=request.tokens[: request.prompt_len],
            logprobs=None if params.logprobs is None else self._logprobs,
            top_logprobs=self._top_logprobs if params.logprobs else None,
            hidden_states=torch.cat(self._hidden)[:positions] if self._hidden else None,
            cached_tokens=request.scheduling.reused,
            prompt_logprobs=None if scored is None else [own for own, _ in scored],
            prompt_top_logprobs=[likeliest for _, likeliest in scored or ()] if params.prompt_logprobs else None,
            stop_string=None if self._text is None else self._text.stop_string,
        )

    def _note_logits(self, logits: Tensor, token: int) -> None:
        if self.on_logits is not None:
            self.on_logits(logits)
        if (likeliest := self.params.logprobs) is None:
            return
        [own], [values], [ids] = (each.tolist() for each in logprobs_of(logits[None].float(), [token], likeliest))
        self._logprobs.append(own)
        if likeliest:
            self._top_logprobs.append(dict(zip(ids, values, strict=True)))
