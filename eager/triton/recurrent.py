"""A row that starts from the slot which the row before it writes is taken as more of that row, and never reads it."""

import triton
import triton.language as tl
from torch import Tensor

from .activations import activated
from .tiles import cdiv, next_power_of_2, program, row_of, run_of, warps_for, widened

_RUN = 256


@triton.jit
def _continues(row: tl.tensor, slots: tl.tensor, starts: tl.tensor, rows: tl.tensor) -> tl.tensor:
    inside = (row > 0) & (row < rows)
    source, written = tl.load(slots + 2 * row, inside, -1), tl.load(slots + 2 * row - 1, inside, -1)
    return (
        (source >= 0) & (source == written) & (tl.load(starts + row - 1, inside, 0) < tl.load(starts + row, inside, 0))
    )


@triton.jit(do_not_specialize=["rows", "count"])
def _convolve(
    out: tl.tensor, x: tl.tensor, x_strides: tl.tuple, weight: tl.tensor, weight_strides: tl.tuple,
    states: tl.tensor, strides: tl.tuple, slots: tl.tensor, starts: tl.tensor, bias: tl.tensor,
    rows: tl.tensor, count: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, GATED: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """One program for a run of one token's channels. A row's last token leaves its inputs as the state."""
    token, channel = program(0), run_of(program(1), RUN)
    row = row_of(token, starts, rows, 1, None)
    end, target = tl.load(starts + row + 1), tl.load(slots + 2 * row + 1)
    while _continues(row, slots, starts, rows):
        row -= 1
    first, source = tl.load(starts + row), tl.load(slots + 2 * row)
    inside, y = (channel < CHANNELS) & (token < end), tl.zeros((RUN,), tl.float32)
    if bias is not None:
        y += widened(bias + channel, inside)
    for tap in tl.static_range(TAPS):
        at = token + tap + 1 - TAPS
        inputs, is_new = x + at * x_strides[0] + channel * x_strides[1], (at >= first) & (at >= 0)
        u = widened(inputs, inside & is_new)
        if GATED:
            u = (
                (u * widened(inputs + 2 * CHANNELS * x_strides[1], inside & is_new))
                .to(x.dtype.element_ty)
                .to(tl.float32)
            )
        held = states + source * strides[0] + (TAPS + at - first) * strides[1] + channel * strides[2]
        is_held = (at < first) & (TAPS + at >= first) & (source >= 0) & (source < count)
        u = tl.where(is_new, u, widened(held, inside & is_held))
        y += u * widened(weight + channel * weight_strides[0] + tap * weight_strides[1], inside)
        is_kept = (token == end - 1) & (target >= 0) & (target < count)
        tl.store(states + target * strides[0] + tap * strides[1] + channel * strides[2], u, inside & is_kept)
    if GATED:
        y *= widened(x + token * x_strides[0] + (CHANNELS + channel) * x_strides[1], inside)
    else:
        y = activated(y, "silu")
    tl.store(out + token * CHANNELS + channel, y, channel < CHANNELS)


def causal_conv(
    x: Tensor, weight: Tensor, states: Tensor, slots: Tensor, starts: Tensor, bias: Tensor | None, gated: bool
) -> Tensor:
    out = x.new_empty(len(x), len(weight))
    if len(x):
        _convolve[len(x), cdiv(len(weight), _RUN)](
            out, x, x.stride(), weight, weight.stride(), states, states.stride(), slots.contiguous(),
            starts.contiguous(), None if bias is None else bias.contiguous(), len(slots), len(states), *weight.shape,
            bool(gated), _RUN, num_warps=warps_for(_RUN),
        )  # fmt: skip
    return out


@triton.jit
def _unit(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    x = widened(pointers, inside)
    return x * tl.div_rn(1.0, tl.sqrt_rn(tl.sum(x * x) + 1e-6))


@triton.jit(do_not_specialize=["tokens", "rows", "count"])
def _delta(
    out: tl.tensor, qkv: tl.tensor, qkv_strides: tl.tuple, gates: tl.tensor, gate_strides: tl.tuple,
    states: tl.tensor, strides: tl.tuple, slots: tl.tensor, starts: tl.tensor,
    log_rate: tl.tensor, step_bias: tl.tensor, norm: tl.tensor, eps: tl.tensor,
    tokens: tl.tensor, rows: tl.tensor, count: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """One program holds one head's state in registers, through a row and those that continue it."""
    row, head, key, value = program(0), program(1), run_of(0, KEYS), run_of(0, VALUES)
    is_first, past = _continues(row, slots, starts, rows) == 0, row + 1
    while _continues(past, slots, starts, rows):
        past += 1
    is_key, is_value, source = key < KEY_DIM, value < VALUE_DIM, tl.load(slots + 2 * row)
    own = states + head * strides[1] + key[:, None] * strides[2] + value[None, :] * strides[3]
    inside = is_key[:, None] & is_value[None, :]
    state = widened(own + source * strides[0], inside & is_first & (source >= 0) & (source < count))
    rate, bias = tl.exp(tl.load(log_rate + head).to(tl.float32)), tl.load(step_bias + head).to(tl.float32)
    q_column, column = head // (HEADS // KEY_HEADS) * KEY_DIM + key, head * VALUE_DIM + value
    for each in range(row, tl.where(is_first, past, row)):
        first, end = tl.maximum(tl.load(starts + each), 0), tl.minimum(tl.load(starts + each + 1), tokens)
        for token in range(first, end):
            x, g = qkv + token * qkv_strides[0], gates + token * gate_strides[0]
            q = _unit(x + q_column * qkv_strides[1], is_key)
            k = _unit(x + (KEY_HEADS * KEY_DIM + q_column) * qkv_strides[1], is_key)
            v = widened(x + (2 * KEY_HEADS * KEY_DIM + column) * qkv_strides[1], is_value)
            b = tl.load(g + (HEADS * VALUE_DIM + head) * gate_strides[1]).to(tl.float32)
            a = tl.load(g + (HEADS * VALUE_DIM + HEADS + head) * gate_strides[1]).to(tl.float32) + bias
            small = tl.exp(-tl.abs(a))  # log(1 + small), corrected for the rounding of the sum
            rest = tl.where(1.0 + small == 1.0, small, tl.log(1.0 + small) * tl.div_rn(small, (1.0 + small) - 1.0))
            state *= tl.exp(-rate * (tl.maximum(a, 0.0) + rest))
            state += k[:, None] * tl.div_rn(v - tl.sum(state * k[:, None], 0), 1.0 + tl.exp(-b))[None, :]
            y = tl.sum(state * q[:, None], 0) * KEY_DIM**-0.5
            y *= tl.div_rn(1.0, tl.sqrt_rn(tl.sum(y * y) / VALUE_DIM + eps)) * widened(norm + value, is_value)
            z = widened(g + column * gate_strides[1], is_value)
            tl.store(out + token * (HEADS * VALUE_DIM) + column, y * activated(z, "silu"), is_value)
        target = tl.load(slots + 2 * each + 1)
        tl.store(own + target * strides[0], state, inside & (first < end) & (target >= 0) & (target < count))


def gated_delta(
    qkv: Tensor,
    gates: Tensor,
    states: Tensor,
    slots: Tensor,
    starts: Tensor,
    log_rate: Tensor,
    step_bias: Tensor,
    norm: Tensor,
    eps: float,
) -> Tensor:
    count, heads, key_dim, value_dim = states.shape
    out = qkv.new_zeros(len(qkv), heads * value_dim)  # no program covers the padding tokens
    if len(qkv):
        keys, values = next_power_of_2(key_dim), next_power_of_2(value_dim)
        _delta[len(slots), heads](
            out, qkv, qkv.stride(), gates, gates.stride(), states, states.stride(),
            *(tensor.contiguous() for tensor in (slots, starts, log_rate, step_bias, norm)), float(eps),
            len(qkv), len(slots), count, (qkv.shape[1] - out.shape[1]) // (2 * key_dim), heads, key_dim, value_dim,
            keys, values, num_warps=warps_for(keys * values // 4),
        )  # fmt: skip
    return out
