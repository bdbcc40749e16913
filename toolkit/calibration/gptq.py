"""GPTQ: a matrix's columns are quantised one at a time, and the later columns compensate for each one's error."""

from typing import NamedTuple

import torch
from torch import Tensor

from graphswitch.ops.quantised import GROUP
from graphswitch.ops.quantiser import fitted_scales

# The Hessian is damped as if this many more tokens had come, uncorrelated and of the mean energy, against overfitting.
_DAMPING_TOKENS = 1200
_MIN_TOKENS = 256
_CORRECTION_RATE = 0.6  # of earlier layers' error; compensating for all of it does worse on other text
_BLOCK_COLUMNS = 64  # GPTQ's block size: these columns' errors are passed on in one matmul
_CHUNK_WEIGHTS = 2**18  # weights whose scales are fitted together


class QuantisedMatrix(NamedTuple):
    codes: Tensor  # int8 [..., outputs, inputs]
    scales: Tensor  # bfloat16 [..., outputs, groups]
    bits: int

    def values(self) -> Tensor:
        grouped: Tensor = self.codes.unflatten(-1, (-1, GROUP)) * self.scales.float()[..., None]
        return grouped.flatten(-2)


class Hessian(NamedTuple):
    """GPTQ's Hessian of a layer's error, which is the second moments of its inputs, in factored form.

    Attributes:
        order: the activation order. The most energetic input is first, with the most columns left to compensate.
        inverse_factor: the inverse Cholesky factor. [i, j] is how much of the i-th column's error the j-th takes.
        costs: of a unit of error in each column, once the later columns have compensated.
        correction: [inputs, inputs]. `matrix + matrix @ correction` compensates for earlier layers' error.
    """

    order: Tensor
    inverse_factor: Tensor
    costs: Tensor
    correction: Tensor | None

    @classmethod
    def of(cls, inputs: Tensor, exact: Tensor | None = None, prior: Tensor | None = None) -> "Hessian":
        """`inputs` is [tokens, inputs], and `exact` is the same in the original model. `prior` adds to the moments."""
        moments = inputs.T @ inputs if prior is None else torch.addmm(prior, inputs.T, inputs)
        if not moments.isfinite().all():
            raise ValueError("the model gives inf or nan on the calibration text")
        order = moments.diagonal().argsort(descending=True, stable=True)
        damped = moments[order.flip(0)][:, order.flip(0)]
        damped.diagonal().add_(_DAMPING_TOKENS / max(len(inputs), _MIN_TOKENS) * damped.diagonal().mean() + 1e-20)
        # GPTQ needs the upper Cholesky factor of the inverse. That is the inverse of the reversed matrix's, reversed.
        upper = torch.linalg.cholesky(damped).flip(0, 1)
        inverse = torch.linalg.solve_triangular(upper, torch.eye(len(order)), upper=True)
        inverse_order, correction = order.argsort(), None
        if exact is not None:
            error_moments = (exact - inputs).T @ inputs
            correction = (error_moments[:, order] @ inverse.T @ inverse)[:, inverse_order] * _CORRECTION_RATE
        return cls(
            order=order,
            inverse_factor=inverse / inverse.diagonal()[:, None],
            costs=upper.diagonal().square()[inverse_order],
            correction=correction,
        )


def quantise_matrix(matrix: Tensor, bits: int, hessian: Hessian | None = None) -> QuantisedMatrix:
    """By GPTQ, or without a Hessian by rounding to the nearest."""
    matrix = matrix.detach()
    if hessian is not None and hessian.correction is not None:
        matrix = matrix.float()
        matrix = torch.addmm(matrix, matrix, hessian.correction)
    chunk_rows = max(_CHUNK_WEIGHTS // matrix.shape[1], 1)
    chunks = matrix.unflatten(1, (-1, GROUP)).split(chunk_rows)  # [rows, groups, GROUP]
    costs = None if hessian is None else hessian.costs.view(-1, GROUP)
    scales = torch.cat([fitted_scales(chunk.float(), bits, costs, _exact_in_16_bits) for chunk in chunks])
    if not scales.half().isfinite().all():
        raise ValueError("a weight is inf, nan or too large to quantise")
    if hessian is None:
        pairs = zip(chunks, _reciprocal(scales).split(chunk_rows), strict=True)
        codes = torch.cat([_round_in_place(chunk * factors, bits).to(torch.int8) for chunk, factors in pairs])
    else:
        codes = _gptq_codes(matrix, scales[..., 0], bits, hessian)
    return QuantisedMatrix(codes.flatten(1).contiguous(), scales[..., 0].bfloat16(), bits)


def _gptq_codes(matrix: Tensor, scales: Tensor, bits: int, hessian: Hessian) -> Tensor:
    """Works on the transpose, in activation order. A column is overwritten with its error once it is quantised."""
    order, inverse_factor = hessian.order, hessian.inverse_factor
    columns = matrix.T[order].float().contiguous()  # [inputs, outputs]
    group_scales = scales.T.contiguous()  # [groups, outputs]
    reciprocals, group_of = _reciprocal(group_scales), (order // GROUP).tolist()
    codes = torch.empty_like(columns)
    for start in range(0, len(order), _BLOCK_COLUMNS):
        end = min(start + _BLOCK_COLUMNS, len(order))
        for i in range(start, end):
            column, code, group = columns[i], codes[i], group_of[i]
            column.addmv_(columns[start:i].T, inverse_factor[start:i, i], alpha=-1)
            _round_in_place(torch.mul(column, reciprocals[group], out=code), bits)
            column.addcmul_(code, group_scales[group], value=-1)
        columns[end:].addmm_(inverse_factor[start:end, end:].T, columns[start:end], alpha=-1)
    return codes.to(torch.int8)[order.argsort()].T


def _round_in_place(values: Tensor, bits: int) -> Tensor:
    return values.round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _reciprocal(scales: Tensor) -> Tensor:
    return (1 / scales).where(scales != 0, 0)


def _exact_in_16_bits(scales: Tensor) -> Tensor:
    """In both 16-bit dtypes: transformers casts scales to the model's, and our kernels take float16."""
    return scales.bfloat16().half().float()
