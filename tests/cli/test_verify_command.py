import json

import pytest
import tiny
import torch
import transformers
from typer.testing import CliRunner

import graphswitch as gs
from graphswitch import ops
from graphswitch.cli import app
from graphswitch.cli.files.input_file import read_prompts
from graphswitch.cli.files.input_formats import InputOptions


def run(*arguments):
    return CliRunner().invoke(app, ["verify", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def saved(tmp_path, smol):
    tiny.llama(torch.bfloat16, vocab_size=len(smol[1])).save_pretrained(tmp_path / "model")
    smol[1].save_pretrained(tmp_path / "model")
    return "--model", tmp_path / "model", "--mode", "replay", "--max-new-tokens", 4, "--folder", tmp_path


def test_a_sound_model_passes_with_tables_or_json(saved, tmp_path):
    result = run(*saved)
    assert (result.exit_code, result.stdout.endswith("OK\n")) == (0, True)
    assert all(words in result.stdout for words in ("identical bits", "Error by layer", "largest logit error"))
    (tmp_path / "prompts.txt").write_text("a\nb\nc\nd\n")
    report = json.loads(run(*saved, "--prompts", tmp_path / "prompts.txt", "--dtype", "float32", "--json").stdout)
    assert (report["format"], report["ok"], len(report["modes"]["replay"]["texts"])) == (1, True, 4)
    assert report["modes"]["stock"]["max_error"] == 0


def test_a_divergence_gives_status_1_and_strict_json(saved, monkeypatch):
    monkeypatch.setattr(ops.gated_activation, "kernels", ops.gated_activation.kernels)
    ops.gated_activation.kernel(lambda x, kind: ops.gated_activation.definition(x, kind) * torch.nan)
    result = run(*saved, "--json")
    eager = json.loads(result.stdout, parse_constant=pytest.fail)["modes"]["eager"]
    assert (result.exit_code, eager["max_error"], eager["fault"]["op"]) == (1, None, "gated_activation")
    assert run(*saved).stdout.endswith("FAILED\n")


@pytest.mark.long
def test_ops_runs_the_properties(monkeypatch):
    monkeypatch.setattr("graphswitch.cli.checking.REGISTRY", {op.name: op for op in (ops.last_tokens, ops.activation)})
    assert run("--ops").stdout == "last_tokens: ok\nactivation: ok\nOK\n"
    monkeypatch.setattr(ops.activation, "kernels", ops.activation.kernels)
    ops.activation.kernel(name="same")(lambda x, kind: x.clone())
    result = run("--ops", "--json")
    failures = json.loads(result.stdout)["ops"]
    assert (result.exit_code, failures["last_tokens"]) == (1, None)
    assert "kernel same of activation" in failures["activation"]


def test_logits_compares_two_folders(tmp_path):
    for name, value in {"a": 1.0, "b": 1.0, "c": 2.0}.items():
        (tmp_path / name).mkdir()
        torch.save(torch.tensor([[value, 0, 0]]), tmp_path / name / "logits_0.pth")
    assert [run("--logits", tmp_path / "a", tmp_path / other).exit_code for other in "bcd"] == [0, 1, 2]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_prompts_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "p.txt").write_bytes(newline.join(["café ", "", "two, words", ""]).encode(encoding))
    assert read_prompts(tmp_path / "p.txt", InputOptions(encoding if encoding == "cp1252" else None)) == [
        "café ",
        "two, words",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "has 0 prompts"),
        (b"a\n" * 65, "has over 64 prompts"),
        (b"a" * 2**21, "over the limit"),
        (b"PK\0\0", "not a text"),
    ],
    ids=["empty", "many", "large", "binary"],
)
def test_a_bad_prompts_file_is_refused_before_the_model_loads(tmp_path, content, message):
    (tmp_path / "p.txt").write_bytes(content)
    result = run("--prompts", tmp_path / "p.txt", "--model", "./none")
    assert (result.exit_code, result.stdout, message in result.stderr) == (2, "", True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompts", "none.txt"], "cannot read the prompts"),
        (["--ops", "--model", "a"], "only one of"),
        (["--mode", "graf"], "unknown mode"),
        (["--dtype", "int8"], "unknown dtype"),
    ],
)
def test_bad_options_are_one_clear_message(arguments, message):
    result = run(*arguments)
    assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.parametrize("head", ["BertModel", "BertForSequenceClassification"])
def test_an_encoder_is_checked_on_its_own_outputs(tmp_path, head, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    getattr(transformers, head)(transformers.BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    def verified(*more):
        arguments = "verify", "--model", str(tmp_path), "--mode", "eager", "--folder", str(tmp_path), *more
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    result = verified("--json")
    assert result.exit_code == 0 and json.loads(result.stdout)["modes"]["eager"]["rms_error"] < 1e-5
    assert verified("--max-new-tokens", "3").exit_code == 2
    attention = gs.ops.packed_attention
    monkeypatch.setattr(attention, "kernels", attention.kernels)
    attention.kernel(name="wrong")(lambda *values: 2 * attention.definition(*values))
    result = verified()
    assert result.exit_code == 1 and "a wrong kernel (op packed_attention" in result.stdout
