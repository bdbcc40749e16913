"""/v1/messages, through Anthropic's own client. Its types check the shape of every answer and event."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent, message_create_params
from chatting import CALL, HELLO, PERSON, TOOLS
from server.hosting import NAME, hosted

from graphswitch.core import model_runner
from graphswitch.server.protocols.messages_input import MessagesBody

GREET = [{"name": "greet", "description": "Greets.", "input_schema": PERSON}]
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
DEFAULTS = {"model": NAME, "messages": HELLO, "max_tokens": 400}


def ask(server, **fields):
    """The same by a stream and whole, which it returns."""
    messages, fields = server.anthropic.messages, DEFAULTS | fields
    fields["extra_body"] = {"seed": 0} | fields.get("extra_body", {})
    whole = Message.model_validate(messages.create(**fields).to_dict())
    events = [EVENT.validate_python(event.to_dict()) for event in messages.create(**fields, stream=True)]
    assert [event.index for event in events if event.type == "content_block_stop"] == list(range(len(whole.content)))
    with messages.stream(**fields) as stream:
        gathered = stream.get_final_message()
    spare = {"id": True, "usage": True, "content": {"__all__": {"id", "parsed_output"}}}
    assert gathered.model_dump(exclude=spare) == whole.model_dump(exclude=spare)
    assert tokens_in(gathered) == tokens_in(whole)
    return gathered


def tokens_in(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens, message.usage.output_tokens


def test_it_is_the_answer_of_chat_completions(server):
    shared = {"seed": 3, "top_k": 40, "logit_bias": dict.fromkeys(("0", "1", "265", "266"), -100)}
    messages = [{"role": "system", "content": "Be brief. " * 9}, *HELLO]
    chat = server.api.chat.completions.create(model=NAME, messages=messages, max_tokens=20, extra_body=shared)
    system = [{"type": "text", "text": "Be brief. " * 9, "cache_control": {"type": "ephemeral"}}]
    message = ask(server, system=system, max_tokens=20, extra_body=shared)
    assert (message.content[0].text, message.stop_reason) == (chat.choices[0].message.content, "max_tokens")
    assert tokens_in(message) == (chat.usage.prompt_tokens, 20) and message.usage.cache_read_input_tokens >= 64
    counted = server.anthropic.messages.count_tokens(model=NAME, messages=HELLO, system=system)
    assert counted.input_tokens == chat.usage.prompt_tokens


def test_thinking_text_and_calls_can_be_sent_back(server, says, prompts):
    says(f"<think>Hm</think>Wait.{CALL}{CALL}")
    message = ask(server, tools=GREET)
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Hm", "Wait.", "tool_use")
    assert [call.input for call in calls] == [{"name": "Zoë", "age": 3}] * 2
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "fine"} for call in calls]
    results[1] |= {"is_error": True, "content": [{"type": "text", "text": "no such person"}]}
    turns = [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    ask(server, tools=GREET, messages=[*HELLO, *turns, *HELLO], max_tokens=1)
    functions = [{"id": call.id, "function": {"name": call.name, "arguments": call.input}} for call in calls]
    same = [*HELLO, {"role": "assistant", "content": "Wait.", "tool_calls": functions}]
    same += [{"role": "tool", "content": content} for content in ("fine", "Error:\nno such person")]
    server.engine.chat_turn([*same, *HELLO], tools=TOOLS[:1])
    assert prompts[-2] == prompts[-1]


def test_a_call_that_is_cut_short_is_no_call(server, says):
    says(CALL)
    (block,) = ask(server, tools=GREET, max_tokens=52).content
    assert CALL.startswith(block.text) and "Zo" in block.text


def test_each_way_to_end(server, says):
    says("one two three")
    endings = [ask(server, **each) for each in ({}, {"stop_sequences": ["x", " th"]})]
    endings.append(ask(server, messages=[{"role": "user", "content": "a" * 2024}]))
    assert [(each.stop_reason, each.stop_sequence) for each in endings] == [
        ("end_turn", None),
        ("stop_sequence", " th"),
        ("model_context_window_exceeded", None),
    ]


def test_a_last_message_of_the_assistant_is_continued(server, says, prompts):
    says(" two")
    assert ask(server, messages=[*HELLO, {"role": "assistant", "content": "One,"}]).content[0].text == " two"
    assert prompts[-1].endswith("assistant\nOne,")


def test_thinking_is_off_or_ends_at_its_budget(server, says, prompts):
    says("<think>abcdefghijkl</think>Yes")
    thinking, _ = ask(server, thinking={"type": "enabled", "budget_tokens": 5}).content
    assert thinking.thinking == "abcd"
    thinking, text = ask(server, thinking={"type": "enabled", "budget_tokens": 14}).content
    assert (thinking.thinking, text.text) == ("abcdefghijkl", "Yes")
    ask(server, thinking={"type": "disabled"})
    assert prompts[-1].endswith("<think></think>")


def test_structured_output_and_a_tool_that_must_be_used(server):
    fields = {"thinking": {"type": "disabled"}, "tools": GREET}
    for choice in ({"type": "tool", "name": "greet"}, {"type": "any", "disable_parallel_tool_use": True}):
        (call,) = ask(server, tool_choice=choice, **fields).content
        assert call.input.keys() == {"name", "age"}

    class Verdict(pydantic.BaseModel):
        ok: bool

    parsed = server.anthropic.messages.parse(**DEFAULTS, output_format=Verdict, thinking={"type": "disabled"})
    assert isinstance(parsed.parsed_output, Verdict)
    assert ask(server, messages=[*HELLO, {"role": "assistant", "content": parsed.content}, *HELLO], max_tokens=1)


def test_each_of_anthropic_s_fields_is_honoured_or_refused_by_its_name(server):
    theirs = message_create_params.MessageCreateParamsStreaming.__annotations__.keys()
    refused = {name: {name: {"a": 1}} for name in theirs - MessagesBody.model_fields.keys()}
    image = {"type": "image", "source": {"type": "url", "url": f"{server.url}/models"}}
    refused["messages.0.content.0.source.type"] = {"messages": [{"role": "user", "content": [image]}]}
    for name, fields in refused.items():
        with pytest.raises(anthropic.BadRequestError, match=name) as caught:
            ask(server, extra_body=fields)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_keys_models_and_failures_are_in_anthropic_s_shape(server, monkeypatch):
    with hosted(server.engine, key="secret") as own:
        assert [model.display_name for model in own.anthropic.models.list()] == [NAME]
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            own.anthropic.with_options(api_key="wrong").messages.create(**DEFAULTS)
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            ask(own, model="other")
        monkeypatch.setattr(model_runner.ModelRunner, "execute", lambda *_: 1 / 0)
        with pytest.raises(anthropic.APIStatusError, match="api_error"):
            list(own.anthropic.messages.create(**DEFAULTS, stream=True))
