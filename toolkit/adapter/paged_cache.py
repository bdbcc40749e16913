"""transformers' `DynamicCache`, with layers that stay in our blocks until outside code reads them.

A layer's class is swapped for a lazy one, and swapped back when its tensors are first needed. So a caller's own cache
is updated in place, stays valid after the scope and the model are gone, and pickles as a plain one.
"""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from graphswitch.engine.kv_cache import KVCache
from graphswitch.engine.pages import Array, Pages
from graphswitch.models.parts import Decoder
from graphswitch.models.reading import Unsupported

CACHE_NAMES = ("cache", "past_key_values")  # the argument's name in newer and older transformers


class _Lazy(DynamicLayer):
    _pages: Pages
    _index: int

    def __getattr__(self, name: str) -> Any:
        if name not in ("keys", "values"):
            raise AttributeError(name)
        return getattr(_made_plain(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(_made_plain(self) if name in ("keys", "values") else self, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _made_plain(self).__reduce_ex__(protocol)

    def get_seq_length(self) -> int:
        return int(self._pages.mask.shape[1])

    def crop(self, tokens_to_remove: int) -> None:
        width = self.get_seq_length()
        if not -width < tokens_to_remove <= 0 or width >= vars(self).get("sliding_window", width + 1):
            _made_plain(self).crop(tokens_to_remove)
        else:
            _hold(self, self._pages.cropped(width + int(tokens_to_remove)), self._index)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Any) -> None:
        rows = np.arange(len(self._pages.mask))[indices.tolist() if isinstance(indices, Tensor) else indices]
        _hold(self, self._pages.selected(rows.tolist()), self._index)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(np.arange(len(self._pages.mask)).repeat(repeats))


class PagedLayer(_Lazy):
    pass


class PagedSlidingLayer(_Lazy, DynamicSlidingWindowLayer):
    pass


_LAZY: dict[type, type] = {DynamicLayer: PagedLayer, DynamicSlidingWindowLayer: PagedSlidingLayer}
_PLAIN = {lazy: plain for plain, lazy in _LAZY.items()}


def cache_argument(model: Any) -> str:
    return next(name for name in CACHE_NAMES if name in inspect.signature(model.forward).parameters)


def is_paged(cache: Any) -> bool:
    return any(isinstance(layer, _Lazy) for layer in getattr(cache, "layers", ()))


def make_unpaged(cache: Any) -> None:
    for layer in getattr(cache, "layers", ()):
        if isinstance(layer, _Lazy):
            _made_plain(layer)


def check_cache(cache: Any, decoder: Decoder, rows: int) -> int:
    """Returns how many columns the cache holds. Raises Unsupported unless we can go on from it."""
    layers = getattr(cache, "layers", ())
    if type(cache) is not DynamicCache or cache.offloading or any(type(x) not in (*_LAZY, *_PLAIN) for x in layers):
        raise Unsupported("only the default cache, a DynamicCache, is supported; leave cache_implementation unset")
    width = int(cache.get_seq_length())
    if len(layers) != len(decoder.layers) and (layers or cache.layer_class_to_replicate is not DynamicLayer):
        raise Unsupported(f"the cache has {len(layers)} layers, but the model has {len(decoder.layers)}")
    _, heads, dims, latent, _ = decoder.cache
    expected = [(rows, heads, size, decoder.dtype, decoder.device) for size in (latent or dims, dims - latent)]
    checked = None
    for layer, own in zip(layers, decoder.layers, strict=False):
        if layer.is_sliding and layer.sliding_window != own.attention.window:
            raise Unsupported("only the default cache is supported, whose sliding_window is the model's own")
        if (pages := vars(layer).get("_pages")) is not None and pages is checked:
            continue
        if pages is not None:
            checked = pages
            fits = len(pages.mask) == rows and pages.cache.can_be_read_by(decoder)
        else:
            parts = (layer.keys, layer.values) if width and layer.get_seq_length() else ()
            fits = not width or [(*t.shape[:2], t.shape[-1], t.dtype, t.device) for t in parts] == expected
        if not fits or layer.get_seq_length() != width:
            raise Unsupported("the cache's rows, lengths, dtype or device do not match the call; make a new one")
    return width


def pages_in(cache: Any, store: KVCache, mask: Array) -> Pages:
    """What a checked cache holds, in our blocks. `mask` [rows, columns] is false for its padding."""
    if not mask.size:
        return Pages.empty(store, len(mask))
    pages: Pages | None = vars(cache.layers[0]).get("_pages")
    is_ours = all(vars(x).get("_pages") is pages and vars(x).get("_index") == i for i, x in enumerate(cache.layers))
    if pages is not None and is_ours and pages.cache is store and np.array_equal(pages.mask, mask):
        return pages
    return Pages.of_tensors(store, mask, ((layer.keys, layer.values) for layer in cache.layers))


def attach(cache: Any, pages: Pages) -> None:
    """Make these the cache's contents."""
    cache.layers += [DynamicLayer() for _ in range(pages.cache.shape.layers - len(cache.layers))]
    for index, layer in enumerate(cache.layers):
        if not isinstance(layer, _Lazy):
            nothing = torch.empty(0, dtype=pages.cache.dtype, device=pages.cache.device)
            layer.lazy_initialization(nothing, nothing)
            del layer.keys, layer.values
            layer.__class__ = _LAZY[type(layer)]
        _hold(layer, pages, index)


def _hold(layer: Any, pages: Pages, index: int) -> None:
    vars(layer).update(_pages=pages, _index=index)
    if layer.is_sliding:
        vars(layer)["cumulative_length"] = pages.mask.shape[1]


def _made_plain(layer: Any) -> Any:
    state = vars(layer)
    is_cut = layer.is_sliding and not state.get("record_past")
    columns = slice(1 - layer.sliding_window if is_cut else None, None)
    state["keys"], state["values"] = state["_pages"].read(state["_index"], columns)
    layer.__class__ = _PLAIN[type(layer)]
    del state["_pages"], state["_index"]
    return layer
