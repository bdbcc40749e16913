"""How an engine joins the other ranks, and what they must agree on before their first step."""

from typing import Any

import torch

from graphswitch.checkpoints.loading import chosen_device
from graphswitch.core.drafts.proposers import relative_cost
from graphswitch.core.kv.kv_cache import block_bytes
from graphswitch.eager.cpu import select_instruction_set
from graphswitch.engine import checks
from graphswitch.engine.client import Models
from graphswitch.engine.config import EngineConfig
from graphswitch.graphs import idle

from .ranks import Ranks, check_degree, rank_and_world_size


def join(degree: Any, timeout: Any, device: str | torch.device | None) -> Ranks | None:
    """None if the engine is to run alone."""
    timeout = checks.number("rank_timeout", timeout, 1, 1e6)
    if degree is None:
        return None
    check_degree(degree := checks.integer("tensor_parallel", degree, 1))
    return Ranks(degree, timeout, chosen_device(device)) if rank_and_world_size()[1] > 1 else None


def agreed(ranks: Ranks, config: EngineConfig, models: Models, **options: object) -> EngineConfig:
    """The config that every rank follows. Raises ValueError, on all, if they were not started alike."""
    spec = models.target.spec
    facts = {
        **config.scheduler._asdict(),
        "prefix_cache": config.prefix_cache,
        **options,
        "block_size": config.block_size,
        "speculate": config.speculate,
        "draft_tokens": config.draft_tokens,
        "verification": config.rule,
        "num_blocks": config.num_blocks if config.reserves_all else None,
        "dtype": spec.dtype,
        "layers": len(spec.layers),
        "a vocabulary of": spec.vocab,
        "a draft model": models.drafter is not None,
    }
    ranks.require_same(facts)
    # Each rank of a group routes and samples for itself, so they need the same bits.
    if ranks.device.type == "cuda":
        ranks.require_same({"the GPU": torch.cuda.get_device_name()}, True, "a group needs GPUs of one kind")
    else:
        ranks.require_same({"the instruction set": select_instruction_set()}, True, "set GRAPHSWITCH_CPU_ISA alike")
    idle_blocks = idle.limit() * 3 // 4 // block_bytes(spec, config.block_size)
    cost = None if models.drafter is None else relative_cost(models.drafter, models.target)
    pools, idle_pools, costs = zip(*ranks.gather((config.num_blocks, idle_blocks, cost)), strict=True)
    group_idle_blocks = min(idle_pools) if ranks.degree > 1 else None
    return config._replace(num_blocks=min(pools), draft_cost=costs[0], group_idle_blocks=group_idle_blocks)
