"""The buffers of one traced step, and the cache that lives in them.

The caller's cache stays an ordinary one, whose tensors are views of the buffers. Before another cache moves in, it gets
copies in their place. While anything else still holds such a view, the buffers are never written again.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils.dlpack import from_dlpack

from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.graphs.memory import mmap_empty

from .state import Place
from .step import Padding, Step

_MIN_MMAP_BYTES = 1 << 16  # a smaller buffer is not worth a mapping of its own


class StaticBuffers:
    """The fixed buffers on which a traced step runs. One cache and one thread use them at a time.

    Attributes:
        tensors: the arguments' tensors, then the cache's, and last the number of tokens so far.
        player: what runs the step on them.
        thread: the last to use it.
    """

    player: Any

    def __init__(self, step: Step, on_vacancy: Callable[[], None]) -> None:
        device, self._paddings = step.tensors[0].device, step.paddings
        token_count = Padding(shape=(), dtype=torch.int64, rows=None, tokens=None)
        self.tensors = [_buffer(padding, device) for padding in (*step.paddings, token_count)]
        self.thread, self._on_vacancy = threading.current_thread(), on_vacancy
        self._first = len(step.tensors)
        self._owner: Callable[[], Any] = lambda: None
        self._places: list[Place] = []
        self._aliases: list[Tensor] = []  # the cache's buffers, on storages of their own, whose lives can be watched
        self._handed: list[Tensor | None] = []
        self._lent: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._extent: tuple[int, ...] | None = None

    @property
    def nbytes(self) -> int:
        return int(sum(buffer.nbytes for buffer in self.tensors) + self.player.nbytes)

    @property
    def owner(self) -> Any:
        return self._owner()

    def holds(self, step: Step) -> bool:
        pairs = zip(self._handed, step.state.tensors, strict=False)
        return self.owner is step.cache and all(handed is None or handed is tensor for handed, tensor in pairs)

    def vacate(self) -> bool:
        """Returns whether the buffers are then free to be written."""
        self._copy_out()
        self._owner, self._places, self._aliases, self._handed = lambda: None, [], [], []
        return not self._lent

    def load_arguments(self, step: Step, read: Sequence[bool]) -> None:
        """A padding row repeats the first, so that its indices are valid."""
        for tensor, buffer, padding, is_read in zip(step.tensors, self.tensors, self._paddings, read, strict=False):
            if is_read and tensor.shape == buffer.shape:
                buffer.copy_(tensor)
            elif is_read:
                _corner(buffer.zero_(), tensor).copy_(tensor)
                if (dim := padding.rows) is not None:
                    buffer.narrow(dim, step.rows, buffer.shape[dim] - step.rows).copy_(buffer.narrow(dim, 0, 1))
        self.tensors[-1].fill_(step.state.length)

    def load_state(self, step: Step, padding: float = 0) -> None:
        """Copy the cache in, and fill the rest with `padding`. Beam search reloads at each step, and skips the fill."""
        state, is_cleared = step.state, not padding and self._extent == _extent(step)
        for place, tensor, buffer in zip(state.places, state.tensors, self.tensors[self._first :], strict=False):
            if tensor.shape != buffer.shape and not is_cleared:
                buffer.fill_(padding if buffer.is_floating_point() else 0)
            _part(buffer, place, tensor, state.length).copy_(tensor)
        self._extent = None

    def load_replaced(self, step: Step) -> None:
        for handed, tensor, buffer in zip(self._handed, step.state.tensors, self.tensors[self._first :], strict=False):
            if handed is None:
                _corner(buffer, tensor).copy_(tensor)

    def newest(self, step: Step, replaced: dict[int, Tensor]) -> list[Tensor]:
        """Copies of what the step has left in the cache: its own keys and values, and all of the other tensors."""
        parts = enumerate(zip(step.state.places, step.state.tensors, self.tensors[self._first :], strict=False))
        return [
            buffer[: step.rows].narrow(2, step.state.length, 1).clone()
            if place.kind == "growing"
            else _corner(replaced.get(index, buffer), tensor).clone()
            for index, (place, tensor, buffer) in parts
        ]

    def advance(self, step: Step, replaced: dict[int, Tensor]) -> None:
        """After the step. `replaced` are the cache's tensors that the model makes anew, by their number."""
        state, length = step.state, step.state.length + 1
        if not self._aliases:
            self._move_in(step)
        for index, (place, tensor) in enumerate(zip(state.places, state.tensors, strict=True)):
            if place.kind == "growing":
                start = max(length + 1 - place.holder.get("sliding_window", length + 1), 0)
                self._handed[index] = self._aliases[index].narrow(2, start, length - start)
            if index in replaced:
                self._handed[index], place.holder[place.name] = None, _corner(replaced[index], tensor).clone()
            else:
                place.holder[place.name] = self._handed[index]
        for layer in state.layers:
            if "cumulative_length" in vars(layer):
                layer.cumulative_length = length
        self._extent, self.thread = _extent(step, 1), threading.current_thread()

    def _move_in(self, step: Step) -> None:
        def on_death(_: object) -> None:
            if (alive := itself()) is not None and alive.owner is None:
                alive._places, alive._aliases, alive._handed = [], [], []
                alive._on_vacancy()

        itself, state = weakref.ref(self), step.state
        self._owner, self._places = weakref.ref(step.cache, on_death), state.places
        with outside_inference_mode():  # the cache may go on outside it
            aliases = [from_dlpack(buffer) for buffer in self.tensors[self._first : -1]]
        self._lent.update(alias.untyped_storage() for alias in aliases)
        self._aliases = [
            alias[: step.rows] if place.kind == "growing" else _corner(alias, tensor)
            for alias, place, tensor in zip(aliases, state.places, state.tensors, strict=True)
        ]
        self._handed = list(self._aliases)

    def _copy_out(self) -> None:
        for holder, name, _ in self._places:
            tensor = holder.get(name) if isinstance(holder, dict) else holder[name]
            if isinstance(tensor, Tensor) and tensor.untyped_storage() in self._lent:
                with outside_inference_mode():
                    own = tensor.clone()
                if holder[name] is tensor:
                    holder[name] = own


def _extent(step: Step, more: int = 0) -> tuple[int, ...]:
    pairs = zip(step.state.places, step.state.tensors, strict=True)
    source = next((tensor.shape[-2] for place, tensor in pairs if place.kind == "source"), 0)
    length = step.state.length + more if step.state.length else 0
    return id(step.cache), step.rows, length, source


def _buffer(padding: Padding, device: torch.device) -> Tensor:
    if torch.Size(padding.shape).numel() * padding.dtype.itemsize < _MIN_MMAP_BYTES:
        return torch.zeros(padding.shape, dtype=padding.dtype, device=device)
    return mmap_empty(padding.shape, padding.dtype, device)


def _corner(buffer: Tensor, like: Tensor) -> Tensor:
    return buffer.as_strided(like.shape, buffer.stride())


def _part(buffer: Tensor, place: Place, tensor: Tensor, length: int) -> Tensor:
    """A sliding layer holds only the last of its tokens."""
    start = length - tensor.shape[2] if place.kind == "growing" else 0
    return buffer.as_strided(tensor.shape, buffer.stride(), start * buffer.stride(2) if start else 0)
