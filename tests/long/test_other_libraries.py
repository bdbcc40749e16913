"""Code that was not written for graphswitch, unchanged under a scope."""

import json
import subprocess
import sys

import pytest
import torch
import transformers as hf
from lm_eval.models.huggingface import HFLM
from lmformatenforcer import JsonSchemaParser, TokenEnforcer, TokenEnforcerTokenizerData
from long import harness

import graphswitch as gs

pytestmark = pytest.mark.long

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def smol32():
    return hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), hf.AutoTokenizer.from_pretrained(NAME)


@pytest.mark.parametrize("kind", harness.KINDS)
def test_the_evaluation_harness_gives_stock_s_scores(smol32, kind, tmp_path):
    def evaluate(mode):
        with gs.mode(mode, strict=True) as scope:
            found = harness.evaluate(kind, tmp_path, HFLM(smol32[0], tokenizer=smol32[1], batch_size=4))
        assert (scope.report.accelerated > 0) == (mode != "stock")
        return found

    expected = harness.nearly(evaluate("stock"))
    for mode in ("eager", "replay", "graph"):
        assert evaluate(mode) == expected


def test_constrained_decoding_gives_stock_s_text(smol32):
    model, tokenizer = smol32
    tokens = [(id_, tokenizer.decode([id_]), False) for id_ in range(len(tokenizer.all_special_ids), len(tokenizer))]
    vocabulary = TokenEnforcerTokenizerData(tokens, tokenizer.decode, tokenizer.eos_token_id, False, len(tokenizer))
    schema = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]}
    inputs = tokenizer("The capital of France, as JSON: ", return_tensors="pt")

    def generate(mode):
        enforcer = TokenEnforcer(vocabulary, JsonSchemaParser(schema))
        allowed = lambda row, ids: enforcer.get_allowed_tokens(ids.tolist()).allowed_tokens  # noqa: E731
        with gs.mode(mode, strict=True) as scope:
            output = model.generate(**inputs, max_new_tokens=40, prefix_allowed_tokens_fn=allowed)
        assert scope.report.accelerated == (mode != "stock")
        return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    expected = generate("stock")
    assert "city" in json.loads(expected)
    assert [generate(mode) for mode in ("eager", "replay", "graph")] == [expected] * 3


def test_the_harness_s_own_command_under_graphswitch_run(tmp_path):
    (tmp_path / "local.yaml").write_text(json.dumps(harness.task("multiple_choice", tmp_path)))
    flags = f"--model hf --model_args pretrained={NAME} --tasks local --include_path . --device cpu"
    command = [sys.executable, "-m", "graphswitch", "run", "-m", "lm_eval", *flags.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "|local|" in done.stdout and "0 fallbacks" in done.stderr and "paged_attention" in done.stderr
