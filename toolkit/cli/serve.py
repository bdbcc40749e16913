"""`graphswitch serve`: its options, and its socket."""

import ipaddress
import os
import re
import signal
import socket
from collections import Counter
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Option

from graphswitch.choices import MODES, checked_mode, mode_from_environment
from graphswitch.engine.parallel.torchrun import is_first_rank

from .options import (
    DEFAULT_MODEL,
    ChatTemplate,
    Device,
    Dtype,
    FastMode,
    Quantize,
    QuantizeCache,
    RankTimeout,
    Revision,
    Speculate,
    Subfolder,
    TensorParallel,
    engine_options,
    located,
    mode_for_a_service,
)
from .terminal import refusing

_HOST = r"[a-z0-9._-]+|\[[0-9a-f:]+\]"


def _engine_option(text: str, *names: str, **limits: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="The engine", **limits)


def serve(
    model: Annotated[
        list[str] | None,
        Option(help="A Hugging Face name, a folder, or a GGUF file; may be repeated.", show_default=DEFAULT_MODEL),
    ] = None,
    adapter: Annotated[
        list[str] | None, Option(help="NAME=FOLDER: a LoRA adapter that requests name as their model; may be repeated.")
    ] = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    chat_template: ChatTemplate = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    name: Annotated[
        list[str] | None, Option(help="What requests call each model, in order; by default what --model says.")
    ] = None,
    api_key: Annotated[
        list[str] | None, Option(help="Requests must bring one; may be repeated. By default, GRAPHSWITCH_API_KEY's.")
    ] = None,
    no_api_key: Annotated[bool, Option("--no-api-key", help="Let anyone who can reach --host use the server.")] = False,
    allow_origin: Annotated[
        list[str] | None, Option(help="Let a page, such as http://localhost:3000, use the server; may be repeated.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(help="Another name for this machine, such as host.docker.internal; may be repeated.")
    ] = None,
    truncate: Annotated[
        bool, Option("--truncate", help="Cut inputs to embed or rerank that are too long, and do not refuse them.")
    ] = False,
    max_sequences: Annotated[
        int, Option(min=1, help="The most that run or wait on a model; more get status 503.")
    ] = 256,
    shutdown_timeout: Annotated[int, Option(min=0, help="Seconds that requests may go on after SIGTERM.")] = 25,
    mode: FastMode = None,
    device: Device = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    quantize_cache: QuantizeCache = None,
    speculate: Speculate = None,
    draft_tokens: Annotated[int | None, _engine_option("The most drafts for a sequence in a step.", min=1)] = None,
    max_batch_size: Annotated[int | None, _engine_option("The most sequences in a step.", min=1)] = None,
    max_prefill_tokens: Annotated[int | None, _engine_option("The most prompt tokens in a step.", min=1)] = None,
    block_size: Annotated[int | None, _engine_option("The tokens in a block of the cache.", min=1)] = None,
    num_blocks: Annotated[int | None, _engine_option("The size of the cache, in blocks.", min=1)] = None,
    no_prefix_cache: Annotated[bool, _engine_option("Reuse nothing between requests.", "--no-prefix-cache")] = False,
    invariant: Annotated[
        bool, _engine_option("Demand the same bits in any batch, on a GPU too.", "--invariant")
    ] = False,
    strict: Annotated[bool, _engine_option("Fail a request that would fall back.", "--strict")] = False,
    tensor_parallel: TensorParallel = None,
    rank_timeout: RankTimeout = None,
) -> None:
    """Serve models through OpenAI's and Anthropic's APIs."""
    with refusing(ValueError, OSError):
        options = engine_options(mode, device, dtype, quantize, quantize_cache, speculate, chat_template)
        keys = _keys(api_key, no_api_key)
        sources, adapters = _named(model or [DEFAULT_MODEL], name, adapter or [])
        origins, hosts = list(map(_origin, allow_origin or ())), list(map(_host, allow_host or ()))
        if len(sources) > 1 and (revision or subfolder or tensor_parallel):
            raise ValueError("--revision, --subfolder and --tensor-parallel are for one --model")
        if draft_tokens is not None and not _may_draft(mode, speculate):
            raise ValueError("--draft-tokens needs --speculate, or the mode auto")
        if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
            raise ValueError("the server needs more packages; pip install 'graphswitch[serve]'")
        limits = {
            "max_batch_size": max_batch_size,
            "max_prefill_tokens": max_prefill_tokens,
            "block_size": block_size,
            "num_blocks": num_blocks,
            "draft_tokens": draft_tokens,
            "invariant": invariant,
            "strict": strict,
            "adapters": adapters,
        }
        options = {name: value for name, value in options.items() if value is not None}
        options |= {name: value for name, value in limits.items() if value}
        if no_prefix_cache:
            options["prefix_cache"] = False
        listener = _bind(host, port, may_be_public=bool(keys) or no_api_key) if is_first_rank() else None
        options["mode"] = mode_for_a_service(mode, device)

        from graphswitch.core.request import NoValidToken
        from graphswitch.server.run import ServerConfig, run_server

        from . import ranks
        from .model import quiet_unless_watched

        quiet_unless_watched()
        sources = {each: located(source, revision, subfolder) for each, source in sources.items()}
        options |= ranks.parallel_options(tensor_parallel, rank_timeout)
        with refusing(NoValidToken), ranks.reporting_rank_failure(advice=""):
            if listener is not None:
                config = ServerConfig(keys, origins, hosts, max_sequences, shutdown_timeout, truncate)
                return run_server(listener, sources, options, config)
            # torchrun signals every rank, but rank 0 needs the others until its requests have finished.
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_IGN)
            [source] = sources.values()
            ranks.run_worker(source, options)


def _named(models: list[str], names: list[str] | None, adapters: list[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The models and the adapters, by the names that requests give."""
    if names and len(names) != len(models):
        raise ValueError(f"there are {len(models)} models but {len(names)} names; give --name for each, or for none")
    pairs = [adapter.partition("=")[::2] for adapter in adapters]
    if not all(name and source for name, source in pairs):
        raise ValueError("--adapter takes a name and a folder or a Hugging Face name, as in sql=./my-adapter")
    [(commonest, count)] = Counter([*(names or models), *(name for name, _ in pairs)]).most_common(1)
    if count > 1:
        raise ValueError(f"{commonest!r} names {count} models or adapters; give each a name of its own")
    return dict(zip(names or models, models, strict=True)), dict(pairs)


def _origin(given: str) -> str:
    """As a browser writes it."""
    if not (found := re.fullmatch(rf"([a-z][a-z0-9+.-]*)://({_HOST})(:\d+)?/?", given.lower())):
        raise ValueError(f"--allow-origin takes one page's origin, such as http://localhost:3000, but has {given!r}")
    scheme, host, port = found.groups("")
    return f"{scheme}://{host}{'' if (scheme, port) in (('http', ':80'), ('https', ':443')) else port}"


def _host(given: str) -> str:
    if not re.fullmatch(_HOST, given.lower()):
        raise ValueError(f"--allow-host takes one name with no port, such as host.docker.internal, but has {given!r}")
    return given.lower().strip("[]")


def _may_draft(mode: str | None, speculate: str | None) -> bool:
    if speculate is not None:
        return speculate != "off"
    return MODES[mode_from_environment() if mode is None else checked_mode(mode)].adapts


def _keys(given: list[str] | None, is_waived: bool) -> list[str]:
    """The variable has a key on each line, since a key may hold any other character."""
    variable = os.environ.get("GRAPHSWITCH_API_KEY")
    if not given and variable is not None:
        given = re.split(r"[\r\n]+", variable.strip())
    keys = [key.strip() for key in given or ()]
    if not all(keys):
        raise ValueError("the API key is empty; give one, or leave it out")
    if keys and is_waived:
        raise ValueError("--no-api-key cannot go with --api-key or GRAPHSWITCH_API_KEY")
    return keys


def _bind(host: str, port: int, may_be_public: bool) -> socket.socket:
    """Bound before the model is loaded, so that a port in use is found at once. The socket does not listen yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not may_be_public and not ipaddress.ip_address(address[0]).is_loopback:
            raise ValueError(
                f"other machines could reach {host}, so set GRAPHSWITCH_API_KEY or --api-key; "
                "or add --no-api-key to let anyone use the server"
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise ValueError(
            f"cannot listen on {host}, port {port} ({error.strerror}); give another --host or --port"
        ) from None
    return listener
