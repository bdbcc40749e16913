"""graphswitch, transformers and llama.cpp, interleaved in one run on the same bf16 weights and threads."""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from contenders import Contender, LlamaCpp, Transformers, Work
from worker import Worker

MODES = ("eager",)
Rates = dict[tuple[str, str], list[float]]  # tokens/s in each round, by (work, contender)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    ids = AutoTokenizer.from_pretrained(options.model)(" ".join(text.split()))["input_ids"]
    works = {
        "decode": Work(ids[:32], 128),
        "sampled decode": Work(ids[:32], 128, sampling=True),
        "prefill": Work(ids[:512], 1),
    }
    makers: dict[str, Callable[[], Contender]] = {
        mode or "transformers": partial(Transformers, options.model, options.threads, mode) for mode in (None, *MODES)
    }
    with tempfile.TemporaryDirectory() as folder:
        if find_spec("llama_cpp") and find_spec("gguf"):
            from gguf_export import export

            path = Path(folder, "model.gguf")
            export(AutoModelForCausalLM.from_pretrained(options.model, dtype="bfloat16"), path)
            makers["llama.cpp"] = partial(LlamaCpp, str(path), options.threads, False)
            makers["llama.cpp, flash attention"] = partial(LlamaCpp, str(path), options.threads, True)
        else:
            print('llama.cpp is left out; to add it, run: pip install ".[bench]"')
        workers = {name: Worker(make) for name, make in makers.items()}
        delays = {name: first_call_delay(worker, Work(ids[:32], 1)) for name, worker in workers.items()}
        check_same_model(workers, ids[:32])
        rates = measure(workers, works, options.rounds)
        peaks = {name: worker.peak_megabytes() for name, worker in workers.items()}
        for worker in workers.values():
            worker.close()
    print(f"{options.model}, bf16, {options.threads} threads, medians of {options.rounds} rounds\n")
    print_figures(rates, list(works), delays, peaks)
    print_ratios(rates, peaks)


def first_call_delay(worker: Worker, work: Work) -> float:
    """How much longer a process's first call takes to its first token than later ones."""
    first, *later = (worker.run(work)[0] for _ in range(4))
    return first - median(later)


def check_same_model(workers: dict[str, Worker], prompt: list[int]) -> None:
    expected = workers["transformers"].logits(prompt)
    for name, worker in workers.items():
        if (correlation := np.corrcoef(worker.logits(prompt), expected)[0, 1]) < 0.995:
            raise SystemExit(f"{name} is not running the same model: its logits correlate by {correlation:.4f}")


def measure(workers: dict[str, Worker], works: dict[str, Work], rounds: int) -> Rates:
    turns = [(job, name) for name in workers for job, work in works.items() if name in MODES or not work.sampling]
    rates: Rates = defaultdict(list)
    for round_ in range(-1, rounds):  # the first round only warms up
        for job, name in turns[:: 1 if round_ % 2 else -1]:
            time.sleep(0.1)  # lets the previous contender's threads stop spinning
            work, times = works[job], workers[name].run(works[job])
            decoding = work.new_tokens > 1
            rate = (work.new_tokens - 1) / (times[-1] - times[0]) if decoding else len(work.prompt) / times[-1]
            if round_ >= 0:
                rates[job, name].append(rate)
    return dict(rates)


def print_figures(rates: Rates, jobs: list[str], delays: dict[str, float], peaks: dict[str, float]) -> None:
    rows: list[list[Any]] = [["", *(f"{job}, tokens/s" for job in jobs), "first call, extra s", "peak MB"]]
    for name in delays:
        speeds = [f"{median(rates[job, name]):,.1f}" if (job, name) in rates else "" for job in jobs]
        rows.append([name, *speeds, f"{delays[name]:.2f}", f"{peaks[name]:,.0f}"])
    print_table(rows)


def print_ratios(rates: Rates, peaks: dict[str, float]) -> None:
    """Each ratio is taken within a round. llama.cpp is represented by its faster setting for that work."""

    def ratio(ours: tuple[str, str], job: str, peer: str) -> str:
        settings = [values for (work, name), values in rates.items() if work == job and name.startswith(peer)]
        if not settings:
            return ""
        each = [a / b for a, b in zip(rates[ours], max(settings, key=median), strict=True)]
        return f"{median(each):.2f} ({min(each):.2f} to {max(each):.2f})"

    rows = [["ratio, median (range)", *MODES]]
    for job in ("decode", "prefill"):
        for peer in ("transformers", "llama.cpp"):
            rows.append([f"{job} over {peer}", *(ratio((job, mode), job, peer) for mode in MODES)])
    rows.append(["sampled over greedy", *(ratio(("sampled decode", mode), "decode", mode) for mode in MODES)])
    rows.append(["peak memory over transformers", *(f"{peaks[mode] / peaks['transformers']:.2f}" for mode in MODES)])
    print_table(rows)


def print_table(rows: list[list[Any]]) -> None:
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("| " + " | ".join(row) + " |")
    print()


if __name__ == "__main__":
    main()
