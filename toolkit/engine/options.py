"""An engine's options, checked, with the defaults that come from the environment and the machine."""

import torch

from graphswitch.choices import PACKED, flag_from_environment
from graphswitch.core.kv.kv_cache import block_bytes
from graphswitch.core.kv.storage import host_memory
from graphswitch.core.speculation import AcceptanceRule
from graphswitch.models.parts import Decoder
from graphswitch.ops.runtime.scope import Quantisation, Scope
from graphswitch.ops.runtime.trees import tensors_in
from graphswitch.ops.speculation import RULES

from . import checks


def acceptance_rule(rule: str | None, window: int, candidates: int, one_step_stop: bool | None) -> AcceptanceRule:
    """An argument beats FastDeploy's variables."""
    if rule is None:
        target = flag_from_environment("SPECULATE_VERIFY_USE_TARGET_SAMPLING")
        top1 = flag_from_environment("SPECULATE_VERIFY_USE_TOPK")
        rule = "top1" if top1 and not target else "top_p" if target is False else "target"
    if rule not in RULES:
        raise ValueError(f"verify_rule must be one of {', '.join(RULES)}, but is {rule!r}")
    if one_step_stop is None:
        one_step_stop = bool(flag_from_environment("PREFILL_NODE_ONE_STEP_STOP"))
    return AcceptanceRule(
        rule,
        checks.integer("verify_window", window, 0, 2**24),
        checks.integer("verify_candidates", candidates, 1, 2**24),
        checks.flag("one_step_stop", one_step_stop),
    )


def check_scope(scope: Scope | None, own: Quantisation) -> None:
    """An engine is quantised once, when it is made, so it cannot follow a scope that asks for other results."""
    if scope is None:
        return
    for name, asked, has in (
        ("quantize", scope.quantize, own.weights),
        ("quantize_cache", scope.quantize_cache, own.cache),
    ):
        if asked not in (None, PACKED, has):
            raise ValueError(
                f"the scope has {name}={asked!r}, but the engine was made with {has!r}; give gs.Engine the same"
            )


def pool_size(decoder: Decoder, block_size: int, num_blocks: int | None, neighbours: int = 1) -> int:
    """By default, half of the memory that the weights leave. The ranks on one machine share the CPU's."""
    each, room = block_bytes(decoder, block_size), _room(decoder, neighbours)
    if num_blocks is not None and num_blocks * each > room:
        raise ValueError(
            f"num_blocks={num_blocks:,} needs {num_blocks * each / 2**30:,.1f} GiB, but there is room for "
            f"{room / 2**30:,.1f} GiB; use at most {room // each:,}"
        )
    return num_blocks or max(room // 2 // each, 1)


def _room(decoder: Decoder, neighbours: int) -> int:
    if (device := decoder.device).type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    memory = host_memory() // neighbours
    return max(memory - sum(weight.nbytes for weight in tensors_in(decoder)), memory // 8)
