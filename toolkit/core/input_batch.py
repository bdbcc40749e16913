"""The running requests as tensors. A step advances them in place, and only rows that change otherwise are written."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphswitch.ops import Reasoning
from graphswitch.ops.runtime.integers import ceil_div

from .kv.kv_cache import KVCache
from .mirror import Mirror
from .request import Request
from .speculation import MAX_DRAFTS
from .step_sizes import ON_CPU, StepSizes

_NARROWEST = 4
_MAX_SPARE = 8  # times the history that is needed
_UNPADDED = ON_CPU._replace(least_rows=1)


class Batch(NamedTuple):
    """The fields are named for the ops' arguments. Each request has a row, and then one for each of its drafts.

    A draft's row is the request as it would be if that draft were accepted. So checking drafts is a decode step, with
    the penalties and the draw that each position would have had.
    """

    history: Tensor  # [rows, length]
    lengths: Tensor
    computed: Tensor
    query_lens: Tensor
    finish: Tensor
    block_tables: Tensor  # [rows, width]
    allowed_ids: Tensor  # [rows, allowed]
    drafts: Tensor  # [rows, most]
    reasoning: Tensor
    # These four have no columns unless a request or the model needs them.
    masks: Tensor  # [rows, bytes]
    window_tables: Tensor  # [rows, width]
    state_slots: Tensor  # [rows, 2]
    positions: Tensor  # [rows, 1], of a decoding row's token in multimodal RoPE
    # The rest stay the same while a request has the row.
    prompt_lens: Tensor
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


_STATE = Batch._fields[1 : Batch._fields.index("prompt_lens")]  # but for the history
_SETTINGS = Batch._fields[1 + len(_STATE) :]
_FLOATS = ("repetition", "frequency", "presence", "temperature", "top_p", "min_p", "biases")
_DTYPES = dict.fromkeys(_FLOATS, torch.float32) | {"masks": torch.uint8}
# A padding row has no query, so it writes nothing.
_PADDING: dict[str, int] = dict.fromkeys(Batch._fields[1:-1], 0) | {"repetition": 1}
_PADDING |= dict.fromkeys(("block_tables", "end_ids", "stops", "banned_ids", "allowed_ids", "drafts"), -1)
_PADDING |= dict.fromkeys(("window_tables", "state_slots", "bias_ids"), -1) | {"masks": 255}


class Layout(NamedTuple):
    """The sizes of a batch's buffers. Each is a power of two, so that few are ever needed."""

    rows: int
    history: int
    ends: int = _NARROWEST
    stops: int = _NARROWEST
    longest_stop: int = _NARROWEST
    bans: int = _NARROWEST
    allowed: int = _NARROWEST
    biases: int = 0
    mask_bytes: int = 0  # which the vocabulary decides

    @classmethod
    def of(cls, requests: Sequence[Request], steps: StepSizes = _UNPADDED) -> "Layout":
        rows = max(steps.least_rows, sum(1 + len(request.drafts) for request in requests))
        history = steps.history(max(len(request.tokens) + len(request.drafts) for request in requests))
        widths = (max(_NARROWEST, *each) for each in zip(*{r.settings.widths for r in requests}, strict=True))
        biases = max(len(request.settings.biases) for request in requests)
        sizes = (size and 1 << (size - 1).bit_length() for size in (rows, history, *widths, biases and max(biases, 16)))
        return cls._make((*sizes, max((r.matcher.mask_bytes for r in requests if r.matcher), default=0)))

    def serves(self, needed: "Layout") -> bool:
        return all(map(int.__ge__, self, needed)) and self.history <= _MAX_SPARE * needed.history


class _Row(NamedTuple):
    """What a row holds. It does not refer to the request, which would keep the model's weights alive."""

    owner: tuple[int, int] | None  # a request's revision, and how many of its drafts are taken as accepted
    written: int = 0  # tokens of the history that the host's copy has
    state: tuple[int, int, int, int] | None = None  # length, computed, query and blocks, if it is only that


_PADDING_ROW, _UNWRITTEN_ROW = _Row(None), _Row((-1, 0))


class InputBatch:
    """Buffers that stay in place while requests join and leave. A step sees a view of their first rows."""

    def __init__(
        self, layout: Layout, device: torch.device, cache: KVCache | None = None, has_axes: bool = False
    ) -> None:
        """Without a cache, it is for sampling alone."""
        self.layout, self._windows, self._window_changes = layout, cache.windows if cache else None, -1
        has_states, blocks = bool(cache and cache.states), ceil_div(layout.history, cache.block_size) if cache else 1
        self.has_axes, self._is_rewritten = has_axes, has_states or has_axes  # since no op advances those
        widths: dict[str, tuple[int, ...]] = {"history": (layout.history,), "end_ids": (layout.ends,)}
        widths |= {"block_tables": (blocks,), "stops": (layout.stops, layout.longest_stop)}
        widths |= {"banned_ids": (layout.bans,), "banned_until": (layout.bans,), "allowed_ids": (layout.allowed,)}
        widths |= {"drafts": (MAX_DRAFTS,), "reasoning_ids": (2,), "state_slots": (2 if has_states else 0,)}
        widths |= {"window_tables": (blocks if self._windows else 0,), "positions": (int(has_axes),)}
        widths |= {"masks": (layout.mask_bytes,), "bias_ids": (layout.biases,), "biases": (layout.biases,)}
        self._mirror = Mirror(
            {name: ((layout.rows, *widths.get(name, ())), _DTYPES.get(name, torch.int64)) for name in Batch._fields},
            device,
        )
        self._host = self._mirror.host
        self._host["starts"][:] = range(layout.rows)
        self._rows = [_UNWRITTEN_ROW] * layout.rows
        self._order: list[int] = []  # the revisions of the last step's requests
        self._views: dict[int, Batch] = {}

    def has_any(self, requests: Sequence[Request]) -> bool:
        return not set(self._order).isdisjoint(request.revision for request in requests)

    def view(self, rows: int) -> Batch:
        if rows not in self._views:
            self._views[rows] = Batch._make(buffer[:rows] for buffer in self._mirror.tensors.values())
        return self._views[rows]

    def arrange(self, requests: Sequence[Request]) -> list[Request]:
        """In the order that moves the fewest: newcomers, and those from past the new end, fill the gaps."""
        by_revision = {request.revision: request for request in requests}
        places = [by_revision.pop(revision, None) for revision in self._order[: len(requests)]]
        movers = iter(by_revision.values())
        return [*[request or next(movers) for request in places], *movers]

    def load(self, plan: Mapping[Request, int], rows: int) -> Batch:
        """The requests in that order, each to compute so many tokens, and then padding."""
        wanted = [(r, query, ahead) for r, query in plan.items() for ahead in range(1 + len(r.drafts))]
        self._order = [request.revision for request in plan]
        if self._is_rewritten or (self._windows is not None and self._windows.changes != self._window_changes):
            self.forget_states()
            self._window_changes = self._windows.changes if self._windows else 0
        held, self._rows = self._rows, [_UNWRITTEN_ROW] * len(self._rows)  # as they stay, if this is interrupted
        for index, (request, query, ahead) in enumerate(wanted):
            owner, written, state = held[index]
            now = len(request.tokens), request.computed, query, len(request.blocks)
            if owner != (request.revision, ahead):
                self._write_settings(index, request)
                self._mark(_SETTINGS, index)
                written, state = 0, None
            if state != now or request.drafts:
                self._write_state(index, request, query, ahead, written)
                self._mark(_STATE, index)
                written = len(request.tokens)
            held[index] = _Row((request.revision, ahead), written, _after_a_plain_step(request, *now))
        for index in range(len(wanted), rows):
            if held[index] is not _PADDING_ROW:
                for name, fill in _PADDING.items():
                    self._host[name][index] = fill
                self._mark(_STATE + _SETTINGS, index)
                held[index] = _PADDING_ROW
        self._mirror.upload()
        self._rows = held
        return self.view(rows)

    def can_go_on(self, requests: Sequence[Request]) -> bool:
        """Whether the ops alone bring the rows to where the next step starts, and it has a place for its tokens."""
        longest = max(len(request.tokens) for request in requests)
        return not self._is_rewritten and self._windows is None and longest + 2 <= self.layout.history

    def go_on(self, requests: Sequence[Request]) -> None:
        """For the decode step after one that has not been read yet. Of its first rows, only the blocks may be new."""
        held, self._rows = self._rows, [_UNWRITTEN_ROW] * len(self._rows)
        for index, request in enumerate(requests):
            length, blocks = len(request.tokens), len(request.blocks)
            if (state := held[index].state) is None or state[3] != blocks:
                self._write_table(index, request)
                self._mirror.mark("block_tables", index)
            held[index] = held[index]._replace(state=(length + 2, length + 1, 1, blocks))
        self._mirror.upload()
        self._rows = held

    def forget_states(self) -> None:
        """After a step that checks drafts or reasoning, or is not used, only the requests say where the rows are."""
        self._rows = [row._replace(state=None) if row.state else row for row in self._rows]

    def _write_settings(self, index: int, request: Request) -> None:
        host, settings = self._host, request.settings
        for name, value in (
            ("prompt_lens", request.prompt_len),
            ("max_lengths", request.prompt_len + settings.max_new_tokens),
            ("repetition", settings.repetition_penalty),
            ("frequency", settings.frequency_penalty),
            ("presence", settings.presence_penalty),
            ("temperature", settings.temperature),
            ("top_k", settings.top_k),
            ("top_p", settings.top_p),
            ("min_p", settings.min_p),
            ("seeds", request.seed),
            ("reasoning_ids", settings.reasoning_ids),
            ("stops", -1),
        ):
            host[name][index] = value
        for place, stop in zip(host["stops"][index], settings.stops, strict=False):
            place[-len(stop) :] = stop  # they are padded on the left
        _fill(host["bias_ids"][index], [id_ for id_, _ in settings.biases])
        _fill(host["biases"][index], [bias for _, bias in settings.biases])
        _fill(host["end_ids"][index], settings.end_ids)
        _fill(host["banned_ids"][index], [id_ for id_, _ in settings.bans])
        _fill(host["banned_until"][index], [until for _, until in settings.bans])

    def _write_state(self, index: int, request: Request, query: int, ahead: int, written: int) -> None:
        host, length = self._host, len(request.tokens) + ahead
        host["history"][index, written:length] = request.tokens[written:] + request.drafts[:ahead]
        self._mirror.mark("history", index, range(written, length))
        host["lengths"][index], host["computed"][index] = length, request.computed + ahead
        host["query_lens"][index], host["finish"][index], host["reasoning"][index] = query, 0, request.reasoning
        self._write_table(index, request)
        _fill(host["drafts"][index], () if ahead else request.drafts)
        is_limited = request.reasoning == Reasoning.ENDED and not ahead
        _fill(host["allowed_ids"][index], request.settings.ids_after_reasoning if is_limited else ())
        if host["masks"].size:
            matcher = request.matcher if query == request.pending else None
            host["masks"][index] = (
                255 if matcher is None else matcher.mask_after(request.output + request.drafts[:ahead])
            )
        start = request.computed + ahead
        if self._windows is not None:
            _fill(host["window_tables"][index], self._windows.table(request.blocks[: host["window_tables"].shape[1]]))
        if host["state_slots"].size:
            host["state_slots"][index] = (
                request.states[start].index if start else -1,
                request.states[start + query].index,
            )
        if host["positions"].size:
            host["positions"][index] = (
                start if request.media is None else request.media.coordinates_of(start, start + 1)[0]
            )

    def _write_table(self, index: int, request: Request) -> None:
        _fill(table := self._host["block_tables"][index], request.blocks[: len(table)])

    def _mark(self, names: Sequence[str], index: int) -> None:
        if self._mirror.is_async_device:
            for name in names:
                self._mirror.mark(name, index)


def _after_a_plain_step(
    request: Request, length: int, computed: int, query: int, blocks: int
) -> tuple[int, int, int, int] | None:
    """As `update_state` leaves a row. A processed request's token is not the one that the step picks."""
    if request.is_processed or request.drafts or request.matcher:
        return None
    length += computed + query == length
    return length, computed + query, length - computed - query, blocks


def _fill(row: Any, values: Sequence[float]) -> None:
    row[: len(values)], row[len(values) :] = values, -1
