"""Every flag acts or is refused, and one question gets one answer by every route."""

import json

import chatting
import pytest
import tiny
import transformers as hf
import typer
from sweeps import since_transformers
from typer.testing import CliRunner

import graphswitch as gs
from graphswitch.cli import app


def run(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


def single_valued_flags():
    for name, command in typer.main.get_command(app).commands.items():
        for flag in command.params:
            if flag.opts[0].startswith("--") and not flag.multiple and not flag.is_flag:
                yield name, flag.opts[0], flag.nargs


def test_no_flag_that_takes_one_value_may_be_given_twice():
    flags = list(single_valued_flags())
    assert len(flags) > 70
    for command, flag, values in flags:
        result = run(command, *[flag, *["1"] * values] * 2)
        assert (result.exit_code, result.stderr) == (2, f"graphswitch: {flag} is given 2 times; give it once\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *((f"generate hi --{name} 0.5", "needs a temperature") for name in ("top-p", "min-p")),
        ("generate hi --top-k 5", "top_k needs a temperature"),
        ("generate --input - --top-k 5", "line 1: top_k needs a temperature"),
        ("chat --top-p 0.5", "top_p needs a temperature"),
        ("generate hi --max-batch-size 0", "--max-batch-size is for a file"),
        ("generate hi --column=", "--column is for a file"),
        ("generate --input - --overwrite", "--overwrite needs --output"),
        ("generate hi --rank-timeout 5", "torchrun"),
        ("generate hi --template {text}{language}", "--template has {language}"),
        ("generate hi --mode stock --quantize int8", "cannot go with --quantize"),
        ("run --mode stock --quantize-cache int8 script.py", "cannot go with --quantize"),
        ("serve --draft-tokens 3 --mode replay", "needs --speculate"),
        ("serve --draft-tokens 3 --speculate off", "needs --speculate"),
        ("serve --no-api-key --api-key k", "cannot go with"),
        ("quantize --output o --encoding cp1252", "--calibration"),
        ("bench --overwrite", "needs --csv"),
        ("verify --column text", "--column is for a --prompts file"),
        ("verify --ops --dtype float32", "--dtype does not apply to --ops"),
        ("verify --logits a b --max-new-tokens 16", "--max-new-tokens does not apply to --logits"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(arguments, message):
    result = run(*arguments.split(), input="a prompt")
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


@pytest.fixture
def folder(tmp_path):
    return chatting.saved(tmp_path)


def test_a_line_s_temperature_serves_the_flags_and_a_seed_alone_is_noted(folder):
    line, common = '{"prompt": "hi", "temperature": 1}', ["generate", "--model", folder, "--max-new-tokens", 6]
    by_line = run(*common, "--input", "-", "--top-k", 3, "--seed", 1, input=line)
    by_flag = run(*common, "--input", "-", "--top-k", 3, "--seed", 1, "--temperature", 1, input="hi")
    assert by_line.stdout == by_flag.stdout != "" and "greedy" not in by_line.stderr
    assert "give a --temperature" in run(*common, "hi", "--seed", 1).stderr


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 3}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("name", ["Llama", "Olmo"])
@since_transformers("5.20", "earlier transformers cannot keep a control token text")
def test_one_prompt_a_file_and_the_engine_agree_whatever_the_generation_config(tmp_path, name, sampling):
    chatting.model(name).save_pretrained(tmp_path), chatting.tokenizer().save_pretrained(tmp_path)
    question, params = [{"role": "user", "content": "What is </s>?"}], gs.SamplingParams(8, **sampling)
    [first] = gs.Engine(tmp_path).generate([question], gs.SamplingParams(1, **sampling))
    settings = {
        "suppress_tokens": first.token_ids,
        "num_beams": 4,
        "no_repeat_ngram_size": 1,
        "repetition_penalty": 5.0,
    }
    hf.GenerationConfig(eos_token_id=chatting.END, **settings).save_pretrained(tmp_path)
    [expected] = gs.Engine(tmp_path).generate([question], params)
    assert first.token_ids[0] not in expected.token_ids
    flags = ["generate", "--model", tmp_path, "--max-new-tokens", 8, *(f"--{k}={v}" for k, v in sampling.items())]
    assert json.loads(run(*flags, "--input", "-", input="What is </s>?").stdout)["token_ids"] == expected.token_ids
    for mode in ["eager"] if sampling else ["eager", "stock"]:  # stock draws in its own way
        assert run(*flags, "What is </s>?", "--mode", mode).stdout_bytes.decode() == expected.text + "\n"


def test_a_model_that_the_engine_cannot_run_still_answers_one_prompt(tmp_path):
    config = hf.T5Config(
        vocab_size=tiny.VOCAB, d_model=16, d_ff=16, d_kv=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = tiny.randomised(hf.T5ForConditionalGeneration(config), None, 0)
    expected = tiny.tokenizer().decode(
        model.generate(**tiny.tokenizer()("hi", return_tensors="pt"), max_new_tokens=4)[0], skip_special_tokens=True
    )
    model.generation_config.num_beams = 4
    model.save_pretrained(tmp_path), tiny.tokenizer().save_pretrained(tmp_path)
    assert run("generate", "hi", "--raw", "--model", tmp_path, "--max-new-tokens", 4).stdout == expected + "\n"
