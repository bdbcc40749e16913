"""PEFT's wrappers, which the engine looks through to the model inside."""

from typing import Any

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
