"""transformers' `DynamicCache`, with layers that stay in our blocks until outside code reads them.

A layer's class is swapped for a lazy one, and swapped back when its tensors are first needed. So a caller's own cache
is updated in place, stays valid after the scope and the model are gone, and pickles as a plain one.
"""

import inspect
from abc import ABC
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from graphswitch.core.kv.kv_cache import KVCache
from graphswitch.core.kv.pages import Pages
from graphswitch.core.media import Array
from graphswitch.models.inspection.reading import refuses_unknown_attributes
from graphswitch.models.internals import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer
from graphswitch.models.loaded import LoadedModel
from graphswitch.models.parts import Decoder, LayerShape, windows_of
from graphswitch.models.protocol import ModelSpec
from graphswitch.models.unsupported import Unsupported

CACHE_NAMES = ("cache", "past_key_values")  # the argument's name in newer and older transformers


class _Lazy(ABC):
    _pages: Pages
    _index: int
    _withheld: ClassVar[tuple[str, ...]] = ("keys", "values")

    def __getattr__(self, name: str) -> Any:
        if name not in self._withheld:
            raise AttributeError(name)
        return getattr(_made_plain(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(_made_plain(self) if name in self._withheld else self, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _made_plain(self).__reduce_ex__(protocol)

    def get_seq_length(self) -> int:
        return int(self._pages.mask.shape[1])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Any) -> None:
        rows = np.arange(len(self._pages.mask))[indices.tolist() if isinstance(indices, Tensor) else indices]
        _hold(self, self._pages.selected(rows.tolist()), self._index)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(np.arange(len(self._pages.mask)).repeat(repeats))


class PagedLayer(_Lazy, DynamicLayer):  # type: ignore[misc]
    def crop(self, tokens_to_remove: int) -> None:
        width = self.get_seq_length()
        if not -width < tokens_to_remove <= 0 or width >= vars(self).get("sliding_window", width + 1):
            _made_plain(self).crop(tokens_to_remove)
        else:
            _hold(self, self._pages.cropped(width + int(tokens_to_remove)), self._index)


class PagedSlidingLayer(PagedLayer, DynamicSlidingWindowLayer):  # type: ignore[misc]
    pass


class PagedRecurrentLayer(_Lazy, LinearAttentionLayer):  # type: ignore[misc]
    _withheld = (
        "conv_states",
        "recurrent_states",
        "is_conv_states_initialized",
        "is_recurrent_states_initialized",
        "has_previous_state",
        "conv_kernel_size",
        "cumulative_length_linear",
        "dtype",
        "device",
    )


_LAZY: dict[type, type] = {
    DynamicLayer: PagedLayer,
    DynamicSlidingWindowLayer: PagedSlidingLayer,
    LinearAttentionLayer: PagedRecurrentLayer,
}
_PLAIN = {lazy: plain for plain, lazy in _LAZY.items()}


def cache_argument(model: Any) -> str:
    return next(name for name in CACHE_NAMES if name in inspect.signature(model.forward).parameters)


def is_paged(cache: Any) -> bool:
    return any(isinstance(layer, _Lazy) for layer in getattr(cache, "layers", ()))


def make_unpaged(cache: Any) -> None:
    for layer in getattr(cache, "layers", ()):
        if isinstance(layer, _Lazy):
            _made_plain(layer)


@refuses_unknown_attributes
def check_cache(cache: Any, model: LoadedModel, rows: int) -> int:
    """Returns how many columns the cache holds. Raises Unsupported unless we can go on from it."""
    layers, shapes = getattr(cache, "layers", ()), model.spec.layers
    is_default = all(_is_for(layer, shape) for layer, shape in zip(layers, shapes, strict=False))
    if type(cache) is not DynamicCache or cache.offloading or not is_default:
        raise Unsupported("only the default cache, a DynamicCache, is supported; leave cache_implementation unset")
    may_grow = cache.layer_class_to_replicate is DynamicLayer and all(shape.group != "states" for shape in shapes)
    will_grow = may_grow and not layers
    if len(layers) not in (len(shapes), _kept_layers(shapes)) and not will_grow:
        raise Unsupported(f"the cache has {len(layers)} layers, but the model has {len(shapes)}")
    width, checked = int(cache.get_seq_length()), None
    for layer, shape, window in zip(layers, shapes, windows_of(model.decoder), strict=False):
        if getattr(layer, "is_sliding", False) and layer.sliding_window != window:
            raise Unsupported("only the default cache is supported, whose sliding_window is the model's own")
        if shape.group == "states" and layer.record_past:
            raise Unsupported("the cache records its recurrent layers' past")
        pages = vars(layer).get("_pages")
        if shape.group is None or (pages is not None and pages is checked):
            continue
        if pages is not None:
            checked = pages
            fits = len(pages.mask) == rows and pages.cache.can_be_read_by(model.spec)
        else:
            fits = not width or _fits(_tensors_of(layer), shape, model.spec, rows)
        is_counted = hasattr(layer, "get_seq_length")  # a recurrent layer is not, in older transformers
        if not fits or (is_counted and layer.get_seq_length() != width):
            raise Unsupported("the cache's rows, lengths, dtype or device do not match the call; make a new one")
    return width


def keeps_windows(cache: Any, decoder: Decoder) -> bool:
    """Whether this cache keeps tokens that have left the sliding window. If so, we must keep them too."""
    windowed = (layer for layer, window in zip(cache.layers, windows_of(decoder), strict=False) if window)
    layers = [layer for layer in windowed if isinstance(layer, DynamicLayer)]
    return not layers or any(not layer.is_sliding or vars(layer).get("record_past") for layer in layers)


def pages_in(cache: Any, store: KVCache, mask: Array) -> Pages:
    """What a checked cache holds, in our blocks. `mask` [rows, columns] is false for its padding."""
    if not mask.size:
        return Pages.empty(store, len(mask))
    pages: Pages | None = vars(cache.layers[0]).get("_pages")
    kept = [(i, layer) for i, layer in enumerate(cache.layers) if store.shapes[i].group is not None]
    is_ours = all(vars(layer).get("_pages") is pages and vars(layer).get("_index") == i for i, layer in kept)
    if pages is not None and is_ours and pages.cache is store and np.array_equal(pages.mask, mask):
        return pages
    return Pages.of_tensors(store, mask, [_tensors_of(layer) for layer in cache.layers])


def attach(cache: Any, pages: Pages) -> None:
    """Make the pages the cache's contents."""
    shapes = pages.cache.shapes
    cache.layers += [DynamicLayer() for _ in range(_kept_layers(shapes) - len(cache.layers))]
    for index, (layer, shape) in enumerate(zip(cache.layers, shapes, strict=False)):
        if shape.group is None:
            continue
        if type(layer) not in _PLAIN:
            if shape.heads is not None:
                nothing = torch.empty(0, dtype=pages.cache.dtype, device=pages.cache.device)
                layer.lazy_initialization(nothing, nothing)
            layer.__class__ = _LAZY[type(layer)]
            for name in layer._withheld:
                vars(layer).pop(name, None)
        _hold(layer, pages, index)


def _kept_layers(shapes: Sequence[LayerShape]) -> int:
    return max((index + 1 for index, shape in enumerate(shapes) if shape.group is not None), default=0)


def _is_for(layer: Any, shape: LayerShape) -> bool:
    kind = _PLAIN.get(type(layer), type(layer))
    if shape.group == "states":
        return kind is LinearAttentionLayer and layer.number_of_states == 1
    return shape.group is None or kind in (DynamicLayer, DynamicSlidingWindowLayer)


def _tensors_of(layer: Any) -> list[Tensor]:
    """A recurrent layer's are laid out as our states."""
    if isinstance(layer, LinearAttentionLayer):
        inputs, state = layer.conv_states[0], layer.recurrent_states[0]
        if inputs is None:
            return []
        return [inputs.mT] if state is None else [inputs.mT, state]
    return [tensor for tensor in (layer.keys, layer.values) if tensor is not None]


def _fits(tensors: Sequence[Tensor], shape: LayerShape, spec: ModelSpec, rows: int) -> bool:
    if shape.heads is None:
        found, expected = [(tensor.shape[1:], tensor.dtype) for tensor in tensors], list(shape.states)
    else:  # each tensor is [rows, heads, columns, dims]
        dims, latent = shape.heads.head_dim, shape.heads.latent
        found = [(tensor.shape[1::2], tensor.dtype) for tensor in tensors]
        widths = (latent, dims - latent) if latent else (dims, dims)
        expected = [((shape.heads.kv_heads, width), spec.dtype) for width in widths]
    return found == expected and all(len(tensor) == rows and tensor.device == spec.device for tensor in tensors)


def _hold(layer: Any, pages: Pages, index: int) -> None:
    vars(layer).update(_pages=pages, _index=index)
    if getattr(layer, "is_sliding", False):
        vars(layer)["cumulative_length"] = pages.mask.shape[1]


def _made_plain(layer: Any) -> Any:
    state = vars(layer)
    pages, index = state["_pages"], state["_index"]
    if isinstance(layer, LinearAttentionLayer):
        plain, (inputs, *rest) = LinearAttentionLayer(), pages.cache.read_states(index, pages.states)
        plain.update_conv_state(inputs.mT)
        for recurrent in rest:
            plain.update_recurrent_state(recurrent)
        if hasattr(plain, "cumulative_length_linear"):
            plain.cumulative_length_linear.fill_(pages.mask.shape[1])
        state.update({name: value for name, value in vars(plain).items() if name in PagedRecurrentLayer._withheld})
    else:
        is_cut = layer.is_sliding and not state.get("record_past")
        state["keys"], state["values"] = pages.read(index, slice(1 - layer.sliding_window if is_cut else None, None))
    layer.__class__ = _PLAIN[type(layer)]
    del state["_pages"], state["_index"]
    return layer
