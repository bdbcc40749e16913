"""The log-probability of each of a prompt's own tokens."""

from collections.abc import Callable

from torch import Tensor

from .request import Request
from .step import ModelRunnerOutput

_ROWS = 128  # of logits at a time


def collect_prompt_logprobs(output: ModelRunnerOutput, logits_of: Callable[[Tensor], Tensor]) -> None:
    """Call it before the requests are updated."""
    start = 0
    for request, query in output.plan.items():
        if request.collected.prompt_logprobs is not None:
            _collect(request, output.forward.hidden[start : start + query], logits_of)
        start += query + len(request.drafts)


def _collect(request: Request, hidden: Tensor, logits_of: Callable[[Tensor], Tensor]) -> None:
    """Position i scores token i + 1. After a preemption, some positions come twice, and are skipped."""
    collected, computed = request.collected.prompt_logprobs, request.kv.computed
    assert collected is not None
    if len(collected) < computed:
        return
    end = min(computed + len(hidden), request.prompt_len - 1)
    for first in range(len(collected), end, _ROWS):
        last = min(first + _ROWS, end)
        logprobs = logits_of(hidden[first - computed : last - computed]).log_softmax(1)
        own = logprobs[range(last - first), request.tokens[first + 1 : last + 1]].tolist()
        values, ids = logprobs.topk(min(request.collected.prompt_alternatives, logprobs.shape[1]))
        for logprob, top_ids, top_values in zip(own, ids.tolist(), values.tolist(), strict=True):
            collected.append((logprob, dict(zip(top_ids, top_values, strict=True))))
