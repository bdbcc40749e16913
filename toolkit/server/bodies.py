"""The requests' bodies: their limits, and the fields that are honoured. Any other is refused by its name."""

import asyncio
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from graphswitch.frontend.params import SamplingParams

from .errors import ApiError

MOST_BYTES, MOST_NESTING, MOST_SEQUENCES, MOST_INPUTS = 16 * 2**20, 64, 128, 2048
PATIENCE = 30.0  # seconds for a body to arrive, and for a client to take the next part of a stream
B = TypeVar("B", bound=BaseModel)
Texts = str | list[str] | list[int] | list[list[int]]


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _StreamOptions(_Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class _Schema(_Fields):
    name: str = ""
    description: str | None = None
    body: Annotated[dict[str, Any], Field(alias="schema")] = {}
    strict: bool | None = None  # it always is


class _ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _Structure(_Fields):
    """As vLLM takes it."""

    schema_: Annotated[dict[str, Any] | str | None, Field(alias="json")] = None
    regex: str | None = None
    choice: Annotated[list[str] | None, Field(min_length=1)] = None
    grammar: str | None = None


class Sampling(_Fields):
    model: str
    user: str = ""
    n: Annotated[int, Field(ge=1, le=MOST_SEQUENCES)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: Annotated[int | None, Field(ge=-(2**63), lt=2**63)] = None
    stop: str | list[str] = []
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    # The rest are not OpenAI's.
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: float = 0
    repetition_penalty: float = 1
    min_tokens: Annotated[int, Field(ge=0)] = 0
    ignore_eos: bool = False
    cache_salt: str = ""
    structured_outputs: _Structure = _Structure()

    def params(self, most: int, **more: Any) -> list[SamplingParams]:
        """For each of the `n` choices. The first has the request's own seed."""
        shared = (
            "temperature top_p min_p frequency_penalty presence_penalty repetition_penalty logit_bias ignore_eos stop"
        )
        given = {name: getattr(self, name) for name in (*shared.split(), "cache_salt")} | more | self._format()
        given |= {"top_k": max(self.top_k, 0), "min_new_tokens": self.min_tokens}
        return [SamplingParams(most, seed=None if self.seed is None else self.seed + i, **given) for i in range(self.n)]

    def _format(self) -> dict[str, Any]:
        form, own = self.response_format, self.structured_outputs
        if (form.type == "json_schema") != (form.json_schema is not None):
            raise ApiError(
                400, "response_format needs json_schema with that type, and with no other", "response_format"
            )
        if form.type == "text":
            return {"json_schema": own.schema_, "regex": own.regex, "choices": own.choice, "grammar": own.grammar}
        if own != _Structure():
            raise ApiError(400, "structured_outputs cannot go with response_format", "structured_outputs")
        return {"json_schema": {"type": "object"} if form.json_schema is None else form.json_schema.body}


class ChatBody(Sampling):
    messages: list[dict[str, Any]]
    max_tokens: Annotated[int | None, Field(ge=1)] = None
    max_completion_tokens: Annotated[int | None, Field(ge=1)] = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    # These change no answer, here or at OpenAI.
    metadata: dict[str, str] = {}
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: list[Literal["text"]] = []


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


def each_of(name: str, texts: Texts, most: int) -> list[Any]:
    """One text, or one list of ids, counts as a list of one."""
    items: list[Any] = [texts] if isinstance(texts, str) or (texts and isinstance(texts[0], int)) else list(texts)
    if not 0 < len(items) <= most:
        raise ApiError(400, f"{name} must have from 1 to {most:,} entries, but has {len(items):,}", name)
    return items


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the body is larger than the limit of {MOST_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(PATIENCE):
            async for chunk in request.stream():
                if len(body) + len(chunk) > MOST_BYTES:
                    raise too_large
                body += chunk
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the body did not arrive within {PATIENCE:g} seconds") from None
    return bytes(body)


def parsed(body: bytes, kind: type[B]) -> B:
    """A field that is null counts as left out."""
    try:
        value = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON, or nests more than {MOST_NESTING} deep ({error})") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    level: list[Any] = [value]
    for _ in range(MOST_NESTING):
        level = [
            x for each in level for x in (each.values() if type(each) is dict else each) if type(x) in (dict, list)
        ]
    if level:
        raise ApiError(400, f"the body nests more than {MOST_NESTING} deep")
    try:
        return kind.model_validate({name: field for name, field in value.items() if field is not None})
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        name = ".".join(str(step)[:64] for step in first["loc"] if step not in ("str", "list[str]"))
        if first["type"] == "extra_forbidden":
            raise ApiError(400, f"{name} is not supported", name, "unsupported_parameter") from None
        raise ApiError(400, f"{name}: {first['msg']}", name) from None
