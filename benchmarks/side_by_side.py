"""graphswitch, llama.cpp, ik_llama.cpp, OpenVINO GenAI and this machine's limits, interleaved in one run."""

import argparse
import re
import tempfile
from collections import defaultdict
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import exports
from command_line import add_model, add_threads, new_parser
from contenders import Transformers, Work
from inputs import TEXT
from limits import Limits
from lineup import IK_LLAMA, LLAMA, PEERS, peer_of, settings_of
from tables import print_table, ratio
from timing import let_threads_settle, order_in_round
from transformers import AutoConfig, AutoTokenizer
from worker import Pool, Recipe, Worker, check_same_model

OURS, EAGER = "graphswitch", "eager"
MEMORY, ARITHMETIC = "memory", "multiply-add"
_LONG_PROMPT = 4096
_MIN_SHARE_OF_BEST = 0.75  # a setting this much slower than the same peer's best is dropped after one round
_MIN_SECONDS_TO_DROP = 3  # seconds; shorter work is too noisy to judge a setting by one round
Rates = dict[tuple[str, str], list[float]]  # in each round, by (row, contender or limit)


class Row(NamedTuple):
    label: str
    work: Work
    is_decode: bool = True
    quantize: str | None = None
    ours: str = OURS

    def rate(self, times: list[float]) -> float:
        return self.work.decode_rate(times) if self.is_decode else self.work.prefill_rate(times)

    def seconds(self, rate: float) -> float:
        tokens = self.work.new_tokens - 1 if self.is_decode else len(self.work.prompt)
        return self.work.rows * tokens / rate


def main() -> None:
    parser = new_parser(__doc__)
    add_model(parser, help=f"a Llama model, or {' or '.join(exports.RANDOM)}")
    parser.add_argument("--mode", default="replay")
    add_threads(parser)
    parser.add_argument("--rows", nargs="+", metavar="WORDS", help="rows with these words, as in: int8 'batch 16' 4096")
    parser.add_argument("--short", action="store_true", help="fewer tokens, and no 4,096 unless --rows picks it")
    parser.add_argument("--one-setting", action="store_true", help="only each peer's likeliest setting to win")
    options = parser.parse_args()
    checkpoint = exports.checkpoint(options.model)
    ids = AutoTokenizer.from_pretrained(checkpoint)(TEXT * 3, verbose=False)["input_ids"]
    rows = chosen(rows_of(ids, options.short), options.rows, options.short)
    rates: Rates = {}
    weight_bytes = {}
    with tempfile.TemporaryDirectory() as folder:
        limits = Worker(partial(Limits, options.threads, Path(folder)))
        for quantize in dict.fromkeys(row.quantize for row in rows):
            group = [row for row in rows if row.quantize == quantize]
            with closing(Pool(recipes(group, options, Path(folder)))) as workers:
                weight_bytes[quantize] = workers[OURS].ask("weight_bytes")
                # A worker holds a file, and a copy that may be widened to float32.
                workers.bytes_per_worker = 3 * weight_bytes[quantize]
                check_same_model(workers, ids[:32], tolerance=1.0 if quantize else 0.2)
                rates |= measure(workers, limits, group, options.rounds, options.short)
        limits.close()
    config = AutoConfig.from_pretrained(checkpoint)
    print(f"{options.model} in {options.mode}, {options.threads} threads, medians of {options.rounds} rounds")
    report(rows, rates, {row.label: demands(row, config, weight_bytes[row.quantize]) for row in rows})


def rows_of(ids: list[int], short: bool) -> list[Row]:
    single = Work(ids[:32], 32 if short else 128)
    long = Work(ids[:_LONG_PROMPT], 32 if short else 64)
    batch = Work(ids[:16], 8, rows=16) if short else Work(ids[:32], 64, rows=16)
    prompt = Work(ids[:512], 1)
    return [
        Row("decode, batch 1", single),
        Row("decode, batch 1, `eager`", single, ours=EAGER),
        Row("decode after 4,096 tokens", long),
        Row("decode, batch 16", batch),
        Row("prefill, 512 tokens", prompt, is_decode=False),
        Row("prefill, 4,096 tokens", long, is_decode=False),
        Row("int8 decode", single, quantize="int8"),
        Row("int4 decode", single, quantize="int4"),
        Row("int4 decode, batch 16", batch, quantize="int4"),
        Row("int4 prefill, 512 tokens", prompt, is_decode=False, quantize="int4"),
    ]


def chosen(rows: list[Row], phrases: list[str] | None, short: bool) -> list[Row]:
    """The rows whose labels have every word of one of the phrases."""

    def matches(row: Row, phrase: str) -> bool:
        wanted, present = (set(re.findall(r"\w+", text.replace(",", ""))) for text in (phrase, row.label))
        return wanted <= present

    if phrases is None:
        return [row for row in rows if not short or len(row.work.prompt) < _LONG_PROMPT]
    for phrase in phrases:
        if not any(matches(row, phrase) for row in rows):
            raise SystemExit(f"no row has the words {phrase!r}; the rows are: {'; '.join(row.label for row in rows)}")
    return [row for row in rows if any(matches(row, phrase) for phrase in phrases)]


def recipes(rows: list[Row], options: argparse.Namespace, folder: Path) -> dict[str, Recipe]:
    """The contenders for rows that share their weights."""
    ours = partial(Transformers, exports.checkpoint(options.model), options.threads)
    quantize = rows[0].quantize
    found = {OURS: Recipe(partial(ours, options.mode, folder, quantize=quantize))}
    if any(row.ours == EAGER for row in rows):
        found[EAGER] = Recipe(partial(ours, "eager", folder, quantize=quantize))
    for peer in PEERS:
        settings = settings_of(peer, options.model, options.threads, quantize)
        for row in rows:
            able = [name for name, recipe in settings.items() if recipe.batches or row.work.rows == 1]
            if options.one_setting:
                able = able[:1]
            found |= {name: settings[name] for name in able}
    return found


def measure(workers: Pool, limits: Worker, rows: list[Row], rounds: int, short: bool) -> Rates:
    works = list({id(row.work): row.work for row in rows}.values())
    rates: Rates = defaultdict(list)
    warm: set[tuple[Worker, int]] = set()

    def rows_for(work: Work, name: str) -> list[Row]:
        if work.rows > 1 and not workers.recipes[name].batches:
            return []
        return [row for row in rows if row.work is work and (name != EAGER or row.ours == EAGER)]

    def take_turn(work: Work, name: str) -> list[float]:
        worker = workers[name]
        let_threads_settle()
        # Others may build kernels for each new shape. The llama.cpps only touch buffers, a trifle beside a large model.
        is_ready = short and work.new_tokens == 1 and peer_of(name) in (LLAMA, IK_LLAMA)
        if len(work.prompt) < _LONG_PROMPT and not is_ready and (worker, id(work)) not in warm:
            worker.run(Work(work.prompt, min(work.new_tokens, 4), rows=work.rows))
            warm.add((worker, id(work)))
        worker.run(Work(work.prompt[:2], 3, rows=work.rows))  # idle pages may have been reclaimed
        return worker.run(work)

    def is_hopeless(row: Row, name: str) -> bool:
        rivals = (other for other in workers if peer_of(other) == peer_of(name) and rows_for(row.work, other))
        best = max(rates[row.label, other][0] for other in rivals)
        rate = rates[row.label, name][0]
        is_long_enough = len(row.work.prompt) >= _LONG_PROMPT or row.seconds(rate) > _MIN_SECONDS_TO_DROP
        return is_long_enough and rate < _MIN_SHARE_OF_BEST * best

    turns = [(work, name) for work in works for name in workers if rows_for(work, name)]
    for round_ in range(rounds):
        for work, name in order_in_round(turns, round_):
            times = take_turn(work, name)
            for row in rows_for(work, name):
                rates[row.label, name].append(row.rate(times))
            if name == OURS and work is works[0]:
                let_threads_settle()
                for limit, peak in {MEMORY: limits.ask("bytes_a_second"), ARITHMETIC: limits.ask("flops")}.items():
                    for row in rows:
                        rates[row.label, limit].append(peak)
        turns = [(work, name) for work, name in turns if not all(is_hopeless(r, name) for r in rows_for(work, name))]
    return {key: each for key, each in rates.items() if len(each) == rounds}


def demands(row: Row, config: Any, weight_bytes: int) -> dict[str, float]:
    """The bytes that must be read for each token, and its operations. The output layer runs once for a prompt."""
    prompt = len(row.work.prompt)
    embedding = config.vocab_size * config.hidden_size
    context = prompt + row.work.new_tokens / 2 if row.is_decode else prompt / 2
    cached = 2 * config.num_hidden_layers * config.head_dim * context  # for each head
    # An untied embedding is only looked up. Quantised, it has a 16-bit scale for each 32 bytes.
    unread = 0 if config.tie_word_embeddings else embedding * (34 / 32 if row.quantize else 2)
    memory = (weight_bytes - unread) / row.work.rows + 2 * cached * config.num_key_value_heads
    if row.quantize:
        is_memory_bound = row.is_decode and row.work.rows == 1  # the multiply-add limit is not that of bytes
        return {MEMORY: memory} if is_memory_bound else {}
    layers = (weight_bytes - unread) / 2 - embedding
    output_layer = embedding if row.is_decode else embedding / prompt
    multiply_adds = layers + output_layer + cached * config.num_attention_heads
    return {MEMORY: memory if row.is_decode else 0, ARITHMETIC: 2 * multiply_adds}


def report(rows: list[Row], rates: Rates, needs: dict[str, dict[str, float]]) -> None:
    memory, arithmetic = (median(rates[rows[0].label, limit]) / 1e9 for limit in (MEMORY, ARITHMETIC))
    print(f"The limits: {memory:.1f} GB/s and {arithmetic:.0f} GFLOP/s\n")
    heading = ["tokens/s", OURS, *PEERS, "over the fastest peer", "share of the limit"]
    print_table([heading, *(figures(row, rates, needs[row.label]) for row in rows)])
    for row in rows:
        if row.ours != EAGER:
            continue
        for name, peer in {"the mode above": OURS, LLAMA: LLAMA}.items():
            if other := fastest(row, rates, peer):
                print(f"eager over {name}: {ratio(rates[row.label, EAGER], rates[row.label, other])}")
    winners = (
        [row.label, *((fastest(row, rates, peer) or "").partition(", ")[2] for peer in PEERS)]
        for row in rows
        if row.ours == OURS
    )
    print()
    print_table([["fastest setting", *PEERS], *winners])


def fastest(row: Row, rates: Rates, *peers: str) -> str | None:
    names = (name for label, name in rates if label == row.label and peer_of(name) in peers)
    return max(names, key=lambda name: median(rates[row.label, name]), default=None)


def figures(row: Row, rates: Rates, needs: dict[str, float]) -> list[str]:
    """Each peer is represented by its fastest setting, and the limit is the nearer one."""
    ours = rates[row.label, row.ours]
    shares = {
        limit: median(need * rate / peak for rate, peak in zip(ours, rates[row.label, limit], strict=True))
        for limit, need in needs.items()
    }
    limit = max(shares, key=shares.__getitem__, default=None)
    names = (fastest(row, rates, peer) for peer in (row.ours, *PEERS))
    speeds = [f"{median(rates[row.label, name]):,.1f}" if name else "" for name in names]
    over_best = ratio(ours, rates[row.label, best]) if (best := fastest(row, rates, *PEERS)) else ""
    return [row.label, *speeds, over_best, f"{shares[limit]:.0%}, {limit}" if limit else ""]


if __name__ == "__main__":
    main()
