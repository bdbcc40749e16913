"""What stock transformers makes of the same tokens: in float32, and in the model's own dtype."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from graphswitch.switch.scopes import mode


class Numbers(NamedTuple):
    """One row of one `generate` call, on the CPU."""

    logits: Tensor  # [steps, vocab]
    cached: Tensor  # [layers, tokens, keys and values]: a view of every layer that needs no hook in a capture


def run_stock(model: nn.Module, tokens: list[int], steps: int, dtype: torch.dtype | None) -> Numbers:
    """One forward pass over a row's prompt and all but the last of its output, in a wider dtype if one is given."""
    ids = torch.tensor([tokens[:-1]], device=next(model.parameters()).device)
    with mode("stock"), torch.no_grad(), nullcontext() if dtype is None else _Widened(dtype):
        output = model(ids, attention_mask=torch.ones_like(ids), use_cache=True, logits_to_keep=steps, return_dict=True)
    cache = output["cache" if "cache" in output else "past_key_values"]
    cached = [by_token(layer.keys[0], layer.values[0]) for layer in cache.layers]
    return Numbers(output.logits[0].float().cpu(), torch.stack(cached))


def by_token(keys: Tensor, values: Tensor) -> Tensor:
    """From [kv_heads, tokens, head_dim] each."""
    return torch.cat([keys, values]).transpose(0, 1).flatten(1).cpu()


class _Widened(TorchFunctionMode):
    """Widens each weight as it is used, so the model is neither changed nor held twice."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "__get__":
            result = func(*args)
            return self._dtype if isinstance(result, torch.dtype) and result.is_floating_point else result
        args, kwargs = tree_map_only(nn.Parameter, lambda weight: weight.to(self._dtype), (args, kwargs or {}))
        return func(*args, **kwargs)
