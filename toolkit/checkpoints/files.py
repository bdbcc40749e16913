"""The files of a checkpoint, in a folder or a Hugging Face repository."""

import json
import os
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from graphswitch.models import internals

_HUB_CACHE_SECONDS = 30
WEIGHTS_FILE = "model.safetensors"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
)
SIDE_FILES = (
    "config.json",
    "generation_config.json",
    *TOKENIZER_FILES,
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
"""What transformers saves beside a model's weights, as glob patterns."""


def optional_file(name: str | os.PathLike[str], file: str) -> str | None:
    """The path of a file in a folder or a Hugging Face repository, or None if that has no such file."""
    return _look_up(_cached_file, name, file)


def adapter_config_file(name: str | os.PathLike[str]) -> str | None:
    return _look_up(internals.find_adapter_config_file, name)


def _look_up(find: Callable[..., str | None], name: str | os.PathLike[str], *args: str) -> str | None:
    """Opening a model asks for some files again and again, so the Hub's answers are kept for a moment."""
    if Path(name).exists():
        return find(str(name), *args)
    return _look_up_on_hub(time.monotonic() // _HUB_CACHE_SECONDS, find, str(name), *args)


@lru_cache(32)
def _look_up_on_hub(period: float, find: Callable[..., str | None], *args: str) -> str | None:
    """`period` is only part of the cache's key, by which answers expire."""
    return find(*args)


def _cached_file(name: str, file: str) -> str | None:
    path: str | None = internals.cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return path


def weight_files(name: str | os.PathLike[str], whole: str = WEIGHTS_FILE) -> list[Path]:
    """The file of that name, or else the shards that its index lists. Empty if there is neither."""
    if path := optional_file(name, whole):
        return [Path(path)]
    if not (index := optional_file(name, f"{whole}.index.json")):
        return []
    return [Path(internals.cached_file(name, shard)) for shard in shards_in(index)]


def shards_in(index: str) -> list[str]:
    """The names of the files that the index at that path lists."""
    return sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
