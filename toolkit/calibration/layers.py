"""Quantises a model in one pass of the calibration text, each layer as the text reaches it.

The batch has the text twice. Its first half goes through the original weights, and its second through the quantised
ones. So a layer is fitted to give the original's outputs from the inputs that it will really get.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

from graphswitch.models.inspection.shallow_copy import shallow_copy
from graphswitch.models.parts import Decoder, Embedding, Linear, Mixture
from graphswitch.ops.quantised import GROUP

from .gptq import Hessian, QuantisedMatrix, quantise_matrix

_PRIOR_TOKENS = 64  # the weight of all experts' inputs in one expert's Hessian, since an expert may get no token


def chosen_weights(model: nn.Module, decoder: Decoder) -> tuple[list[str], list[str]]:
    """The names of the layers' matrices, and of the embeddings and the output layer. Each must have whole groups."""

    def names(part: Any) -> list[str]:
        storages = {tensor.untyped_storage() for tensor in _matrices_in(part)}
        return [
            name
            for name, weight in model.named_parameters(remove_duplicate=False)
            if weight.untyped_storage() in storages and weight.shape[-1] % GROUP == 0
        ]

    return names(decoder.layers), names(decoder._replace(layers=()))


def _matrices_in(part: Any) -> Iterator[Tensor]:
    if isinstance(part, Embedding):
        if isinstance(part.table, Tensor):
            yield part.table
        return
    if isinstance(part, Linear):
        yield from (weight.matrix for weight in part.weights)
    elif isinstance(part, Mixture):
        yield from (weight.matrix for weight in part.up + part.down)
    if isinstance(part, tuple):
        for field in part:
            yield from _matrices_in(field)


class Calibration:
    """Replaces the layers' `forward` in a shallow copy, so the model stays as it is."""

    def __init__(self, model: Any, names: list[str], bits: int) -> None:
        self._model_copy = shallow_copy(model)
        self._names = names
        self._bits = bits
        self._quantised: dict[str, QuantisedMatrix] = {}
        # Queries, keys and values have one input, and so one Hessian, as gate and up do.
        self._last_input: Tensor | None = None
        self._last_hessian: Hessian | None = None
        for path in dict.fromkeys(name.rpartition(".")[0] for name in names):
            module = self._model_copy.get_submodule(path)
            module.forward = partial(self._linear if isinstance(module, nn.Linear) else self._experts, path, module)

    def run(self, ids: Tensor, shows_progress: bool) -> dict[str, QuantisedMatrix]:
        self._bar = tqdm(total=len(self._names), desc="Rounding", unit="matrix", disable=not shows_progress)
        with self._bar:
            self._model_copy(input_ids=ids.repeat(2, 1), use_cache=False, logits_to_keep=1)
        for name in self._names:
            if name not in self._quantised:  # the model's code has used the weight without calling its module
                self._quantised[name] = quantise_matrix(self._model_copy.get_parameter(name), self._bits)
        return self._quantised

    def _linear(self, path: str, module: Any, x: Tensor) -> Tensor:
        name = f"{path}.weight"
        exact, lossy = x.float().flatten(0, -2).chunk(2)
        if name not in self._quantised:
            if x is not self._last_input:
                self._last_input, self._last_hessian = x, Hessian.of(lossy, exact)
            self._quantised[name] = quantise_matrix(module.weight, self._bits, self._last_hessian)
            self._bar.update()
        bias = None if module.bias is None else module.bias.float()
        exact_out = functional.linear(exact, module.weight.float(), bias).to(x.dtype)
        lossy_out = functional.linear(lossy, self._quantised[name].values(), bias).to(x.dtype)
        return torch.cat([exact_out, lossy_out]).view(*x.shape[:-1], -1)

    def _experts(self, path: str, module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """The two halves may choose different experts, so experts do not compensate for earlier layers' error."""
        exact, lossy = zip(x.chunk(2), chosen.chunk(2), weights.chunk(2), strict=True)
        return torch.cat(
            [self._routed(path, module, *exact, is_lossy=False), self._routed(path, module, *lossy, is_lossy=True)]
        )

    def _routed(self, path: str, module: Any, x: Tensor, chosen: Tensor, weights: Tensor, is_lossy: bool) -> Tensor:
        routes = [torch.where(chosen == expert) for expert in range(len(module.down_proj))]
        inner = self._stack(f"{path}.gate_up_proj", [x[tokens].float() for tokens, _ in routes], is_lossy)
        outputs = self._stack(f"{path}.down_proj", list(map(module._apply_gate, inner)), is_lossy)
        total = torch.zeros(x.shape)
        for (tokens, choices), output in zip(routes, outputs, strict=True):
            total.index_add_(0, tokens, output * weights[tokens, choices, None])
        return total.to(x.dtype)

    def _stack(self, name: str, inputs: list[Tensor], is_lossy: bool) -> list[Tensor]:
        """Each expert's outputs for its own inputs."""
        stack = self._model_copy.get_parameter(name)
        if not is_lossy or name not in self._names:
            return [x @ matrix.float().T for x, matrix in zip(inputs, stack, strict=True)]
        all_inputs = torch.cat(inputs)
        prior = all_inputs.T @ all_inputs * (_PRIOR_TOKENS / len(all_inputs))
        if name.endswith("down_proj"):  # each expert's inner dims have meanings of their own
            prior = prior.diagonal().mean() * torch.eye(len(prior))
        experts = [
            quantise_matrix(matrix, self._bits, Hessian.of(x, prior=prior))
            for x, matrix in zip(inputs, stack, strict=True)
        ]
        self._quantised[name] = QuantisedMatrix(
            codes=torch.stack([expert.codes for expert in experts]),
            scales=torch.stack([expert.scales for expert in experts]),
            bits=self._bits,
        )
        self._bar.update()
        return [x @ expert.values().T for x, expert in zip(inputs, experts, strict=True)]
