"""torch's elementwise functions, as one op that a traced step can replay natively. It is not public."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .runtime.draw import Draw
from .runtime.registry import op
from .runtime.shapes import FLOATS

DTYPES = (*FLOATS, torch.int64, torch.int32, torch.bool)

Functions = dict[str, tuple[int, Callable[..., Tensor]]]  # by name: the number of inputs, and the function
_ON_BOTH: Functions = {
    "copy": (1, torch.clone),
    "where": (3, lambda condition, a, b: a.where(condition != 0, b)),
    **{name: (1, getattr(torch, name)) for name in ("neg", "abs")},
    **{name: (2, getattr(torch, name)) for name in ("eq", "ne", "lt", "le", "minimum", "maximum", "add", "sub", "mul")},
}
ON_FLOATS: Functions = {
    **_ON_BOTH,
    **{name: (2, getattr(torch, name)) for name in ("div", "pow")},
    **{name: (1, getattr(torch, name)) for name in ("sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "sigmoid")},
    **{name: (1, getattr(functional, name)) for name in ("softplus", "silu", "relu", "gelu")},
    "gelu_tanh": (1, partial(functional.gelu, approximate="tanh")),
}
ON_INTEGERS: Functions = {
    **_ON_BOTH,
    "and": (2, torch.bitwise_and),
    "or": (2, torch.bitwise_or),
    "index": (3, lambda index, _, size: index.where(index >= 0, index + size)),
}


@op(mutates=["out"])
def map_elements(out: Tensor, kind: str, a: Tensor, b: Tensor | None = None, c: Tensor | None = None) -> None:
    """Write a function of tensors that have out's four dims. It works in float32 if any is floating, else in int64.

    "index" takes indices, the lowest that is allowed and the size, and counts a negative one from the end.
    """
    inputs = [tensor for tensor in (a, b, c) if tensor is not None]
    has_floats = any(tensor.is_floating_point() for tensor in (out, *inputs))
    _, function = (ON_FLOATS if has_floats else ON_INTEGERS)[kind]
    out.copy_(function(*(tensor.float() if has_floats else tensor.long() for tensor in inputs)))


@map_elements.check
def _check(out: Tensor, kind: str, *given: Any) -> None:
    inputs = [tensor for tensor in given if tensor is not None]
    functions = ON_FLOATS if any(tensor.is_floating_point() for tensor in (out, *inputs)) else ON_INTEGERS
    if kind not in functions or functions[kind][0] != len(inputs):
        raise ValueError(f"there is no function {kind!r} of {len(inputs)} such tensors")
    if any(tensor.shape != out.shape or tensor.ndim != 4 or tensor.dtype not in DTYPES for tensor in (out, *inputs)):
        raise ValueError("the tensors must have the same four dims, and be floats, integers or booleans")
    if kind == "index":
        index, low, end = inputs
        if ((index < low) | (index >= end)).any():
            raise IndexError("an index is out of range")


@map_elements.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    shape = draw.size(1, 2), draw.size(1, 3), draw.size(0, 3), draw.size(1, draw.choice([40, 1300]))
    has_floats = draw.size(0, 2) < 2
    kind, (count, _) = draw.choice(list((ON_FLOATS if has_floats else ON_INTEGERS).items()))

    def tensor(*dtypes: torch.dtype) -> Tensor:
        dtype, sizes = draw.choice(dtypes), [draw.choice([size, size, 1]) for size in shape]
        values = draw.floats(*sizes, dtype=dtype) if dtype in FLOATS else draw.integers(*sizes, low=-3, end=4)
        return values.to(dtype).expand(shape)

    others = DTYPES if has_floats else DTYPES[len(FLOATS) :]
    inputs = [tensor(draw.dtype) if has_floats else tensor(*others), *(tensor(*others) for _ in range(count - 1))]
    if kind == "index":
        inputs[1:] = (torch.tensor(bound).expand(shape) for bound in (-4, 4))
    is_exact = kind in ("copy", "eq", "ne", "lt", "le")
    out = torch.zeros(shape, dtype=draw.choice(others if is_exact or not has_floats else FLOATS))
    return {"out": draw.place(out), "kind": kind} | dict(zip("abc", inputs, strict=False))
