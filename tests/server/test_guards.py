"""Bad requests, limits, keys, and clients that leave."""

import itertools
import json
import re
import socket
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import chatting
import openai
import pytest
from chatting import HELLO
from server.hosting import NAME, eventually, hosted

import graphswitch as gs
from graphswitch.core import grammar_matcher, model_runner
from graphswitch.engine import engine_thread, prompts
from graphswitch.engine.client import EngineClient
from graphswitch.server import limits

CHAT, GOOD = "/v1/chat/completions", {"model": NAME, "messages": HELLO, "max_tokens": 2}
ENDLESS = GOOD | {"max_tokens": 2**19, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine():
    with gs.Engine(chatting.model(max_position_embeddings=2**20), chatting.tokenizer(), mode="replay") as made:
        yield made


@pytest.fixture(scope="module")
def server(engine):
    with hosted(engine, most=4) as made:
        yield made


def refusal(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["message"]


@contextmanager
def raw(server, body, length=None):
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", server.port))
        data = json.dumps(body).encode()
        client.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}\r\n\r\n".encode() + data
        )
        yield client


def is_wholly_free(server):
    return not server.engine.stats.running and server.http.post(CHAT, json=GOOD | {"n": 4}).status_code == 200


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"model": "other"}, 404, "there is no model 'other'"),
        ({"messages": None}, 400, "messages"),
        ({"messages": "Hello"}, 400, "messages"),
        ({"temperature": "1"}, 400, "temperature"),
        ({"temperature": 3}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"n": 5}, 400, "the limit is 4"),
        ({"n": 10**30}, 400, "n: "),
        ({"seed": 2**64}, 400, "seed"),
        ({"top_k": 10**30}, 400, "top_k"),
        ({"stop": [""]}, 400, "stop"),
        ({"logit_bias": {"999": 1}}, 400, "logit_bias"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"verbosity": "low"}, 400, "verbosity"),
        ({"reasoning_effort": "low"}, 400, "reasoning_effort is not supported"),
        ({"stream_options": {"other": 1}}, 400, "stream_options.other is not supported"),
        ({"response_format": {"type": "json_schema"}}, 400, "needs json_schema"),
        ({"structured_outputs": {"json": {"title": "a" * 2**17}}}, 400, "the limit is 131,072"),
        ({"structured_outputs": {"regex": "("}, "stream": True}, 400, "cannot be used"),
        ({"structured_outputs": {"json": json.loads('{"a":' * 70 + "1" + "}" * 70)}}, 400, "nests more than 64"),
        ({"messages": [{"role": "user", "content": "a" * 2**20}]}, 400, "context"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_field_is_named(server, fields, status, words):
    got, message = refusal(server.http.post(CHAT, json=GOOD | fields))
    assert got == status and words in message
    assert is_wholly_free(server)


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b"[" * 10**6, b'{"model": NaN}', b'{"\\ud800": 1}'], ids=len
)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    assert refusal(server.http.post(CHAT, content=body))[0] == 400


def test_a_body_saved_with_a_byte_order_mark_reads(server):
    assert server.http.post(CHAT, content=json.dumps(GOOD).encode("utf-8-sig")).status_code == 200


def test_other_routes_and_methods_get_errors_of_the_same_shape(server):
    assert [refusal(server.http.get(path))[0] for path in ("/docs", CHAT, "/v1/models/x")] == [404, 405, 404]
    assert "only generates text" in refusal(server.http.post("/v1/embeddings", json={"model": NAME, "input": "a"}))[1]


def test_a_large_body_is_refused_before_it_is_read_and_a_slow_one_in_time(server, monkeypatch):
    with raw(server, {}, limits.MAX_BODY_BYTES + 1) as client:
        assert b" 413 " in client.recv(99)
    assert refusal(server.http.post(CHAT, content=iter([b" " * 2**20] * 17)))[0] == 413
    monkeypatch.setattr(limits, "TIMEOUT", 0.1)
    with raw(server, {}, 99) as client:
        assert b" 408 " in client.recv(99)


@pytest.mark.parametrize(
    "headers", [{"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "page.test"}], ids=str
)
def test_a_page_in_a_browser_cannot_use_it(server, headers):
    for response in (server.http.post(CHAT, json=GOOD, headers=headers), server.http.options(CHAT, headers=headers)):
        assert refusal(response)[0] == 403 and "access-control-allow-origin" not in response.headers


def test_only_a_named_page_or_host_is_admitted(engine):
    page = {"Origin": "http://localhost:3000", "Sec-Fetch-Site": "same-site"}
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    with hosted(engine, origins=[page["Origin"]], hosts=["box.internal"]) as server:
        for response in (
            server.http.options(CHAT, headers=page | asking),
            server.http.post(CHAT, json=GOOD, headers=page),
        ):
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, page["Origin"])
        assert server.http.post(CHAT, json=GOOD, headers={"Host": "Box.internal:8000"}).status_code == 200
        for headers in ({"Origin": "http://localhost:3001"}, {"Sec-Fetch-Site": "same-site"}, {"Host": "page.test"}):
            response = server.http.post(CHAT, json=GOOD, headers=headers)
            assert response.status_code == 403 and "access-control-allow-origin" not in response.headers
    with hosted(engine, key="secret", origins=[page["Origin"]]) as server:
        assert server.http.options(CHAT, headers=page | asking).status_code == 200
        assert server.http.post(CHAT, json=GOOD, headers=page).status_code == 401


@pytest.mark.parametrize(("route", "sign"), [(CHAT, ": keep-alive"), ("/v1/messages", "event: ping")])
def test_a_stream_says_that_it_is_alive_while_its_prompt_is_read(server, monkeypatch, route, sign):
    goes_on, execute = threading.Event(), model_runner.ModelRunner.execute
    monkeypatch.setattr(limits, "KEEP_ALIVE", 0.01)
    monkeypatch.setattr(model_runner.ModelRunner, "execute", lambda *args: goes_on.wait(60) and execute(*args))
    with server.http.stream("POST", route, json=GOOD | {"stream": True}) as response:
        lines = response.iter_lines()
        assert sign in lines and sign in lines
        goes_on.set()
        assert any("[DONE]" in line or "message_stop" in line for line in list(lines))


def test_each_request_has_one_line_in_the_log_with_none_of_its_text(engine):
    private = GOOD | {"messages": [{"role": "user", "content": "private"}], "user": "private", "ignore_eos": True}
    with hosted(engine) as server:
        for fields in ({}, {"stream": True}, {"model": "private"}, {"private": 1}):
            server.http.post(f"{CHAT}?private", json=private | fields)
        server.http.get("/private")
        with raw(server, ENDLESS | {"stream": True}):
            eventually(lambda: engine.stats.running)
        eventually(lambda: len(server.log) == 6)
    assert [line.split()[3] for line in server.log] == ["200", "200", "404", "400", "404", "499"]
    tokens = r"model=tiny prompt_tokens=\d+ cached_tokens=\d+ new_tokens=2"
    assert re.search(rf"POST {CHAT} 200 client=\S+ {tokens} first_token=[\d.]+s total=[\d.]+s$", server.log[1])
    assert "private" not in "".join(server.log)


def test_a_key_guards_every_route_but_health(engine):
    with hosted(engine, key="secret") as server:
        for headers in ({}, {"Authorization": "Bearer secre"}, {"Authorization": b"Bearer \xe9"}):
            for path in (CHAT, "/v1/completions", "/v1/embeddings", "/v1/models", "/metrics", "/other"):
                assert refusal(server.http.get(path, headers=headers))[0] == 401
        assert server.http.get("/health").status_code == 200
        assert server.api.chat.completions.create(**GOOD).choices
        with pytest.raises(openai.AuthenticationError):
            server.api.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_server_refuses_and_a_client_that_leaves_frees_its_place(server, stream):
    with raw(server, ENDLESS | {"n": 4, "stream": stream}):
        eventually(lambda: server.engine.stats.running == 4)
        response = server.http.post(CHAT, json=GOOD)
        assert refusal(response)[0] == 503 and response.headers["retry-after"]
        assert server.http.get("/health").status_code == 200
    eventually(lambda: is_wholly_free(server))
    assert server.engine.stats.blocks_in_use == 0


def test_a_client_that_stops_reading_holds_up_nobody_and_is_dropped(server, monkeypatch):
    monkeypatch.setattr(limits, "TIMEOUT", 1)
    with raw(server, ENDLESS | {"max_tokens": 40_000, "stream": True, "logprobs": True, "top_logprobs": 20}):
        eventually(lambda: server.engine.stats.running)
        assert server.http.post(CHAT, json=GOOD).status_code == 200
        eventually(lambda: is_wholly_free(server))


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_is_the_server_s_error_and_its_text_is_not_logged(server, monkeypatch, capsys, stream):
    def fail(*_, **__):
        raise RuntimeError("about " + HELLO[0]["content"])

    with monkeypatch.context() as patch:
        patch.setattr(model_runner.ModelRunner, "execute", fail)
        with pytest.raises(openai.APIError) as caught:
            list(server.api.chat.completions.create(**GOOD, stream=stream))
    assert caught.value.type == "server_error"
    assert "RuntimeError" in (log := capsys.readouterr().err) and "about Hello" not in log
    assert is_wholly_free(server)


def test_prefixes_are_shared_only_within_one_key_and_one_audience(engine):
    def cached(key, route, **fields):
        prompt = {"messages": [{"role": "user", "content": route * 9}]} if route == CHAT else {"prompt": route * 9}
        body = {"model": NAME, "max_tokens": 1} | prompt | fields
        answer = server.http.post(route, json=body, headers={"Authorization": f"Bearer {key}"}).json()
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    audiences = [{}, *({name: "a"} for name in ("user", "safety_identifier", "prompt_cache_key", "cache_salt"))]
    with hosted(engine, key="one", other_keys=["two"]) as server:
        for route, key, fields in itertools.product((CHAT, "/v1/completions"), ("one", "two"), audiences):
            assert cached(key, route, **fields) == 0 < cached(key, route, **fields)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": [1.0] * 10**5}, "prompt"),
        ({"prompt": [1] * (2**21 + 1)}, "2,097,152 values"),
        ({"prompt": [[]] * 2**17}, "131,072 fields"),
        ({"prompt": [""] * 2**18}, "131,072 fields"),
        ({"prompt": [5] * 600_000, "n": 4}, "n times the prompts' tokens is over the limit of 2,097,152"),
        (
            {"prompt": [5] * 20_000, "n": 4, "echo": True, "logprobs": 20},
            "log-probabilities, but the limit is 1,048,576",
        ),
        ({"prompt": "a", "max_tokens": 60_000, "logprobs": 20}, "log-probabilities"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_work_and_answers_past_a_limit_are_refused_before_any_step(server, fields, words):
    steps = server.engine.stats.steps
    status, message = refusal(server.http.post("/v1/completions", json={"model": NAME} | fields))
    assert (status, words in message, server.engine.stats.steps) == (400, True, steps)


def test_punctuation_in_text_counts_for_nothing_and_an_open_ended_chat_stops_at_the_limit(server, monkeypatch):
    assert server.http.post(CHAT, json=GOOD | {"user": '[{:,\\"' * 2**18}).status_code == 200
    monkeypatch.setattr(limits, "MAX_SCORES", 60)
    scored = GOOD | {"logprobs": True, "top_logprobs": 2, "n": 2, "ignore_eos": True}
    assert server.http.post(CHAT, json=scored | {"max_tokens": None}).json()["usage"]["completion_tokens"] == 20
    assert refusal(server.http.post(CHAT, json=scored | {"max_tokens": 11}))[0] == 400


def test_far_too_long_a_text_is_refused_from_its_first_pieces(server, monkeypatch):
    counted, count = [], prompts.PrivateTokenizer.count
    monkeypatch.setattr(
        prompts.PrivateTokenizer, "count", lambda self, piece: counted.append(piece) or count(self, piece)
    )
    response = server.http.post(CHAT, json=GOOD | {"messages": [{"role": "user", "content": "a" * 2**23}]})
    assert response.json()["error"]["code"] == "context_length_exceeded" and sum(map(len, counted)) < 2**20 + 2**16


def test_a_long_text_being_tokenised_and_bodies_that_never_come_hold_up_nobody(server):
    with ExitStack() as stack:
        stack.enter_context(server.engine._open().encoder.borrowed("a" * 2**20))
        for _ in range(8):
            stack.enter_context(raw(server, {}, 99))
        assert is_wholly_free(server)


def test_one_request_for_every_place_in_the_batch_holds_up_nobody():
    engine = gs.Engine(chatting.model(max_position_embeddings=2**20), chatting.tokenizer(), max_batch_size=2)
    with engine, hosted(engine) as server, raw(server, ENDLESS | {"n": 6}):
        eventually(lambda: engine.stats.running == 2)
        assert server.http.post(CHAT, json=GOOD).status_code == 200 and engine.stats.preemptions


def is_closed(connection):
    connection.settimeout(60)
    with suppress(ConnectionResetError):
        while connection.recv(2**16):
            pass
    return True


HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"


@pytest.mark.parametrize("sent", [b"", HEALTH, HEALTH + b"\r\n" + HEALTH], ids=["nothing", "half", "half a second"])
def test_a_connection_whose_headers_do_not_come_is_closed(server, monkeypatch, sent):
    monkeypatch.setattr(limits, "TIMEOUT", 0.2)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(sent)
        assert is_closed(connection)


def test_endless_headers_are_refused_and_a_slow_answer_is_not_cut_off(server, monkeypatch):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(HEALTH + b"Cookie: " + b"a" * 2**16)
        assert b"over the limit of 65,536 bytes" in connection.recv(999)
    monkeypatch.setattr(limits, "TIMEOUT", 0.2)
    execute = model_runner.ModelRunner.execute
    monkeypatch.setattr(model_runner.ModelRunner, "execute", lambda *args: time.sleep(0.5) or execute(*args))
    assert server.http.post(CHAT, json=GOOD).status_code == 200


@pytest.mark.parametrize("method", ["add", "_trim", "_deliver"])
def test_after_a_lack_of_memory_anywhere_the_request_fails_and_the_next_is_served(server, monkeypatch, method):
    def fail_twice(*args):
        if next(calls) < 2:
            raise MemoryError
        return real(*args)

    calls, real = itertools.count(1 if method == "add" else 0), getattr(EngineClient, method)
    monkeypatch.setattr(EngineClient, method, fail_twice)
    assert refusal(server.http.post(CHAT, json=GOOD))[0] == 503
    monkeypatch.undo()
    assert is_wholly_free(server) and server.http.get("/health").status_code == 200


def test_health_says_when_the_engine_is_stuck(server, monkeypatch):
    goes_on, execute = threading.Event(), model_runner.ModelRunner.execute
    monkeypatch.setattr(engine_thread, "MAX_STEP_SECONDS", 0.2)
    monkeypatch.setattr(model_runner.ModelRunner, "execute", lambda *args: goes_on.wait(60) and execute(*args))
    with raw(server, GOOD):
        eventually(lambda: server.http.get("/health").status_code == 503)
        goes_on.set()
        eventually(lambda: server.http.get("/health").status_code == 200)


def test_a_grammar_that_takes_too_long_fails_its_own_request(server, monkeypatch):
    monkeypatch.setattr(
        grammar_matcher, "time", SimpleNamespace(thread_time=itertools.count().__next__)
    )  # a second a mask
    body = GOOD | {"n": 2, "max_tokens": 9, "structured_outputs": {"grammar": 'start: "a" /[ab]{30}/'}}
    status, message = refusal(server.http.post(CHAT, json=body))
    assert status == 400 and "takes too long" in message and is_wholly_free(server)
