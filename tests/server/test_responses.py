"""/v1/responses, through OpenAI's own client. Its types check the shape of every answer and event."""

import json

import openai
import pydantic
import pytest
from chatting import CALL, HELLO, PERSON, TOOLS
from openai.types.responses import Response, ResponseStreamEvent, response_create_params
from server.hosting import NAME, hosted

from graphswitch.core import model_runner
from graphswitch.server import limits
from graphswitch.server.protocols.responses_input import LOGPROBS, ResponsesBody

FUNCTIONS = [{"type": "function"} | tool["function"] for tool in TOOLS]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def respond(server, **fields):
    made = server.api.responses.create(**{"model": NAME, "input": "Hello", "max_output_tokens": 400} | fields)
    if fields.get("stream"):
        return [EVENT.validate_python(event.to_dict()) for event in made]
    return Response.model_validate(made.to_dict())


def test_it_is_the_answer_of_chat_completions(server):
    shared = {"model": NAME, "temperature": 0.7, "top_p": 0.9, "top_logprobs": 2}
    shared["extra_body"] = {"seed": 3, "logit_bias": dict.fromkeys(("0", "1", "265", "266"), -100)}
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    chat = server.api.chat.completions.create(messages=messages, max_tokens=20, logprobs=True, **shared)
    response = respond(server, instructions="Be brief.", max_output_tokens=20, include=[LOGPROBS], **shared)
    assert response.output_text == chat.choices[0].message.content
    assert [each.to_dict() for each in response.output[0].content[0].logprobs] == [
        each.to_dict() for each in chat.choices[0].logprobs.content
    ]
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 20)


def test_a_stream_builds_the_items_of_the_whole(server, says):
    says(f"<think>Hm</think>Wait.{CALL}{CALL}")
    events = respond(server, tools=FUNCTIONS, stream=True)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:3]] == [
        f"response.{n}" for n in ("created", "in_progress", "output_item.added")
    ]
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    for index, item in enumerate(output):
        deltas = [event for event in events if event.type.endswith(".delta") and event.output_index == index]
        assert {event.item_id for event in deltas} == {item.id} and len(deltas) > 1
        assert "".join(event.delta for event in deltas) == (item.arguments if index > 1 else item.content[0].text)
    with server.api.responses.stream(model=NAME, input="Hello", tools=FUNCTIONS) as stream:
        gathered = stream.get_final_response()
    for response in (events[-1].response, gathered, respond(server, tools=FUNCTIONS)):
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
        assert (response.output[0].content[0].text, response.output_text, response.status) == (
            "Hm",
            "Wait.",
            "completed",
        )
        assert json.loads(response.output[3].arguments) == {"name": "Zoë", "age": 3}
        assert response.usage.output_tokens_details.reasoning_tokens == 3


def test_items_that_are_sent_back_referred_to_or_stored_make_one_prompt(server, says, prompts):
    says(f"<think>Hm</think>Wait.{CALL}{CALL}")
    first = respond(server, tools=FUNCTIONS, instructions="Only for the first.")
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in first.output[2:]]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    respond(server, tools=FUNCTIONS, input=[*HELLO, *first.output, *results])
    respond(server, tools=FUNCTIONS, input=[*HELLO, *references, *results])
    second = respond(server, tools=FUNCTIONS, input=results, previous_response_id=first.id)
    assert len(set(prompts[1:])) == 1 and prompts[1].count("Zoë") == 2 and "Only for" not in prompts[1]
    assert server.api.responses.retrieve(second.id).output == second.output
    server.api.responses.delete(first.id)
    counted = server.api.responses.input_tokens.count(model=NAME, input="More", previous_response_id=second.id)
    assert respond(server, input="More", previous_response_id=second.id).usage.input_tokens == counted.input_tokens
    assert prompts[-1].count("Zoë") == 4
    for id_ in (first.id, respond(server, store=False).id):
        with pytest.raises(openai.NotFoundError, match="send the whole input"):
            respond(server, previous_response_id=id_)


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_short_is_no_call(server, says, stream):
    says(CALL)
    response = respond(server, tools=FUNCTIONS, max_output_tokens=52, stream=stream)
    response = response[-1].response if stream else response
    assert [item.type for item in response.output] == ["message"] and CALL.startswith(response.output_text)
    assert "Zo" in response.output_text


def test_structured_output_and_a_named_tool(server):
    class Pet(pydantic.BaseModel):
        legs: pydantic.conint(ge=0, le=8)

    fields = {"model": NAME, "text_format": Pet, "reasoning": {"effort": "none"}}
    first = server.api.responses.parse(input="Hello", **fields)
    assert isinstance(server.api.responses.parse(input=[*HELLO, *first.output, *HELLO], **fields).output_parsed, Pet)
    named = {"tool_choice": {"type": "function", "name": "greet"}, "reasoning": {"effort": "none"}}
    named["extra_body"] = {"seed": 0}
    (call,) = respond(server, tools=FUNCTIONS, **named).output
    assert json.loads(call.arguments).keys() == PERSON["properties"].keys()


def test_the_store_is_apart_for_each_key_and_its_largest_holder_makes_room(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STORED_BYTES", 20_000)
    with hosted(server.engine, key="one", other_keys=["two"]) as own:
        one, two = own.api.responses, own.api.with_options(api_key="two").responses
        fields = {"model": NAME, "max_output_tokens": 3, "extra_body": {"logit_bias": {"70": 100}}}
        kept = one.create(input="Mine", **fields)
        reference = [{"id": kept.output[0].id}]
        for ask in (
            lambda: two.retrieve(kept.id),
            lambda: two.delete(kept.id),
            lambda: two.create(input="a", previous_response_id=kept.id, **fields),
            lambda: two.create(input=reference, **fields),
        ):
            with pytest.raises(openai.NotFoundError):
                ask()
        first, *_, last = [two.create(input="a" * 1000, **fields) for _ in range(20)]
        assert one.retrieve(kept.id) and two.retrieve(last.id)
        with pytest.raises(openai.NotFoundError):
            two.retrieve(first.id)


def test_each_of_openai_s_fields_is_honoured_or_refused_by_its_name(server):
    theirs = response_create_params.ResponseCreateParamsStreaming.__annotations__.keys()
    refused = {name: {name: {"a": 1}} for name in theirs - ResponsesBody.model_fields.keys()}
    assert {"conversation", "prompt"} < refused.keys()
    refused |= {"truncation": {"truncation": "auto"}, "tools.0.type": {"tools": [{"type": "web_search"}]}}
    refused["input.0.content.0.other"] = {
        "input": [{"role": "user", "content": [{"type": "input_text", "text": "", "other": 1}]}]
    }
    refused["input.0.encrypted_content"] = {"input": [{"type": "reasoning", "encrypted_content": "a"}]}
    refused["input.0.call_id"] = {"input": [{"type": "function_call_output", "output": ""}]}
    for name, fields in refused.items():
        with pytest.raises(openai.BadRequestError) as caught:
            respond(server, extra_body=fields)
        assert caught.value.param == name
    assert respond(
        server, max_output_tokens=1, extra_body=dict.fromkeys(theirs - {"model", "input", "max_output_tokens"})
    )


def test_a_failure_within_a_stream_is_raised_by_the_client(server, monkeypatch):
    monkeypatch.setattr(model_runner.ModelRunner, "execute", lambda *_: 1 / 0)
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        respond(server, stream=True)
