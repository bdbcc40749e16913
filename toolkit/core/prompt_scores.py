"""The log-probability of each of a prompt's own tokens."""

from collections.abc import Callable

from torch import Tensor

from .step import ModelRunnerOutput

_ROWS = 128  # of logits at a time


def score_prompts(output: ModelRunnerOutput, logits_of: Callable[[Tensor], Tensor]) -> None:
    """Before the requests are updated. After a preemption, some positions come twice."""
    start = 0
    for request, query in output.plan.items():
        kept, end = request.prompt_scores, min(request.computed + query, request.prompt_len - 1)
        while kept is not None and request.computed <= (first := len(kept)) < end:
            count, at = min(_ROWS, end - first), start + first - request.computed
            logprobs = logits_of(output.hidden[at : at + count]).log_softmax(1)
            own = logprobs[range(count), request.tokens[first + 1 : first + 1 + count]].tolist()
            values, ids = logprobs.topk(min(request.prompt_alternatives, logprobs.shape[1]))
            kept += zip(own, map(dict, map(zip, ids.tolist(), values.tolist())), strict=True)
        start += query + len(request.drafts)
