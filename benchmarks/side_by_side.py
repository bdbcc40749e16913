"""graphswitch, llama.cpp, OpenVINO GenAI and this machine's limits, interleaved in one run with 16-bit weights."""

import argparse
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import exports
from contenders import LlamaCpp, OpenVino, Transformers, Work
from limits import Limits
from tables import print_table, ratio
from transformers import AutoConfig, AutoTokenizer
from turns import SMALL, TEXT
from worker import Worker, check_same_model

OURS, PEERS = "graphswitch", ("llama.cpp", "OpenVINO")
MEMORY, ARITHMETIC = "memory", "multiply-add"
_LONG = 4096
_HOPELESS = 0.75  # of the same peer's other setting, on the long prompt; short work is too noisy to judge by one round
Rates = dict[tuple[str, str], list[float]]  # in each round, by (row, contender)


class Row(NamedTuple):
    label: str
    work: Work
    is_decode: bool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL, help=f"a Llama model, or {exports.RANDOM_3B}")
    parser.add_argument("--mode", default="replay")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--short", action="store_true", help="for a large model: fewer tokens, one setting a peer")
    options = parser.parse_args()
    checkpoint = exports.checkpoint(options.model)
    ids = AutoTokenizer.from_pretrained(checkpoint)(TEXT * 3, verbose=False)["input_ids"]
    rows = rows_of(ids, options.short)
    with tempfile.TemporaryDirectory() as folder:
        workers = {OURS: Worker(partial(Transformers, checkpoint, options.threads, options.mode, Path(folder)))}
        workers |= peers(options.model, options.threads, settings=(True,) if options.short else (True, False))
        limits = Worker(partial(Limits, options.threads, Path(folder)))
        check_same_model(workers, ids[:32])
        rates = measure(workers, limits, rows, options.rounds)
        weight_bytes = workers[OURS].ask("weight_bytes")
        for worker in (*workers.values(), limits):
            worker.close()
    print(f"{options.model} in {options.mode}, {options.threads} threads, medians of {options.rounds} rounds")
    memory, arithmetic = (median(rates["", limit]) / 1e9 for limit in (MEMORY, ARITHMETIC))
    print(f"The limits: {memory:.1f} GB/s and {arithmetic:.0f} GFLOP/s\n")
    config = AutoConfig.from_pretrained(checkpoint)
    heading = ["tokens/s", OURS, *PEERS, "over the faster peer", "share of the limit"]
    print_table([heading, *(figures(row, rates, demands(row, config, weight_bytes)) for row in rows)])


def rows_of(ids: list[int], short: bool) -> list[Row]:
    long = Work(ids[:_LONG], 64)
    rows = [
        Row("decode, batch 1", Work(ids[:32], 32 if short else 128), True),
        Row("decode after 4,096 tokens", long, True),
        Row("decode, batch 16", Work(ids[:16], 8, rows=16) if short else Work(ids[:32], 64, rows=16), True),
        Row("prefill, 512 tokens", Work(ids[:512], 1), False),
        Row("prefill, 4,096 tokens", long, False),
    ]
    return [row for row in rows if not short or row.work is not long]


def peers(model: str, threads: int, settings: tuple[bool, ...]) -> dict[str, Worker]:
    """llama.cpp with flash attention or without; OpenVINO with its paged attention or its plain one."""
    workers, python = {}, str(exports.OPENVINO_PYTHON)
    paths = exports.for_llama_cpp(model), exports.for_openvino(model)
    for setting in settings:
        if paths[0]:
            workers[f"llama.cpp, flash attention {setting}"] = Worker(partial(LlamaCpp, paths[0], threads, setting))
        if paths[1]:
            workers[f"OpenVINO, paged {setting}"] = Worker(partial(OpenVino, paths[1], threads, setting), python)
    for peer, path in zip(PEERS, paths, strict=True):
        if path is None:
            print(f"{peer} is left out; `make bench` installs it")
    return workers


def measure(workers: dict[str, Worker], limits: Worker, rows: list[Row], rounds: int) -> Rates:
    works = list({id(row.work): row.work for row in rows}.values())
    turns = [(work, name) for work in works for name in workers]
    for work, name in turns:
        if len(work.prompt) < _LONG:  # a peer may build kernels for each new shape
            workers[name].run(Work(work.prompt, min(work.new_tokens, 8), rows=work.rows))
    rates: Rates = defaultdict(list)

    def is_hopeless(row: Row, name: str) -> bool:
        rivals = [other for other in workers if other.partition(",")[0] == name.partition(",")[0]]
        best = max(rates[row.label, other][0] for other in rivals)
        return len(row.work.prompt) >= _LONG and rates[row.label, name][0] < _HOPELESS * best

    for round_ in range(rounds):
        for work, name in turns[:: -1 if round_ % 2 else 1]:
            time.sleep(0.1)  # lets the previous contender's threads stop spinning
            workers[name].run(Work(work.prompt[:2], 3, rows=work.rows))  # idle pages may have been reclaimed
            times = workers[name].run(work)
            for row in (row for row in rows if row.work is work):
                rates[row.label, name].append((work.decode_rate if row.is_decode else work.prefill_rate)(times))
            if name == OURS and work is works[0]:
                time.sleep(0.1)
                rates["", MEMORY].append(limits.ask("bytes_a_second"))
                rates["", ARITHMETIC].append(limits.ask("flops"))
        turns = [(work, name) for work, name in turns if not all(is_hopeless(r, name) for r in rows if r.work is work)]
    return {key: each for key, each in rates.items() if len(each) == rounds}


def demands(row: Row, config: Any, weight_bytes: int) -> dict[str, float]:
    """The bytes that must be read for each token, and its operations. The output layer runs once for a prompt."""
    prompt, table = len(row.work.prompt), config.vocab_size * config.hidden_size
    context = prompt + row.work.new_tokens / 2 if row.is_decode else prompt / 2
    cached = 2 * config.num_hidden_layers * config.head_dim * context  # for each head
    layers = weight_bytes / 2 - table * (1 if config.tie_word_embeddings else 2)
    return {
        MEMORY: 2 * ((layers + table) / row.work.rows + cached * config.num_key_value_heads) * row.is_decode,
        ARITHMETIC: 2 * (layers + table / (1 if row.is_decode else prompt) + cached * config.num_attention_heads),
    }


def figures(row: Row, rates: Rates, needs: dict[str, float]) -> list[str]:
    """Each peer is represented by its faster setting, and the limit is the nearer one."""

    def fastest(prefix: str | tuple[str, ...]) -> list[float]:
        found = (each for (label, name), each in rates.items() if label == row.label and name.startswith(prefix))
        return max(found, key=median, default=[])

    ours = rates[row.label, OURS]
    shares = {
        limit: median(need * rate / most for rate, most in zip(ours, rates["", limit], strict=True))
        for limit, need in needs.items()
    }
    limit = max(shares, key=shares.__getitem__)
    speeds = [f"{median(each):,.1f}" if (each := fastest(name)) else "" for name in (OURS, *PEERS)]
    return [row.label, *speeds, ratio(ours, best) if (best := fastest(PEERS)) else "", f"{shares[limit]:.0%}, {limit}"]


if __name__ == "__main__":
    main()
