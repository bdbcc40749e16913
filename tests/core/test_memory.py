"""What is kept between calls has one limit, and running out of memory ends one call."""

import gc
import threading
import time
from types import SimpleNamespace

import cores
import memory
import pytest
import tiny
import torch

import graphswitch as gs
from graphswitch import ops
from graphswitch.core.kv import storage
from graphswitch.graphs import idle
from graphswitch.graphs.memory import mmap_empty

MIB = 2**20


@pytest.fixture(autouse=True)
def nothing_kept():
    gc.collect()
    gs.free_memory()
    yield
    gs.set_idle_limit(None)


def wide():
    """A block of its cache takes 128 KiB."""
    return tiny.llama(head_dim=128)


def reused(model, prompt):
    with gs.mode() as scope:
        tiny.generate(model, tiny.padded([prompt]), "replay", max_new_tokens=2)
    return scope.report.reused_tokens


def test_the_newest_prefixes_stay_within_the_limit_and_keep_their_bits():
    model, prompts = wide(), tiny.ids(*[330] * 30)
    gs.set_idle_limit(64 * MIB)
    assert [reused(model, prompt) for prompt in prompts] == [0] * 30
    assert 32 * MIB < gs.idle_memory() <= 64 * MIB
    gs.set_idle_limit(8 * MIB)
    assert gs.idle_memory() <= 8 * MIB
    with gs.mode() as scope:
        logits = tiny.logits(model, tiny.padded(prompts[-2:-1]))
    assert (scope.report.reused_tokens, reused(model, prompts[0])) == (320, 0)
    assert torch.equal(logits, tiny.logits(wide(), tiny.padded(prompts[-2:-1])))


@pytest.mark.parametrize("way", ["generate", "direct call", "dropped cache", "engine"])
def test_a_large_call_gives_its_cache_back(way):
    model, inputs = wide(), tiny.prompts(*[250] * 96)
    gs.set_idle_limit(16 * MIB)
    tiny.generate(model, tiny.prompts(600))
    engine, before = gs.Engine(model, max_batch_size=96), memory.resident_megabytes()
    if way == "engine":
        engine.generate(inputs["input_ids"], gs.SamplingParams(60))
    elif way == "direct call":
        with gs.mode(strict=True), torch.no_grad():
            model(**inputs, use_cache=False, logits_to_keep=1)
    else:
        result = tiny.generate(model, inputs, max_new_tokens=2, return_dict_in_generate=way == "dropped cache")
        assert way == "generate" or memory.resident_megabytes() > before + 64
        del result
    for thread in threading.enumerate():
        if thread.name == "graphswitch trim":
            thread.join()
    assert gs.idle_memory() <= 16 * MIB
    assert memory.resident_megabytes() < before + 24


def test_recordings_share_their_large_outputs_and_stay_within_the_limit():
    model, before = tiny.llama(vocab_size=151_936, hidden_size=16), memory.resident_megabytes()
    gs.set_idle_limit(128 * MIB)
    for rows in (1, 2, 4, 8, 12, 16, 24, 32, 48, 48):  # the cache last moves in the first round of 48
        for length in (5, 130):
            tiny.generate(model, tiny.prompts(*[length] * rows), "replay", max_new_tokens=2)
            assert gs.idle_memory() <= 128 * MIB
    assert memory.resident_megabytes() < before + 128 + 24
    with gs.mode() as scope:
        for length in (5, 130):
            tiny.generate(model, tiny.prompts(*[length] * 48), "replay", max_new_tokens=2)
    assert scope.report.captures == 0


def test_models_engines_and_captured_functions_share_one_limit_and_one_call_frees_all():
    first, second, prompts = wide(), wide(), tiny.ids(*[330] * 8)
    engine, captured = gs.Engine(wide(), mode="replay"), gs.capture(lambda x: ops.activation(x, "relu"))
    gs.set_idle_limit(24 * MIB)
    for prompt in prompts:
        reused(first, prompt), reused(second, prompt), engine.generate([prompt], gs.SamplingParams(2))
        with gs.mode("replay"):
            captured(torch.ones(len(prompt), 8))
    assert 12 * MIB < gs.idle_memory() <= 24 * MIB
    assert reused(first, prompts[-1]) == reused(second, prompts[-1]) == 320
    held = tiny.generate(first, tiny.prompts(40), return_dict_in_generate=True)
    expected = tiny.cache_of(tiny.generate(first, tiny.prompts(40), "stock", return_dict_in_generate=True))
    gs.free_memory()
    torch.testing.assert_close(tiny.cache_of(held).layers[1].keys, expected.layers[1].keys, atol=1e-4, rtol=0)
    del held
    gs.free_memory()
    assert (gs.idle_memory(), cores.shared(first).cache.pool.capacity) == (0, 0)
    assert reused(second, prompts[-1]) == 0


def test_with_a_limit_of_zero_and_with_memory_freed_in_mid_call_answers_stay_the_same(model):
    expected = tiny.logits(model, tiny.prompts(70, 5), "replay", max_new_tokens=40)
    gs.set_idle_limit(0)
    freeing = [lambda ids, scores: gs.free_memory() or scores]
    for options in ({}, {"logits_processor": freeing}):
        assert torch.equal(tiny.logits(model, tiny.prompts(70, 5), "replay", max_new_tokens=40, **options), expected)
    tiny.generate(model, tiny.prompts(70), "replay")
    assert gs.idle_memory() == 0


def test_what_a_warm_up_or_num_blocks_reserves_is_outside_the_limit():
    model = wide()
    gs.set_idle_limit(8 * MIB)
    gs.warm_up(model, "replay", max_batch_size=4, max_length=2000)
    engine = gs.Engine(model, num_blocks=300)
    with gs.mode() as scope:
        for _ in range(2):
            tiny.generate(model, tiny.prompts(1900, 1900, 1900), "replay")
            engine.generate(tiny.ids(*[900] * 10), gs.SamplingParams(2))
    assert (scope.report.captures, engine.stats.reused_tokens) == (0, 8960)


def test_the_limit_is_checked_and_by_default_follows_the_weights(model):
    for bad in (-1, 1.5, "1GB", True):
        with pytest.raises((TypeError, ValueError), match="the limit must be"):
            gs.set_idle_limit(bad)
    assert idle.limit() == 512 * MIB
    cores.shared(model).weight_bytes = 2**34
    assert idle.limit() >= 2**32


def test_under_a_cap_on_address_space_only_the_large_call_fails(python):
    script = """
        import re, resource, threading, tiny, torch

        model, small, results = tiny.llama(head_dim=128), tiny.prompts(8), []
        torch.set_num_threads(1)
        expected, has_begun, has_failed = tiny.generate(model, small, max_new_tokens=200), *map(
            lambda _: threading.Event(), range(2)
        )

        def wait(ids, scores):
            if ids.shape[1] in (20, 150):
                has_begun.set() if ids.shape[1] == 20 else has_failed.wait()
            return torch.tensor([False])

        def decode():
            results.append(tiny.generate(model, small, max_new_tokens=200, stopping_criteria=[wait]))

        large = {"input_ids": torch.randint(3, 97, (512, 2048))}
        (thread := threading.Thread(target=decode)).start()
        has_begun.wait()
        mapped = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**30, resource.RLIM_INFINITY))
        try:
            tiny.generate(model, large)
        except MemoryError as error:
            print(error)
        has_failed.set()
        thread.join()
        print(torch.equal(results[0], expected), torch.equal(tiny.generate(model, small), expected[:, :16]))
    """
    refusal, verdicts = python(script).splitlines()
    assert (refusal, verdicts) == (
        "there is no room on cpu for a cache of 4.0 GiB; use fewer or shorter rows",
        "True True",
    )


def test_when_the_cache_cannot_grow_in_mid_decode_the_call_that_needs_the_most_fails(model, monkeypatch):
    def small():
        results.append(tiny.generate(model, tiny.prompts(3), max_new_tokens=900, stopping_criteria=[pace]))

    def pace(ids, scores):
        has_begun.set()
        time.sleep(0)
        return torch.tensor([False])

    results, has_begun = [], threading.Event()
    expected = tiny.generate(model, tiny.prompts(3), max_new_tokens=900)
    monkeypatch.setattr("graphswitch.core.kv.storage.host_memory", lambda: 128 * cores.shared(model).cache.block_bytes)
    (thread := threading.Thread(target=small)).start()
    assert has_begun.wait(60)
    with pytest.raises(MemoryError, match="no room"):
        tiny.generate(model, tiny.prompts(*[30] * 60), max_new_tokens=200)
    thread.join()
    assert torch.equal(results[0], expected)
    assert cores.shared(model).cache.pool.in_use == 0


def test_after_a_gpu_has_run_out_in_mid_growth_a_small_call_works_and_the_grown_layers_are_given_back(model):
    def empty(*shape, dtype, device):
        if shape[0] > 200 and next(allowed, None) is None:
            raise torch.OutOfMemoryError
        return torch.zeros(shape, dtype=dtype)

    expected, allowed = tiny.generate(model, tiny.prompts(3)), iter(range(2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("graphswitch.graphs.memory.torch", SimpleNamespace(**vars(torch) | {"empty": empty}))
        patch.setattr(storage, "mmap_empty", lambda shape, dtype, _: mmap_empty(shape, dtype, torch.device("cuda")))
        with pytest.raises(MemoryError, match="no room"):
            tiny.generate(model, tiny.prompts(*[500] * 20))
        assert torch.equal(tiny.generate(model, tiny.prompts(3)), expected)
    with cores.shared(model).cache.locked() as layers:
        assert max(len(tensor) for layer in layers for tensor in layer) <= 200
