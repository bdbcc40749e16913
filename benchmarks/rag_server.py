"""`graphswitch serve` with a chat model, an embedder and a reranker: embeddings, how the models share, and a soak."""

import json
import random
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from statistics import median
from typing import Any

import exports
import memory
import torch
from command_line import run_parts
from inputs import SMALL_MODEL, passages
from sentence_transformers import SentenceTransformer
from server import OURS, PERSON_SCHEMA, SERVE, STREAMS, Server, started, story
from tables import print_table, ratio
from timing import seconds_of, time_settled

import graphswitch as gs

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
ALL_MODELS = *OURS, "--model", EMBEDDER, "--model", RERANKER
PASSAGES = passages(256, most=120)


def embed(server: Server, texts: str | list[str]) -> Any:
    return server.call("/v1/embeddings", {"model": EMBEDDER, "input": texts, "encoding_format": "base64"})


def embeddings(rounds: int) -> None:
    """Sixteen clients send passages, a few at a time or singly. In one process, `encode` is given them all at once."""

    def by_clients(server: Server, size: int) -> None:
        with ThreadPoolExecutor(STREAMS) as pool:
            list(pool.map(partial(embed, server), (PASSAGES[at : at + size] for at in range(0, len(PASSAGES), size))))

    encode = gs.inference(partial(SentenceTransformer(EMBEDDER, device="cpu").encode, PASSAGES))
    commands: dict[str, tuple[object, ...]] = {"graphswitch serve": (*SERVE, "--model", EMBEDDER)}
    for kind, slots in (("f32", STREAMS), ("f16", STREAMS), ("f16", 1)):
        sizes = "-np", slots, "-c", 512 * slots, "-ub", 512, "-b", 512, "-t", torch.get_num_threads()
        file = exports.encoder_for_llama_cpp(EMBEDDER, kind)
        commands[f"llama.cpp, {kind}, {slots} slots"] = exports.LLAMA_SERVER, "-m", file, "--embeddings", *sizes
    with ExitStack() as stack:
        servers = {name: stack.enter_context(started(*command)) for name, command in commands.items()}
        for size in (8, 1):
            runs: dict[str, Callable[[], Any]] = {
                name: partial(by_clients, each, size) for name, each in servers.items()
            }
            seconds = time_settled(runs | {"in one process": encode}, rounds)
            ours = seconds["graphswitch serve"]
            rows = [[name, f"{len(PASSAGES) / median(own):.0f}", ratio(own, ours)] for name, own in seconds.items()]
            print_table([[f"MiniLM, {size} in a request", "passages/s", "the first row over it"], *rows])


def sharing(rounds: int) -> None:
    """Each model's request alone, and while another model has a long job."""
    with started(*ALL_MODELS) as server:
        pairs = {"model": RERANKER, "query": "What may I copy?", "documents": PASSAGES[:8]}
        asks: dict[str, Callable[[], Any]] = {
            "chat, 32 tokens": lambda: server.ask(story(32, ignore_eos=True)),
            "one embedding": partial(embed, server, PASSAGES[3]),
            "rerank 8 passages": partial(server.call, "/v1/rerank", pairs),
        }
        jobs: dict[str, Callable[[], Any]] = {
            "alone": partial(time.sleep, 0.1),
            "beside embeddings": partial(embed, server, PASSAGES),
            "beside generation": lambda: server.ask(story(200, ignore_eos=True, n=STREAMS, temperature=1)),
        }
        server.ask(story(1000, ignore_eos=True))  # meanwhile it makes its 4-bit copy
        columns = [_seconds_beside(job, asks, rounds) for job in jobs.values()]
    print_table([["seconds", *jobs], *([name, *(f"{each[name]:.3f}" for each in columns)] for name in asks)])


def _seconds_beside(job: Callable[[], Any], asks: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    def repeat() -> None:
        while not has_ended.is_set():
            job()

    has_ended = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        time.sleep(0.5)
        seconds = {name: median(seconds_of(ask) for _ in range(rounds)) for name, ask in asks.items()}
        has_ended.set()
        repeating.result()
    return seconds


def _request(seed: int) -> tuple[str, dict[str, Any]]:
    """Of each route in turn, on the model or on its adapter."""
    tokens, messages = 2 + seed % 5, story()["messages"]
    sampled = {"model": ("adapter", SMALL_MODEL)[seed % 2], "seed": seed, "top_p": (0.9, 1)[seed % 3 % 2]}
    schema = {"structured_outputs": {"json": PERSON_SCHEMA}} if seed % 4 == 0 else {"logit_bias": {"28": 3}}
    requests: list[tuple[str, dict[str, Any]]] = [
        ("/v1/chat/completions", sampled | schema | {"messages": messages, "max_tokens": tokens}),
        ("/v1/completions", sampled | {"prompt": PASSAGES[seed][:99], "max_tokens": tokens, "logprobs": 2}),
        ("/v1/responses", sampled | {"input": messages, "max_output_tokens": tokens}),
        ("/v1/messages", sampled | {"messages": messages, "max_tokens": tokens}),
        ("/v1/embeddings", {"model": EMBEDDER, "input": PASSAGES[seed : seed + 2]}),
        ("/v1/rerank", {"model": RERANKER, "query": PASSAGES[seed][:30], "documents": PASSAGES[seed : seed + 2]}),
        ("/tokenize", {"model": SMALL_MODEL, "messages": messages}),
    ]
    return requests[seed % len(requests)]


def soak(_: int) -> None:
    """Of 5,000 requests, a tenth are abandoned and a tenth malformed. The rest repeat 140 that have first run alone."""

    def answer(route: str, fields: dict[str, Any]) -> str:
        """Without its ids, its time and its count of cached tokens."""
        whole = server.call(route, fields)
        return re.sub(r'"id": "\w+"', "", json.dumps([whole.get(name) for name in parts]))

    def is_right(number: int) -> bool:
        route, fields = kinds[kind := random.Random(number).randrange(len(kinds))]
        if number % 10 == 0:
            malformed = [b"{", b"[]", json.dumps(fields | {"audio": {}}).encode(), b'{"model": 1}'][number // 10 % 4]
            with closing(server.post(malformed, route)) as connection:
                return connection.getresponse().status == 400
        if number % 10 == 1:
            longer = {name: 500 for name in ("max_tokens", "max_output_tokens") if name in fields}
            more = longer | {"stream": number % 20 == 1, "cache_salt": str(number)} if longer else {}
            with closing(server.post(json.dumps(fields | more).encode(), route)):
                time.sleep(0.02)
            return True
        return answer(route, fields) == alone[kind]

    parts, kinds = ("choices", "output", "content", "data", "results", "tokens"), list(map(_request, range(140)))
    flags = "--num-blocks", 256, "--adapter", f"adapter={exports.random_adapter(SMALL_MODEL, 0)}"
    with started(*ALL_MODELS, *flags) as server, ThreadPoolExecutor(STREAMS) as pool:
        alone = [
            answer(route, fields | ({"cache_salt": "alone"} if "seed" in fields else {})) for route, fields in kinds
        ]
        rows = [["requests", "wrong", "resident MB", "of that, kept under the idle limit"]]
        for first in range(0, 5000, 1000):
            wrong = 1000 - sum(pool.map(is_right, range(first, first + 1000)))
            sizes = memory.resident(server.pid), server.metric("graphswitch_idle_bytes")
            rows.append([f"{first + 1000:,}", str(wrong), *(f"{size / 1e6:,.0f}" for size in sizes)])
    print_table(rows)


if __name__ == "__main__":
    run_parts(__doc__, embeddings, sharing, soak)
