"""A chat template that the user names, in place of the checkpoint's."""

import copy
import os
from pathlib import Path
from typing import Any

from .loading import gguf_file, load_tokenizer

_MAX_BYTES = 2**20


def with_chat_template(owner: Any, source: str | None) -> Any:
    """A copy of a tokenizer or a processor that has this template. The user's own is left as it is."""
    if owner is None or source is None:
        return owner
    owner = copy.copy(owner)
    owner.chat_template = source
    return owner


def find_chat_template(given: Any, tokenizer: Any) -> str | None:
    """`given` is Jinja text, a file of it, the name of one of the tokenizer's templates, or a model that has one."""
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"chat_template must be a template's text, its file or a name, not {type(given).__name__}")
    if tokenizer is None:
        raise ValueError("chat_template needs a tokenizer; give the engine one")
    if isinstance(given, str) and _is_jinja(given):
        return given
    if isinstance(own := tokenizer.chat_template, dict) and given in own:
        return str(own[given])
    if Path(given).is_file() and gguf_file(given) is None:
        return _read(Path(given))
    try:
        other = load_tokenizer(given)
    except ValueError as error:
        raise ValueError(f"the chat template {str(given)!r} is neither a file nor a model: {error}") from None
    if other is None or other.chat_template is None:
        raise ValueError(f"{given} has no chat template")
    return str(other.get_chat_template())


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read(path: Path) -> str:
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} has over {_MAX_BYTES:,} bytes, which is too many for a chat template")
    try:
        source = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8; save it so") from None
    if path.suffix == ".json" or not _is_jinja(source):
        raise ValueError(f"{path} is not a Jinja template; name a .jinja file, or the folder of a model")
    return source
