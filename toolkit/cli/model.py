"""The model that a command names, and the options that say how to load it."""

import os
from contextlib import suppress
from typing import Annotated, Any

import typer
from transformers.utils import logging

from graphswitch.checkpoints.loading import chosen_device, chosen_dtype, load_model, load_tokenizer
from graphswitch.frontend.prompts import LONGEST_CONTEXT
from graphswitch.models.reading import Unsupported
from graphswitch.models.registry import described

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Model = Annotated[str, typer.Option(help="A Hugging Face name, or a folder.")]
Device = Annotated[str | None, typer.Option(help="cpu or cuda; by default the GPU, if it can be used.")]
Dtype = Annotated[str | None, typer.Option(help="bfloat16, float16 or float32; by default the checkpoint's.")]
Quantize = Annotated[str | None, typer.Option(help="int8 or int4: run on a rounded copy of the weights.")]
QuantizeCache = Annotated[str | None, typer.Option(help="int8: keep keys and values in 8 bits.")]


def quiet_unless_watched() -> None:
    if not os.isatty(2):
        logging.disable_progress_bar()


def load_network(name: str, device: str | None, dtype: str | None) -> Any:
    quiet_unless_watched()
    device = chosen_device(device)
    return load_model(name, chosen_dtype(dtype)).to(device)


def load(name: str, device: str | None, dtype: str | None) -> tuple[Any, Any]:
    network, tokenizer = load_network(name, device, dtype), load_tokenizer(name)
    if tokenizer is None:
        raise ValueError(f"{name} has no tokenizer; save one there")
    return network, tokenizer


def context_of(network: Any) -> int:
    with suppress(Unsupported):
        return described(network).context or LONGEST_CONTEXT
    return getattr(network.config, "max_position_embeddings", None) or LONGEST_CONTEXT


def as_chat(tokenizer: Any, text: str, raw: bool = False) -> Any:
    """A chat model takes text as the user's message."""
    return text if raw or getattr(tokenizer, "chat_template", None) is None else [{"role": "user", "content": text}]


def encode(tokenizer: Any, text: str, raw: bool = False) -> Any:
    if isinstance(prompt := as_chat(tokenizer, text, raw), str):
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False, verbose=False)
    return tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt", return_dict=True)
