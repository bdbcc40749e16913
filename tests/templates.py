"""Holds a chat template to three things: its prompts lose nothing, its replies are read, and grammars keep to it.

As a script, it writes docs/templates.json.
"""

import json
import random
import re
from itertools import pairwise
from pathlib import Path

import jsonschema
import numpy as np
import tokenizers
import transformers as hf
from llguidance import LLMatcher

from graphswitch.engine.chat import known_formats
from graphswitch.engine.chat.arguments import Tagged
from graphswitch.engine.chat.grammar import grammar_for
from graphswitch.engine.chat.literals import to_json
from graphswitch.engine.chat.messages import read_messages
from graphswitch.engine.chat.prompt import chat_prompt
from graphswitch.engine.chat.replies import ReplyReader
from graphswitch.engine.chat.tools import read_tools
from graphswitch.engine.delivery.results import Piece
from graphswitch.engine.grammars import Grammars
from graphswitch.engine.prompts import PrivateTokenizer

ROOT = Path(__file__).parents[1]
LLAMA_CPP, TABLE = ROOT / "build/llama_cpp/source/models/templates", ROOT / "docs/templates.json"
NEEDED = {"fireworks-ai-llama-3-firefunction-v2": {"functions": "[]", "datetime": "today"}}
BAR = "\uff5c"
CONTROL = re.compile(rf"<\|[\w:/|]+\|?>|<\w+\|>|<{BAR}[^<>\s]+{BAR}>|\[/?[A-Z_]{{4,}}\]|<\|\"\|>|<\w+_of_\w+>")
ADDED = re.compile(r"</?[\w:|]*(?:think|tool_call|eos|SPECIAL|assistant)[\w:]*>|\[e~\[|<sep>")
WORDS = [
    "rain",
    "Zoë",
    "1 < 2",
    "a & b",
    "日本",
    "x=7",
    "{braces}",
    "[list]",
    "(7)",
    "true",
    "12",
    "100%",
    "</b>",
    "a,b",
]
PLACE = {"type": "object", "properties": {"lat": {"type": "number"}, "name": {"type": "string"}}, "required": ["lat"]}
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer", "minimum": 0, "maximum": 99},
    "unit": {"type": "string", "enum": ["celsius", "kelvin"]},
    "is_sure": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "place": PLACE | {"additionalProperties": False},
    "code": {"type": "string", "minLength": 1, "maxLength": 3},
}
SCHEMA = {
    "type": "object",
    "properties": {name: schema | {"description": "A value."} for name, schema in PROPERTIES.items()},
    "required": ["text"],
    "additionalProperties": False,
}
NAMES = "get_weather", "get", "Files-read_2"
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"Is {name}.", "parameters": SCHEMA, "strict": True}}
    for name in NAMES
]
QUESTION = [{"role": "user", "content": "The question."}]


class Subject:
    """The template, with a tokenizer of bytes that has the template's control tokens."""

    def __init__(self, source, **variables):
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: id_ for id_, letter in enumerate(letters)}, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(["<EOS>", "<BOS>", *sorted(set(CONTROL.findall(source)))])
        backend.add_tokens(sorted(set(ADDED.findall(source)) - set(CONTROL.findall(source))))
        self.tokenizer = hf.PreTrainedTokenizerFast(
            tokenizer_object=backend, chat_template=source, eos_token="<EOS>", bos_token="<BOS>"
        )
        self.encoder, self.variables = PrivateTokenizer(self.tokenizer), variables
        self.template = self.prompt(QUESTION).template
        self.switches = [name for name in ("enable_thinking", "thinking") if re.search(rf"\b{name}\b", source)]
        self.efforts = [{}, {"reasoning_effort": "high"} if "no_think" in source else {}]

    def prompt(self, messages, tools=(), **variables):
        return chat_prompt(self.encoder, messages, 10**6, None, tools, self.variables | variables)

    def written(self, message, tools):
        """The prompt's text, and the ids of the turn as the template renders it, up to the token that ends it."""
        layout = self.template.tool_format[0] if tools else self.template.plain_layout
        layout = (
            layout._replace(calls="template")
            if layout.calls == "singly"
            else layout._replace(merges=layout.tools == "text")
        )
        messages, _ = read_messages([*QUESTION, message])
        for is_on in (True, False) if "reasoning_content" in message else (False, True):
            options = dict.fromkeys(self.switches, is_on) | self.efforts[is_on]
            prompt = self.template.render(layout, messages[:1], tools, **options)
            whole = self.template.render(layout, messages, tools, add_generation_prompt=False, **options)
            if whole.startswith(prompt):
                break
        else:  # the template begins a past turn in another way than a new one
            prompt = whole[: whole.index("The question.")] + "The question." + self.template.header
            assert whole.startswith(prompt)
            if (thought := message.get("reasoning_content")) and thought in whole:
                prompt = self.template.render(layout, messages[:1], tools, **dict.fromkeys(self.switches, True))
                whole = prompt + whole[whole.index(thought) :] if self.template.is_in_reasoning(prompt) else whole
        ends = self.template.end_ids(len(self.tokenizer), bool(tools))
        ids = self.tokenizer.encode(whole[len(prompt) :], add_special_tokens=False)
        return prompt, ids[: min([len(ids)] + [ids.index(id_) for id_ in ends if id_ in ids])]

    def read(self, prompt, text, tools, cuts=()):
        form = self.template.reply_format(bool(tools))
        reader = ReplyReader(form, read_tools(tools, "auto", True), self.template.is_in_reasoning(prompt))
        places = [0, *sorted(cuts), len(text)]
        parts = [reader.read(Piece(text[start:end])) for start, end in pairwise(places)]
        parts.append(reader.read(Piece(finish_reason="stop")))
        streamed = {}
        for delta in (delta for part in parts for delta in part.tool_call_deltas):
            streamed[delta["index"]] = streamed.get(delta["index"], "") + delta["function"]["arguments"]
        whole = reader.whole
        assert [each for each in streamed.values() if to_json(each)] == [
            call["function"]["arguments"] for call in whole.tool_calls
        ]
        return whole.reasoning, whole.content, calls_of(whole.message)


def calls_of(message):
    return [
        (each["function"]["name"], json.loads(each["function"]["arguments"])) for each in message.get("tool_calls", ())
    ]


def text(rng):
    return (
        "".join(f"{rng.choice(WORDS)}{rng.choice([' ', ' ', '  ', chr(10)])}" for _ in range(3))
        + f"n{rng.random():.9f}"
    )


def call(rng):
    values = {
        "text": text(rng),
        "count": rng.randrange(100),
        "unit": "kelvin",
        "is_sure": rng.random() < 0.5,
        "tags": [rng.choice(WORDS), "b"],
        "place": {"lat": -1.5, "name": rng.choice(WORDS)},
        "code": "7",
    }
    arguments = {name: value for name, value in values.items() if name == "text" or rng.random() < 0.5}
    function = {"name": rng.choice(NAMES), "arguments": json.dumps(arguments)}
    return {"id": f"call_{rng.getrandbits(96):024x}", "type": "function", "function": function}


def check_prompts(subject, rng):
    messages = [{"role": "system", "content": text(rng)}] if rng.random() < 0.5 else []
    tools = TOOLS if rng.random() < 0.7 else ()
    messages.append({"role": "user", "content": text(rng)})
    for _ in range(rng.randrange(3)):
        for _ in range(rng.randrange(3) if tools else 0):
            calls = [call(rng) for _ in range(rng.randint(1, 3))]
            messages.append({"role": "assistant", "content": rng.choice([None, text(rng)]), "tool_calls": calls})
            messages += [{"role": "tool", "tool_call_id": each["id"], "content": text(rng)} for each in calls]
        messages += [{"role": "assistant", "content": text(rng)}, {"role": "user", "content": text(rng)}]
    if tools and rng.random() < 0.5:
        messages.append({"role": "assistant", "tool_calls": [last := call(rng)]})
        messages.append({"role": "tool", "tool_call_id": last["id"], "content": text(rng)})
    prompt = subject.prompt(messages, tools)
    assert subject.tokenizer.decode(prompt.inputs) == prompt.text
    for wanted in re.findall(r"n0\.\d{9}", json.dumps(messages)) + [f"Is {name}." for name in NAMES if tools]:
        assert wanted in prompt.text, (wanted, messages, prompt.text)


def check_replies(subject, rng):
    calls = [call(rng) for _ in range(rng.randrange(3))]
    if subject.template.tool_format[0].calls == "singly":
        calls = calls[:1]
    content = text(rng) if not calls or rng.random() < 0.4 else ""
    message = {"role": "assistant", "content": content, "tool_calls": calls}
    if subject.template.turn_format.reasoning is not None and not (calls and content) and rng.random() < 0.7:
        message["reasoning_content"] = text(rng)
    tools = TOOLS if calls or rng.random() < 0.3 else ()
    prompt, ids = subject.written(message, tools)
    reply = subject.tokenizer.decode(ids)
    if subject.template.is_in_reasoning(prompt) and subject.template.turn_format.reasoning.close.strip() not in reply:
        return  # the template has opened the reasoning and left out its end, as a model would not
    kept = [each if each in reply else "" for each in (message.get("reasoning_content", ""), content)]
    if calls and content and subject.template.turn_format.reasoning == known_formats.HARMONY.reasoning:
        kept.reverse()  # its template renders the text beside a call as reasoning
    assert calls or kept[1]
    for cuts in ((), range(len(reply)), rng.sample(range(len(reply)), len(reply) // 4)):
        assert (found := subject.read(prompt, reply, tools, cuts)) == (*kept, calls_of(message)), (reply, found)


def check_grammar(subject, rng, choice):
    """Under the grammar, a model that wants to write a call but often slips still writes a valid one."""
    vocabulary = Grammars(subject.tokenizer).vocabulary(0, [end := subject.tokenizer.eos_token_id])
    message = {"role": "assistant", "content": "", "tool_calls": [call(rng)]}
    form, prompt = subject.template.reply_format(True), "no reasoning is open"
    written = form.calls[0].write("", read_messages([message])[0][0]["tool_calls"], str)
    written = written.replace(message["tool_calls"][0]["id"], "id0000001")
    grammar = grammar_for(form, read_tools(TOOLS, choice, True), None, None, vocabulary, [])
    for slips in (0, 0.03):
        matcher, ids = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0), []
        wanted = [*subject.tokenizer.encode(written, add_special_tokens=False), end]
        while not matcher.is_stopped() and len(ids) < 1500:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            assert not matcher.is_error(), (matcher.get_error(), subject.tokenizer.decode(ids))
            if rng.random() < slips and len(ids) > len(wanted) // 2 and len(wanted) > 1:
                wanted.pop(0)
            token = next((each for each in wanted[: 1 + 40 * bool(slips)] if each in allowed), None)
            assert slips or token is not None, (written, subject.tokenizer.decode(ids))
            if token is None:
                token = int(rng.choice(allowed))
            elif token != end:
                del wanted[: wanted.index(token) + 1]
            assert matcher.consume_token(token)
            ids += [token] * (token != end)
        _, content, calls = subject.read(prompt, reply := subject.tokenizer.decode(ids), TOOLS)
        if not matcher.is_stopped():
            continue
        assert slips or (content, calls) == ("", calls_of(message)), (reply, content, calls)
        assert calls, reply
        for name, arguments in calls:
            assert name in NAMES
            assert jsonschema.Draft202012Validator(SCHEMA).is_valid(arguments), reply


def check(source, examples, **variables):
    subject, rng = Subject(source, **variables), random.Random(0)
    for _ in range(examples):
        check_prompts(subject, rng)
        check_replies(subject, rng)
    for choice in ("required", "auto") * max(examples // 10, 1):
        check_grammar(subject, rng, choice)
    return subject


def summary(subject):
    """How the model calls tools, and whether it reasons."""
    layout, form = subject.template.tool_format
    calls = form.calls[0]
    if layout.tools == "text":
        kind = "our format"
    elif isinstance(calls.arguments, Tagged):
        kind = "its own, in tags"
    else:
        kind = "its own, in JSON" if calls.arguments.is_json else "its own, in other literals"
    return [kind, "yes" if subject.template.turn_format.reasoning else "no"]


def census(examples):
    found = {}
    for path in sorted(LLAMA_CPP.glob("*.jinja")):
        try:
            Subject(path.read_text(), **NEEDED.get(path.stem, {}))
        except ValueError as error:
            assert str(error).startswith("the chat template refuses these messages: ")
            found[path.stem] = ["refused", ""]
        else:
            found[path.stem] = summary(check(path.read_text(), examples, **NEEDED.get(path.stem, {})))
    return found


if __name__ == "__main__":
    TABLE.write_text("{\n" + ",\n".join(json.dumps({name: row})[1:-1] for name, row in census(10).items()) + "\n}\n")
