"""One request's bad luck is not another's."""

import pytest
import tiny
import torch

import graphswitch as gs


@pytest.mark.parametrize("value", [float("nan"), -0.5])
@pytest.mark.parametrize("name", ["temperature", "top_p"])
def test_a_bad_setting_is_refused_by_name_while_other_requests_finish(model, name, value):
    params = gs.SamplingParams(50, 0.8, seed=1)
    with gs.Engine(model, tiny.tokenizer()) as engine:
        job = engine.submit([5, 6], params)
        with pytest.raises(ValueError, match=name):
            engine.submit([7], gs.SamplingParams(4, **{name: value}))
        assert job.result() == tiny.alone(model, [5, 6], params)


def test_a_row_with_no_tokens_is_finite_and_leaves_the_others_unchanged(model, mode):
    rows = [[5, 6, 7], [], [8, 9]]
    with_it, without = tiny.padded(rows), tiny.padded(rows[::2])

    def called(inputs):
        with gs.mode(mode, strict=True), torch.no_grad():
            return model(**inputs).logits

    for run in (called, lambda inputs: tiny.logits(model, inputs, mode)):
        logits = run(with_it)
        assert logits.isfinite().all()
        exactly = {"rtol": 0, "atol": 0} if mode in ("eager", "replay") else {}
        torch.testing.assert_close(logits[::2], run(without), **exactly)


def test_after_a_reader_closes_its_stream_early_the_blocks_are_free_and_the_next_request_works(model):
    with gs.Engine(model, tiny.tokenizer(), block_size=4) as engine:
        with engine.stream([5, 6], gs.SamplingParams(2000)) as stream:
            next(stream)
        assert (stream.job.result(0).finish_reason, engine.stats.blocks_in_use) == ("cancelled", 0)
        assert engine.generate([[5, 6]], gs.SamplingParams(9)) == [tiny.alone(model, [5, 6], gs.SamplingParams(9))]
