"""The collectives' kernels. Importing this registers them.

NCCL's collectives run on the current stream, so a CUDA graph holds them. gloo's cannot be captured, so they are breaks.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

from graphswitch.ops import collectives
from graphswitch.ops.collectives import ALONE, GROUPS, all_gather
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


def _gather_by_sends(x: Tensor, group: int) -> Sequence[Tensor]:
    """As `all_gather`, by point-to-point sends. That is one hop, on the calling thread, and names a lost rank."""
    if group == ALONE:
        return all_gather(x, group)
    ranks, x = GROUPS[group], x.contiguous()
    parts = [x if peer == ranks.rank() else torch.empty_like(x) for peer in range(ranks.size())]
    transfers = []
    for peer, part in enumerate(parts):
        if peer != ranks.rank():
            with waiting_for(ranks, peer):
                transfers += [(peer, ranks.recv([part], peer, 0)), (peer, ranks.send([x], peer, 0))]
    for peer, transfer in transfers:
        with waiting_for(ranks, peer):
            transfer.wait()
    return parts


def _if_on_device(device: str, function: Any, x: Tensor, *others: Any) -> Any:
    return function(x, *others) if x.device.type == device else NotImplemented


def _register() -> None:
    for op, combine in (
        (collectives.sum_over_ranks, collectives.sum_gathered),
        (collectives.take_from_owners, collectives.take_gathered),
        (collectives.join_over_ranks, collectives.join_gathered),
    ):
        for device, library, gather in (("cpu", "gloo", _gather_by_sends), ("cuda", "nccl", all_gather)):
            run = partial(_if_on_device, device, partial(combine, gather))
            op.kernels += (Kernel(f"{device}/{library}", device, run, native=True),)


_register()
