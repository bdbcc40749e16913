"""Keeps one caller's many or long requests from holding up another caller's. Requests of one `caller` stay in order."""

from collections import Counter
from collections.abc import Iterable, Sequence

from .request import Request


def first_of_each_caller(waiting: Iterable[Request]) -> list[Request]:
    firsts: dict[int, Request] = {}
    for request in waiting:
        firsts.setdefault(request.options.caller, request)
    return list(firsts.values())


def is_far_shorter(request: Request, running: Sequence[Request]) -> bool:
    """Whether it has under half of the prompt tokens that other callers' requests still have to read."""
    others = (other for other in prefilling(running) if other.options.caller != request.options.caller)
    return 2 * len(request.tokens) < sum(other.pending for other in others)


def one_to_yield(request: Request, running: Sequence[Request]) -> Request | None:
    """The newest request of the caller that has the most places, if it would still have as many as this one's."""
    places = Counter(other.options.caller for other in running)
    [(caller, most)] = places.most_common(1)
    if most < places[request.options.caller] + 2:
        return None
    return next(other for other in reversed(running) if other.options.caller == caller)


def prefill_shares(runnable: Sequence[Request], budget: int) -> dict[Request, int]:
    """The tokens that far shorter prompts get ahead of the oldest caller's: up to half the budget, shortest first."""
    prompts, shares, left = prefilling(runnable), {}, budget // 2
    others = [request for request in prompts if request.options.caller != prompts[0].options.caller]
    backlog = sum(request.pending for request in prompts)
    for request in sorted(others, key=lambda request: request.pending):
        if left > 0 and 3 * request.pending < backlog:
            shares[request] = min(request.pending, left)
            left -= shares[request]
    return shares


def prefilling(requests: Sequence[Request]) -> list[Request]:
    return [request for request in requests if request.is_runnable and not request.is_decoding]
