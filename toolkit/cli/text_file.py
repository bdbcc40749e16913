"""A user's file as text."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path

import typer

STANDARD_INPUT = Path("-")
_CHUNK = 2**20
_ASSUMED = "windows-1252"


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


@contextmanager
def blaming(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name_of(path)}, line {number}: {error}") from None


def read_text(path: Path, encoding: str | None, most_bytes: int, content: str = "the prompts") -> str:
    """With "\\n" for every line end. Without an encoding, it is Unicode, or else assumed to be Windows-1252."""
    data, name = _read(path, most_bytes, content), name_of(path)
    try:
        text = _unmarked(data, name) if encoding is None else data.decode(encoding)
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}; use one such as utf-8, cp1251 or shift_jis") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}, line {line:,} is not {encoding}; name another --encoding") from None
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


def _unmarked(data: bytes, name: str) -> str:
    from bs4.dammit import UnicodeDammit

    found = UnicodeDammit(data, user_encodings=["utf-8", _ASSUMED])
    encoding = found.original_encoding or "utf-8"
    is_spoilt = found.contains_replacement_characters or not encoding.startswith(("utf-", _ASSUMED))
    if is_spoilt and found.unicode_markup:
        raise ValueError(f"{name} is neither Unicode nor Windows-1252; save it as UTF-8, or name its --encoding")
    if encoding == _ASSUMED and b"\0" not in data:
        typer.echo(
            f"{name} is not Unicode, so Windows-1252 was assumed; if that is wrong, name its --encoding", err=True
        )
    return found.unicode_markup or ""
