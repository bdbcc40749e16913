"""The running requests as tensors. A step advances them in place, and only rows that change otherwise are written."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graphswitch.ops import Reasoning
from graphswitch.ops.runtime.integers import next_power_of_2

from .kv.kv_cache import KVCache
from .mirror import Field
from .request import Request
from .speculation import MAX_DRAFTS
from .step_builder import RowBuffers, Rows
from .step_sizes import ON_CPU, StepSizes

_MIN_WIDTH, _MIN_BIASES = 4, 16
_MAX_SPARE_HISTORY = 8  # times the history that is needed
_ALLOWS_ALL = 255  # a byte of a mask
_UNPADDED = ON_CPU._replace(min_rows=1)


class Batch(NamedTuple):
    """The fields are named for the ops' arguments. Each request has a row, and then one for each of its drafts.

    A draft's row is the request as it would be if that draft were accepted. So checking drafts is a decode step, with
    the penalties and the draw that each position would have had.
    """

    rows: Rows
    finish: Tensor
    allowed_ids: Tensor  # [rows, allowed]
    drafts: Tensor  # [rows, most]
    reasoning: Tensor
    masks: Tensor  # [rows, bytes], with no columns unless a request has a grammar
    # The rest stay the same while a request has the row.
    max_lengths: Tensor
    end_ids: Tensor  # [rows, ends]
    stops: Tensor  # [rows, count, longest]
    banned_ids: Tensor  # [rows, bans]
    banned_until: Tensor  # [rows, bans]
    bias_ids: Tensor  # [rows, biases]
    biases: Tensor
    repetition: Tensor
    frequency: Tensor
    presence: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    seeds: Tensor
    reasoning_ids: Tensor  # [rows, 2]
    starts: Tensor  # each row's own number


class Layout(NamedTuple):
    """The sizes of a batch's buffers. All but the last are powers of two, so that few layouts are ever needed."""

    rows: int
    history: int
    ends: int = _MIN_WIDTH
    stops: int = _MIN_WIDTH
    longest_stop: int = _MIN_WIDTH
    bans: int = _MIN_WIDTH
    allowed: int = _MIN_WIDTH
    biases: int = 0
    mask_bytes: int = 0

    @classmethod
    def of(cls, requests: Sequence[Request], sizes: StepSizes = _UNPADDED) -> "Layout":
        rows = longest = 0
        ends = stops = longest_stop = bans = allowed = _MIN_WIDTH
        biases = mask_bytes = 0
        for request in requests:
            rows += 1 + len(request.drafts)
            longest = max(longest, len(request.tokens) + len(request.drafts))
            if request.matcher is not None:
                mask_bytes = request.matcher.mask_bytes
        for settings in {id(request.settings): request.settings for request in requests}.values():
            ends = max(ends, len(settings.end_ids))
            stops = max(stops, len(settings.stops))
            longest_stop = max(longest_stop, settings.longest_stop)
            bans = max(bans, len(settings.bans))
            allowed = max(allowed, len(settings.ids_after_reasoning))
            biases = max(biases, len(settings.biases))
        return cls(
            rows=max(sizes.min_rows, next_power_of_2(rows)),
            history=sizes.history(longest),
            ends=next_power_of_2(ends),
            stops=next_power_of_2(stops),
            longest_stop=next_power_of_2(longest_stop),
            bans=next_power_of_2(bans),
            allowed=next_power_of_2(allowed),
            biases=max(_MIN_BIASES, next_power_of_2(biases)) if biases else 0,
            mask_bytes=mask_bytes,
        )

    def serves(self, needed: "Layout") -> bool:
        is_large_enough = all(size >= needed_size for size, needed_size in zip(self, needed, strict=True))
        return is_large_enough and self.history <= _MAX_SPARE_HISTORY * needed.history

    def sampling_fields(self) -> dict[str, Field]:
        """A batch's fields after its `rows`, in order."""
        number = Field(dtype=torch.float32)
        return {
            "finish": Field(),
            "allowed_ids": Field((self.allowed,), padding=-1),
            "drafts": Field((MAX_DRAFTS,), padding=-1),
            "reasoning": Field(),
            "masks": Field((self.mask_bytes,), padding=_ALLOWS_ALL, dtype=torch.uint8),
            "max_lengths": Field(),
            "end_ids": Field((self.ends,), padding=-1),
            "stops": Field((self.stops, self.longest_stop), padding=-1),
            "banned_ids": Field((self.bans,), padding=-1),
            "banned_until": Field((self.bans,)),
            "bias_ids": Field((self.biases,), padding=-1),
            "biases": Field((self.biases,), dtype=torch.float32),
            "repetition": Field(padding=1, dtype=torch.float32),
            "frequency": number,
            "presence": number,
            "temperature": number,
            "top_k": Field(),
            "top_p": number,
            "min_p": number,
            "seeds": Field(),
            "reasoning_ids": Field((2,)),
            "starts": Field(padding=None),
        }


class _Progress(NamedTuple):
    """How far a row has come. If a request has come just as far, its row needs no writing."""

    length: int
    computed: int
    query: int
    blocks: int

    def after_a_step(self) -> "_Progress":
        """As `update_state` leaves the row."""
        computed = self.computed + self.query
        length = self.length + 1 if computed == self.length else self.length
        return _Progress(length, computed, length - computed, self.blocks)


class _Row(NamedTuple):
    """What a row holds. It does not refer to the request, which would keep the model's weights alive."""

    owner: tuple[int, int] | None  # a request's revision, and how many of its drafts are taken as accepted
    written: int = 0  # tokens of the history that the host's copy has
    progress: _Progress | None = None  # None if it is not known


_PADDING_ROW, _UNKNOWN_ROW = _Row(owner=None), _Row(owner=(-1, 0))


class InputBatch:
    """Buffers that stay in place while requests join and leave. A step sees a view of their first rows."""

    def __init__(
        self, layout: Layout, device: torch.device, cache: KVCache | None = None, has_positions: bool = False
    ) -> None:
        """Without a cache, it is for sampling alone. Multimodal RoPE needs `has_positions`."""
        self.layout, self.has_positions = layout, has_positions
        self._buffers = RowBuffers(layout.rows, layout.history, device, cache, has_positions, layout.sampling_fields())
        for index in range(layout.rows):
            self._buffers.write(index, starts=index)
        self._windows = None if cache is None else cache.windows
        self._window_changes = -1
        # No op advances a row's position or its state slots.
        self._is_written_each_step = has_positions or (cache is not None and cache.states is not None)
        self._rows = [_UNKNOWN_ROW] * layout.rows
        self._order: list[int] = []  # the revisions of the last step's requests
        self._views: dict[int, Batch] = {}

    def has_any(self, requests: Sequence[Request]) -> bool:
        return not set(self._order).isdisjoint(request.revision for request in requests)

    def view(self, rows: int) -> Batch:
        if rows not in self._views:
            sampling = {name: self._buffers.tensors[name][:rows] for name in Batch._fields[1:]}
            self._views[rows] = Batch(self._buffers.rows(rows), **sampling)
        return self._views[rows]

    def arrange(self, requests: Sequence[Request]) -> list[Request]:
        """In the order that moves the fewest: newcomers, and requests from past the new end, fill the gaps."""
        by_revision = {request.revision: request for request in requests}
        staying = [by_revision.pop(revision, None) for revision in self._order[: len(requests)]]
        movers = iter(by_revision.values())
        filled = [request or next(movers) for request in staying]
        return [*filled, *movers]

    def load(self, plan: Mapping[Request, int], rows: int) -> Batch:
        """The requests in that order, each to compute so many tokens, and then padding."""
        self._order = [request.revision for request in plan]
        if self._windows is not None and self._windows.changes != self._window_changes:
            self.forget_progress()
            self._window_changes = self._windows.changes
        elif self._is_written_each_step:
            self.forget_progress()
        held, self._rows = self._rows, [_UNKNOWN_ROW] * len(self._rows)  # as they stay, if this is interrupted
        index = 0
        for request, query in plan.items():
            for accepted in range(1 + len(request.drafts)):
                held[index] = self._load_row(index, held[index], request, query, accepted)
                index += 1
        for padding in range(index, rows):
            if held[padding] is not _PADDING_ROW:
                self._buffers.write_padding(padding)
                held[padding] = _PADDING_ROW
        self._buffers.upload()
        self._rows = held
        return self.view(rows)

    def load_last_drafts(self, counts: Mapping[Request, int]) -> Batch:
        """So many rows for each request, the last with all of its drafts accepted. The step must advance no row."""
        held, self._rows = self._rows, [_UNKNOWN_ROW] * len(self._rows)
        self._order = [request.revision for request in counts]
        index = 0
        for request, count in counts.items():
            owner = request.revision, 0
            for accepted in range(len(request.drafts) + 1 - count, len(request.drafts) + 1):
                if held[index].owner != owner:
                    self._write_settings(index, request)
                    held[index] = _Row(owner)
                self._write_state(index, request, 1, accepted, held[index].written)
                held[index] = _Row(owner, written=len(request.tokens))
                index += 1
        self._buffers.upload()
        self._rows = held
        return self.view(index)

    def can_run_ahead(self, requests: Sequence[Request]) -> bool:
        """Whether the ops alone bring the rows to where the next step starts, and it has a place for its tokens."""
        longest = max(len(request.tokens) for request in requests)
        return not self._is_written_each_step and self._windows is None and longest + 2 <= self.layout.history

    def load_ahead(self, requests: Sequence[Request]) -> None:
        """For the decode step after one that has not been read yet. Only the rows' blocks may be new."""
        held, self._rows = self._rows, [_UNKNOWN_ROW] * len(self._rows)
        for index, request in enumerate(requests):
            length, blocks, progress = len(request.tokens), len(request.kv.blocks), held[index].progress
            if progress is None or progress.blocks != blocks:
                self._buffers.write_block_table(index, request.kv)
            held[index] = held[index]._replace(progress=_Progress(length + 2, length + 1, 1, blocks))
        self._buffers.upload()
        self._rows = held

    def forget_progress(self) -> None:
        """After a step that checks drafts or reasoning, or is not used, only the requests say where the rows are."""
        self._rows = [row._replace(progress=None) if row.progress else row for row in self._rows]

    def _load_row(self, index: int, held: _Row, request: Request, query: int, accepted: int) -> _Row:
        """Write what the row lacks. Returns what it will hold after the step."""
        owner = request.revision, accepted
        if held.owner != owner:
            self._write_settings(index, request)
            held = _Row(owner)
        progress = _Progress(len(request.tokens), request.kv.computed, query, len(request.kv.blocks))
        written = held.written
        if held.progress != progress or request.drafts:
            self._write_state(index, request, query, accepted, written)
            written = len(request.tokens)
        # A processed request's token is not the one that the step picks, and a grammar's mask changes with each.
        is_advanced_by_ops = not (request.options.is_processed or request.drafts or request.matcher)
        return _Row(owner, written, progress.after_a_step() if is_advanced_by_ops else None)

    def _write_settings(self, index: int, request: Request) -> None:
        buffers, settings = self._buffers, request.settings
        buffers.write(
            index,
            prompt_lens=request.prompt_len,
            adapters=request.options.adapter.choice,
            max_lengths=request.prompt_len + settings.max_new_tokens,
            repetition=settings.repetition_penalty,
            frequency=settings.frequency_penalty,
            presence=settings.presence_penalty,
            temperature=settings.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
            min_p=settings.min_p,
            seeds=request.seed,
            reasoning_ids=settings.reasoning_ids,
            stops=-1,
        )
        for number, stop in enumerate(settings.stops):
            buffers.host["stops"][index, number, -len(stop) :] = stop  # padded on the left
        buffers.write_lists(
            index,
            end_ids=settings.end_ids,
            banned_ids=[id_ for id_, _ in settings.bans],
            banned_until=[until for _, until in settings.bans],
            bias_ids=[id_ for id_, _ in settings.biases],
            biases=[bias for _, bias in settings.biases],
        )

    def _write_state(self, index: int, request: Request, query: int, accepted: int, written: int) -> None:
        """The request as it is with that many of its drafts accepted."""
        buffers, drafts, start = self._buffers, request.drafts[:accepted], request.kv.computed + accepted
        buffers.write_tokens(index, written, request.tokens[written:] + drafts)
        buffers.write_query(index, request.kv, start, query)
        buffers.write(index, lengths=len(request.tokens) + accepted, finish=0, reasoning=request.reasoning)
        is_own_row = accepted == 0
        is_limited = is_own_row and request.reasoning == Reasoning.ENDED
        buffers.write_lists(
            index,
            drafts=request.drafts if is_own_row else (),
            allowed_ids=request.settings.ids_after_reasoning if is_limited else (),
        )
        if request.matcher is not None and query == request.pending:
            buffers.write(index, masks=request.matcher.mask_after(request.output + drafts))
        elif self.layout.mask_bytes:
            buffers.write(index, masks=_ALLOWS_ALL)
        if self.has_positions:
            buffers.write(index, positions=start if request.media is None else request.media.position_of(start))
