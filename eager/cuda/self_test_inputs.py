"""A small call for which Triton builds the very binary of a real one, and the part of it that is cheap to judge.

A binary depends on the model's sizes, and on which strides and addresses divide by 16. So the small call has the real
weights, and random activations and caches that are laid out like the real ones, with few tokens and blocks.
"""

from collections.abc import Callable, Container, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from graphswitch.ops import Dense
from graphswitch.ops.quantised import TILE, QuantisedWeight
from graphswitch.ops.runtime.integers import ceil_div
from graphswitch.ops.runtime.registry import Arguments, Op, Values
from graphswitch.ops.runtime.torch_internals import tree_map_only

_PER_CALL = frozenset(("tokens", "rows", "starts", "blocks", "slots"))  # as a tensor's first dim
_TOKENS, _ROWS = (2, 3, 17, 65), 2  # one count for each of the ways that a launcher may take
_CONTEXT = 140  # past the end of attention's first span
_JUDGED = TILE  # outputs of each matrix, and rows of each table
_TABLES = {"table": _JUDGED, "position_table": _JUDGED, "codes": 1, "scales": 1, "steps": 1}
# Of `extended_attention`, whose cache may be of either kind.
_UNDECLARED = dict.fromkeys(("key_cache", "value_cache", "scales"), "blocks")
_UNDECLARED |= {"block_tables": "rows", "seq_lens": "rows", "query_starts": "starts"}
_POSITIVE = {"scales": 1 / 127, "weights": 1.0}


def binary_of(op: Op[..., Any], values: Values) -> Hashable:
    """All that a binary may depend on, but for what the launcher makes of the number of tokens."""

    def outline(value: Any, first_fixed: int = 0) -> Hashable:
        if isinstance(value, Tensor):
            steps = tuple((step == 1, step % 16 == 0, step >= 2**31) for step in value.stride())
            return value.shape[first_fixed:], steps, value.data_ptr() % 16 == 0, value.dtype
        if isinstance(value, list | tuple):
            return tuple(map(outline, value))
        return bool(value) if isinstance(value, float) else value

    named = zip(op.signature.parameters, values, strict=True)
    return tuple(
        value.data_ptr() % 16 if name == "block_tables" else outline(value, _varies(op, name)) for name, value in named
    )


def calls_like(op: Op[..., Any], values: Values) -> Iterator[Arguments]:
    """The smallest first. No generator of the user's is touched."""
    real = dict(zip(op.signature.parameters, values, strict=True))
    for tokens in _TOKENS:
        inputs = _Inputs(real, tokens, op.mutates)
        yield {
            name: inputs.like(name, _first_dim(op, name)) if _varies(op, name) and value is not None else value
            for name, value in real.items()
        }


def judged_part(op: Op[..., Any], arguments: Arguments) -> tuple[Arguments, Callable[[Tensor], Tensor]]:
    """A copy on the CPU, with only the first outputs of each matrix; and what takes those from the whole output."""
    part, widths = dict(arguments), []
    if isinstance(weights := arguments.get("weights"), list | tuple):
        part["weights"] = [_first_outputs(weight) for weight in weights]
        every = len(weights) // arguments.get("parts", len(weights))
        widths = [w.matrix.shape[-2] if isinstance(w, Dense) else w.outputs for w in weights[::every]]
    elif "exponents" in arguments:
        part |= {name: arguments[name][:, :_JUDGED] for name in ("blocks", "exponents", "bias")}
        widths = [arguments["bias"].shape[1]]
    elif "token_ids" in arguments:
        part |= {name: arguments[name][:size] for name, size in _TABLES.items() if arguments.get(name) is not None}

    def take(output: Tensor) -> Tensor:
        if output.shape[-1] != sum(widths):  # a gated product joins its matrices' outputs
            return output[..., :_JUDGED] if widths else output
        return torch.cat([each[..., :_JUDGED] for each in output.split(widths, -1)], -1)

    return tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), part), take


def _first_outputs(w: Dense | QuantisedWeight) -> Dense | QuantisedWeight:
    if isinstance(w, Dense):
        return Dense(w.matrix[..., :_JUDGED, :], None if w.bias is None else w.bias[..., :_JUDGED])
    tiled = {name: tensor for name in ("codes", "scales", "steps") if (tensor := getattr(w, name, None)) is not None}
    firsts: dict[str, Any] = {name: tensor[:: ceil_div(w.outputs, TILE)].contiguous() for name, tensor in tiled.items()}
    bias = None if w.bias is None else w.bias.view(w.matrices, -1)[:, :_JUDGED].flatten()
    return w._replace(outputs=min(w.outputs, _JUDGED), bias=bias, **firsts)


def _first_dim(op: Op[..., Any], name: str) -> object:
    declared = op.types.get(name)
    return declared.dims[0] if declared is not None and declared.dims else _UNDECLARED.get(name)


def _varies(op: Op[..., Any], name: str) -> bool:
    return _first_dim(op, name) in _PER_CALL


class _Inputs:
    """Two rows, of which the first has one token."""

    def __init__(self, real: Arguments, tokens: int, written: Container[str]) -> None:
        self._real, self._written, self._generator = real, written, torch.Generator().manual_seed(0)
        cache = real.get("value_cache", real.get("cache"))
        width = ceil_div(_CONTEXT, 1 if cache is None else cache.shape[-2])
        self._sizes: dict[object, int] = {"tokens": tokens, "rows": _ROWS, "starts": _ROWS + 1, "slots": 2 * _ROWS}
        self._sizes["blocks"] = blocks = _ROWS * width
        self._fixed: dict[str, Any] = {
            "query_starts": [0, 1, tokens],
            "seq_lens": [9, _CONTEXT],
            "slot_mapping": range(3, 3 + tokens),
            "block_tables": torch.arange(blocks, device="cpu").flip(0).view(_ROWS, width),
            "state_slots": [[-1, 2], [1, 0]],
        }

    def like(self, name: str, first_dim: object) -> Tensor:
        real = self._real[name]
        if name in self._fixed:
            values = torch.as_tensor(self._fixed[name], device="cpu")
            return _placed(values.flatten(), values.shape, values.stride(), real)
        shape = self._sizes[first_dim], *real.shape[1:]
        # Such a first stride keeps the rows apart, and is of the real one's kind. One of 0 or 1 may make them overlap,
        # so a tensor that is written gives it up, and the trial is then of the binary for any other stride.
        row = 1 + sum((size - 1) * step for size, step in zip(shape[1:], real.stride()[1:], strict=True))
        may_overlap = real.stride(0) < 2 and name not in self._written
        first = real.stride(0) if may_overlap else row + (real.stride(0) - row) % 16
        count = (shape[0] - 1) * first + row if all(shape) else 0
        return _placed(self._random(name, count, real.dtype), shape, (first, *real.stride()[1:]), real)

    def _random(self, name: str, count: int, dtype: torch.dtype) -> Tensor:
        """Floats have eight bits each, so that a user who has allowed TF32 gets the same products."""
        options: dict[str, Any] = {"generator": self._generator, "device": "cpu"}
        if dtype.is_floating_point:
            values = torch.randn(count, dtype=torch.float32, **options)
            return (values.abs() * _POSITIVE[name] if name in _POSITIVE else values).bfloat16().to(dtype)
        low, end = {torch.int8: (-127, 128), torch.uint8: (0, 256)}.get(dtype, (0, self._index_end()))
        return torch.randint(low, end, (count,), dtype=dtype, **options)

    def _index_end(self) -> int:
        """Token ids, positions and experts are 0 or 1, if there is a 1."""
        stacks = weights if isinstance(weights := self._real.get("weights"), list | tuple) else ()
        sizes = [len(w.matrix) if isinstance(w, Dense) else w.matrices for w in stacks]
        tables = (self._real.get(name) for name in ("table", "position_table", "exponents", "scales"))
        return max(min([2, *sizes, *(len(table) for table in tables if table is not None)]), 1)


def _placed(memory: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], real: Tensor) -> Tensor:
    offset = real.data_ptr() % 16 // real.itemsize
    return torch.cat([memory.new_zeros(offset), memory]).to(real.device).as_strided(shape, strides, offset)
