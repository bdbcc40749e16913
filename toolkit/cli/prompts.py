"""The lines of a text file, and the prompts for `graphswitch verify`."""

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
_LINE_END = re.compile(r"\r*\n|\r")


def read_prompts(path: Path) -> list[str]:
    prompts = list(read_lines(path, MOST_BYTES).values())
    if not 0 < len(prompts) <= MOST_PROMPTS:
        raise ValueError(f"{path} has {len(prompts):,} prompts; give 1 to {MOST_PROMPTS}, one on each line")
    return prompts


def read_lines(path: Path, most_bytes: int) -> dict[int, str]:
    """Those that are not blank, stripped, by number. UTF-8, UTF-16 with its mark, or else Windows-1252."""
    try:
        with path.open("rb") as file:
            data = None if path.stat().st_size > most_bytes else file.read(most_bytes + 1)
    except OSError as error:
        raise ValueError(f"cannot read the prompts in {path}: {error.strerror}") from None
    if data is None or len(data) > most_bytes:
        raise ValueError(f"{path} is over the limit of {most_bytes:,} bytes; give fewer or shorter prompts")
    encoding = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and data.decode(errors="ignore").isascii():  # no character at all is in UTF-8's form
        encoding = "cp1252"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(_LINE_END.split(data[: error.start].decode(encoding, "ignore")))
        raise ValueError(f"{path} is not a text file: line {line:,} is not {encoding}; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not a text file; save it as UTF-8, with one prompt on each line")
    lines = (line.lstrip("\ufeff").strip() for line in _LINE_END.split(text.removesuffix("\x1a")))
    return {number: line for number, line in enumerate(lines, 1) if line}
