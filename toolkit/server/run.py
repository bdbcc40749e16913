"""Loads the model, and serves it until a signal comes."""

import gc
import signal
import socket
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any, NamedTuple

import uvicorn

from graphswitch.engine.engine import Engine
from graphswitch.engine.params import SamplingParams

from .access import is_loopback
from .app import new_app
from .connection import Connection
from .embeddings import Embedder, is_embedding_model

_FOR_EMBEDDING = ("mode", "device", "dtype", "quantize")


class ServerConfig(NamedTuple):
    name: str
    keys: list[str]
    max_sequences: int
    shutdown_timeout: int


def run_server(listener: socket.socket, model: str, options: dict[str, Any], config: ServerConfig) -> None:
    """`options` are arguments of `gs.Engine`: the mode, and those that the user gave."""
    host, port = listener.getsockname()[:2]
    with ExitStack() as stack:
        loaded: Engine | Embedder
        if is_embedding_model(model):
            loaded = _embedder(model, options)
        else:
            loaded = stack.enter_context(Engine(model, **options))
            if loaded.tokenizer is None:
                raise ValueError(f"{model} has no tokenizer; save one there")
            loaded.generate([[0, 0]], SamplingParams(2))  # which tunes the kernels, and in `graph` compiles
        app = new_app(loaded, config.name, config.keys, is_loopback(host), config.max_sequences)
        uvicorn_config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=config.shutdown_timeout,
        )
        server = uvicorn.Server(uvicorn_config)
        for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn passes each on once it has finished
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        gc.freeze()  # a full collection over torch and transformers would stall every stream
        listener.listen()
        address = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        print(f"graphswitch: serving {config.name} in {options['mode']} at {address}", file=sys.stderr, flush=True)
        server.run([listener])


def _embedder(model: str, options: dict[str, Any]) -> Embedder:
    if unused := sorted(options.keys() - {*_FOR_EMBEDDING}):
        flag = "no-prefix-cache" if unused[0] == "prefix_cache" else unused[0].replace("_", "-")
        raise ValueError(f"--{flag} does not apply to an embedding model; leave it out")
    if find_spec("sentence_transformers") is None:
        raise ValueError("an embedding model needs more packages; pip install 'graphswitch[embeddings]'")
    return Embedder(model, options["mode"], options.get("device"), options.get("dtype"), options.get("quantize"))
