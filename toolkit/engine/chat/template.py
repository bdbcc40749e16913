"""A chat template, and what has been learnt by rendering probes with it."""

import json
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import product
from typing import Any

from . import known_formats, probes
from .layouts import Layout, Tool, lay_out, lost_by
from .learning import Turn, learn_calls, learn_turn
from .messages import Message
from .reply_format import CallFormat, Reasoning, ReplyFormat

_STAND_IN = f"mark{secrets.token_hex(8)}"  # no message can spell it, and no prompt keeps it


class ChatTemplate:
    """Each thing is learnt when it is first needed, so a conversation without tools pays nothing for them.

    Args:
        variables: for the probes, if the template cannot do without some.
    """

    def __init__(self, tokenizer: Any, source: str, variables: Mapping[str, Any]) -> None:
        self.source, self._tokenizer, self._variables = source, tokenizer, dict(variables)
        added = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items()}
        self._added = {text: id_ for text, id_ in added.items() if len(text.strip()) > 2}

    def render(
        self,
        layout: Layout,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        *,
        calls: CallFormat | None = None,
        tokenizer: Any = None,
        **options: Any,
    ) -> Any:
        """`options` go to `apply_chat_template`. Raises ValueError for whatever the template raises."""
        protected: dict[str, str] = {}

        def protect(mark: str) -> str:
            for token in self.tokens_in([mark]):
                mark = mark.replace(token, protected.setdefault(token, f"{_STAND_IN}n{self._added[token]}x"))
            return mark

        if calls is None:
            has_calls = layout.calls == "text" and any("tool_calls" in message for message in messages)
            calls = self.tool_format[1].calls[0] if has_calls else known_formats.OWN_CALLS
        given, given_tools = lay_out(layout, messages, tools, calls, protect)
        source = self.source
        if protected:  # the template itself must write our marks, since those in a message stay text
            filters = " | ".join(f"replace('{name}', {json.dumps(token)})" for token, name in sorted(protected.items()))
            source = f"{{% filter {filters} %}}{source.removesuffix(chr(10))}{{% endfilter %}}"
        options = {"add_generation_prompt": True, "tokenize": False} | self._variables | options
        try:
            return (self._tokenizer if tokenizer is None else tokenizer).apply_chat_template(
                given, tools=given_tools, chat_template=source, **options
            )
        except MemoryError:
            raise
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the chat template refuses these messages: {error}") from error

    def layout_for(self, messages: Sequence[Message], tools: Sequence[Tool], variables: Mapping[str, Any]) -> Layout:
        """The first that loses nothing. Raises ValueError if there is none."""
        is_about_tools = tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages)
        best = self.tool_format[0] if is_about_tools else self.plain_layout
        layouts = [best]
        if is_about_tools:
            if best.calls == "template":
                layouts.append(best._replace(calls="apart"))
            layouts.append(best._replace(calls="text", results_as_text=True, string_arguments=False))
        layouts.append(layouts[-1]._replace(merges=True))
        if any(part["type"] == "image" for message in messages for part in message["content"]):
            layouts = [layout._replace(parts=parts) for layout in layouts for parts in ("all", "with images")]
        problems = []
        for layout in dict.fromkeys(layouts):
            if (problem := lost_by(partial(self.render, layout, **variables), messages, tools)) is None:
                return layout
            problems.append(problem)
        raise ValueError(problems[0])

    def tokens_in(self, marks: Iterable[str]) -> dict[str, int]:
        """The tokenizer's added tokens that the marks spell, with their ids."""
        text = "\0".join(marks)
        return {token: id_ for token, id_ in self._added.items() if token in text}

    @cached_property
    def renders(self) -> bool:
        return self._first_that_keeps([self.plain_layout], [probes.QUESTION], ()) is not None

    @cached_property
    def plain_layout(self) -> Layout:
        empty_fields = (), ("tools",), ("reasoning_content",)
        layouts = [Layout(parts, empty_fields=empty) for empty in empty_fields for parts in ("none", "all")]
        found = self._first_that_keeps(layouts, probes.CONVERSATION, ())
        return found or self._first_that_keeps(layouts, [probes.QUESTION], ()) or Layout()

    @cached_property
    def turn_format(self) -> ReplyFormat:
        """Without its calls. The tokenizer's own response template counts for what the probes do not show."""
        if self._is_harmony:
            return known_formats.HARMONY._replace(calls=())
        known = (marks for sign, marks in known_formats.REASONING.items() if sign in self.source)
        return self._turn.with_reasoning(self._declared_reasoning() or next(known, None))

    @cached_property
    def tool_format(self) -> tuple[Layout, ReplyFormat]:
        """The layout for tools, and what calls add to a reply's format."""
        plain = self.plain_layout
        listings = [plain._replace(tools=place) for place in ("template", "message")]
        if (listing := self._first_that_keeps(listings, [probes.QUESTION], probes.TOOLS)) is not None:
            native = self._first_that_keeps(self._native_layouts(listing), probes.WITH_CALLS, probes.TOOLS)
            if (form := self._calls_format(native)) is not None:
                as_text = [listing._replace(calls="text", results_as_text=flag) for flag in (False, True)]
                layout = native or self._first_that_keeps(as_text, probes.WITH_CALLS, probes.TOOLS, form.calls[0])
                calls = *form.calls, *known_formats.MORE_CALLS.get(form.calls[0], ())
                return layout or as_text[-1], form._replace(calls=calls)
        own = plain._replace(tools="text", calls="text", results_as_text=True)
        return own, ReplyFormat(calls=(known_formats.OWN_CALLS,))

    def reply_format(self, with_calls: bool) -> ReplyFormat:
        form = self.turn_format
        if with_calls:
            _, more = self.tool_format
            form = form._replace(
                calls=more.calls,
                before_text=tuple(dict.fromkeys((*form.before_text, *more.before_text))),
                end_tokens=tuple(dict.fromkeys((*form.end_tokens, *more.end_tokens))),
            )
        # A token that also lies within a turn cannot end it. It is then only dropped from the end of the text.
        within = "\0".join([*(form.reasoning or ()), *(mark for each in form.calls for mark in each.inner_marks())])
        dropped = "".join(token for token in self.turn_format.end_tokens if token in within)
        ends = tuple(token for token in form.end_tokens if token not in within)
        return form._replace(after_text=form.after_text + dropped, end_tokens=ends)

    def end_ids(self, vocab: int, with_calls: bool = False) -> tuple[int, ...]:
        ids = [*map(self._added.get, self.reply_format(with_calls).end_tokens), self._tokenizer.eos_token_id]
        return tuple(dict.fromkeys(id_ for id_ in ids if id_ is not None and id_ < vocab))

    def is_in_reasoning(self, prompt: str) -> bool | None:
        """True if the prompt has opened the reasoning, False if there can be none, and None if the model decides."""
        if self.turn_format.reasoning is None:
            return False
        opening, closing = (mark.strip() for mark in self.turn_format.reasoning)
        if prompt.rstrip().endswith(closing):  # in some formats, that is also how every turn begins
            return None if self.header.rstrip().endswith(closing) else False
        return prompt.rstrip().endswith(opening) or None

    @property
    def header(self) -> str:
        """From the end of the user's text to where the model begins."""
        return self._turn.header

    @cached_property
    def _turn(self) -> Turn:
        return learn_turn(partial(self.render, self.plain_layout), self._added, self._tokenizer.eos_token)

    @property
    def _is_harmony(self) -> bool:
        return all(sign in self.source for sign in known_formats.HARMONY_SIGNS)

    def _declared_reasoning(self) -> Reasoning | None:
        fields = (getattr(self._tokenizer, "response_template", None) or {}).get("fields", {})
        for name in probes.REASONING_FIELDS:
            match fields.get(name):
                case {"open": str(opening), "close": str(closing)}:
                    return Reasoning(opening, closing)
        return None

    def _native_layouts(self, listing: Layout) -> Iterator[Layout]:
        for calls, strings, short in product(("template", "singly"), (False, True), (False, True)):
            yield listing._replace(calls=calls, string_arguments=strings, short_ids=short)  # type: ignore[arg-type]

    def _calls_format(self, native: Layout | None) -> ReplyFormat | None:
        """`native` is the layout in which the template renders calls, if it does."""
        if self._is_harmony:
            return known_formats.HARMONY
        if native is None:
            known = (calls for sign, calls in known_formats.CALLS.items() if sign in self.source)
            return next((ReplyFormat(calls=calls) for calls in known), None)
        render = partial(self.render, native._replace(calls="template"))
        try:
            return learn_calls(render, self._turn, self.turn_format, self._added)
        except ValueError:
            return None

    def _first_that_keeps(
        self, layouts: Iterable[Layout], messages: list[Message], tools: Sequence[Tool], calls: CallFormat | None = None
    ) -> Layout | None:
        for layout in layouts:
            if lost_by(partial(self.render, layout, calls=calls), messages, tools) is None:
                return layout
        return None
