"""LongRoPE, before, across and past its original length."""

import pytest
import tiny
import torch
from sweeps import since_transformers

import graphswitch as gs

ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}


def made(name):
    pairs = 4 if name == "Phi3" else 8
    rope = ROPE | {
        "short_factor": [1 + i / 2 for i in range(pairs)],
        "long_factor": [2.0 + 2 * i for i in range(pairs)],
    }
    own = {"original_max_position_embeddings": 16, "sliding_window": None} if name == "Phi3" else {}
    return tiny.model(name, rope_parameters=rope, max_position_embeddings=64, **own)


each_kind = pytest.mark.parametrize("name", ["Phi3", "Llama"])  # only Phi-3's own code computes its keys again


@pytest.mark.parametrize(
    "name", [pytest.param("Phi3", marks=since_transformers("5.20", "earlier ones forget the context there")), "Llama"]
)
@pytest.mark.parametrize("mode", ["eager", "replay"])
def test_each_row_gets_what_stock_gives_it_alone(name, mode):
    model, rows = made(name), tiny.ids(3, 12, 16, 17, 40)
    ours = tiny.logits(model, tiny.padded(rows), mode, max_new_tokens=9)
    for result, row in zip(ours, rows, strict=True):
        torch.testing.assert_close(
            result, tiny.logits(model, tiny.padded([row]), "stock", max_new_tokens=9)[0], atol=5e-5, rtol=0
        )


@each_kind
def test_the_engine_s_bits_do_not_depend_on_prefixes_drafts_or_preemption(name):
    model, params = made(name), gs.SamplingParams(20, logprobs=True, repetition_penalty=0.4)
    rows = [tiny.ids(40)[0][:length] for length in (10, 30, 14, 40, 10)]
    expected = [tiny.alone(model, row, params) for row in rows]
    rows.append(rows[0] + expected[0].token_ids)
    expected.append(tiny.alone(model, rows[-1], params))
    engine = gs.Engine(
        model, tiny.tokenizer(), mode="replay", block_size=4, num_blocks=20, speculate="ngram", max_prefill_tokens=6
    )
    assert engine.generate(rows, params) == expected
    assert min(engine.stats.reused_tokens, engine.stats.preemptions, engine.report.accepted) > 0


@each_kind
def test_verify_raises_no_false_alarm(name):
    model = made(name)
    result = gs.verify(lambda: model.generate(**tiny.prompts(14, 20), max_new_tokens=6), modes=["eager", "replay"])
    assert result.ok, str(result)
