"""Random weights in the shapes of Qwen3.5, LFM2 and Gemma 4, beside transformers, llama.cpp and their linear layers."""

from functools import partial
from statistics import median

import exports
import numpy as np
import torch
from command_line import run_parts
from contenders import Transformers, Work
from peers import LlamaCpp
from tables import print_table, ratio
from timing import interleave
from worker import Worker, close_all

PROMPT = np.random.default_rng(0).integers(1000, 30_000, 512).tolist()
DECODE, PREFILL = Work(PROMPT[:32], 33), Work(PROMPT, 1)


def compare(name: str, rounds: int) -> None:
    threads = torch.get_num_threads()
    gguf = exports.for_llama_cpp(name)
    ours = partial(Transformers, exports.checkpoint(name), threads, compile_cache=exports.BUILD / "compiled")
    workers = {mode: Worker(partial(ours, mode)) for mode in ("replay", "eager")}
    workers["stock"] = Worker(partial(ours, None))
    peers = {}
    if gguf is not None:
        for attention, flash in (("plain", False), ("flash", True)):
            peers[f"llama.cpp with {attention} attention"] = Worker(partial(LlamaCpp, gguf, threads, flash))
    workers |= peers

    expected = workers["stock"].ask("logits", PROMPT[:8])
    for label in ("replay", *peers):
        logits = workers[label].ask("all_logits", PROMPT[:8])[-1]
        if (error := np.std(logits - expected) / np.std(expected)) > 0.25:
            raise SystemExit(f"{label} is not running the same model: its logits are {error:.0%} off")

    decoding = {label: partial(worker.rate, DECODE) for label, worker in workers.items()}
    decoding["alone"] = partial(workers["replay"].ask, "linear_layers_alone")
    decode = interleave(decoding, rounds, warm_up=1)
    prefill = interleave({label: partial(workers[label].rate, PREFILL) for label in ("replay", *peers)}, rounds)
    close_all(workers.values())

    rows = [[name, "tokens/s", "over llama.cpp", "over the linear layers alone"]]
    for work, rates in (("decode", decode), ("prefill", prefill)):
        fastest_peer = max((rates[peer] for peer in peers), key=median, default=None)
        for label, own in rates.items():
            over_peer = ratio(own, fastest_peer) if fastest_peer else ""
            over_linear_layers = ratio(own, rates["alone"]) if "alone" in rates else ""
            rows.append([f"{work}, {label}", f"{median(own):.1f}", over_peer, over_linear_layers])
    print_table(rows)


def qwen35(rounds: int) -> None:
    compare("random-qwen3.5-0.8b", rounds)


def lfm2(rounds: int) -> None:
    compare("random-lfm2-350m", rounds)


def gemma4(rounds: int) -> None:
    compare("random-gemma4-e2b", rounds)


if __name__ == "__main__":
    run_parts(__doc__, qwen35, lfm2, gemma4)
