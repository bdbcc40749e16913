"""Random weights in the shapes of Qwen3.5, LFM2 and Gemma 4, beside transformers, llama.cpp and their linear layers."""

from functools import partial
from statistics import median

import exports
import numpy as np
import torch
from contenders import Transformers, Work
from peers import LlamaCpp
from tables import print_table, ratio
from turns import alternating, run_parts
from worker import Worker

PROMPT = np.random.default_rng(0).integers(1000, 30_000, 512).tolist()
DECODE, PREFILL = Work(PROMPT[:32], 33), Work(PROMPT, 1)


def compare(name: str, rounds: int) -> None:
    threads, path = torch.get_num_threads(), exports.for_llama_cpp(name)
    ours = partial(Transformers, exports.checkpoint(name), threads, compile_cache=exports.BUILD / "compiled")
    workers = {mode or "stock": Worker(partial(ours, mode)) for mode in ("replay", "eager", None)}
    if path:
        for attention, flash in (("plain", False), ("flash", True)):
            workers[f"llama.cpp with {attention} attention"] = Worker(partial(LlamaCpp, str(path), threads, flash))
    peers, expected = list(workers)[3:], workers["stock"].ask("logits", PROMPT[:8])
    for label in ("replay", *peers):
        logits = workers[label].ask("all_logits", PROMPT[:8])[-1]
        if (error := np.std(logits - expected) / np.std(expected)) > 0.25:
            raise SystemExit(f"{label} is not running the same model: its logits are {error:.0%} off")
    decoding = {label: partial(worker.rate, DECODE) for label, worker in workers.items()}
    decoding["alone"] = partial(workers["replay"].ask, "linear_layers_alone")
    decode = {label: rates[1:] for label, rates in alternating(decoding, rounds + 1).items()}
    prefill = alternating({label: partial(workers[label].rate, PREFILL) for label in ("replay", *peers)}, rounds)
    rows = [[name, "tokens/s", "over llama.cpp", "over the linear layers alone"]]
    for work, rates in (("decode", decode), ("prefill", prefill)):
        best = max((rates[peer] for peer in peers), key=median, default=None)
        for label in rates:
            shares = (ratio(rates[label], other) if other else "" for other in (best, rates.get("alone")))
            rows.append([f"{work}, {label}", f"{median(rates[label]):.1f}", *shares])
    print_table(rows)
    for worker in workers.values():
        worker.close()


def qwen35(rounds: int) -> None:
    compare("random-qwen3.5-0.8b", rounds)


def lfm2(rounds: int) -> None:
    compare("random-lfm2-350m", rounds)


def gemma4(rounds: int) -> None:
    compare("random-gemma4-e2b", rounds)


if __name__ == "__main__":
    run_parts(__doc__, qwen35, lfm2, gemma4)
