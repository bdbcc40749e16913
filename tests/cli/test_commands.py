import csv
import re
from importlib.metadata import version

import pytest
import tiny
from sweeps import graph_is_long
from typer.testing import CliRunner

import graphswitch as gs
from graphswitch.cli import app, timing
from graphswitch.eager.cpu import INSTRUCTION_SETS
from graphswitch.ops.runtime import torch_internals


def run(*arguments, **variables):
    return CliRunner().invoke(app, arguments, env=variables)


@graph_is_long
def test_generate_streams_text_to_stdout_and_speed_to_stderr(mode):
    result = run("generate", "What is the capital of France?", "--max-new-tokens", "9", "--mode", mode)
    assert result.exit_code == 0
    assert result.stdout.startswith("The capital of France is Paris")
    assert "tokens/s" not in result.stdout
    assert f"{mode}: " in result.stderr
    assert "tokens/s" in result.stderr


def test_a_model_without_a_chat_template_continues_the_prompt_and_stops_at_its_context():
    result = run("generate", "a b " * 510 + "a", "--model", "openai-community/gpt2")
    assert result.stdout == " b a b\n"
    assert "stopped at the model's context of 1,024" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "the prompt is empty"),
        (["caf\udce9"], "the prompt is not valid"),
        (["hi", "--mode", "eagre"], "unknown mode 'eagre'"),
        (["hi", "--model", "./no/such/[model]"], "cannot load the model './no/such/[model]'"),
        (["a " * 9000], "but the model's context is 8,192; shorten it"),
        ([], "give either a prompt or --input"),
        (["hi", "--resume"], "use --input FILE"),
        (["hi", "--top-p", "nan"], "top_p must be from 0 to 1"),
        (["hi", "--device", "tpu"], "there is no device 'tpu' here"),
        (["hi", "--max-new-tokens", "0"], "max-new-tokens"),
    ],
)
def test_bad_input_is_one_clear_message(arguments, message):
    result = run("generate", *arguments, NO_COLOR="1")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_one_prompt_takes_stop_strings_seeds_and_drafts():
    assert run("generate", "What is the capital of France?", "--stop", "ce is Pa").stdout == "The capital of Fran\n"
    sampled = [
        "generate",
        "one two three " * 6 + "one",
        "--raw",
        "--temperature",
        "0.7",
        "--max-new-tokens",
        "12",
        "--seed",
    ]
    plain, drafted = run(*sampled, "1"), run(*sampled, "1", "--speculate", "ngram")
    assert plain.stdout == drafted.stdout != run(*[part.replace("0.7", "9") for part in sampled], "1").stdout != ""
    assert "of drafts accepted" in drafted.stderr


def test_bench_prints_a_table_and_writes_atb_s_columns(model, tmp_path):
    model.save_pretrained(tmp_path)
    (table := tmp_path / "times.csv").write_text("old")
    options = ["--input-len", "5", "--output-len", "4", "--batch-size", "1", "--batch-size", "3", "--csv", str(table)]
    assert "add --overwrite" in run("bench", *options).stderr and table.read_text() == "old"
    result = run("bench", "--model", str(tmp_path), "--mode", "stock", "--mode", "replay", *options, "--overwrite")
    assert result.exit_code == 0
    assert "over stock" in result.stdout and max(map(len, result.stdout.splitlines())) <= 100
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert ",".join(rows[0]) == (
        "batch_size,input_seq_len,output_seq_len,e2e_time(ms),prefill_time(ms),decoder_token_time(ms),prefill_count,"
        "prefill_token_times,decode_token_times,max_generate_batch_size,mode,quantize,speculate"
    )
    assert [(row["batch_size"], row["mode"]) for row in rows] == [(n, m) for n in "13" for m in ("stock", "replay")]
    assert all(len(row["decode_token_times"].split(",")) == 3 for row in rows)
    assert run("bench", "--model", str(tmp_path), "--input-len", "9000").exit_code == 2


def test_bench_compares_quantisation_and_drafts_on_pieces_of_a_text(model, tmp_path, monkeypatch):
    model.save_pretrained(tmp_path), tiny.tokenizer().save_pretrained(tmp_path)
    (text := tmp_path / "text.txt").write_text(words := " ".join(f"word{number}" for number in range(300)))
    seen, time_tokens = [], timing._time_tokens

    def noting(model, prompts, rows, count, case, number):
        with gs.mode("eager") as scope:
            times = time_tokens(model, prompts, rows, count, case, number)
        seen.append((str(case), "quantised_linear" in scope.report.kernels, prompts.batch(number, rows)[0].tolist()))
        return times

    monkeypatch.setattr(timing, "_time_tokens", noting)
    common = "bench", "--model", str(tmp_path), "--input-len", "12", "--output-len", "3", "--rounds", "2"
    result = run(*common, "--mode", "eager", "--quantize", "int8", "--speculate", "ngram", "--text", str(text))
    names = ["eager", "eager, ngram drafts", "eager, int8", "eager, int8, ngram drafts"]
    assert [line.split("|")[0].strip() for line in result.stdout.splitlines()[2:]] == names
    assert {(name, is_quantised) for name, is_quantised, _ in seen} == {(name, "int8" in name) for name in names}
    prompts = {tiny.tokenizer().decode(ids) for *_, ids in seen}
    assert len(prompts) == 3 and all(prompt.strip() in words for prompt in prompts)
    for flags in (["--speculate", "big"], ["--mode", "stock", "--quantize", "int4"], ["--quantize", "int3"]):
        assert run(*common, *flags).exit_code == 2


def test_doctor_says_first_that_a_model_would_not_be_switched(monkeypatch):
    monkeypatch.setitem(torch_internals._missing, "models", "torch._C:_gone")
    result = run("doctor")
    assert (result.exit_code, result.stdout.splitlines()[0]) == (1, "graphswitch is not ready.")
    assert "_gone" in result.stdout.splitlines()[1]


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
def test_doctor_names_the_device_the_instruction_set_and_each_kernel(isa):
    result = run("doctor", GRAPHSWITCH_CPU_ISA=isa)
    assert result.stdout.startswith("graphswitch is ready, on the CPU")
    assert ("has chosen slower kernels" in result.stdout) == (isa != INSTRUCTION_SETS[0])
    assert "device: cpu" in result.stdout
    assert f"instruction set: {isa} " in result.stdout
    assert re.search(r"^OpenMP: /.*/lib[gi]?omp", result.stdout, re.MULTILINE)
    assert ["paged_attention", "|", f"cpu/{isa}", "|", "cuda/triton"] in [
        line.split() for line in result.stdout.splitlines()
    ]


def test_version():
    assert run("--version").stdout == f"graphswitch {version('graphswitch')}\n"


def test_a_missing_folder_is_not_taken_for_a_name():
    result = run("generate", "Hi", "--model", "./no-such-model")
    assert (result.exit_code, "there is no such folder" in " ".join(result.stderr.split())) == (2, True)
