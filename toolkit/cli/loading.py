"""Loads the model that a command names."""

import os
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from graphswitch.eager.cuda import missing_library


def chosen_device(name: str | None) -> str:
    """By default, the GPU if there is one and its kernels can be had."""
    if name is None:
        return "cuda" if torch.cuda.is_available() and not missing_library() else "cpu"
    known = ["cpu", *(["cuda"] * torch.cuda.is_available()), *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if name not in known:
        raise ValueError(f"there is no device {name!r} here; use one of {', '.join(known)}")
    return name


def load(name: str, dtype: str | None = None) -> tuple[Any, Any]:
    """The model and tokenizer of a hub name or a folder. Raises ValueError if there is none to be had."""
    if not os.isatty(2):
        logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=dtype or "auto", trust_remote_code=False
        )
        return model, tokenizer
    except Exception as error:  # the hub client, the parsers and safetensors each have errors of their own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ValueError(
            f"cannot load the model {name!r}; give a Hugging Face name or a folder that holds one ({cause})"
        ) from error
