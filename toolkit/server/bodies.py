"""The fields of each request's body. Any other is refused by its name."""

import json
from hashlib import sha256
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from graphswitch.engine.params import SamplingParams

from .errors import ApiError
from .limits import MAX_SEQUENCES

T = TypeVar("T")
_List = Annotated[list[T], Field(fail_fast=True)]  # or else each bad entry would get an error of its own
Texts = str | _List[str] | _List[int] | _List[_List[int]]
_NAMED_AS_IN_THE_ENGINE = {
    "temperature",
    "top_p",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logit_bias",
    "ignore_eos",
    "stop",
    "seed",
}


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _StreamOptions(_Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class _Schema(_Fields):
    name: str = ""
    description: str | None = None
    body: Annotated[dict[str, Any], Field(alias="schema")] = {}
    strict: bool | None = None  # the schema is enforced either way


class _ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _StructuredOutputs(_Fields):
    """As vLLM takes it."""

    schema_: Annotated[dict[str, Any] | str | None, Field(alias="json")] = None
    regex: str | None = None
    choice: Annotated[_List[str] | None, Field(min_length=1)] = None
    grammar: str | None = None


class Sampling(_Fields):
    model: str
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    n: Annotated[int, Field(ge=1, le=MAX_SEQUENCES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: Annotated[int | None, Field(ge=-(2**63), lt=2**63)] = None
    stop: str | _List[str] = []
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    # The rest are not OpenAI's.
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: float = 0
    repetition_penalty: float = 1
    min_tokens: Annotated[int, Field(ge=0)] = 0
    ignore_eos: bool = False
    cache_salt: str = ""
    structured_outputs: _StructuredOutputs = _StructuredOutputs()

    def params(self, client: str, max_new_tokens: int, **more: Any) -> SamplingParams:
        """Requests share cached prefixes only if they have the same client, user, cache key and salt."""
        audience = client, self.user, self.safety_identifier, self.prompt_cache_key, self.cache_salt
        same_names = self.model_dump(include=_NAMED_AS_IN_THE_ENGINE)
        return SamplingParams(
            max_new_tokens,
            min_new_tokens=self.min_tokens,
            top_k=max(self.top_k, 0),
            cache_salt=sha256(json.dumps(audience).encode()).hexdigest(),
            **same_names,
            **self._output_constraint(),
            **more,
        )

    def _output_constraint(self) -> dict[str, Any]:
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


class ChatBody(Sampling):
    messages: _List[dict[str, Any]]
    max_tokens: Annotated[int | None, Field(ge=1)] = None
    max_completion_tokens: Annotated[int | None, Field(ge=1)] = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: _List[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    # These change no answer, here or at OpenAI.
    metadata: dict[str, str] = {}
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: _List[Literal["text"]] = []

    @property
    def has_images(self) -> bool:
        contents = (message.get("content") for message in self.messages)
        parts = (part for content in contents if isinstance(content, list) for part in content)
        return any(isinstance(part, dict) and "image_url" in part for part in parts)


class CompletionBody(Sampling):
    prompt: Texts
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: Annotated[int | None, Field(ge=0, le=20)] = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class EmbeddingBody(_Fields):
    model: str
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    user: str = ""


def each_of(name: str, texts: Texts, limit: int) -> list[Any]:
    """One text, or one list of ids, counts as a list of one."""
    items: list[Any] = [texts] if isinstance(texts, str) or (texts and isinstance(texts[0], int)) else list(texts)
    if not 0 < len(items) <= limit:
        raise ApiError(400, f"{name} must have from 1 to {limit:,} entries, but has {len(items):,}", name)
    return items
