"""Learns a model's marks from how its template renders the assistant's turn in each probe."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import regex

from graphswitch.engine.delivery.results import Piece

from . import probes
from .arguments import Bracketed, Tagged
from .marks import NAME, TAG, WORD, common_start, pattern_of
from .messages import Message
from .probes import ANSWER, ARGUMENTS, ASKED, ASKED_AGAIN, KEYS, NAMES, QUESTION, THOUGHT, VALUES, Render, turn
from .replies import ReplyReader
from .reply_format import CallFormat, Reasoning, ReplyFormat
from .tools import read_tools

_THINKING_SWITCHES = "enable_thinking", "thinking"
_OBJECT_HEAD = regex.compile(rf'\{{\s*(?:"\w+":\s*"[^"]*",\s*)*"(?:tool_)?name":\s*"{NAME}",\s*"\w+":\s*\Z')


class Turn(NamedTuple):
    """What the probes without tools show.

    Attributes:
        header: from the end of the user's text to where the model begins.
        reasoning: its marks, if the template renders any. `close` then goes all the way to the answer.
        before_answer: what opens an answer that has no reasoning.
        trailer: what the template adds to a conversation that ends with the assistant, beyond the end of that turn.
    """

    header: str = ""
    reasoning: Reasoning | None = None
    before_answer: str = ""
    after_answer: str = ""
    end_token: str | None = None
    trailer: str = ""

    def with_reasoning(self, known: Reasoning | None) -> ReplyFormat:
        """`known` counts if the template renders none."""
        reasoning = self.reasoning or known
        before = _without_reasoning(self.before_answer, reasoning)
        if reasoning is not None and before.strip() and reasoning.close.removesuffix(before).strip():
            reasoning = reasoning._replace(close=reasoning.close.removesuffix(before))
        if reasoning is not None and reasoning.open.startswith(" "):  # the header ends before a space
            before = before or " "
        ends = () if self.end_token is None else (self.end_token,)
        return ReplyFormat(reasoning, (), (before,) if before else (), self.after_answer, ends)


def _after_question(render: Render, later: Sequence[Message], tools: Sequence[object] = (), **options: bool) -> str:
    options = {"add_generation_prompt": not later} | dict.fromkeys(_THINKING_SWITCHES, True) | options
    return _between(render([QUESTION, *later], tools, **options), ASKED)


def _between(text: str, start: str = "", end: str | None = None) -> str:
    """Raises ValueError unless both are there."""
    text = text[text.index(start) + len(start) :]
    return text if end is None else text[: text.index(end)]


def _without_reasoning(text: str, reasoning: Reasoning | None) -> str:
    """Templates write empty reasoning, or just its closing mark, where there was none."""
    if reasoning is None:
        return text
    opened = pattern_of(reasoning.open, after="lines").match(text)
    rest = text[opened.end() :] if opened else text
    closed = pattern_of(reasoning.close, "lines", "lines").match(rest)
    return rest[closed.end() :] if closed else rest


def _tokens_in(text: str, added: Collection[str]) -> list[str]:
    return sorted((token for token in added if token in text), key=lambda token: (text.index(token), -len(token)))


def learn_turn(render: Render, added: Collection[str], eos: str | None) -> Turn:
    """Whatever a template cannot render counts as plain text."""
    try:
        prompt = _after_question(render, [])
        hurried = _after_question(render, [], (), **dict.fromkeys(_THINKING_SWITCHES, False))
        plain = _after_question(render, [turn(ANSWER)])
        always_prompts = plain == _after_question(render, [turn(ANSWER)], add_generation_prompt=True)
        earlier = _after_question(render, probes.CONVERSATION[1:], add_generation_prompt=True)
        thoughtful = _after_question(render, [turn(ANSWER, thought=THOUGHT)])
        past = common_start(*(_between(text, end=ANSWER) for text in (plain, earlier, thoughtful)))
        ending, to_next = _between(plain, ANSWER), _between(earlier, ANSWER, ASKED_AGAIN)
    except ValueError:
        return Turn()
    header = _header(past, prompt, hurried)
    trailer = _another_turn(ending, prompt) if always_prompts else ""
    if eos and eos not in to_next and ending.rstrip().endswith(eos) and _tokens_in(ending, added)[1:]:
        trailer = ending[ending.rindex(eos) :]  # it closes a whole conversation
    ending = ending.removesuffix(trailer)
    end_token = next(iter(_tokens_in(ending, added)[::-1] or _tokens_in(to_next, added)), None)
    after_answer = ending.rpartition(end_token)[0] if end_token and end_token in ending else ending
    reasoning = _reasoning(_between(thoughtful, header, ANSWER), prompt.removeprefix(header), header)
    return Turn(header, reasoning, _between(plain, header, ANSWER), after_answer, end_token, trailer)


def _header(past: str, prompt: str, hurried: str) -> str:
    """What past turns and a new one begin with, whether or not the model is to think."""
    shared = common_start(past, prompt)
    rests = [text.removeprefix(shared) for text in (past, prompt)]
    if all(rest.strip() and not TAG.search(rest) for rest in rests):  # they only have other words for the role
        return past
    return common_start(shared, hurried) or shared  # some templates put the switch into the user's text


def _another_turn(ending: str, prompt: str) -> str:
    """For a template that always begins another turn: the part of the answer's ending that does so."""
    if ending.endswith(prompt):  # the user's turn and the assistant's end alike
        first = regex.match(rf"\s*(?:{TAG.pattern})?", prompt)
        return prompt[first.end() :] if first else prompt
    tails = (prompt[tag.start() :] for tag in TAG.finditer(prompt))
    return next((tail for tail in tails if ending.endswith(tail)), "")


def _reasoning(written: str, in_prompt: str, header: str) -> Reasoning | None:
    """`written` goes from the header to the answer. `in_prompt` is what follows the header there."""
    opening, thought, closing = written.partition(THOUGHT)
    if not opening.strip():  # then the prompt always opens it
        opening = in_prompt.strip().removesuffix(closing.strip())
        opening = opening or "".join(regex.findall(rf"(?:{TAG.pattern})\s*\Z", header))
    return Reasoning(opening, closing) if thought and opening.strip() and closing.strip() else None


def learn_calls(render: Render, seen: Turn, form: ReplyFormat, added: Collection[str]) -> ReplyFormat:
    """What calls add to the format. Raises ValueError unless that reads the template's own calls."""

    def written(message: Message) -> str:
        text = _after_question(render, [message], probes.TOOLS).removesuffix(seen.trailer)
        return _without_reasoning(text[len(common_start(text, seen.header)) :], form.reasoning)

    def marked(text: str) -> str:
        for old, new in (*((name, NAME) for name in NAMES), *((id_, WORD) for id_ in probes.IDS)):
            text = text.replace(old, new)
        return regex.sub(r"\b\d\b", "0", text)

    opening, arguments, ending = _split_call(marked(written(turn("", ARGUMENTS))))
    two = written(turn("", ARGUMENTS, ARGUMENTS)) if _renders_two(written) else None
    head = opening[len(_before_head(opening)) :]
    first, between, tail = opening.removesuffix(head), None, ""
    if is_object := bool(_OBJECT_HEAD.fullmatch(head)):
        tail = _between(ending, end="}") + "}"
    if two is not None:
        _, _, rest = _split_call(marked(two))
        between = _split_call(rest)[0].removesuffix(head)
        tail = tail or common_start(ending, between)
        between = between.removeprefix(tail)

    end_tokens = _hand_over(render, ending.removeprefix(tail), seen, added)
    for token in end_tokens:
        ending = ending.partition(token)[0]
    before_text, after_text = "", None
    with suppress(ValueError):  # some templates have no place for text beside a call
        before_text, _, rest = marked(written(turn(ANSWER, ARGUMENTS))).partition(ANSWER)
        after_text = _split_call(rest)[0].removesuffix(head)
    if after_text is not None and after_text.strip() == first.strip():
        after_text = None
    calls = CallFormat(first, head, arguments, tail, between, ending.removeprefix(tail), after_text, is_object)
    _check(form._replace(calls=(calls,)), written(turn("", probes.NESTED)), end_tokens)
    is_opener = after_text is not None and before_text.strip() and form.before_text
    return ReplyFormat(calls=(calls,), before_text=(before_text,) if is_opener else (), end_tokens=tuple(end_tokens))


def _hand_over(render: Render, ending: str, seen: Turn, added: Collection[str]) -> list[str]:
    """The token that ends a turn after its calls. If the turn has none, it is the one that opens the result."""
    if seen.end_token and seen.end_token in ending:
        return [seen.end_token]
    if own := [token for token in _tokens_in(ending, added) if not token.startswith("</")]:
        return own[-1:]
    whole = _after_question(render, [turn("", ARGUMENTS)], probes.TOOLS)
    result = probes.said("tool", probes.RESULT, tool_call_id=probes.IDS[0])
    answered = _after_question(render, [turn("", ARGUMENTS), result], probes.TOOLS, add_generation_prompt=True)
    later = _between(answered, str(VALUES[-1]), probes.RESULT)
    return [token for token in _tokens_in(later, added) if token not in _between(whole, str(VALUES[-1]))][:1]


def _renders_two(written: Render) -> bool:
    try:
        text = written(turn("", ARGUMENTS, ARGUMENTS))
    except ValueError:
        return False
    return text.count(KEYS[0]) == 2


def _before_head(opening: str) -> str:
    """A call's head begins with its object, if it is one, and otherwise with its name."""
    found = _OBJECT_HEAD.search(opening)
    is_object = found is not None and opening.count(NAME) == 1
    return opening[: found.start() if found and is_object else opening.index(NAME)]


def _split_call(text: str) -> tuple[str, Bracketed | Tagged, str]:
    """What comes before the first call's arguments, their format, and what comes after them."""
    before = _between(text, end=KEYS[0])
    to_string, after_string = _between(text, KEYS[0], str(VALUES[0])), _between(text, str(VALUES[0]), KEYS[1])
    to_number, after_number = _between(text, KEYS[1], str(VALUES[1])), _between(text, str(VALUES[1]), KEYS[2])
    rest = _between(text, str(VALUES[2]))
    if before.rstrip('" \n').endswith("{") and to_number.strip() == '":':
        start = before.rindex("{")
        return text[:start], Bracketed(), text[json.JSONDecoder().raw_decode(text, start)[1] :]
    if to_number.strip() in ("=", ":") and (close := {"(": ")", "{": "}"}.get(before[-1:])):
        quote = to_string.removeprefix(to_number)
        return before[:-1], Bracketed(before[-1], close, to_number.strip(), after_number, quote), _between(rest, close)
    after_value = common_start(after_string, rest)
    before_key = after_string.removeprefix(after_value)
    if not (after_value.strip() and before_key.strip() and to_string.strip() and before.endswith(before_key)):
        raise ValueError("the arguments are in no known form")
    words = zip(regex.split(r"(\w+)", to_string), regex.split(r"(\w+)", to_number), strict=True)
    to_other = "".join(word if word == other else WORD for word, other in words)
    tagged = Tagged(before_key, to_string, to_other, after_value)
    return before.removesuffix(before_key), tagged, rest.removeprefix(after_value)


def _check(form: ReplyFormat, text: str, end_tokens: Sequence[str]) -> None:
    for token in end_tokens:
        text = text.rpartition(token)[0] or text
    reader = ReplyReader(form, read_tools(probes.TOOLS, "auto", is_parallel=True), in_reasoning=False)
    reply = reader.read(Piece(text, finish_reason="stop"))
    if reply.content or [json.loads(call["function"]["arguments"]) for call in reply.tool_calls] != [probes.NESTED]:
        raise ValueError("the calls cannot be read back")
