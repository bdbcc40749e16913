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
_THOUGHT = r"thought /\n{0,2}/"  # in Lark: reasoning up to its closing mark, and the line breaks after that
_JSON_CALLS: dict[str, Any] = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}


class _ConfigOrModel:
    """transformers reads the type from a config, and its older versions from a model's."""

    def __init__(self, config: Any) -> None:
        self.config, self.model_type = config, config.model_type


def response_template(tokenizer: Any, config: Any, template: str, has_own_tools: bool) -> dict[str, Any]:
    """The tokenizer's, or the one that transformers has for the model's type, or else what its chat template shows."""
    known = None if config is None else internals.get_response_template(tokenizer, _ConfigOrModel(config))
    if known is not None and has_own_tools:
        return dict(known)
    fields: dict[str, Any] = {}
    if _THINKING["close"] in template:
        fields["reasoning_content"] = _THINKING
    if not has_own_tools or (_JSON_CALLS["open"] in template and "<function=" not in template):
        fields["tool_calls"] = _JSON_CALLS
    return _template_with(fields)


def _template_with(fields: dict[str, Any]) -> dict[str, Any]:
    """With no anchor, `new_parser` finds for itself whether the prompt has begun the reasoning."""
    return {"fields": fields | {"content": {"content": "text"}}}


def _reasoning_fields(response: Mapping[str, Any]) -> dict[str, Any]:
    """The reasoning field alone, if it opens and closes with plain text and not a pattern."""
    return {
        name: field
        for name, field in response["fields"].items()
        if name in REASONING_FIELDS and isinstance(field.get("open"), str) and isinstance(field.get("close"), str)
    }


def new_parser(tokenizer: Any, prompt_end: str, tools: Tools, response: Mapping[str, Any]) -> Any:
    """None if all the output is text."""
    fields = {name: field for name, field in response["fields"].items() if name != "tool_calls" or tools.callable}
    if not response.keys() & {"start_anchor", "start_anchor_pattern"}:
        if len(fields) == 1:
            return None
        begun = "".join(_marks_in_prompt(field, prompt_end.rstrip()) for field in _reasoning_fields(response).values())
        response, prompt_end = {"start_anchor": "\0"}, f"\0{begun}"
    return tokenizer.get_response_parser({**response, "fields": fields}, prefix=prompt_end, tools=tools.offered or None)


def _marks_in_prompt(field: Mapping[str, str], prompt_end: str) -> str:
    """As much of the reasoning's marks as the prompt has written."""
    if prompt_end.endswith(field["close"].rstrip()):
        return field["open"] + field["close"]
    return field["open"] if prompt_end.endswith(field["open"].rstrip()) else ""


def constrained(
    params: SamplingParams, tools: Tools, response: Mapping[str, Any], parser: Any, vocabulary: Any
) -> tuple[SamplingParams, dict[str, Any]]:
    """Parameters whose Lark grammar lets the model first reason freely, and the response template for its output."""
    if params.grammar is not None:
        if tools.callable:
            raise ValueError("grammar cannot go with tools")
        return params, _template_with({})
    fields, text_rule = _reasoning_fields(response), rule_of(params)
    rules = [tools.call_rules()] if tools.callable else []
    if tools.is_required:
        answer = 'call ("\\n" call)*' if tools.is_parallel else "call"
    elif tools.callable:
        if response["fields"].get("tool_calls", {}).get("close") != _JSON_CALLS["close"]:
            raise ValueError("with this model, strict tools and response formats need a tool_choice other than auto")
        opening, closing = literal_rule(_JSON_CALLS["open"], vocabulary), literal_rule(_JSON_CALLS["close"], vocabulary)
        rules += [f'rest: "\\n" call "\\n" {closing}', text_until("before", _JSON_CALLS["open"], vocabulary)]
        answer = f'{opening} rest ("\\n" {opening} rest)* | text' if text_rule else f"(before rest)* {ANY_TEXT}"
        fields["tool_calls"] = _JSON_CALLS
    else:
        answer = "text"
    rules.append(f"answer: {answer}")
    if text_rule:
        rules.append(f"text: {text_rule}")
    reasoning, prompt_events = "", [] if parser is None else parser.initial_events
    for name, field in _reasoning_fields(response).items():
        rules.append(text_until("thought", field["close"], vocabulary))
        event_types = [event["type"] for event in prompt_events if event["field"] == name]
        if not event_types:
            reasoning = f"({literal_rule(field['open'], vocabulary)} {_THOUGHT})?"
        elif "region_close" not in event_types:  # the prompt has opened the reasoning
            reasoning = _THOUGHT
    grammar = "\n".join([f"start: {reasoning} answer", *rules])
    return replace(params, json_schema=None, regex=None, choices=(), grammar=grammar), _template_with(fields)
