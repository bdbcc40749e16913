"""Real models call a tool, read its result, and answer."""

import json

import pytest

import graphswitch as gs

pytestmark = pytest.mark.long

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}


@pytest.mark.parametrize("name", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"])
def test_a_whole_loop(name):
    with gs.Engine(name) as engine:
        for choice, is_strict in [("auto", False), ("auto", True), ("required", False)]:
            tools = [{"type": "function", "function": WEATHER | {"strict": is_strict}}]
            messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
            reply = engine.chat(messages, gs.SamplingParams(80), tools=tools, tool_choice=choice).reply()
            assert reply.finish_reason == "tool_calls", reply
            (call,) = reply.tool_calls
            assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
                "get_weather",
                {"city": "Oslo"},
            )
            messages += [
                reply.message,
                {"role": "tool", "tool_call_id": call["id"], "content": "It is 17 degrees, with hail."},
            ]
            answer = engine.chat(messages, gs.SamplingParams(80), tools=tools).reply()
            assert "17" in answer.content and not answer.tool_calls, answer
