"""Linear layers and embeddings on quantised weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .affine import GROUP as GROUP
from .affine import TILE as TILE
from .affine import Affine, affine_tiles, check_affine, draw_affine, whole_codes
from .experts import ROUTED_SHAPES, check_routes, chosen, draw_routes
from .matmul import Dense, linear
from .runtime.draw import Draw
from .runtime.integers import ceil_div
from .runtime.registry import op
from .runtime.shapes import TensorType, bind_dims, check_range

_SHAPES = {"codes": "uint8[tiles, groups, bits, 64]", "scales": "float16[tiles, groups, 16]"}
_TYPES = {name: TensorType.parse(shape) for name, shape in _SHAPES.items()}


class Quantised(NamedTuple):
    """A matrix [outputs, inputs], or a stack of them, as `gs.ops.quantise` makes it.

    A weight is (code - 2^(bits - 1)) * scale. Each 64 bytes hold four inputs of each of a tile's 16 outputs. With 4
    bits, the high halves hold the inputs 16 further on. Each matrix is padded to whole tiles and groups.
    """

    codes: Tensor
    scales: Tensor
    outputs: int
    bias: Tensor | None = None  # [matrices * outputs]

    @property
    def matrices(self) -> int:
        return self.codes.shape[0] // ceil_div(self.outputs, TILE)


QuantisedWeight = Quantised | Affine


def _tiles(codes: Tensor, scales: Tensor) -> Tensor:
    """The float32 weights, as [tiles, 16, padded inputs]."""
    whole = whole_codes(codes).float() - 2 ** (codes.shape[2] - 1)
    weights: Tensor = whole.unflatten(3, (TILE, 4)) * scales[:, :, None, :, None]
    return weights.permute(0, 3, 1, 2, 4).flatten(2)


def matrices_of(w: QuantisedWeight) -> Tensor:
    """In float32, as [matrices, outputs, padded inputs], with the columns in the order in which they are stored."""
    tiles = _tiles(w.codes, w.scales) if isinstance(w, Quantised) else affine_tiles(w.codes, w.scales, w.steps, w.span)
    return tiles.reshape(w.matrices, -1, GROUP * w.codes.shape[1])[:, : w.outputs]


def _rounded(x: Tensor, w: QuantisedWeight) -> Tensor:
    """In the weight's order, padded, and with each group of each token rounded to 255 levels."""
    x = x[..., w.order] if isinstance(w, Affine) and w.order is not None else x
    groups: Tensor = functional.pad(x.float(), (0, -x.shape[-1] % GROUP)).unflatten(
        -1, (ceil_div(x.shape[-1], GROUP), GROUP)
    )
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    step = largest / torch.full_like(largest, 127)
    return ((groups / step).round() * step).flatten(-2)


@op(shapes={"x": "float[tokens, inputs]"}, sums_over="inputs", invariant_over="tokens")
def quantised_linear(x: Tensor, weights: Sequence[QuantisedWeight | Dense], float32: bool = False) -> Tensor:
    """As `linear`, but for a quantised weight x is first rounded to 8 bits, with a scale for each 32 of each token."""
    outputs = [
        linear.definition(x, [w], True)
        if isinstance(w, Dense)
        else _rounded(x, w) @ matrices_of(w)[0].T + (0 if w.bias is None else w.bias.float())
        for w in weights
    ]
    return torch.cat(outputs, dim=1).to(torch.float32 if float32 else x.dtype)


@op(shapes=ROUTED_SHAPES, sums_over="inputs", invariant_over="tokens")
def quantised_routed_linear(
    x: Tensor, weights: Sequence[QuantisedWeight], experts: Tensor | None = None, parts: int = 1
) -> Tensor:
    """As `routed_linear`, with x rounded as in `quantised_linear`."""
    stacks = [
        torch.einsum("tci,eoi->teco", _rounded(x, w), matrices_of(w))
        + (0 if w.bias is None else w.bias.float().reshape(-1, 1, w.outputs))
        for w in weights
    ]
    return chosen(stacks, experts, parts).to(x.dtype)


@op(shapes={"token_ids": "int64[tokens]", **_SHAPES}, exact=True, invariant_over="tokens")
def quantised_embedding(token_ids: Tensor, codes: Tensor, scales: Tensor, hidden: int) -> Tensor:
    """Each token's row of a quantised matrix, in float32. So an output layer can share its table."""
    tiles = _tiles(codes[token_ids // TILE], scales[token_ids // TILE])
    return tiles[torch.arange(tiles.shape[0], device=tiles.device), token_ids % TILE, :hidden]


def _check_packing(codes: Tensor, scales: Tensor, inputs: int) -> None:
    if codes.shape[2] not in (4, 8) or inputs < 1 or codes.shape[1] != ceil_div(inputs, GROUP):
        raise ValueError(f"codes of shape {list(codes.shape)} are not 4 or 8 bits for {inputs} inputs")
    if not codes.is_contiguous() or not scales.is_contiguous():
        raise ValueError("codes and scales must be contiguous")


def _check_weights(x: Tensor, weights: Sequence[Any], allowed: Any = QuantisedWeight) -> None:
    is_list = isinstance(weights, list | tuple) and all(isinstance(w, allowed) for w in weights)
    if not is_list or not any(isinstance(w, QuantisedWeight) for w in weights):
        raise TypeError("weights must be a list of one or more results of gs.ops.quantise")
    for w in weights:
        if isinstance(w, Dense):
            linear.validate((x, [w], False))
            continue
        if isinstance(w, Affine):
            check_affine(w, x.shape[-1])
        else:
            bind_dims(_TYPES, w._asdict())
            _check_packing(w.codes, w.scales, x.shape[-1])
        if w.outputs < 1 or len(w.codes) % ceil_div(w.outputs, TILE) or w.codes.device != x.device:
            raise ValueError(f"{len(w.codes)} tiles on {w.codes.device} are not {w.outputs} outputs on x's device")
        if w.bias is not None and (w.bias.shape, w.bias.dtype) != ((w.matrices * w.outputs,), x.dtype):
            raise ValueError(f"bias must be {w.matrices * w.outputs} values in x's dtype")


@quantised_linear.check
def _check_linear(x: Tensor, weights: Sequence[QuantisedWeight | Dense], float32: bool) -> None:
    _check_weights(x, weights, QuantisedWeight | Dense)
    if any(weight.matrices != 1 for weight in weights if not isinstance(weight, Dense)):
        raise ValueError("each weight must be one matrix; for a stack, use quantised_routed_linear")


@quantised_routed_linear.check
def _check_routed(x: Tensor, weights: Sequence[QuantisedWeight], experts: Tensor | None, parts: int) -> None:
    _check_weights(x, weights)
    check_routes(x, [(weight.matrices, weight.outputs) for weight in weights], experts, parts)


@quantised_embedding.check
def _check_embedding(token_ids: Tensor, codes: Tensor, scales: Tensor, hidden: int) -> None:
    _check_packing(codes, scales, hidden)
    check_range("token_ids", token_ids, 0, len(codes) * TILE)


def _draw_coded(draw: Draw, *sizes: int) -> QuantisedWeight:
    return (draw_affine if draw.flag() else _draw_weight)(draw, *sizes)


def _draw_weight(draw: Draw, matrices: int, outputs: int, inputs: int) -> Quantised:
    shape, bits = (matrices * ceil_div(outputs, TILE), ceil_div(inputs, GROUP)), draw.choice([8, 4])
    codes = draw.integers(shape[0] * shape[1] * bits * 64, low=draw.choice([0, 0, 255]), end=256).to(torch.uint8)
    scales = draw.floats(*shape, TILE, dtype=torch.float32, scale=inputs**-0.5 / 2 ** (bits - 1)).half()
    packed = (draw.place(part, dense=True) for part in (codes.reshape(*shape, bits, 64), scales))
    return Quantised._make((*packed, outputs, draw.floats(matrices * outputs) if draw.flag() else None))


@quantised_linear.inputs
def _linear_inputs(draw: Draw) -> dict[str, Any]:
    inputs = draw.size(1, draw.choice([70, 400, 700]))
    x = draw.floats(draw.size(0, draw.choice([9, 40, 300])), inputs)
    weights: list[Any] = [_draw_coded(draw, 1, draw.size(1, 90), inputs) for _ in range(draw.size(1, 2))]
    if draw.choice([False, False, False, True]):
        weights.insert(draw.size(0, 1), Dense(draw.floats(draw.size(1, 40), inputs, scale=inputs**-0.5)))
    return {"x": draw.place(x.sign()) if draw.flag() else x, "weights": weights, "float32": draw.flag()}


@quantised_routed_linear.inputs
def _routed_inputs(draw: Draw) -> dict[str, Any]:
    inputs = draw.size(1, 100)
    arguments, stacks = draw_routes(draw, inputs)
    return arguments | {"weights": [_draw_coded(draw, *stack, inputs) for stack in stacks]}


@quantised_embedding.inputs
def _embedding_inputs(draw: Draw) -> dict[str, Any]:
    vocab, hidden = draw.size(1, 40), draw.size(1, 100)
    codes, scales, _, _ = _draw_weight(draw, 1, vocab, hidden)
    token_ids = draw.integers(draw.size(0, 9), low=0, end=vocab)
    return {"token_ids": token_ids, "codes": codes, "scales": scales, "hidden": hidden}
