"""PEFT's wrappers, which the engine looks through to the model inside, and its choice of an adapter for each row."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.loaded import LoadedModel
from graphswitch.models.protocol import NO_ADAPTER, Adapter
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops import LowRank, RoutedLowRank
from graphswitch.ops.runtime.torch_internals import forward_pre_hooks

_NAMES_HOOK = "peft.tuners.lora.model", "_adapter_names_pre_forward_hook"
_NEED_THEIR_WRAPPER = ("XLORA", "POLY")  # it works out, for each call, how their layers mix the adapters


def unwrapped(model: Any) -> Any:
    """PEFT puts most adapters into the model's own layers. Prompt tuning lives in the wrapper, which is then kept."""
    is_peft = type(model).__module__.startswith("peft.") and hasattr(model, "get_base_model")
    return model.get_base_model() if is_peft and not model.active_peft_config.is_prompt_learning else model


def check_adapters(model: Any) -> None:
    """Refuse an adapter that would silently do nothing, or something else, if the model ran without PEFT's wrapper."""
    for name, config in getattr(model, "peft_config", {}).items():
        if getattr(config, "alora_invocation_tokens", None) or config.peft_type in _NEED_THEIR_WRAPPER:
            kind = "an activated LoRA" if config.peft_type == "LORA" else config.peft_type.value
            raise ValueError(
                f"the adapter {name!r} is {kind}, which only PEFT's generate can apply; call that under gs.inference"
            )


def adapters_by_row(model: nn.Module, loaded: LoadedModel, rows: int) -> list[Adapter]:
    """What `adapter_names` gives each row of the call that is under way."""
    if not loaded.has_routed_adapters:
        return [NO_ADAPTER] * rows
    names = next(filter(None, map(names_by_row, model.modules())), ())
    if len(names) != rows:
        raise Unsupported(f"adapter_names has {len(names)} entries for {rows} rows")
    return [Adapter(choice) for choice in map(choices_among(names).index, names)]


def choices_among(names: Sequence[str]) -> list[str]:
    """PEFT's `__base__` counts as an adapter that no layer has."""
    return sorted(set(names))


def names_in(hook: object) -> Sequence[str] | None:
    """During a call with `adapter_names`, PEFT hands them to each of its layers through a hook."""
    if type(hook) is not partial or (hook.func.__module__, getattr(hook.func, "__name__", "")) != _NAMES_HOOK:
        return None
    names: Sequence[str] = hook.keywords["adapter_names"]
    return names


def names_by_row(layer: nn.Module) -> Sequence[str] | None:
    return next(filter(None, map(names_in, reversed(forward_pre_hooks(layer).values()))), None)


def routed(adapter: LowRank, choice: int, choices: int) -> RoutedLowRank:
    """It acts only on the rows with that choice."""
    down, up, scale, column = adapter
    return RoutedLowRank(down, up, *_tables(len(down), scale, choice, choices, down.device), column)


@lru_cache(maxsize=4096)  # so that they keep their addresses, by which captures are found
def _tables(rank: int, scale: float, choice: int, choices: int, device: torch.device) -> tuple[Tensor, Tensor]:
    spans = [(0, rank if each == choice else 0) for each in range(choices)]
    with outside_inference_mode():
        return torch.tensor(spans, device=device), torch.full((choices,), scale, dtype=torch.float32, device=device)
