"""An engine's options, checked, with the defaults that come from the environment and the machine."""

from typing import Any

import torch

from graphswitch.choices import PACKED, flag_from_environment
from graphswitch.core.kv.kv_cache import block_bytes
from graphswitch.core.kv.storage import host_memory
from graphswitch.core.scheduler import SchedulerConfig
from graphswitch.core.speculation import MAX_DRAFTS, AcceptanceRule
from graphswitch.core.step_sizes import is_async_device
from graphswitch.models.protocol import Model
from graphswitch.ops.runtime.scope import Quantisation, Scope
from graphswitch.ops.speculation import RULES

from . import checks
from .config import EngineConfig, ModeConfig


def is_draft_model(speculate: Any) -> bool:
    return speculate is not None and speculate is not False and speculate not in ("self", "ngram")


def checked_config(
    *,
    max_batch_size: int,
    max_prefill_tokens: int | None,
    block_size: int,
    num_blocks: int | None,
    prefix_cache: bool,
    draft_tokens: int,
    speculate: Any,
    rule: AcceptanceRule,
) -> EngineConfig:
    """Unless `num_blocks` is given, it is 0 until `fitted_config` has seen the model."""
    max_batch_size = checks.integer("max_batch_size", max_batch_size, 1)
    chunk = 0 if max_prefill_tokens is None else checks.integer("max_prefill_tokens", max_prefill_tokens, 1)
    draft_tokens = checks.integer("draft_tokens", draft_tokens, 1, MAX_DRAFTS)
    return EngineConfig(
        scheduler=SchedulerConfig(max_batch_size, chunk),
        prefix_cache=checks.flag("prefix_cache", prefix_cache),
        block_size=checks.integer("block_size", block_size, 1, 4096),
        num_blocks=0 if num_blocks is None else checks.integer("num_blocks", num_blocks, 1, 2**24),
        reserves_all=num_blocks is not None,
        speculate="model" if is_draft_model(speculate) else speculate,
        draft_tokens=draft_tokens,
        rule=rule,
    )


def acceptance_rule(rule: str | None, window: int, candidates: int, one_step_stop: bool | None) -> AcceptanceRule:
    """An argument beats FastDeploy's variables."""
    if rule is None:
        target = flag_from_environment("SPECULATE_VERIFY_USE_TARGET_SAMPLING")
        top1 = flag_from_environment("SPECULATE_VERIFY_USE_TOPK")
        if top1 and not target:
            rule = "top1"
        elif target is False:
            rule = "top_p"
        else:
            rule = "target"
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


def captures_at_start(model: Model, mode: ModeConfig) -> bool:
    return mode.traits.captures and model.spec.is_built_in and is_async_device(model.spec.device)


def fitted_config(config: EngineConfig, model: Model, mode: ModeConfig, ranks_on_machine: int) -> EngineConfig:
    """With the cache's size. By default that is half of the memory that the weights leave."""
    each, room = block_bytes(model.spec, config.block_size), _room(model, ranks_on_machine)
    if config.num_blocks * each > room:
        raise ValueError(
            f"num_blocks={config.num_blocks:,} needs {config.num_blocks * each / 2**30:,.1f} GiB, but there is room "
            f"for {room / 2**30:,.1f} GiB; use at most {room // each:,}"
        )
    return config._replace(
        num_blocks=config.num_blocks or max(room // 2 // each, 1),
        reserves_all=config.reserves_all or captures_at_start(model, mode),  # growth would drop the captures
    )


def _room(model: Model, ranks_on_machine: int) -> int:
    if (device := model.spec.device).type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    memory = host_memory() // ranks_on_machine
    return max(memory - model.weight_bytes, memory // 8)
