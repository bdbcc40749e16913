"""The requests in a file of prompts."""

import json
from collections.abc import Mapping
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from graphswitch.engine.params import SamplingParams

from .cells import is_blank, text_of
from .input_formats import InputOptions, read_table
from .json_lines import Asked, request_in, without_gaps
from .table import Table
from .template import Template
from .text_file import blaming

MAX_BYTES, MAX_LINES = 2**28, 1_000_000
MAX_VERIFIED, MAX_VERIFIED_BYTES = 64, 2**20
EMPTY = "the prompt is empty"
RESULT_FIELDS = ("text", "token_ids", "finish_reason", "logprobs", "top_logprobs", "error", "fingerprint")


class Line(NamedTuple):
    number: int
    prompt: Any  # "" in an empty row
    params: SamplingParams
    labels: dict[str, Any]  # its other fields, which its result in JSON repeats
    digest: str  # stored in journals, so how it is made must never change
    cells: dict[str, Any]  # all of its fields, which its result in a table repeats
    is_raw: bool


class Requests(NamedTuple):
    lines: list[Line]
    table: Table


def read_prompts(path: Path, options: InputOptions) -> list[str]:
    """For `graphswitch verify`."""
    table = read_table(path, options, MAX_VERIFIED_BYTES, MAX_VERIFIED)
    prompts = []
    for number, cells in table.entries:
        with blaming(path, number):
            prompt = _asked(cells, table.column).prompt
            if not isinstance(prompt, str) or not prompt:
                raise ValueError("the prompt must be text, and not empty")
            prompts.append(prompt)
    return prompts


def read_requests(path: Path, flags: Mapping[str, Any], options: InputOptions) -> Requests:
    """`flags` are the sampling parameters that the command line gives. A line's own override them."""
    table = read_table(path, options, MAX_BYTES, MAX_LINES)
    template = None if options.template is None else options.template.over(table.names)
    shared_params = cache(lambda: SamplingParams(**flags))  # made only if some line has no settings of its own
    lines, size = [], 0
    for index, (number, cells) in enumerate(table.entries):
        with blaming(path, number):
            prompt, settings, labels, is_raw = _asked(cells, table.column)
            hashed = without_gaps(cells) if table.column is None else {"prompt": prompt} | labels
            if template is not None:
                prompt = hashed["with template"] = _with_template(prompt, template, cells, options.column is not None)
            size += len(str(prompt)) + len(options.system or "") + sum(map(len, labels))
            if size > MAX_BYTES and (options.template or options.system or labels):
                raise ValueError(f"by here the prompts and labels are over the limit of {MAX_BYTES:,} characters")
            if options.system is not None:
                hashed["with system"] = options.system
            if flags.get("seed") is not None:
                settings.setdefault("seed", (flags["seed"] + index) % 2**64)
            params = SamplingParams(**{**flags, **settings}) if settings else shared_params()
            lines.append(Line(number, prompt, params, labels, digest_of(hashed, size=8), cells, is_raw))
    return Requests(lines, table)


def digest_of(value: Any, size: int) -> str:
    """A hash of `size` bytes, in hex, of a value that JSON can hold."""
    return blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=size).hexdigest()


def _asked(cells: Mapping[str, Any], column: str | None) -> Asked:
    if column is None:
        request = request_in(cells)
        return request._replace(labels=_renamed(request.labels))
    labels = _renamed({name: cell for name, cell in cells.items() if name != column})
    return Asked(_prompt_in(cells.get(column)), {}, labels)


def _prompt_in(cell: Any) -> Any:
    """A list of messages or of token ids stays one. Anything else is text."""
    if is_blank(cell):
        return ""
    if isinstance(cell, list) and all(isinstance(each, dict) for each in cell):
        return list(map(without_gaps, cell))
    return cell if isinstance(cell, list) and all(type(each) is int for each in cell) else text_of(cell)


def _renamed(cells: Mapping[str, Any]) -> dict[str, Any]:
    """A column that is named as one of a result's fields gets a prefix."""
    labels = {}
    for name, cell in cells.items():
        key = "id" if name.casefold() == "id" else name
        while key in RESULT_FIELDS or key in labels or (key != name and key in cells):
            key = f"input_{key}"
        if cell is not None:
            labels[key] = cell
    return labels


def _with_template(prompt: Any, template: Template, cells: Mapping[str, Any], is_column_named: bool) -> Any:
    """A row is empty if its prompt is. If the template only names fields, it is empty if they all are."""
    if not (template.has_text or is_column_named):
        return template.around("", cells) if template.has_value_in(cells) else ""
    if isinstance(prompt, str):
        return prompt and template.around(prompt, cells)
    last = prompt[-1]
    if not isinstance(last, dict) or last.get("role") != "user" or not isinstance(last.get("content"), str):
        raise ValueError("--template needs a prompt, or messages that end with the user's text")
    return [*prompt[:-1], last | {"content": template.around(last["content"], cells)}]
