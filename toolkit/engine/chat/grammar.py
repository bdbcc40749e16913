"""The Lark grammar that holds a model to its format, with calls and an answer that keep to their schemas."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from graphswitch.engine.grammars import json_rule
from graphswitch.engine.schemas import check_schema

from .arguments import Bracketed, Tagged
from .literals import QUOTES, write_value
from .marks import NAME, SLOT, WORD, common_start, tags_of
from .parameters import Schema, choices_of, keywords_of
from .reply_format import CallFormat, ReplyFormat
from .tools import Tools

_ANY_TEXT = "(?s:.*)"
_GAP = r"[ \n]{0,16}"
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_MAX_DEPTH = 4  # below this, values are JSON in any format


class _OnlyAsJson(Exception):
    """The model's own way to write arguments cannot be held to this schema."""


def grammar_for(
    form: ReplyFormat,
    tools: Tools,
    text_rule: str | None,
    in_reasoning: bool | None,
    vocabulary: Any,
    ends: Sequence[int],
) -> str:
    """The model may first reason freely.

    Args:
        text_rule: the body of a rule for the answer, unless that is free.
        ends: the tokens that end the turn and that the grammar must allow, since they are not the model's own.
    """
    rules = _Rules(vocabulary)
    reasoning = ""
    if form.reasoning is not None and in_reasoning is not False:
        reasoning = rules.text_until(form.reasoning.close.strip()) + r" /\n{0,2}/"
        if in_reasoning is None:
            reasoning = f"({rules.mark(form.reasoning.open.strip())} {reasoning})?"
    answers = [rules.calls(each, tools, each.first) for each in form.calls]
    if not tools.is_required:
        text = text_rule or rules.free_text(form, tools)
        opening = " | ".join(rules.mark(mark) for mark in form.before_text if mark.strip())
        closing = f"({rules.mark(form.after_text)})?" if form.after_text.strip() else ""
        answers.append(f"{f'({opening})' if opening else ''} {rules.add(text)} {closing}")
    ending = " | ".join(rules.token(id_) for id_ in ends)
    start = f"start: {reasoning} {rules.add(' | '.join(answers))} {f'({ending})?' if ending else ''}"
    return "\n".join([start, *(f"{head}: {body}" for body, head in rules.heads.items())])


def _regex(text: str) -> str:
    return "".join(character if character.isalnum() else f"\\x{{{ord(character):x}}}" for character in text)


def _trigger(form: CallFormat, opening: str, after_text: str) -> str:
    """The start of a call, up to its first tag that the end of an answer does not have."""
    whole = (opening if form.is_object else opening + form.head).lstrip()
    shared = common_start(whole, after_text.lstrip())
    fixed = SLOT.split(whole.removeprefix(shared))[0]
    return (shared + "".join(tags_of(fixed)[:1])).rstrip()


class _Rules:
    """Each method returns an expression, and adds the rules that it refers to."""

    def __init__(self, vocabulary: Any) -> None:
        self.heads: dict[str, str] = {}  # by body
        self._vocabulary = vocabulary

    def add(self, body: str, is_lazy: bool = False) -> str:
        head = self.heads.setdefault(body, f"r{len(self.heads)}{'[lazy]' if is_lazy else ''}")
        return head.removesuffix("[lazy]")

    def token(self, id_: int) -> str:
        """In a grammar, text never matches a special token, which is given by its id."""
        is_special = self._vocabulary.is_special_token(id_)
        return f"<[{id_}]>" if is_special else json.dumps(self._vocabulary.decode_str([id_]))

    def _pieces(self, text: str) -> list[str | int]:
        """Its runs of text, and the ids of the special tokens between them."""
        pieces: list[str | int] = []
        for id_ in self._vocabulary.tokenize_str(text, parse_special=True):
            if self._vocabulary.is_special_token(id_):
                before, _, text = text.partition(self._vocabulary.decode_str([id_]))
                pieces += [before, id_]
        return [piece for piece in (*pieces, text) if piece != ""]

    def _literal(self, pieces: Sequence[str | int]) -> str:
        return " ".join(f"<[{p}]>" if isinstance(p, int) else json.dumps(p, ensure_ascii=False) for p in pieces) or '""'

    def mark(self, text: str, name: str = "") -> str:
        expressions = []
        for index, piece in enumerate(SLOT.split(text.replace(NAME, "\0"))):
            if index % 2:
                expressions.append("/[A-Za-z0-9]{1,12}/" if piece == WORD else "/[0-9]{1,3}/")
            elif piece:
                expressions.append(self._literal(self._pieces(piece.replace("\0", name))))
        return " ".join(expressions) or '""'

    def loose_mark(self, text: str, name: str = "") -> str:
        """As `mark`, for one that borders on no value, so that the white space around its tags may vary."""
        expressions = []
        for index, piece in enumerate(SLOT.split(text.replace(NAME, "\0"))):
            if index % 2:
                expressions.append(self.mark(piece))
                continue
            for each in self._pieces(piece.replace("\0", name)):
                words = [] if isinstance(each, int) else re.split(r"\s+|(?<=>)|(?=</)", each)
                expressions.append(f"/{_GAP.join(map(_regex, words))}/" if words else f"<[{each}]> /{_GAP}/")
        return " ".join(expressions) or '""'

    def text_until(self, end: str, text: str = _ANY_TEXT) -> str:
        """Text of that regular expression, up to and including the first `end`."""
        pieces = self._pieces(end)
        if not any(isinstance(piece, int) for piece in pieces):
            return self.add(f"/{text}{_regex(end)}/", is_lazy=True)
        before = pieces.pop(0) if isinstance(pieces[0], str) else ""  # text stops at a special token by itself
        return self.add(f"/{text}{_regex(str(before))}/ {self._literal(pieces)}")

    def free_text(self, form: ReplyFormat, tools: Tools) -> str:
        """Once it has written what opens a call, the call must keep to its schema."""
        # Text that began like an unmarked call would be read as one.
        has_unmarked = any(each.is_unmarked and each.is_object for each in form.calls)
        text = rf"\s*([^\s{_regex('{[')}]{_ANY_TEXT})?" if has_unmarked else _ANY_TEXT
        choices = [f"/{text}/"]
        for each, opening in form.calls_after_text():
            trigger = _trigger(each, opening, form.after_text)
            choices.append(f"{self.text_until(trigger, text)} {self.calls(each, tools, opening, trigger)}")
        return " | ".join(choices)

    def calls(self, form: CallFormat, tools: Tools, opening: str, written: str = "") -> str:
        """From `opening` on, but for the start of it that has been `written`."""

        def call(before: str, written: str = "") -> str:
            head = " " + (before + form.head).lstrip().removeprefix(written)
            return self.add(
                " | ".join(
                    f"{self.loose_mark(head, function['name'])} {self._arguments(form.arguments, function)} "
                    + self.loose_mark(form.tail, function["name"])
                    for function in tools.callable
                )
            )

        more = f"{call(form.between)}*" if tools.is_parallel and form.between is not None else ""
        return self.add(f"{call(opening, written)} {more} {self.loose_mark(form.last and ' ' + form.last)}")

    def _arguments(self, form: Bracketed | Tagged, function: Mapping[str, Any]) -> str:
        parameters = function.get("parameters") or _NO_PARAMETERS
        check_schema(f"the parameters of {function['name']}", parameters)
        schema = {"type": "object"} | parameters
        try:
            if re.search(r'"\$ref": "#(?!/\$defs/|/definitions/)', json.dumps(schema)):
                raise _OnlyAsJson
            if isinstance(form, Tagged):
                return self._tagged(form, schema)
            if not form.is_json:
                return self._bracketed(form, schema, schema, 0)
        except _OnlyAsJson:
            pass
        return self.add(json_rule(schema))

    def _json(self, schema: Any, root: Schema) -> str:
        shared = {name: root[name] for name in ("$defs", "definitions") if name in root}
        return self.add(json_rule(shared | (schema if isinstance(schema, dict) else {"allOf": [schema]})))

    def _members(self, members: dict[str, str], required: Sequence[str], separator: str) -> str:
        """In the schema's order. Working backwards, `first` has no separator in front, and `rest` has one."""
        first = rest = '""'
        for name, member in reversed(members.items()):
            is_required = name in required
            first = self.add(f"{member} {rest}" + ("" if is_required else f" | {first}"))
            rest = self.add(f"({self.mark(separator)} {member}){'' if is_required else '?'} {rest}")
        return first

    def _tagged(self, form: Tagged, schema: Schema) -> str:
        members = {}
        for name, each in _properties(schema).items():
            values = " | ".join(self._tagged_value(form, choice, schema) for choice in _plain_choices(each, schema))
            members[name] = f"{self.mark(form.before_key + NAME, name)} {self.add(values)}"
        return self._members(members, schema.get("required", ()), "")

    def _tagged_value(self, form: Tagged, choice: Schema, root: Schema) -> str:
        before, after = self.mark(form.before_string), form.after_value
        if (values := _listed_strings(choice)) is not None:
            return f"{before} ({' | '.join(self.mark(NAME + after, value) for value in values)})"
        if choice.get("type") != "string":
            return f"{self.mark(form.before_other)} {self._json(choice, root)} {self.mark(after)}"
        closing = after.strip()
        leading, _, trailing = after.partition(closing)
        if keywords_of(choice) == {"type"}:
            return f"{before} {self.text_until(closing)} {self.mark(trailing)}"
        text = f"/[^{_regex(closing[0])}]{_length_of(choice)}{_regex(leading)}/"
        return f"{before} {text} {self.mark(closing + trailing)}"

    def _bracketed(self, form: Bracketed, schema: Schema, root: Schema, depth: int) -> str:
        members = {
            name: f"{self.mark(NAME + form.assign, name)} {self._value(form, each, root, depth)}"
            for name, each in _properties(schema).items()
        }
        inside = self._members(members, schema.get("required", ()), form.separator)
        return self.add(f"{self.mark(form.open)} {inside} {self.mark(form.close)}")

    def _value(self, form: Bracketed, schema: Any, root: Schema, depth: int) -> str:
        """In the model's own form where that is simple, since JSON is read too."""
        choices = choices_of(schema, root)
        if any("not" in choice for choice in choices) or depth > _MAX_DEPTH:
            return self._json(schema, root)
        return self.add(" | ".join(self._choice(form, choice, root, depth) for choice in choices))

    def _choice(self, form: Bracketed, choice: Schema, root: Schema, depth: int) -> str:
        kind, keywords, as_json = choice.get("type"), keywords_of(choice), self._json(choice, root)
        if form.quote in QUOTES:
            python = {"boolean": '"True" | "False"', "null": '"None"', "string": r"/'[^'\\\n]*'/"}.get(str(kind))
            return f"{as_json} | {python}" if python and keywords == {"type"} else as_json
        if (values := _listed_strings(choice)) is not None:
            return " | ".join(self.mark(write_value(NAME, form.quote), value) for value in values)
        if kind == "string" and keywords == {"type"}:
            return f"{self.mark(form.quote)} {self.text_until(form.quote)}"
        if kind == "string" and keywords <= {"type", "minLength", "maxLength"}:
            return f"{self.mark(form.quote)} /[^{_regex(form.quote[0])}]{_length_of(choice)}/ {self.mark(form.quote)}"
        if kind == "array" and keywords == {"type", "items"}:
            item = self._value(form, choice["items"], root, depth + 1)
            return f'"[" ({item} ({self.mark(form.separator)} {item})*)? "]"'
        try:
            return self._bracketed(form, choice, root, depth + 1) if kind == "object" else as_json
        except _OnlyAsJson:
            return as_json


def _properties(schema: Schema) -> Mapping[str, Any]:
    properties = schema.get("properties")
    if not isinstance(properties, Mapping) or keywords_of(schema) - _OBJECT_KEYWORDS:
        raise _OnlyAsJson
    has_plain_names = all(re.fullmatch(r"[\w.$-]{1,256}", name) for name in properties)
    if not has_plain_names or any(name not in properties for name in schema.get("required", ())):
        raise _OnlyAsJson
    return properties


def _listed_strings(schema: Schema) -> list[str] | None:
    """If it lists its values, and they are plain strings."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    is_plain = isinstance(values, list) and all(isinstance(v, str) and re.fullmatch(r"[^<\n\0]*", v) for v in values)
    only_lists = keywords_of(schema) - {"type"} in ({"enum"}, {"const"}) and schema.get("type", "string") == "string"
    return values if values and is_plain and only_lists else None


def _plain_choices(schema: Any, root: Schema) -> list[Schema]:
    """A value without quotes must read back as what was meant, so a string may share its place only with null."""
    choices = choices_of(schema, root)
    strings = [choice for choice in choices if choice.get("type", "string") == "string"]
    for choice in strings:
        is_free = "type" in choice and keywords_of(choice) <= {"type", "minLength", "maxLength"}
        if not is_free and _listed_strings(choice) is None:
            raise _OnlyAsJson
    if strings and any(choice not in strings and choice.get("type") != "null" for choice in choices):
        raise _OnlyAsJson
    return choices


def _length_of(schema: Schema) -> str:
    low, high = schema.get("minLength", 0), schema.get("maxLength", "")
    if type(low) is not int or (high != "" and type(high) is not int):
        raise _OnlyAsJson
    return f"{{{low},{high}}}"
