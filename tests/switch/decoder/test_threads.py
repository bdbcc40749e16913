"""Threads that generate on one model share steps."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise

import cores
import pytest
import tiny
import torch

import graphswitch as gs
from graphswitch.core import core, sharing
from graphswitch.core.model_runner import ModelRunner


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
    seen, execute = [], ModelRunner.execute
    monkeypatch.setattr(ModelRunner, "execute", lambda *args: seen.append(len(args[1])) or execute(*args))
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
    assert cores.shared(model).cache.pool.in_use == 0


@pytest.mark.parametrize("fault", ["streamer", "step"])
def test_one_caller_s_error_or_slowness_harms_no_other(model, fault, monkeypatch):
    def on_token(count):
        if count == 5:
            has_begun.set()
            assert has_joined.wait(60)
        if count == 6 and fault == "streamer":
            raise KeyboardInterrupt

    def failing(output):
        hand_out(output)
        if has_begun.is_set() and not failures and fault == "step":
            failures.append(threading.current_thread())
            raise KeyboardInterrupt

    def call(streamer):
        try:
            return tiny.generate(model, tiny.prompts(3), "replay", max_new_tokens=300, streamer=streamer).tolist()
        except KeyboardInterrupt:
            return None
        finally:
            has_joined.set()

    has_begun, has_joined, failures, hand_out = threading.Event(), threading.Event(), [], core.update_requests
    expected = tiny.generate(model, tiny.prompts(3), max_new_tokens=300).tolist()
    monkeypatch.setattr(core, "update_requests", failing)
    with ThreadPoolExecutor(2) as pool:
        slow = pool.submit(call, Streamer(on_token))
        assert has_begun.wait(60)
        results = [pool.submit(call, None).result(), slow.result()]
    assert results == ([expected, None] if fault == "streamer" else [None, expected])


def test_a_leader_whose_own_code_is_slow_lets_another_thread_step(model, monkeypatch):
    def slow(ids, scores):
        has_begun.set()
        callers.append(len(cores.shared(model).clients))
        return torch.tensor([callers[-2:] == [2, 2] and is_done.wait(30)])

    monkeypatch.setattr(sharing, "_LINGER", 0)  # any code counts as slow
    monkeypatch.setattr(sharing, "_PATIENCE", 600)
    has_begun, is_done, callers = threading.Event(), threading.Event(), []
    model = tiny.llama(max_position_embeddings=10**6)
    with ThreadPoolExecutor(1) as pool:
        leader = pool.submit(tiny.generate, model, tiny.prompts(3), max_new_tokens=10**5, stopping_criteria=[slow])
        assert has_begun.wait(60)
        tiny.generate(model, tiny.prompts(3), max_new_tokens=2000)
        is_done.set()
        leader.result()
    assert callers.count(2) == 2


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


@pytest.mark.parametrize(
    "options",
    [
        {"logits_processor": [lambda ids, scores: scores.roll(ids.shape[1], 1)]},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_model": tiny.llama(seed=1)},
        {"return_dict_in_generate": True, "output_scores": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_calls_with_processors_drafts_or_a_returned_dict_share_steps(model, options, monkeypatch):
    def call(index, meeting=None):
        puts = count()
        streamer = Streamer(lambda _: meeting and next(puts) == 1 and meeting.wait(60))
        own = options if index else {}
        result = tiny.generate(model, tiny.prompts(3 + index), "replay", max_new_tokens=150, streamer=streamer, **own)
        return result if isinstance(result, torch.Tensor) else (result.sequences, result.scores)

    expected, callers, execute = list(map(call, range(4))), [], ModelRunner.execute
    monkeypatch.setattr(ModelRunner, "execute", lambda *args: callers.append(len(args[1])) or execute(*args))
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(call, range(4), [threading.Barrier(4)] * 4)), expected, rtol=0, atol=0)
    assert max(callers) == 4


def test_a_processor_runs_in_its_caller_s_thread_and_its_error_is_that_caller_s_alone(model):
    def call(fails):
        def process(ids, scores):
            assert threading.current_thread() is own
            if ids.shape[1] == 4:
                meeting.wait(60)
            return scores[0] if fails and ids.shape[1] == 9 else scores

        own = threading.current_thread()
        return tiny.generate(model, tiny.prompts(3), max_new_tokens=50, logits_processor=[process])

    meeting = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        good, bad = pool.submit(call, False), pool.submit(call, True)
    with pytest.raises(ValueError, match=r"must return scores \[1, vocab\], not \[97\]"):
        bad.result()
    assert torch.equal(good.result(), tiny.generate(model, tiny.prompts(3), max_new_tokens=50))


@pytest.mark.parametrize("is_direct", [False, True])
def test_a_decoding_thread_gets_a_token_between_the_chunks_of_another_s_long_prompt(model, is_direct, monkeypatch):
    def spy(runner, loaded, work):
        log.append("chunk")
        return run(runner, loaded, work)

    def stop(ids, scores):
        log.append("token")
        has_begun.set()
        return torch.tensor([is_over.is_set()])

    log, run, has_begun, is_over = [], ModelRunner.run, threading.Event(), threading.Event()
    model, long = tiny.llama(hidden_size=256, max_position_embeddings=10**6), tiny.prompts(8192)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tiny.generate, model, tiny.prompts(3), "replay", max_new_tokens=10**5, stopping_criteria=[stop])
        assert has_begun.wait(60)
        monkeypatch.setattr(ModelRunner, "run", spy)
        with gs.mode("replay", strict=True), torch.no_grad():
            model(**long, logits_to_keep=1) if is_direct else model.generate(**long, max_new_tokens=1)
        is_over.set()
    assert log.count("chunk") >= 16
    assert list(pairwise(log)).count(("chunk", "token")) >= 12
