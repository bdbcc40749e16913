"""A user's file as text."""

import codecs
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path

STANDARD_INPUT = Path("-")
_CHUNK = 2**20
_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),  # which begins as UTF-16's does
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


@contextmanager
def blaming(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name_of(path)}, line {number}: {error}") from None


def read_text(path: Path, encoding: str | None, most_bytes: int, content: str = "the prompts") -> str:
    """With "\\n" for every line end. Without an encoding, it is UTF-8 or what its byte-order mark says."""
    data, name = _read(path, most_bytes, content), name_of(path)
    marked = next((codec for marks, codec in _MARKS if data.startswith(marks)), None)
    codec = encoding or marked or "utf-8"
    try:
        if marked and not codecs.lookup(codec).name.startswith(marked):
            raise ValueError(f"{name} begins with the mark of {marked}, so it is not {codec}; leave out --encoding")
        text = data.decode(codec)
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}; use one such as utf-8, cp1251 or shift_jis") from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding if marked else codec, "replace")
        line = io.StringIO(before, None).read().count("\n") + 1
        raise ValueError(
            f"{name}, line {line:,} is not {codec}; correct it, or name the file's --encoding, such as cp1252"
        ) from None
    if "\0" in text:
        raise ValueError(f"{name} is not a text file; save it as UTF-8, or name its --encoding")
    return io.StringIO(text.removeprefix("\ufeff").removesuffix("\x1a").replace("\r\r\n", "\n"), None).read()


def _read(path: Path, most_bytes: int, content: str) -> bytes:
    try:
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file:
            is_large = path != STANDARD_INPUT and path.stat().st_size > most_bytes
            data = b"".join(islice(iter(lambda: file.read(_CHUNK), b""), 0 if is_large else most_bytes // _CHUNK + 1))
    except OSError as error:
        raise ValueError(f"cannot read {content} in {name_of(path)}: {error.strerror}") from None
    if is_large or len(data) > most_bytes:
        raise ValueError(f"{name_of(path)} is over the limit of {most_bytes:,} bytes; give only a part of {content}")
    return data
