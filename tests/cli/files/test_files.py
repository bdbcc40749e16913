import errno
import json
import signal
import subprocess
import sys
import time

import pytest
import tiny
from typer.testing import CliRunner

import graphswitch as gs
from graphswitch.cli import app, batch
from graphswitch.engine.delivery.logit_files import LogitFiles

PROMPTS = ["first", "  sécond, é ", "third"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.llama().save_pretrained(folder), tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run(folder, tmp_path, monkeypatch):
    def run(content, *options, name="in.jsonl"):
        lines = content if isinstance(content, bytes) else "\n".join(map(json.dumps, content)).encode()
        (tmp_path / name).write_bytes(lines)
        common = ["--model", folder, "--input", name, "--max-new-tokens", "6"]
        common += [] if "--output" in options else ["--output", "out.jsonl"]
        return CliRunner().invoke(app, ["generate", *common, *options], catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


def records(path):
    return [unmarked(line) for line in path.read_text().splitlines()]


def unmarked(line):
    record = json.loads(line)
    del record["fingerprint"]
    return record


def expected(prompt, **settings):
    result = tiny.alone(tiny.llama(), prompt, gs.SamplingParams(**{"max_new_tokens": 6} | settings))
    return {"text": result.text, "token_ids": result.token_ids, "finish_reason": result.finish_reason}


def chat(text):
    return [{"role": "user", "content": text}]


def test_json_lines_of_each_kind_come_back_in_input_order(run, output):
    lines = [
        {"prompt": "hi", "max_new_tokens": 30.0, "id": "a\u2028", "top_k": None},
        {"messages": chat("hi"), "temperature": 1},
        {"input_ids": [5, 6], "max_new_tokens": 1, "logprobs": 2},
    ]
    result = run(lines, "--seed", "7", "--save-logits", "logits")
    assert (result.exit_code, result.stdout) == (0, "")
    assert "3/3" in result.stderr
    first, second, third = records(output)
    assert first == {"id": "a\u2028"} | expected(chat("hi"), max_new_tokens=30)
    assert second == expected(chat("hi"), temperature=1, seed=8)
    assert third.items() >= expected([5, 6], max_new_tokens=1).items()
    assert len(third["top_logprobs"][0]) == 2
    assert sorted(path.name for path in output.parent.iterdir()) == ["in.jsonl", "logits", "out.jsonl"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("is_json", [False, True])
def test_files_as_people_save_them(run, output, encoding, is_json):
    lines = [json.dumps({"prompt": prompt}, ensure_ascii=False) if is_json else prompt for prompt in PROMPTS]
    named = ["--encoding", encoding] if encoding == "cp1252" else []
    assert run(("\r\n" + "\r\n \r\n".join(lines)).encode(encoding), "--raw", *named, name="in.txt").exit_code == 0
    assert records(output) == [expected(prompt) for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a"', "not JSON"),
        (b'{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        (b'["a"]', "not a JSON object"),
        (b"[" * 10**5, "recursion"),
        (b'{"text": "a"}', "exactly one of"),
        (b'{"prompt": [5]}', "prompt must be text"),
        (b'{"prompt": "a", "Temprature": 1}', "did you mean 'temperature'"),
        (b'{"prompt": "a", "tools": []}', "cannot set 'tools'"),
        (b'{"prompt": "a", "max_tokens": 3}', "did you mean 'max_new_tokens'"),
        (b'{"prompt": "a", "top_p": NaN}', "top_p must be"),
        (b'{"input_ids": [999]}', "token id 999"),
        (b'{"prompt": "' + b"a" * 3000 + b'"}', "context is 2,048"),
        (b'{"prompt": "\xe9"}', "is not utf-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_is_named_before_any_work(run, output, line, message):
    result = run('{"prompt": "é a"}\n\n'.encode() + line, "--encoding", "utf-8")
    assert (result.exit_code, output.exists()) == (2, False)
    assert "line 3" in result.stderr
    assert message in result.stderr


def test_results_are_replaced_only_when_asked(run, output):
    output.write_text("precious\n")
    for lines, options in (
        ([{"prompt": "a"}], []),
        ([{"prompt": "a"}], ["--resume"]),
        ([{"input_ids": [999]}], ["--overwrite"]),
    ):
        assert (run(lines, *options).exit_code, output.read_text()) == (2, "precious\n")
    assert "is the input file" in run([{"prompt": "a"}], "--output", "in.jsonl", "--overwrite").stderr
    assert run([{"prompt": "a"}], "--overwrite").exit_code == 0
    assert records(output) == [expected(chat("a"))]


def test_resume_keeps_whole_lines_and_does_torn_and_failed_ones_again(run, output):
    kept = {"text": "kept", "token_ids": [], "finish_reason": "stop"}
    run([{"input_ids": [id_]} for id_ in range(5, 9)])
    stored = [json.loads(line) | kept for line in output.read_text().splitlines()]
    stored[1]["error"] = "x"
    output.write_text("\n".join(map(json.dumps, stored))[:-9])
    assert run([{"input_ids": [id_]} for id_ in range(5, 10)], "--resume").exit_code == 0
    assert records(output) == [kept, expected([6]), kept, expected([8]), expected([9])]
    assert "for another input" in run([{"input_ids": [5]}], "--resume").stderr


def test_results_that_finished_before_a_kill_are_kept_even_out_of_turn(run, folder, output):
    lines = [{"input_ids": [5]}, *[{"input_ids": [6], "max_new_tokens": 2000}] * 3, {"input_ids": [7]}]
    output.with_name("in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    options = ["--model", folder, "--input", "in.jsonl", "--output", "out.jsonl", "--max-new-tokens", "6"]
    journal = output.with_name("out.jsonl.partial")
    with subprocess.Popen(
        [sys.executable, "-m", "graphswitch", "generate", *options, "--mode", "reference"]
    ) as process:
        while process.poll() is None and not (journal.exists() and journal.read_bytes().count(b"\n") >= 3):
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        busy = run(lines, "--resume")
        process.kill()
    assert "another run is writing" in busy.stderr
    assert records(output) == [expected([5])]
    assert "changed at line 5" in run([*lines[:4], {"input_ids": [8]}], "--resume").stderr
    assert "began with temperature 0.0, not 1.0" in run(lines, "--resume", "--temperature", "1").stderr
    assert "auto: 3 prompts" in run(lines, "--resume").stderr
    assert records(output) == [expected([5]), *[expected([6], max_new_tokens=2000)] * 3, expected([7])]
    assert not journal.exists()


def test_resuming_a_run_that_was_to_overwrite_and_had_no_result_yet_gives_the_new_alone(run, output, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    old, new = [{"input_ids": [5]}], [{"input_ids": [6]}, {"input_ids": [7]}]
    run(old)
    with monkeypatch.context() as patch:
        patch.setattr(batch, "Engine", interrupt)
        assert run(new, "--overwrite").exit_code != 0
    assert records(output) == [expected([5])]
    assert run(new, "--resume").exit_code == 0
    assert records(output) == [expected([6]), expected([7])]
    assert sorted(path.name for path in output.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize(
    ("damage", "left"),
    [
        (lambda data: b"", 2),
        (lambda data: bytes(len(data)), 2),
        (lambda data: data[:20], 2),
        (lambda data: bytes(100) + data[100:], 1),
    ],
    ids=["empty", "zeros", "cut", "a hole"],
)
def test_what_is_whole_in_a_damaged_journal_is_kept(run, output, monkeypatch, damage, left):
    lines = [{"input_ids": [id_], "id": float("nan")} for id_ in (5, 6, 7)]
    with monkeypatch.context() as patch:
        patch.setattr(batch.OutputFile, "finish", lambda self: None)
        run(lines)
    whole, journal = output.read_bytes(), output.with_name("out.jsonl.partial")
    output.write_bytes(whole.splitlines(keepends=True)[0] + bytes(50))
    journal.write_bytes(damage(b"".join(line for line in journal.read_bytes().splitlines(True) if line[:2] != b"[2")))
    assert f"auto: {left} prompts" in run(lines, "--resume").stderr
    assert (output.read_bytes(), journal.exists()) == (whole, False)


def test_results_are_kept_when_the_disk_fills_with_logits(run, output, monkeypatch):
    def full(data):
        raise OSError(errno.ENOSPC, "No space left on device")

    def add(files, prompt, logits):
        if prompt == 2:
            files._spool.write = full
        keep(files, prompt, logits)

    keep, lines = LogitFiles.add, [{"input_ids": [id_]} for id_ in (5, 6, 7)]
    monkeypatch.setattr(LogitFiles, "add", add)
    result = run(lines, "--save-logits", "logits", "--max-batch-size", "1")
    assert result.exit_code == 2 and "cannot save logits in logits: No space left" in result.stderr
    assert records(output)[:2] == [expected([5]), expected([6])] and not list(output.parent.glob("logits/*"))
    assert "auto: 1 prompts" in run(lines, "--resume").stderr


def test_a_table_on_standard_input_with_a_template_and_a_system_message(folder):
    options = ["--input", "-", "--system", "Be brief", "--template", "{Tone} {{x}}: {text}", "--max-new-tokens", "6"]
    table = 'ID;Prompt;tone;text\n7;"a {tone}\nb";dry;t\n'
    result = CliRunner().invoke(app, ["generate", "--model", folder, *options], input=table)
    messages = [{"role": "system", "content": "Be brief"}, *chat("dry {x}: a {tone}\nb")]
    assert unmarked(result.stdout) == {"id": "7", "tone": "dry", "input_text": "t"} | expected(messages)


@pytest.mark.parametrize("options", [[], ["--mode", "stock"], ["--speculate", "ngram"]], ids=str)
def test_nan_is_an_error_for_one_prompt(tmp_path, options):
    model = tiny.llama()
    model.model.layers[0].mlp.down_proj.weight.data[0, 0] = float("nan")
    model.save_pretrained(tmp_path), tiny.tokenizer().save_pretrained(tmp_path)
    result = CliRunner().invoke(app, ["generate", "hi", "--model", str(tmp_path), *options], catch_exceptions=False)
    assert result.exit_code == 2 and "NaN" in result.stderr
