"""The engine: mixed requests beside transformers, prompt lookup beside plain decoding, and many requests."""

import random
import time
from functools import partial
from statistics import median
from typing import Any

import memory
import torch
import transformers as hf
from tables import print_table, ratio
from turns import LARGER, SMALL, TEXT, in_turn, run_parts, seconds_of

import graphswitch as gs

AT_ONCE = 24
SAMPLING: dict[str, Any] = {"top_p": 0.95, "temperature": 0.7, "top_k": 0}
Requests = list[tuple[list[int], int]]  # a prompt, and how many tokens to generate


def draw_requests(tokenizer: Any, count: int, prompts: tuple[int, int], outputs: tuple[int, int]) -> Requests:
    ids, draw = tokenizer(TEXT)["input_ids"], random.Random(0).randint
    return [(ids[(at := draw(0, len(ids) - prompts[1])) : at + draw(*prompts)], draw(*outputs)) for _ in range(count)]


def on_engine(engine: gs.Engine, requests: Requests) -> None:
    params = [gs.SamplingParams(count, ignore_eos=True, **SAMPLING) for _, count in requests]
    engine.generate([prompt for prompt, _ in requests], params)


def padded(model: Any, tokenizer: Any, requests: Requests) -> None:
    """Requests of like length go together, which is the best that padding can do."""
    requests = sorted(requests, key=lambda request: request[1])
    for group in (requests[at : at + AT_ONCE] for at in range(0, len(requests), AT_ONCE)):
        inputs = tokenizer.pad({"input_ids": [prompt for prompt, _ in group]}, padding_side="left", return_tensors="pt")
        model.generate(**inputs, max_new_tokens=group[-1][1], do_sample=True, eos_token_id=None, **SAMPLING)


def continuous(model: Any, requests: Requests) -> None:
    """`generate_batch`'s own manager, which also takes a length for each request."""
    config = hf.GenerationConfig(do_sample=True, eos_token_id=-1, pad_token_id=0, **SAMPLING)
    limits = hf.ContinuousBatchingConfig(
        page_size=32, num_blocks=256, max_batch_tokens=512, max_requests_per_batch=AT_ONCE
    )
    with model.continuous_batching_context_manager(config, continuous_batching_config=limits) as manager:
        for prompt, count in requests:
            manager.add_request(prompt, max_new_tokens=count)
        made = sum(len(manager.get_result().generated_tokens) for _ in requests)
    if made != sum(count for _, count in requests):
        raise SystemExit(f"generate_batch made {made} tokens, which is not the work that was asked for")


def mixed(rounds: int) -> None:
    load = partial(hf.AutoModelForCausalLM.from_pretrained, SMALL, dtype=torch.bfloat16)
    engine = gs.Engine(load(), mode="replay", max_batch_size=AT_ONCE, prefix_cache=False, strict=True)
    requests = draw_requests(engine.tokenizer, 32, (16, 128), (16, 128))
    runs = {
        "gs.Engine": partial(on_engine, engine, requests),
        "padded generate": partial(padded, load(), engine.tokenizer, requests),
        "generate_batch": partial(continuous, load(), requests),
    }
    times = in_turn(runs, rounds)
    rows = [[name, f"{median(each):.1f}", ratio(each, times["gs.Engine"])] for name, each in times.items()]
    print_table([["32 mixed requests", "seconds", "over gs.Engine"], *rows])


def lookup(rounds: int) -> None:
    model = hf.AutoModelForCausalLM.from_pretrained(LARGER, dtype=torch.bfloat16)
    passage = TEXT[TEXT.index("Subject to the terms") :][:900]
    tasks = {
        "copying": f"Repeat this text word for word.\n\n{passage}",
        "a story": "Write a long story about a lighthouse keeper who finds a message in a bottle.",
    }
    rows = [["prompt lookup over plain decoding", "decode", "with the prefill", "drafts accepted"]]
    for task, prompt in tasks.items():
        engines = [gs.Engine(model, mode="replay", speculate=source, prefix_cache=False) for source in (None, "ngram")]
        runs = [[streamed(engine, prompt) for engine in engines] for _ in range(2 * rounds)][1:]
        if len({text for pair in runs for text, _, _ in pair}) > 1:
            raise SystemExit("speculation changed the answer")
        decode = ratio(*([pair[side][2] - pair[side][1] for pair in runs] for side in range(2)))
        whole = ratio(*([pair[side][2] for pair in runs] for side in range(2)))
        rows.append([task, decode, whole, f"{engines[1].report.acceptance_rate or 0:.0%}"])
    print_table(rows)


def streamed(engine: gs.Engine, prompt: str) -> tuple[str, float, float]:
    """The text of 128 tokens, and the seconds to the first and to the last."""
    start = time.perf_counter()
    stream = engine.stream([{"role": "user", "content": prompt}], gs.SamplingParams(128, ignore_eos=True))
    next(stream)
    first = time.perf_counter() - start
    return stream.job.result().text, first, time.perf_counter() - start


def many(rounds: int) -> None:
    """The first call warms the engine up."""
    engine = gs.Engine(SMALL, mode="replay", max_batch_size=AT_ONCE, prefix_cache=False, dtype="bfloat16", device="cpu")
    requests = draw_requests(engine.tokenizer, 200, (4, 12), (2, 8))
    rows, done = [["requests in a call", "seconds", "requests so far", "resident MB"]], 0
    for copies in (1, 1, 10, 1):
        seconds = seconds_of(partial(on_engine, engine, requests * copies))
        resident = memory.resident() / 2**20
        rows.append([f"{200 * copies:,}", f"{seconds:.1f}", f"{(done := done + 200 * copies):,}", f"{resident:,.0f}"])
    print_table(rows)


if __name__ == "__main__":
    run_parts(__doc__, mixed, lookup, many)
