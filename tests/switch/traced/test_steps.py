"""A model's own decode step is recorded once, checked, and replayed."""

import copy
import gc
import pickle
import re
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import peft
import pytest
import tiny
import torch
import transformers as hf
from sweeps import mostly_long
from switch.test_interrupts import interrupted
from transformers.models.stablelm import modeling_stablelm

import graphswitch as gs
from graphswitch.graphs.lowering import rules as lowering
from graphswitch.graphs.lowering.layouts import apply
from graphswitch.switch.swapped import heavy_ops
from graphswitch.switch.traced import steps

pytestmark = pytest.mark.usefixtures("undescribed")

LAYERS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "StableLm": {},
    "Exaone4": LAYERS,
    "Gemma2": LAYERS | {"head_dim": 16},
    "Olmoe": {"num_experts": 5, "num_experts_per_tok": 2},
    "Lfm2": {},
    "Mamba": {"state_size": 4},
    "Bloom": {},
}
SAME = {"rtol": 0, "atol": 2e-4}


@pytest.fixture
def model():
    return tiny.model("StableLm")


def generate(model, inputs, mode="replay", **options):
    """The tokens and their logits, and the report."""
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True} | options
    with gs.mode(mode, strict=True) as scope:
        result = model.generate(**inputs, **options)
    return (result.sequences, result.logits), scope.report


def agrees(model, inputs, way="traced", mode="replay", **options):
    ours, report = generate(model, inputs, mode, **options)
    torch.testing.assert_close(ours, generate(model, inputs, "stock", **options)[0], **SAME)
    assert (report.accelerated, report.ways) == (1, {way: 1}), report.reasons
    return report


@torch.no_grad()
def step(model, cache, *tokens, mode="replay"):
    with gs.mode(mode, strict=True):
        return model(torch.tensor([tokens]), past_key_values=cache).logits


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "vocab_size": tiny.VOCAB}
    config = hf.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None)
    return tiny.randomised(hf.T5ForConditionalGeneration(config), torch.float32, 0)


@pytest.mark.parametrize("name", MODELS)
def test_it_gives_stock_s_logits_and_the_same_bits_again_with_no_new_capture(name):
    model, inputs = tiny.model(name, **MODELS[name]), tiny.prompts(4, 9, 2)
    first, report = generate(model, inputs)
    assert (report.captures, agrees(model, inputs).captures) == (1, 0)
    torch.testing.assert_close(generate(model, inputs)[0], first, rtol=0, atol=0)


def test_a_replayed_step_runs_no_python_of_the_model_and_nothing_of_torch_s(model):
    generate(model, few := tiny.prompts(2, 4))  # even the portable kernels take so many tokens
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        _, report = generate(model, few)
    assert sum(event.name == "aten::silu" for event in profile.events()) == 2  # the prompt's
    assert not any("torch" in kernels for kernels in report.kernels.values())


@pytest.mark.parametrize("build", [t5, lambda: tiny.model("StableLm"), lambda: tiny.model("Lfm2")])
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"output_hidden_states": True}])
def test_beams_hidden_states_and_an_encoder(build, options):
    agrees(build(), tiny.prompts(4, 9), **options)


@pytest.mark.parametrize("build", [t5, lambda: tiny.model("StableLm")])
def test_lengths_and_batch_sizes_share_a_few_captures(build):
    model = build()
    cases = [tiny.prompts(*range(length, length + rows)) for rows in range(2, 9) for length in (3, 11, 40)]
    assert sum(agrees(model, inputs, max_new_tokens=3).captures for inputs in cases) == 4
    assert sum(generate(model, inputs, max_new_tokens=3)[1].captures for inputs in cases) == 0


@pytest.mark.parametrize("name", ["StableLm", "Exaone4"])
def test_a_row_outgrows_its_bucket(name):
    assert agrees(tiny.model(name, **MODELS[name]), tiny.prompts(250, 9), max_new_tokens=12).captures == 2


@pytest.mark.parametrize("name", ["StableLm", "Exaone4", "Lfm2"])
def test_the_caller_s_caches_stay_their_own_and_ordinary(name):
    model = tiny.model(name, **MODELS[name])
    ours, theirs = ([hf.DynamicCache(config=model.config) for _ in range(2)] for _ in range(2))
    held = []
    for turn, tokens in enumerate([(5, 6, 7), (8, 9), *zip(range(10, 26))]):
        for caches in (ours, theirs) if turn == 9 else ():
            caches += copy.deepcopy(caches[0]), pickle.loads(pickle.dumps(caches[1]))
        which = turn % len(ours) if turn % 5 else 0
        expected = step(model, theirs[which], *tokens, mode="stock")
        torch.testing.assert_close(step(model, ours[which], *tokens), expected, **SAME)
        held += [[caches[which].layers[1].keys for caches in (ours, theirs)]] * (turn in (6, 12))
    for one, other in zip(ours, theirs, strict=True):
        assert list(map(type, one.layers)) == list(map(type, other.layers))
        held.append([one.layers[1].values, other.layers[1].values])
    for one, other in held:
        torch.testing.assert_close(one, other, **SAME)


def test_a_cache_may_be_cropped_or_written_between_steps(model):
    def run(mode):
        cache = hf.DynamicCache()
        results = [step(model, cache, *tokens, mode=mode) for tokens in ((5, 6, 7), (8,), (9,))]
        cache.crop(-2)
        results.append(step(model, cache, 10, mode=mode))
        cache.layers[0].values.neg_()
        return *results, step(model, cache, 11, mode=mode), cache.get_seq_length()

    with gs.mode() as scope:
        torch.testing.assert_close(run("replay"), run("stock"), **SAME)
    assert (scope.report.ways, scope.report.captures) == ({"swapped": 1, "traced": 4}, 1)


def test_threads_and_inference_mode(model):
    cases = [tiny.prompts(5, seed=seed) for seed in range(8)]
    expected = [torch.inference_mode()(generate)(model, inputs)[0] for inputs in cases]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: generate(model, inputs)[0], cases))
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


CHANGES = {
    "a write": (lambda m: m.model.norm.weight.data.neg_(), 0),
    "train and eval": (lambda m: m.train().eval(), 0),
    "a new weight": (lambda m: setattr(m.lm_head.weight, "data", -m.lm_head.weight), 1),
    "a number": (lambda m: setattr(m.model.layers[0].self_attn, "scaling", 2.0), 1),
    "a module": (lambda m: setattr(m.model.layers[1].mlp, "act_fn", torch.nn.Tanh()), 1),
    "an adapter": (lambda m: peft.inject_adapter_in_model(LORA, m).eval(), 1),
}
LORA = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model_acts_at_once(model, name):
    change, captures = CHANGES[name]
    agrees(model, tiny.prompts(5))
    change(model)
    assert agrees(model, tiny.prompts(5)).captures == captures


def test_a_model_that_changes_at_every_step_is_not_captured_for_ever(model):
    def change(ids, scores):
        model.model.layers[0].self_attn.scaling = 1 / ids.shape[1]
        return scores

    def run(mode):
        model.model.layers[0].self_attn.scaling = 1.0
        return generate(model, tiny.prompts(5), mode, logits_processor=[change], max_new_tokens=30)

    (ours, report), (expected, _) = run("replay"), run("stock")
    torch.testing.assert_close(ours, expected, **SAME)
    assert report.captures == 2 * 7 and "keeps changing" in report.reasons[1]  # the whole model, and then its body


class Counting(modeling_stablelm.StableLmMLP):
    calls = 0

    def forward(self, x):
        type(self).calls += 1
        return super().forward(x)


def test_code_that_is_not_transformers_own_is_never_skipped(model):
    model.model.layers[0].mlp.__class__, Counting.calls = Counting, 0
    assert "Counting is not transformers' own code" in agrees(model, tiny.prompts(5), "swapped").reasons[1]
    assert Counting.calls == 16


def test_under_a_subclass_the_body_is_traced(model):
    model.__class__ = type("Mine", (hf.StableLmForCausalLM,), {})
    assert agrees(model, tiny.prompts(5)).captures == 1


NOT_STATIC = {
    "reads a tensor on the host": lambda: tiny.model(
        "StableLm", max_position_embeddings=8, rope_parameters={"rope_type": "dynamic", "factor": 2.0}
    ),
    "lets padding into its result": lambda: tiny.model(
        "GPTNeo", num_layers=2, attention_types=[[["global", "local"], 1]], window_size=4
    ),
    "keeps a state in its modules|its cache holds a method": lambda: tiny.model(
        "RecurrentGemma", num_hidden_layers=3, lru_width=64
    ),
    "dropout": lambda: tiny.model("StableLm", hidden_dropout=1e-9).train(),
}


@pytest.mark.parametrize("reason", NOT_STATIC)
def test_a_step_that_is_not_static_stays_swapped(reason):
    model = NOT_STATIC[reason]()
    ours, report = generate(model, tiny.prompts(7))
    torch.testing.assert_close(ours, generate(NOT_STATIC[reason](), tiny.prompts(7), "stock")[0], **SAME)
    assert (report.ways, report.captures) == ({"swapped": 1}, 0) and re.search(reason, report.reasons[1])


def test_a_window_that_only_the_cache_applies_is_found_when_it_is_reached(model):
    model.config.sliding_window = 9
    assert "lets padding into its result" in agrees(model, tiny.prompts(4), max_new_tokens=12).reasons[1]


def test_a_wrong_recording_is_not_trusted(model, monkeypatch):
    monkeypatch.setitem(lowering.RULES, "neg", lambda out, x: apply(out, "copy", x))
    assert "did not give a real step's result" in agrees(model, tiny.prompts(5), "swapped").reasons[1]


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_bad_token_raises_and_spoils_nothing(model, is_recorded):
    ours, theirs = hf.DynamicCache(), hf.DynamicCache()
    for tokens in [(5, 6), (7,)][: 1 + is_recorded]:
        step(model, ours, *tokens), step(model, theirs, *tokens, mode="stock")
    with pytest.raises(IndexError):
        step(model, ours, -1)
    with gs.mode() as scope:
        torch.testing.assert_close(step(model, ours, 8), step(model, theirs, 8, mode="stock"), **SAME)
    assert scope.report.ways == {"traced": 1}


def test_what_is_kept_is_under_the_idle_limit_and_goes_with_the_model():
    model = tiny.model("StableLm")
    gs.free_memory()
    generate(model, tiny.prompts(5, 6))
    assert gs.idle_memory() > 0
    try:
        gs.set_idle_limit(0)
        assert gs.idle_memory() == 0
        assert (agrees(model, tiny.prompts(5, 6)).captures, gs.idle_memory()) == (1, 0)
    finally:
        gs.set_idle_limit(None)
    generate(model, tiny.prompts(5, 6))
    weight = weakref.ref(model.lm_head.weight.untyped_storage())
    del model
    gc.collect()
    assert weight() is None and gs.idle_memory() == 0


def test_graph_compiles_the_step():
    model = tiny.model("StableLm", num_hidden_layers=1)
    report = agrees(model, tiny.prompts(4, 9), mode="graph")
    assert (report.compiles, report.captures) == (1, 1) and "map_elements" not in report.kernels
    assert agrees(model, tiny.prompts(3, 5), mode="graph").compiles == 0


@pytest.mark.parametrize("name", mostly_long(["StableLm", "Olmoe", "Mamba"], "StableLm"))
def test_on_cuda_the_step_is_one_graph(cuda, name):
    model = tiny.model(name, num_hidden_layers=1).to(cuda.device)
    inputs = {name: tensor.to(cuda.device) for name, tensor in tiny.prompts(4, 6).items()}
    assert agrees(model, inputs, max_new_tokens=8).captures == len(cuda.graphs) == 1
    assert cuda.graphs[0].replays >= 5


def test_on_cuda_a_model_with_nothing_to_swap_has_no_python_around_its_products(cuda, model):
    inputs = {name: tensor.to(cuda.device) for name, tensor in tiny.prompts(4).items()}
    assert agrees(model.to(cuda.device), inputs, "swapped", "eager").kernels == {}


def test_ctrl_c_anywhere_in_a_step_leaves_nothing_switched_and_later_calls_right(model, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    watched = "graphswitch.switch"
    call, x = partial(generate, model, tiny.prompts(5), max_new_tokens=3), torch.ones(2, 64)
    (expected, _), keys = call(), torch._C._dispatch_tls_local_include_set().raw_repr()
    for point in count(0, 41):
        if not interrupted(call, point, lambda name: name.startswith(watched)):
            break
        assert torch._C._dispatch_tls_local_include_set().raw_repr() == keys
        assert model.lm_head(x).requires_grad
        torch.testing.assert_close(call()[0], expected, rtol=0, atol=0)
    assert point > 800


def whisper():
    sizes = {"d_model": 32, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "max_source_positions": 20, "num_mel_bins": 8}
    sizes |= {f"{half}coder_{name}": 2 for half in ("en", "de") for name in ("layers", "attention_heads")}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(
        vocab_size=tiny.VOCAB, begin_suppress_tokens=[5], suppress_tokens=[6, 10**6], **sizes, **ids
    )
    return tiny.randomised(hf.WhisperForConditionalGeneration(config), torch.float32, 0)


@pytest.mark.parametrize(
    ("build", "options", "way"),
    [
        (t5, {"num_beams": 3}, "traced"),
        (whisper, {"min_new_tokens": 8}, "traced"),
        *((partial(tiny.model, name, **MODELS[name]), {}, "traced") for name in ("StableLm", "Exaone4")),
        (partial(tiny.model, "StableLm", attn_implementation="eager"), {}, "swapped"),
    ],
)
def test_auto_traces_once_that_pays_and_only_with_eager_s_bits(build, options, way, monkeypatch):
    monkeypatch.setattr(steps, "STEPS_TO_REPAY_A_TRACE", 8)
    model, inputs = build(), {"input_features": torch.randn(3, 8, 40)} if build is whisper else tiny.prompts(4, 9, 2)
    agrees(model, inputs, "swapped", "eager", **options)
    expected = generate(model, inputs, "eager", **options)[0]
    for taken in ("swapped", way, way):
        ours, report = generate(model, inputs, "auto", **options)
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)
        assert report.ways == {taken: 1}, report.reasons


@pytest.mark.parametrize("mode", ["eager", "replay"])
def test_beams_read_their_encoder_s_keys_once(mode, monkeypatch):
    shapes, attend = [], heavy_ops._by_token
    monkeypatch.setattr(heavy_ops, "_by_token", lambda q, *rest: shapes.append(q.shape) or attend(q, *rest))
    agrees(t5(), tiny.prompts(4, 9), "swapped" if mode == "eager" else "traced", mode, num_beams=4)
    assert shapes[-2:] == [(2, 4, 4, 8)] * 2  # two inputs, each with four beams as its queries


def test_beams_whose_encoder_keys_differ_are_reordered_as_on_stock():
    model = t5()
    noise = torch.randn(8, 1, 32)
    model.decoder.block[0].layer[1].EncDecAttention.k.register_forward_hook(lambda _, inputs, keys: keys * noise)
    agrees(model, tiny.prompts(4, 9), "swapped", "eager", num_beams=4)


@gs.op(shapes={"x": "float[..., width]"})
def leaky(x, slope):
    return x.where(x > 0, x * slope)


SETTINGS = {"slope": 0.1}


class Leaky(torch.nn.Module):
    def forward(self, x):
        return leaky(x, SETTINGS["slope"])


class CountingLeaky(Leaky):
    def forward(self, x):
        SETTINGS["calls"] += 1
        return super().forward(x)


def test_a_users_op_in_a_model_is_captured_and_follows_its_settings(model, monkeypatch):
    leaky.kernel("cpu", name="mine")(torch.nn.functional.leaky_relu)
    model.model.layers[0].mlp.act_fn = Leaky()
    for slope in (0.1, 0.9):
        monkeypatch.setitem(SETTINGS, "slope", slope)
        assert agrees(model, tiny.prompts(4, 9)).kernels["leaky"] == {"mine": 8}


def test_a_users_module_that_keeps_a_state_runs_at_every_step(model, monkeypatch):
    monkeypatch.setitem(SETTINGS, "calls", 0)
    model.model.layers[0].mlp.act_fn = CountingLeaky()
    assert generate(model, tiny.prompts(4, 9))[1].ways == {"swapped": 1} and SETTINGS["calls"] == 8
