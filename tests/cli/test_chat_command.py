"""`graphswitch chat`, and `graphswitch generate --schema`."""

import json
import re
import sys

import chatting
import jsonschema
import pytest
import torch
from chatting import PERSON
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from quantised_files import save_llama_gguf
from typer.testing import CliRunner

import graphswitch as gs
from graphswitch.cli import app


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chatting.saved(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def asked(monkeypatch):
    """The messages of each turn."""
    turns, real = [], gs.Engine.chat
    monkeypatch.setattr(gs.Engine, "chat", lambda self, *given: turns.append(given[0]) or real(self, *given))
    return turns


def talk(*lines, options=(), **variables):
    result = CliRunner().invoke(app, ["chat", *options], input="\n".join(lines), env=variables)
    assert result.exit_code == 0, result.stderr
    return result


def test_a_conversation_reuses_its_prefix_and_switches_its_mode(asked):
    lines = (
        "What is the capital of France?",
        "",
        "And of Italy?",
        "/mode eager",
        "/mode fast",
        "/what",
        "Thanks",
        "/exit",
    )
    result = talk(*lines, "Unread", options=["--max-new-tokens", "9"])
    assert "Paris" in result.stdout.splitlines()[0] and "Rome" in result.stdout.splitlines()[1]
    speeds = re.findall(r"^(\w+): \d+ prompt tokens( \(\d+ reused\))? in .* tokens/s", result.stderr, re.MULTILINE)
    assert [(mode, bool(reused)) for mode, reused in speeds[:2]] == [("auto", False), ("auto", True)]
    assert speeds[2][0] == "eager" and "unknown mode 'fast'" in result.stderr
    assert list(map(len, asked)) == [1, 3, 5]


def test_an_unknown_command_is_refused_and_a_path_is_a_message(folder, asked):
    lines = "/reset", "/system Be brief", "/clear all", "/etc/hosts is what?", " /reset"
    result = talk(*lines, options=["--model", folder, "--max-new-tokens", "1"])
    assert [turn[-1]["content"] for turn in asked] == list(lines[3:])
    assert result.stderr.count("is no command") == 3


def test_a_paste_is_one_message(monkeypatch):
    monkeypatch.setattr("prompt_toolkit.output.create_output", lambda **_: DummyOutput())
    with create_pipe_input() as keys, create_app_session(keys):
        keys.send_text("\x1b[200~/exit\rdef f():\r\tpass\x1b[201~\r")
        message = (module := sys.modules["graphswitch.cli.chat"])._typed_reader()()
    assert message == "/exit\ndef f():\n\tpass" and not module._COMMAND.fullmatch(message)


def test_ctrl_c_stops_the_answer_and_keeps_the_conversation(folder, asked, monkeypatch):
    written = []

    def write(text):
        written.append(text)
        if len(written) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(sys.modules["graphswitch.cli.chat"], "write", write)
    options = "--model", folder, "--system", "Be brief.", "--max-new-tokens", "30"
    result = talk("One", "Two", "a" * 3000, "/clear", "Three", options=options, DYNAMIC_INFERENCE_MODE="eager")
    assert [message["content"] for message in asked[1]] == ["Be brief.", "One", "".join(written[:4]), "Two"]
    assert [message["content"] for message in asked[3]] == ["Be brief.", "Three"]
    assert ", in eager." in result.stderr and "/clear starts again" in result.stderr


def test_a_gguf_file_brings_its_template_and_holds_a_conversation(tmp_path):
    tokenizer, params = chatting.tokenizer(chatting.PLAIN), gs.SamplingParams(12)
    path = save_llama_gguf(chatting.model(vocab_size=len(tokenizer)), tmp_path / "m.gguf", ["Q8_0", "Q4_0"], tokenizer)
    with gs.Engine(path, tokenizer) as engine:
        first = engine.chat(chatting.HELLO, params).reply()
        second = engine.chat([*chatting.HELLO, first.message, {"role": "user", "content": "More"}], params).reply()
    result = talk("Hello", "More", options=["--model", str(path), "--max-new-tokens", "12"])
    assert first.content and result.stdout_bytes.decode() == f"{first.content}\n{second.content}\n"
    assert ", in auto." in result.stderr


@pytest.mark.parametrize("command", [["chat"], ["serve", "--port", "0"]], ids=str)
def test_nan_in_the_weights_is_one_clear_message(tmp_path, command):
    model = chatting.model()
    model.model.layers[0].mlp.down_proj.weight.data[0, 0] = torch.nan
    model.save_pretrained(tmp_path), chatting.tokenizer().save_pretrained(tmp_path)
    result = CliRunner().invoke(app, [*command, "--model", str(tmp_path)], input="Hello", catch_exceptions=False)
    assert result.exit_code == 2 and "NaN" in result.stderr


def test_generate_keeps_to_a_schema_for_one_prompt_and_for_a_file(folder, tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps(PERSON, indent=1), "utf-8-sig", newline="\r\n")
    command = "generate", "--model", folder, "--schema"
    text = CliRunner().invoke(app, [*command, json.dumps(PERSON), "Who?"]).stdout
    jsonschema.validate(json.loads(text), PERSON)
    line = CliRunner().invoke(app, [*command, str(path), "--input", "-"], input="Who?").stdout
    assert json.loads(line)["text"] + "\n" == text
    for bad in ("{", '{"type": "nothing"}', str(tmp_path / "none.json"), __file__):
        result = CliRunner().invoke(app, [*command, bad, "Who?"])
        assert (result.exit_code, result.stdout) == (2, "") and len(result.stderr.splitlines()) == 1
