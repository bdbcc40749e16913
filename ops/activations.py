"""The nonlinearity of an MLP, plain or gated."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from .draw import Draw
from .registry import op

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


@op(shapes={"x": "float[tokens, width]"}, invariant_over="tokens")
def activation(x: Tensor, kind: str) -> Tensor:
    """Apply "silu", "gelu", "gelu_tanh" or "relu". Works in float32; rounds once."""
    return _FUNCTIONS[kind](x.float()).to(x.dtype)


@op(shapes={"x": "float[tokens, width]"}, invariant_over="tokens")
def gated_activation(x: Tensor, kind: str) -> Tensor:
    """The middle of a gated MLP: activation(gate) * up, where x is gate and up side by side. Rounds once."""
    half = x.shape[1] // 2
    return (_FUNCTIONS[kind](x[:, :half].float()) * x[:, half:]).to(x.dtype)


def _gated_term_size(arguments: dict[str, Any]) -> float:
    """A GELU is the sum x/2 + x/2 * erf(x/√2). Its terms cancel where x is negative, and `up` scales their error."""
    x = arguments["x"].float()
    gate, up = x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]
    return float((gate * up / 2).nan_to_num(0, 0, 0).abs().max()) if "gelu" in arguments["kind"] and x.numel() else 1.0


gated_activation.term_size = _gated_term_size


@activation.check
@gated_activation.check
def _check_kind(x: Tensor, kind: str) -> None:
    if kind not in _FUNCTIONS:
        raise ValueError(f"kind must be one of {', '.join(_FUNCTIONS)}, but is {kind!r}")


@gated_activation.check
def _check_halves(x: Tensor, kind: str) -> None:
    if x.shape[1] % 2:
        raise ValueError(f"x holds gate and up side by side, so its width must be even, but is {x.shape[1]}")


def _inputs(draw: Draw, halves: int = 1) -> dict[str, Any]:
    x = draw.floats(draw.size(0, 9), halves * draw.size(1, 150), scale=draw.choice([1.0, 4.0, 40.0]))
    return {"x": x, "kind": draw.choice(list(_FUNCTIONS))}


activation.inputs(_inputs)
gated_activation.inputs(partial(_inputs, halves=2))
