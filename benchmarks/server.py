"""`graphswitch serve` beside the engine in this process, llama.cpp's server and `transformers serve`, and a soak."""

import http.client
import json
import random
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median, quantiles
from typing import Any, NamedTuple

import exports
import jsonschema
import memory
import torch
from command_line import run_parts
from hosting import listening
from inputs import SMALL_MODEL, TEXT
from tables import print_table, ratio
from timing import order_in_round

import graphswitch as gs

STREAMS, REQUESTS, TOKENS = 16, 32, 64
OURS = sys.executable, "-m", "graphswitch", "serve", "--model", SMALL_MODEL, "--strict"
STORY_SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {"title": {"type": "string"}, "story": {"type": "string", "minLength": 900}},
    "required": ["title", "story"],
    "additionalProperties": False,
}
PERSON_SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "mood": {"enum": ["glad", "sad", None]},
        "pets": {"type": "array", "items": {"type": "string", "pattern": "^[a-z]{2,8}$"}, "maxItems": 3},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}
_numbers = count()


class Answer(NamedTuple):
    text: str
    tokens: int
    time_to_first_token: float
    finish_reason: str | None


class Server(NamedTuple):
    port: int
    pid: int

    def post(self, body: bytes) -> http.client.HTTPConnection:
        """The standard library's client is the lightest, which matters since it shares the cores."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
        return connection

    def ask(self, fields: dict[str, Any], abandon: bool = False) -> Answer:
        """With `abandon`, it hangs up at the first token."""
        body = {"model": SMALL_MODEL, "stream": True, "stream_options": {"include_usage": True}} | fields
        start, waited = time.perf_counter(), 0.0
        events = []
        with closing(self.post(json.dumps(body).encode())) as connection:
            for line in connection.getresponse():
                if not line.startswith(b"data: {"):
                    continue
                events.append(line.removeprefix(b"data: "))
                if not waited and json.loads(events[-1])["choices"][0]["delta"].get("content"):
                    waited = time.perf_counter() - start
                    if abandon:
                        return Answer("", 0, waited, None)
        chunks = list(map(json.loads, events))
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        text = "".join(choice["delta"].get("content") or "" for choice in choices)
        return Answer(text, chunks[-1]["usage"]["completion_tokens"], waited, choices[-1]["finish_reason"])


@contextmanager
def started(*command: object) -> Iterator[Server]:
    with listening(*command) as (port, pid):
        yield Server(port, pid)


def story(tokens: int = TOKENS, **more: Any) -> dict[str, Any]:
    """Each has a prompt of its own, so only the template's opening can be reused."""
    at = next(_numbers) * 37 % 9000
    messages = [{"role": "user", "content": f"{TEXT[at : at + 100]}\nWrite a very long story about that."}]
    return {"messages": messages, "max_tokens": tokens, "temperature": 0} | more


def in_process(engine: gs.Engine, fields: dict[str, Any]) -> Answer:
    start = time.perf_counter()
    stream = engine.stream(fields["messages"], gs.SamplingParams(fields["max_tokens"]))
    next(stream)
    waited = time.perf_counter() - start
    result = stream.job.result()
    return Answer(result.text, len(result.token_ids), waited, result.finish_reason)


def send_all(ask: Callable[[dict[str, Any]], Answer], requests: list[dict[str, Any]]) -> tuple[float, list[Answer]]:
    """Returns the tokens a second, and the answers."""
    with ThreadPoolExecutor(STREAMS) as pool:
        start = time.perf_counter()
        answers = list(pool.map(ask, requests))
    return sum(answer.tokens for answer in answers) / (time.perf_counter() - start), answers


def compare(askers: dict[str, Callable[[dict[str, Any]], Answer]], rounds: int) -> None:
    rates: dict[str, list[float]] = {name: [] for name in askers}
    waits: dict[str, list[float]] = {name: [] for name in askers}
    for ask in askers.values():
        send_all(ask, [story(4) for _ in range(STREAMS)])
    for round_ in range(rounds):
        requests = [story() for _ in range(REQUESTS)]
        for name in order_in_round(askers, round_):
            rate, answers = send_all(askers[name], requests)
            rates[name].append(rate)
            waits[name] += [answer.time_to_first_token for answer in answers]
    rows = [[f"{STREAMS} streams", "tokens/s", "the first row over it", "first token, median s", "99th percentile"]]
    first_row = next(iter(rates.values()))
    for name, own in rates.items():
        p99 = quantiles(waits[name], n=100, method="inclusive")[-1]
        rows.append([name, f"{median(own):.1f}", ratio(first_row, own), f"{median(waits[name]):.2f}", f"{p99:.2f}"])
    print_table(rows)


def peers(rounds: int) -> None:
    threads = torch.get_num_threads()
    llama = (
        exports.LLAMA_SERVER,
        "-m",
        exports.for_llama_cpp(SMALL_MODEL),
        "-t",
        threads,
        "-np",
        STREAMS,
        "-c",
        512 * STREAMS,
    )
    commands = {f"llama.cpp, flash attention {state}": (*llama, "-fa", state) for state in ("on", "off")}
    with ExitStack() as stack:
        askers: dict[str, Any] = {"graphswitch serve": stack.enter_context(started(*OURS)).ask}
        askers["gs.Engine"] = partial(
            in_process, stack.enter_context(gs.Engine(SMALL_MODEL, mode="replay", strict=True))
        )
        compare(askers | {name: stack.enter_context(started(*each)).ask for name, each in commands.items()}, rounds)


def transformers(rounds: int) -> None:
    """In float32, since transformers is many times slower in bf16 on a CPU without those instructions."""
    command = Path(sys.executable).with_name("transformers"), "serve", SMALL_MODEL, "--dtype", "float32"
    batching = "--continuous-batching", "--cb-block-size", 32, "--cb-num-blocks", 256, "--cb-max-batch-tokens", 512
    with started(*OURS) as ours, started(*command, *batching) as theirs:
        compare({"graphswitch serve": ours.ask, "transformers serve": theirs.ask}, rounds)


def schema(rounds: int) -> None:
    def with_schema(json_schema: Any, fields: dict[str, Any]) -> Answer:
        return server.ask(fields | {"structured_outputs": {"json": json_schema}, "cache_salt": "schema"})

    with started(*OURS) as server:
        compare({"with a schema": partial(with_schema, STORY_SCHEMA), "without": server.ask}, rounds)
        _, answers = send_all(
            partial(with_schema, PERSON_SCHEMA), [story(200, temperature=1, seed=seed) for seed in range(200)]
        )
    finished = [json.loads(answer.text) for answer in answers if answer.finish_reason == "stop"]
    valid = sum(map(jsonschema.Draft202012Validator(PERSON_SCHEMA).is_valid, finished))
    print(f"Of {len(answers)} sampled answers, {len(finished)} finished and {valid} of those are valid.\n")


def soak(_: int) -> None:
    """Of 5,000 requests, a tenth are abandoned and a tenth malformed. The rest repeat 100 that have first run alone."""
    formats: list[dict[str, Any]] = [
        {},
        {"structured_outputs": {"json": PERSON_SCHEMA}},
        {"logit_bias": {"28": 3}},
        {"top_p": 0.9},
    ]
    kinds = [story(2 + seed % 7, temperature=1, seed=seed, **formats[seed % 4]) for seed in range(100)]
    malformed = [
        b"{",
        b"[]",
        json.dumps(story(model=SMALL_MODEL, n=0)).encode(),
        json.dumps(story(model=SMALL_MODEL, audio={})).encode(),
    ]

    def is_right(number: int) -> bool:
        kind = random.Random(number).randrange(len(kinds))
        if number % 10 == 0:
            with closing(server.post(malformed[kind % len(malformed)])) as connection:
                return connection.getresponse().status == 400
        if number % 10 == 1:
            return bool(server.ask(kinds[kind] | {"max_tokens": 500, "cache_salt": str(number)}, abandon=True))
        return server.ask(kinds[kind]).text == alone[kind]

    with started(*OURS, "--num-blocks", 256) as server, ThreadPoolExecutor(STREAMS) as pool:
        alone = [server.ask(kind | {"cache_salt": "alone"}).text for kind in kinds]
        rows = [["requests", "wrong", "MB"]]
        for first in range(0, 5000, 1000):
            wrong = 1000 - sum(pool.map(is_right, range(first, first + 1000)))
            rows.append([f"{first + 1000:,}", str(wrong), f"{memory.resident(server.pid) / 1e6:,.0f}"])
    print_table(rows)


if __name__ == "__main__":
    run_parts(__doc__, peers, transformers, schema, soak)
