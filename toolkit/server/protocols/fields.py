"""The fields that the bodies of requests have in common. One that a body does not know is refused by its name."""

import json
from hashlib import sha256
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from graphswitch.engine.params import SamplingParams
from graphswitch.server.errors import ApiError

T = TypeVar("T")
Json = dict[str, Any]
List = Annotated[list[T], Field(fail_fast=True)]  # or else each bad entry would get an error of its own
Texts = str | List[str] | List[int] | List[List[int]]
Count = Annotated[int, Field(ge=1)]
_NAMED_AS_IN_THE_ENGINE = {
    "temperature",
    "top_p",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logit_bias",
    "ignore_eos",
    "seed",
}


class Fields(BaseModel):
    """A field that is null counts as left out."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if type(given) is dict else given


class Body(Fields):
    model: str


class Sampling(Body):
    """Every route that generates takes all of these, whether or not its own protocol has them."""

    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: Annotated[int | None, Field(ge=-(2**63), lt=2**63)] = None
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: float = 0
    repetition_penalty: float = 1
    min_tokens: Annotated[int, Field(ge=0)] = 0
    ignore_eos: bool = False
    cache_salt: str = ""

    def audience(self) -> tuple[str, ...]:
        """The fields that say on whose behalf the client asks."""
        return ()

    def params(self, client: str, max_new_tokens: int, **more: Any) -> SamplingParams:
        """Requests share cached prefixes only if they have the same client, audience and salt."""
        return SamplingParams(
            max_new_tokens,
            min_new_tokens=self.min_tokens,
            top_k=max(self.top_k, 0),
            cache_salt=sha256(json.dumps([client, *self.audience(), self.cache_salt]).encode()).hexdigest(),
            **self.model_dump(include=_NAMED_AS_IN_THE_ENGINE),
            **more,
        )


class OpenAISampling(Sampling):
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    # These change no answer.
    metadata: dict[str, str] = {}
    service_tier: str = "auto"
    prompt_cache_retention: str = ""
    prompt_cache_options: Json = {}

    def audience(self) -> tuple[str, ...]:
        return self.user, self.safety_identifier, self.prompt_cache_key


def each_of(name: str, texts: Texts, limit: int) -> list[Any]:
    """One text, or one list of ids, counts as a list of one."""
    items: list[Any] = [texts] if isinstance(texts, str) or (texts and isinstance(texts[0], int)) else list(texts)
    if not 0 < len(items) <= limit:
        raise ApiError(400, f"{name} must have from 1 to {limit:,} entries, but has {len(items):,}", name)
    return items
