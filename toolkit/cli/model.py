"""The model that a command names."""

import os
from contextlib import suppress
from typing import Any

from transformers import logging

from graphswitch.checkpoints.loading import chosen_device, chosen_dtype, load_model, load_text_encoder, load_tokenizer
from graphswitch.engine import prompts
from graphswitch.engine.chat.prompt import chat_prompt
from graphswitch.engine.prompts import MAX_CONTEXT_LENGTH
from graphswitch.models.inspection.registry import described
from graphswitch.models.unsupported import Unsupported
from graphswitch.switch.telechat2 import TeleChat2ForCausalLM


def quiet_unless_watched() -> None:
    """Hide transformers' progress bars unless standard error is a terminal."""
    if not os.isatty(2):
        logging.disable_progress_bar()


def load_network(name: str, device: str | None, dtype: str | None, is_encoder: bool = False) -> Any:
    quiet_unless_watched()
    device = chosen_device(device)
    if is_encoder:
        return load_text_encoder(name, chosen_dtype(dtype)).to(device)
    return load_model(name, chosen_dtype(dtype), telechat=TeleChat2ForCausalLM).to(device)


def load(name: str, device: str | None, dtype: str | None, is_encoder: bool = False) -> tuple[Any, Any]:
    network, tokenizer = load_network(name, device, dtype, is_encoder), load_tokenizer(name)
    if tokenizer is None:
        raise ValueError(f"{name} has no tokenizer; save one there")
    return network, tokenizer


def context_of(network: Any) -> int:
    with suppress(Unsupported):
        return described(network).context or MAX_CONTEXT_LENGTH
    return getattr(network.config.get_text_config(), "max_position_embeddings", None) or MAX_CONTEXT_LENGTH


def as_chat(tokenizer: Any, prompt: Any, raw: bool = False, system: str | None = None) -> Any:
    """A chat model takes text as the user's message. Messages that have a system message keep theirs."""
    if isinstance(prompt, str) and not raw and getattr(tokenizer, "chat_template", None) is not None:
        prompt = [{"role": "user", "content": prompt}]
    if system is None:
        return prompt
    if not isinstance(prompt[0], dict):
        raise ValueError("--system needs a model with a chat template, and a prompt that is not token ids")
    if prompt[0].get("role") in ("system", "developer"):
        return prompt
    return [{"role": "system", "content": system}, *prompt]


def encode(
    encoder: prompts.PrivateTokenizer, text: str, context: int, raw: bool = False, system: str | None = None
) -> tuple[list[int], tuple[int, ...] | None]:
    """The ids that the engine would give this prompt, and for a chat those that end the model's turn."""
    prompt = as_chat(encoder.shared, text, raw, system)
    turn_end_ids = None
    if prompts.is_conversation(prompt):
        prompt, _, template, _ = chat_prompt(encoder, prompt, context, get_processor=lambda: None)
        turn_end_ids = template.end_ids(len(encoder.shared))
    return prompts.encode(prompt, encoder, context), turn_end_ids
