"""What some models write, though their templates do not render it. Each is known by a sign in the template."""

from .arguments import Bracketed, Tagged
from .marks import NAME
from .reply_format import CallFormat, Reasoning, ReplyFormat


def _objects(first: str, between: str | None, last: str, key: str = "arguments") -> CallFormat:
    return CallFormat(first, f'{{"name": "{NAME}", "{key}": ', Bracketed(), "}", between, last, is_object=True)


OWN_CALLS = _objects("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
"""The Hermes format, which we ask of a model whose template has no tools."""

_PARAMETERS = Tagged("<parameter=", ">\n", ">\n", "\n</parameter>\n")
_KEYS_AND_VALUES = Tagged("<arg_key>", "</arg_key>\n<arg_value>", "</arg_key>\n<arg_value>", "</arg_value>\n")
_LLAMA = _objects("", None, "", "parameters")

CALLS: dict[str, tuple[CallFormat, ...]] = {
    "<|/tool|>": (_objects("<|tool_call|>[", ", ", "]<|/tool_call|>"), _objects("functools[", ", ", "]")),  # Phi-4
    "<|tool_call|>": (_objects("<|tool_call|>[", ", ", "]"), _objects("<tool_call>[", ", ", "]")),  # Granite 3
    "List of tools: ": (  # LFM2
        CallFormat("<|tool_call_start|>[", NAME, Bracketed("(", ")", "="), between=", ", last="]<|tool_call_end|>"),
    ),
    "<|tool_call>": (  # Gemma 4
        CallFormat("", f"<|tool_call>call:{NAME}", Bracketed(separator=",", quote='<|"|>'), "<tool_call|>", ""),
    ),
    "<|tool_calls_section_begin|>": (  # Kimi K2
        CallFormat(
            "<|tool_calls_section_begin|>",
            f"<|tool_call_begin|>functions.{NAME}:0<|tool_call_argument_begin|>",
            Bracketed(),
            "<|tool_call_end|>",
            between="",
            last="<|tool_calls_section_end|>",
        ),
    ),
    "<parameter=": (
        CallFormat("", f"<tool_call>\n<function={NAME}>\n", _PARAMETERS, "</function>\n</tool_call>", "\n"),
    ),
    "<arg_key>": (CallFormat("", f"<tool_call>{NAME}\n", _KEYS_AND_VALUES, "</tool_call>", "\n"),),
    "<tool_call>": (OWN_CALLS,),
    '"parameters": ': (_LLAMA,),
}
"""For a template that lists tools and renders no calls. The first sign that it has counts."""

MORE_CALLS = {_LLAMA: (_LLAMA._replace(first="<|python_tag|>"),)}
"""Other ways in which a model writes a format."""

REASONING = {
    "</think>": Reasoning("<think>\n", "\n</think>\n\n"),
    "<channel|>": Reasoning("<|channel>thought\n", "\n<channel|>"),
    "<|END_THINKING|>": Reasoning("<|START_THINKING|>", "<|END_THINKING|>"),
    "[/THINK]": Reasoning("[THINK]", "[/THINK]"),
}

_NEXT_MESSAGE = "<|end|><|start|>assistant"
HARMONY_SIGNS = "<|channel|>", "<|message|>"
HARMONY = ReplyFormat(
    Reasoning("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
    calls=tuple(
        CallFormat("", f"{head} {kind}json<|message|>", Bracketed(), between=_NEXT_MESSAGE, after_text=_NEXT_MESSAGE)
        for head in (f"<|channel|>commentary to=functions.{NAME}", f" to=functions.{NAME}<|channel|>commentary")
        for kind in ("<|constrain|> ", "")
    ),
    before_text=("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
    end_tokens=("<|return|>", "<|call|>"),
)
"""gpt-oss puts a call's recipient before or after its channel, and its template renders only one of those."""
