"""Whatever is done to a model, between calls or within one, acts as it does on stock."""

import copy
import gc
import weakref
from collections import OrderedDict

import peft
import pytest
import tiny
import torch
from peft.helpers import rescale_adapter_scale

import graphswitch as gs
from graphswitch.models import borrowing
from graphswitch.models.inspection import registry

EVERYTHING = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


def with_lora():
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(tiny.llama(), config)
    model.add_adapter("second", copy.deepcopy(config))
    return model.eval()


def mlp(model):
    return model.get_base_model().model.layers[0].mlp


def negate(module, args, output):
    return -output


def hook_in_a_new_table(model):
    mlp(model).up_proj.base_layer._forward_hooks = OrderedDict()
    mlp(model).up_proj.base_layer.register_forward_hook(negate)


CHANGES = {
    "adapters off": lambda model: model.base_model.disable_adapter_layers(),
    "another adapter": lambda model: model.set_adapter("second"),
    "a scale": lambda model: mlp(model).up_proj.set_scale("default", 9),
    "merged": lambda model: model.merge_adapter(),
    "through data": lambda model: mlp(model).down_proj.base_layer.weight.data.neg_(),
    "new data": lambda model: setattr(weight := mlp(model).down_proj.base_layer.weight, "data", -weight.data),
    "an activation": lambda model: setattr(mlp(model), "act_fn", torch.nn.ReLU()),
    "an epsilon": lambda model: setattr(model.get_base_model().model.norm, "variance_epsilon", 9.0),
}
UNSUPPORTED = {
    "a hook": lambda model: model.get_base_model().lm_head.register_forward_hook(negate),
    "a hook in a new table": hook_in_a_new_table,
    "a forward": lambda model: setattr(mlp(model), "forward", torch.neg),
    "an unknown activation": lambda model: setattr(mlp(model), "act_fn", torch.nn.Tanh()),
}


class Streamer:
    def __init__(self, act):
        self.put, self.end = act, lambda: None


def changing(kind, change, model, at):
    """Options under which the caller's code makes the change when it is called for that time."""
    calls = []

    def act(*_):
        calls.append(None)
        if len(calls) == at:
            change(model)

    return {
        "processor": {"logits_processor": [lambda ids, scores: act() or scores]},
        "criterion": {"stopping_criteria": [lambda ids, scores: act() or torch.zeros(len(ids), dtype=torch.bool)]},
        "streamer": {"streamer": Streamer(act)},
    }[kind]


@pytest.mark.parametrize("kind", ["processor", "criterion", "streamer"])
@pytest.mark.parametrize("name", [*CHANGES, *UNSUPPORTED])
def test_a_change_within_a_call_acts_from_the_next_token(name, kind):
    def run(mode, at=3):
        model = with_lora()
        options = changing(kind, (CHANGES | UNSUPPORTED)[name], model, at) | EVERYTHING
        with gs.mode(mode) as scope:
            return model.generate(**tiny.prompts(5, 9), max_new_tokens=7, **options), scope.report

    (ours, report), (theirs, _) = run("replay"), run("stock")
    torch.testing.assert_close((ours.sequences, ours.logits), (theirs.sequences, theirs.logits), atol=1e-3, rtol=0)
    assert tiny.cache_of(ours).get_seq_length() == tiny.cache_of(theirs).get_seq_length()
    assert (report.accelerated, len(report.reasons)) == (1, name in UNSUPPORTED)
    assert name == "merged" or not torch.allclose(run("stock", at=99)[0].logits[-1], ours.logits[-1], atol=1e-2)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"repetition_penalty": 1.5}], ids=str)
def test_rows_that_ended_before_a_hook_came_stay_ended(options):
    def run(mode, **more):
        model = with_lora()
        with gs.mode(mode):
            acting = changing("streamer", UNSUPPORTED["a hook"], model, 5)
            return model.generate(**tiny.prompts(7, 7, 7), max_new_tokens=9, **acting, **options, **more)

    end = int(run("stock")[1, 8])
    assert torch.equal(run("eager", eos_token_id=end), expected := run("stock", eos_token_id=end))
    assert expected[1, -1] == tiny.PAD != expected[0, -1]


def test_a_hook_that_comes_within_a_strict_and_invariant_call_is_an_error():
    model = with_lora()
    with pytest.raises(gs.FallbackError, match="lm_head has a forward hook"), gs.mode(invariant=True):
        tiny.generate(model, tiny.prompts(5), **changing("processor", UNSUPPORTED["a hook"], model, 3))


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("name", CHANGES)
def test_nothing_that_is_kept_outlives_a_change_between_calls(name, quantize):
    def run(model):
        with gs.mode(quantize=quantize) as scope:
            return tiny.logits(model, tiny.prompts(70), "replay"), scope.report.reused_tokens

    model, fresh = with_lora(), with_lora()
    assert [run(model)[1] for _ in range(2)] == [0, 64]
    CHANGES[name](model), CHANGES[name](fresh)
    (logits, reused), (expected, _) = run(model), run(fresh)
    assert torch.equal(logits, expected)
    assert reused == 0


def test_what_was_computed_under_weights_that_were_put_back_is_not_reused(model):
    def flip(ids, scores):
        if ids.shape[1] in (42, 90):
            model.model.layers[0].mlp.up_proj.weight.data.neg_()
        return scores

    longer = {"input_ids": tiny.generate(model, tiny.prompts(40), max_new_tokens=60, logits_processor=[flip])}
    with gs.mode() as scope:
        assert torch.equal(tiny.logits(model, longer), tiny.logits(tiny.llama(), longer))
    assert scope.report.reused_tokens == 32


def test_a_loop_reads_the_model_only_when_it_has_changed(model, monkeypatch):
    ids, reads, described = tiny.prompts(1)["input_ids"], [], registry.described
    monkeypatch.setattr(registry, "described", lambda model: reads.append(model) or described(model))
    with gs.mode("replay", strict=True) as scope, torch.no_grad():
        for _ in range(5):
            before = model(ids).logits
        assert len(reads) == 2
        model.lm_head.weight.data = model.lm_head.weight * 2
        assert torch.equal(model(ids).logits, before * 2)
    assert (len(reads), scope.report.captures) == (3, 2)


def test_a_direct_call_s_quantised_copy_follows_a_write_through_data(model):
    with gs.mode(strict=True, quantize="int8"), torch.no_grad():
        for _ in range(3):
            before = model(**tiny.prompts(4)).logits
        model.lm_head.weight.data.mul_(2)
        assert torch.equal(model(**tiny.prompts(4)).logits, before * 2)


def test_an_idle_engine_follows_an_adapter_s_scale():
    model, (prompt,), params = with_lora(), tiny.ids(70), gs.SamplingParams(8)
    engine = gs.Engine(model)
    before = engine.generate([prompt], params)[0].token_ids
    with rescale_adapter_scale(model, 0.25):
        expected = tiny.generate(model, tiny.padded([prompt]), "stock")[0, 70:].tolist()
        assert engine.generate([prompt], params)[0].token_ids == expected != before


@pytest.mark.parametrize("name", ["another adapter", "new data", "through data"])
def test_a_busy_engine_runs_a_new_request_on_the_model_as_it_is_then(name):
    model, (prompt,), params, endless = with_lora(), tiny.ids(70), gs.SamplingParams(8), gs.SamplingParams(1900)
    expected_stream = tiny.alone(model, prompt, endless).token_ids
    with gs.Engine(model, mode="replay") as engine:
        next(stream := engine.stream(prompt, endless))
        CHANGES[name](model)
        answer = engine.submit(prompt, params).result().token_ids
        assert answer == tiny.generate(model, tiny.padded([prompt]), "stock")[0, 70:].tolist() != expected_stream[:8]
        assert name == "through data" or stream.job.result().token_ids == expected_stream


@pytest.fixture
def readings(monkeypatch):
    """Only the test's own collections happen."""
    made, read = [], borrowing.read_model
    monkeypatch.setattr(borrowing, "read_model", lambda model: made.append(None) or read(model))
    gc.disable()
    yield made
    gc.enable()


@pytest.mark.parametrize("make", [tiny.llama, tiny.gpt2, lambda: tiny.model("Mixtral"), lambda: tiny.model("Qwen3_5")])
def test_an_unchanged_model_is_read_only_twice(make, readings):
    model, inputs = make(), tiny.prompts(5)
    first = tiny.logits(model, inputs)
    assert torch.equal(tiny.logits(model, inputs), first)
    next(model.parameters()).data *= 2
    changed = tiny.logits(model, inputs)
    assert len(readings) == 2
    assert torch.equal(changed, tiny.logits(copy.deepcopy(model), inputs))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.to(torch.bfloat16),
        lambda model: model.to("meta"),
        lambda model: model.load_state_dict(tiny.llama(seed=1).state_dict(), assign=True),
        lambda model: model.model.layers.pop(1),
        lambda model: setattr(model.model.layers[1], "mlp", None),
    ],
)
def test_a_reading_keeps_no_weight_that_the_model_has_let_go(change, readings):
    model = tiny.llama()
    for _ in range(3):
        tiny.generate(model, tiny.prompts(5), "replay")
    assert len(readings) == 2
    memory = weakref.ref(model.model.layers[1].mlp.up_proj.weight.untyped_storage())
    change(model)
    assert memory() is None


def test_a_model_that_is_touched_before_each_call_gets_ever_fewer_snapshots(model, monkeypatch):
    made, snapshot = [], borrowing.Snapshot
    monkeypatch.setattr(borrowing, "Snapshot", lambda *args, **more: made.append(call) or snapshot(*args, **more))
    for call in range(20):
        model.model.note = [call]
        borrowing.load(model)
    assert made == [1, 3, 7, 15]


def test_free_memory_frees_what_only_a_reading_holds(model, readings):
    model.scratch = torch.zeros(8)
    for _ in range(3):
        tiny.generate(model, tiny.prompts(5))
    assert len(readings) == 2
    memory = weakref.ref(model.scratch.untyped_storage())
    del model.scratch
    gs.free_memory()
    assert memory() is None


@pytest.mark.parametrize("has_cycle", [False, True])
def test_a_reading_does_not_keep_its_model(has_cycle, readings):
    model = tiny.llama()
    for _ in range(3):
        tiny.generate(model, tiny.prompts(5))
    assert len(readings) == 2
    memory = weakref.ref(model.model.norm.weight.untyped_storage())
    if has_cycle:
        model.model.norm.register_forward_hook(lambda *_, model=model: None)
    del model
    if has_cycle:
        gc.collect()
    assert memory() is None


@pytest.mark.parametrize("kind", ["int8", "lossless"])
def test_a_quantised_decoder_is_made_again_only_if_a_byte_or_a_copy_is_gone(kind, monkeypatch):
    def run(model):
        with gs.mode("eager", strict=True, quantize=kind):
            return model.generate(**tiny.prompts(5), max_new_tokens=2, **EVERYTHING).logits[1]

    model, made, quantised = tiny.llama(torch.bfloat16), [], borrowing.quantised
    monkeypatch.setattr(borrowing, "quantised", lambda *args: made.append(None) or quantised(*args))
    first = run(model)
    assert torch.equal(run(model), first) and len(made) == 1
    gs.free_memory()
    assert torch.equal(run(model), first) and len(made) == 2
    model.model.layers[1].mlp.down_proj.weight.data[-1] += 1
    changed = run(model)
    assert not torch.equal(changed, first) and torch.equal(changed, run(copy.deepcopy(model)))
