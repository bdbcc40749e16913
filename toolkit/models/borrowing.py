"""Loads a user's model onto the built-in decoder, and reads it again only if it has changed."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from graphswitch.ops.runtime.scope import UNQUANTISED, Quantisation, active_scope

from .inspection.registry import description_of, is_built_in, read_model
from .inspection.snapshot import Snapshot
from .loaded import LoadedModel
from .quantised.compressed_tensors import holds_codes
from .quantised.quantising import quantised, refuse_in_verify, with_cache
from .readings import Reading
from .side_table import kept_for
from .skeleton import Disassembled, Skeleton

_MAX_PATIENCE = 64


class _WatchedModel(LoadedModel):
    def __init__(self, decoder: Disassembled, is_still: Callable[[nn.Module], bool]) -> None:
        super().__init__(decoder, is_borrowed=True)
        self.is_still = is_still


class _QuantisedReading(NamedTuple):
    """Each of its tensors is one of the unquantised decoder's, or else a copy, which it does not keep alive."""

    structure: bytes
    values: bytes
    skeleton: Skeleton
    sources: list[int | weakref.ref[Tensor]]


@dataclass
class _Known:
    """What is known of a model under one quantisation.

    Attributes:
        patience: how many readings in a row must find the same before one is kept. A snapshot takes longer than a
            reading, so this doubles with each that is never used, as when every call sets the same adapter again.
    """

    in_use: Callable[[], _WatchedModel | None] = lambda: None
    reading: Callable[[], Reading[Skeleton] | None] = lambda: None
    quantised: _QuantisedReading | None = None
    structure: bytes = b""  # when it was last read
    steady_readings: int = 0
    patience: int = 1


def load(
    model: nn.Module, quantisation: Quantisation = UNQUANTISED, *, watch: bool = False, afresh: bool = False
) -> LoadedModel:
    """The model as it is now. Raises Unsupported if the built-in decoder could differ from it.

    After a call with `watch`, or two that find the same, a quick check takes the place of reading the model, until it
    changes. That check may miss a quantised copy whose weight was written through `.data`, which `afresh` does not.
    """
    known = kept_for(model, ("loaded", quantisation), _Known)
    is_compressed = holds_codes(model)
    if is_compressed:
        refuse_in_verify(active_scope())
    in_use = None if afresh and (quantisation.weights or is_compressed) else known.in_use()
    if in_use is not None and in_use.is_still(model):
        return in_use
    if quantisation.weights is None:
        loaded = _from_reading(model, known) or _read(model, known, quantisation.cache, watch, is_compressed)
    else:
        unquantised = load(model, Quantisation(cache=quantisation.cache), watch=watch, afresh=afresh)
        loaded = _with_copies(unquantised, known, quantisation.weights)
    if isinstance(loaded, _WatchedModel):
        known.in_use = weakref.ref(loaded)
    return loaded


def _from_reading(model: nn.Module, known: _Known) -> LoadedModel | None:
    if (reading := known.reading()) is None or (held := reading.held_by(model)) is None:
        return None
    known.patience = 1
    decoder = Disassembled(reading.tree, reading.sources.tensors(held.tensors))
    return _WatchedModel(decoder, partial(reading.snapshot.matches, held=held))


def _read(model: nn.Module, known: _Known, cache: str | None, watch: bool, is_compressed: bool) -> LoadedModel:
    """A reading is kept only if none of it can come from a weight's values, as a user's description may."""
    decoder = Disassembled.of(with_cache(read_model(model), cache))
    known.steady_readings = known.steady_readings + 1 if known.structure == decoder.skeleton.structure else 0
    known.structure, is_steady = decoder.skeleton.structure, known.steady_readings >= known.patience
    may_keep = not is_compressed and is_built_in(description_of(model))
    if not (watch or (is_steady and may_keep)):
        return LoadedModel(decoder, is_borrowed=True)
    known.steady_readings, known.patience = 0, min(2 * known.patience, _MAX_PATIENCE)
    snapshot = Snapshot(model, decoder.tensors, counts_writes=is_compressed)
    if may_keep:
        known.reading = Reading.weakly(snapshot, decoder.skeleton, decoder.tensors)
    return _WatchedModel(decoder, partial(snapshot.matches, held=snapshot.held()))


def _with_copies(unquantised: LoadedModel, known: _Known, kind: str) -> LoadedModel:
    """Every byte of the weights is checked."""
    (skeleton, originals), marks, values = unquantised.parts, unquantised.marks(), unquantised.values()
    decoder = None
    if (last := known.quantised) is not None and (last.structure, last.values) == (skeleton.structure, values):
        found = [originals[source] if isinstance(source, int) else source() for source in last.sources]
        if len(tensors := [tensor for tensor in found if tensor is not None]) == len(found):
            decoder = Disassembled(last.skeleton, tensors)
    if decoder is None:
        decoder = Disassembled.of(quantised(skeleton.filled(originals), kind))
        places = {id(tensor): place for place, tensor in enumerate(originals)}
        sources = [places[id(each)] if id(each) in places else weakref.ref(each) for each in decoder.tensors]
        known.quantised = _QuantisedReading(skeleton.structure, values, decoder.skeleton, sources)
    if not isinstance(unquantised, _WatchedModel):
        return LoadedModel(decoder, is_borrowed=True)
    return _WatchedModel(decoder, lambda model: unquantised.is_still(model) and unquantised.marks() == marks)
