"""The body of a request to OpenAI's Responses API, and the conversation that it stands for."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, TypeAdapter

from graphswitch.engine.chat.messages import text_part
from graphswitch.server.errors import ApiError

from .conversation import Conversation, add_to_reply, function_tool, image_part, parts_of, tool_call
from .fields import Count, Fields, Json, List, OpenAISampling

LOGPROBS = "message.output_text.logprobs"


class _Text(Fields):
    type: Literal["input_text", "output_text", "summary_text", "reasoning_text"]
    text: str
    annotations: List[Json] = []
    logprobs: List[Json] = []
    parsed: Any = None
    prompt_cache_breakpoint: Json = {}

    def part(self) -> Json:
        return text_part(self.text)


class _Image(Fields):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "high", "original"] = "auto"
    prompt_cache_breakpoint: Json = {}

    def part(self) -> Json:
        return image_part(self.image_url)


_Content = str | List[Annotated[_Text | _Image, Field(discriminator="type")]]


class _Item(Fields):
    id: str = ""
    status: str = ""


class _Message(_Item):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content
    phase: str = ""

    def add_to(self, messages: list[Json]) -> None:
        if self.role == "assistant":
            add_to_reply(messages, parts=parts_of(self.content))
        else:
            messages.append({"role": self.role, "content": parts_of(self.content)})


class _Reasoning(_Item):
    type: Literal["reasoning"]
    summary: List[_Text] = []
    content: List[_Text] = []

    def add_to(self, messages: list[Json]) -> None:
        add_to_reply(messages, reasoning="".join(each.text for each in self.content or self.summary))


class _Call(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None

    def add_to(self, messages: list[Json]) -> None:
        add_to_reply(messages, call=tool_call(self.call_id, self.name, self.arguments))


class _CallOutput(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content
    name: str | None = None

    def add_to(self, messages: list[Json]) -> None:
        content = parts_of(self.output)
        messages.append({"role": "tool", "tool_call_id": self.call_id, "name": self.name, "content": content})


class _Reference(Fields):
    type: Literal["item_reference"] = "item_reference"
    id: str


def _type_of(item: Any) -> object:
    """A message and a reference may leave theirs out."""
    if not isinstance(item, dict):
        return None
    kind = item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")
    return kind if isinstance(kind, str) else None


_AnyItem = Annotated[
    Annotated[_Message, Tag("message")]
    | Annotated[_Reasoning, Tag("reasoning")]
    | Annotated[_Call, Tag("function_call")]
    | Annotated[_CallOutput, Tag("function_call_output")]
    | Annotated[_Reference, Tag("item_reference")],
    Discriminator(_type_of),
]
_ITEM: TypeAdapter[Any] = TypeAdapter(_AnyItem)


class _Function(Fields):
    type: Literal["function"]
    name: str

    def named(self) -> Json:
        return {"type": "function", "function": {"name": self.name}}


class _Tool(_Function):
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    defer_loading: Literal[False] = False


class _AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: List[_Function]

    def named(self) -> Json:
        return {"type": self.type, self.type: {"mode": self.mode, "tools": [each.named() for each in self.tools]}}


class _PlainFormat(Fields):
    type: Literal["text", "json_object"]


class _SchemaFormat(Fields):
    type: Literal["json_schema"]
    name: str = ""
    description: str | None = None
    body: Annotated[Json, Field(alias="schema")]
    strict: bool = False  # the schema is enforced either way


class _TextOptions(Fields):
    format: Annotated[_PlainFormat | _SchemaFormat, Field(discriminator="type")] = _PlainFormat(type="text")
    verbosity: Literal["medium"] = "medium"

    def constraint(self) -> Json:
        if isinstance(self.format, _SchemaFormat):
            return {"json_schema": self.format.body}
        return {} if self.format.type == "text" else {"json_schema": {"type": "object"}}


class _ReasoningOptions(Fields):
    """The reasoning is given whole, so there is never a summary."""

    effort: str | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto"] = "auto"


class _StreamOptions(Fields):
    include_obfuscation: bool = False


class ResponsesBody(OpenAISampling):
    input: str | List[_AnyItem] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Count | None = None
    tools: List[_Tool] = []
    tool_choice: (
        Literal["auto", "none", "required"] | Annotated[_Function | _AllowedTools, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: List[str] = []  # all but LOGPROBS are for kinds of output that there are none of
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    chat_template_kwargs: Json = {}
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    # These change no answer. The last counts only the calls of built-in tools.
    stream_options: _StreamOptions = _StreamOptions()
    max_tool_calls: Count | None = None

    def messages_after(self, earlier: list[Json], find_items: Callable[[list[str]], dict[str, Json]]) -> list[Json]:
        """Without the instructions, which a later response does not inherit."""
        given = [_Message(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        known = find_items([item.id for item in given if isinstance(item, _Reference)])
        for item in given:
            (_ITEM.validate_python(known[item.id]) if isinstance(item, _Reference) else item).add_to(earlier)
        if not earlier:
            raise ApiError(400, "input is empty; give some text or a message", "input")
        return earlier

    def conversation(self, messages: list[Json]) -> Conversation:
        if self.top_logprobs and LOGPROBS not in self.include:
            raise ApiError(400, f"top_logprobs needs {LOGPROBS} in include", "top_logprobs")
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return Conversation(
            self,
            instructions + messages,
            tools=[function_tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in self.tools],
            tool_choice=self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.named(),
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            max_new_tokens=self.max_output_tokens,
            constraint=self.text.constraint(),
            logprobs=self.top_logprobs if LOGPROBS in self.include else None,
            reasoning_effort=self.reasoning.effort,
        )


def add_output(messages: list[Json], output: Iterable[Json]) -> None:
    """A response's own items, as if its client had sent them back."""
    add_to_reply(messages)
    for item in output:
        _ITEM.validate_python(item).add_to(messages)
