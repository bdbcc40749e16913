from collections import Counter

import cores
import pytest
import tiny
import torch
from torch.utils._pytree import tree_map_only

import graphswitch as gs
from graphswitch.core.core import EngineCore
from graphswitch.core.input_batch import InputBatch, Layout
from graphswitch.core.kv.block_pool import BlockPool
from graphswitch.core.request import KVState, Request, Settings
from graphswitch.core.scheduler import SchedulerConfig
from graphswitch.core.speculation import AcceptanceRule
from graphswitch.core.step import StepKind, forward_and_sample, sample
from graphswitch.models import read_model
from graphswitch.models.forward.decoder import Forward
from graphswitch.ops import Finish


def test_each_request_ends_by_its_own_settings(model, mode):
    prompt = [5, 6, 7]
    output = tiny.generate(model, tiny.padded([prompt]), "stock")[0, 3:].tolist()
    assert len(set(output[:5])) == 5
    requests = [
        Request(list(prompt), Settings(max_new_tokens=2)),
        Request(list(prompt), Settings(end_ids=(output[3],))),
        Request(list(prompt), Settings(stops=((96, 96, 96), tuple(output[3:5])))),
        Request(list(prompt), Settings(max_new_tokens=8, stops=((7, output[0]),))),
    ]
    with gs.mode(mode, strict=True):
        cores.run(read_model(model), requests)
    assert [request.output for request in requests] == [output[:2], output[:4], output[:5], output]
    assert [r.finish for r in requests] == [Finish.LENGTH, Finish.END_TOKEN, Finish.STOP_SEQUENCE, Finish.LENGTH]


def test_the_whole_step_runs_on_the_meta_device_so_it_reads_nothing_on_the_host():
    for model in (tiny.llama(), tiny.gpt2()):
        decoder = tree_map_only(torch.Tensor, lambda weight: weight.to("meta"), read_model(model))
        cache = cores.cache_for(decoder)
        request = Request(
            [5, 6, 7], Settings(temperature=1, stops=((1, 2),)), kv=KVState(blocks=cache.pool.allocate(1))
        )
        request.revise()
        batch = InputBatch(Layout.of([request]), torch.device("meta"), cache).load({request: 3}, 1)
        with gs.mode("reference"), torch.no_grad(), cache.locked() as layers:
            (_, logits), (scores, tokens, _) = forward_and_sample(
                batch, StepKind(rows=1, tokens=4), cache.block_size, Forward(decoder), layers
            )
            assert sample(logits, batch, AcceptanceRule("top_p"))[2].shape == (1,)
        assert (tokens.shape, scores.shape, scores.device.type) == ((1,), (1, tiny.VOCAB), "meta")


def test_the_pool_doubles_while_it_is_small_and_frees_a_block_with_its_last_owner():
    sizes = []
    pool = BlockPool(sizes.append)
    pool.soft_limit = 100
    blocks = pool.allocate(3)
    assert len({*blocks, *pool.allocate(1)}) == 4
    pool.retain(blocks[:1])
    pool.release(blocks)
    assert pool.in_use == 2
    assert blocks[0] not in pool.allocate(4)
    assert sizes == [3, 6]


@pytest.mark.parametrize("mode", ["eager", "replay"])
def test_the_batch_is_updated_in_place_while_rows_join_and_leave(model, mode, monkeypatch):
    def counted(name):
        original = getattr(InputBatch, name)
        monkeypatch.setattr(InputBatch, name, lambda *args: calls.update([name]) or original(*args))

    decoder, calls, steps = read_model(model), Counter(), 64
    requests = [Request(row, Settings(3 + i % 7 * 5, 0.8), i) for i, row in enumerate(tiny.ids(*range(1, 41)))]
    alone = [Request(list(request.tokens), request.settings, request.seed) for request in requests]
    for name in ("__init__", "_write_settings", "_write_state"):
        counted(name)
    with gs.mode(mode, strict=True):
        core = cores.add(EngineCore(cores.cache_for(decoder), SchedulerConfig(max_batch_size=6)), decoder, requests)
        for _ in range(steps):
            cores.step(core)
        joined, left = sum(bool(r.output) for r in requests), sum(bool(r.finish) for r in requests)
        assert left > 12 and len(core.scheduler.waiting) > 0
        assert (calls["__init__"], calls["_write_settings"]) == (1, joined)
        assert calls["_write_state"] <= 2 * joined  # a row is written once more when it gets another block
        for request, twin in zip(requests[:joined], alone, strict=False):
            assert torch.equal(
                torch.stack(request.collected.logits), cores.run(decoder, [twin])[0][: len(request.collected.logits)]
            )


def test_a_request_that_makes_a_shared_step_fail_ends_alone(model, monkeypatch):
    def picky(ids, *_):
        if 96 in ids:
            raise ZeroDivisionError
        return NotImplemented

    params = gs.SamplingParams(9, banned_token_ids=[96], logprobs=True)
    expected = [tiny.alone(model, [id_], params) for id_ in (5, 6)]
    monkeypatch.setattr(gs.ops.embedding, "kernels", gs.ops.embedding.kernels)
    gs.ops.embedding.kernel(picky)
    with gs.Engine(model, tiny.tokenizer()) as engine:
        streams = engine.stream_group([[5], [96], [6]], [params])
        jobs = [stream.job for stream in streams]
        with pytest.raises(ZeroDivisionError):
            jobs[1].result()
        assert [jobs[0].result(), jobs[2].result()] == expected
        assert engine.stats.blocks_in_use == 0
