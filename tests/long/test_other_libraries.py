"""Code that was not written for graphswitch, unchanged under a scope."""

import json
import subprocess
import sys

import lm_eval
import pytest
import torch
import transformers as hf
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lmformatenforcer import JsonSchemaParser, TokenEnforcer, TokenEnforcerTokenizerData

import graphswitch as gs

pytestmark = pytest.mark.long

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a small town in the south"]),
    ("Water freezes at", ["zero degrees Celsius", "noon", "ninety degrees"]),
    ("If you have two apples and get two more, you have", ["four apples", "no pears", "seven"]),
]
TASKS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": 0},
    "generate_until": {"doc_to_target": "{{choices[0]}}", "generation_kwargs": {"until": ["."], "max_gen_toks": 8}},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "{{text}}"},
}


@pytest.fixture(scope="module")
def smol32():
    return hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), hf.AutoTokenizer.from_pretrained(NAME)


@pytest.mark.parametrize("kind", TASKS)
def test_the_evaluation_harness_gives_stock_s_scores(smol32, kind, tmp_path):
    (data := tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": t, "choices": c}) for t, c in QUESTIONS))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)}
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    task |= {"output_type": kind, "doc_to_text": "{{text}}"} | TASKS[kind]

    def evaluate(mode):
        with gs.mode(mode, strict=True) as scope:
            harness, manager = HFLM(smol32[0], tokenizer=smol32[1], batch_size=4), TaskManager(include_defaults=False)
            found = lm_eval.simple_evaluate(harness, tasks=[dict(task)], task_manager=manager, bootstrap_iters=0)
        assert (scope.report.accelerated > 0) == (mode != "stock")
        answers = torch.utils._pytree.tree_leaves([sample["resps"] for sample in found["samples"]["local"]])
        return [*found["results"]["local"].values(), *answers]

    expected = evaluate("stock")
    for mode in ("eager", "replay", "graph"):
        assert evaluate(mode) == [pytest.approx(x, rel=1e-4) if isinstance(x, float) else x for x in expected]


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
    (data := tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": t, "choices": c}) for t, c in QUESTIONS))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)}
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "doc_to_text": "{{text}}"} | TASKS["multiple_choice"]
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    harness = f"--model hf --model_args pretrained={NAME} --tasks local --include_path . --device cpu"
    command = [sys.executable, "-m", "graphswitch", "run", "-m", "lm_eval", *harness.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "|local|" in done.stdout and "0 fallbacks" in done.stderr and "paged_attention" in done.stderr
