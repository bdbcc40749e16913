"""Runs a `generate` call on the model's core, and gives back what stock transformers would."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphswitch.choices import Speculate
from graphswitch.core.drafts.choice import SEEN_BY_A_PROCESSOR, speculator_for
from graphswitch.core.kv.pages import Pages
from graphswitch.core.kv.prefix_cache import reuses_prefixes
from graphswitch.core.request import FOREVER, Collected, KVState, NoValidToken, Request, RequestOptions, Settings
from graphswitch.core.sampler import Sampler
from graphswitch.core.sharing import CoreClient
from graphswitch.core.speculation import Speculator
from graphswitch.graphs import idle
from graphswitch.models.inspection.registry import description_of
from graphswitch.models.internals import DynamicCache, GenerateDecoderOnlyOutput
from graphswitch.models.step import Output
from graphswitch.ops import Finish
from graphswitch.ops.runtime.scope import Scope

from .call import Call, reloaded
from .callbacks import can_reach_weights
from .paged_cache import attach, cache_argument, keeps_windows, pages_in
from .translate import translate_processors, with_stopping

Uncounted = Callable[[Callable[[], Any]], Any]
"""Makes a direct call of the model, which the report does not count as one."""
_MAX_LEAD = 16  # tokens by which drafts may take a row ahead of the columns that have been handed out


def generate_rows(call: Call, scope: Scope, uncounted: Uncounted) -> Any:
    generation = _Generation(call, scope, uncounted)
    try:
        result = generation.client.closing(generation.run)
    finally:
        idle.trim()
    if call.streamer is not None:
        call.streamer.end()
    return result


class _Generation:
    """One call. Its rows are requests, which share the core's steps with those of other calls.

    Attributes:
        keeps_all_rows: a processor or the result needs every row at every step, so a finished row stays and is fed
            padding, as in stock. Otherwise the ops' stop flags end each row, and it leaves the batch.
        columns: the new tokens that have been handed out.
    """

    def __init__(self, call: Call, scope: Scope, uncounted: Uncounted) -> None:
        config = call.config
        self.call = call
        self.uncounted = uncounted
        self.scope = scope.child()  # its own, since a call's requests fail together
        settings, self.processors = translate_processors(call)
        stopping, self.has_own_criteria = with_stopping(settings, call)
        limit = call.model.spec.max_positions
        is_past_context = limit is not None and call.input_ids.shape[1] + stopping.max_new_tokens - 1 > limit
        self.keeps_all_rows = bool(
            self.processors or config.return_dict_in_generate or call.returns_cache or is_past_context
        )
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self.speculate: Speculate = scope.speculate
        self.speculator = call.speculator or self._own_speculator()
        if self.keeps_all_rows:  # the criteria end its rows, but no draft need go past the last column
            stopping = replace(settings, max_new_tokens=stopping.max_new_tokens)
        self.requests = self._requests(stopping)
        self.marks = call.model.marks() if self.speculator is not None and call.runs_user_code else None
        self.client = CoreClient(call.core, self.requests)
        self.sampler = Sampler(self.requests, call.core.rule)
        self.sequences: Any = call.input_ids
        self.columns: list[list[int]] = []
        self.finished = [False] * len(self.requests)
        is_plain = not self.processors and settings == Settings()
        self.watcher: Any = scope.observer and scope.observer.generating(call, self.requests, is_plain)
        self.next_logits: Callable[[], None] | None = None  # once the core can no longer run the model

    def run(self) -> Any:
        call = self.call
        self.client.run_until_paused([request.prompt_len + 1 for request in self.requests], first=self._start)
        is_watched = (
            self.keeps_all_rows or self.has_own_criteria or call.streamer is not None or self.watcher is not None
        )
        if not is_watched:  # all rows had their first token before any went on, so they now make one full batch
            self.client.run_until_paused([FOREVER] * len(self.requests))
        while True:
            if call.runs_user_code:  # which may write to the weights, so what is computed after it is not kept
                for request in self.requests:
                    call.core.scheduler.prefixes.leave(request)
            if self.requests[0].unsampled is not None:
                self.sampler.sample(self._sequences(), self.processors)
            if self.watcher is not None:
                self.watcher.stepped(self.finished)
            while self._has_next_column():
                self._hand_out()
                if all(self.finished):
                    return self._result()
                if call.runs_user_code and self.next_logits is None:
                    self._follow_changes()
            self._step()

    def _own_speculator(self) -> Speculator | None:
        """For the mode or the `speculate` option. The caller must not be able to tell that there are drafts."""
        call, scope, rows = self.call, self.scope, len(self.call.input_ids)
        is_asked_for = self.speculate is not None
        if self.speculate is False or not (is_asked_for or scope.traits.adapts):
            return None
        speculator = None
        if self.processors and (rows > 1 or not is_asked_for):
            scope.note_no_drafts(SEEN_BY_A_PROCESSOR)
        elif self.keeps_all_rows and rows > 1:
            scope.note_no_drafts("the result needs every row of the batch at every step")
        else:
            if scope.observer is not None and not is_asked_for and call.model.spec.device.type == "cpu":
                self.speculate = "self"  # `gs.verify` checks drafts whether or not they pay
            speculator = speculator_for(call.core, call.model, scope, self.speculate)
        if speculator is not None and not is_asked_for and can_reach_weights(call.callbacks, call.model.decoder):
            scope.note_no_drafts("a stopping criterion or streamer refers to a model, which it could change")
            return None
        return speculator

    def _step(self) -> None:
        if self.next_logits is not None:
            return self.next_logits()
        lengths = []
        for row, request in enumerate(self.requests):
            if self.keeps_all_rows and request.finish:  # the caller's code has raised the criteria's limit
                request.settings = replace(request.settings, max_new_tokens=FOREVER)
                request.finish = Finish.RUNNING
                request.revise()
            lengths.append(min(len(request.tokens) + 1, self._place(row) + _MAX_LEAD))
            if self.speculator is not None:
                request.kv.rewinds_to = self._place(row) - 1
        self.client.run_until_paused(lengths)

    def _requests(self, settings: Settings) -> list[Request]:
        call, rows = self.call, len(self.call.input_ids)
        # One draw from torch's CPU generator for each row, so that torch.manual_seed decides the output on any device.
        seeds = torch.randint(2**62, (rows,), device="cpu").tolist() if call.config.do_sample else [0] * rows
        options = RequestOptions(
            holds_blocks=self.keeps_all_rows or call.runs_user_code,
            is_processed=bool(self.processors),
            runs_ahead=not call.runs_user_code,
            speculate=self.speculate,
        )
        returns_windows = call.returns_cache and keeps_windows(call.cache, call.model.decoder)
        requests: list[Request] = []
        first_with_prompt: dict[object, Request] = {}
        each_row = zip(call.input_ids.cpu(), call.mask.cpu(), seeds, call.media, call.adapters, strict=True)
        for ids, mask, seed, media, adapter in each_row:
            request = Request(
                ids[mask].tolist(),
                settings,
                seed,
                media,
                options=replace(options, adapter=adapter),
                collected=Collected(None if self.logits is None else [], None if self.scores is None else []),
                kv=KVState(keeps_windows=returns_windows or self.scope.observer is not None),
                last_token_time=call.began,
                speculator=self.speculator,
            )
            images = media.key(0, request.prompt_len) if media and rows > 1 else None
            first = first_with_prompt.setdefault((tuple(request.tokens), images, adapter), request)
            if first is not request:
                request.scheduling.fork_of = first
            requests.append(request.bind(call.model, self.scope))
        return requests

    def _start(self) -> None:
        """In the core's turn. Each request starts after what the caller's cache holds, or else after a known prefix."""
        call, core = self.call, self.call.core
        past = 0 if call.cache is None else int(call.cache.get_seq_length())
        if past:
            pages = pages_in(call.cache, core.cache, call.mask[:, :past].cpu().numpy())
            keeps_all = self.requests[0].kv.keeps_windows
            if not keeps_all:
                pages.free_passed()
            blocks = pages.writable([1] * len(self.requests))
            for request, kv in zip(self.requests, pages.kv_states(blocks, keeps_all), strict=True):
                request.kv, request.scheduling.fork_of = kv, None
        core.add(self.requests, prefix_cache=not past and reuses_prefixes(self.scope, core.cache.device))
        core.scheduler.make_room(self.requests)

    def _hand_out(self) -> None:
        """Give the criteria and the streamer the next column. Assisted generation streams all that a step gave."""
        call, width = self.call, len(self.columns)
        self._add_column()
        new: Any = self.columns[-1]
        if call.speculator is not None:
            while not all(self.finished) and self._has_next_column():
                self._add_column()
            new = [[column[0] for column in self.columns[width:]]]
        if call.streamer is not None:
            call.streamer.put(torch.from_numpy(np.array(new, np.int64)))

    def _has_next_column(self) -> bool:
        """With drafts a step may give a row several tokens. A finished row that is padded needs none."""
        is_padding = self.call.pads_finished_rows and not self.keeps_all_rows
        return all(
            len(request.tokens) > self._place(row) or (is_padding and self.finished[row])
            for row, request in enumerate(self.requests)
        )

    def _place(self, row: int) -> int:
        return self.requests[row].prompt_len + len(self.columns)

    def _add_column(self) -> None:
        call, column, ended = self.call, [], []
        for row, (request, is_finished) in enumerate(zip(self.requests, self.finished, strict=True)):
            place, is_padded = self._place(row), is_finished and call.pads_finished_rows
            column.append(call.pad_id if is_padded else _token(request, place))
            ended.append(bool(request.finish) and len(request.tokens) == place + 1)
            if is_padded and self.keeps_all_rows:
                request.rewrite(place, column[-1:])
                request.finish, request.last_token_time = Finish.RUNNING, None
        if self.scores is not None:
            self.scores += (_pop_firsts(request.collected.scores for request in self.requests),)
        if self.logits is not None:
            self.logits += (_pop_firsts(request.collected.logits for request in self.requests),)
        self.columns.append(column)
        if self.keeps_all_rows or self.has_own_criteria:
            ended = call.criteria(self._sequences(), self.scores).bool().tolist()
        self.finished = [before or now for before, now in zip(self.finished, ended, strict=True)]
        if self.has_own_criteria and not self.keeps_all_rows and call.pads_finished_rows:
            for row, request in enumerate(self.requests):
                if self.finished[row]:
                    self._drop_tokens_ahead(row)
                    request.finish = request.finish or Finish.STOP_SEQUENCE

    def _drop_tokens_ahead(self, row: int) -> None:
        """Undo what drafts have given the row past the columns that have been handed out."""
        request, end = self.requests[row], self._place(row)
        if len(request.tokens) <= end:
            return
        if request.last_token_time is not None:
            self.scope.count("new_tokens", end - len(request.tokens))
        for kept in (request.collected.logits, request.collected.scores):
            if kept:
                del kept[end - len(request.tokens) :]
        request.rewrite(end - 1, request.tokens[end - 1 : end])
        request.finish = Finish.RUNNING
        if request.speculator is not None:
            self.call.core.in_turn(partial(request.speculator.forget, request))

    def _sequences(self) -> Any:
        if new := self.columns[self.sequences.shape[1] - self.call.input_ids.shape[1] :]:
            self.sequences = torch.cat([self.sequences, torch.tensor(new, device=self.sequences.device).T], dim=1)
        return self.sequences

    def _follow_changes(self) -> None:
        """The caller's code has run. Whatever it has done to the model acts from the next token, as on stock."""
        model = reloaded(self.call, self.scope)
        if model is None:
            return self._go_on_by_direct_calls()
        if self.speculator is not None:
            marks, self.marks = self.marks, model.marks()
            if model is not self.call.model or marks != self.marks:
                for row in range(len(self.requests)):
                    self._drop_tokens_ahead(row)
        if model is not self.call.model:
            self.call = replace(self.call, model=model)
            for request in self.requests:
                self.call.core.rebind(request, model, self.scope)

    def _go_on_by_direct_calls(self) -> None:
        """Each step's logits now come from `model(...)`, which finds its own way. The sampler stays ours."""
        call, module, pages = self.call, self.call.module, self._pages()
        cache = None
        if not description_of(module).keeps_no_cache:
            cache = DynamicCache(config=module.config) if call.cache is None else call.cache
            attach(cache, pages)
        self.client.close()
        self.keeps_all_rows = True
        self.watcher = None
        self.speculator = None
        for row, request in enumerate(self.requests):
            request.rewrite(request.prompt_len, [column[row] for column in self.columns])
            request.settings = replace(request.settings, end_ids=(), max_new_tokens=FOREVER)
            request.finish = Finish.RUNNING
            request.speculator = None
            request.options.is_processed = True
            for kept in (request.collected.logits, request.collected.scores):
                if kept:
                    kept.clear()
        mask = torch.from_numpy(pages.mask).to(call.mask.device)
        shifts = torch.tensor([[_position_shift(request)] for request in self.requests], device=mask.device)

        def next_logits() -> None:
            nonlocal mask
            mask = torch.cat([mask, mask.new_ones(len(mask), 1)], dim=1)
            ids = self._sequences()
            options = {"attention_mask": mask.long(), "use_cache": cache is not None, "return_dict": True}
            if cache is not None:
                ids = ids[:, -1:]
                options |= {cache_argument(module): cache, "position_ids": mask.sum(1, keepdim=True) - 1 + shifts}
            output = self.uncounted(partial(module, ids, **options))
            for request, logits in zip(self.requests, output.logits, strict=True):
                request.kv.computed = len(request.tokens) - 1
                request.unsampled = Output(hidden=logits[-1:], logits=logits[-1:].float())  # nothing reads `hidden`

        self.next_logits = next_logits

    def _pages(self) -> Pages:
        """The keys and values of all but the last column, as far as each row has them."""
        requests, core, width = self.requests, self.call.core, len(self.columns) - 1
        lengths = [min(request.kv.computed, request.prompt_len + width) for request in requests]
        generated = np.array([length - request.prompt_len for request, length in zip(requests, lengths, strict=True)])
        mask = np.concatenate([self.call.mask.cpu().numpy(), np.arange(width) < generated[:, None]], axis=1)
        blocks = [request.kv.blocks for request in requests]
        states = [request.kv.states.get(length) for request, length in zip(requests, lengths, strict=True)]
        return core.in_turn(lambda: Pages(core.cache, mask, blocks, states=states).marked([1] * len(requests)))

    def _result(self) -> Any:
        call, sequences = self.call, self._sequences()
        for row in range(len(self.requests)):  # drafts may have gone past where a criterion ended it
            self._drop_tokens_ahead(row)
        if not (self.keeps_all_rows or self.has_own_criteria):
            call.criteria(sequences[:, :-1], None)  # only for stock's warning about passing the model's context
        if self.watcher is not None:
            self.watcher.ended()
        if call.returns_cache and self.next_logits is None:
            attach(call.cache, self._pages())
        if not call.config.return_dict_in_generate:
            return sequences
        cache: dict[str, Any] = {call.cache_name: call.cache} if call.cache_name else {}
        return GenerateDecoderOnlyOutput(sequences=sequences, scores=self.scores, logits=self.logits, **cache)


def _position_shift(request: Request) -> int:
    """By how much the positions of its output differ from their indices, as they do after an image."""
    last = request.prompt_len - 1
    return 0 if request.media is None else request.media.position_of(last) - last


def _pop_firsts(queues: Iterable[list[Tensor] | None]) -> Tensor:
    return torch.stack([queue.pop(0) for queue in queues if queue])


def _token(request: Request, place: int) -> int:
    """The sampler gives a negative id where it had no token to pick."""
    if request.tokens[place] < 0:
        raise NoValidToken
    return request.tokens[place]
