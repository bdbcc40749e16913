"""graphswitch, transformers and llama.cpp, interleaved in one run on the same bf16 weights and threads."""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from contenders import CompiledTransformers, Contender, LlamaCpp, Transformers, Work
from tables import print_table, ratio
from worker import Worker

MODES = ("eager", "replay", "graph")
COMPILED, BATCHED = "compiled transformers", "decode, batch 16"
Rates = dict[tuple[str, str], list[float]]  # tokens/s in each round, by (work, contender)


class Start(NamedTuple):
    """A process's first call, in seconds."""

    first_token: float  # over what later calls take
    whole: float  # over what later calls take: the time to compile
    second_token: float  # from the first: a whole step, in which a capture falls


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
        BATCHED: Work(ids[:32], 64, rows=16),
        "prefill": Work(ids[:512], 1),
    }
    with tempfile.TemporaryDirectory() as folder:
        makers: dict[str, Callable[[], Contender]] = {
            mode or "transformers": partial(Transformers, options.model, options.threads, mode, Path(folder, str(mode)))
            for mode in (None, *MODES)
        }
        makers[COMPILED] = partial(CompiledTransformers, options.model, options.threads, Path(folder, "compiled"))
        if find_spec("llama_cpp") and find_spec("gguf"):
            from gguf_export import export

            path = Path(folder, "model.gguf")
            export(AutoModelForCausalLM.from_pretrained(options.model, dtype="bfloat16"), path)
            makers["llama.cpp"] = partial(LlamaCpp, str(path), options.threads, False)
            makers["llama.cpp, flash attention"] = partial(LlamaCpp, str(path), options.threads, True)
        else:
            print('llama.cpp is left out; to add it, run: pip install ".[bench]"')
        workers = {name: Worker(make) for name, make in makers.items()}
        starts = {name: first_call(worker, works["decode"]) for name, worker in workers.items()}
        with closing(Worker(makers["graph"])) as again:
            warm = first_call(again, works["decode"])
        check_same_model(workers, ids[:32])
        rates = measure(workers, works, options.rounds)
        peaks = {name: worker.peak_megabytes() for name, worker in workers.items()}
        for worker in workers.values():
            worker.close()
    print(f"{options.model}, bf16, {options.threads} threads, medians of {options.rounds} rounds\n")
    print_figures(rates, list(works), starts, peaks)
    print_ratios(rates, peaks)
    print_preparation(starts, warm)


def first_call(worker: Worker, work: Work) -> Start:
    first, *later = (worker.run(work) for _ in range(3))
    extra = np.array(first) - np.min(later, axis=0)
    return Start(extra[0], extra[-1], first[1] - first[0])


def check_same_model(workers: dict[str, Worker], prompt: list[int]) -> None:
    expected = workers["transformers"].ask("logits", prompt)
    for name, worker in workers.items():
        if (correlation := np.corrcoef(worker.ask("logits", prompt), expected)[0, 1]) < 0.995:
            raise SystemExit(f"{name} is not running the same model: its logits correlate by {correlation:.4f}")


def measure(workers: dict[str, Worker], works: dict[str, Work], rounds: int) -> Rates:
    turns = [
        (job, name)
        for name in workers
        for job, work in works.items()
        if name in MODES
        or job == "decode"
        or (name != COMPILED and not work.sampling and (job != BATCHED or "llama" in name))
    ]
    rates: Rates = defaultdict(list)
    for round_ in range(-1, rounds):  # the first round only warms up
        for job, name in turns[:: 1 if round_ % 2 else -1]:
            time.sleep(0.1)  # lets the previous contender's threads stop spinning
            work, times = works[job], workers[name].run(works[job])
            decoding = work.new_tokens > 1
            rate = (work.new_tokens - 1) / (times[-1] - times[0]) if decoding else len(work.prompt) / times[-1]
            if round_ >= 0:
                rates[job, name].append(rate * work.rows)
    return dict(rates)


def print_figures(rates: Rates, jobs: list[str], starts: dict[str, Start], peaks: dict[str, float]) -> None:
    rows: list[list[Any]] = [["", *(f"{job}, tokens/s" for job in jobs), "first token, extra s", "peak MB"]]
    for name, start in starts.items():
        speeds = [f"{median(rates[job, name]):,.1f}" if (job, name) in rates else "" for job in jobs]
        rows.append([name, *speeds, f"{start.first_token:.2f}", f"{peaks[name]:,.0f}"])
    print_table(rows)


def print_ratios(rates: Rates, peaks: dict[str, float]) -> None:
    """Each ratio is taken within a round. llama.cpp is represented by its faster setting for that work."""

    def over(ours: tuple[str, str], job: str, peer: str) -> str:
        settings = [values for (work, name), values in rates.items() if work == job and name.startswith(peer)]
        if not settings or ours == (job, peer):
            return ""
        return ratio(rates[ours], max(settings, key=median))

    rows = [["ratio, median (range)", *MODES]]
    for job in ("decode", BATCHED, "prefill"):
        for peer in {"decode": ("transformers", "llama.cpp", COMPILED, "eager"), BATCHED: ("llama.cpp",)}.get(
            job, ("transformers", "llama.cpp")
        ):
            rows.append([f"{job} over {peer}", *(over((job, mode), job, peer) for mode in MODES)])
    rows.append(["sampled over greedy", *(over(("sampled decode", mode), "decode", mode) for mode in MODES)])
    rows.append(["peak memory over transformers", *(f"{peaks[mode] / peaks['transformers']:.2f}" for mode in MODES)])
    print_table(rows)


def print_preparation(starts: dict[str, Start], warm: Start) -> None:
    compiles = {COMPILED: starts[COMPILED], "graph, cold cache": starts["graph"], "graph, warm cache": warm}
    rows = [["preparation", "time", f"over {COMPILED}"]]
    for name, start in compiles.items():
        rows.append([name, f"{start.whole:.1f} s", f"{start.whole / starts[COMPILED].whole:.2f}"])
    rows.append(["replay, the step that captures", f"{1000 * starts['replay'].second_token:.0f} ms", ""])
    print_table(rows)


if __name__ == "__main__":
    main()
