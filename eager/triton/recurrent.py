"""A row may start from the slot that the row before it writes. It then runs as more of that row, and reads no slot."""

import triton
import triton.language as tl
from torch import Tensor

from graphswitch.eager.cuda.plans import Launchable
from graphswitch.ops.runtime.integers import ceil_div, next_power_of_2

from .activations import activate
from .tiles import contiguous, find_row, load_f32, program_id, tile_range, warps_for

_BLOCK = 256


@triton.jit
def _continues(row: tl.tensor, slots: tl.tensor, starts: tl.tensor, rows: tl.tensor) -> tl.tensor:
    mask = (row > 0) & (row < rows)
    source, written = tl.load(slots + 2 * row, mask, -1), tl.load(slots + 2 * row - 1, mask, -1)
    previous_has_tokens = tl.load(starts + row - 1, mask, 0) < tl.load(starts + row, mask, 0)
    return (source >= 0) & (source == written) & previous_has_tokens


@Launchable
@triton.jit(do_not_specialize=["rows", "num_slots"])
def _convolve(
    out: tl.tensor, x: tl.tensor, x_strides: tl.tuple, weight: tl.tensor, weight_strides: tl.tuple,
    states: tl.tensor, strides: tl.tuple, slots: tl.tensor, starts: tl.tensor, bias: tl.tensor,
    rows: tl.tensor, num_slots: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program for a block of one token's channels. A row's last token leaves its inputs as the state."""
    token, channel = program_id(0), tile_range(program_id(1), BLOCK)
    row = find_row(token, starts, rows, 1, None)
    end, target = tl.load(starts + row + 1), tl.load(slots + 2 * row + 1)
    while _continues(row, slots, starts, rows):
        row -= 1
    first, source = tl.load(starts + row), tl.load(slots + 2 * row)
    mask, y = (channel < CHANNELS) & (token < end), tl.zeros((BLOCK,), tl.float32)
    if bias is not None:
        y += load_f32(bias + channel, mask)
    for tap in tl.static_range(TAPS):
        at = token + tap + 1 - TAPS
        inputs, is_new = x + at * x_strides[0] + channel * x_strides[1], (at >= first) & (at >= 0)
        u = load_f32(inputs, mask & is_new)
        if GATED:
            u *= load_f32(inputs + 2 * CHANNELS * x_strides[1], mask & is_new)
            u = u.to(x.dtype.element_ty).to(tl.float32)  # rounded, as the state is
        in_state = states + source * strides[0] + (TAPS + at - first) * strides[1] + channel * strides[2]
        is_in_state = (at < first) & (TAPS + at >= first) & (source >= 0) & (source < num_slots)
        u = tl.where(is_new, u, load_f32(in_state, mask & is_in_state))
        y += u * load_f32(weight + channel * weight_strides[0] + tap * weight_strides[1], mask)
        is_kept = (token == end - 1) & (target >= 0) & (target < num_slots)
        tl.store(states + target * strides[0] + tap * strides[1] + channel * strides[2], u, mask & is_kept)
    if GATED:
        y *= load_f32(x + token * x_strides[0] + (CHANNELS + channel) * x_strides[1], mask)
    else:
        y = activate(y, "silu")
    tl.store(out + token * CHANNELS + channel, y, channel < CHANNELS)


def causal_conv(
    x: Tensor, weight: Tensor, states: Tensor, slots: Tensor, starts: Tensor, bias: Tensor | None, gated: bool
) -> Tensor:
    out = x.new_empty(len(x), len(weight))
    if len(x):
        _convolve[len(x), ceil_div(len(weight), _BLOCK)](
            out, x, x.stride(), weight, weight.stride(), states, states.stride(), slots.contiguous(),
            starts.contiguous(), contiguous(bias), len(slots), len(states), *weight.shape,
            bool(gated), _BLOCK, num_warps=warps_for(_BLOCK),
        )  # fmt: skip
    return out


@triton.jit
def _l2_normalised(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = load_f32(pointers, mask)
    return x * tl.div_rn(1.0, tl.sqrt_rn(tl.sum(x * x) + 1e-6))


@Launchable
@triton.jit(do_not_specialize=["tokens", "rows", "num_slots"])
def _delta(
    out: tl.tensor, qkv: tl.tensor, qkv_strides: tl.tuple, gates: tl.tensor, gate_strides: tl.tuple,
    states: tl.tensor, strides: tl.tuple, slots: tl.tensor, starts: tl.tensor,
    log_rate: tl.tensor, step_bias: tl.tensor, norm: tl.tensor, eps: tl.tensor,
    tokens: tl.tensor, rows: tl.tensor, num_slots: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """One program holds one head's state in registers, through a row and the rows that continue it."""
    row, head, key, value = program_id(0), program_id(1), tile_range(0, KEYS), tile_range(0, VALUES)
    is_first, end_row = _continues(row, slots, starts, rows) == 0, row + 1
    while _continues(end_row, slots, starts, rows):
        end_row += 1
    is_key, is_value, source = key < KEY_DIM, value < VALUE_DIM, tl.load(slots + 2 * row)
    head_state = states + head * strides[1] + key[:, None] * strides[2] + value[None, :] * strides[3]
    mask = is_key[:, None] & is_value[None, :]
    state = load_f32(head_state + source * strides[0], mask & is_first & (source >= 0) & (source < num_slots))
    rate, bias = tl.exp(tl.load(log_rate + head).to(tl.float32)), tl.load(step_bias + head).to(tl.float32)
    q_column, column = head // (HEADS // KEY_HEADS) * KEY_DIM + key, head * VALUE_DIM + value
    for current in range(row, tl.where(is_first, end_row, row)):
        first, end = tl.maximum(tl.load(starts + current), 0), tl.minimum(tl.load(starts + current + 1), tokens)
        for token in range(first, end):
            x, g = qkv + token * qkv_strides[0], gates + token * gate_strides[0]
            q = _l2_normalised(x + q_column * qkv_strides[1], is_key)
            k = _l2_normalised(x + (KEY_HEADS * KEY_DIM + q_column) * qkv_strides[1], is_key)
            v = load_f32(x + (2 * KEY_HEADS * KEY_DIM + column) * qkv_strides[1], is_value)
            b = tl.load(g + (HEADS * VALUE_DIM + head) * gate_strides[1]).to(tl.float32)
            a = tl.load(g + (HEADS * VALUE_DIM + HEADS + head) * gate_strides[1]).to(tl.float32) + bias
            # softplus(a) is max(a, 0) + log(1 + small). The quotient corrects for the rounding of that sum.
            small = tl.exp(-tl.abs(a))
            log1p = tl.where(1.0 + small == 1.0, small, tl.log(1.0 + small) * tl.div_rn(small, (1.0 + small) - 1.0))
            state *= tl.exp(-rate * (tl.maximum(a, 0.0) + log1p))
            state += k[:, None] * tl.div_rn(v - tl.sum(state * k[:, None], 0), 1.0 + tl.exp(-b))[None, :]
            y = tl.sum(state * q[:, None], 0) * KEY_DIM**-0.5
            y *= tl.div_rn(1.0, tl.sqrt_rn(tl.sum(y * y) / VALUE_DIM + eps)) * load_f32(norm + value, is_value)
            z = load_f32(g + column * gate_strides[1], is_value)
            tl.store(out + token * (HEADS * VALUE_DIM) + column, y * activate(z, "silu"), is_value)
        target = tl.load(slots + 2 * current + 1)
        tl.store(head_state + target * strides[0], state, mask & (first < end) & (target >= 0) & (target < num_slots))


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
    num_slots, heads, key_dim, value_dim = states.shape
    out = qkv.new_zeros(len(qkv), heads * value_dim)  # no program covers the padding tokens
    if len(qkv):
        keys, values = next_power_of_2(key_dim), next_power_of_2(value_dim)
        _delta[len(slots), heads](
            out, qkv, qkv.stride(), gates, gates.stride(), states, states.stride(),
            *(tensor.contiguous() for tensor in (slots, starts, log_rate, step_bias, norm)), float(eps),
            len(qkv), len(slots), num_slots, (qkv.shape[1] - out.shape[1]) // (2 * key_dim), heads, key_dim, value_dim,
            keys, values, num_warps=warps_for(keys * values // 4),
        )  # fmt: skip
    return out
