"""The engine: mixed requests beside transformers, prompt lookup beside plain decoding, and many requests."""

import random
import time
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import memory
import torch
import transformers as hf
from command_line import run_parts
from inputs import LARGER_MODEL, SMALL_MODEL, TEXT
from tables import print_table, ratio
from timing import interleave, seconds_of, time_interleaved

import graphswitch as gs

MAX_BATCH_SIZE = 24
SAMPLING: dict[str, Any] = {"top_p": 0.95, "temperature": 0.7, "top_k": 0}


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


class Streamed(NamedTuple):
    text: str
    decode_seconds: float  # from the first token to the last
    seconds: float


def draw_requests(
    tokenizer: Any, count: int, prompt_lengths: tuple[int, int], output_lengths: tuple[int, int]
) -> list[Request]:
    """Each pair of lengths is the shortest and the longest."""
    ids = tokenizer(TEXT)["input_ids"]
    draw = random.Random(0).randint
    requests = []
    for _ in range(count):
        start = draw(0, len(ids) - prompt_lengths[1])
        requests.append(Request(ids[start : start + draw(*prompt_lengths)], draw(*output_lengths)))
    return requests


def on_engine(engine: gs.Engine, requests: list[Request]) -> None:
    params = [gs.SamplingParams(request.new_tokens, ignore_eos=True, **SAMPLING) for request in requests]
    engine.generate([request.prompt for request in requests], params)


def padded(model: Any, tokenizer: Any, requests: list[Request]) -> None:
    """Requests of like length go together, which is the best that padding can do."""
    requests = sorted(requests, key=lambda request: request.new_tokens)
    for start in range(0, len(requests), MAX_BATCH_SIZE):
        batch = requests[start : start + MAX_BATCH_SIZE]
        prompts = [request.prompt for request in batch]
        inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        model.generate(**inputs, max_new_tokens=batch[-1].new_tokens, do_sample=True, eos_token_id=None, **SAMPLING)


def continuous(model: Any, requests: list[Request]) -> None:
    """`generate_batch`'s own manager, which also takes a length for each request."""
    config = hf.GenerationConfig(do_sample=True, eos_token_id=-1, pad_token_id=0, **SAMPLING)
    limits = hf.ContinuousBatchingConfig(
        page_size=32, num_blocks=256, max_batch_tokens=512, max_requests_per_batch=MAX_BATCH_SIZE
    )
    with model.continuous_batching_context_manager(config, continuous_batching_config=limits) as manager:
        for prompt, count in requests:
            manager.add_request(prompt, max_new_tokens=count)
        made = sum(len(manager.get_result().generated_tokens) for _ in requests)
    if made != sum(request.new_tokens for request in requests):
        raise SystemExit(f"generate_batch made {made} tokens, which is not the work that was asked for")


def mixed(rounds: int) -> None:
    load = partial(hf.AutoModelForCausalLM.from_pretrained, SMALL_MODEL, dtype=torch.bfloat16)
    engine = gs.Engine(load(), mode="replay", max_batch_size=MAX_BATCH_SIZE, prefix_cache=False, strict=True)
    requests = draw_requests(engine.tokenizer, 32, prompt_lengths=(16, 128), output_lengths=(16, 128))
    runs = {
        "gs.Engine": partial(on_engine, engine, requests),
        "padded generate": partial(padded, load(), engine.tokenizer, requests),
        "generate_batch": partial(continuous, load(), requests),
    }
    times = time_interleaved(runs, rounds)
    rows = [[name, f"{median(each):.1f}", ratio(each, times["gs.Engine"])] for name, each in times.items()]
    print_table([["32 mixed requests", "seconds", "over gs.Engine"], *rows])


def lookup(rounds: int) -> None:
    model = hf.AutoModelForCausalLM.from_pretrained(LARGER_MODEL, dtype=torch.bfloat16)
    passage = TEXT[TEXT.index("Subject to the terms") :][:900]
    tasks = {
        "copying": f"Repeat this text word for word.\n\n{passage}",
        "a story": "Write a long story about a lighthouse keeper who finds a message in a bottle.",
    }
    rows = [["prompt lookup over plain decoding", "decode", "with the prefill", "drafts accepted"]]
    for task, prompt in tasks.items():
        plain = gs.Engine(model, mode="replay", prefix_cache=False)
        speculating = gs.Engine(model, mode="replay", speculate="ngram", prefix_cache=False)
        runs = {"plain": partial(streamed, plain, prompt), "lookup": partial(streamed, speculating, prompt)}
        without, with_lookup = interleave(runs, 2 * rounds - 1, warm_up=1).values()
        if len({run.text for run in (*without, *with_lookup)}) > 1:
            raise SystemExit("speculation changed the answer")
        decode = ratio([run.decode_seconds for run in without], [run.decode_seconds for run in with_lookup])
        whole = ratio([run.seconds for run in without], [run.seconds for run in with_lookup])
        rows.append([task, decode, whole, f"{speculating.report.acceptance_rate or 0:.0%}"])
    print_table(rows)


def streamed(engine: gs.Engine, prompt: str) -> Streamed:
    start = time.perf_counter()
    stream = engine.stream([{"role": "user", "content": prompt}], gs.SamplingParams(128, ignore_eos=True))
    next(stream)
    first_token = time.perf_counter()
    text = stream.job.result().text
    end = time.perf_counter()
    return Streamed(text, end - first_token, end - start)


def many(rounds: int) -> None:
    """The first call warms the engine up."""
    engine = gs.Engine(
        SMALL_MODEL, mode="replay", max_batch_size=MAX_BATCH_SIZE, prefix_cache=False, dtype="bfloat16", device="cpu"
    )
    requests = draw_requests(engine.tokenizer, 200, prompt_lengths=(4, 12), output_lengths=(2, 8))
    rows = [["requests in a call", "seconds", "requests so far", "resident MB"]]
    done = 0
    for copies in (1, 1, 10, 1):
        seconds = seconds_of(partial(on_engine, engine, requests * copies))
        resident = memory.resident() / 2**20
        done += len(requests) * copies
        rows.append([f"{len(requests) * copies:,}", f"{seconds:.1f}", f"{done:,}", f"{resident:,.0f}"])
    print_table(rows)


if __name__ == "__main__":
    run_parts(__doc__, mixed, lookup, many)
