"""A user's model on the built-in decoder, and whether it is still the one that was read."""

from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from graphswitch.eager.cpu import has_only_our_kernels, identities
from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.ops.runtime.scope import UNQUANTISED, Quantisation, active_scope
from graphswitch.ops.runtime.trees import tensors_in

from .forward.compiled import CompiledForward
from .forward.decoder import Forward
from .inspection.registry import read_model
from .inspection.snapshot import Snapshot
from .parts import Decoder, Mixture, MlpAndMixture
from .protocol import StepBytes
from .quantised.compressed_tensors import holds_codes
from .quantised.quantising import quantised, refuse_in_verify, with_cache
from .side_table import kept_for
from .weights import WatchedWeights, digest


class LoadedModel:
    """The `Model` for a decoder. Its weights stay where they are, whatever becomes of the user's model.

    Its `structure` covers the weights' addresses and layouts, the adapters and every number. If it `is_borrowed`,
    someone else may write to the weights.
    """

    def __init__(self, decoder: Decoder, is_borrowed: bool = False) -> None:
        tensors: list[Tensor] = []
        numbers: list[object] = [decoder.device]
        with outside_inference_mode():
            self.decoder: Decoder = _detached(decoder, tensors, numbers)
        self._original = decoder
        self._addresses = identities([], [], tensors)
        self._forward = Forward(self.decoder)
        self._weights = WatchedWeights(tensors, is_borrowed)
        self.spec = self._forward.spec
        self.structure = digest((numbers, self._addresses.hex()))
        self.weight_bytes = self._weights.nbytes

    @property
    def plain(self) -> Forward:
        """The uncompiled forward. A user's kernel may know a weight by identity, so it gets the model's own tensors."""
        if has_only_our_kernels() or identities([], [], list(tensors_in(self._original))) != self._addresses:
            return self._forward
        return self._on_original_tensors

    @cached_property
    def compiled(self) -> CompiledForward:
        return CompiledForward(self.decoder)

    @cached_property
    def step_bytes(self) -> StepBytes:
        experts, share = 0, 0.0
        for layer in self.decoder.layers:
            mlp = layer.mlp.mixture if isinstance(layer.mlp, MlpAndMixture) else layer.mlp
            if isinstance(mlp, Mixture):
                experts += _bytes_in((mlp.up, mlp.down))
                share = mlp.router.top_k / len(mlp.router.weight.matrix)
        return StepBytes(_bytes_in((self.decoder.layers, self.decoder.head)) - experts, experts, share)

    def values(self) -> bytes:
        return self._weights.values()

    def marks(self) -> object:
        return self._weights.marks()

    @cached_property
    def _on_original_tensors(self) -> Forward:
        return Forward(self._original)


class _WatchedModel(LoadedModel):
    def __init__(self, model: nn.Module, decoder: Decoder, unquantised: Decoder, counts_writes: bool) -> None:
        super().__init__(decoder, is_borrowed=True)
        self.snapshot = Snapshot(model, tensors_in(unquantised), counts_writes)


def load(
    model: nn.Module, quantisation: Quantisation = UNQUANTISED, *, watch: bool, afresh: bool = False
) -> LoadedModel:
    """The model as it is now. Raises Unsupported if the built-in decoder could differ from it.

    While the result of a call with `watch` is in use, later calls give it again after a quick check, until the model
    changes. That check misses a quantised copy whose weight was written through `.data`, which `afresh` does not.
    """
    in_use = kept_for(model, "loaded", WeakValueDictionary[Quantisation, _WatchedModel])
    is_compressed = holds_codes(model)
    if is_compressed:
        refuse_in_verify(active_scope())
    has_copies = bool(quantisation.weights) or is_compressed
    known = None if afresh and has_copies else in_use.get(quantisation)
    if known is not None and known.snapshot.matches(model):
        return known
    unquantised = read_model(model)
    decoder = quantised(with_cache(unquantised, quantisation.cache), quantisation.weights)
    if not watch:
        return LoadedModel(decoder, is_borrowed=True)
    watched = in_use[quantisation] = _WatchedModel(model, decoder, unquantised, counts_writes=has_copies)
    return watched


def _detached(part: Any, tensors: list[Tensor], numbers: list[object]) -> Any:
    """`weight.data = ...` and `model.to(...)` move a parameter's memory, and leave that of its detached view alone.

    The views go into `tensors`, and all else that there is to say of the part into `numbers`.
    """
    if isinstance(part, tuple):
        numbers += type(part).__name__, len(part)
        return tuple.__new__(type(part), [_detached(each, tensors, numbers) for each in part])
    if part is None or not isinstance(part, Tensor):  # the first test is only quicker
        numbers.append(part)
        return part
    numbers.append(...)
    tensors.append(part.detach())
    return tensors[-1]


def _bytes_in(parts: object) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(parts))
