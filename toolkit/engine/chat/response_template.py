"""How a model marks its reasoning and tool calls, in the form of transformers' response templates.

A template gives the parser that reads those marks, and the grammar that makes a model keep to them.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from graphswitch.engine.grammars import rule_of
from graphswitch.engine.params import SamplingParams
from graphswitch.models import internals

from .replies import REASONING_FIELDS
from .tools import ANY_TEXT, Tools, literal_rule, text_until

_THINKING = {"open": "<think>", "close": "</think>"}
_JSON_CALLS: dict[str, Any] = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}


class _ConfigOrModel:
    """transformers reads the type from a config, and its older versions from a model's."""

    def __init__(self, config: Any) -> None:
        self.config, self.model_type = config, config.model_type


def response_template(tokenizer: Any, config: Any, template: str, is_native: bool) -> dict[str, Any]:
    """The tokenizer's, or the one that transformers has for the model's type, or else what its chat template shows."""
    own = None if config is None else internals.get_response_template(tokenizer, _ConfigOrModel(config))
    if own is not None and is_native:
        return dict(own)
    fields: dict[str, Any] = {"reasoning_content": _THINKING} if _THINKING["close"] in template else {}
    has_json_calls = not is_native or (_JSON_CALLS["open"] in template and "<function=" not in template)
    return _of_fields(fields | ({"tool_calls": _JSON_CALLS} if has_json_calls else {}))


def _of_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """With no anchor, `new_parser` finds for itself whether the prompt has begun the reasoning."""
    return {"fields": fields | {"content": {"content": "text"}}}


def _reasoning_of(response: Mapping[str, Any]) -> dict[str, Any]:
    """The reasoning field alone, if it opens and closes with plain text and not a pattern."""
    found = {name: field for name, field in response["fields"].items() if name in REASONING_FIELDS}
    return {name: each for name, each in found.items() if all(isinstance(each.get(end), str) for end in _THINKING)}


def new_parser(tokenizer: Any, prompt_end: str, tools: Tools, response: Mapping[str, Any]) -> Any:
    """None if all the output is text."""
    fields = {name: field for name, field in response["fields"].items() if name != "tool_calls" or tools.callable}
    if not response.keys() & {"start_anchor", "start_anchor_pattern"}:
        if len(fields) == 1:
            return None
        begun = "".join(_begun(field, prompt_end.rstrip()) for field in _reasoning_of(response).values())
        response, prompt_end = {"start_anchor": "\0"}, f"\0{begun}"
    return tokenizer.get_response_parser({**response, "fields": fields}, prefix=prompt_end, tools=tools.offered or None)


def _begun(field: Mapping[str, str], prompt_end: str) -> str:
    """As much of the reasoning's marks as the prompt has written."""
    if prompt_end.endswith(field["close"].rstrip()):
        return field["open"] + field["close"]
    return field["open"] * prompt_end.endswith(field["open"].rstrip())


def constrained(
    params: SamplingParams, tools: Tools, response: Mapping[str, Any], parser: Any, vocabulary: Any
) -> tuple[SamplingParams, dict[str, Any]]:
    """Settings under which the model may first reason freely, and how to read what it then says."""
    if params.grammar is not None:
        if tools.callable:
            raise ValueError("grammar cannot go with tools")
        return params, _of_fields({})
    fields, text, rules = _reasoning_of(response), rule_of(params), [tools.call_rules()] if tools.callable else []
    if tools.is_required:
        answer = 'call ("\\n" call)*' if tools.is_parallel else "call"
    elif tools.callable:
        if response["fields"].get("tool_calls", {}).get("close") != _JSON_CALLS["close"]:
            raise ValueError("with this model, strict tools and response formats need a tool_choice other than auto")
        opening, closing = (literal_rule(_JSON_CALLS[end], vocabulary) for end in ("open", "close"))
        rules += [f'rest: "\\n" call "\\n" {closing}', text_until("before", _JSON_CALLS["open"], vocabulary)]
        answer = f'{opening} rest ("\\n" {opening} rest)* | text' if text else f"(before rest)* {ANY_TEXT}"
        fields["tool_calls"] = _JSON_CALLS
    else:
        answer = "text"
    rules += [f"answer: {answer}", *([f"text: {text}"] if text else [])]
    lead, events = "", [] if parser is None else parser.initial_events
    for name, field in _reasoning_of(response).items():
        rules.append(text_until("thought", field["close"], vocabulary))
        told = [event["type"] for event in events if event["field"] == name]
        if "region_close" not in told:
            lead = (
                "thought /\\n{0,2}/" if told else f"({literal_rule(field['open'], vocabulary)} thought /\\n{{0,2}}/)?"
            )
    grammar = "\n".join([f"start: {lead} answer", *rules])
    return replace(params, json_schema=None, regex=None, choices=(), grammar=grammar), _of_fields(fields)
