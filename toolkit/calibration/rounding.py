"""GPTQ's method: the inputs are rounded one at a time, and those still to come make up for each one's error."""

from typing import NamedTuple

import torch
from torch import Tensor

from graphswitch.ops.quantised import GROUP
from graphswitch.ops.quantiser import fitted_scales

# As if so many more tokens had come, with inputs of the mean energy and no pattern. It keeps chance from being fitted.
_DAMPING, _MIN_TOKENS = 1200, 256
_CORRECTED = 0.6  # of what earlier layers have lost; making up for all of it does worse on other text
_BLOCK, _CHUNK = 64, 2**18  # inputs whose errors are passed on together; weights whose scales are fitted together


class Rounded(NamedTuple):
    codes: Tensor  # int8 [..., outputs, inputs]
    scales: Tensor  # bfloat16 [..., outputs, groups]
    bits: int

    def values(self) -> Tensor:
        grouped: Tensor = self.codes.unflatten(-1, (-1, GROUP)) * self.scales.float()[..., None]
        return grouped.flatten(-2)


class Hessian(NamedTuple):
    """GPTQ's Hessian of a layer's error, which is the second moments of its inputs, in factored form."""

    order: (
        Tensor  # activation order: the most energetic first, since those have the most others left to make up for them
    )
    inverse_factor: Tensor  # inverse Cholesky factor [i, j]: how much of the i-th's error the j-th takes
    costs: Tensor  # of a unit of error in each input, once the later ones have made up for it
    correction: (
        Tensor | None
    )  # [inputs, inputs]: a matrix times this, added to it, undoes what earlier layers have lost

    @classmethod
    def of(cls, inputs: Tensor, exact: Tensor | None = None, prior: Tensor | None = None) -> "Hessian":
        """From inputs [tokens, inputs] and those that the original had. `prior` stands in for more of their moments."""
        moments = inputs.T @ inputs if prior is None else torch.addmm(prior, inputs.T, inputs)
        if not moments.isfinite().all():
            raise ValueError("the model gives inf or nan on the calibration text")
        order = moments.diagonal().argsort(descending=True, stable=True)
        damped = moments[order.flip(0)][:, order.flip(0)]
        damped.diagonal().add_(_DAMPING / max(len(inputs), _MIN_TOKENS) * damped.diagonal().mean() + 1e-20)
        # Reversed, Cholesky's factor is the inverse of the upper one of the inverse.
        upper = torch.linalg.cholesky(damped).flip(0, 1)
        inverse = torch.linalg.solve_triangular(upper, torch.eye(len(order)), upper=True)
        back, correction = order.argsort(), None
        if exact is not None:
            correction = (((exact - inputs).T @ inputs)[:, order] @ inverse.T @ inverse)[:, back] * _CORRECTED
        return cls(order, inverse / inverse.diagonal()[:, None], upper.diagonal().square()[back], correction)


def rounded(matrix: Tensor, bits: int, hessian: Hessian | None = None) -> Rounded:
    """Without a Hessian, to the nearest."""
    if hessian is not None and hessian.correction is not None:
        matrix = torch.addmm(wide := matrix.detach().float(), wide, hessian.correction)
    parts = matrix.detach().split(max(_CHUNK // matrix.shape[1], 1))
    costs = None if hessian is None else hessian.costs.view(-1, GROUP)
    scales = torch.cat([fitted_scales(part.float().unflatten(1, (-1, GROUP)), bits, costs, _exact) for part in parts])
    if not scales.half().isfinite().all():
        raise ValueError("a weight is inf, nan or too large to quantise")
    if hessian is None:
        pairs = zip(parts, scales.split(len(parts[0])), strict=True)
        codes = torch.cat(
            [_nearest(w.unflatten(1, (-1, GROUP)) * _inverse(own), bits).to(torch.int8) for w, own in pairs]
        )
    else:
        codes = _by_gptq(matrix, scales[..., 0], bits, hessian)
    return Rounded(codes.flatten(1).contiguous(), scales[..., 0].bfloat16(), bits)


def _by_gptq(matrix: Tensor, scales: Tensor, bits: int, hessian: Hessian) -> Tensor:
    """Here each input is a row, which becomes its error once it has been rounded."""
    order, inverse_factor = hessian.order, hessian.inverse_factor
    weights, by_group = matrix.detach().T[order].float().contiguous(), scales.T.contiguous()
    codes, inverses, groups = torch.empty_like(weights), _inverse(by_group), (order // GROUP).tolist()
    for start in range(0, len(order), _BLOCK):
        end = min(start + _BLOCK, len(order))
        for i in range(start, end):
            row = weights[i].addmv_(weights[start:i].T, inverse_factor[start:i, i], alpha=-1)
            row.addcmul_(
                _nearest(torch.mul(row, inverses[groups[i]], out=codes[i]), bits), by_group[groups[i]], value=-1
            )
        weights[end:].addmm_(inverse_factor[start:end, end:].T, weights[start:end], alpha=-1)
    return codes.to(torch.int8)[order.argsort()].T


def _nearest(values: Tensor, bits: int) -> Tensor:
    return values.round_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _inverse(scales: Tensor) -> Tensor:
    return (1 / scales).where(scales != 0, 0)


def _exact(scales: Tensor) -> Tensor:
    """In both 16-bit dtypes: transformers turns scales to the model's, and our kernels take float16."""
    return scales.bfloat16().half().float()
