"""Threads that generate on one model share steps."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch

import graphswitch as gs
from graphswitch.engine.loop import Loop
from graphswitch.engine.resources import resources_of
from graphswitch.models import read_model


class Streamer:
    def __init__(self, on_token=lambda count: None):
        self.tokens, self.on_token = [], on_token

    def put(self, tokens):
        self.tokens += tokens.flatten().tolist()
        self.on_token(len(self.tokens))

    def end(self):
        pass


@pytest.fixture
def widths(monkeypatch):
    """How many requests each step had."""
    seen, advance = [], Loop.advance
    monkeypatch.setattr(Loop, "advance", lambda loop, *args: (seen.append(len(loop.running)), advance(loop, *args)))
    return seen


def test_eight_threads_share_steps_and_each_gets_its_own_tokens(model, mode, widths):
    def call(index, meeting=None):
        inputs = tiny.prompts(3 + 5 * index)
        width = inputs["input_ids"].shape[1]
        streamer = Streamer(lambda count: meeting and count == width + 1 and meeting.wait(60))
        stop = [lambda ids, scores: torch.tensor([ids.shape[1] > width + 50])] * (index % 2)
        options = {"repetition_penalty": 1 + index / 9, "stopping_criteria": stop, "streamer": streamer}
        result = tiny.generate(model, inputs, mode, max_new_tokens=400 - index, **options)[0].tolist()
        assert streamer.tokens == result
        return result

    if mode in ("graph", "reference"):
        model.generation_config.eos_token_id = 40
    expected, meeting = list(map(call, range(8))), threading.Barrier(8)
    assert max(widths) == 1
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(8), [meeting] * 8)) == expected
    assert max(widths) >= 4
    assert resources_of(model, read_model(model)).kv_cache.pool.in_use == 0


@pytest.mark.parametrize("fault", ["streamer", "step"])
def test_one_caller_s_error_or_slowness_harms_no_other(model, fault, monkeypatch):
    def on_token(count):
        if count == 5:
            has_begun.set()
            assert has_joined.wait(60)
        if count == 6 and fault == "streamer":
            raise KeyboardInterrupt

    def failing(loop, plan):
        progress = hand_out(loop, plan)
        if len(plan) == 2 and not failures and fault == "step":
            failures.append(threading.current_thread())
            raise KeyboardInterrupt
        return progress

    def call(streamer):
        try:
            return tiny.generate(model, tiny.prompts(3), "replay", max_new_tokens=300, streamer=streamer).tolist()
        except KeyboardInterrupt:
            return None
        finally:
            has_joined.set()

    has_begun, has_joined, failures, hand_out = threading.Event(), threading.Event(), [], Loop._hand_out
    expected = tiny.generate(model, tiny.prompts(3), max_new_tokens=300).tolist()
    monkeypatch.setattr(Loop, "_hand_out", failing)
    with ThreadPoolExecutor(2) as pool:
        slow = pool.submit(call, Streamer(on_token))
        assert has_begun.wait(60)
        results = [pool.submit(call, None).result(), slow.result()]
    assert results == ([expected, None] if fault == "streamer" else [None, expected])


def test_threads_in_different_modes_do_not_share(model, widths):
    def call(mode):
        streamer = Streamer(lambda count: count == 4 and meeting.wait(60))
        with gs.mode(mode) as scope:
            model.generate(**tiny.prompts(3), max_new_tokens=20, streamer=streamer)
        return list(scope.report.kernels["linear"]) == ["definition"]

    meeting = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(call, ["eager", "reference"])) == [False, True]
    assert max(widths) == 1
