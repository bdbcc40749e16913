"""Prompts for `graphswitch verify`: the built-in ones, or a file's."""

import codecs
import re
from pathlib import Path

BUILT_IN = [
    "Why is the sky blue?",
    "Write a Python function that returns the n-th Fibonacci number, and explain how long it takes to run.",
    "Translate into English: ¿Dónde está la estación?",
]
MOST_PROMPTS, MOST_BYTES = 64, 2**20
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read_prompts(path: Path) -> list[str]:
    """One on each line, leaving out blank lines. UTF-8, UTF-16 with its mark, or else Windows-1252."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the prompts in {path}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise ValueError(f"{path} is over the limit of {MOST_BYTES:,} bytes; give fewer or shorter prompts")
    text = _decoded(data)
    if text is None or "\0" in text:
        raise ValueError(f"{path} is not a text file; save it as UTF-8, with one prompt on each line")
    prompts = [line.strip() for line in re.split(r"[\r\n]+", text.removesuffix("\x1a")) if line.strip()]
    if not 0 < len(prompts) <= MOST_PROMPTS:
        raise ValueError(f"{path} has {len(prompts):,} prompts; give 1 to {MOST_PROMPTS}, one on each line")
    return prompts


def _decoded(data: bytes) -> str | None:
    marked = [encoding for mark, encoding in _MARKS.items() if data.startswith(mark)]
    for encoding in marked[:1] or ("utf-8-sig", "cp1252"):
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    return None
