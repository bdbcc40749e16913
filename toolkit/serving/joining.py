"""How an engine joins the other ranks, and what they must agree on before their first step."""

from typing import Any

import torch

from graphswitch.eager.cpu import select_instruction_set
from graphswitch.engine.drafts import relative_cost
from graphswitch.parallel.ranks import Ranks, check_degree, launched

from . import checks
from .dispatcher import Plan, Reading
from .loading import chosen_device


def join(degree: Any, timeout: Any, device: str | torch.device | None) -> Ranks | None:
    """None if the engine is to run alone."""
    timeout = checks.number("rank_timeout", timeout, 1, 1e6)
    if degree is None:
        return None
    check_degree(degree := checks.integer("tensor_parallel", degree, 1))
    return Ranks(degree, timeout, chosen_device(device)) if launched()[1] > 1 else None


def agreed(ranks: Ranks, plan: Plan, reading: Reading, **options: object) -> Plan:
    """The plan that every rank follows. Raises ValueError, on all, if they were not started alike."""
    decoder, drafter = reading
    facts = plan.policy._asdict() | options | {"block_size": plan.block_size, "draft_tokens": plan.draft_tokens}
    facts |= {"verification": plan.verification, "num_blocks": plan.num_blocks if plan.reserves_all else None}
    facts |= {"dtype": decoder.dtype, "layers": decoder.cache.layers, "a vocabulary of": decoder.vocab}
    ranks.require_same(facts | {"a draft model": drafter is not None})
    # Each rank of a group routes and samples for itself, so they need the same bits.
    if ranks.device.type == "cuda":
        ranks.require_same({"the GPU": torch.cuda.get_device_name()}, True, "a group needs GPUs of one kind")
    else:
        ranks.require_same({"the instruction set": select_instruction_set()}, True, "set GRAPHSWITCH_CPU_ISA alike")
    pools, costs = zip(*ranks.gather((plan.num_blocks, drafter and relative_cost(drafter, decoder))), strict=True)
    return plan._replace(num_blocks=min(pools), draft_cost=costs[0])
