"""A checkpoint that lies in another revision of a repository, or in one of its folders."""

import os
from pathlib import Path
from typing import Any

from graphswitch.models import internals

from .files import SIDE_FILES, WEIGHTS_FILE, shards_in
from .loading import gguf_file, loading

_MORE_FILES = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "quantize_config.json",
    "quant_config.json",
    "chat_template.json",
    "modules.json",
)


def resolved(name: Any, revision: str | None, subfolder: str | None) -> Any:
    """With either of these, the path of that checkpoint's own folder or file, which is downloaded if need be."""
    if revision is None and subfolder is None:
        return name
    for label, value in {"revision": revision, "subfolder": subfolder}.items():
        if value is not None and not (isinstance(value, str) and value):
            raise ValueError(f"{label} must be a string that is not empty, but is {value!r}")
    if not isinstance(name, str | os.PathLike):
        raise ValueError("revision and subfolder are for a model given by name")
    if Path(name).exists():
        if revision is not None:
            raise ValueError(f"revision is for a Hugging Face name, but {name} is on this machine")
        if not Path(name, subfolder or "").is_dir():
            raise ValueError(f"{name} has no folder {subfolder}")
        return str(Path(name, subfolder or ""))
    with loading(name):
        if not str(name).lower().endswith(".gguf"):
            return _download(str(name), revision, subfolder or "")
        if subfolder is not None:
            raise ValueError("a GGUF file's folder is part of its name, as in OWNER/REPO/FOLDER/FILE.gguf")
        return str(gguf_file(name, revision))


def _download(name: str, revision: str | None, subfolder: str) -> str:
    """Only what opening may read, since a repository often has its weights in several formats."""

    def fetch(file: str, is_needed: bool = False) -> str | None:
        path: str | None = internals.cached_file(
            name, file, revision=revision, subfolder=subfolder, _raise_exceptions_for_missing_entries=is_needed
        )
        return path

    found = {file: fetch(file) for file in (*SIDE_FILES, *_MORE_FILES) if "*" not in file}
    if not (config := found["config.json"] or found["adapter_config.json"]):
        raise ValueError(f"it has no {Path(subfolder, 'config.json')} at the revision {revision or 'main'}")
    for template in internals.list_repo_templates(name, local_files_only=False, revision=revision):
        fetch(f"additional_chat_templates/{template.removesuffix('.jinja')}.jinja")
    for whole in (WEIGHTS_FILE, "pytorch_model.bin"):
        if fetch(whole):
            break
        if index := fetch(f"{whole}.index.json"):
            for shard in shards_in(index):
                fetch(shard, is_needed=True)
            break
    return str(Path(config).parent)
