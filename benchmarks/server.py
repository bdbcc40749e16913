"""`graphswitch serve` beside the engine in this process, llama.cpp's server and `transformers serve`."""

import http.client
import json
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
import torch
from command_line import run_parts
from hosting import listening
from inputs import LARGEST_MODEL, QUESTIONS, SMALL_MODEL, TEXT
from tables import print_table, ratio
from timing import order_in_round

import graphswitch as gs

STREAMS, REQUESTS, TOKENS, ADAPTERS = 16, 32, 64, 8
SERVE = sys.executable, "-m", "graphswitch", "serve"
OURS = *SERVE, "--model", SMALL_MODEL, "--strict"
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

    def post(self, body: bytes, route: str = "/v1/chat/completions") -> http.client.HTTPConnection:
        """The standard library's client is the lightest, which matters since it shares the cores."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", route, body, {"Content-Type": "application/json"})
        return connection

    def call(self, route: str, fields: dict[str, Any]) -> Any:
        with closing(self.post(json.dumps(fields).encode(), route)) as connection:
            response = connection.getresponse()
            if response.status != 200:
                raise SystemExit(f"the server refused a request: {response.read().decode()}")
            return json.load(response)

    def metric(self, name: str) -> float:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))

    def ask(self, fields: dict[str, Any]) -> Answer:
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
        askers["gs.Engine"] = partial(in_process, stack.enter_context(gs.Engine(SMALL_MODEL, strict=True)))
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


def single(rounds: int) -> None:
    """One stream from SmolLM2-1.7B, on questions of several kinds."""
    llama = exports.LLAMA_SERVER, "-m", exports.for_llama_cpp(LARGEST_MODEL), "-t", torch.get_num_threads(), "-c", 2048
    commands: dict[str, tuple[object, ...]] = {
        "graphswitch serve": (*SERVE, "--model", LARGEST_MODEL, "--name", SMALL_MODEL)
    }
    commands |= {f"llama.cpp, flash attention {state}": (*llama, "-fa", state) for state in ("on", "off")}
    rates: dict[str, list[float]] = {name: [] for name in commands}
    with ExitStack() as stack:
        servers = {name: stack.enter_context(started(*command)) for name, command in commands.items()}
        for name, server in servers.items():  # ours makes its 4-bit copy while it answers
            for _ in range(6 if name == "graphswitch serve" else 1):
                server.ask(story(96))
        for round_ in range(rounds):
            for question in (kind[round_ % len(kind)] for kind in QUESTIONS.values()):
                fields = {"messages": [{"role": "user", "content": question}], "max_tokens": 96, "temperature": 0}
                for name in order_in_round(servers, round_):  # a salt keeps ours from drafting from an earlier answer
                    salt = {"cache_salt": f"{round_}"} if name == "graphswitch serve" else {}
                    start = time.perf_counter()
                    rates[name].append(servers[name].ask(fields | salt).tokens / (time.perf_counter() - start))
    ours = rates["graphswitch serve"]
    rows = [[name, f"{median(own):.1f}", ratio(ours, own)] for name, own in rates.items()]
    print_table([["one stream, 1.7B", "tokens/s", "the first row over it"], *rows])


def adapters(rounds: int) -> None:
    """Eight random adapters of rank 8 on every linear layer, each with two of the streams."""

    def on_an_adapter(fields: dict[str, Any]) -> Answer:
        return server.ask(fields | {"model": f"adapter{next(turns) % ADAPTERS}", "ignore_eos": True})

    flags, turns = [], count()
    for number in range(ADAPTERS):
        flags += ["--adapter", f"adapter{number}={exports.random_adapter(SMALL_MODEL, number)}"]
    with started(*OURS, *flags) as server, started(*OURS) as plain:
        askers = {f"{ADAPTERS} adapters": on_an_adapter, "no adapters": lambda f: plain.ask(f | {"ignore_eos": True})}
        compare(askers, rounds)


if __name__ == "__main__":
    run_parts(__doc__, peers, single, adapters, transformers, schema)
