"""A model on the built-in decoder."""

from functools import cached_property

from torch import Tensor

from graphswitch.eager.cpu import has_only_our_kernels, identities
from graphswitch.graphs.interrupts import outside_inference_mode

from .forward.compiled import CompiledForward
from .forward.decoder import Forward
from .parts import Decoder
from .protocol import StepBytes
from .skeleton import Disassembled, step_bytes_of
from .weights import WatchedWeights


class LoadedModel:
    """The `Model` for a decoder. Its weights stay where they are, whatever becomes of the user's model.

    If it `is_borrowed`, someone else may write to the weights.
    """

    def __init__(self, decoder: Decoder | Disassembled, is_borrowed: bool = False) -> None:
        self.parts = decoder if isinstance(decoder, Disassembled) else Disassembled.of(decoder)
        self._skeleton, self._originals = self.parts
        # `weight.data = ...` and `model.to(...)` move a parameter's memory, and leave that of its detached view alone.
        with outside_inference_mode():
            views = list(map(Tensor.detach, self._originals))
        self.decoder: Decoder = self._skeleton.filled(views)
        self.spec, self.structure = self._skeleton.spec, self._skeleton.structure
        self.weight_bytes, self.has_routed_adapters = self._skeleton.weight_bytes, self._skeleton.has_routed_adapters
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

    @property
    def step_bytes(self) -> StepBytes:
        if self._skeleton.step_bytes is None:
            self._skeleton.step_bytes = step_bytes_of(self.decoder)
        return self._skeleton.step_bytes

    def values(self) -> bytes:
        return self._weights.values()

    def marks(self) -> object:
        return self._weights.marks()

    @cached_property
    def _on_original_tensors(self) -> Forward:
        return Forward(self._skeleton.filled(self._originals), self.spec)
