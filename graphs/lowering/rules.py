"""ATen's common calls, written with our CPU ops. A rule fills the tensors `out`, or raises NoKernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import graphswitch.ops as ops
from graphswitch.ops.runtime.shapes import FLOATS
from graphswitch.ops.runtime.torch_internals import schema_of
from graphswitch.ops.runtime.trees import tensors_in

from .layouts import NoKernel, apply, move, reduce

Rule = Callable[..., object]
RULES: dict[str, Rule] = {}
"""By the name of the call. Each takes the result and then the call's arguments; one in place has the same rule."""

_POWERS = {0.5: "sqrt", -0.5: "rsqrt", 1: "copy"}
_MAX_MULTIPLY_ADDS = 1 << 22  # of a matmul that the swap has left to torch


# These round each result once, if at all, so they give torch's very bits. The last ones do so only in float32.
_MOVES = (
    "clone", "_to_copy", "copy", "cat", "stack", "repeat", "embedding", "index_select", "gather", "index_copy", "index",
    "index_put",
)  # fmt: skip
_EXACT = (
    "neg", "abs", "mul", "add", "sub", "rsub", "minimum", "maximum", "where", "relu", "eq", "ne", "lt", "le", "gt",
    "ge", "bitwise_and", "bitwise_or", "bitwise_not", "logical_and", "logical_or", "logical_not", "fill", "full",
    "full_like", "new_full", "zero", "zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "empty",
    "empty_like", "new_empty", "empty_strided", "masked_fill", "clamp", "clamp_min", "clamp_max", "constant_pad_nd",
)  # fmt: skip
_EXACT_IN_FLOAT32 = ("div", "reciprocal", "rsqrt", "pow")


def lower(function: Any, out: Any, args: Sequence[Any], kwargs: dict[str, Any], exact: bool) -> bool:
    """Fill `out` as the call would, if there is a rule for it. With `exact`, only one that gives torch's bits."""
    name = function.overloadpacket.__name__.removesuffix("_")
    if function.namespace != "aten" or name not in RULES or any(each.is_out for each in schema_of(function).arguments):
        return False
    if exact and not _is_exact(name, out, (*args, *kwargs.values())):
        return False
    try:
        RULES[name](out, *args, **kwargs)
    except NoKernel:
        return False
    return True


def _is_exact(name: str, out: Any, values: Sequence[Any]) -> bool:
    """Our ops do not promote dtypes as torch does, so only a copy may mix them."""
    if not isinstance(out, Tensor) or any(each.is_neg() for each in tensors_in(values)):
        return False
    if name in _MOVES:
        return True
    dtypes = {each.dtype for each in (out, *tensors_in(values))} - {torch.bool}
    if name in _EXACT_IN_FLOAT32:
        is_product = name != "pow" or (not isinstance(values[1], Tensor) and values[1] in (1, 2, 3))
        return dtypes == {torch.float32} and is_product
    has_fraction = any(isinstance(each, float) for each in values)
    is_promoted = len(dtypes) > 1 or (has_fraction and dtypes.isdisjoint(FLOATS))
    return name in _EXACT and not is_promoted


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _require(condition: object) -> None:
    if not condition:
        raise NoKernel


def _in_result_dtype(a: Any, b: Any) -> tuple[Any, ...]:
    """A number is first rounded to the tensor's dtype, as torch does in all but multiplication and division."""
    dtype = torch.result_type(a, b)
    if dtype not in FLOATS:
        return a, b
    return tuple(x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64).to(dtype) for x in (a, b))


def _pointwise(kind: str, out: Tensor, *inputs: Any, **options: Any) -> None:
    _require(all(value is None for value in options.values()))
    apply(out, kind, *inputs)


def _binary(kind: str, out: Tensor, a: Any, b: Any, alpha: float = 1, *, flip: bool = False) -> None:
    _require(alpha == 1)
    if flip:
        a, b = b, a
    apply(out, kind, *_in_result_dtype(a, b))


def _logical(kind: str, out: Tensor, *inputs: Any) -> None:
    _require(all(isinstance(x, Tensor) and x.dtype == torch.bool for x in inputs))
    if kind == "not":
        apply(out, "eq", *inputs, 0)
    else:
        apply(out, kind, *inputs)


_ARITHMETIC = ("neg", "abs", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "mul", "div", "minimum", "maximum", "where")
_ACTIVATIONS = ("tanh", "sigmoid", "silu", "relu")
for _name in (*_ARITHMETIC, *_ACTIVATIONS):
    RULES[_name] = partial(_pointwise, _name)
for _name in ("add", "sub", "eq", "ne", "lt", "le"):
    RULES[_name] = partial(_binary, _name)
for _name, _kind in {"rsub": "sub", "gt": "lt", "ge": "le"}.items():
    RULES[_name] = partial(_binary, _kind, flip=True)
for _name in ("and", "or", "not"):
    RULES[f"bitwise_{_name}"] = RULES[f"logical_{_name}"] = partial(_logical, _name)


@_rule("clone", "_to_copy")
def _clone(out: Tensor, x: Tensor, **options: Any) -> None:
    apply(out, "copy", x)


@_rule("copy")
def _copy(out: Tensor, target: Tensor, source: Tensor, non_blocking: bool = False) -> None:
    apply(out, "copy", source)


@_rule("fill", "full", "full_like")
def _full(out: Tensor, size_or_tensor: Any, value: Any, **options: Any) -> None:
    apply(out, "copy", value)


@_rule("new_full")
def _new_full(out: Tensor, like: Tensor, size: Sequence[int], value: Any, **options: Any) -> None:
    apply(out, "copy", value)


@_rule("zero", "zeros", "zeros_like", "new_zeros")
def _zeros(out: Tensor, *args: Any, **options: Any) -> None:
    apply(out, "copy", 0)


@_rule("ones", "ones_like", "new_ones")
def _ones(out: Tensor, *args: Any, **options: Any) -> None:
    apply(out, "copy", 1)


@_rule("empty", "empty_like", "new_empty", "empty_strided")
def _empty(out: Tensor, *args: Any, **options: Any) -> None:
    """`out` already has its memory."""


@_rule("reciprocal")
def _reciprocal(out: Tensor, x: Tensor) -> None:
    apply(out, "div", 1.0, x)


@_rule("masked_fill")
def _masked_fill(out: Tensor, x: Tensor, mask: Tensor, value: Any) -> None:
    apply(out, "where", mask, value, x)


@_rule("gelu")
def _gelu(out: Tensor, x: Tensor, approximate: str = "none") -> None:
    apply(out, "gelu" if approximate == "none" else "gelu_tanh", x)


@_rule("clamp_min")
def _clamp_min(out: Tensor, x: Tensor, low: Any) -> None:
    apply(out, "maximum", x, low)


@_rule("clamp_max")
def _clamp_max(out: Tensor, x: Tensor, high: Any) -> None:
    apply(out, "minimum", x, high)


@_rule("_softmax")
def _softmax(out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> None:
    reduce(out, "softmax", x, [dim])


@_rule("softplus")
def _softplus(out: Tensor, x: Tensor, beta: float = 1, threshold: float = 20) -> None:
    _require((beta, threshold) == (1, 20))
    apply(out, "softplus", x)


@_rule("pow")
def _pow(out: Tensor, x: Any, power: Any) -> None:
    if isinstance(power, Tensor) or power not in (2, 3, *_POWERS):
        apply(out, "pow", x, power)
    elif power in _POWERS:
        apply(out, _POWERS[power], x)
    elif power == 2:
        apply(out, "mul", x, x)
    else:
        apply(out, "mul", x, apply(torch.empty_like(out), "mul", x, x))


@_rule("clamp")
def _clamp(out: Tensor, x: Tensor, low: Any = None, high: Any = None) -> None:
    if low is not None:
        x = apply(out, "maximum", x, low)
    if high is None:
        apply(out, "copy", x)
    else:
        apply(out, "minimum", x, high)


@_rule("cat")
def _cat(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    parts = [part for part in parts if part.numel()]
    if parts:
        targets = out.split([part.shape[dim] for part in parts], dim)
        for target, part in zip(targets, parts, strict=True):
            apply(target, "copy", part)


@_rule("stack")
def _stack(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    _cat(out, [part.unsqueeze(dim) for part in parts], dim)


@_rule("repeat")
def _repeat(out: Tensor, x: Tensor, counts: Sequence[int]) -> None:
    """`out` is viewed as [count, size, count, size, ...], and x as [1, size, 1, size, ...] is broadcast into that."""
    x = x[(None,) * (len(counts) - x.ndim)]
    tiles = out.view([each for pair in zip(counts, x.shape, strict=True) for each in pair])
    apply(tiles, "copy", x[(None, slice(None)) * x.ndim])


@_rule("constant_pad_nd")
def _pad(out: Tensor, x: Tensor, widths: Sequence[int], value: float = 0) -> None:
    _require(min(widths, default=0) >= 0)
    inner = apply(out, "copy", value)
    for from_the_end, before in enumerate(widths[::2], 1):  # the widths come in pairs, from the last dim
        inner = inner.narrow(-from_the_end, before, x.shape[-from_the_end])
    apply(inner, "copy", x)


def _reduction(
    kind: str, out: Tensor, x: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None
) -> None:
    _require(x.ndim and dtype in (None, x.dtype, torch.float32))
    dims = sorted(dim % x.ndim for dim in dims or range(x.ndim))
    if not keepdim:
        for dim in dims:
            out = out.unsqueeze(dim)
    reduce(out, kind, x, dims)


RULES |= {kind: partial(_reduction, kind) for kind in ("sum", "mean")}


@_rule("native_layer_norm")
def _layer_norm(
    outs: Sequence[Tensor | None], x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> None:
    out, mean, deviation = outs
    _require(mean is None and deviation is None and len(shape) == 1 and x.dtype in FLOATS and x.numel())
    assert out is not None
    weight = x.new_ones(shape) if weight is None else weight
    rows = x if x.is_contiguous() else apply(x.new_empty(x.shape), "copy", x)
    y = ops.layer_norm(rows.view(-1, shape[0]), weight, torch.zeros_like(weight) if bias is None else bias, eps)
    apply(out, "copy", y.view(x.shape))


@_rule("bmm", "mm")
def _matmul(out: Tensor, a: Tensor, b: Tensor) -> None:
    _require(a.dtype in FLOATS and 0 < a.numel() * b.shape[-1] <= _MAX_MULTIPLY_ADDS)
    if a.ndim == 2:
        a, b = a[None], b[None]
    y = ops.routed_linear(a.transpose(0, 1), (ops.Dense(b.mT),)).transpose(0, 1)
    apply(out, "copy", y if out.ndim == 3 else y[0])


@_rule("embedding")
def _embedding(out: Tensor, table: Tensor, ids: Tensor, *_: Any) -> None:
    move(out, table, [0] * ids.ndim + [table.stride(1)], [(0, ids[..., None])])


def _move_along(dense: Tensor, indexed: Tensor, dim: int, index: Tensor, writes: bool = False) -> None:
    """Gather or scatter along one dim. The index has one dim, or else all of dense's."""
    _require(indexed.ndim and dense.ndim == indexed.ndim)
    dim %= indexed.ndim
    if index.ndim != dense.ndim:
        shape = [index.numel() if each == dim else 1 for each in range(dense.ndim)]
        stride = index.stride(0) if index.ndim else 0
        index = index.as_strided(shape, [stride] * dense.ndim)
    strides = [0 if each == dim else step for each, step in enumerate(indexed.stride())]
    move(dense, indexed, strides, [(dim, index)], writes=writes)


@_rule("index_select", "gather")
def _gather(out: Tensor, x: Tensor, dim: int, index: Tensor, **options: Any) -> None:
    _move_along(out, x, dim, index)


@_rule("index_copy")
def _index_copy(out: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    is_in_place = out.is_set_to(x)
    target = x if is_in_place else apply(out, "copy", x)
    _move_along(source, target, dim, index, writes=True)


@_rule("index")
def _index(out: Tensor, x: Tensor, indices: Sequence[Tensor | None], writes: bool = False) -> None:
    """Where the indices are neighbours, their dims stand in place of the indexed ones."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    first, end = min(given), max(given) + 1
    _require(end - first == len(given) and all(index.dtype == torch.int64 for index in given.values()))
    dims_after = x.ndim - end
    index_rank = out.ndim - x.ndim + len(given)  # of the indices, broadcast together
    aligned = []
    for dim, index in given.items():
        dims_before = first + index_rank - index.ndim
        aligned.append((dim, index[(None,) * dims_before + (...,) + (None,) * dims_after]))
    strides = [*x.stride()[:first], *[0] * index_rank, *x.stride()[end:]]
    move(out, x, strides, aligned, wraps=True, writes=writes)


@_rule("index_put")
def _index_put(out: Tensor, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, adds: bool = False) -> None:
    """In place and along one dim, as a cache is written."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    _require(not adds and out.is_set_to(x) and len(given) == 1)
    dim, index = given[0]
    shape = *x.shape[:dim], *index.shape, *x.shape[dim + 1 :]
    _require(shape[len(shape) - values.ndim :] == values.shape)
    _index(values.expand(shape), x, indices, writes=True)
