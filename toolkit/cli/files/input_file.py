"""The requests in an input file: a prompt on each line, JSON Lines, or a table."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import fields
from difflib import get_close_matches
from functools import cache
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from graphswitch.engine.params import SamplingParams

from .table import BadTable, Entry, read_table
from .template import Template
from .text_file import STANDARD_INPUT, blaming, name_of, read_text

MAX_BYTES, MAX_LINES = 2**28, 1_000_000
MAX_VERIFIED, MAX_VERIFIED_BYTES = 64, 2**20
_RESULT_FIELDS = ("text", "token_ids", "finish_reason", "logprobs", "top_logprobs", "error", "fingerprint")
_TABLE_HEADER = re.compile(r'(?i)([^\n{]{0,4096}[,;\t|] *)?"?prompt"? *([,;\t|][^\n]*)?\n')
_KINDS = {"prompt": (str, "text"), "messages": (dict, "a list of messages"), "input_ids": (int, "a list of token ids")}
_SETTINGS = [
    field.name
    for field in fields(SamplingParams)
    if field.name not in ("hidden_states", "logits_processors", "prompt_logprobs")
]


class Line(NamedTuple):
    number: int
    prompt: Any
    params: SamplingParams
    labels: dict[str, Any]  # for its result to repeat
    digest: str


class InputOptions(NamedTuple):
    """The flags that say how a file of prompts is read."""

    encoding: str | None = None
    column: str | None = None
    template: Template | None = None
    system: str | None = None


def read_prompts(path: Path, encoding: str | None, column: str | None) -> list[str]:
    """For `graphswitch verify`."""
    entries, _ = _entries(path, InputOptions(encoding, column), MAX_VERIFIED_BYTES, MAX_VERIFIED)
    for number, text, _cells in entries:
        with blaming(path, number):
            _take_prompt({"prompt": text})
    return [text for _, text, _ in entries]


def read_requests(path: Path, flags: Mapping[str, Any], options: InputOptions) -> list[Line]:
    """`flags` are the sampling parameters that the command line gives. A line's own beat them."""
    entries, is_table = _entries(path, options, MAX_BYTES, MAX_LINES)
    first = entries[0].text.lstrip()
    is_json = not is_table and (
        path.suffix.lower() in (".jsonl", ".ndjson", ".json")
        or (first.startswith("{") and any(f'"{kind}"' in first for kind in _KINDS))
    )
    requests, size, shared = [], 0, cache(lambda: SamplingParams(**flags))
    for index, (number, text, cells) in enumerate(entries):
        with blaming(path, number):
            record: dict[str, Any] = _parsed(text.strip()) if is_json else {"prompt": text}
            given = dict(record)
            prompt, labels = _take_prompt(record), {"id": record.pop("id")} if "id" in record else _labels(cells)
            if options.template is not None:
                prompt = given["with template"] = _with_template(prompt, options.template, cells)
            size += len(str(prompt)) + len(options.system or "") + sum(map(len, cells))
            if size > MAX_BYTES and (options.template or options.system or cells):
                raise ValueError(f"by here the prompts and labels are over the limit of {MAX_BYTES:,} characters")
            given |= labels | ({} if options.system is None else {"with system": options.system})
            digest = blake2b(json.dumps(given, sort_keys=True).encode(), digest_size=8).hexdigest()
            if flags.get("seed") is not None:
                record.setdefault("seed", (flags["seed"] + index) % 2**64)
            requests.append(Line(number, prompt, _params(record, flags) if record else shared(), labels, digest))
    return requests


def _entries(path: Path, options: InputOptions, most_bytes: int, most: int) -> tuple[list[Entry], bool]:
    """Those that are not blank, and whether they come from a table."""
    text, name = read_text(path, options.encoding, most_bytes), name_of(path)
    is_table = options.column is not None or path.suffix.lower() in (".csv", ".tsv", ".tab")
    is_table = is_table or (path == STANDARD_INPUT and _TABLE_HEADER.match(text.lstrip()) is not None)
    try:
        entries = list(islice(read_table(text, options.column) if is_table else _lines(text), most + 1))
    except BadTable as error:
        raise ValueError(f"{name}{error}") from None
    if not 0 < len(entries) <= most:
        raise ValueError(
            f"{name} has {f'over {most:,}' if entries else 0} prompts; give 1 to {most:,}, one on each line"
        )
    return entries, is_table


def _lines(text: str) -> Iterator[Entry]:
    for number, line in enumerate(io.StringIO(text), 1):
        if (line := line.removeprefix("\ufeff").removesuffix("\n")).strip():  # joined files have a mark each
            yield Entry(number, line, {})


def _labels(cells: Mapping[str, str | None]) -> dict[str, Any]:
    """A column that is named as one of a result's fields gets a prefix."""
    labels = {}
    for name, cell in cells.items():
        key = "id" if name.casefold() == "id" else name
        while key in _RESULT_FIELDS or (key != name and key in cells):
            key = f"input_{key}"
        if cell is not None:
            labels[key] = cell
    return labels


def _with_template(prompt: Any, template: Template, cells: Mapping[str, str | None]) -> Any:
    if isinstance(prompt, str):
        return template.around(prompt, cells)
    if (
        not isinstance(last := prompt[-1], dict)
        or last.get("role") != "user"
        or not isinstance(last.get("content"), str)
    ):
        raise ValueError("--template needs a prompt, or messages that end with the user's text")
    return [*prompt[:-1], last | {"content": template.around(last["content"], cells)}]


def _parsed(text: str) -> dict[str, Any]:
    """Tables with gaps are saved with null for those, and with whole numbers as 16.0."""
    try:
        record = json.loads(text, parse_float=_number, object_pairs_hook=_each_key_once)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, column {error.colno}); put one whole object on each line") from None
    if not isinstance(record, dict):
        raise ValueError('not a JSON object; put one on each line, such as {"prompt": "Hello"}')
    return {key: value for key, value in record.items() if value is not None}


def _number(digits: str) -> float:
    """Past 2^53 a float is whole only because it has lost digits."""
    return int(value) if (value := float(digits)).is_integer() and abs(value) <= 2**53 else value


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{key[:100]!r} is given twice; give it once")
    return record


def _take_prompt(record: dict[str, Any]) -> Any:
    if len(given := [kind for kind in _KINDS if kind in record]) != 1:
        raise ValueError(f"give exactly one of {', '.join(_KINDS)}; it has {' and '.join(given) or 'none'}")
    prompt, (element, description) = record.pop(given[0]), _KINDS[given[0]]
    if type(prompt) is not (str if element is str else list) or any(type(x) is not element for x in prompt[:]):
        raise TypeError(f"{given[0]} must be {description}")
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise ValueError(f"{given[0]} is empty")
    return prompt


def _params(settings: dict[str, Any], flags: Mapping[str, Any]) -> SamplingParams:
    for key in settings:
        if key not in _SETTINGS:
            close = get_close_matches(key[:100], _SETTINGS, 1)
            advice = f"did you mean {close[0]!r}?" if close else "remove it, or put it under 'id'"
            raise ValueError(f"unknown setting {key[:100]!r}; {advice}")
    return SamplingParams(**{**flags, **settings})
