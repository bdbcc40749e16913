"""A result as it is stored, in an output file or in its journal, and why one may not be read back."""

import json
from contextlib import suppress
from typing import IO, Any

Record = dict[str, Any]
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # as Python's splitlines sees them


class Torn(Exception):
    """The rest of the file is what a kill or a crash has left."""


class NotOurs(ValueError):
    """The message is to follow the file's name."""


def append_json(file: IO[bytes], value: Any) -> None:
    file.write(json.dumps(value, ensure_ascii=False).translate(_LINE_BREAKS).encode(errors="backslashreplace") + b"\n")
    file.flush()


def json_or_none(text: bytes) -> Any:
    with suppress(ValueError):
        return json.loads(text)
