"""Captured decode steps: padding, moving memory, and what the caller is left holding."""

import gc
import weakref

import cores
import pytest
import tiny
import torch

import graphswitch as gs
from graphswitch.core.core import EngineCore
from graphswitch.core.request import KVState, Request, Settings
from graphswitch.graphs import runner
from graphswitch.models import read_model
from graphswitch.models.forward import decoder as decoder_module


@pytest.fixture(params=["replay", "graph"])
def mode(request):
    return request.param


def assert_as_eager(model, inputs, mode, **options):
    """Bit for bit in `replay`. Returns how many steps were captured."""
    with gs.mode() as scope:
        logits = tiny.logits(model, inputs, mode, **options)
    expected = tiny.logits(model, inputs, "eager", **options)
    torch.testing.assert_close(logits, expected, **({"rtol": 0, "atol": 0} if mode == "replay" else {}))
    return scope.report.captures


def test_padding_rows_never_touch_live_blocks(model, mode):
    decoder = read_model(model)
    cache = cores.cache_for(decoder, 4)
    blocks = sorted(cache.pool.allocate(1024))
    with cache.locked() as layers:
        assert len(layers[0][0]) == len(blocks)
    requests = [
        Request([5, 6], Settings(), kv=KVState(blocks=[block])) for block in (blocks[0], blocks[500], blocks[-1])
    ]
    with gs.mode(mode, strict=True) as scope:
        for tensor in (tensor for layer in layers for tensor in layer):
            tensor.fill_(7)
        cores.step(core := cores.add(EngineCore(cache), decoder, requests))
        for slot in (2, 3):  # the step is recorded, then replayed
            before = [values.clone() for _, values in layers]
            cores.step(core)
            for old, (_, values) in zip(before, layers, strict=True):
                changed = (old != values).any(3).any(1).nonzero().tolist()
                assert changed == [[request.kv.blocks[0], slot] for request in requests]
    assert (runner.padded_rows(len(requests)), scope.report.captures) == (4, 1)


@pytest.mark.parametrize("length", [1, 5, 8])
def test_nan_in_free_blocks_changes_nothing(model, mode, length):
    inputs = tiny.prompts(length, 1, 2)
    clean = tiny.logits(model, inputs, mode)
    with cores.shared(model).cache.locked() as layers:
        for keys, values in layers:
            keys.fill_(torch.nan)
            values.fill_(torch.nan)
    assert torch.equal(tiny.logits(model, inputs, mode), clean)


def grow_the_cache(model):
    pool = cores.shared(model).cache.pool
    pool.release(pool.allocate(1000))


@pytest.mark.parametrize(
    "move",
    [
        grow_the_cache,
        lambda model: model.half().float(),
        lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data * 2),
        lambda model: setattr(model.model.norm, "variance_epsilon", 0.5),
    ],
    ids=["cache", "converted", "one weight", "epsilon"],
)
def test_no_step_is_replayed_once_something_has_moved(model, mode, move):
    inputs = tiny.prompts(5)
    assert [assert_as_eager(model, inputs, mode) for _ in range(2)] == [1, 0]
    kept = [weight.data for weight in model.parameters()]  # so that a new weight cannot land on an old address
    move(model)
    assert [assert_as_eager(model, inputs, mode) for _ in range(2)] == [1, 0]
    del kept


def test_half_between_calls(model):
    inputs = tiny.prompts(5)
    for convert in (model.float, model.half, model.float):
        assert assert_as_eager(convert(), inputs, "replay") == 1


@pytest.mark.parametrize("change", [lambda model, cache: grow_the_cache(model), lambda model, cache: cache.reset()])
def test_no_old_address_is_replayed_after_the_cache_grows_or_is_reset_and_the_model_is_halved(model, mode, change):
    inputs = tiny.prompts(5)
    change(model, tiny.cache_of(tiny.generate(model, inputs, mode, return_dict_in_generate=True)))
    old = [weight.data for weight in model.parameters()]
    model.half()
    for weight in old:  # which a stale step would read
        weight.fill_(torch.nan)
    with gs.mode() as scope:
        logits = tiny.logits(model, inputs, mode)
    assert scope.report.captures == 1
    assert torch.equal(logits, tiny.logits(tiny.llama().half(), inputs, mode))


def test_a_weight_changed_in_place_needs_no_new_capture(model, mode):
    assert_as_eager(model, tiny.prompts(5), mode)
    model.model.norm.weight.data += 1
    assert assert_as_eager(model, tiny.prompts(5), mode) == 0


@pytest.mark.parametrize("move", [grow_the_cache, lambda model: model.half().float()], ids=["cache", "weights"])
def test_memory_may_move_in_the_middle_of_a_call(mode, move):
    def run(mode):
        model = tiny.llama()

        def criterion(input_ids, scores):
            if input_ids.shape[1] == 9:
                move(model)
            return torch.tensor([False])

        return tiny.logits(model, tiny.prompts(5), mode, stopping_criteria=[criterion])

    torch.testing.assert_close(run(mode), run("eager"))


def test_what_a_caller_keeps_is_not_overwritten(model, mode):
    def run(mode):
        seen = []
        options = {"output_logits": True, "output_scores": True, "return_dict_in_generate": True}
        result = tiny.generate(model, tiny.prompts(5, 3, 4), mode, logits_processor=[keeping(seen)], **options)
        return result.sequences, result.logits, result.scores, seen

    def keeping(seen):
        return lambda input_ids, scores: seen.append(scores) or scores

    torch.testing.assert_close(run(mode), run("eager"))


def test_a_processor_runs_between_replays_of_the_plain_step(model, mode):
    options = {"logits_processor": [lambda input_ids, scores: scores.roll(input_ids.shape[1], 1)]}
    assert assert_as_eager(model, tiny.prompts(5, 3, 4), mode, **options) == 1


def test_a_python_kernel_runs_at_every_step(model, mode, monkeypatch):
    op, calls = gs.ops.last_tokens, []
    monkeypatch.setattr(op, "kernels", op.kernels)
    assert_as_eager(model, tiny.prompts(5), mode)

    @op.kernel
    def negated(x, query_starts):
        calls.append(int(query_starts[-1]))
        return -x[query_starts[1:] - 1]

    assert assert_as_eager(model, tiny.prompts(5), mode) == 1
    assert calls == [5, *[1] * 7] * 2


def test_generated_code_never_reads_a_result_of_the_wrong_shape(model, monkeypatch):
    monkeypatch.setattr(gs.ops.linear, "kernels", gs.ops.linear.kernels)
    gs.ops.linear.kernel(name="short")(lambda x, weights, float32: x[:, :1])
    with pytest.raises(RuntimeError, match="a kernel of linear returned another shape"):
        tiny.generate(model, tiny.prompts(5), "graph")


def test_a_stray_torch_call_in_the_step_is_captured_too(model, monkeypatch):
    normalise = decoder_module.normalise
    monkeypatch.setattr(decoder_module, "normalise", lambda *args: normalise(*args) * 2)
    expected = tiny.generate(model, tiny.prompts(5))
    with gs.mode("replay", strict=True) as scope:
        assert torch.equal(model.generate(**tiny.prompts(5), max_new_tokens=8), expected)
    assert scope.report.captures == 1 and "map_elements" in scope.report.kernels


def test_recordings_are_freed_with_the_model(mode):
    model = tiny.llama()
    tiny.generate(model, tiny.prompts(5), mode)
    (bucket,) = cores.shared(model).runner.buckets._idle
    assert bucket.captures
    watched = [weakref.ref(bucket), *(weakref.ref(weight.untyped_storage()) for weight in model.parameters())]
    del model, bucket
    gc.collect()
    assert [ref() for ref in watched] == [None] * len(watched)


def test_a_recorded_step_is_one_native_call_with_inductor_s_kernels_in_it(model, mode):
    assert_as_eager(model, tiny.prompts(5), mode)
    (bucket,) = cores.shared(model).runner.buckets._idle
    (recording,) = (capture.recording for capture in bucket.captures.values())
    assert len(recording._pieces) == 1
    assert any(kernel == "inductor" for _, kernel in recording.calls) == (mode == "graph")
