"""A task for lm-evaluation-harness that needs no download."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager
from torch.utils._pytree import tree_leaves

QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a small town in the south"]),
    ("Water freezes at", ["zero degrees Celsius", "noon", "ninety degrees"]),
    ("If you have two apples and get two more, you have", ["four apples", "no pears", "seven"]),
]
KINDS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": 0},
    "generate_until": {"doc_to_target": "{{choices[0]}}", "generation_kwargs": {"until": ["."], "max_gen_toks": 8}},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "{{text}}"},
}


def task(kind, folder):
    (data := folder / "data.jsonl").write_text("\n".join(json.dumps({"text": t, "choices": c}) for t, c in QUESTIONS))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder)}
    common = {"task": "local", "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    return common | {"output_type": kind, "doc_to_text": "{{text}}"} | KINDS[kind]


def evaluate(kind, folder, *model, **options):
    """The scores, and then every answer."""
    settings = {
        "tasks": [task(kind, folder)],
        "task_manager": TaskManager(include_defaults=False),
        "bootstrap_iters": 0,
    }
    found = lm_eval.simple_evaluate(*model, **settings, **options)
    answers = tree_leaves([sample["resps"] for sample in found["samples"]["local"]])
    return [*found["results"]["local"].values(), *answers]


def nearly(expected):
    return [pytest.approx(each, rel=1e-4) if isinstance(each, float) else each for each in expected]
