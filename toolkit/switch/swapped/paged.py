"""Attention on the paged cache, under a model's own modules, through transformers' attention interface."""

import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

import graphswitch.ops as ops
from graphswitch.models.internals import AttentionInterface, AttentionMaskInterface, Cache, causal_mask_function
from graphswitch.models.step import LayerCache, Step
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops.runtime.integers import ceil_div

NAME = "graphswitch_paged"
_BEYOND_OURS = ("softcap", "s_aux")  # a layer that is given one runs the model's own attention, a row at a time
_REFUSED = ("position_bias", "indices", "head_mask")


class AttentionContext:
    """One step of a model whose tokens are packed into one row. Each call of attention takes the cache's next layer.

    Attributes:
        sizes: for each call so far, the size of one token's keys. With no cache, the step only measures these.
    """

    def __init__(self, step: Step, cache: Sequence[LayerCache] | None, takes_ours: bool) -> None:
        self.step, self.cache, self.takes_ours = step, cache, takes_ours
        self.sizes: list[int] = []


attention_context: ContextVar[AttentionContext] = ContextVar("graphswitch_attending")


class _Mask(NamedTuple):
    """In place of a tensor, so that code which computes with the mask fails and is refused."""

    window: int = 0
    chunk: int = 0
    is_known: bool = True

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        is_earlier = keys <= queries
        if self.window:
            return is_earlier & (keys > queries - self.window)
        if self.chunk:
            return is_earlier & (keys >= queries - queries % self.chunk)
        return is_earlier


class NoCache(Cache):
    """It keeps nothing, since attention does. A model that asks more of it has a state besides attention."""

    def __init__(self) -> None:
        super().__init__(layers=[])

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """Rows differ in length, so any use of this must fail."""
        return _NoLength()

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0


class _NoLength:
    def _refuse(self, *_: object) -> NoReturn:
        raise Unsupported("it counts positions by its cache's length, and not by position_ids")

    __add__ = __radd__ = __sub__ = __rsub__ = __index__ = __bool__ = __gt__ = __lt__ = __eq__ = _refuse


@cache
def register() -> None:
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)


def _mask(*, mask_function: Callable[..., Any], local_size: int | None = None, device: Any = None, **_: Any) -> _Mask:
    """Tells a sliding window from chunks, by what the mask shows to queries near the window's edges."""
    if mask_function is causal_mask_function:
        return _Mask()
    if local_size:
        keys = torch.arange(3 * local_size + 2, device=device)
        zero = keys.new_zeros(1, 1)  # the row and the head
        queries = keys[[0, local_size - 1, local_size, 2 * local_size + 1], None]
        shown = mask_function(zero, zero, queries, keys)
        for mask in (_Mask(window=local_size), _Mask(chunk=local_size)):
            if torch.equal(shown, mask.visible(queries, keys)):
                return mask
    return _Mask(is_known=False)  # which the model may never use


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    state, mask = attention_context.get(), attention_mask
    (_, heads, tokens, dims), kv_heads, value_dims = q.shape, k.shape[1], v.shape[3]
    if not (isinstance(mask, _Mask) and mask.is_known) or any(options.get(name) is not None for name in _REFUSED):
        raise Unsupported("its attention takes a mask or a bias of its own")
    if len(q) != 1 or k.shape[2] != tokens or not getattr(module, "is_causal", True):
        raise Unsupported("it attends to more than the tokens so far")
    width = max(dims, value_dims)
    state.sizes.append(kv_heads * width)
    if state.cache is None:
        return q.new_zeros(1, tokens, heads, value_dims), None
    step, (keys, values) = state.step, _layer(state.cache[len(state.sizes) - 1], kv_heads, width)
    parts = [part if part.shape[3] == width else functional.pad(part, (0, width - part.shape[3])) for part in (q, k, v)]
    qkv = torch.cat([part[0].transpose(0, 1).to(keys.dtype) for part in parts], dim=1).flatten(1)
    packed = ops.rope_cache_write(qkv, step.slot_mapping, keys, values)
    if mask.chunk or not state.takes_ours or any(options.get(name) is not None for name in _BEYOND_OURS):
        return _row_by_row(module, q, keys[:, :, :dims], values[..., :value_dims], mask, step, options), None
    scale = dims**-0.5 if options.get("scaling") is None else float(options["scaling"])
    context = step.block_tables, step.query_starts, step.seq_lens, scale, mask.window
    out = ops.paged_attention(packed, keys, values[..., :value_dims], *context)
    return out.view(1, tokens, heads, value_dims).to(q.dtype), None


def _layer(layer: LayerCache, kv_heads: int, dims: int) -> tuple[Tensor, Tensor]:
    """Each block has room for the model's largest layer, and this one takes its start."""
    keys, values = layer
    blocks, size, step = len(keys), keys.shape[3], keys.stride(0)
    return (
        keys.as_strided((blocks, kv_heads, dims, size), (step, dims * size, size, 1)),
        values.as_strided((blocks, kv_heads, size, dims), (step, dims * size, dims, 1)),
    )


def _row_by_row(
    module: nn.Module, q: Tensor, keys: Tensor, values: Tensor, mask: _Mask, step: Step, options: dict[str, Any]
) -> Tensor:
    own, starts = sys.modules[type(module).__module__].eager_attention_forward, step.query_starts.tolist()
    out = q.new_zeros(1, q.shape[2], q.shape[1], values.shape[3])
    for table, start, end, length in zip(step.block_tables, starts, starts[1:], step.seq_lens.tolist(), strict=False):
        if start < end:
            blocks, places = table[: ceil_div(length, keys.shape[3])], torch.arange(length, device=q.device)
            k = keys[blocks].permute(1, 0, 3, 2).flatten(1, 2)[None, :, :length].to(q.dtype)
            v = values[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length].to(q.dtype)
            is_hidden = ~mask.visible(places[length - (end - start) :, None], places)
            added = q.new_zeros(is_hidden.shape).masked_fill(is_hidden, torch.finfo(q.dtype).min)[None, None]
            out[:, start:end] = own(module, q[:, :, start:end], k, v, added, **options)[0]
    return out
