"""OpenAI's Chat Completions and Completions."""

import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Literal

from pydantic import Field
from pydantic_core import to_json

from graphswitch.server.errors import ApiError
from graphswitch.server.limits import MAX_SEQUENCES

from .choices import Choice
from .conversation import Conversation
from .fields import Count, Fields, Json, List, OpenAISampling, Texts
from .writer import Usage, Writer

_DONE = b"data: [DONE]\n\n"


class _StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False


class _Schema(Fields):
    name: str = ""
    description: str = ""
    body: Annotated[Json, Field(alias="schema")] = {}
    strict: bool = False  # the schema is enforced either way


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _StructuredOutputs(Fields):
    """As vLLM takes it."""

    schema_: Annotated[Json | str | None, Field(alias="json")] = None
    regex: str | None = None
    choice: Annotated[List[str] | None, Field(min_length=1)] = None
    grammar: str | None = None


class _CompletionFields(OpenAISampling):
    n: Annotated[int, Field(ge=1, le=MAX_SEQUENCES)] = 1
    stream_options: _StreamOptions = _StreamOptions()
    stop: str | List[str] = []
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    structured_outputs: _StructuredOutputs = _StructuredOutputs()

    def constraint(self) -> Json:
        form, vllm = self.response_format, self.structured_outputs
        if (form.type == "json_schema") != (form.json_schema is not None):
            raise ApiError(
                400, "response_format needs json_schema with that type, and with no other", "response_format"
            )
        if form.type == "text":
            return {"json_schema": vllm.schema_, "regex": vllm.regex, "choices": vllm.choice, "grammar": vllm.grammar}
        if vllm != _StructuredOutputs():
            raise ApiError(400, "structured_outputs cannot go with response_format", "structured_outputs")
        return {"json_schema": {"type": "object"} if form.json_schema is None else form.json_schema.body}


class ChatBody(_CompletionFields):
    messages: List[Json]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: List[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    modalities: List[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
    # These change no answer.
    store: bool = False
    prediction: Json = {}

    def conversation(self) -> Conversation:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        if self.add_generation_prompt == self.continue_final_message:
            problem = "add_generation_prompt must be false with continue_final_message, and true without"
            raise ApiError(400, problem, "add_generation_prompt")
        return Conversation(
            self,
            self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=self.chat_template_kwargs,
            max_new_tokens=min(filter(None, (self.max_completion_tokens, self.max_tokens)), default=None),
            stop=self.stop,
            constraint=self.constraint(),
            n=self.n,
            logprobs=self.top_logprobs if self.logprobs else None,
            reasoning_effort=self.reasoning_effort,
        )


class CompletionBody(_CompletionFields):
    prompt: Texts
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: Annotated[int | None, Field(ge=0, le=20)] = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class CompletionWriter(Writer):
    """`choices` has `body.n` for each prompt in turn."""

    def __init__(self, body: ChatBody | CompletionBody, choices: Sequence[Choice]) -> None:
        self.jobs, self._body, self._choices = [choice.job for choice in choices], body, choices
        kind, prefix = "text_completion", "cmpl"
        if isinstance(body, ChatBody):
            kind, prefix = "chat.completion.chunk" if body.stream else "chat.completion", "chatcmpl"
        id_ = f"{prefix}-{secrets.token_hex(12)}"
        self._envelope: Json = {"id": id_, "object": kind, "created": int(time.time()), "model": body.model}
        if body.stream_options.include_usage:
            self._envelope["usage"] = None

    def usage(self) -> Usage:
        one_per_prompt = [job.result() for job in self.jobs[:: self._body.n]]
        return Usage(
            prompt=sum(len(result.prompt_token_ids) for result in one_per_prompt),
            cached=sum(result.cached_tokens for result in one_per_prompt),
            new=sum(choice.new_tokens() for choice in self._choices),
        )

    def whole(self) -> Json:
        """An answer may be large, so each choice is made only as it is serialised."""
        choices = ({"index": index} | choice.whole() for index, choice in enumerate(self._choices))
        return self._envelope | {"choices": choices, "usage": self._usage()}

    def streams(self) -> list[AsyncIterator[bytes]]:
        return [self._chunks(index, choice) for index, choice in enumerate(self._choices)]

    def end(self) -> bytes:
        if not self._body.stream_options.include_usage:
            return _DONE
        return _event(self._envelope | {"choices": [], "usage": self._usage()}) + _DONE

    def failure(self, error: ApiError) -> bytes:
        return _event(error.for_openai()) + _DONE

    async def _chunks(self, index: int, choice: Choice) -> AsyncIterator[bytes]:
        async for chunk in choice.chunks():
            yield _event(self._envelope | {"choices": [chunk | {"index": index}]})

    def _usage(self) -> Json:
        prompt, cached, new = self.usage()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _event(data: Json) -> bytes:
    return b"data: %b\n\n" % to_json(data)
