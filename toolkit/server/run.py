"""Loads the models, and serves them until a signal comes."""

import gc
import logging
import signal
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import uvicorn

from graphswitch.engine.engine import Engine
from graphswitch.engine.params import SamplingParams

from .access import AccessRules, is_loopback
from .app import new_app
from .catalog import Catalog, Model
from .connection import Connection
from .records import ErrorStreamLog
from .retrieval.encoders import Embedder, EncoderOptions, Reranker
from .retrieval.loading import retrieval_task

_ENCODERS: dict[str, type[Embedder | Reranker]] = {"embeddings": Embedder, "reranking": Reranker}
_FOR_ENCODERS = ("mode", "device", "dtype", "quantize")
_FLAGS = {"prefix_cache": "no-prefix-cache", "adapters": "adapter"}


class ServerConfig(NamedTuple):
    keys: list[str]
    origins: list[str]
    hosts: list[str]
    max_sequences: int
    shutdown_timeout: int
    truncates: bool


def run_server(
    listener: socket.socket, sources: Mapping[str, str], options: dict[str, Any], config: ServerConfig
) -> None:
    """`sources` has each model by its name. `options` are for `gs.Engine`: the mode, and those that the user gave."""
    host, port = listener.getsockname()[:2]
    with ExitStack() as stack:
        catalog = Catalog(_load(sources, options, config.truncates, stack), config.max_sequences)
        rules = AccessRules(config.keys, is_loopback(host), config.origins, config.hosts)
        log = ErrorStreamLog()
        stack.callback(log.finish)
        logging.getLogger("uvicorn").addHandler(log)
        app = new_app(catalog, rules, log)
        uvicorn_config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            log_config=None,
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
        names = ", ".join(catalog.names)
        print(f"graphswitch: serving {names} in {options['mode']} at {address}", file=sys.stderr, flush=True)
        server.run([listener])


def _load(sources: Mapping[str, str], options: dict[str, Any], truncates: bool, stack: ExitStack) -> dict[str, Model]:
    tasks = {name: retrieval_task(source) for name, source in sources.items()}
    generators = [name for name, task in tasks.items() if task is None]
    if not generators and (unused := sorted(options.keys() - {*_FOR_ENCODERS})):
        raise ValueError(f"{_flag(unused[0])} does not apply to an embedding model or a reranker; leave it out")
    if truncates and len(generators) == len(sources):
        raise ValueError("--truncate applies only to an embedding model or a reranker; leave it out")
    if len(generators) > 1 and (for_one := sorted(options.keys() & {"adapters", "chat_template"})):
        raise ValueError(
            f"{_flag(for_one[0])} is for one model, but {len(generators)} generate text; serve that one apart"
        )
    for_encoders = EncoderOptions(**{key: options[key] for key in _FOR_ENCODERS if key in options}, truncates=truncates)
    models: dict[str, Model] = {}
    for name, task in tasks.items():
        if task is None:
            models[name] = stack.enter_context(_engine(sources[name], options))
        else:
            models[name] = stack.enter_context(closing(_ENCODERS[task](sources[name], for_encoders)))
    return models


@contextmanager
def _engine(source: str, options: dict[str, Any]) -> Iterator[Engine]:
    with Engine(source, **options) as engine:
        if engine.tokenizer is None:
            raise ValueError(f"{source} has no tokenizer; save one there")
        engine.generate([[0, 0]], SamplingParams(2))  # which tunes the kernels, and in `graph` compiles
        yield engine


def _flag(option: str) -> str:
    return "--" + _FLAGS.get(option, option.replace("_", "-"))
