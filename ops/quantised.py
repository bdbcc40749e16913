"""Quantised weights, and the linear layers and embeddings on them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .experts import ROUTED_SHAPES, check_routes, draw_routes, select_experts
from .matmul import Dense, linear
from .runtime.draw import Draw
from .runtime.integers import ceil_div
from .runtime.registry import op
from .runtime.shapes import TensorType, bind_dims, check_range

GROUP = 32  # inputs whose codes lie together
TILE = 16  # outputs that lie side by side
MIDDLES = {2: 0, 3: 4, 4: 0, 5: 0, 6: 32, 8: 128}
"""What the affine form subtracts from each code, by the number of bits."""

_CODES, _STEPS = "uint8[tiles, groups, bits, 64]", "int8[tiles, groups, factors, 16]"
_SYMMETRIC_TYPES = {"codes": TensorType.parse(_CODES), "scales": TensorType.parse("float16[tiles, groups, 16]")}
_AFFINE_TYPES = {"codes": TensorType.parse(_CODES), "scales": TensorType.parse("float[tiles, blocks, factors, 16]")}


class Quantised(NamedTuple):
    """A quantised matrix [outputs, inputs], or a stack of them. Each matrix is padded to whole tiles and groups.

    `codes` is uint8 [tiles, groups, bits, 64]. Each row of 64 bytes holds a quad, four inputs, of each of a tile's 16
    outputs. With fewer than 8 bits, four rows hold the low four bits, and their high halves have the inputs 16 further
    on. A fifth row has the top bit of each 5-bit code of quad r in its bit r. With 6 bits, a fifth and a sixth row have
    the top two bits of four quads each. With 2 or 3 bits, the first two rows have the low two bits in that way, and a
    third has the top bit as the fifth row of 5-bit codes does.

    The scales have one of two forms:

    - Symmetric, as `gs.ops.quantise` makes it, if `span` is 0. The codes have 4 or 8 bits, `scales` is float16
      [tiles, groups, 16], and a weight is (code - 2^(bits - 1)) * scale.
    - Affine, which holds other programs' weights exactly: K-quants, zero points and any group size. `scales` is
      [tiles, blocks, 2, 16], for blocks of `span` groups. A group has two factors: its block's two scales, times its
      own two `steps` if there are any. With q = code - MIDDLES[bits], a weight is q * first - second.

      - With 3 or 6 bits, it is q * first in the first half of the group, and q * second in the other.
      - With 2 bits, each half of the group has two factors. Its step has theirs in its low and its high four bits.
      - With `levels`, the codes have 4 bits and a group has only one factor. A weight is levels[code] * that.
    """

    codes: Tensor
    scales: Tensor
    outputs: int
    bias: Tensor | None = None  # [matrices * outputs]
    steps: Tensor | None = None  # int8 [tiles, groups, factors, 16]
    span: int = 0
    order: Tensor | None = None  # in the affine form: for each stored column, the input that it multiplies
    levels: Tensor | None = None  # in the affine form: int8 [16]

    @property
    def matrices(self) -> int:
        return self.codes.shape[0] // ceil_div(self.outputs, TILE)

    @property
    def is_affine(self) -> bool:
        return self.span != 0


def fields_of(bits: int, quad: int) -> list[tuple[int, int, int, int]]:
    """Where a quad's codes lie, as (row, shift within its bytes, width, shift within the code)."""
    if bits == 8:
        return [(quad, 0, 8, 0)]
    low = 4 if bits >= 4 else 2
    fields = [(quad % 4, quad // 4 * 4, 4, 0) if low == 4 else (quad // 4, quad % 4 * 2, 2, 0)]
    if width := bits - low:
        fields.append((low + quad * width // 8, quad * width % 8, width, low))
    return fields


def _unpacked_codes(codes: Tensor) -> Tensor:
    """[tiles, groups, 8 quads, 64], a byte each."""
    quads = []
    for quad in range(8):
        low, *top = (
            (codes[:, :, row] >> shift & 2**width - 1) << place
            for row, shift, width, place in fields_of(codes.shape[2], quad)
        )
        quads.append(low | top[0] if top else low)
    return torch.stack(quads, dim=2)


def _dequantised(codes: Tensor, scales: Tensor, steps: Tensor | None, span: int, levels: Tensor | None) -> Tensor:
    """The float32 weights, as [tiles, 16, padded inputs]."""
    _, groups, bits, _ = codes.shape
    q: Tensor = _unpacked_codes(codes).unflatten(3, (TILE, 4))  # [tiles, groups, 8 quads, 16, 4]
    q = q.float() if levels is None else levels.float()[q.long()]
    if span == 0:
        weights: Tensor = (q - 2 ** (bits - 1)) * scales[:, :, None, :, None]
        return weights.permute(0, 3, 1, 2, 4).flatten(2)
    factors = scales.float()[:, torch.arange(groups, device=codes.device) // span, ..., None]
    if steps is not None and bits == 2:
        halves = steps.repeat_interleave(4, dim=2)[..., None]
        weights = q * (factors[:, :, :1] * (halves & 15)) - factors[:, :, 1:] * (halves >> 4 & 15)
    else:
        q, factors = q - MIDDLES[bits], factors if steps is None else factors * steps[..., None]
        if levels is not None:
            weights = q * factors
        elif bits in (3, 6):
            weights = q * factors.repeat_interleave(4, dim=2)
        else:
            weights = q * factors[:, :, :1] - factors[:, :, 1:]
    return weights.permute(0, 3, 1, 2, 4).flatten(2)


def matrices_of(w: Quantised) -> Tensor:
    """In float32, as [matrices, outputs, padded inputs], with the columns in the order in which they are stored."""
    tiles = _dequantised(w.codes, w.scales, w.steps, w.span, w.levels)
    return tiles.reshape(w.matrices, -1, GROUP * w.codes.shape[1])[:, : w.outputs]


def _quantised_input(x: Tensor, w: Quantised) -> Tensor:
    """x in the weight's order, padded, and with each group of each token rounded to 255 levels."""
    if w.order is not None:
        x = x[..., w.order]
    inputs = x.shape[-1]
    groups: Tensor = functional.pad(x.float(), (0, -inputs % GROUP)).unflatten(-1, (ceil_div(inputs, GROUP), GROUP))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    step = largest / torch.full_like(largest, 127)
    return ((groups / step).round() * step).flatten(-2)


@op(shapes={"x": "float[tokens, inputs]"}, sums_over="inputs", invariant_over="tokens")
def quantised_linear(x: Tensor, weights: Sequence[Quantised | Dense], float32: bool = False) -> Tensor:
    """As `linear`, but for a quantised weight x is first rounded to 8 bits, with a scale for each 32 of each token."""
    outputs = []
    for w in weights:
        if isinstance(w, Dense):
            outputs.append(linear.definition(x, [w], float32=True))
        else:
            bias = 0 if w.bias is None else w.bias.float()
            outputs.append(_quantised_input(x, w) @ matrices_of(w)[0].T + bias)
    return torch.cat(outputs, dim=1).to(torch.float32 if float32 else x.dtype)


@op(shapes=ROUTED_SHAPES, sums_over="inputs", invariant_over="tokens")
def quantised_routed_linear(
    x: Tensor, weights: Sequence[Quantised], experts: Tensor | None = None, parts: int = 1
) -> Tensor:
    """As `routed_linear`, with x rounded as in `quantised_linear`."""
    stacks = []
    for w in weights:
        bias = 0 if w.bias is None else w.bias.float().reshape(-1, 1, w.outputs)
        stacks.append(torch.einsum("tci,eoi->teco", _quantised_input(x, w), matrices_of(w)) + bias)
    return select_experts(stacks, experts, parts).to(x.dtype)


@op(shapes={"token_ids": "int64[tokens]", "codes": _CODES, "steps": _STEPS}, invariant_over="tokens")
def quantised_embedding(
    token_ids: Tensor,
    codes: Tensor,
    scales: Tensor,
    hidden: int,
    steps: Tensor | None = None,
    span: int = 0,
    levels: Tensor | None = None,
) -> Tensor:
    """Each token's row of a quantised matrix, in float32. So an output layer can share its table.

    `codes`, `scales`, `steps`, `span` and `levels` are the fields of a `Quantised` that has no `order`.
    """
    tile = token_ids // TILE
    tiles = _dequantised(codes[tile], scales[tile], None if steps is None else steps[tile], span, levels)
    return tiles[torch.arange(tiles.shape[0], device=tiles.device), token_ids % TILE, :hidden]


# The symmetric form is exact. In the affine one, a GPU may fuse the multiply with the subtraction.
quantised_embedding.terms = lambda arguments: 1 if arguments["span"] else None


def _check_layout(w: Quantised, inputs: int) -> None:
    if type(w.span) is not int or w.span < 0:
        raise ValueError(f"span must be a count of groups, or 0 for the symmetric form, but is {w.span!r}")
    if not w.is_affine and any(part is not None for part in (w.steps, w.order, w.levels)):
        raise ValueError("only the affine form has steps, levels or an order; give a span of 1 or more")
    types = dict(_AFFINE_TYPES if w.is_affine else _SYMMETRIC_TYPES)
    if w.steps is not None:
        types["steps"] = TensorType.parse(_STEPS)
    if w.order is not None:
        types["order"] = TensorType.parse("int64[inputs]")
    if w.levels is not None:
        types["levels"] = TensorType.parse("int8[16]")
    dims = bind_dims(types, w._asdict())
    allowed_bits, in_words = (tuple(MIDDLES), "2 to 6, or 8") if w.is_affine else ((4, 8), "4 or 8")
    if dims["bits"] not in allowed_bits or inputs < 1 or dims["groups"] != ceil_div(inputs, GROUP):
        raise ValueError(f"codes of shape {list(w.codes.shape)} are not {in_words} bits for {inputs} inputs")
    if w.is_affine and dims["blocks"] != ceil_div(dims["groups"], w.span):
        raise ValueError(f"{dims['blocks']} blocks of {w.span} groups do not make {dims['groups']} groups")
    if w.is_affine and dims["factors"] != (2 if w.levels is None else 1):
        raise ValueError(f"a group has one factor with levels, and two without, but has {dims['factors']}")
    if (w.levels is not None and dims["bits"] != 4) or (dims["bits"] == 2 and w.steps is None):
        raise ValueError("levels need codes of 4 bits, and codes of 2 bits need steps")
    for name in types:
        if not getattr(w, name).is_contiguous():
            raise ValueError(f"{name} must be contiguous")
    if w.order is not None:
        if len(w.order) != inputs:
            raise ValueError(f"order must have each of the {inputs} inputs, but has {len(w.order)} entries")
        check_range("order", w.order, 0, inputs)


def _check_weights(x: Tensor, weights: Sequence[Quantised | Dense], allowed: tuple[type, ...]) -> None:
    is_list = isinstance(weights, list | tuple) and all(isinstance(w, allowed) for w in weights)
    if not is_list or not any(isinstance(w, Quantised) for w in weights):
        raise TypeError("weights must be a list of one or more results of gs.ops.quantise")
    for w in weights:
        if isinstance(w, Dense):
            linear.validate((x, [w], False))
            continue
        _check_layout(w, x.shape[-1])
        if w.outputs < 1 or len(w.codes) % ceil_div(w.outputs, TILE) or w.codes.device != x.device:
            raise ValueError(f"{len(w.codes)} tiles on {w.codes.device} are not {w.outputs} outputs on x's device")
        if w.bias is not None and (w.bias.shape, w.bias.dtype) != ((w.matrices * w.outputs,), x.dtype):
            raise ValueError(f"bias must be {w.matrices * w.outputs} values in x's dtype")


@quantised_linear.check
def _check_linear(x: Tensor, weights: Sequence[Quantised | Dense], float32: bool) -> None:
    _check_weights(x, weights, allowed=(Quantised, Dense))
    if any(weight.matrices != 1 for weight in weights if isinstance(weight, Quantised)):
        raise ValueError("each weight must be one matrix; for a stack, use quantised_routed_linear")


@quantised_routed_linear.check
def _check_routed(x: Tensor, weights: Sequence[Quantised], experts: Tensor | None, parts: int) -> None:
    _check_weights(x, weights, allowed=(Quantised,))
    check_routes(x, [(weight.matrices, weight.outputs) for weight in weights], experts, parts)


@quantised_embedding.check
def _check_embedding(
    token_ids: Tensor,
    codes: Tensor,
    scales: Tensor,
    hidden: int,
    steps: Tensor | None,
    span: int,
    levels: Tensor | None,
) -> None:
    vocab = len(codes) * TILE
    _check_layout(Quantised(codes, scales, outputs=vocab, steps=steps, span=span, levels=levels), hidden)
    check_range("token_ids", token_ids, 0, vocab)


def _draw_weight(draw: Draw, matrices: int, outputs: int, inputs: int) -> Quantised:
    draw_form = _draw_affine if draw.flag() else _draw_symmetric
    return draw_form(draw, matrices, outputs, inputs)


def _draw_codes(draw: Draw, tiles: int, groups: int, bits: int) -> Tensor:
    """Sometimes every bit is set, which gives the largest integer sums."""
    codes = draw.integers(tiles * groups * bits * 64, low=draw.choice([0, 0, 255]), end=256).to(torch.uint8)
    return draw.place(codes.reshape(tiles, groups, bits, 64), dense=True)


def _draw_symmetric(draw: Draw, matrices: int, outputs: int, inputs: int) -> Quantised:
    tiles, groups = matrices * ceil_div(outputs, TILE), ceil_div(inputs, GROUP)
    bits = draw.choice([8, 4])
    codes = _draw_codes(draw, tiles, groups, bits)
    scales = draw.floats(tiles, groups, TILE, dtype=torch.float32, scale=inputs**-0.5 / 2 ** (bits - 1)).half()
    bias = draw.floats(matrices * outputs) if draw.flag() else None
    return Quantised(codes, draw.place(scales, dense=True), outputs, bias)


def _draw_affine(draw: Draw, matrices: int, outputs: int, inputs: int) -> Quantised:
    tiles, groups = matrices * ceil_div(outputs, TILE), ceil_div(inputs, GROUP)
    bits, span = draw.choice([*MIDDLES, 4]), draw.choice([1, 2, 8])
    has_steps, has_levels = bits == 2 or draw.flag(), bits == 4 and draw.flag()
    codes, factors = _draw_codes(draw, tiles, groups, bits), 1 if has_levels else 2
    steps = draw.integers(tiles, groups, factors, TILE, low=-128, end=128).to(torch.int8)
    size = inputs**-0.5 / 2 ** (8 if has_levels else bits) / (64 if has_steps else 1)
    scales = draw.floats(tiles, ceil_div(groups, span), factors, TILE, dtype=torch.float32, scale=size)
    if bits not in (3, 6) and not has_levels:  # the second factor is then an offset, as large as a weight
        scales = scales * torch.tensor([[1], [2 ** (bits - 1)]])
    return Quantised(
        codes=codes,
        scales=draw.place(scales.to(draw.choice([torch.half, torch.bfloat16, torch.float32])), dense=True),
        outputs=outputs,
        bias=draw.floats(matrices * outputs) if draw.flag() else None,
        steps=draw.place(steps, dense=True) if has_steps else None,
        span=span,
        order=draw.place(draw.permutation(inputs), dense=True) if draw.choice([False, False, True]) else None,
        levels=draw.place(draw.integers(16, low=-128, end=128).to(torch.int8), dense=True) if has_levels else None,
    )


@quantised_linear.inputs
def _linear_inputs(draw: Draw) -> dict[str, Any]:
    inputs = draw.size(1, draw.choice([70, 400, 700]))
    x = draw.floats(draw.size(0, draw.choice([9, 40, 300])), inputs)
    weights: list[Any] = [_draw_weight(draw, 1, draw.size(1, 90), inputs) for _ in range(draw.size(1, 2))]
    if draw.choice([False, False, False, True]):
        weights.insert(draw.size(0, 1), Dense(draw.floats(draw.size(1, 40), inputs, scale=inputs**-0.5)))
    return {"x": draw.place(x.sign()) if draw.flag() else x, "weights": weights, "float32": draw.flag()}


@quantised_routed_linear.inputs
def _routed_inputs(draw: Draw) -> dict[str, Any]:
    inputs = draw.size(1, 100)
    arguments, stacks = draw_routes(draw, inputs)
    return arguments | {"weights": [_draw_weight(draw, experts, outputs, inputs) for experts, outputs in stacks]}


@quantised_embedding.inputs
def _embedding_inputs(draw: Draw) -> dict[str, Any]:
    vocab, hidden = draw.size(1, 40), draw.size(1, 300)
    table = _draw_weight(draw, 1, vocab, hidden)
    return {
        "token_ids": draw.integers(draw.size(0, 9), low=0, end=vocab),
        "codes": table.codes,
        "scales": table.scales,
        "hidden": hidden,
        "steps": table.steps,
        "span": table.span,
        "levels": table.levels,
    }
