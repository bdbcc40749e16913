"""Bad requests, limits, keys, and clients that leave."""

import json
import socket
from contextlib import contextmanager

import chatting
import openai
import pytest
from chatting import HELLO
from server.hosting import NAME, eventually, hosted

import graphswitch as gs
from graphswitch.engine import model_runner
from graphswitch.server import bodies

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
        ({"store": True}, 400, "store"),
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
    assert (
        "not an embedding model" in refusal(server.http.post("/v1/embeddings", json={"model": NAME, "input": "a"}))[1]
    )


def test_a_large_body_is_refused_before_it_is_read_and_a_slow_one_in_time(server, monkeypatch):
    with raw(server, {}, bodies.MOST_BYTES + 1) as client:
        assert b" 413 " in client.recv(99)
    assert refusal(server.http.post(CHAT, content=iter([b" " * 2**20] * 17)))[0] == 413
    monkeypatch.setattr(bodies, "PATIENCE", 0.1)
    with raw(server, {}, 99) as client:
        assert b" 408 " in client.recv(99)


@pytest.mark.parametrize(
    "headers", [{"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "page.test"}], ids=str
)
def test_a_page_in_a_browser_cannot_use_it(server, headers):
    for response in (server.http.post(CHAT, json=GOOD, headers=headers), server.http.options(CHAT, headers=headers)):
        assert refusal(response)[0] == 403 and "access-control-allow-origin" not in response.headers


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
    monkeypatch.setattr(bodies, "PATIENCE", 1)
    with raw(server, ENDLESS | {"stream": True, "logprobs": True, "top_logprobs": 20}):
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
