"""Tools in OpenAI's form, and the choice among them."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from graphswitch.engine import checks

MAX_TOOLS = 128


class Tools(NamedTuple):
    offered: list[Mapping[str, Any]]  # the tools that the prompt lists
    callable: list[Mapping[str, Any]]  # the functions that tool_choice allows
    is_required: bool
    is_parallel: bool

    @property
    def is_strict(self) -> bool:
        return any(function.get("strict") for function in self.callable)


def read_tools(tools: Any, choice: Any, is_parallel: Any) -> Tools:
    given = list(map(_function, checks.listed("tools", tools, MAX_TOOLS)))
    offered: list[Mapping[str, Any]] = [{"type": "function", "function": function} for function in given]
    checks.flag("parallel_tool_calls", is_parallel)
    functions = {function["name"]: function for function in given}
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
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as some},
        }:
            if (names := {_function(tool)["name"] for tool in some}) <= functions.keys():
                allowed = [function for function in given if function["name"] in names]
                return Tools(offered, allowed, is_required=mode == "required", is_parallel=is_parallel)
    raise ValueError("tool_choice must be auto, none, required with some tools, or name functions that are among them")


def _function(tool: Any) -> Mapping[str, Any]:
    match tool:
        case {"type": "function", "function": {"name": str(name)} as function} if re.fullmatch(r"[\w.-]{1,128}", name):
            if isinstance(function.get("parameters"), dict | None):
                return {key: value for key, value in function.items() if key != "cache_control"}
    raise ValueError("each of tools must be of the type function, with a plain name, and a JSON schema as parameters")
