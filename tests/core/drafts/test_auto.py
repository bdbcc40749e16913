"""When `auto` captures and drafts, and when the 4-bit copy is made and freed. No test here depends on a timing."""

import pytest
import tiny
import torch
import transformers as hf

import graphswitch as gs
from graphswitch.core.drafts import choice, self_drafter
from graphswitch.core.drafts.costs import StepCosts
from graphswitch.graphs import idle
from graphswitch.models.protocol import StepBytes
from graphswitch.models.quantised.draft_copy import DraftCopy


@pytest.fixture
def model(monkeypatch):
    """It counts as large, its costs stay as they are first guessed, and its text seldom repeats."""
    monkeypatch.setattr(choice, "MIN_WEIGHT_BYTES", 0)
    monkeypatch.setattr(StepCosts, "note", lambda *_: None)
    gs.free_memory()
    model = tiny.llama(torch.bfloat16)
    model.lm_head.weight.data *= 4
    model.generation_config.repetition_penalty = 3.0
    yield model
    gs.set_idle_limit(None)


def generate(model, new_tokens, rows=1, **options):
    @gs.inference(strict=True)
    def call():
        return model.generate(**tiny.prompts(*range(5, 5 + rows)), max_new_tokens=new_tokens, **options)

    with gs.mode("auto") as scope:
        output = call()
    return output, scope.report


def copy_bytes():
    return sum(copy.nbytes for copy in idle.copies())


def test_the_default_mode_is_auto():
    assert gs.inference(gs.current_mode)() == "auto"


def test_a_short_call_pays_for_no_capture_and_no_copy(model):
    report = generate(model, 3)[1]
    assert (report.captures, report.drafted, copy_bytes()) == (0, 0, 0)
    assert "too few tokens" in report.why_not_drafted
    assert f"Nothing was drafted, because {report.why_not_drafted}" in " ".join(str(report).split())


def test_a_long_call_captures_and_drafts_and_gives_eager_s_tokens(model):
    output, report = generate(model, 90)
    assert torch.equal(output, tiny.generate(model, tiny.prompts(5), "eager", max_new_tokens=90))
    assert report.captures > 0
    assert report.drafts["self"] > 10
    assert report.why_not_drafted is None
    assert 0 < copy_bytes() <= 0.3 * sum(weight.nbytes for weight in model.parameters())


def test_many_short_calls_repay_the_copy_together(model):
    assert any(generate(model, 8)[1].drafts.get("self") for _ in range(12))


def test_the_first_token_does_not_wait_for_the_copy(model):
    class Streamer:
        def __init__(self):
            self.sizes = []

        def put(self, _):
            self.sizes.append(copy_bytes())

        def end(self):
            pass

    generate(model, 90, streamer=(streamer := Streamer()))
    assert streamer.sizes[:2] == [0, 0]
    assert streamer.sizes[-1] > 0


def test_a_small_model_or_a_large_batch_is_not_copied(model, monkeypatch):
    assert "too many rows" in generate(model, 60, rows=32, repetition_penalty=1.0)[1].why_not_drafted
    monkeypatch.setattr(choice, "MIN_WEIGHT_BYTES", 2**26)
    assert "too small" in generate(model, 90)[1].why_not_drafted
    assert copy_bytes() == 0


def test_the_copy_counts_as_idle_memory_and_is_freed_with_it(model):
    generate(model, 90)
    size = copy_bytes()
    assert gs.idle_memory() >= size > 0
    gs.free_memory()
    assert gs.idle_memory() == 0
    generate(model, 200)
    assert copy_bytes() == size
    gs.set_idle_limit(size - 1)
    assert "self" not in generate(model, 200)[1].drafts
    assert copy_bytes() == 0


def test_no_copy_is_made_unless_memory_is_free(model, monkeypatch):
    monkeypatch.setattr(self_drafter, "free_host_memory", lambda: 1000)
    assert "self" not in generate(model, 200)[1].drafts
    assert copy_bytes() == 0
    with gs.mode("auto", speculate="self") as scope:
        model.generate(**tiny.prompts(5), max_new_tokens=9)
    assert "over half of the free memory" in scope.report.why_not_drafted


def test_weights_that_keep_moving_are_not_copied_again_and_again(model, monkeypatch):
    added, add = [], DraftCopy.add
    monkeypatch.setattr(DraftCopy, "add", lambda *args: (added.append(None), add(*args)))
    generate(model, 90)
    for_one_copy, old = len(added), []
    for _ in range(40):
        for weight in model.parameters():
            old.append(weight.data)
            weight.data = weight.data.clone()
        generate(model, 20)
    assert 0 < len(added) <= 7 * for_one_copy


def test_a_stale_copy_changes_no_token(model):
    generate(model, 90)
    for weight, other in zip(model.parameters(), tiny.llama(torch.bfloat16, seed=5).parameters(), strict=True):
        weight.data.copy_(other)
    output, report = generate(model, 60)
    assert torch.equal(output, tiny.generate(model, tiny.prompts(5), "eager", max_new_tokens=60))
    assert report.drafted > report.accepted


def test_a_logits_processor_never_sees_a_draft(model):
    generate(model, 90)
    widths = []
    report = generate(model, 40, logits_processor=[lambda ids, scores: (widths.append(ids.shape[1]), scores)[1]])[1]
    assert widths == list(range(5, 45))
    assert "logits processor" in report.why_not_drafted


def test_a_criterion_that_writes_to_the_weights_acts_from_the_next_token(model):
    def negate_head(input_ids, scores, **_):
        if input_ids.shape[1] % 7 == 0:
            model.lm_head.weight.data.neg_()
        return torch.zeros(1, dtype=torch.bool)

    generate(model, 90)
    options = {"stopping_criteria": hf.StoppingCriteriaList([negate_head])}
    output, report = generate(model, 56, **options)  # which negates it eight times
    assert torch.equal(output, tiny.generate(model, tiny.prompts(5), "eager", max_new_tokens=56, **options))
    assert "could change" in report.why_not_drafted


@pytest.mark.parametrize("value", [True, "on", 3])
def test_a_wrong_speculate_is_refused(value):
    with pytest.raises(ValueError, match="speculate must be 'self', 'ngram', False or None"):
        gs.mode("auto", speculate=value)


def test_costs_are_learnt_from_timings_whatever_the_machine_s_load():
    costs = StepCosts(StepBytes(shared=1000), draft_share=0.3)
    for step in range(300):
        load = 1 if step < 150 else 3
        costs.note(True, 1, 0.6 * load)
        costs.note(False, 4, 1.5 * load)
    assert costs.draft(1) / costs.check(4) == pytest.approx(0.4, rel=0.05)
