"""Layers that keep a state of a fixed size for each sequence, and step it token by token.

Each row of a step has two `state_slots`: the one that it starts from, or -1 for zeros, and the one in which it leaves
its state, or -1 for none. No slot is written twice, and only the next row may read one that is written, as a draft's
row does. So a call that is made again gives the same result. Padding tokens get zeros.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .norms import unit_rms
from .packing import check_query_starts, locate_tokens, query_starts_of
from .runtime.draw import Draw
from .runtime.registry import op
from .runtime.shapes import check_range

_ROWS = {"state_slots": "int64[rows, 2]", "query_starts": "int64[starts]"}
_L2_NORM_EPS = 1e-6  # of the L2 norm of a query or a key


def _token_by_token(
    step: Callable[[int, Tensor], tuple[Tensor, Tensor]], out: Tensor, states: Tensor, slots: Tensor, starts: Tensor
) -> Tensor:
    """`step` takes a token's number and the state before it, and gives its row of `out` and the state after it."""
    row, offset, real = locate_tokens(starts, len(out))
    sources, targets = slots[row, :1], slots[row, 1:]  # [tokens, 1]; indexing by a 0-dim tensor would read the host
    state = torch.zeros_like(states[0])
    for token, (source, target) in enumerate(zip(sources, targets, strict=True)):
        initial = states[source][0].where(source >= 0, 0)  # what a row's first token starts from
        out[token], state = step(token, state.where(offset[token] > 0, initial))
        states[target] = state.where(real[token] & (target >= 0), states[target])
    return out.where(real[:, None], 0)


@op(
    shapes={
        "x": "T[tokens, width]",
        "weight": "T[channels, taps]",
        "states": "T[slots, taps, channels]",
        **_ROWS,
        "bias": "T[channels]",
    },
    mutates=["states"],
    sums_over="taps",
)
def causal_conv(
    x: Tensor,
    weight: Tensor,
    states: Tensor,
    state_slots: Tensor,
    query_starts: Tensor,
    bias: Tensor | None = None,
    gated: bool = False,
) -> Tensor:
    """SiLU of each channel's convolution over its last few inputs. A state holds these inputs, the oldest first.

    If `gated`, x is B, C and u side by side, and the result is C times the convolution of B * u, with no SiLU. That
    product is rounded, as the state is. The rest works in float32 and rounds once.
    """
    channels = weight.shape[0]
    inputs = x[:, :channels] * x[:, 2 * channels :] if gated else x

    def step(token: int, state: Tensor) -> tuple[Tensor, Tensor]:
        state = torch.cat([state[1:], inputs[token, None]])
        y = (state.float() * weight.T).sum(0) + (0 if bias is None else bias)
        if gated:
            return y * x[token, channels : 2 * channels], state
        return functional.silu(y), state

    return _token_by_token(step, x.new_empty(len(x), channels), states, state_slots, query_starts)


@op(
    shapes={
        "qkv": "T[tokens, width]",
        "gates": "T[tokens, gate_width]",
        "states": "float32[slots, heads, key_dim, value_dim]",
        **_ROWS,
        "log_rate": "float[heads]",
        "step_bias": "float[heads]",
        "norm": "float[value_dim]",
    },
    mutates=["states"],
)
def gated_delta(
    qkv: Tensor,
    gates: Tensor,
    states: Tensor,
    state_slots: Tensor,
    query_starts: Tensor,
    log_rate: Tensor,
    step_bias: Tensor,
    norm: Tensor,
    eps: float,
) -> Tensor:
    """The gated delta rule of Qwen3.5, with its gated norm: [tokens, heads * value_dim].

    qkv is the queries, the keys and the values side by side. Neighbouring heads may share a query and a key, which are
    scaled to length 1. gates is z [heads * value_dim], b [heads] and a [heads]. For each token, a head's state S decays
    by exp(-exp(log_rate) * softplus(a + step_bias)), and then gains k (v - S'k)' * sigmoid(b). The result is
    S'q / sqrt(key_dim), RMS-normalised and multiplied by `norm` and by SiLU(z). Works in float32; rounds once.
    """
    _, heads, key_dim, value_dim = states.shape
    key_heads = (qkv.shape[1] - heads * value_dim) // (2 * key_dim)
    qk = qkv[:, : -heads * value_dim].float().unflatten(1, (2, key_heads, key_dim, 1))
    qk = (qk * torch.rsqrt(qk.square().sum(3, keepdim=True) + _L2_NORM_EPS)).repeat_interleave(heads // key_heads, 2)
    values = qkv[:, -heads * value_dim :].float().unflatten(1, (heads, value_dim))
    z, b, a = gates.float().split([heads * value_dim, heads, heads], dim=1)
    decay = torch.exp(-log_rate.float().exp() * functional.softplus(a + step_bias))
    beta = b.sigmoid()

    def step(token: int, state: Tensor) -> tuple[Tensor, Tensor]:
        q, k = qk[token]  # each [heads, key_dim, 1]
        state = state * decay[token, :, None, None]
        delta = (values[token] - (state * k).sum(1)) * beta[token, :, None]
        state = state + k * delta[:, None]
        y = unit_rms((state * q).sum(1) * key_dim**-0.5, eps) * norm
        return y.flatten() * functional.silu(z[token]), state

    return _token_by_token(step, qkv.new_empty(len(qkv), heads * value_dim), states, state_slots, query_starts)


def _delta_terms(arguments: dict[str, Any]) -> int:
    """Two sums over a key and one over a value, on a state that sums over the tokens."""
    _, _, key_dim, value_dim = arguments["states"].shape
    return int(2 * key_dim + value_dim + len(arguments["qkv"]))


gated_delta.terms = _delta_terms


def _check_rows(x: Tensor, states: Tensor, slots: Tensor, starts: Tensor) -> None:
    if 0 in states.shape:
        raise ValueError(f"states may have no empty dim, but is {list(states.shape)}")
    check_query_starts(starts, len(x), rows=len(slots))
    check_range("state_slots", slots, -1, len(states))


@causal_conv.check
def _check_conv(x: Tensor, weight: Tensor, states: Tensor, slots: Tensor, starts: Tensor, _: Any, gated: bool) -> None:
    _check_rows(x, states, slots, starts)
    width = len(weight) * (3 if gated else 1)
    if x.shape[1] != width:
        raise ValueError(f"x must be {width} wide for {len(weight)} channels, but is {x.shape[1]}")


@gated_delta.check
def _check_delta(qkv: Tensor, gates: Tensor, states: Tensor, slots: Tensor, starts: Tensor, *_: Any) -> None:
    _check_rows(qkv, states, slots, starts)
    heads, key_dim, value_dim = states.shape[1:]
    key_heads, rest = divmod(qkv.shape[1] - heads * value_dim, 2 * key_dim)
    if rest or key_heads < 1 or heads % key_heads:
        raise ValueError(f"qkv is {qkv.shape[1]} wide, which is not queries and keys for {heads} value heads")
    if gates.shape[1] != heads * (value_dim + 2):
        raise ValueError(f"gates must be {heads * (value_dim + 2)} wide, but is {gates.shape[1]}")


def _draw_rows(draw: Draw, *state: int, dtype: torch.dtype | None = None) -> tuple[int, dict[str, Any]]:
    """The number of tokens, and the three arguments that both ops take."""
    rows = draw.size(1, 4)
    query_lens = torch.tensor([draw.size(0, draw.choice([1, 3, 40])) for _ in range(rows)])
    slots = draw.permutation(2 * rows).view(rows, 2).clone()
    for row in range(rows):
        slots[row, 1] = draw.choice([int(slots[row, 1])] * 3 + [-1])
        slots[row, 0] = draw.choice([int(slots[row, 0]), -1, int(slots[row - 1, 1]) if row else -1])
    return int(query_lens.sum()) + draw.size(0, 2), {
        "states": draw.place(draw.floats(2 * rows, *state, dtype=dtype), dense=draw.flag()),
        "state_slots": draw.place(slots),
        "query_starts": draw.place(query_starts_of(query_lens)),
    }


@causal_conv.inputs
def _conv_inputs(draw: Draw) -> dict[str, Any]:
    channels, taps, gated = draw.size(1, draw.choice([40, 300])), draw.size(1, 5), draw.flag()
    tokens, rows = _draw_rows(draw, taps, channels)
    return rows | {
        "x": draw.floats(tokens, channels * (3 if gated else 1)),
        "weight": draw.floats(channels, taps, scale=0.5),
        "bias": draw.floats(channels) if draw.flag() else None,
        "gated": gated,
    }


@gated_delta.inputs
def _delta_inputs(draw: Draw) -> dict[str, Any]:
    key_heads, key_dim, value_dim = draw.size(1, 2), draw.choice([3, 16, 40, 128]), draw.choice([6, 16, 72, 128])
    heads, parameter_dtype = key_heads * draw.size(1, 2), draw.choice([draw.dtype, torch.float32])
    tokens, rows = _draw_rows(draw, heads, key_dim, value_dim, dtype=torch.float32)
    return rows | {
        "qkv": draw.floats(tokens, 2 * key_heads * key_dim + heads * value_dim),
        "gates": draw.floats(tokens, heads * (value_dim + 2)),
        "log_rate": draw.place(draw.floats(heads, dtype=parameter_dtype) - draw.choice([0, 4])),
        "step_bias": draw.floats(heads, dtype=parameter_dtype, scale=draw.choice([1.0, 30.0])),
        "norm": draw.floats(value_dim, dtype=parameter_dtype),
        # A smaller one would magnify the rounding of a result that has nearly cancelled, which no bound covers.
        "eps": draw.choice([0.01, 0.5]),
    }
