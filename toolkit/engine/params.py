"""One request's settings, as users give them."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from . import checks
from .schemas import check_schema

MAX_STOPS, MAX_STOP_LENGTH, MAX_IDS, MAX_LOGPROBS = 64, 256, 2**18, 1024
MAX_PROCESSORS, MAX_BIASES, MAX_GRAMMAR_LENGTH, MAX_SALT_LENGTH = 64, 1024, 2**17, 1024
MAX_NAME_LENGTH = 256  # of an adapter
FORMATS = ("json_schema", "regex", "choices", "grammar")
_FILTERS = ("top_k", "top_p", "min_p")
_RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
    "presence_penalty": (-1e6, 1e6),
}
_OPTIONAL_INTEGERS = {
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
    "think_end_id": (0, 2**24),
    "think_newline_id": (0, 2**24),
}


@dataclass(frozen=True)
class SamplingParams:
    """How a request picks its tokens and when it ends. A bad value is refused here, by its field's name.

    Attributes:
        max_new_tokens: the output also ends at the model's context.
        temperature: 0 is greedy, as is leaving it out.
        top_k, top_p, min_p: off at 0, 1 and 0. They need a temperature.
        seed: by default, one is drawn from torch's generator for each sampled request.
        stop: a string, or several. The text ends before the first that appears.
        min_new_tokens: below this, the end tokens and `stop_token_ids` are banned.
        repetition_penalty: it counts the prompt and the output. The frequency and presence penalties count the output.
        stop_token_ids: further end tokens.
        stop_sequences: lists of ids that end the output.
        banned_token_ids: never picked.
        ignore_eos: the model's own end tokens do not end the output.
        logprobs: True for each token's log-probability; a number for that many of the likeliest too.
        hidden_states: return the final hidden state at each position.
        think_end_id, think_newline_id: the tokens that end a reasoning model's thinking.
        after_think_ids: the only ones allowed after newline, end of thinking, newline, newline.
        logits_processors: functions of (input_ids [1, tokens], scores [1, vocab]) that return scores, as transformers'
            do. They run in order on the engine's thread, after the penalties and before the temperature.
        logit_bias: a number to add to the logit of each of these ids.
        json_schema, regex, choices, grammar: what the output must be. Give at most one. A grammar is llguidance's Lark.
        prompt_logprobs: as `logprobs`, for the prompt's own tokens.
        cache_salt: only requests with the same salt share prefixes.
        skip_special_tokens: leave them out of the text. An end token is left out in any case.
        adapter: the name of one of the engine's LoRA adapters.
    """

    max_new_tokens: int = 256
    temperature: float = None  # type: ignore[assignment]  # it is a number once it has been checked
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    min_new_tokens: int = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    stop_token_ids: Sequence[int] = ()
    stop_sequences: Sequence[Sequence[int]] = ()
    banned_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: bool | int | None = None
    hidden_states: bool = False
    think_end_id: int | None = None
    think_newline_id: int | None = None
    after_think_ids: Sequence[int] = ()
    logits_processors: Sequence[Callable[[Any, Any], Any]] = ()
    logit_bias: Mapping[int, float] | Sequence[tuple[int, float]] = ()
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choices: Sequence[str] = ()
    grammar: str | None = None
    prompt_logprobs: bool | int | None = None
    cache_salt: str = ""
    skip_special_tokens: bool = True
    adapter: str | None = None

    def __post_init__(self) -> None:
        fields: dict[str, Any] = vars(self)
        has_temperature = fields["temperature"] is not None
        if not has_temperature:
            fields["temperature"] = 0.0
        for name in _FILTERS:  # None is off, as in transformers
            if fields[name] is None:
                fields[name] = getattr(SamplingParams, name)
        for name, (low, high) in _RANGES.items():
            fields[name] = checks.number(name, fields[name], low, high)
        fields["max_new_tokens"] = checks.integer("max_new_tokens", self.max_new_tokens, 1)
        fields["min_new_tokens"] = checks.integer("min_new_tokens", self.min_new_tokens, 0, self.max_new_tokens)
        fields["top_k"] = checks.integer("top_k", self.top_k, 0)
        for name in _FILTERS:
            if not has_temperature and fields[name] != getattr(SamplingParams, name):
                raise ValueError(f"{name} needs a temperature, since without one decoding is greedy")
        for name in ("logprobs", "prompt_logprobs"):
            if isinstance(fields[name], bool):  # True asks for no alternatives
                fields[name] = 0 if fields[name] else None
        for name, (low, high) in _OPTIONAL_INTEGERS.items():
            if fields[name] is not None:
                fields[name] = checks.integer(name, fields[name], low, high)
        for name in ("ignore_eos", "hidden_states", "skip_special_tokens"):
            checks.flag(name, fields[name])
        for name in ("stop_token_ids", "banned_token_ids", "after_think_ids"):
            fields[name] = checks.token_ids(name, fields[name], MAX_IDS)
        fields["stop"] = checks.listed("stop", [self.stop] if isinstance(self.stop, str) else self.stop, MAX_STOPS)
        if not all(isinstance(stop, str) for stop in self.stop):
            raise TypeError("stop must be a string or a list of strings; for ids, use stop_token_ids")
        sequences = checks.listed("stop_sequences", self.stop_sequences, MAX_STOPS)
        fields["stop_sequences"] = tuple(
            checks.token_ids("one of stop_sequences", s, MAX_STOP_LENGTH) for s in sequences
        )
        for name in ("stop", "stop_sequences"):
            if not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in fields[name]):
                raise ValueError(f"each of {name} must have a length from 1 to {MAX_STOP_LENGTH}")
        fields["logits_processors"] = checks.listed("logits_processors", self.logits_processors, MAX_PROCESSORS)
        if not all(map(callable, self.logits_processors)):
            raise TypeError("logits_processors must be a list of functions that take input_ids and scores")
        if self.after_think_ids and None in (self.think_end_id, self.think_newline_id):
            raise ValueError("after_think_ids needs think_end_id and think_newline_id")
        if self.think_newline_id is not None and self.think_end_id is None:
            raise ValueError("think_newline_id needs think_end_id")
        fields["logit_bias"] = _biases(self.logit_bias)
        checks.text("cache_salt", self.cache_salt, MAX_SALT_LENGTH)
        if self.adapter is not None:
            checks.text("adapter", self.adapter, MAX_NAME_LENGTH)
        self._check_format(fields)

    def _check_format(self, fields: dict[str, Any]) -> None:
        fields["json_schema"] = None if self.json_schema is None else _schema_text(self.json_schema)
        fields["choices"] = checks.listed("choices", self.choices, MAX_GRAMMAR_LENGTH)
        for choice in self.choices:
            checks.text("each of choices", choice, MAX_GRAMMAR_LENGTH)
        given = [name for name in FORMATS if fields[name] not in (None, ())]
        for name in given:
            checks.text(name, "|".join(self.choices) if name == "choices" else fields[name], MAX_GRAMMAR_LENGTH)
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} cannot go together; give one")
        if given and (self.ignore_eos or self.min_new_tokens):
            raise ValueError(f"{given[0]} decides where the output may end, so leave out ignore_eos and min_new_tokens")


@dataclass(frozen=True)
class ReplyParams(SamplingParams):
    """Those of a conversation's next turn.

    Attributes:
        turn_end_ids: further end tokens, which are left out of the text.
        mark_ids: special tokens that stay in the text, since the reply is read by them.
        continues: its text goes on from the prompt's, and so may begin with a space.
    """

    turn_end_ids: tuple[int, ...] = ()
    mark_ids: tuple[int, ...] = ()
    continues: bool = False

    @staticmethod
    def of(params: SamplingParams, turn_end_ids: tuple[int, ...]) -> "ReplyParams":
        fields: dict[str, Any] = vars(params) | {"turn_end_ids": () if params.ignore_eos else turn_end_ids}
        return ReplyParams(**fields)


def _biases(given: Any) -> tuple[tuple[int, float], ...]:
    """JSON writes the ids as text."""
    pairs = checks.listed("logit_bias", given.items() if isinstance(given, Mapping) else given, MAX_BIASES)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise TypeError("logit_bias must map token ids to numbers")
    ids = (int(id_) if isinstance(id_, str) and id_.isdecimal() and len(id_) < 12 else id_ for id_, _ in pairs)
    biases = (checks.number("a bias in logit_bias", bias, -1e6, 1e6) for _, bias in pairs)
    return tuple(dict(zip(checks.token_ids("logit_bias", ids, MAX_BIASES), biases, strict=True)).items())


def _schema_text(schema: Any) -> str:
    """It is kept as text, so that the object stays frozen."""
    if not isinstance(schema, str | Mapping):
        raise TypeError("json_schema must be a JSON object, as a dict or as text")
    try:
        text = schema if isinstance(schema, str) else json.dumps(dict(schema), allow_nan=False)
        return _checked_schema(checks.text("json_schema", text, MAX_GRAMMAR_LENGTH))
    except (json.JSONDecodeError, RecursionError, TypeError) as error:
        raise ValueError(f"json_schema is not valid JSON ({error})") from None


@lru_cache(maxsize=16)
def _checked_schema(text: str) -> str:
    """Remembered, so that a million requests with one schema share one string."""
    if not isinstance(schema := json.loads(text), dict):
        raise ValueError("json_schema must be a JSON object")
    check_schema("json_schema", schema)
    return json.dumps(schema, allow_nan=False)
