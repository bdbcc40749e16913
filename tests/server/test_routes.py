"""Each route, through OpenAI's own client. Its types check the shape of every answer."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import chatting
import httpx2
import jsonschema
import openai
import pydantic
import pytest
import torch
import transformers as hf
from chatting import CALL, HELLO, PERSON, TOOLS
from openai.types.chat import ChatCompletion, ChatCompletionChunk, completion_create_params
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from server.hosting import NAME, eventually, hosted
from sweeps import needs_images, since_transformers

import graphswitch as gs
from graphswitch.server.protocols.completions import ChatBody

PLAIN = {"logit_bias": {str(id_): -100 for id_ in (0, 1, 265, 266)}}  # no special tokens
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def chat(server, **fields):
    made = server.api.chat.completions.create(**{"model": NAME, "messages": HELLO, "max_tokens": 24} | fields)
    if fields.get("stream"):
        return [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in made]
    return ChatCompletion.model_validate(made.to_dict())


def complete(server, prompt="Once", **fields):
    made = server.api.completions.create(model=NAME, prompt=prompt, **fields)
    return list(made) if fields.get("stream") else made


def test_a_chat_is_the_engine_s_answer_with_every_sampling_field(server):
    shared = {"temperature": 0.8, "top_p": 0.9, "seed": 5, "frequency_penalty": 0.5, "presence_penalty": 1} | PLAIN
    more = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.2}
    answer = chat(server, **shared, extra_body=more)
    (expected,) = server.engine.generate([HELLO], gs.SamplingParams(24, **shared, **more))
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (expected.text, "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(expected.prompt_token_ids), 24)
    assert answer.model == NAME and server.engine.report.captures


def test_a_stream_has_the_whole_s_choices_scores_and_usage(server):
    fields = {"n": 3, "seed": 1, "logprobs": True, "top_logprobs": 2} | PLAIN
    whole = chat(server, **fields)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **fields)
    assert (last.choices, last.usage, {chunk.id for chunk in chunks}) == ([], whole.usage, {last.id})
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [token for each in own for token in each.logprobs.content] == choice.logprobs.content
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
        assert {len(token.top_logprobs) for token in choice.logprobs.content} == {2}


def test_a_token_s_bytes_spell_the_text(server):
    (choice,) = chat(
        server, logprobs=True, extra_body={"structured_outputs": {"choice": ["é 日本"]}} | NO_THINKING
    ).choices
    assert b"".join(bytes(token.bytes) for token in choice.logprobs.content) == "é 日本</s>".encode()


def test_a_seeded_request_gets_one_answer_whatever_else_is_running(server):
    def ask(seed):
        messages = [{"role": "user", "content": "Hello " * (seed * 5 + 1)}]
        return chat(server, messages=messages, seed=seed, logprobs=True, max_tokens=10 + 9 * seed).choices

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12))) == list(map(ask, range(12)))


def test_stop_strings_and_the_default_length(server):
    words = {"structured_outputs": {"choice": ["one two three " * 30]}} | NO_THINKING
    assert chat(server, stop=["wo t", "x"], extra_body=words).choices[0].message.content == "one t"
    (choice,) = chat(server, max_tokens=None, extra_body=words).choices
    assert (choice.message.content, choice.finish_reason) == ("one two three " * 30, "stop")
    assert chat(server, max_completion_tokens=3, extra_body=words).usage.completion_tokens == 3


def test_usage_counts_the_cached_tokens_of_one_salt(server):
    messages = [{"role": "user", "content": "z" * 70}]
    answers = [chat(server, messages=messages, extra_body={"cache_salt": salt}) for salt in "aba"]
    assert [answer.usage.prompt_tokens_details.cached_tokens for answer in answers] == [0, 0, 64]


def test_the_client_parses_an_answer_into_its_class(server):
    class Pet(pydantic.BaseModel):
        name: pydantic.constr(max_length=4)
        legs: pydantic.conint(ge=0, le=8)

    answer = server.api.chat.completions.parse(
        model=NAME, messages=HELLO, response_format=Pet, seed=0, extra_body=NO_THINKING
    )
    assert isinstance(answer.choices[0].message.parsed, Pet)
    assert server.api.chat.completions.parse(
        model=NAME, messages=[*HELLO, answer.choices[0].message, *HELLO], response_format=Pet, extra_body=NO_THINKING
    )
    closing = dict.fromkeys(map(str, server.engine.tokenizer.convert_tokens_to_ids(["{", "}"])), 100)
    (choice,) = chat(
        server, response_format={"type": "json_object"}, logit_bias=closing, extra_body=NO_THINKING
    ).choices
    assert choice.message.content == "{}"


def test_tool_calls_and_reasoning_are_streamed_as_the_client_gathers_them(server, says):
    says(f"<think>Hm</think>Wait.{CALL}{CALL}")
    with server.api.chat.completions.stream(model=NAME, messages=HELLO, tools=TOOLS) as stream:
        gathered = stream.get_final_completion()
    for (choice,) in (gathered.choices, chat(server, tools=TOOLS, max_tokens=300).choices):
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hm", "Wait.", "tool_calls")
        assert [json.loads(call.function.arguments)["name"] for call in message.tool_calls] == ["Zoë"] * 2
        results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in message.tool_calls]
        assert chat(server, messages=[*HELLO, message, *results], tools=TOOLS, max_tokens=1).usage.prompt_tokens > 400


def test_a_named_tool_is_called(server):
    named = {"type": "function", "function": {"name": "greet"}}
    (choice,) = chat(server, tools=TOOLS, tool_choice=named, max_tokens=200, seed=0, extra_body=NO_THINKING).choices
    jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), PERSON)


def test_a_completion_takes_texts_and_ids_and_orders_its_choices(server):
    ids, fields = server.engine.tokenizer(["Once", "Twice"])["input_ids"], {"seed": 3, "n": 2}
    answer = complete(server, ["Once", "Twice"], **fields)
    expected = [server.engine.generate([p], gs.SamplingParams(16, 1, seed=s))[0].text for p in ids for s in (3, 4)]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
    assert complete(server, ids, **fields).choices == answer.choices
    assert complete(server, ids[0], **fields).choices == answer.choices[:2]
    assert answer.usage.prompt_tokens == 9
    chunks = complete(server, seed=3, stream=True, echo=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Once" + expected[0]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_gives_the_prompt_s_scores(server, max_tokens):
    ids = server.engine.tokenizer.encode("é the end")
    answer = complete(server, ids, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
    scores, expected = answer.choices[0].logprobs, chatting.model()(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
    assert answer.choices[0].text.startswith("é the end") and answer.usage.completion_tokens == max_tokens
    assert scores.tokens[:4] == ["bytes:\\xc3", "bytes:\\xa9", " the", " "] and scores.text_offset[:4] == [0, 1, 1, 5]
    assert (scores.token_logprobs[0], scores.top_logprobs[0], len(scores.tokens)) == (None, None, len(ids) + max_tokens)
    assert scores.token_logprobs[1 : len(ids)] == pytest.approx(expected[range(6), ids[1:]].tolist(), abs=1e-5)
    assert [max(top.values()) for top in scores.top_logprobs[1:7]] == pytest.approx(expected.amax(1).tolist(), abs=1e-5)


@pytest.mark.parametrize("as_ids", [False, True])
def test_each_offset_is_where_its_token_is_in_the_text(as_ids):
    tokenizer = chatting.tokenizer()
    tokenizer.add_bos_token = True
    prompt = tokenizer.encode("é</s> the") if as_ids else "é</s> the"
    with gs.Engine(chatting.model(), tokenizer) as engine, hosted(engine) as server:
        fields = {"echo": True, "logprobs": 0, "max_tokens": 80, "seed": 1, "logit_bias": {"1": 4}}
        (choice,) = complete(server, prompt, **fields, extra_body={"ignore_eos": True}).choices
    tokens, offsets = choice.logprobs.tokens, choice.logprobs.text_offset
    assert tokens[0] == "<s>" in tokens[5:] and choice.text.startswith("</s> the", offsets[3])
    plain = [pair for pair in zip(tokens, offsets, strict=True) if not pair[0].startswith(("bytes:", "<"))]
    assert len(plain) > 20 and all(choice.text.startswith(*pair) for pair in plain)


def test_each_of_openai_s_fields_is_honoured_or_refused_by_its_name(server):
    theirs = completion_create_params.CompletionCreateParamsStreaming.__annotations__.keys()
    refused = theirs - ChatBody.model_fields.keys()
    assert {"audio", "web_search_options"} < refused
    for name in refused:
        with pytest.raises(openai.BadRequestError) as caught:
            chat(server, extra_body={name: {"a": 1}})
        assert (caught.value.param, caught.value.code) == (name, "unsupported_parameter")
    assert chat(server, extra_body=dict.fromkeys(theirs - {"model", "messages", "max_tokens"})).choices


def test_fields_that_cannot_change_the_answer_are_accepted_and_do_not(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hello"} | cached]} | cached]
    spare = {"store": True, "service_tier": "flex", "prediction": {"type": "content", "content": "a"}}
    plain = chat(server, seed=1, tools=TOOLS)
    given = chat(server, seed=1, messages=messages, tools=[tool | cached for tool in TOOLS], **spare)
    assert (given.choices, given.usage.prompt_tokens) == (plain.choices, plain.usage.prompt_tokens)


@since_transformers("5.20", "earlier transformers cannot keep a control token text")
def test_the_last_message_is_continued(server, says, prompts):
    fields = {"messages": [*HELLO, {"role": "assistant", "content": "One,"}], "max_tokens": 99}
    says("\n two <think>")
    answer = chat(server, **fields, extra_body={"continue_final_message": True, "add_generation_prompt": False})
    assert prompts[-1].endswith("<s>assistant\nOne,") and answer.choices[0].message.content.startswith("\n two")
    says("m.</think>Yes")
    fields["messages"][-1]["content"] = "<think>H"
    message = chat(server, **fields, extra_body={"continue_final_message": True}).choices[0].message
    assert (message.reasoning_content, message.content) == ("m.", "Yes")
    for more in ({"messages": HELLO}, {"response_format": {"type": "json_object"}}):
        with pytest.raises(openai.BadRequestError, match="continued"):
            chat(server, **fields | more, extra_body={"continue_final_message": True})
    with pytest.raises(openai.BadRequestError, match="add_generation_prompt"):
        chat(server, extra_body={"add_generation_prompt": False})


def test_allowed_tools_narrow_the_choice_and_not_the_prompt(server, prompts):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    fields = {"parallel_tool_calls": False, "max_tokens": 200, "reasoning_effort": "none"}
    (call,) = chat(server, tools=TOOLS, tool_choice=allowed, **fields).choices[0].message.tool_calls
    assert call.function.name == "clock" and "greet" in prompts[-1]


@pytest.mark.parametrize("chunk", [3, 512])
def test_echo_scores_a_prompt_on_a_model_that_runs_its_own_code(chunk):
    model, rows = chatting.model("StableLm"), [list(range(5, 45)), [9, 8], [7]]
    with gs.Engine(model, chatting.tokenizer(), max_prefill_tokens=chunk) as engine, hosted(engine) as server:
        for _ in range(2):  # the second time, the prefix cache has the blocks
            answer = complete(server, rows, echo=True, logprobs=1, max_tokens=2, temperature=0)
            for ids, choice in zip(rows, answer.choices, strict=True):
                expected = model(torch.tensor([ids])).logits[0].log_softmax(1)
                wanted = [*expected[range(len(ids) - 1), ids[1:]].tolist(), expected[-1].max().item()]
                assert choice.logprobs.token_logprobs[1:-1] == pytest.approx(wanted, abs=1e-4)
    assert engine.report.ways == {"swapped": 2}


def test_tokenize_counts_what_a_request_would_use_and_what_it_could_not(server):
    def tokenize(**fields):
        return server.http.post("/tokenize", json={"model": NAME} | fields)

    text = "Zoë " * 2000
    ids = server.engine.tokenizer.encode(text)
    assert tokenize(prompt=text).json() == {"count": len(ids), "max_model_len": 2048, "tokens": ids}
    assert tokenize(messages=HELLO, tools=TOOLS).json()["count"] == chat(server, tools=TOOLS).usage.prompt_tokens
    assert [tokenize(**each).status_code for each in ({}, {"prompt": "a", "messages": HELLO})] == [400, 400]


def test_models_health_and_metrics(server):
    assert [model.id for model in server.api.models.list()] == [server.api.models.retrieve(NAME).id] == [NAME]
    assert server.http.get("/health").json() == {"status": "ok"}

    def sample(name, **labels):
        samples = (
            each
            for family in text_string_to_metric_families(server.http.get("/metrics").text)
            for each in family.samples
        )
        return sum(
            each.value
            for each in samples
            if each.name == f"graphswitch_{name}" and labels.items() <= each.labels.items()
        )

    def samples():
        routed = sample("responses_total", route="/v1/completions", status="200")
        return torch.tensor(
            [routed, sample("tokens_total", kind="completion"), sample("time_to_first_token_seconds_count")]
        )

    before = samples()
    complete(server, max_tokens=5, stream=True, extra_body={"ignore_eos": True})
    assert (samples() - before).tolist() == [1, 5, 1]
    assert sample("idle_bytes") > 0
    assert sample("num_blocks") == server.engine.stats.num_blocks


def about(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Which colour is this?"}]
    return {"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 6}


def data_url(colour, size=(40, 40), kind="PNG", mode="RGB"):
    Image.new(mode, size, colour).save(file := io.BytesIO(), kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


@needs_images
def test_a_multimodal_model_sees_images_that_come_as_data():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = hf.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    with gs.Engine(name, processor, mode="replay") as engine, hosted(engine) as server:
        for colour, kind in (("red", "PNG"), ("blue", "JPEG")):
            assert colour in chat(server, **about(data_url(colour, kind=kind))).choices[0].message.content.lower()
        assert chat(server, max_tokens=2).choices[0].message.content
        asked = about(data_url("red"))["messages"]
        question = "Which colour is this?"
        parts = [{"type": "input_image", "image_url": data_url("blue")}, {"type": "input_text", "text": question}]
        fields = {"model": NAME, "extra_body": {"temperature": 0}}
        response = server.api.responses.create(
            input=[{"role": "user", "content": parts}], max_output_tokens=6, **fields
        )
        source = {"type": "base64", "media_type": "image/png", "data": data_url("blue").partition(",")[2]}
        parts = [{"type": "image", "source": source}, {"type": "text", "text": question}]
        message = server.anthropic.messages.create(
            messages=[{"role": "user", "content": parts}], max_tokens=6, **fields
        )
        assert response.output_text == message.content[0].text and "blue" in response.output_text.lower()
        assert "red" in engine.generate([asked], gs.SamplingParams(6))[0].text.lower()


@needs_images
def test_images_are_measured_one_at_a_time_and_the_tower_stops_when_its_client_leaves(monkeypatch):
    def process(self, images, **options):
        held.append(len(images[0]))
        return real(self, images=images, **options)

    name, held = "HuggingFaceTB/SmolVLM-256M-Instruct", []
    processor = hf.AutoProcessor.from_pretrained(name)
    real, body = type(processor).__call__, about(data_url("red", (1, 1))) | {"model": NAME}
    monkeypatch.setattr(type(processor), "__call__", process)
    with gs.Engine(name, processor) as engine, hosted(engine) as server:
        with pytest.raises(openai.BadRequestError, match="context"):
            chat(server, messages=body["messages"] * 16)
        assert held == [1] * 8
        with pytest.raises(httpx2.ReadTimeout):
            server.http.post("/v1/chat/completions", json=body, timeout=1)
        eventually(lambda: 'status="499"' in server.http.get("/metrics").text)
        assert engine.stats.steps == 0


def test_an_image_is_never_fetched_or_read_from_a_path(server, tmp_path):
    Image.new("RGB", (4, 4)).save(path := tmp_path / "image.png")
    refusals = dict.fromkeys((f"{server.url}/models", str(path), path.as_uri()), "must be a base64 data: URL")
    refusals |= dict.fromkeys(
        ("data:image/png;base64,AAAA", data_url("red")), "takes no images"
    )  # before any is decoded
    for url, message in refusals.items():
        with pytest.raises(openai.BadRequestError, match=message):
            chat(server, **about(url))
