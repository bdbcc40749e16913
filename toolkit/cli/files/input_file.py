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
_PROMPT_KINDS = {
    "prompt": (str, "text"),
    "messages": (dict, "a list of messages"),
    "input_ids": (int, "a list of token ids"),
}
_SETTINGS = [
    field.name
    for field in fields(SamplingParams)
    if field.name not in ("hidden_states", "logits_processors", "prompt_logprobs", "adapter")
]


class Line(NamedTuple):
    number: int
    prompt: Any
    params: SamplingParams
    labels: dict[str, Any]  # its id, or its row's other cells, which its result repeats
    digest: str  # stored in journals, so how it is made must never change


class InputOptions(NamedTuple):
    """The flags that say how a file of prompts is read."""

    encoding: str | None = None
    column: str | None = None
    template: Template | None = None
    system: str | None = None


def read_prompts(path: Path, encoding: str | None, column: str | None) -> list[str]:
    """For `graphswitch verify`."""
    entries, _ = _entries(path, InputOptions(encoding, column), MAX_VERIFIED_BYTES, MAX_VERIFIED)
    for entry in entries:
        with blaming(path, entry.number):
            _take_prompt({"prompt": entry.text})
    return [entry.text for entry in entries]


def read_requests(path: Path, flags: Mapping[str, Any], options: InputOptions) -> list[Line]:
    """`flags` are the sampling parameters that the command line gives. A line's own override them."""
    entries, is_table = _entries(path, options, MAX_BYTES, MAX_LINES)
    is_json = not is_table and _is_json_lines(path, entries[0].text)
    shared_params = cache(lambda: SamplingParams(**flags))  # made only if some line has no settings of its own
    requests, size = [], 0
    for index, (number, text, cells) in enumerate(entries):
        with blaming(path, number):
            record: dict[str, Any] = _parsed(text.strip()) if is_json else {"prompt": text}
            hashed = dict(record)
            prompt = _take_prompt(record)
            labels = {"id": record.pop("id")} if "id" in record else _labels(cells)
            if options.template is not None:
                prompt = hashed["with template"] = _with_template(prompt, options.template, cells)
            size += len(str(prompt)) + len(options.system or "") + sum(map(len, cells))
            if size > MAX_BYTES and (options.template or options.system or cells):
                raise ValueError(f"by here the prompts and labels are over the limit of {MAX_BYTES:,} characters")
            hashed |= labels
            if options.system is not None:
                hashed["with system"] = options.system
            if flags.get("seed") is not None:
                record.setdefault("seed", (flags["seed"] + index) % 2**64)
            params = _params(record, flags) if record else shared_params()
            requests.append(Line(number, prompt, params, labels, digest_of(hashed, size=8)))
    return requests


def digest_of(value: Any, size: int) -> str:
    """A hash of `size` bytes, in hex, of a value that JSON can hold."""
    return blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=size).hexdigest()


def _is_json_lines(path: Path, first_line: str) -> bool:
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return True
    return first_line.lstrip().startswith("{") and any(f'"{kind}"' in first_line for kind in _PROMPT_KINDS)


def _entries(path: Path, options: InputOptions, max_bytes: int, max_entries: int) -> tuple[list[Entry], bool]:
    """The entries that are not blank, and whether they come from a table."""
    text, name = read_text(path, options.encoding, max_bytes), name_of(path)
    is_table = options.column is not None or path.suffix.lower() in (".csv", ".tsv", ".tab")
    is_table = is_table or (path == STANDARD_INPUT and _TABLE_HEADER.match(text.lstrip()) is not None)
    try:
        entries = list(islice(read_table(text, options.column) if is_table else _lines(text), max_entries + 1))
    except BadTable as error:
        raise ValueError(f"{name}{error}") from None
    if not 0 < len(entries) <= max_entries:
        count = f"over {max_entries:,}" if entries else "0"
        raise ValueError(f"{name} has {count} prompts; give 1 to {max_entries:,}, one on each line")
    return entries, is_table


def _lines(text: str) -> Iterator[Entry]:
    for number, line in enumerate(io.StringIO(text), 1):
        line = line.removeprefix("\ufeff").removesuffix("\n")  # concatenated files have a byte-order mark each
        if line.strip():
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
    last = prompt[-1]
    if not isinstance(last, dict) or last.get("role") != "user" or not isinstance(last.get("content"), str):
        raise ValueError("--template needs a prompt, or messages that end with the user's text")
    return [*prompt[:-1], last | {"content": template.around(last["content"], cells)}]


def _parsed(text: str) -> dict[str, Any]:
    """A data frame with gaps is saved with null for each gap, and with whole numbers as 16.0."""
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
    """Remove the prompt from the record, and return it."""
    kinds = [kind for kind in _PROMPT_KINDS if kind in record]
    if len(kinds) != 1:
        raise ValueError(f"give exactly one of {', '.join(_PROMPT_KINDS)}; it has {' and '.join(kinds) or 'none'}")
    kind = kinds[0]
    prompt, (item_type, description) = record.pop(kind), _PROMPT_KINDS[kind]
    if item_type is str:
        has_right_type = type(prompt) is str
    else:
        has_right_type = type(prompt) is list and all(type(item) is item_type for item in prompt)
    if not has_right_type:
        raise TypeError(f"{kind} must be {description}")
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise ValueError(f"{kind} is empty")
    return prompt


def _params(settings: dict[str, Any], flags: Mapping[str, Any]) -> SamplingParams:
    for key in settings:
        if key not in _SETTINGS:
            close = get_close_matches(key[:100], _SETTINGS, 1)
            advice = f"did you mean {close[0]!r}?" if close else "remove it, or put it under 'id'"
            raise ValueError(f"unknown setting {key[:100]!r}; {advice}")
    return SamplingParams(**{**flags, **settings})
