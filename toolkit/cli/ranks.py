"""A command under torchrun: rank 0 reads and writes, and the others only serve."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from graphswitch.eager.collectives import RankFailure
from graphswitch.engine.engine import Engine
from graphswitch.engine.parallel.ranks import check_degree, rank_and_world_size


def parallel_options(degree: int | None, timeout: float | None) -> dict[str, Any]:
    """As arguments of `gs.Engine`. Under torchrun, ranks that do not split the model share out the requests."""
    check_degree(degree or 1)
    if rank_and_world_size()[1] == 1:
        if timeout is not None:
            raise ValueError("--rank-timeout is for several ranks, which torchrun starts; leave it out")
        return {}
    options: dict[str, Any] = {"tensor_parallel": degree or 1}
    if timeout is not None:
        options["rank_timeout"] = timeout
    return options


def run_worker(model: str, options: dict[str, Any]) -> None:
    """On a rank other than 0, run rank 0's requests until it closes its engine."""
    Engine(model, **options).close()


@contextmanager
def reporting_rank_failure(advice: str) -> Iterator[None]:
    """Turn the loss of a rank into one message and exit status 1. torchrun's SIGTERM may be the first sign of it."""

    def terminated(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        raise RankFailure("torchrun has ended the job, as it does when a rank dies")

    rank, world = rank_and_world_size()
    handles_sigterm = rank == 0 and world > 1 and threading.current_thread() is threading.main_thread()
    handler_to_restore = signal.signal(signal.SIGTERM, terminated) if handles_sigterm else None
    try:
        yield
    except RankFailure as error:
        if handles_sigterm:
            handler_to_restore = None
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        typer.echo(f"graphswitch, rank {rank}: {error}{'' if rank else advice}", err=True)
        raise typer.Exit(1) from None
    finally:
        if handler_to_restore is not None:
            signal.signal(signal.SIGTERM, handler_to_restore)
