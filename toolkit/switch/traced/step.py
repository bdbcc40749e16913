"""One call of a model that decodes a token, and the bucket of fixed shapes that it falls in."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphswitch.graphs.identity import PLAIN, describe
from graphswitch.graphs.runner import padded_rows
from graphswitch.graphs.traces.tracer import NotStatic
from graphswitch.models.internals import Cache
from graphswitch.ops.runtime.torch_internals import tree_flatten_with_path, tree_unflatten
from graphswitch.switch.swapped.beams import sharing

from .state import State

_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")
_MIN_LENGTH, _MIN_SOURCE = 256, 64
_FEW_ROWS = 8  # for more, padding costs more than further captures do
_CHECKS_IN_A_BUCKET = 8  # along each length


class Padding(NamedTuple):
    """How a tensor lies in its buffer."""

    shape: tuple[int, ...]  # the buffer's
    dtype: torch.dtype
    rows: int | None  # the dim of the rows, if it has one
    tokens: int | None  # the dim of the tokens, if it has one


class Sizes(NamedTuple):
    rows: int
    length: int  # of the cache's own tokens, or 0 if it has only states
    source: int  # the length of the encoder's output, or 0 if that is not padded


def continued_cache(arguments: dict[str, Any]) -> Cache | None:
    """The cache among a call's arguments, if it already holds something."""
    cache = next((value for value in arguments.values() if isinstance(value, Cache)), None)
    for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ()):
        state = vars(layer)
        if any(state.get("has_previous_state", {}).values()) or ("keys" not in state and "_pages" in state):
            return cache
        if state.get("keys") is not None and state["keys"].numel():
            return cache
    return None


def decoding_rows(arguments: dict[str, Any]) -> int:
    """The number of rows if the call has one token in each, or else 0."""
    tokens = next((arguments[name] for name in _TOKENS if arguments.get(name) is not None), None)
    return len(tokens) if isinstance(tokens, Tensor) and tokens.shape[1:2] == (1,) else 0


class Step:
    """Raises NotStatic for arguments that have no fixed form.

    Attributes:
        tensors: those among the arguments. The cache's are in `state`.
        paddings: how each of those tensors is padded, the arguments' first.
        is_exact: a trace of it must give the very bits of the model's own code.
        beams: how many rows in a run have the same encoder's keys and values.
        signature: all that decides what the model's code does, but for the sizes that are padded.
        bucket: those sizes, when padded.
        neighbourhood: the range of sizes for which one check against a real step is enough.
    """

    def __init__(self, model: Any, arguments: dict[str, Any], cache: Cache, rows: int, is_exact: bool) -> None:
        self.is_exact = is_exact
        self.cache, self.rows, self.state, self._given = cache, rows, State(cache), arguments
        length, config = self.state.length, model.config
        if any(layer.get_seq_length() != length for layer in self.state.layers):
            raise NotStatic("its cache's layers differ in length")
        self._is_seq2seq = getattr(config, "is_encoder_decoder", False) and "encoder_outputs" in arguments
        pairs = zip(self.state.places, self.state.tensors, strict=True)
        sources = {tensor.shape[-2] for place, tensor in pairs if place.kind == "source" and tensor.ndim == 4}
        is_masked = self._is_seq2seq and model.main_input_name == "input_ids" and len(sources) == 1
        self._source = source = sources.pop() if is_masked else 0
        if source and arguments.get("attention_mask") is None:
            ones = torch.ones(rows, source, dtype=torch.bool, device=self.state.tensors[0].device)
            arguments = arguments | {"attention_mask": ones}
        if arguments.get("labels") is not None:
            raise NotStatic("it is given labels")
        self.bucket = Sizes(
            rows=rows if is_exact else padded_rows(rows),
            length=_padded_length(length + 1, rows, config) if length else 0,
            source=_room(source, _MIN_SOURCE) if source else 0,
        )
        pairs = zip(self.state.places, self.state.tensors, strict=True)
        beams = sharing(*(tensor for place, tensor in pairs if place.kind == "source")) if self._is_seq2seq else 1
        self.beams = 1 if self.bucket.rows % beams else beams
        past_window = sum(length >= vars(layer).get("sliding_window", length + 1) for layer in self.state.layers)
        self.neighbourhood = rows, past_window, _part(length, self.bucket.length), _part(source, self.bucket.source)

        paths_and_leaves, self._structure = tree_flatten_with_path(dict(sorted(arguments.items())))
        self._leaves: list[Any] = []
        self.tensors: list[Tensor] = []
        self.paddings: list[Padding] = []
        for path, leaf in paths_and_leaves:
            if isinstance(leaf, Tensor):
                name = path[0].key  # type: ignore[attr-defined]
                leaf = self._shortened(name, leaf)
                self.tensors.append(leaf)
                self.paddings.append(self._of_argument(name, leaf))
            elif leaf is not cache and not isinstance(leaf, PLAIN):
                raise NotStatic(f"it is given a {type(leaf).__name__}")
            self._leaves.append(leaf)
        self.paddings += map(self._of_state, self.state.places, self.state.tensors)
        plain = describe([leaf is cache or leaf for leaf in self._leaves if not isinstance(leaf, Tensor)], id)
        layouts = tuple(map(_unpadded, self.paddings))
        self.signature: Hashable = self._structure, plain, self.state.skeleton, layouts, self.beams, is_exact

    def arguments(self, tensors: list[Tensor], cache: Cache) -> dict[str, Any]:
        """The same arguments, with other tensors and another cache."""
        others = iter(tensors)
        leaves = [next(others) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        leaves = [cache if leaf is self.cache else leaf for leaf in leaves]
        arguments: dict[str, Any] = tree_unflatten(leaves, self._structure)
        return arguments

    def given(self, cache: Cache) -> dict[str, Any]:
        """The arguments as they came, with another cache."""
        return {name: cache if value is self.cache else value for name, value in self._given.items()}

    def _is_own_mask(self, name: str, leaf: Any) -> bool:
        own = "decoder_attention_mask" if self._is_seq2seq else "attention_mask"
        return name == own and isinstance(leaf, Tensor) and leaf.ndim == 2

    def _shortened(self, name: str, leaf: Any) -> Any:
        """With no keys to hide, only the mask's last column can count."""
        return leaf[:, -1:] if not self.state.length and self._is_own_mask(name, leaf) else leaf

    def _of_argument(self, name: str, tensor: Tensor) -> Padding:
        rows = 1 if name.endswith("position_ids") and tensor.ndim == 3 else 0
        if self.state.length and self._is_own_mask(name, tensor) and tensor.shape[1] == self.state.length + 1:
            return self._padding(tensor, rows, 1, self.bucket.length)
        if self._source and name in ("attention_mask", "encoder_outputs") and tensor.shape[1:2] == (self._source,):
            return self._padding(tensor, rows, 1, self.bucket.source)
        return self._padding(tensor, rows)

    def _of_state(self, place: Any, tensor: Tensor) -> Padding:
        if place.kind == "growing":
            return self._padding(tensor, 0, 2, self.bucket.length)
        if place.kind == "source" and self._source and tensor.ndim == 4:
            return self._padding(tensor, 0, 2, self.bucket.source)
        return self._padding(tensor, 0)

    def _padding(self, tensor: Tensor, rows: int, tokens: int | None = None, room: int = 0) -> Padding:
        shape = list(tensor.shape)
        if has_rows := len(shape) > rows and shape[rows] == self.rows:
            shape[rows] = self.bucket.rows
        if tokens is not None:
            shape[tokens] = room
        return Padding(tuple(shape), tensor.dtype, rows if has_rows else None, tokens)


def _padded_length(length: int, rows: int, config: Any) -> int:
    """It is not past the model's context while the tokens are not."""
    room = _room(length, _MIN_LENGTH if rows <= _FEW_ROWS else _MIN_LENGTH // 4)
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    return context if isinstance(context, int) and length < context < room else room


def _part(size: int, padded: int) -> int:
    """The number of the part of its bucket that a size falls in."""
    return size * _CHECKS_IN_A_BUCKET // padded if padded else 0


def _room(length: int, least: int) -> int:
    """A padded length. It always has some padding, so that a check can tell whether padding changes the result."""
    return max(least, 1 << length.bit_length())


def _unpadded(padding: Padding) -> Hashable:
    shape = list(padding.shape)
    for dim in (padding.rows, padding.tokens):
        if dim is not None:
            shape[dim] = -1
    return *shape, padding.dtype
