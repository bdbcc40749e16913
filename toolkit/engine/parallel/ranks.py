"""The process groups of one engine. Neighbouring ranks form a tensor-parallel group, whose first is its leader."""

import atexit
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from graphswitch.eager.collectives import RankFailure
from graphswitch.models.sharding import Place
from graphswitch.ops.collectives import GROUPS

from .channel import Channel
from .torchrun import torchrun_rank

RANK_TIMEOUT = 300.0  # seconds
GRACE_PERIOD = 5.0  # seconds that threads get to end after a fault
_STARTING = timedelta(minutes=30)  # one rank may have a checkpoint to download, and another not


def rank_and_world_size() -> tuple[int, int]:
    """By the process group if the program has made one, and otherwise by torchrun's variables."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return torchrun_rank()


def check_degree(degree: int) -> None:
    if (world := rank_and_world_size()[1]) == 1 and degree > 1:
        raise ValueError(
            f"tensor_parallel={degree} needs {degree} processes, but there is one; start them with "
            f"`torchrun --standalone --nproc-per-node {degree} script.py`, or `... -m graphswitch generate ...`"
        )
    if world % degree:
        fitting = ", ".join(str(count) for count in range(1, world + 1) if world % count == 0)
        raise ValueError(f"tensor_parallel={degree} does not divide the {world} ranks; use one of {fitting}")


def own_device(device: str) -> torch.device:
    if device == "cpu":
        return torch.device(device)
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if device not in ("cuda", f"cuda:{index}"):
        raise ValueError(f"each rank takes the GPU of its LOCAL_RANK, so device must be 'cuda', not {device!r}")
    if index >= count:
        raise ValueError(f"local rank {index} has no GPU, since this machine has {count}; lower --nproc-per-node")
    return torch.device("cuda", index)


class Ranks:
    """This rank's process groups. Every rank must make one, at the same point of its program.

    Attributes:
        leaders: the first rank of each group.
        neighbours: how many ranks this machine has.
    """

    def __init__(self, degree: int, timeout: float, device: str) -> None:
        self.rank, self.world = rank_and_world_size()
        self.degree, self.timeout, self.device = degree, timeout, own_device(device)
        self.leaders = range(0, self.world, degree)
        self.neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._groups: list[Any] = []
        self._own: Any = None
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if not distributed.is_initialized():
            distributed.init_process_group("gloo", timeout=_STARTING)
            atexit.register(_leave)
        self._all = self._group(range(self.world), "gloo", _STARTING)
        self.require_same({"tensor_parallel": degree, "rank_timeout": timeout, "device": self.device.type})
        self.place = Place(self.rank % degree, degree, next(n for n in itertools.count() if n not in GROUPS))
        if degree > 1:
            for leader in self.leaders:
                members, limit = range(leader, leader + degree), timedelta(seconds=timeout)
                control = self._group(members, "gloo", limit)
                tensors = self._group(members, "nccl", limit) if self.device.type == "cuda" else control
                if self.rank in members:
                    self._own, GROUPS[self.place.group] = control, tensors

    @property
    def heartbeat(self) -> float:
        """Idle ranks speak this often, in seconds, so that silence means a fault."""
        return min(1.0, self.timeout / 10)

    def channel_to(self, rank: int, timeout: float) -> Channel:
        return Channel(self._all, rank, timeout)

    def channels_in_group(self) -> list[Channel]:
        """A leader's to each of its followers, or a follower's to its leader."""
        return [Channel(self._own, peer, self.timeout) for peer in ([0] if self.place.rank else range(1, self.degree))]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in order. It may wait for half an hour, so it is only for an engine's start."""
        values = [None] * self.world
        try:
            distributed.all_gather_object(values, value, self._all)
        except RuntimeError as error:
            raise RankFailure("a rank has died, or has not loaded its model within 30 minutes") from error
        return values

    def require_same(self, facts: Mapping[str, object], in_group: bool = False, advice: str = "") -> None:
        every = self.gather(dict(facts))
        for rank, theirs in enumerate(every):
            first = rank - rank % self.degree if in_group else 0
            for name, value in theirs.items():
                if value != every[first][name]:
                    raise ValueError(
                        f"rank {rank} has {name} {value!r}, but rank {first} has {every[first][name]!r}; "
                        + (advice or "give every rank the same model and options")
                    )

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on one rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.gather(str(error) or type(error).__name__)
            raise
        for rank, problem in enumerate(self.gather(None)):
            if problem is not None:
                raise ValueError(f"on rank {rank}, {problem}")

    def shut_down(self, threads: Sequence[threading.Thread], is_sound: bool, free: Callable[[], None]) -> None:
        """Wait for the threads that use the groups, then `free` the groups unless there has been a fault.

        After a fault, both the threads and `free` might hang.
        """
        deadline = time.monotonic() + (self.timeout if is_sound else GRACE_PERIOD)
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if is_sound and not any(thread.is_alive() for thread in threads):
            free()
        else:
            atexit.unregister(_leave)

    def close(self) -> None:
        if self._own is not None:
            self._own = None
            del GROUPS[self.place.group]
        while self._groups and distributed.is_initialized():
            distributed.destroy_process_group(self._groups.pop())

    def _group(self, members: range, backend: str, timeout: timedelta) -> Any:
        group = distributed.new_group(list(members), timeout, backend)
        if self.rank in members:
            self._groups.append(group)
        return group


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
