"""What stock transformers makes of the same tokens: in float32, and in the model's own dtype."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

from graphswitch.graphs.interrupts import holding_ctrl_c
from graphswitch.models.internals import DynamicLayer
from graphswitch.ops.runtime.torch_internals import grouped_mm, tree_map_only
from graphswitch.switch.decoder.paged_cache import CACHE_NAMES, cache_argument
from graphswitch.switch.scopes import mode


class Numbers(NamedTuple):
    """One row of one `generate` call, on the CPU."""

    logits: Tensor  # [steps, vocab]
    cached: Tensor  # [layers, tokens, keys and values]: a view of every layer that needs no hook in a capture


class Prompt(NamedTuple):
    """A row with images, which can be given to stock only with the rest of its call."""

    input_ids: Tensor
    mask: Tensor
    arguments: Mapping[str, Any]
    row: int


def run_stock(
    model: Any,
    tokens: list[int],
    steps: int,
    dtype: torch.dtype | None,
    *,
    is_scaled: bool,
    recomputes_past: int | None = None,
    prompt: Prompt | None = None,
) -> Numbers:
    """A row's prompt and all but the last of its output, in a wider dtype if one is given.

    That is one forward pass, except under a RoPE that changes with the length, where it matters how the tokens came.
    """
    ids = torch.tensor([tokens[:-1]], device=model.device)
    cache = _whole_cache(model)

    def logits_of(chunk: Tensor, kept: int, **options: Any) -> Tensor:
        options |= {cache_argument(model): cache, "use_cache": True, "logits_to_keep": kept, "return_dict": True}
        logits: Tensor = model(chunk, **options).logits
        return logits

    with holding_ctrl_c(), mode("stock"), torch.no_grad(), nullcontext() if dtype is None else Widened(dtype):
        if prompt is not None:
            logits, columns = _after_images(prompt, tokens[len(tokens) - steps : -1], logits_of)
        elif is_scaled:
            model(ids[:, :1], use_cache=False)  # resets the RoPE, which remembers the longest call
            logits = []
            for end in range(len(tokens) - steps, len(tokens)):
                if end - 1 == recomputes_past:
                    cache = _whole_cache(model)
                logits.append(logits_of(ids[:, int(cache.get_seq_length()) : end], 1)[0])
        else:
            positions = torch.arange(ids.shape[1], device=ids.device)[None]
            logits = [logits_of(ids, steps, position_ids=positions)[0]]
    held = [[] if getattr(layer, "keys", None) is None else [layer.keys, layer.values] for layer in cache.layers]
    # Older transformers' cache lacks the layers that share another's keys.
    held += [[]] * (model.config.get_text_config().num_hidden_layers - len(held))
    if prompt is not None:
        held = [[part[prompt.row, None, :, columns] for part in parts] for parts in held]
    return Numbers(torch.cat(logits).float().cpu(), by_layer(held))


def _after_images(prompt: Prompt, output: list[int], logits_of: Callable[..., Tensor]) -> tuple[list[Tensor], Tensor]:
    """The row's logits, and which columns of the cache are its tokens. Every row of the call is fed its output."""
    ids, mask, arguments, row = prompt
    given = {name: value for name, value in arguments.items() if name not in (*CACHE_NAMES, "tokenizer")}
    logits = [logits_of(ids, 1, **given)[row]]
    if output:
        mask = torch.cat([mask, mask.new_ones(len(ids), len(output))], dim=1)
        positions = given["position_ids"][..., -1:] + 1 + torch.arange(len(output), device=ids.device)
        rest = ids.new_tensor(output).expand(len(ids), -1)
        logits.append(logits_of(rest, len(output), attention_mask=mask.long(), position_ids=positions)[row])
    return logits, mask[row]


def _whole_cache(model: Any) -> Any:
    """A cache whose sliding-window layers keep every token."""
    cache: Any = DynamicCache(config=model.config)
    cache.layers = [DynamicLayer() if getattr(layer, "is_sliding", False) else layer for layer in cache.layers]
    return cache


def by_layer(layers: Sequence[Sequence[Tensor]]) -> Tensor:
    """From each layer's keys and values [1, heads, tokens, dims], if it has any. The narrower are padded with zeros."""
    rows = {  # each [tokens, keys and values]
        layer: torch.cat([part[0].transpose(0, 1).flatten(1) for part in parts], dim=1).cpu()
        for layer, parts in enumerate(layers)
        if parts
    }
    widest = max(rows.values(), key=Tensor.numel, default=torch.zeros(0, 1))
    padded = [torch.zeros_like(widest)] * len(layers)
    for layer, row in rows.items():
        padded[layer] = functional.pad(row, (0, widest.shape[1] - row.shape[1]))
    return torch.stack(padded)


def forked_rng() -> AbstractContextManager[None]:
    """Restores the random state when the block ends, on the GPUs too if CUDA is in use."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return torch.random.fork_rng(gpus)


class Widened(TorchFunctionMode):
    """Widens each weight as it is used, so the model is neither changed nor held twice."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "__get__":  # an attribute: code that reads a dtype is told the wider one
            result = func(*args)
            is_float = isinstance(result, torch.dtype) and result.is_floating_point
            is_chosen = result is torch.float32 and not isinstance(args[0], nn.Parameter)  # by the model's own code
            return self._dtype if is_float and not is_chosen else result
        args, kwargs = tree_map_only(nn.Parameter, lambda weight: weight.to(self._dtype), (args, kwargs or {}))
        if func is grouped_mm and self._dtype == torch.float64:  # it takes no float64
            return _grouped_mm_by_expert(*args, **kwargs)
        return func(*args, **kwargs)


def _grouped_mm_by_expert(x: Tensor, matrices: Tensor, offs: Tensor, **_: Any) -> Tensor:
    groups = x.tensor_split(offs[:-1].tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, matrices, strict=True)])
