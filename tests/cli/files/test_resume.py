"""A stored result is kept only for the prompt, the settings and the model that made it."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tiny
from typer.testing import CliRunner

from graphswitch.cli import app, batch


def generate(*options, **flags):
    flags = {"model": "model", "input": "in.txt", "output": "out.jsonl", "max-new-tokens": "3"} | flags
    given = [part for name, value in flags.items() for part in (f"--{name}", value)]
    return CliRunner().invoke(app, ["generate", *given, *options], catch_exceptions=False)


def files():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.fixture(autouse=True)
def finished(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.llama().save_pretrained("model"), tiny.tokenizer().save_pretrained("model")
    Path("in.txt").write_text("one\ntwo\n")
    assert generate().exit_code == 0


def test_new_prompts_at_the_end_are_run_even_with_the_model_moved_and_another_mode():
    before = Path("out.jsonl").read_text()
    Path("in.txt").write_text("one\ntwo\nthree\n")
    shutil.move("model", "elsewhere")
    assert "replay: 1 prompts" in generate("--resume", model="elsewhere", mode="replay").stderr
    assert Path("out.jsonl").read_text().startswith(before)


def retrain():
    model = tiny.llama()
    model.model.layers[1].mlp.up_proj.weight.data[50, 30] += 1
    model.save_pretrained("model")


CHANGES = {
    "a line added above": (lambda: Path("in.txt").write_text("zero\none\ntwo\n"), [], "line 1 is for another prompt"),
    "an edited line": (lambda: Path("in.txt").write_text("one\ntwo \n"), [], "line 2 is for another prompt"),
    "raw": (None, ["--raw"], "another prompt"),
    "system": (None, ["--system", "Be brief"], "another prompt"),
    "template": (None, ["--template", "Say {text}"], "another prompt"),
    "temperature": (None, ["--temperature", "1"], "other sampling settings"),
    "stop": (None, ["--stop", "x"], "other sampling settings"),
    "dtype": (None, ["--dtype", "bfloat16"], "another model"),
    "quantize": (None, ["--quantize", "int8"], "another model"),
    "one weight": (retrain, [], "another model"),
    "chat template": (
        lambda: Path("model/chat_template.jinja").write_text("{{ messages[0].content }}"),
        [],
        "another model",
    ),
    "end tokens": (lambda: Path("model/generation_config.json").write_text('{"eos_token_id": 5}'), [], "another model"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_any_change_is_refused_after_the_journal_is_gone_and_nothing_is_touched(name):
    change, options, message = CHANGES[name]
    change and change()
    before, refusal = files(), generate("--resume", *options)
    assert (refusal.exit_code, message in refusal.stderr, files()) == (2, True, before), refusal.stderr


def test_a_variable_that_changes_results_counts_too(monkeypatch):
    monkeypatch.setenv("PREFILL_NODE_ONE_STEP_STOP", "1")
    assert generate("--resume").exit_code == 2


def test_the_way_that_a_prompt_s_fingerprint_is_made_never_changes():
    first = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    assert first["fingerprint"].startswith("660fb6319f410d9b-aeef767e-")


def test_all_that_is_made_beside_the_output_is_for_its_owner_alone(monkeypatch):
    def modes():
        return {path.name: path.stat().st_mode & 0o777 for path in Path().glob("out.jsonl.*")}

    def engine(*args, **kwargs):
        seen.update(modes())
        return real(*args, **kwargs)

    seen, real, umask = {}, batch.Engine, os.umask(0)
    monkeypatch.setattr(batch, "Engine", engine)
    monkeypatch.setattr(batch.OutputFile, "finish", lambda self: seen.update(modes()))
    try:
        generate("--overwrite")
    finally:
        os.umask(umask)
    assert seen == {"out.jsonl.overwrite": 0o600, "out.jsonl.partial": 0o600}


@pytest.mark.parametrize("flag", ["--overwrite", "--resume"])
@pytest.mark.parametrize("name", ["out.jsonl.partial", "out.jsonl.overwrite", "out.jsonl.partial.new"])
def test_a_user_s_file_with_the_name_of_one_of_ours_is_kept(name, flag):
    Path(name).write_text("my notes")
    result = generate(flag)
    assert Path(name).read_text() == "my notes"
    assert result.exit_code == 0 if name.endswith(".new") else f"{name} is in the way" in result.stderr


def test_a_file_that_only_looks_torn_is_not_cut():
    Path("out.jsonl").write_text("{my notes")
    assert (generate("--resume").exit_code, Path("out.jsonl").read_text()) == (2, "{my notes")


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="there is no /dev/shm")
def test_a_file_in_shared_memory_is_guarded_as_any_other():
    path = Path(shutil.copy("out.jsonl", f"/dev/shm/graphswitch-test-{os.getpid()}"))
    try:
        assert "has results already" in generate(output=str(path)).stderr
    finally:
        path.unlink()
    assert "is a stream" in generate("--resume", output="/dev/null").stderr
