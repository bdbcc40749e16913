"""A user's model on the built-in decoder, and whether it is still the one that was read."""

import gc
from functools import cached_property, partial
from weakref import WeakValueDictionary

from torch import Tensor, nn

from graphswitch.eager.cpu import has_only_our_kernels, identities
from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.ops.runtime.scope import UNQUANTISED, Quantisation, active_scope
from graphswitch.ops.runtime.trees import tensors_in

from .forward.compiled import CompiledForward
from .forward.decoder import Forward
from .inspection.registry import description_of, is_built_in, read_model
from .inspection.snapshot import Held, Snapshot, Sources
from .parts import Decoder
from .quantised.compressed_tensors import holds_codes
from .quantised.quantising import quantised, refuse_in_verify, with_cache
from .side_table import kept_for
from .skeleton import Disassembled, Skeleton
from .weights import WatchedWeights


class LoadedModel:
    """The `Model` for a decoder. Its weights stay where they are, whatever becomes of the user's model.

    If it `is_borrowed`, someone else may write to the weights.
    """

    def __init__(self, decoder: Decoder | Disassembled, is_borrowed: bool = False) -> None:
        self._skeleton, self._originals = decoder if isinstance(decoder, Disassembled) else Disassembled.of(decoder)
        # `weight.data = ...` and `model.to(...)` move a parameter's memory, and leave that of its detached view alone.
        with outside_inference_mode():
            views = list(map(Tensor.detach, self._originals))
        self.decoder = self._skeleton.filled(views)
        self.spec, self.structure = self._skeleton.spec, self._skeleton.structure
        self.weight_bytes, self.step_bytes = self._skeleton.weight_bytes, self._skeleton.step_bytes
        self._forward, self._weights = Forward(self.decoder, self.spec), WatchedWeights(views, is_borrowed)

    @property
    def plain(self) -> Forward:
        """The uncompiled forward. A user's kernel may know a weight by identity, so it gets the model's own tensors."""
        if has_only_our_kernels() or identities([], [], self._originals) != self._skeleton.addresses:
            return self._forward
        return self._on_original_tensors

    @cached_property
    def compiled(self) -> CompiledForward:
        return CompiledForward(self.decoder)

    def values(self) -> bytes:
        return self._weights.values()

    def marks(self) -> object:
        return self._weights.marks()

    @cached_property
    def _on_original_tensors(self) -> Forward:
        return Forward(self._skeleton.filled(self._originals), self.spec)


class _WatchedModel(LoadedModel):
    def __init__(self, decoder: Disassembled, snapshot: Snapshot, held: Held | None) -> None:
        super().__init__(decoder, is_borrowed=True)
        self.is_still = partial(snapshot.matches, held=held)


class _Reading:
    """All that it takes to load an unchanged model again. It keeps no weight alive that the model does not.

    Its snapshot holds the modules' hooks and attributes, which may refer to the model. So that the model can still be
    freed, nothing holds a reading but itself, and the next full garbage collection takes it.
    """

    def __init__(self, snapshot: Snapshot, skeleton: Skeleton, sources: Sources) -> None:
        self.snapshot, self.skeleton, self.sources = snapshot, skeleton, sources
        self.itself: _Reading | None = self
        if gc.isenabled():
            gc.collect(1)  # which moves it to the oldest generation


def load(model: nn.Module, quantisation: Quantisation = UNQUANTISED, *, afresh: bool = False) -> LoadedModel:
    """The model as it is now. Raises Unsupported if the built-in decoder could differ from it.

    After a quick check that the model has not changed, it is not read again. That check misses a quantised copy whose
    weight was written through `.data`, which `afresh` does not.
    """
    in_use = kept_for(model, "loaded", WeakValueDictionary[Quantisation, _WatchedModel])
    is_compressed = holds_codes(model)
    if is_compressed:
        refuse_in_verify(active_scope())
    has_copies = bool(quantisation.weights) or is_compressed
    known = None if afresh and has_copies else in_use.get(quantisation)
    if known is None or not known.is_still(model):
        known = in_use[quantisation] = _from_reading(model, quantisation) or _read(model, quantisation, has_copies)
    return known


def _readings(model: nn.Module) -> WeakValueDictionary[Quantisation, _Reading]:
    return kept_for(model, "readings", WeakValueDictionary[Quantisation, _Reading])


def _from_reading(model: nn.Module, quantisation: Quantisation) -> _WatchedModel | None:
    if (reading := _readings(model).get(quantisation)) is None:
        return None
    if (held := reading.snapshot.held()) is None or not reading.snapshot.matches(model, held):
        reading.itself = None
        return None
    return _WatchedModel(Disassembled(reading.skeleton, reading.sources.tensors(held.tensors)), reading.snapshot, held)


def _read(model: nn.Module, quantisation: Quantisation, has_copies: bool) -> _WatchedModel:
    """The reading is kept only if none of it can come from a weight's values, as a user's description may."""
    unquantised = read_model(model)
    decoder = Disassembled.of(quantised(with_cache(unquantised, quantisation.cache), quantisation.weights))
    snapshot = Snapshot(model, tensors_in(unquantised) if has_copies else decoder.tensors, counts_writes=has_copies)
    held = snapshot.held()
    may_keep = not has_copies and snapshot.has_only_the_model_s_tensors and is_built_in(description_of(model))
    if may_keep and held is not None and (sources := Sources.among(held.tensors, decoder.tensors)) is not None:
        _readings(model)[quantisation] = _Reading(snapshot, decoder.skeleton, sources)
    return _WatchedModel(decoder, snapshot, held)
