"""The nonlinearity of an MLP, plain or gated."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .runtime.draw import Draw
from .runtime.registry import op

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
_GATES = _FUNCTIONS | {"sigmoid": torch.sigmoid}


@op(shapes={"x": "float[tokens, width]"}, invariant_over="tokens")
def activation(x: Tensor, kind: str) -> Tensor:
    """Apply "silu", "gelu", "gelu_tanh" or "relu". Works in float32; rounds once."""
    return _FUNCTIONS[kind](x.float()).to(x.dtype)


@op(shapes={"x": "float[tokens, width]"}, invariant_over="tokens")
def gated_activation(x: Tensor, kind: str) -> Tensor:
    """The middle of a gated MLP: activation(gate) * up, where x is gate and up side by side. Rounds once."""
    half = x.shape[1] // 2
    return (_FUNCTIONS[kind](x[:, :half].float()) * x[:, half:]).to(x.dtype)


@op(shapes={"x": "T[tokens, heads, dims]", "gates": "T[tokens, heads, dims]"}, invariant_over="tokens")
def apply_gate(x: Tensor, gates: Tensor, kind: str) -> Tensor:
    """activation(gates) * x, as [tokens, heads * dims]. The kind may also be "sigmoid". Rounds once."""
    return (_GATES[kind](gates.float()) * x).flatten(1).to(x.dtype)


@op(shapes={"x": "float[tokens, width]"}, invariant_over="tokens")
def clamped_swiglu(x: Tensor, alpha: float, limit: float) -> Tensor:
    """gpt-oss's g * sigmoid(alpha * g) * (u + 1), where x is g and u interleaved. Rounds once.

    g is first clamped to at most `limit`, and u to within `limit` of zero.
    """
    gate, up = x[:, 0::2].float().clamp(max=limit), x[:, 1::2].float().clamp(-limit, limit)
    return (gate * torch.sigmoid(gate * alpha) * (up + 1)).to(x.dtype)


def _gated_term_size(gate: Tensor, up: Tensor, kind: str) -> float:
    """A GELU is the sum x/2 + x/2 * erf(x/√2). Its terms cancel where x is negative, and `up` scales their error."""
    if "gelu" not in kind or not up.numel():
        return 1.0
    return float((gate.float() * up / 2).nan_to_num(0, 0, 0).abs().max())


def _halves_term_size(given: dict[str, Any]) -> float:
    gate, up = given["x"].tensor_split(2, dim=1)
    return _gated_term_size(gate, up, given["kind"])


gated_activation.term_size = _halves_term_size
apply_gate.term_size = lambda given: _gated_term_size(given["gates"], given["x"], given["kind"])


@activation.check
@gated_activation.check
def _check_kind(x: Tensor, kind: str) -> None:
    if kind not in _FUNCTIONS:
        raise ValueError(f"kind must be one of {', '.join(_FUNCTIONS)}, but is {kind!r}")


@apply_gate.check
def _check_gate(x: Tensor, gates: Tensor, kind: str) -> None:
    if kind not in _GATES:
        raise ValueError(f"kind must be one of {', '.join(_GATES)}, but is {kind!r}")


@gated_activation.check
@clamped_swiglu.check
def _check_halves(x: Tensor, *_: Any) -> None:
    if x.shape[1] % 2:
        raise ValueError(f"x holds both gate and up, so its width must be even, but is {x.shape[1]}")


def _inputs(draw: Draw, halves: int = 1) -> dict[str, Any]:
    x = draw.floats(draw.size(0, 9), halves * draw.size(1, 150), scale=draw.choice([1.0, 4.0, 40.0]))
    return {"x": x, "kind": draw.choice(list(_FUNCTIONS))}


activation.inputs(_inputs)
gated_activation.inputs(partial(_inputs, halves=2))


@apply_gate.inputs
def _gate_inputs(draw: Draw) -> dict[str, Any]:
    shape = draw.size(0, 9), draw.size(1, 3), draw.size(1, 150)
    gates = draw.floats(*shape[:2], draw.choice([shape[2], 1]), scale=draw.choice([1.0, 40.0]))
    return {"x": draw.floats(*shape), "gates": gates.expand(shape), "kind": draw.choice(list(_GATES))}


@clamped_swiglu.inputs
def _swiglu_inputs(draw: Draw) -> dict[str, Any]:
    return {"x": _inputs(draw, halves=2)["x"], "alpha": draw.choice([1.702, 1.0]), "limit": draw.choice([7.0, 0.5])}
