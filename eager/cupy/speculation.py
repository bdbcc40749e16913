from typing import Any

from torch import Tensor

from graphswitch.ops.speculation import RULES

from .launch import launch, threads_for


def speculate_verify(logits: Tensor, sampled: Tensor, starts: Tensor, drafts: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *state, rule, window, max_candidates, one_step_stop = rest
    results = drafts.new_empty(len(drafts), drafts.shape[1] + 1), drafts.new_empty(len(drafts))
    threads = min(threads_for(logits.shape[1]), 512) if rule in ("top1", "top_p") else 32
    arguments = logits, sampled, starts, drafts, *state, RULES.index(rule), window, max_candidates, bool(one_step_stop)
    launch("speculation", "speculate_verify", (len(drafts),), threads, *results, *arguments)
    return results
