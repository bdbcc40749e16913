"""Scoring with prefix reuse, over scoring without it: multiple choices through each interface, and lm-eval."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers as hf
from command_line import run_parts
from hosting import complete, listening
from inputs import SMALL_MODEL, TEXT
from prefixes import load, unique_prompt
from tables import print_table, ratio
from timing import time_interleaved

import graphswitch as gs

SHARED, CHOICES, CHOICE_TOKENS = 640, 16, 8
SHOTS, QUESTIONS, QUESTION_WORDS, ANSWER_WORDS = 5, 5, 50, 5


def new_choices() -> list[list[int]]:
    """Each round's prefix is new, so its time includes reading that once."""
    shared = unique_prompt(SHARED)
    return [shared + unique_prompt(CHOICE_TOKENS) for _ in range(CHOICES)]


def compared(label: str, run: Callable[[bool], object], rounds: int) -> list[str]:
    times = time_interleaved({"on": partial(run, True), "off": partial(run, False)}, rounds)
    return [label, f"{median(times['on']):.2f}", ratio(times["off"], times["on"])]


def choices(rounds: int) -> None:
    def direct(batch_size: int, reuses: bool) -> None:
        with gs.mode(strict=True, prefix_cache=reuses), torch.no_grad():
            for batch in torch.tensor(new_choices()).split(batch_size):
                model(batch)

    def on_engine(reuses: bool) -> None:
        engines[reuses].generate(new_choices(), gs.SamplingParams(1, prompt_logprobs=1))

    def on_server(reuses: bool) -> None:
        complete(ports[reuses], model=SMALL_MODEL, prompt=new_choices(), max_tokens=0, echo=True, logprobs=1)

    model, serve = load(), (sys.executable, "-m", "graphswitch", "serve", "--model", SMALL_MODEL)
    with ExitStack() as stack:
        engines = {reuses: stack.enter_context(gs.Engine(model, prefix_cache=reuses)) for reuses in (True, False)}
        ports = {True: stack.enter_context(listening(*serve))[0]}
        ports[False] = stack.enter_context(listening(*serve, "--no-prefix-cache"))[0]
        runs: dict[str, Callable[[bool], object]] = {
            "one direct call": partial(direct, CHOICES),
            "a direct call for each": partial(direct, 1),
            "an engine's `prompt_logprobs`": on_engine,
            "the server's `echo`": on_server,
        }
        rows = [compared(label, run, rounds) for label, run in runs.items()]
    print_table([[f"{CHOICES} choices after {SHARED} shared tokens", "seconds", "over no reuse"], *rows])


def questions() -> Iterator[dict[str, Any]]:
    """Which words come next in the licence? The first choice is right."""
    words = TEXT.split()
    for start in range(0, 20 * QUESTION_WORDS, QUESTION_WORDS):
        end = start + QUESTION_WORDS
        endings = [" ".join(words[end + skipped :][:ANSWER_WORDS]) for skipped in (0, 97, 211, 353)]
        yield {"text": " ".join(words[start:end]), "choices": endings}


def harness(rounds: int) -> None:
    """The harness draws other examples for each question, so only a question's own choices share a prefix."""
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    def evaluate(batch_size: int, reuses: bool) -> None:
        gs.free_memory()
        with gs.mode(strict=True, prefix_cache=reuses):
            found = lm_eval.simple_evaluate(
                HFLM(model, tokenizer=tokenizer, batch_size=batch_size),
                tasks=[dict(task)],
                task_manager=TaskManager(include_defaults=False),
                num_fewshot=SHOTS,
                limit=QUESTIONS,
                bootstrap_iters=0,
            )
        scores = [sample["resps"] for sample in found["samples"]["licence"]]
        if answers.setdefault(batch_size, scores) != scores:
            raise SystemExit("reuse changed a score")

    model, tokenizer = load(), hf.AutoTokenizer.from_pretrained(SMALL_MODEL)
    answers: dict[int, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "data.jsonl")).write_text("\n".join(map(json.dumps, questions())))
        task = {
            "task": "licence",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": folder},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "{{text}}",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
        }
        evaluate(1, True)  # which imports and converts what it needs
        rows = [compared(f"batches of {size}", partial(evaluate, size), rounds) for size in (1, 8)]
    print_table([[f"lm-evaluation-harness, {SHOTS}-shot with 4 choices", "seconds", "over no reuse"], *rows])


if __name__ == "__main__":
    run_parts(__doc__, choices, harness)
