"""Programs that were written for OpenAI's API, against the real server."""

import json

import lm_eval
import pydantic
import pytest
import torch
from langchain_openai import ChatOpenAI
from lm_eval.tasks import TaskManager
from server.hosting import NAME, hosted

import graphswitch as gs

pytestmark = pytest.mark.long

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [("The capital of France is", ["Paris", "a small town"]), ("Water freezes at", ["zero degrees", "noon"])]
TASKS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": 0},
    "generate_until": {"doc_to_target": "{{choices[0]}}", "generation_kwargs": {"until": ["."], "max_gen_toks": 8}},
}


class Place(pydantic.BaseModel):
    """Gives the weather in a city."""

    city: str = pydantic.Field(max_length=20)


@pytest.fixture(scope="module")
def server():
    with gs.Engine(SMOL, mode="replay", dtype="float32", strict=True) as engine, hosted(engine) as made:
        yield made


def test_langchain_chats_streams_parses_and_calls_tools(server):
    chat = ChatOpenAI(model=NAME, base_url=server.url, api_key="none", temperature=0, max_tokens=60, stream_usage=True)
    answer = chat.invoke(question := "What is the capital of France?")
    assert "Paris" in answer.content and answer.usage_metadata["output_tokens"] > 1
    assert "".join(chunk.content for chunk in chat.stream(question)) == answer.content
    assert isinstance(chat.with_structured_output(Place).invoke(question), Place)
    (call,) = chat.bind_tools([Place], tool_choice="Place").invoke("What is the weather in Oslo?").tool_calls
    assert call["name"] == "Place" and Place(**call["args"])


@pytest.mark.parametrize("kind", TASKS)
def test_the_evaluation_harness_gets_the_scores_that_it_gets_from_transformers(server, kind, tmp_path):
    (data := tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": t, "choices": c}) for t, c in QUESTIONS))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)}
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    task |= {"output_type": kind, "doc_to_text": "{{text}}"} | TASKS[kind]

    def answers(backend, **options):
        more = {"task_manager": TaskManager(include_defaults=False), "bootstrap_iters": 0, "batch_size": 2}
        found = lm_eval.simple_evaluate(backend, options, [dict(task)], device="cpu", **more)
        return torch.utils._pytree.tree_leaves([sample["resps"] for sample in found["samples"]["local"]])

    expected = answers("hf", pretrained=SMOL, dtype="float32")
    served = answers("local-completions", model=NAME, base_url=f"{server.url}/completions", tokenizer=SMOL)
    assert served == [pytest.approx(x, rel=1e-4) if isinstance(x, float) else x for x in expected]
