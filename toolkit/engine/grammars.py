"""Schemas, regular expressions and choices, as llguidance's grammars for one vocabulary."""

import json
import threading
from collections.abc import Sequence
from typing import Any

from graphswitch.core.grammar_matcher import GrammarMatcher
from graphswitch.core.request import Request

from .params import SamplingParams

# With free white space, a weak model may never end.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Any) -> str:
    """As the body of a Lark rule. Its text has no line break."""
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING})


def rule_of(params: SamplingParams) -> str | None:
    """The body of a Lark rule for what the whole output must be, unless that is anything or a whole grammar."""
    if params.json_schema is not None:
        return json_rule(json.loads(str(params.json_schema)))
    if params.regex is not None:
        from llguidance import regex_to_lark

        return f"/{regex_to_lark(params.regex, '')}/" if params.regex else '""'
    return " | ".join(json.dumps(choice, ensure_ascii=False) for choice in params.choices) or None


def grammar_of(params: SamplingParams) -> str | None:
    return params.grammar if (rule := rule_of(params)) is None else f"start: {rule}"


def _limits_for(grammar: str) -> Any:
    """llguidance's own fail in mid-answer for a few thousand choices or optional fields, so they grow with the size.

    They bound the time of a mask, for which the whole batch waits.
    """
    from llguidance import LLParserLimits

    usual = LLParserLimits()
    in_row, in_step = max(usual.max_items_in_row, len(grammar) // 2), max(usual.step_max_items, 2 * len(grammar))
    return LLParserLimits(max_items_in_row=in_row, step_max_items=in_step, verbose_errors=False)


class Grammars:
    """llguidance's view of the tokenizer takes about a second to make, so it is made when it is first needed."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._made: tuple[object, Any] = None, None
        self._compiled: tuple[object, Any] = None, None  # the last grammar, which a batch's requests often share

    def end_ids(self, own: Sequence[int]) -> tuple[int, ...]:
        """The tokens that end a grammar's text, given the model's own end tokens."""
        if not getattr(self._tokenizer, "is_fast", False):
            raise ValueError("structured output needs a tokenizer of the tokenizers library; give the engine one")
        if not own and self._tokenizer.eos_token_id is None:
            raise ValueError("structured output needs an end token, and neither the model nor its tokenizer has one")
        return tuple(own) or (self._tokenizer.eos_token_id,)

    def vocabulary(self, vocab: int, end_ids: Sequence[int]) -> Any:
        from llguidance import hf

        key = max(vocab, len(self._tokenizer)), list(self.end_ids(end_ids))
        with self._lock:
            if self._made[0] != key:
                self._made = key, hf.from_tokenizer(self._tokenizer, *key)
            return self._made[1]

    def new_matcher(self, request: Request, vocab: int) -> GrammarMatcher | None:
        """Raises ValueError for a grammar that is wrong, too large, or asks for what cannot be guaranteed."""
        if (grammar := request.settings.grammar) is None:
            return None
        from llguidance import LLMatcher

        end_ids = request.settings.model_end_ids
        vocabulary, (last_key, matcher) = self.vocabulary(vocab, end_ids), self._compiled
        if (key := (vocabulary, request.options.salt, grammar)) != last_key:
            limits = _limits_for(grammar)
            matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=limits)
            if not (trial := GrammarMatcher(matcher, vocab, end_ids)).mask_after([]).any():
                raise ValueError(f"the schema or grammar cannot be used: {trial.problem or 'it allows no text'}")
            self._compiled = key, matcher
        return GrammarMatcher(matcher.deep_copy(), vocab, end_ids)
