"""The collectives' kernels. Importing this registers them.

NCCL's run on the current stream, so a CUDA graph holds them. gloo's have no launch list, so they are breaks.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

from graphswitch.ops import collectives
from graphswitch.ops.collectives import ALONE, GROUPS, gathered
from graphswitch.ops.runtime.registry import Kernel


class RankFailure(ConnectionError):
    """A rank has died, hung or failed, and the others cannot go on without it."""


@contextmanager
def waiting_for(group: Any, peer: int) -> Iterator[None]:
    """Turns gloo's errors into one that names the rank."""
    try:
        yield
    except RuntimeError as error:
        hung = "timed out" in str(error).lower() or "timeout" in str(error).lower()
        what = "has not answered within rank_timeout" if hung else "has died, or its connection is lost"
        raise RankFailure(f"rank {distributed.get_global_rank(group, peer)} {what}") from error


def _exchanged(x: Tensor, group: int) -> Sequence[Tensor]:
    """As `gathered`, from each rank straight to each: one hop, on the calling thread, and a lost rank is known."""
    if group == ALONE:
        return gathered(x, group)
    ranks, x = GROUPS[group], x.contiguous()
    parts, transfers = [x if peer == ranks.rank() else torch.empty_like(x) for peer in range(ranks.size())], []
    for peer, part in enumerate(parts):
        if part is not x:
            with waiting_for(ranks, peer):
                transfers += [(peer, ranks.recv([part], peer, 0)), (peer, ranks.send([x], peer, 0))]
    for peer, transfer in transfers:
        with waiting_for(ranks, peer):
            transfer.wait()
    return parts


def _on(device: str, function: Any, x: Tensor, *others: Any) -> Any:
    return function(x, *others) if x.device.type == device else NotImplemented


def _register() -> None:
    for op, combine in (
        (collectives.sum_over_ranks, collectives.summed),
        (collectives.take_from_owners, collectives.taken),
        (collectives.join_over_ranks, collectives.joined),
    ):
        for device, library, gather in (("cpu", "gloo", _exchanged), ("cuda", "nccl", gathered)):
            run = partial(_on, device, partial(combine, gather))
            op.kernels += (Kernel(f"{device}/{library}", device, run, native=True),)


_register()
