"""Rounds a model in one pass of the calibration text, each layer as the text reaches it.

The batch has the text twice. Its first half goes through the original weights, and its second through the rounded ones.
So a layer is fitted to give the original's outputs from the inputs that it will really get.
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

from .rounding import Hessian, Rounded, rounded

_PRIOR_TOKENS = 64  # how much the inputs of all experts count for in each one's, which may have had none of its own


def chosen_weights(model: nn.Module, decoder: Decoder) -> tuple[list[str], list[str]]:
    """The names of the layers' matrices, and of the embeddings and the output layer. Each must have whole groups."""

    def names(part: Any) -> list[str]:
        memory = {tensor.untyped_storage() for tensor in _matrices_in(part)}
        weights = model.named_parameters(remove_duplicate=False)
        return [name for name, w in weights if w.untyped_storage() in memory and w.shape[-1] % GROUP == 0]

    return names(decoder.layers), names(decoder._replace(layers=()))


def _matrices_in(part: Any) -> Iterator[Tensor]:
    if isinstance(part, Embedding):
        yield from [part.table] if isinstance(part.table, Tensor) else []
    elif isinstance(part, tuple):
        weights = part.weights if isinstance(part, Linear) else part.up + part.down if isinstance(part, Mixture) else ()
        yield from (weight.matrix for weight in weights)
        yield from (matrix for each in part for matrix in _matrices_in(each))


class Calibration:
    """It works on a shallow copy, so the model stays as it is."""

    def __init__(self, model: Any, names: list[str], bits: int) -> None:
        self._model_copy, self._names, self._bits = shallow_copy(model), names, bits
        self._done: dict[str, Rounded] = {}
        self._last: tuple[Tensor, Hessian] | None = None  # queries, keys and values have one input, as gate and up do
        for owner in dict.fromkeys(name.rpartition(".")[0] for name in names):
            module = self._model_copy.get_submodule(owner)
            module.forward = partial(self._linear if isinstance(module, nn.Linear) else self._experts, owner, module)

    def run(self, ids: Tensor, shows_progress: bool) -> dict[str, Rounded]:
        with tqdm(total=len(self._names), desc="Rounding", unit="matrix", disable=not shows_progress) as self._bar:
            self._model_copy(input_ids=ids.repeat(2, 1), use_cache=False, logits_to_keep=1)
        for name in (name for name in self._names if name not in self._done):  # its own code took another way to it
            self._done[name] = rounded(self._model_copy.get_parameter(name), self._bits)
        return self._done

    def _linear(self, owner: str, module: Any, x: Tensor) -> Tensor:
        name, (exact, lossy) = f"{owner}.weight", x.float().flatten(0, -2).chunk(2)
        if name not in self._done:
            if self._last is None or self._last[0] is not x:
                self._last = x, Hessian.of(lossy, exact)
            self._done[name] = rounded(module.weight, self._bits, self._last[1])
            self._bar.update()
        bias, weights = None if module.bias is None else module.bias.float(), (module.weight, self._done[name].values())
        halves = (functional.linear(half, w.float(), bias) for half, w in zip((exact, lossy), weights, strict=True))
        return torch.cat([half.to(x.dtype) for half in halves]).view(*x.shape[:-1], -1)

    def _experts(self, owner: str, module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """The two halves may choose different experts, so nothing that is lost is made up for here."""
        halves = zip((False, True), x.chunk(2), chosen.chunk(2), weights.chunk(2), strict=True)
        return torch.cat([self._routed(owner, module, *half) for half in halves])

    def _routed(self, owner: str, module: Any, is_lossy: bool, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        routes = [torch.where(chosen == expert) for expert in range(len(module.down_proj))]
        inner = self._stack(f"{owner}.gate_up_proj", is_lossy, [x[tokens].float() for tokens, _ in routes])
        outputs = self._stack(f"{owner}.down_proj", is_lossy, list(map(module._apply_gate, inner)))
        total = torch.zeros(x.shape)
        for (tokens, choices), output in zip(routes, outputs, strict=True):
            total.index_add_(0, tokens, output * weights[tokens, choices, None])
        return total.to(x.dtype)

    def _stack(self, name: str, is_lossy: bool, inputs: list[Tensor]) -> list[Tensor]:
        """Each expert's outputs for its own inputs."""
        stack, every = self._model_copy.get_parameter(name), torch.cat(inputs)
        if not is_lossy or name not in self._names:
            return [x @ matrix.float().T for x, matrix in zip(inputs, stack, strict=True)]
        prior = every.T @ every * (_PRIOR_TOKENS / len(every))
        if name.endswith("down_proj"):  # each expert's inner dims have meanings of their own
            prior = prior.diagonal().mean() * torch.eye(len(prior))
        each = [rounded(w, self._bits, Hessian.of(x, prior=prior)) for x, w in zip(inputs, stack, strict=True)]
        self._done[name] = Rounded(
            torch.stack([r.codes for r in each]), torch.stack([r.scales for r in each]), self._bits
        )
        self._bar.update()
        return [x @ own.values().T for x, own in zip(inputs, each, strict=True)]
