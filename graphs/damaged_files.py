"""A killed compiler or a full disk can truncate a file in Inductor's cache, which Inductor would never replace."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from graphswitch.ops.runtime import torch_internals

_ELF64 = struct.Struct("=4s36xQ10xHH")  # the magic, and the section table's offset, entry size and count
_KEY = re.compile(r"\bc[a-z2-7]{51}\b")  # a hash, which names a file
_removed: set[Path] = set()


@contextmanager
def refusing_truncated_libraries() -> Iterator[None]:
    """Loading a truncated library would kill the process, with SIGBUS."""
    load = torch_internals.load_library

    def load_if_whole(path: str, key: str) -> Any:
        if _is_truncated(Path(path)):
            raise ImportError(f"{path} has been cut short")
        return load(path, key)

    with patch.object(torch_internals.CppPythonBindingsCodeCache, load.__name__, load_if_whole):
        yield


def _is_truncated(library: Path) -> bool:
    """A linker writes the section table last."""
    with library.open("rb") as file:
        header = file.read(_ELF64.size).ljust(_ELF64.size, b"\0")
    magic, offset, size, count = _ELF64.unpack(header)
    return bool(magic == b"\x7fELF" and offset + size * count > library.stat().st_size)


def remove_damaged_files(error: BaseException) -> bool:
    """Delete the cached files that an error names, each once at most. Says whether another try is worth making."""
    folder = Path(torch_internals.inductor_cache_dir())
    keys = set(_KEY.findall(str(error)))
    named = {path for key in keys for path in folder.glob(f"*/{key}.*") if path.suffix != ".lock"}
    new = named - _removed
    for path in new:
        path.unlink(missing_ok=True)
    _removed.update(new)
    if new:
        torch_internals.CppCodeCache.cache_clear()
        torch_internals.CppPythonBindingsCodeCache.cache_clear()
        torch_internals.PyCodeCache.cache_clear()
    return bool(new)
