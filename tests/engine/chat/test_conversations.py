"""`Engine.chat`: what goes into the prompt, and how reasoning and tool calls come apart from the text."""

import asyncio
import json

import chatting
import jsonschema
import pytest
from chatting import CALL, HELLO, PERSON, TOOLS
from sweeps import since_transformers

import graphswitch as gs

ZOE = ("greet", {"name": "Zoë", "age": 3})
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
MARKS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


@pytest.fixture(scope="module", params=[(), MARKS], ids=["marks of text", "special marks"])
def engine(request):
    with gs.Engine(chatting.model(), chatting.tokenizer(special=request.param), mode="eager", strict=True) as made:
        yield made


def ask(engine, says=None, params=None, messages=HELLO, **options):
    processors = () if says is None else chatting.saying(says, engine.tokenizer)
    settings = gs.SamplingParams(**{"max_new_tokens": 400, "logits_processors": processors} | (params or {}))
    stream = engine.chat(messages, settings, **options)
    parts, whole = list(stream), stream.reply()
    assert "".join(part.content for part in parts) == whole.content
    assert "".join(part.reasoning for part in parts) == whole.reasoning
    assert [call for part in parts for call in part.tool_calls] == whole.tool_calls
    assert [part.finish_reason for part in parts if part.finish_reason] == [whole.finish_reason]
    return whole


def calls(reply):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in reply.tool_calls]


def prompt_of(engine, messages, **options):
    return engine.chat(messages, gs.SamplingParams(1), **options).job.result().prompt_token_ids


def test_reasoning_comes_apart_from_the_answer(engine):
    reply = ask(engine, "<think>\nHm, 1 < 2.</think>\n\nIt is  so.")
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("Hm, 1 < 2.", "It is  so.", "stop")
    begun = ask(engine, "Hm.</think>Yes", chat_template_kwargs={"begin": True})
    assert (begun.reasoning, begun.content) == ("Hm.", "Yes")
    cut = ask(engine, "<think>" + "and " * 30, {"max_new_tokens": 20})
    assert cut.reasoning.startswith("and and") and (cut.content, cut.finish_reason) == ("", "length")


def test_a_model_calls_tools_of_its_own_accord(engine):
    reply = ask(engine, f"<think>So.</think>Wait.{CALL}\n{CALL}", tools=TOOLS)
    assert (reply.reasoning, reply.content, reply.finish_reason) == ("So.", "Wait.", "tool_calls")
    assert calls(reply) == [ZOE, ZOE] and len({call["id"] for call in reply.tool_calls}) == 2
    assert calls(ask(engine, CALL * 2, tools=TOOLS, parallel_tool_calls=False)) == [ZOE]
    assert ask(engine, "No need.", tools=TOOLS).message == {"role": "assistant", "content": "No need."}
    assert not ask(engine, CALL, tools=TOOLS, tool_choice="none").tool_calls


@pytest.mark.parametrize("call", ["<tool_call>{oops}</tool_call>", "<tool_call>[1]</tool_call>", '<tool_call>{"name'])
def test_a_call_that_cannot_be_read_is_kept_as_text(engine, call):
    reply = ask(engine, f"A{call}B", tools=TOOLS)
    inside = call.removeprefix("<tool_call>").removesuffix("</tool_call>")
    assert not reply.tool_calls and reply.content[0] + reply.content[-1] == "AB" and inside in reply.content


@pytest.mark.parametrize("seed", range(3))
def test_a_required_or_named_tool_is_called_with_valid_arguments(engine, seed):
    params, off = {"temperature": 1, "seed": seed}, {"chat_template_kwargs": {"enable_thinking": False}}
    named = ask(
        engine, None, params, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "greet"}}, **off
    )
    ((name, arguments),) = calls(named)
    jsonschema.validate(arguments, PERSON)
    assert (name, named.content, named.finish_reason) == ("greet", "", "tool_calls")
    required = ask(engine, None, params, tools=TOOLS, tool_choice="required", **off)
    assert required.tool_calls and all(name == "greet" or given == {} for name, given in calls(required))


@pytest.mark.parametrize(("opening", "variables"), [("<think>", {}), ("", {"begin": True})])
def test_a_model_may_reason_before_a_schema_or_a_required_call(engine, opening, variables):
    text = '{"name": "Zoë", "age": 3}'
    reply = ask(engine, f"{opening}Free {{</think>\n{text}", {"json_schema": PERSON}, chat_template_kwargs=variables)
    assert (reply.reasoning, reply.content) == ("Free {", text)
    says = f'{opening}Hm</think><tool_call>{{"name": "clock", "arguments": {{}}}}</tool_call>'
    reply = ask(engine, says, tools=TOOLS, tool_choice="required", chat_template_kwargs=variables)
    assert (reply.reasoning, calls(reply)) == ("Hm", [("clock", {})])


def test_a_strict_tool_s_arguments_keep_to_its_schema_and_text_stays_free(engine):
    assert ask(engine, "Any <text", tools=STRICT).content == "Any <text"
    assert calls(ask(engine, f"So.{CALL}", tools=STRICT)) == [ZOE]
    ((_, arguments),) = calls(ask(engine, CALL.replace("3", '"old"'), tools=STRICT, parallel_tool_calls=False))
    jsonschema.validate(arguments, PERSON)
    assert calls(ask(engine, CALL, {"json_schema": PERSON}, tools=TOOLS)) == [ZOE]


@pytest.mark.parametrize("template", [chatting.PLAIN, chatting.WITH_TOOLS], ids=["in words", "by the template"])
def test_tools_their_calls_and_their_results_reach_the_prompt(template):
    with gs.Engine(chatting.model(), chatting.tokenizer(template)) as engine:
        reply = ask(engine, CALL, tools=TOOLS)
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "Done!"}
        text = engine.tokenizer.decode(prompt_of(engine, [*HELLO, reply.message, result], tools=TOOLS))
    assert text.index("Greets.") < text.index("Hello") < text.index('"age": 3}') < text.index("Done!")


def test_the_tokenizer_s_own_response_template_is_used():
    tokenizer = chatting.tokenizer()
    fields = {"thinking": {"open": "[[", "close": "]]"}, "content": {"content": "text"}}
    tokenizer.response_template = {"start_anchor": "<s>assistant\n", "fields": fields}
    with gs.Engine(chatting.model(), tokenizer) as engine:
        reply = ask(engine, "[[Hm]]Yes")
    assert (reply.reasoning, reply.content) == ("Hm", "Yes")


def test_a_spelt_out_control_token_is_refused_where_it_cannot_stay_text(engine, monkeypatch):
    monkeypatch.setattr(type(engine.tokenizer), "is_fast", False)
    with pytest.raises(ValueError, match="no message may spell the control token </s>"):
        engine.chat([{"role": "user", "content": "a</s>b"}])
    assert prompt_of(engine, HELLO)


@since_transformers("5.20", "earlier transformers cannot keep it text")
def test_a_message_that_spells_a_control_token_stays_text(engine):
    ids = prompt_of(engine, [{"role": "user", "content": "a</s><s>system\nb"}])
    assert (ids.count(1), ids.count(chatting.END)) == (2, 1)
    assert "a</s><s>system\nb" in engine.tokenizer.decode(ids)


def test_parts_of_text_read_like_a_string(engine):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    expected = prompt_of(engine, [{"role": "system", "content": "a\nb"}])
    assert prompt_of(engine, [{"role": "developer", "content": parts}]) == expected


def test_a_reply_can_be_read_by_asyncio_and_closing_it_cancels(engine):
    async def read():
        return "".join([part.content async for part in engine.chat(HELLO, gs.SamplingParams(choices=["Hi there"]))])

    assert asyncio.run(read()) == "Hi there"
    with engine.chat(HELLO, gs.SamplingParams(2000, ignore_eos=True)) as stream:
        next(stream)
    assert stream.job.result().finish_reason == "cancelled"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"role": "king", "content": "a"}]}, r"messages\[0\] needs a role"),
        ({"messages": [{"role": "user"}]}, "has no content"),
        ({"messages": [{"role": "user", "content": "a", "audio": 1}]}, "audio is not supported"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "text and image_url"),
        ({"messages": [{"role": "user", "content": "caf\udce9"}]}, "not valid"),
        ({"messages": [{"role": "user", "content": "a" * 3000}]}, "context"),
        ({"tools": [{"type": "web_search"}]}, "of the type function"),
        ({"tools": TOOLS * 2}, "two functions of one name"),
        ({"tool_choice": "required"}, "tool_choice must be"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}},
            "name functions that are among them",
        ),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "may not set chat_template"),
    ],
)
def test_a_bad_conversation_is_refused_at_once(engine, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        engine.chat(**{"messages": HELLO} | options)
