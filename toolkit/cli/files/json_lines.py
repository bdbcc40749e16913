"""A line of JSON as fields, and as a request: in our own form, or as a line of OpenAI's batches."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple

from graphswitch.engine.params import SamplingParams

from .cells import is_blank

PROMPT_KINDS = {
    "prompt": (str, "text"),
    "messages": (dict, "a list of messages"),
    "input_ids": (int, "a list of token ids"),
}
_NOT_FROM_A_FILE = ("hidden_states", "logits_processors", "prompt_logprobs", "adapter")
_SETTINGS = [field.name for field in fields(SamplingParams) if field.name not in _NOT_FROM_A_FILE]
_OPENAIS_NAMES = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens"}
_BATCH_URLS = ("/v1/chat/completions", "/v1/completions")
# These change no answer, but for `model`, which --model replaces.
_UNUSED_IN_A_BODY = ("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")


class Asked(NamedTuple):
    """What a line or a row asks for. Its result repeats the labels."""

    prompt: Any
    settings: dict[str, Any]
    labels: dict[str, Any]
    is_raw: bool = False  # its text is to be continued, whatever the model


def parsed(text: str) -> dict[str, Any]:
    """A data frame with gaps is saved with null for each gap, and with whole numbers as 16.0."""
    try:
        record = json.loads(text, parse_float=_number, object_pairs_hook=_each_key_once)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, column {error.colno}); put one whole object on each line") from None
    if not isinstance(record, dict):
        raise ValueError('not a JSON object; put one on each line, such as {"prompt": "Hello"}')
    return record


def _number(digits: str) -> float:
    """Past 2^53 a float is whole only because it has lost digits."""
    return int(value) if (value := float(digits)).is_integer() and abs(value) <= 2**53 else value


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{key[:100]!r} is given twice; give it once")
    return record


def without_gaps(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if value is not None}


def is_batch_line(record: Mapping[str, Any]) -> bool:
    return "custom_id" in record and isinstance(record.get("body"), dict)


def request_in(record: Mapping[str, Any]) -> Asked:
    """A field that is neither the prompt nor a setting is a label, unless it looks like a misspelt setting."""
    if is_batch_line(record):
        return _batch_request(record)
    others = without_gaps(record)
    prompt = _take_prompt(others, has_gap=bool(record.keys() & PROMPT_KINDS))
    settings = {name: others.pop(name) for name in _SETTINGS if name in others}
    for name in others:
        if (problem := _why_no_label(name)) is not None:
            raise ValueError(f"{problem}; to carry it over as data, name the prompts' field with --column")
    return Asked(prompt, settings, others)


@lru_cache(1024)
def _why_no_label(name: str) -> str | None:
    if name in (*_NOT_FROM_A_FILE, "tools", "tool_choice", "response_format", "do_sample", "num_beams", "system"):
        return f"a file cannot set {name!r}"
    if name in _OPENAIS_NAMES:
        close = [_OPENAIS_NAMES[name]]
    else:
        close = get_close_matches(name[:100].lower(), _SETTINGS, n=1, cutoff=0.85)
    return f"unknown setting {name[:100]!r} (did you mean {close[0]!r}?)" if close else None


def _take_prompt(record: dict[str, Any], has_gap: bool = False) -> Any:
    """Remove the prompt from the record, and return it."""
    kinds = [kind for kind in PROMPT_KINDS if kind in record]
    if not kinds and has_gap:
        return ""
    if len(kinds) != 1:
        advice = "" if kinds else ", so name the prompts' field with --column"
        raise ValueError(
            f"give exactly one of {', '.join(PROMPT_KINDS)}; it has {' and '.join(kinds) or 'none'}{advice}"
        )
    kind = kinds[0]
    prompt, (item_type, description) = record.pop(kind), PROMPT_KINDS[kind]
    if item_type is str:
        has_right_type = type(prompt) is str
    else:
        has_right_type = type(prompt) is list and all(type(item) is item_type for item in prompt)
    if not has_right_type:
        raise TypeError(f"{kind} must be {description}")
    return "" if is_blank(prompt) else prompt


def _batch_request(record: Mapping[str, Any]) -> Asked:
    if record.get("url", _BATCH_URLS[0]) not in _BATCH_URLS:
        raise ValueError(f"url must be {' or '.join(_BATCH_URLS)}, but is {str(record['url'])[:100]!r}")
    body = {name: value for name, value in without_gaps(record["body"]).items() if name not in _UNUSED_IN_A_BODY}
    prompt = _take_prompt(body)
    for name, default in (("n", 1), ("stream", False), ("response_format", {"type": "text"})):
        if body.get(name) == default:
            del body[name]
    if limits := [body.pop(name) for name in _OPENAIS_NAMES if name in body]:
        body["max_new_tokens"] = min(limits)
    if body.get("logprobs") is True:
        body["logprobs"] = body.pop("top_logprobs", 0)
    match body.get("response_format"):
        case {"type": "json_object"}:
            body["json_schema"] = {"type": "object"}
            del body["response_format"]
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            body["json_schema"] = schema
            del body["response_format"]
    if unknown := [name for name in body if name not in _SETTINGS]:
        raise ValueError(f"body.{unknown[0][:100]} is not supported in a file; remove it, or use graphswitch serve")
    labels = {name: value for name, value in record.items() if name not in ("method", "url", "body")}
    return Asked(prompt, body, labels, is_raw=isinstance(prompt, str))
