"""One caller's many or long requests do not hold up another's, and nobody's tokens change."""

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from graphswitch.core.core import EngineCore
from graphswitch.core.kv.kv_cache import KVCache
from graphswitch.core.request import Request, RequestOptions, Settings
from graphswitch.core.scheduler import SchedulerConfig
from graphswitch.models.borrowing import load
from graphswitch.switch.scopes import new_scope


def run(model, arrivals, blocks=256, is_fair=True):
    """`arrivals` are (step, caller, prompt length, new tokens). Returns each one's last step and output."""
    loaded = load(model)
    core, scope = (
        EngineCore(KVCache(loaded.spec, 4, blocks), SchedulerConfig(4, 16)),
        new_scope("eager", True, False),
    )
    requests = [
        Request(
            tiny.ids(length, seed=index)[0], Settings(new), options=RequestOptions(caller=caller if is_fair else 0)
        ).bind(loaded, scope)
        for index, (_, caller, length, new) in enumerate(arrivals)
    ]
    ends = {}
    for step in range(2000):
        for request, (at, *_) in zip(requests, arrivals, strict=True):
            if at == step:
                core.add([request], prefix_cache=True)
        ends |= {request: step for request in core.step() if request.finish}
        if len(ends) == len(requests):
            core.abort(requests)
            assert core.cache.pool.in_use == 0
            return [ends[request] for request in requests], [request.output for request in requests]
    raise AssertionError("some requests never end")


@pytest.mark.parametrize(
    ("hog", "blocks"),
    [([(0, 1, 4, 60)] * 8, 256), ([(0, 1, 600, 2)], 256), ([(0, 1, 40, 60)] * 3, 32)],
    ids=["places", "a long prompt", "blocks"],
)
def test_a_small_request_ends_soon_behind_another_caller_s_large_one(model, hog, blocks):
    arrivals = [*hog, (10, 2, 30 if blocks == 32 else 6, 2)]
    (ends, outputs), (in_order, expected) = run(model, arrivals, blocks), run(model, arrivals, blocks, is_fair=False)
    assert ends[-1] <= 15 < 30 < in_order[-1] and outputs == expected


@pytest.mark.parametrize("name", ["Llama", "Mistral", "Lfm2"])
def test_any_mix_of_callers_ends_with_the_same_tokens(name, share):
    model = tiny.model(name)

    @settings(max_examples=share(100))
    @given(
        st.lists(
            st.tuples(st.integers(0, 12), st.integers(1, 3), st.integers(1, 70), st.integers(1, 12)),
            min_size=2,
            max_size=10,
        )
    )
    def check(arrivals):
        assert run(model, arrivals, 24)[1] == run(model, arrivals, is_fair=False)[1]

    check()
