"""Which model a name holds, judged by its files."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from xxhash import xxh3_128

from graphswitch.models import internals

from .files import weight_files
from .gguf.parts import parts_of
from .loading import base_of, gguf_file

# Stored fingerprints depend on these lists. Only files that loading downloads are in them.
_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "adapter_config.json",
)
_ALTERNATIVES = (
    ("model.safetensors", "pytorch_model.bin"),
    ("adapter_model.safetensors", "adapter_model.bin"),
    ("tokenizer.json", "tokenizer.model", "vocab.json"),
)


def model_digest(name: str | os.PathLike[str]) -> str:
    """A hash of the contents of a loaded model's files. A copy of the model in another place has the same hash."""
    whole = xxh3_128()
    for path in _files(name):
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, xxh3_128).digest())
    return whole.hexdigest()


@contextmanager
def refusing_changes(name: object) -> Iterator[None]:
    """Raise if a folder or file is written to while the block loads it, since that could mix two checkpoints."""
    before = _sizes_and_times(name)
    yield
    if _sizes_and_times(name) != before:
        raise ValueError(f"cannot load the model {str(name)!r} (its files changed meanwhile); try again")


def _sizes_and_times(name: object) -> list[tuple[int, int]]:
    if not isinstance(name, str | os.PathLike) or not (path := Path(name)).exists():
        return []
    files = [file for pattern in ("*.safetensors", "*.bin", *_SETTINGS) for file in sorted(path.glob(pattern))]
    return [(each.stat().st_size, each.stat().st_mtime_ns) for each in (*files, path) if each.is_file()]


def _files(name: str | os.PathLike[str]) -> list[Path]:
    if (path := gguf_file(name)) is not None:
        return parts_of(path)
    base, _ = base_of(name)
    folders = [_folder(base, "config.json")]
    if base != name:
        folders.append(_folder(name, "adapter_config.json"))
    files = []
    for folder in folders:
        files += [folder / file for file in _SETTINGS if (folder / file).is_file()]
        for alternatives in _ALTERNATIVES:
            for file in alternatives:
                if found := weight_files(folder, file):
                    files += found
                    break
    return files


def _folder(name: str | os.PathLike[str], file: str) -> Path:
    return Path(internals.cached_file(name, file, local_files_only=True)).parent
