"""The requests in an input file: a prompt on each line, or JSON Lines."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from difflib import get_close_matches
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from graphswitch.frontend.params import SamplingParams

from .prompts import read_lines

MOST_BYTES, MOST_LINES = 2**28, 1_000_000
_KINDS = {"prompt": (str, "text"), "messages": (dict, "a list of messages"), "input_ids": (int, "a list of token ids")}
_SETTINGS = [field.name for field in fields(SamplingParams) if field.name not in ("hidden_states", "logits_processors")]


class Line(NamedTuple):
    number: int
    prompt: Any
    params: SamplingParams
    labels: dict[str, Any]  # for its result to repeat
    digest: str


def read_requests(path: Path, defaults: SamplingParams) -> list[Line]:
    lines = read_lines(path, MOST_BYTES)
    if not 0 < len(lines) <= MOST_LINES:
        raise ValueError(f"{path} has {len(lines):,} prompts; give 1 to {MOST_LINES:,}, one on each line")
    first = next(iter(lines.values()))
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or (
        first.startswith("{") and any(f'"{kind}"' in first for kind in _KINDS)
    )
    requests = []
    for index, (number, text) in enumerate(lines.items()):
        with blaming(path, number):
            record: dict[str, Any] = _parsed(text) if is_json else {"prompt": text}
            digest = blake2b(json.dumps(record, sort_keys=True).encode(), digest_size=8).hexdigest()
            prompt, labels = _take_prompt(record), {"id": record.pop("id")} if "id" in record else {}
            if defaults.seed is not None:
                record.setdefault("seed", (defaults.seed + index) % 2**64)
            requests.append(Line(number, prompt, _params(record, defaults), labels, digest))
    return requests


@contextmanager
def blaming(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{path}, line {number}: {error}") from None


def _parsed(text: str) -> dict[str, Any]:
    """Tables with gaps are saved with null for those, and with whole numbers as 16.0."""
    try:
        record = json.loads(text, parse_float=lambda digits: int(x) if (x := float(digits)).is_integer() else x)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, column {error.colno}); put one whole object on each line") from None
    if not isinstance(record, dict):
        raise ValueError('not a JSON object; put one on each line, such as {"prompt": "Hello"}')
    return {key: value for key, value in record.items() if value is not None}


def _take_prompt(record: dict[str, Any]) -> Any:
    if len(given := [kind for kind in _KINDS if kind in record]) != 1:
        raise ValueError(f"give exactly one of {', '.join(_KINDS)}; it has {' and '.join(given) or 'none'}")
    prompt, (element, description) = record.pop(given[0]), _KINDS[given[0]]
    if type(prompt) is not (str if element is str else list) or any(type(x) is not element for x in prompt[:]):
        raise TypeError(f"{given[0]} must be {description}")
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise ValueError(f"{given[0]} is empty")
    return prompt


def _params(settings: dict[str, Any], defaults: SamplingParams) -> SamplingParams:
    for key in settings:
        if key not in _SETTINGS:
            close = get_close_matches(key[:100], _SETTINGS, 1)
            advice = f"did you mean {close[0]!r}?" if close else "remove it, or put it under 'id'"
            raise ValueError(f"unknown setting {key[:100]!r}; {advice}")
    return replace(defaults, **settings) if settings else defaults
