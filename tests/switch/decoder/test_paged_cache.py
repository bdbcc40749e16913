import copy
import gc
import pickle

import cores
import pytest
import tiny
import torch
from sweeps import graph_is_long
from transformers import DynamicCache


def returned(model, inputs, mode="eager"):
    result = tiny.generate(model, inputs, mode, return_dict_in_generate=True, max_new_tokens=30)
    return result.sequences, tiny.cache_of(result)


@pytest.mark.parametrize("make", [tiny.llama, tiny.gpt2, lambda: tiny.model("DeepseekV3")])
@graph_is_long
def test_it_holds_stocks_keys_and_values_after_later_calls_and_without_the_model(make, mode):
    model, inputs = make(), tiny.prompts(3, 9)
    (_, cache), (_, expected) = returned(model, inputs, mode), returned(model, inputs, "stock")
    tiny.generate(model, tiny.prompts(300, 40, seed=1), mode)
    del model
    gc.collect()
    assert isinstance(cache, DynamicCache)
    assert cache.get_seq_length() == expected.get_seq_length() == 38
    for ours, theirs in zip(cache.layers, expected.layers, strict=True):
        for a, b in ((ours.keys, theirs.keys), (ours.values, theirs.values)):
            assert a.shape == b.shape
            torch.testing.assert_close(a[1], b[1], atol=5e-5, rtol=0)
            torch.testing.assert_close(a[0, :, 6:], b[0, :, 6:], atol=5e-5, rtol=0)
            assert not a[0, :, :6].any()


@pytest.mark.parametrize("keep", [lambda cache: cache, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_stock_can_continue_from_it(model, keep):
    sequences, cache = returned(model, tiny.prompts(9))
    inputs = tiny.padded(sequences.tolist())
    continued = tiny.logits(model, inputs, "stock", past_key_values=keep(cache))
    torch.testing.assert_close(continued, tiny.logits(model, inputs, "stock"), atol=5e-5, rtol=0)


def test_its_blocks_are_freed_when_it_is_read_or_dropped(model):
    pool = cores.shared(model).cache.pool
    (_, read), (_, dropped) = returned(model, tiny.prompts(9)), returned(model, tiny.prompts(9))
    assert read.get_seq_length() == 38
    assert pool.in_use == 4
    read.crop(-8)
    assert (read.get_seq_length(), pool.in_use) == (30, 3)
    assert [layer.keys.shape[2] for layer in read.layers] == [30, 30]
    assert pool.in_use == 2
    del dropped
    gc.collect()
    assert pool.in_use == 0
