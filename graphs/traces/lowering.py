"""ATen's common calls, written with our CPU ops. A rule fills the tensors `out`, or raises NoKernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import graphswitch.ops as ops
from graphswitch.ops.runtime.shapes import FLOATS

from .layouts import NoKernel, apply, move, reduce

Rule = Callable[..., object]
RULES: dict[str, Rule] = {}
"""By the name of the call. Each takes the result and then the call's arguments; one in place has the same rule."""

_POWERS = {0.5: "sqrt", -0.5: "rsqrt", 1: "copy"}
_MAX_PRODUCTS = 1 << 22  # multiply-adds of a product that the swap has left to torch


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _require(condition: object) -> None:
    if not condition:
        raise NoKernel


def _rounded(a: Any, b: Any) -> tuple[Any, ...]:
    """A number is first rounded to the tensor's dtype, as torch does in all but products."""
    dtype = torch.result_type(a, b)
    return tuple(x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64).to(dtype) if dtype in FLOATS
                 else x for x in (a, b))  # fmt: skip


def _plain(kind: str, out: Tensor, *inputs: Any, **options: Any) -> None:
    _require(all(value is None for value in options.values()))
    apply(out, kind, *inputs)


def _binary(kind: str, is_flipped: bool, out: Tensor, a: Any, b: Any, alpha: float = 1) -> None:
    _require(alpha == 1)
    apply(out, kind, *(_rounded(b, a) if is_flipped else _rounded(a, b)))


def _logical(kind: str, out: Tensor, *inputs: Any) -> None:
    _require(all(isinstance(x, Tensor) and x.dtype == torch.bool for x in inputs))
    apply(out, "eq", *inputs, 0) if kind == "not" else apply(out, kind, *inputs)


for _name in "neg abs sqrt rsqrt exp log sin cos tanh sigmoid silu relu mul div minimum maximum where".split():  # noqa: SIM905
    RULES[_name] = partial(_plain, _name)
for _name in ("add", "sub", "eq", "ne", "lt", "le"):
    RULES[_name] = partial(_binary, _name, False)
for _name, _kind in (("rsub", "sub"), ("gt", "lt"), ("ge", "le")):
    RULES[_name] = partial(_binary, _kind, True)
for _name in ("and", "or", "not"):
    RULES[f"bitwise_{_name}"] = RULES[f"logical_{_name}"] = partial(_logical, _name)

_rule("clone", "_to_copy")(lambda out, x, **_: apply(out, "copy", x))
_rule("copy")(lambda out, _, x, *__: apply(out, "copy", x))
_rule("fill", "full", "full_like")(lambda out, _, value, **__: apply(out, "copy", value))
_rule("new_full")(lambda out, _, __, value, **___: apply(out, "copy", value))
_rule("zero", "zeros", "zeros_like", "new_zeros")(lambda out, *_, **__: apply(out, "copy", 0))
_rule("ones", "ones_like", "new_ones")(lambda out, *_, **__: apply(out, "copy", 1))
_rule("empty", "empty_like", "new_empty", "empty_strided")(lambda *_, **__: None)
_rule("reciprocal")(lambda out, x: apply(out, "div", 1.0, x))
_rule("masked_fill")(lambda out, x, mask, value: apply(out, "where", mask, value, x))
_rule("gelu")(lambda out, x, approximate="none": apply(out, "gelu" if approximate == "none" else "gelu_tanh", x))
_rule("clamp_min")(lambda out, x, least: apply(out, "maximum", x, least))
_rule("clamp_max")(lambda out, x, most: apply(out, "minimum", x, most))
_rule("_softmax")(lambda out, x, dim, _: reduce(out, "softmax", x, [dim]))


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
    else:
        apply(out, "mul", x, x if power == 2 else apply(torch.empty_like(out), "mul", x, x))


@_rule("clamp")
def _clamp(out: Tensor, x: Tensor, least: Any = None, most: Any = None) -> None:
    x = x if least is None else apply(out, "maximum", x, least)
    apply(out, "copy", x) if most is None else apply(out, "minimum", x, most)


@_rule("cat")
def _cat(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    parts = [part for part in parts if part.numel()]
    for place, part in zip(out.split([part.shape[dim] for part in parts], dim) if parts else (), parts, strict=True):
        apply(place, "copy", part)


@_rule("stack")
def _stack(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    _cat(out, [part.unsqueeze(dim) for part in parts], dim)


@_rule("repeat")
def _repeat(out: Tensor, x: Tensor, counts: Sequence[int]) -> None:
    x = x[(None,) * (len(counts) - x.ndim)]
    tiles = out.view([each for pair in zip(counts, x.shape, strict=True) for each in pair])
    apply(tiles, "copy", x[(None, slice(None)) * x.ndim])


@_rule("constant_pad_nd")
def _pad(out: Tensor, x: Tensor, widths: Sequence[int], value: float = 0) -> None:
    _require(min(widths, default=0) >= 0)
    inner = apply(out, "copy", value)
    for back, before in enumerate(widths[::2], 1):
        inner = inner.narrow(-back, before, x.shape[-back])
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
def _product(out: Tensor, a: Tensor, b: Tensor) -> None:
    _require(a.dtype in FLOATS and 0 < a.numel() * b.shape[-1] <= _MAX_PRODUCTS)
    a, b = (a, b) if a.ndim == 3 else (a[None], b[None])
    y = ops.routed_linear(a.transpose(0, 1), (ops.Dense(b.mT),)).transpose(0, 1)
    apply(out, "copy", y if out.ndim == 3 else y[0])


@_rule("embedding")
def _embedding(out: Tensor, table: Tensor, ids: Tensor, *_: Any) -> None:
    move(out, table, [0] * ids.ndim + [table.stride(1)], [(0, ids[..., None])])


def _along(dense: Tensor, indexed: Tensor, dim: int, index: Tensor, writes: bool = False) -> None:
    """The index has one dim, or else all of dense's."""
    _require(indexed.ndim and dense.ndim == indexed.ndim)
    dim %= indexed.ndim
    if index.ndim != dense.ndim:
        index = index.as_strided(
            [index.numel() if each == dim else 1 for each in range(dense.ndim)], [sum(index.stride())] * dense.ndim
        )
    strides = [0 if each == dim else step for each, step in enumerate(indexed.stride())]
    move(dense, indexed, strides, [(dim, index)], writes=writes)


_rule("index_select", "gather")(lambda out, x, dim, index, **_: _along(out, x, dim, index))


@_rule("index_copy")
def _index_copy(out: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    _along(source, x if out.is_set_to(x) else apply(out, "copy", x), dim, index, writes=True)


@_rule("index")
def _index(out: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> None:
    """Where the indices are neighbours, their dims stand in place of the indexed ones."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    first, end = min(given), max(given) + 1
    _require(end - first == len(given))
    after, rank = x.ndim - end, out.ndim - x.ndim + len(given)
    aligned = [(dim, i[(None,) * (first + rank - i.ndim) + (...,) + (None,) * after]) for dim, i in given.items()]
    move(out, x, [*x.stride()[:first], *[0] * rank, *x.stride()[end:]], aligned, wraps=True)
