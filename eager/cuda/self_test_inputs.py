"""A small call for which Triton builds the very binary of a real one, and the part of it that is cheap to judge.

A binary depends on the model's sizes, and on which strides and addresses divide by 16. So the small call has the real
weights, and random activations and caches that are laid out like the real ones, with few tokens and blocks.
"""

from collections.abc import Callable, Container, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from graphswitch.ops import Dense
from graphswitch.ops.quantised import TILE, Quantised
from graphswitch.ops.runtime.integers import ceil_div
from graphswitch.ops.runtime.registry import Arguments, Op, Values
from graphswitch.ops.runtime.torch_internals import tree_map_only

_PER_CALL = frozenset(("tokens", "rows", "starts", "blocks", "slots"))  # first dims that differ between calls
_TOKENS = 2, 3, 17, 65  # one count for each of the variants that a launcher may have
_ROWS = 2
_CONTEXT = 140  # past the end of attention's first span
_JUDGED = TILE  # outputs of each matrix, and rows of each table
# How much of each embedding table's first dim is judged. Of a quantised table, that is one tile.
_TABLES = {"table": _JUDGED, "position_table": _JUDGED, "codes": 1, "scales": 1, "steps": 1}
# The arguments that must not be negative, with their typical sizes.
_POSITIVE = {"scales": 1 / 127, "cache_scales": 1 / 127, "weights": 1.0}


def binary_of(op: Op[..., Any], values: Values) -> Hashable:
    """All that a binary may depend on, but for what the launcher makes of the number of tokens."""

    def outline(value: Any, first_fixed: int = 0) -> Hashable:
        if isinstance(value, Tensor):
            steps = tuple((step == 1, step % 16 == 0, step >= 2**31) for step in value.stride())
            return value.shape[first_fixed:], steps, value.data_ptr() % 16 == 0, value.dtype
        if isinstance(value, list | tuple):
            return tuple(map(outline, value))
        return bool(value) if isinstance(value, float) else value

    outlines: list[Hashable] = []
    for name, value in zip(op.signature.parameters, values, strict=True):
        if name == "block_tables":  # the launcher makes it contiguous, and does not specialise on its width
            outlines.append(value.data_ptr() % 16)
        else:
            outlines.append(outline(value, first_fixed=1 if _varies(op, name) else 0))
    return tuple(outlines)


def calls_like(op: Op[..., Any], values: Values) -> Iterator[Arguments]:
    """Small calls with the real call's binary, the smallest first. No generator of the user's is touched."""
    real = dict(zip(op.signature.parameters, values, strict=True))
    for tokens in _TOKENS:
        inputs, call = _Inputs(real, tokens, op.mutates), dict(real)
        for name, value in real.items():
            if value is not None and _varies(op, name):
                call[name] = inputs.like(name, _first_dim(op, name))
        yield call


def judged_part(op: Op[..., Any], arguments: Arguments) -> tuple[Arguments, Callable[[Tensor], Tensor]]:
    """A copy on the CPU, with only the first outputs of each matrix; and a function that cuts an output to match."""
    part, widths = dict(arguments), []
    if isinstance(weights := arguments.get("weights"), list | tuple) and not op.mutates:  # a cache needs them all
        part["weights"] = [_first_outputs(weight) for weight in weights]
        weights_per_part = len(weights) // arguments.get("parts", len(weights))
        widths = [w.matrix.shape[-2] if isinstance(w, Dense) else w.outputs for w in weights[::weights_per_part]]
    elif "exponents" in arguments:
        part |= {name: arguments[name][:, :_JUDGED] for name in ("blocks", "exponents", "bias")}
        widths = [arguments["bias"].shape[1]]
    elif "token_ids" in arguments:
        part |= {name: arguments[name][:size] for name, size in _TABLES.items() if arguments.get(name) is not None}

    def take(output: Tensor) -> Tensor:
        if not widths:
            return output
        if output.shape[-1] != sum(widths):  # `gated_linear` joins its matrices' outputs
            return output[..., :_JUDGED]
        return torch.cat([each[..., :_JUDGED] for each in output.split(widths, -1)], -1)

    return tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), part), take


def _first_outputs(w: Dense | Quantised) -> Dense | Quantised:
    if isinstance(w, Dense):
        return Dense(w.matrix[..., :_JUDGED, :], None if w.bias is None else w.bias[..., :_JUDGED])
    first_tiles = slice(None, None, ceil_div(w.outputs, TILE))  # one of each matrix
    return w._replace(
        codes=w.codes[first_tiles].contiguous(),
        scales=w.scales[first_tiles].contiguous(),
        steps=None if w.steps is None else w.steps[first_tiles].contiguous(),
        outputs=min(w.outputs, _JUDGED),
        bias=None if w.bias is None else w.bias.view(w.matrices, -1)[:, :_JUDGED].flatten(),
    )


def _first_dim(op: Op[..., Any], name: str) -> object:
    declared = op.types.get(name)
    return declared.dims[0] if declared is not None and declared.dims else None


def _varies(op: Op[..., Any], name: str) -> bool:
    return _first_dim(op, name) in _PER_CALL


class _Inputs:
    """Makes the tensors of a batch of two rows, of which the first has one token."""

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
            "choices": [-1, 0],  # no adapter, and the pool's first
            "state_slots": [[-1, 2], [1, 0]],
            "ahead": [0, *reversed(range(tokens - 1))],  # each token sees to the end of its row, and no further
        }

    def like(self, name: str, first_dim: object) -> Tensor:
        real = self._real[name]
        if name in self._fixed:
            values = torch.as_tensor(self._fixed[name], device="cpu")
            return _placed(values.flatten(), values.shape, values.stride(), real)
        shape = self._sizes[first_dim], *real.shape[1:]
        # The row stride keeps the rows apart, and equals the real one modulo 16. A real stride of 0 or 1 is kept,
        # though rows may then overlap. A tensor that is written cannot keep it, so its trial is of the general binary.
        row_extent = 1 + sum((size - 1) * step for size, step in zip(shape[1:], real.stride()[1:], strict=True))
        may_overlap = real.stride(0) < 2 and name not in self._written
        row_stride = real.stride(0) if may_overlap else row_extent + (real.stride(0) - row_extent) % 16
        count = (shape[0] - 1) * row_stride + row_extent if all(shape) else 0
        return _placed(self._random(name, count, real.dtype), shape, (row_stride, *real.stride()[1:]), real)

    def _random(self, name: str, count: int, dtype: torch.dtype) -> Tensor:
        """Floats are exact in bfloat16, so that a user who has allowed TF32 gets the same results."""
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
    """On the real tensor's device, and as far from a 16-byte boundary as it is."""
    offset = real.data_ptr() % 16 // real.itemsize
    return torch.cat([memory.new_zeros(offset), memory]).to(real.device).as_strided(shape, strides, offset)
