"""The one handle on a user's model. It says whether the model is still the one that was read."""

import ctypes
import hashlib
import os
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import Tensor, nn

from graphswitch.eager.cpu import has_only_our_kernels, identities, tune_for
from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.ops.runtime.scope import UNQUANTISED, Quantisation, active_scope
from graphswitch.ops.runtime.torch_internals import write_count
from graphswitch.ops.runtime.trees import tensors_in

from .checksum import checksums
from .foreign import ForeignModel
from .forward.compiled import CompiledForward
from .forward.decoder import Forward
from .inspection.registry import read_model
from .inspection.snapshot import Snapshot
from .parts import Decoder
from .quantised.compressed_tensors import holds_codes
from .quantised.quantising import quantised, refuse_in_verify, with_cache


class LoadedModel:
    """A decoder whose weights stay where they are for as long as this lives, whatever becomes of the user's model.

    Attributes:
        structure: a digest of all but the weights' values: their addresses and layouts, the adapters and every number.
            Recordings are kept by it, and cached prefixes by it and `values`.
        is_borrowed: someone else may write to the weights.
    """

    def __init__(self, decoder: Decoder, is_borrowed: bool = False) -> None:
        tensors: list[Tensor] = []
        numbers: list[object] = [decoder.device]
        with outside_inference_mode():
            self.decoder: Decoder = _detached(decoder, tensors, numbers)
        self.is_borrowed = is_borrowed
        self._places = identities([], [], tensors)
        self.structure = _digest((numbers, self._places.hex()))
        self._plain, self._given = Forward(self.decoder), Forward(decoder)
        self._weights = list({(tensor.data_ptr(), tensor.nbytes): tensor for tensor in tensors}.values())
        self.weight_bytes = sum(weight.nbytes for weight in self._weights)
        tune_for(self._weights)

    @property
    def plain(self) -> Forward:
        """The uncompiled forward. A user's kernel may know a weight by identity, so it gets the model's own tensors."""
        if has_only_our_kernels() or identities([], [], list(tensors_in(self._given.decoder))) != self._places:
            return self._plain
        return self._given

    @cached_property
    def compiled(self) -> CompiledForward:
        return CompiledForward(self.decoder)

    def values(self) -> bytes | None:
        """A digest of the weights as they are now, or None if that cannot be known.

        For a borrowed model it takes about as long as a decode step.
        """
        return _digest(checksums(self._weights)) if self.is_borrowed else b""

    def marks(self) -> object:
        """Changes with nearly any write to the weights, and is quick enough to read at each step.

        torch counts every write but those through `.data`. Of those, this sees the ones that reach a weight's start.
        """
        if not self.is_borrowed:
            return None
        counted, starts, parameters = self._marked
        return list(map(write_count, counted)), b"".join(starts), identities([], [], parameters)

    @cached_property
    def _marked(self) -> tuple[list[Tensor], list[Any], list[Tensor]]:
        """A model's own code reads its parameters, not their detached views, so for it a moved one is a change."""
        counted = [weight for weight in self._weights if not weight.is_inference()]
        starts = [_start_of(weight) for weight in self._weights if weight.is_cpu and weight.numel()]
        return counted, starts, [] if self.decoder.foreign is None else list(tensors_in(self._given.decoder))


class BorrowedForeign(LoadedModel):
    """Only the model knows its weights, so its `weights_version` stands for them."""

    def __init__(self, model: ForeignModel, decoder: Decoder) -> None:
        super().__init__(decoder)
        self._model = model

    def values(self) -> bytes | None:
        return None if (version := self._model.weights_version) is None else _digest(version)

    def marks(self) -> object:
        return self._model.weights_version


class _Watched(LoadedModel):
    def __init__(self, model: nn.Module, decoder: Decoder, own: Decoder, counts_writes: bool) -> None:
        super().__init__(decoder, is_borrowed=True)
        self.snapshot = Snapshot(model, tensors_in(own), counts_writes)


_in_use: WeakKeyDictionary[nn.Module, WeakValueDictionary[Quantisation, _Watched]] = WeakKeyDictionary()
os.register_at_fork(after_in_child=_in_use.clear)


def load(
    model: nn.Module, quantisation: Quantisation = UNQUANTISED, *, watch: bool, afresh: bool = False
) -> LoadedModel:
    """The model as it is now. Raises Unsupported if the built-in decoder could differ from it.

    While the result of a call with `watch` is in use, later calls give it again after a quick check, until the model
    changes. That check misses a quantised copy whose weight was written through `.data`, which `afresh` does not.
    """
    known = _in_use[model].get(quantisation) if model in _in_use else None
    if holds_codes(model):
        refuse_in_verify(active_scope())
    has_copies = bool(quantisation.weights) or holds_codes(model)
    if known is not None and not (afresh and has_copies) and known.snapshot.matches(model):
        return known
    own = read_model(model)
    decoder = quantised(with_cache(own, quantisation.cache), quantisation.weights)
    if not watch:
        return LoadedModel(decoder, is_borrowed=True)
    watched = _Watched(model, decoder, own, has_copies)
    _in_use.setdefault(model, WeakValueDictionary())[quantisation] = watched
    return watched


def _detached(part: Any, tensors: list[Tensor], numbers: list[object]) -> Any:
    """`weight.data = ...` and `model.to(...)` move a parameter's memory, and leave that of its detached view alone.

    The views go into `tensors`, and all else that there is to say of the part into `numbers`.
    """
    if isinstance(part, tuple):
        numbers += type(part).__name__, len(part)
        return tuple.__new__(type(part), [_detached(each, tensors, numbers) for each in part])
    if part is None or not isinstance(part, Tensor):
        numbers.append(part)
        return part
    numbers.append(...)
    tensors.append(part.detach())
    return tensors[-1]


def _start_of(weight: Tensor) -> Any:
    """A live view of its first cache line."""
    size = weight.untyped_storage().nbytes() - int(weight.storage_offset()) * weight.itemsize
    return (ctypes.c_char * min(64, size, weight.nbytes)).from_address(weight.data_ptr())


def _digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=16).digest()
