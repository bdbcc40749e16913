"""`graphswitch serve` as a process."""

import json
import os
import re
import socket
from pathlib import Path

import chatting
import openai
import pytest
from chatting import PERSON
from engine.parallel.launching import LOOPBACK, free_port
from server.hosting import launched
from tiny import saved_adapter
from typer.testing import CliRunner

import graphswitch as gs
from graphswitch.cli import app
from graphswitch.server import run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chatting.saved(tmp_path_factory.mktemp("chat"), max_position_embeddings=2**20)


def stream(server, tokens):
    fields = {"max_tokens": tokens, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
    return server.api.completions.create(model="m", prompt="A private matter", stream=True, **fields)


def test_it_serves_in_auto_on_loopback_and_sigterm_lets_what_is_running_finish_in_time(folder):
    options = {"key": "secret", "env": os.environ | {"GRAPHSWITCH_API_KEY": "secret"}}
    with launched("--model", folder, "--name", "m", "--shutdown-timeout", 8, **options) as server:
        assert server.said.endswith(f"serving m in auto at http://127.0.0.1:{server.port}/v1\n")
        assert server.http.get("/v1/models").status_code == 401
        endless, short = stream(server, 2**19), stream(server, 600)
        next(short)
        server.process.terminate()
        assert list(short)[-1].usage.completion_tokens == 600
        with pytest.raises(openai.APIError, match="the server has stopped"):
            list(endless)
        assert server.process.wait() == 0
        log = server.process.stdout.read()
        assert " /v1/completions 200 " in log and " /v1/completions 503 " in log
        assert "private" not in log and "Traceback" not in log


def test_several_models_and_adapters_in_one_process_whose_log_nobody_reads(folder, tmp_path):
    adapter = saved_adapter(chatting.model(), tmp_path)
    models = "--model", folder, "--name", "m", "--model", "sentence-transformers/all-MiniLM-L6-v2", "--name", "e"
    with launched(
        *models, "--adapter", f"a={adapter}", "--truncate", "--allow-origin", "HTTP://Page.test:80/"
    ) as server:
        assert "serving m, e, a in auto" in server.said
        texts = [
            server.api.completions.create(model=name, prompt="Who?", temperature=0).choices[0].text for name in "ma"
        ]
        assert server.api.embeddings.create(model="e", input="word " * 999).usage.total_tokens == 256
        for _ in range(1000):  # more lines than a pipe holds
            assert server.http.get("/health", headers={"Origin": "http://page.test"}).status_code == 200
        with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
            connection.sendall(b"no request, of which uvicorn warns\r\n\r\n")
            assert b" 400 " in connection.recv(99)
    with gs.Engine(folder, adapters={"a": adapter}) as engine:
        results = engine.generate(["Who?"] * 2, [gs.SamplingParams(16, adapter=name) for name in (None, "a")])
    assert texts == [result.text for result in results] and len(set(texts)) == 2


@pytest.mark.long
def test_two_ranks_serve_a_schema_and_finish_on_sigterm(folder):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"
    torchrun += "--master-port", str(free_port())
    options = {"launcher": torchrun, "env": os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}}
    with launched("--model", folder, "--name", "m", "--tensor-parallel", 2, "--device", "cpu", **options) as server:
        extra = {"structured_outputs": {"json": PERSON}}
        fields = {"max_tokens": 80, "temperature": 0, "echo": True, "logprobs": 1, "extra_body": extra}
        (choice,) = server.api.completions.create(model="m", prompt="Who?", **fields).choices
        with gs.Engine(folder) as engine:
            (expected,) = engine.generate("Who?", gs.SamplingParams(80, json_schema=PERSON, prompt_logprobs=True))
        assert choice.text == "Who?" + expected.text and json.loads(expected.text)
        assert choice.logprobs.token_logprobs[1:4] == pytest.approx(expected.prompt_logprobs, abs=1e-4)
        next(running := stream(server, 60))
        server.process.terminate()
        assert list(running)[-1].usage.completion_tokens == 60
        server.process.wait()


@pytest.mark.long
def test_the_manual_s_client_runs_against_the_manual_s_command(capsys):
    page = (Path(__file__).parents[2] / "docs/serve.md").read_text()
    with launched(*re.search(r"\$ graphswitch serve(.*)", page)[1].split()) as server:
        exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1].replace("8000", str(server.port)), {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "variable", "keys"),
    [
        ([], None, None),
        (["--no-api-key"], None, []),
        (["--api-key", "a", "--api-key", "b"], "c", ["a", "b"]),
        ([], "a, b\r\nc\n", ["a, b", "c"]),
    ],
)
def test_another_address_needs_a_key_or_the_waiver(monkeypatch, flags, variable, keys):
    """The socket is bound, but never listens."""
    started = []
    monkeypatch.setattr(run, "run_server", lambda listener, model, options, config: started.append(config.keys))
    arguments = ["serve", "--host", "0.0.0.0", "--port", "0", *flags]
    result = CliRunner().invoke(app, arguments, env={"GRAPHSWITCH_API_KEY": variable})
    assert (result.exit_code, started) == ((2, []) if keys is None else (0, [keys]))
    assert ("add --no-api-key" in result.stderr) == (keys is None)


@pytest.mark.parametrize("flag", ["--no-prefix-cache", "--strict"])
def test_an_embedding_model_refuses_the_engine_s_flags_by_their_own_names(tmp_path, flag):
    (tmp_path / "modules.json").write_text("[]")
    result = CliRunner().invoke(app, ["serve", "--port", "0", "--model", str(tmp_path), flag])
    assert result.exit_code == 2 and f" {flag} does not apply to an embedding model or" in result.stderr


def test_bad_options_are_one_clear_message():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {("--port", str(taken.getsockname()[1])): "cannot listen", ("--api-key", ""): "the API key is empty"}
        cases |= {("--mode", "fast"): "unknown mode", ("--port", "0", "--model", "./no/model"): "cannot load the model"}
        cases |= {("--model", "a", "--model", "a"): "'a' names 2", ("--name", "a", "--name", "b"): "but 2 names"}
        cases |= {("--adapter", "./a"): "sql=./my-adapter", ("--model", "a", "--model", "b", "--revision", "c"): "one"}
        cases |= {("--allow-origin", "*"): "one page's origin", ("--allow-host", "a:80"): "no port"}
        for arguments, message in cases.items():
            result = CliRunner().invoke(app, ["serve", *arguments])
            assert result.exit_code == 2 and message in result.stderr


def test_speculate_off_reaches_the_engine(folder, monkeypatch):
    given = []
    monkeypatch.setattr(run, "run_server", lambda listener, _, options, __: (listener.close(), given.append(options)))
    arguments = ["serve", "--model", str(folder), "--device", "cpu", "--port", str(free_port()), "--speculate", "off"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert given == [{"mode": "auto", "device": "cpu", "speculate": False}]
