"""A user's file as text."""

import codecs
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

STANDARD_INPUT = Path("-")
_CHUNK_BYTES = 2**20
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),  # which begins as UTF-16's does
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


@contextmanager
def blaming(path: Path, number: int) -> Iterator[None]:
    """Put the file's name and the line's number before the message of an error in the block."""
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name_of(path)}, line {number}: {error}") from None


def text_in(data: bytes, path: Path, encoding: str | None) -> str:
    """With "\\n" for every line end. Without an encoding, it is UTF-8 or what its byte-order mark says."""
    name = name_of(path)
    marked = next((codec for marks, codec in _BYTE_ORDER_MARKS if data.startswith(marks)), None)
    codec = encoding or marked or "utf-8"
    try:
        if marked and not codecs.lookup(codec).name.startswith(marked):
            raise ValueError(f"{name} begins with the mark of {marked}, so it is not {codec}; leave out --encoding")
        text = data.decode(codec)
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}; use one such as utf-8, cp1251 or shift_jis") from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding if marked else codec, "replace")
        line = _with_unix_newlines(before).count("\n") + 1
        raise ValueError(
            f"{name}, line {line:,} is not {codec}; correct it, or name the file's --encoding, such as cp1252"
        ) from None
    if "\0" in text:
        raise ValueError(f"{name} is not a text file; save it as UTF-8, or name its --encoding")
    text = text.removeprefix("\ufeff").removesuffix("\x1a")  # the byte-order mark, and DOS's end of file
    return _with_unix_newlines(text.replace("\r\r\n", "\n"))


def _with_unix_newlines(text: str) -> str:
    return io.StringIO(text, newline=None).read()


def read_bytes(path: Path, max_bytes: int, content: str = "the prompts") -> bytes:
    too_large = ValueError(f"{name_of(path)} is over the limit of {max_bytes:,} bytes; give only a part of {content}")
    data = bytearray()
    try:
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file:
            if path != STANDARD_INPUT and path.stat().st_size > max_bytes:
                raise too_large
            while chunk := file.read(_CHUNK_BYTES):  # a pipe has no size
                data += chunk
                if len(data) > max_bytes:
                    raise too_large
    except OSError as error:
        raise ValueError(f"cannot read {content} in {name_of(path)}: {error.strerror}") from None
    return bytes(data)
