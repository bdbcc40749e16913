"""Which files a GGUF model has. This is cheap to import, unlike the gguf package."""

import re
from pathlib import Path

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")


def is_gguf(path: Path) -> bool:
    """By its content, since Ollama names its files by their hashes."""
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def part_names(name: str) -> list[str]:
    """Those of all the parts, given any one's, as llama-gguf-split makes them."""
    if (part := _PART.fullmatch(name)) is None:
        return [name]
    return [f"{part['stem']}-{index + 1:05}-of-{part['count']}.gguf" for index in range(int(part["count"]))] or [name]


def parts_of(path: Path) -> list[Path]:
    return [path.with_name(name) for name in part_names(path.name)]
