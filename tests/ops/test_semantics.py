"""Worked examples. The properties show that kernels match the definitions; these show that both are right."""

import pytest
import torch
import transformers as hf
from torch import tensor
from torch.nn import functional

import graphswitch as gs
from graphswitch import ops


@pytest.fixture(autouse=True)
def in_each_mode(mode):
    with gs.mode(mode, strict=True):
        yield


def penalised(logits, prompt, output, repetition=1.0, frequency=0.0, presence=0.0, bans=((-1, 0),)):
    history = tensor([prompt + output + [3]])  # the last column is past the row's length
    lengths = tensor([len(prompt + output)]), tensor([len(prompt)])
    settings = [tensor([value]) for value in (repetition, frequency, presence)]
    return ops.apply_penalties(tensor([logits]), history, *lengths, *settings, *tensor([bans]).unbind(2))


def filtered(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    settings = (temperature, top_k, top_p, min_p)
    return ops.filter_logits(logits, *(tensor([value]).expand(len(logits)) for value in settings))


def drawn(scores, seeds=None, positions=None):
    zeros = torch.zeros(len(scores), dtype=torch.long)
    seeds, positions = (zeros if x is None else x for x in (seeds, positions))
    return ops.sample_tokens(scores, torch.ones(len(scores)), seeds, positions)


def test_packing_and_last_token_selection():
    history, tables = tensor([[11, 12, 0, 0], [0, 0, 0, 0], [30, 31, 32, 33]]), tensor([[4, -1], [-1, -1], [7, 1]])
    ids, positions, slots, starts, lens = ops.pack_tokens(history, tensor([0, 0, 1]), tensor([2, 0, 3]), tables, 2, 6)
    assert starts.tolist() == [0, 2, 2, 5]
    assert ids.tolist() == [11, 12, 31, 32, 33, 0]
    assert positions.tolist() == [0, 1, 1, 2, 3, 0]
    assert slots.tolist() == [8, 9, 15, 2, 3, -1]
    assert lens.tolist() == [2, 0, 4]
    assert ops.last_tokens(ids[:, None].float(), starts).tolist() == [[12], [0], [33]]


def test_penalties_then_temperature():
    logits = penalised([2.0, -2, 1, 3], [], [0, 0, 1], repetition=2.0, frequency=0.5, presence=0.25)
    assert filtered(logits, temperature=0.5).tolist() == [[-0.5, -9.5, 2, 6]]


def test_only_repetition_counts_the_prompt():
    logits = penalised([3.0, -3, 2], [0, 0, 1], [], repetition=2.0, frequency=9.0, presence=9.0)
    assert logits.tolist() == [[1.5, -6, 2]]


def test_a_ban_lasts_until_the_output_is_long_enough():
    assert penalised([1.0, 1, 1], [2, 2], [2], bans=((0, 1), (1, 2))).tolist() == [[1, -torch.inf, 1]]


@pytest.mark.parametrize("setting", [{"temperature": 1e-8}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1.0}])
def test_extreme_settings_pick_the_best_token(setting):
    logits = tensor([[30, 29, -100]], dtype=torch.float16).expand(50, 3)
    assert not drawn(filtered(logits, **setting), torch.arange(50)).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_top_k_beyond_the_vocabulary_drops_nothing(dtype):
    assert filtered(tensor([[30, 29, -100]], dtype=dtype), top_k=10**6).tolist() == [[30, 29, -100]]


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(50, 1.0, 0.0), (50_000, 0.95, 0.0), (900, 0.9, 0.002)])
def test_truncation_keeps_the_tokens_that_transformers_keeps(top_k, top_p, min_p):
    logits = torch.randn(3, 49_152, generator=torch.Generator().manual_seed(0)) * 3
    warpers = [hf.TemperatureLogitsWarper(0.7), hf.TopKLogitsWarper(top_k), hf.TopPLogitsWarper(top_p)]
    expected = hf.LogitsProcessorList([*warpers, hf.MinPLogitsWarper(min_p)])(None, logits)
    assert torch.equal(filtered(logits, 0.7, top_k, top_p, min_p), expected)


@pytest.mark.parametrize("varying", ["seeds", "positions"])
def test_draws_follow_the_distribution(varying):
    target = tensor([0.5, 0.3, 0.19, 0.01, 0])
    tokens = drawn(target.log().expand(40_000, 5), **{varying: torch.arange(40_000)})
    frequencies = tokens.bincount(minlength=5) / len(tokens)
    assert ((frequencies - target).abs() <= 4 * (target * (1 - target) / len(tokens)).sqrt()).all()


def test_mixed_prefill_chunk_and_decode_rows_equal_dense_attention():
    torch.manual_seed(0)
    seq_lens, query_lens, tables = [5, 6, 3, 7], [5, 3, 0, 1], torch.randperm(8).view(4, 2)
    keys, values = torch.randn(8, 3, 6, 4), torch.randn(8, 3, 4, 6)
    q, starts = torch.randn(9, 9, 6), tensor([0, 5, 8, 8, 9])
    out = ops.paged_attention(q, keys, values, tables, starts, tensor(seq_lens), 0.4)
    for row, (length, count) in enumerate(zip(seq_lens, query_lens, strict=True)):
        k, v = torch.cat(list(keys[tables[row]]), 2).mT[:, :length], torch.cat(list(values[tables[row]]), 1)[:, :length]
        mask = torch.ones(count, length, dtype=torch.bool).tril(length - count)
        own = slice(starts[row], starts[row + 1])
        dense = functional.scaled_dot_product_attention(q[own].transpose(0, 1), k, v, mask, scale=0.4, enable_gqa=True)
        torch.testing.assert_close(out[own], dense.transpose(0, 1).flatten(1))


@pytest.mark.parametrize("slots", [[0, 11, 5, -1], [-1, -1, -1, -1]])
def test_padding_rows_never_touch_live_blocks(slots):
    keys, values = torch.zeros(3, 1, 2, 4), torch.zeros(3, 1, 4, 2)
    ops.rope_cache_write(torch.ones(4, 6), tensor(slots), keys, values)
    for written in (keys.mT.reshape(12, 2), values.view(12, 2)):
        assert written.any(1).nonzero().flatten().tolist() == sorted(slot for slot in slots if slot >= 0)


@pytest.mark.parametrize(("interleaved", "expected"), [(False, [-3, -4, 1, 2]), (True, [-2, 1, -4, 3])])
def test_a_quarter_turn(interleaved, expected):
    angles = ops.rope_angles(tensor([1]), torch.full((2,), torch.pi / 2))
    keys, values = torch.zeros(1, 1, 4, 1), torch.zeros(1, 1, 1, 4)
    q = ops.rope_cache_write(tensor([[1.0, 2, 3, 4] * 3]), tensor([0]), keys, values, angles, interleaved)
    assert q.round().flatten().tolist() == keys.round().flatten().tolist() == expected
    assert values.flatten().tolist() == [1, 2, 3, 4]


def test_attentions_definition_takes_no_memory_for_a_gpus_padded_table():
    """Scores for all of its slots would take 140 GB."""
    q, cache = torch.randn(1024, 32, 2), (torch.randn(1, 1, 2, 32), torch.randn(1, 1, 32, 2))
    starts, lengths = torch.tensor([0] + [5] * 64), torch.tensor([9] + [0] * 63)
    padded = ops.paged_attention(q, *cache, torch.zeros(64, 512, dtype=torch.int64), starts, lengths, 1.0)
    plain = ops.paged_attention(q[:5], *cache, torch.zeros(1, 1, dtype=torch.int64), starts[:2], lengths[:1], 1.0)
    torch.testing.assert_close(padded[:5], plain)
    assert not padded[5:].any()


@pytest.mark.parametrize(("dtype", "cache_scales"), [(torch.int8, None), (torch.float32, torch.ones(1, 1, 2, 4))])
def test_attention_refuses_codes_without_scales_and_scales_without_codes(dtype, cache_scales):
    caches = torch.zeros(1, 1, 8, 4, dtype=dtype), torch.zeros(1, 1, 4, 8, dtype=dtype)
    batch = tensor([[0]]), tensor([0, 1]), tensor([1])
    with pytest.raises(TypeError, match="cache_scales, key_cache must have"):
        ops.paged_attention(torch.ones(1, 1, 8), *caches, *batch, 1.0, cache_scales=cache_scales)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"span": 1}, "scales must have shape"),
        ({"scales": torch.ones(1, 1, 2, 16, dtype=torch.half)}, "scales must have shape"),
        ({"span": -1}, "span must be a count"),
        ({"steps": torch.ones(1, 1, 2, 16, dtype=torch.int8)}, "only the affine form"),
        ({"order": torch.arange(32)}, "only the affine form"),
    ],
)
def test_a_quantised_weight_must_be_in_the_form_that_its_span_names(fields, message):
    weight = ops.quantise(ops.Dense(torch.ones(16, 32)), 8)._replace(**fields)
    with pytest.raises(ValueError, match=message):
        ops.quantised_linear(torch.ones(1, 32), [weight])
