"""What stock transformers makes of the same tokens: in float32, and in the model's own dtype."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import DynamicCache

from graphswitch.adapter.paged_cache import cache_argument
from graphswitch.switch.scopes import mode


class Numbers(NamedTuple):
    """One row of one `generate` call, on the CPU."""

    logits: Tensor  # [steps, vocab]
    cached: Tensor  # [layers, tokens, keys and values]: a view of every layer that needs no hook in a capture


def run_stock(
    model: nn.Module, tokens: list[int], steps: int, dtype: torch.dtype | None, is_stretched: bool
) -> Numbers:
    """A row's prompt and all but the last of its output, in a wider dtype if one is given.

    That is one forward pass, except under dynamic RoPE, where the result depends on how the tokens came.
    """
    ids = torch.tensor([tokens[:-1]], device=next(model.parameters()).device)
    chunks = ids.split([len(tokens) - steps, *[1] * (steps - 1)], dim=1) if is_stretched else [ids]
    cache: Any = DynamicCache()  # without the config, so that sliding layers keep everything
    options: dict[str, Any] = {cache_argument(model): cache}
    options |= {"use_cache": True, "logits_to_keep": 1 if is_stretched else steps, "return_dict": True}
    with mode("stock"), torch.no_grad(), nullcontext() if dtype is None else Widened(dtype):
        if is_stretched:
            model(ids[:, :1], use_cache=False)  # after which it has forgotten any longer call
        logits = torch.cat([model(chunk, **options).logits[0] for chunk in chunks])
    return Numbers(logits.float().cpu(), torch.stack([by_token(layer.keys, layer.values) for layer in cache.layers]))


def by_token(keys: Any, values: Any) -> Tensor:
    """Keys and values of [1, heads, tokens, dims] each, side by side as [tokens, both]."""
    return torch.cat([part[0].transpose(0, 1).flatten(1) for part in (keys, values)], dim=1).cpu()


class Widened(TorchFunctionMode):
    """Widens each weight as it is used, so the model is neither changed nor held twice."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "__get__":
            result = func(*args)
            return self._dtype if isinstance(result, torch.dtype) and result.is_floating_point else result
        args, kwargs = tree_map_only(nn.Parameter, lambda weight: weight.to(self._dtype), (args, kwargs or {}))
        if func is torch._grouped_mm and self._dtype == torch.float64:  # which it does not take
            return _by_expert(*args, **kwargs)
        return func(*args, **kwargs)


def _by_expert(x: Tensor, matrices: Tensor, offs: Tensor, **_: Any) -> Tensor:
    groups = x.tensor_split(offs[:-1].tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, matrices, strict=True)])
