"""The body of a request to Anthropic's Messages API, and the conversation that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import Field

from graphswitch.engine.chat.messages import text_part
from graphswitch.server.errors import ApiError

from .conversation import Conversation, add_to_reply, function_tool, image_part, parts_of, tool_call
from .fields import Count, Fields, Json, List, Sampling


class _Cached(Fields):
    cache_control: Json = {}  # every prefix is cached anyway


class _Text(_Cached):
    type: Literal["text"]
    text: str
    citations: Annotated[List[Json], Field(max_length=0)] = []
    parsed_output: Any = None

    def part(self) -> Json:
        return text_part(self.text)


class _ImageData(Fields):
    type: Literal["base64"]
    media_type: Literal["image/png", "image/jpeg", "image/webp", "image/gif"]
    data: str


class _Image(_Cached):
    type: Literal["image"]
    source: _ImageData

    def part(self) -> Json:
        return image_part(f"data:{self.source.media_type};base64,{self.source.data}")


class _Thinking(Fields):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class _ToolUse(_Cached):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json
    caller: Json = {}


class _ToolResult(_Cached):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | List[Annotated[_Text | _Image, Field(discriminator="type")]] = ""
    is_error: bool = False

    def message(self) -> Json:
        """No chat template has a place for an error, so the text says it."""
        parts = parts_of(self.content)
        content = [text_part("Error:"), *parts] if self.is_error else parts
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class _UserMessage(Fields):
    role: Literal["user", "system"]
    content: str | List[Annotated[_Text | _Image | _ToolResult, Field(discriminator="type")]]

    def add_to(self, messages: list[Json]) -> None:
        """Neighbours of one role are one turn."""
        for block in [_Text(type="text", text=self.content)] if isinstance(self.content, str) else self.content:
            if isinstance(block, _ToolResult):
                messages.append(block.message())
            elif messages and messages[-1]["role"] == self.role:
                messages[-1]["content"].append(block.part())
            else:
                messages.append({"role": self.role, "content": [block.part()]})


class _AssistantMessage(Fields):
    role: Literal["assistant"]
    content: str | List[Annotated[_Text | _Thinking | _ToolUse, Field(discriminator="type")]]

    def add_to(self, messages: list[Json]) -> None:
        add_to_reply(messages)
        for block in [_Text(type="text", text=self.content)] if isinstance(self.content, str) else self.content:
            if isinstance(block, _Text):
                add_to_reply(messages, parts=[block.part()])
            elif isinstance(block, _Thinking):
                add_to_reply(messages, reasoning=block.thinking)
            else:
                add_to_reply(messages, call=tool_call(block.id, block.name, block.input))


class _Tool(_Cached):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool = False
    defer_loading: Literal[False] = False
    eager_input_streaming: bool = False


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def for_the_engine(self) -> str | Json:
        if (self.type == "tool") != (self.name is not None):
            raise ApiError(400, "tool_choice needs a name with the type tool, and with no other", "tool_choice")
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class _ThinkingOptions(Fields):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Count | None = None
    display: Literal["summarized"] = "summarized"


class _Format(Fields):
    type: Literal["json_schema"]
    body: Annotated[Json, Field(alias="schema")]


class _OutputOptions(Fields):
    effort: str | None = None
    format: _Format | None = None


class _Metadata(Fields):
    user_id: str = ""


class CountTokensBody(Sampling):
    messages: List[Annotated[_UserMessage | _AssistantMessage, Field(discriminator="role")]]
    system: str | List[_Text] = ""
    max_tokens: Count | None = None
    stop_sequences: List[str] = []
    tools: List[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingOptions = _ThinkingOptions(type="adaptive")
    output_config: _OutputOptions = _OutputOptions()
    metadata: _Metadata = _Metadata()
    chat_template_kwargs: Json = {}
    thread: Json | None = None
    # These change no answer.
    cache_control: Json = {}
    service_tier: str = "auto"
    speed: str = "standard"
    inference_geo: str = ""

    def audience(self) -> tuple[str, ...]:
        return self.metadata.user_id, "", ""

    def conversation(self) -> Conversation:
        if self.thread is not None:  # on this code, Anthropic's tool runner sends whole conversations instead
            raise ApiError(400, "thread is not supported; send all messages", "thread", "thread_unsupported_request")
        thinking, form = self.thinking, self.output_config.format
        if (thinking.type == "enabled") != (thinking.budget_tokens is not None):
            raise ApiError(400, "thinking needs budget_tokens with the type enabled, and with no other", "thinking")
        messages: list[Json] = []
        if self.system:
            messages.append({"role": "system", "content": parts_of(self.system)})
        for message in self.messages:
            message.add_to(messages)
        return Conversation(
            self,
            messages,
            tools=[function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            tool_choice=self.tool_choice.for_the_engine(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
            chat_template_kwargs=self.chat_template_kwargs,
            max_new_tokens=self.max_tokens,
            stop=self.stop_sequences,
            constraint={} if form is None else {"json_schema": form.body},
            reasoning_effort=self.output_config.effort,
            thinks=None if thinking.type == "adaptive" else thinking.type == "enabled",
            max_reasoning_tokens=thinking.budget_tokens,
        )


class MessagesBody(CountTokensBody):
    max_tokens: Count
