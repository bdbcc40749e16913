"""Runs a `generate` call on the model's core, and gives back what stock transformers would."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch

from graphswitch.core.kv.pages import Pages
from graphswitch.core.request import FOREVER, NoValidToken, Request, Settings
from graphswitch.core.sampler import Sampler
from graphswitch.core.sharing import CoreClient
from graphswitch.graphs import idle
from graphswitch.models.inspection.registry import description_of
from graphswitch.models.internals import DynamicCache, GenerateDecoderOnlyOutput
from graphswitch.models.step import Output
from graphswitch.ops import Finish
from graphswitch.ops.runtime.scope import Scope

from .call import Call, reloaded
from .paged_cache import attach, cache_argument, keeps_windows, pages_in
from .translate import translate_processors, with_stopping

Uncounted = Callable[[Callable[[], Any]], Any]
"""Makes a direct call of the model, which the report does not count as one."""


def generate_rows(call: Call, scope: Scope, uncounted: Uncounted) -> Any:
    generation = _Generation(call, scope, uncounted)
    try:
        try:
            result = generation.run()
        finally:
            generation.client.close()
    except BaseException:  # Ctrl-C may have come in the middle of that close
        generation.client.close()
        raise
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
        self.uncounted = uncounted
        self.call, config, most = call, call.config, call.model.decoder.most_positions
        self.scope = Scope(scope.mode, scope.strict, scope)  # its own, since a call's requests fail together
        self.scope.interceptor = scope.interceptor
        settings, self.processors = translate_processors(call)
        stopping, self.has_own_criteria = with_stopping(settings, call)
        is_past_context = most is not None and call.input_ids.shape[1] + stopping.max_new_tokens - 1 > most
        self.keeps_all_rows = bool(
            self.processors or config.return_dict_in_generate or call.returns_cache or is_past_context
        )
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self.requests = self._requests(settings if self.keeps_all_rows else stopping)
        self.client, self.sampler = CoreClient(call.core, self.requests), Sampler(self.requests, call.core.rule)
        self.sequences: Any = call.input_ids
        self.columns: list[list[int]] = []
        self.finished = [False] * len(self.requests)
        is_plain = not self.processors and settings == Settings()
        self.watcher: Any = scope.observer and scope.observer.generating(call, self.requests, is_plain)
        self.next_logits: Callable[[], None] | None = None  # once the core can no longer run the model

    def run(self) -> Any:
        call = self.call
        self.client.run_until_paused(1, first=self._start)
        is_watched = (
            self.keeps_all_rows or self.has_own_criteria or call.streamer is not None or self.watcher is not None
        )
        if not is_watched:  # all rows had their first token before any went on, so they now make one full batch
            self.client.run_until_paused(FOREVER)
        while True:
            if call.runs_user_code:  # which may write to the weights, so what is computed after it is not kept
                for request in self.requests:
                    call.core.scheduler.prefixes.leave(request)
            self._hand_out()
            if all(self.finished):
                return self._result()
            if call.runs_user_code and self.next_logits is None:
                self._follow_changes()
            self.client.run_until_paused(1) if self.next_logits is None else self.next_logits()

    def _requests(self, settings: Settings) -> list[Request]:
        call, rows = self.call, len(self.call.input_ids)
        # One draw from torch's CPU generator for each row, so that torch.manual_seed decides the output on any device.
        seeds = torch.randint(2**62, (rows,), device="cpu").tolist() if call.config.do_sample else [0] * rows
        requests: list[Request] = []
        firsts: dict[object, Request] = {}
        is_read = self.scope.observer is not None or (
            call.returns_cache and keeps_windows(call.cache, call.model.decoder)
        )
        for ids, mask, seed, media in zip(call.input_ids.cpu(), call.mask.cpu(), seeds, call.media, strict=True):
            request = Request(
                ids[mask].tolist(), settings, seed, last_token_time=call.began, speculator=call.speculator
            )
            request.media, request.keeps_windows, request.runs_ahead = media, is_read, not call.runs_user_code
            request.holds_blocks, request.is_processed = (
                self.keeps_all_rows or call.runs_user_code,
                bool(self.processors),
            )
            request.logits, request.scores = (None if kept is None else [] for kept in (self.logits, self.scores))
            prompt = tuple(request.tokens), media and rows > 1 and media.key(0, request.prompt_len)
            if (first := firsts.setdefault(prompt, request)) is not request:
                request.fork_of = first
            requests.append(request.bind(call.model, self.scope))
        return requests

    def _start(self) -> None:
        """In the core's turn. Each request starts after what the caller's cache holds, or else after a known prefix."""
        call, core = self.call, self.call.core
        if past := 0 if call.cache is None else int(call.cache.get_seq_length()):
            pages = pages_in(call.cache, core.cache, call.mask[:, :past].cpu().numpy())
            if not self.requests[0].keeps_windows:
                pages.free_passed()
            starts = pages.writable([1] * len(self.requests)), pages.lengths, pages.states
            for request, blocks, length, state in zip(self.requests, *starts, strict=True):
                request.blocks, request.computed, request.fork_of = blocks, length, None
                request.states = {} if state is None else {length: state}
        core.cache.pool.make_room(sum(map(core.scheduler.blocks_to_start, self.requests)))  # or fail at once
        core.add(self.requests, prefix_cache=not past and _reuses_prefixes(self.scope, core.cache.device))

    def _hand_out(self) -> None:
        """Turn the requests' new tokens into columns, as far as the criteria let them go."""
        call, width = self.call, len(self.columns)
        if self.requests[0].unsampled is not None:
            self.sampler.sample(self._process)
        if self.watcher is not None:
            self.watcher.stepped(self.finished)
        self._add_column()
        while not all(self.finished) and self._has_next_column():
            self._add_column()
        if call.streamer is not None:
            new = self.columns[-1] if call.speculator is None else [[token for (token,) in self.columns[width:]]]
            call.streamer.put(torch.from_numpy(np.array(new, np.int64)))

    def _has_next_column(self) -> bool:
        """With drafts a step may give several. A call that has those has one row."""
        row = self.finished.index(False)
        return len(self.requests[row].tokens) > self._place(row)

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
            self.scores += (torch.stack([request.scores.pop(0) for request in self.requests if request.scores]),)
        if self.logits is not None:
            self.logits += (torch.stack([request.logits.pop(0) for request in self.requests if request.logits]),)
        self.columns.append(column)
        if self.keeps_all_rows or self.has_own_criteria:
            ended = call.criteria(self._sequences(), self.scores).bool().tolist()
        self.finished = [before or now for before, now in zip(self.finished, ended, strict=True)]
        if self.has_own_criteria and not self.keeps_all_rows and call.pads_finished_rows:
            for request in compress(self.requests, self.finished):
                request.finish = request.finish or Finish.STOP_SEQUENCE

    def _sequences(self) -> Any:
        if new := self.columns[self.sequences.shape[1] - self.call.input_ids.shape[1] :]:
            self.sequences = torch.cat([self.sequences, torch.tensor(new, device=self.sequences.device).T], dim=1)
        return self.sequences

    def _process(self, logits: Any) -> Any:
        sequences, drafts = self._sequences(), self.requests[0].drafts
        if not drafts:
            return self.processors(sequences, logits)
        drafted: Any = torch.cat([sequences, sequences.new_tensor([drafts])], dim=1)
        places = enumerate(logits[:, None], sequences.shape[1])
        return torch.cat([self.processors(drafted[:, :width], row) for width, row in places])

    def _follow_changes(self) -> None:
        """The caller's code has run. Whatever it has done to the model acts from the next token, as on stock."""
        model = reloaded(self.call, self.scope)
        if model is None:
            self._go_on_by_direct_calls()
        elif model is not self.call.model:
            self.call = replace(self.call, model=model)
            for request in self.requests:
                self.call.core.rebind(request, model, self.scope)

    def _go_on_by_direct_calls(self) -> None:
        """Each step's logits now come from `model(...)`, which finds its own way. The sampler stays ours."""
        call, module = self.call, self.call.module
        cache = None if description_of(module).keeps_no_cache else call.cache
        if cache is None and not description_of(module).keeps_no_cache:
            cache = DynamicCache(config=module.config)
        pages = self._pages()
        if cache is not None:
            attach(cache, pages)
        self.client.close()
        self.keeps_all_rows, self.watcher, mask = True, None, torch.from_numpy(pages.mask).to(call.mask.device)
        for row, request in enumerate(self.requests):
            request.rewrite(request.prompt_len, [column[row] for column in self.columns])
            request.settings = replace(request.settings, end_ids=(), max_new_tokens=FOREVER)
            request.finish, request.speculator, request.is_processed = Finish.RUNNING, None, True
            for kept in (request.logits, request.scores):
                del (kept or [])[:]

        lasts = ((r.media, r.prompt_len - 1) for r in self.requests)
        shifts = torch.tensor(
            [[media.coordinates_of(at, at + 1)[0, 0] - at if media else 0] for media, at in lasts], device=mask.device
        )

        def next_logits() -> None:
            nonlocal mask
            mask = torch.cat([mask, mask.new_ones(len(mask), 1)], dim=1)
            new = slice(None) if cache is None else slice(-1, None)
            options = {"attention_mask": mask.long(), "use_cache": cache is not None, "return_dict": True}
            if cache is not None:
                options |= {cache_argument(module): cache, "position_ids": mask.cumsum(1)[:, new] - 1 + shifts}
            output = self.uncounted(partial(module, self._sequences()[:, new], **options))
            for request, logits in zip(self.requests, output.logits, strict=True):
                request.computed, request.unsampled = len(request.tokens) - 1, Output(logits[-1:], logits[-1:].float())

        self.next_logits = next_logits

    def _pages(self) -> Pages:
        """The keys and values of all but the last column, as far as each row has them."""
        counts = [min(r.computed - r.prompt_len, len(self.columns) - 1) for r in self.requests]
        mask = np.concatenate([self.call.mask.cpu().numpy(), np.arange(len(self.columns) - 1) < np.c_[counts]], axis=1)
        blocks, core = [request.blocks for request in self.requests], self.call.core
        states = [r.states.get(r.prompt_len + count) for r, count in zip(self.requests, counts, strict=True)]
        return core.in_turn(lambda: Pages(core.cache, mask, blocks, None, states).marked([1] * len(blocks)))

    def _result(self) -> Any:
        call, sequences = self.call, self._sequences()
        for row, request in enumerate(self.requests):  # drafts may have gone past where a criterion ended it
            if len(request.tokens) > (end := self._place(row)):
                request.rewrite(end - 1, request.tokens[end - 1 : end])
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


def _reuses_prefixes(scope: Scope, device: torch.device) -> bool:
    """By default, wherever the bits are then those of a cold call."""
    keeps_bits = scope.is_fast and (device.type == "cpu" or scope.invariant)
    return keeps_bits if scope.prefix_cache is None else scope.prefix_cache


def _token(request: Request, place: int) -> int:
    """The sampler gives a negative id where it had no token to pick."""
    if request.tokens[place] < 0:
        raise NoValidToken
    return request.tokens[place]
