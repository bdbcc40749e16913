"""Tools in OpenAI's form, and the grammars that make a model call them."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from graphswitch.engine import checks
from graphswitch.engine.grammars import json_rule
from graphswitch.engine.schemas import check_schema

MAX_TOOLS = 128
ANY_TEXT = "/(?s:.*)/"
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Tools(NamedTuple):
    offered: list[Mapping[str, Any]]  # the tools that the prompt lists
    callable: list[Mapping[str, Any]]  # the functions that tool_choice allows
    is_required: bool
    is_parallel: bool

    @property
    def is_strict(self) -> bool:
        return any(function.get("strict") for function in self.callable)

    def call_rules(self) -> str:
        """Lark rules, in which `call` is one line of JSON with a name and arguments."""
        heads = (json.dumps(f'{{"name": "{function["name"]}", "arguments": ') for function in self.callable)
        rules = ["call: " + " | ".join(f'{head} arguments_{index} "}}"' for index, head in enumerate(heads))]
        for index, function in enumerate(self.callable):
            parameters = function.get("parameters") or _NO_PARAMETERS
            check_schema(f"the parameters of {function['name']}", parameters)
            rules.append(f"arguments_{index}: {json_rule({'type': 'object'} | parameters)}")
        return "\n".join(rules)


def read_tools(tools: Any, choice: Any, is_parallel: Any) -> Tools:
    offered = list(checks.listed("tools", tools, MAX_TOOLS))
    checks.flag("parallel_tool_calls", is_parallel)
    functions = {function["name"]: function for function in map(_function, offered)}
    if len(functions) < len(offered):
        raise ValueError("tools has two functions of one name")
    match choice:
        case "auto":
            return Tools(offered, list(functions.values()), is_required=False, is_parallel=is_parallel)
        case "none":
            return Tools(offered, [], is_required=False, is_parallel=is_parallel)
        case "required" if functions:
            return Tools(offered, list(functions.values()), is_required=True, is_parallel=is_parallel)
        case {"type": "function", "function": {"name": str(name)}} if name in functions:
            return Tools(offered, [functions[name]], is_required=True, is_parallel=False)
    raise ValueError("tool_choice must be auto, none, required with some tools, or a function that is among the tools")


def _function(tool: Any) -> Mapping[str, Any]:
    match tool:
        case {"type": "function", "function": {"name": str(name)} as function} if re.fullmatch(r"[\w.-]{1,128}", name):
            if isinstance(function.get("parameters"), dict | None):
                return dict(function)
    raise ValueError("each of tools must be of the type function, with a plain name, and a JSON schema as parameters")


def literal_rule(text: str, vocabulary: Any) -> str:
    """In a grammar, text never matches a special token, which is given by its id."""
    tokens = vocabulary.tokenize_str(text, parse_special=True)
    if not any(map(vocabulary.is_special_token, tokens)):
        return json.dumps(text)
    return " ".join(
        f"<[{id_}]>" if vocabulary.is_special_token(id_) else json.dumps(vocabulary.decode_str([id_])) for id_ in tokens
    )


def text_until(name: str, end: str, vocabulary: Any) -> str:
    """A Lark rule of that name, for any text up to and including the first `end`."""
    end_rule = literal_rule(end, vocabulary)
    if "<[" in end_rule:  # text stops at a special token by itself
        return f"{name}: {ANY_TEXT} {end_rule}"
    return f"{name}[lazy]: {ANY_TEXT} {end_rule}"
