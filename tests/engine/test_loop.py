import tiny
import torch
from torch.utils._pytree import tree_map_only

import graphswitch as gs
from graphswitch.engine.batch import build_batch
from graphswitch.engine.blocks import BlockPool
from graphswitch.engine.kv_cache import KVCache
from graphswitch.engine.loop import Loop
from graphswitch.engine.request import Request, Settings
from graphswitch.engine.speculation import Verification
from graphswitch.engine.step import sample, score
from graphswitch.graphs.runner import Runner
from graphswitch.models import read_model
from graphswitch.models.decoder import Forward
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
    decoder = read_model(model)
    loop = Loop(decoder, KVCache(decoder), Runner())
    with gs.mode(mode, strict=True), torch.no_grad():
        for request in requests:
            loop.submit(request)
        while loop.running:
            loop.advance()
    assert [request.output for request in requests] == [output[:2], output[:4], output[:5], output]
    assert [r.finish for r in requests] == [Finish.LENGTH, Finish.END_TOKEN, Finish.STOP_SEQUENCE, Finish.LENGTH]


def test_the_whole_step_runs_on_the_meta_device_so_it_reads_nothing_on_the_host():
    for model in (tiny.llama(), tiny.gpt2()):
        decoder = tree_map_only(torch.Tensor, lambda weight: weight.to("meta"), read_model(model))
        cache = KVCache(decoder)
        request = Request([5, 6, 7], Settings(temperature=1, stops=((1, 2),)), blocks=cache.pool.allocate(1))
        batch = build_batch([request], [3], cache.block_size, torch.device("meta"))
        with gs.mode("reference"), torch.no_grad(), cache.locked() as layers:
            _, logits = score(Forward(decoder), layers, batch, cache.block_size, 4)
            scores, tokens, _ = sample(logits, batch)
            assert sample(logits, batch, Verification("top_p"))[2].shape == (1,)
        assert (tokens.shape, scores.shape, scores.device.type) == ((1,), (1, tiny.VOCAB), "meta")


def test_the_pool_doubles_and_frees_a_block_with_its_last_owner():
    pool = BlockPool()
    blocks = pool.allocate(3)
    assert len({*blocks, *pool.allocate(1)}) == 4
    assert pool.capacity == 6
    pool.retain(blocks[:1])
    pool.release(blocks)
    assert pool.in_use == 2
    assert blocks[0] not in pool.allocate(4)
    assert pool.capacity == 6
