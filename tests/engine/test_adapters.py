"""Requests that choose among LoRA adapters."""

import gc
import threading

import peft
import pytest
import tiny
import torch
from sweeps import graph_is_long

import graphswitch as gs
from graphswitch.engine import adapters as engine_adapters

KINDS = {
    "all": {},
    "few": {"r": 3, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "wide": {"r": 40, "rank_pattern": {"down_proj": 5}, "alpha_pattern": {"o_proj": 50}},
}
[PROMPT] = tiny.ids(70)


def saved(folder, make=tiny.llama):
    return {name: tiny.saved_adapter(make(), folder / name, seed, **KINDS[name]) for seed, name in enumerate(KINDS)}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("adapters"))


def params(adapter, tokens=12):
    return gs.SamplingParams(tokens, adapter=adapter, logprobs=2)


@graph_is_long
def test_each_request_of_a_batch_gets_peft_s_answer_and_the_bits_that_it_gets_alone(adapters, mode):
    names = [None, *adapters, "all", None]
    with gs.Engine(tiny.llama(), mode=mode, adapters=adapters, strict=True, max_prefill_tokens=50) as engine:
        results = engine.generate([PROMPT] * len(names), list(map(params, names)))
        assert engine.stats.steps < 30 and "add_routed_low_rank" in engine.report.kernels
    assert len({round(sum(result.logprobs), 2) for result in results}) == 4
    for name, result in zip(names, results, strict=True):
        model = tiny.llama() if name is None else peft.PeftModel.from_pretrained(tiny.llama(), adapters[name])
        expected = model(torch.tensor([PROMPT + result.token_ids])).logits[0, len(PROMPT) - 1 : -1].log_softmax(1)
        assert result.logprobs == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
        if mode in ("eager", "replay"):
            assert result.top_logprobs == tiny.alone(model, PROMPT, params(None), mode).top_logprobs


def test_in_bfloat16_with_drafts_it_has_the_bits_of_the_adapter_s_own_engine(tmp_path):
    tiny.llama(torch.bfloat16).save_pretrained(base := tmp_path / "base")
    adapters = saved(tmp_path, lambda: type(tiny.llama()).from_pretrained(base))
    with gs.Engine(base, adapters=adapters, speculate="self") as engine:
        results = engine.generate([PROMPT] * 3, [params(name, 40) for name in adapters])
    assert engine.report.drafted
    for folder, result in zip(adapters.values(), results, strict=True):
        with gs.Engine(folder, mode="eager") as own:
            assert own.generate([PROMPT], params(None, 40)) == [result]


def test_prefixes_never_cross_adapters_even_of_one_name(adapters):
    with gs.Engine(tiny.llama(), adapters=adapters) as engine:
        results = [engine.generate([PROMPT], params(name))[0] for name in (None, "all", "few", "all")]
        engine.unload_adapter("all")
        gc.collect()
        engine.load_adapter("all", adapters["few"])
        results += engine.generate([PROMPT], params("all"))
    assert [result.cached_tokens for result in results] == [0, 0, 0, 64, 0]
    assert results[1] == results[3] and results[2] == results[4]


def test_loading_an_adapter_captures_nothing_again(adapters):
    with gs.Engine(tiny.llama(), mode="replay", adapters={}, num_blocks=64) as engine:
        engine.generate([PROMPT], params(None))
        captures = engine.report.captures
        for name, folder in [*adapters.items()] * 8:  # more ranks in all than the pool has
            engine.load_adapter(name, folder)
            engine.generate([PROMPT], params(name))
        assert engine.report.captures == captures > 0 and engine.adapters == list(adapters)


def test_a_running_request_keeps_its_adapter_while_that_is_replaced_and_the_pool_grows(adapters, monkeypatch):
    def waiting(_, scores):
        started.set()
        goes_on.wait(60)
        return scores

    monkeypatch.setattr(engine_adapters, "MIN_RANKS", 8)
    started, goes_on = threading.Event(), threading.Event()
    with gs.Engine(tiny.llama()) as engine:
        engine.load_adapter("a", adapters["all"])
        [expected] = engine.generate([PROMPT], params("a"))
        job = engine.submit(PROMPT, gs.SamplingParams(12, adapter="a", logprobs=2, logits_processors=[waiting]))
        started.wait(60)
        engine.load_adapter("a", adapters["few"])
        engine.load_adapter("b", adapters["wide"])
        engine.load_adapter("c", adapters["all"])
        goes_on.set()
        assert [job.result(), *engine.generate([PROMPT], params("c"))] == [expected] * 2
        assert engine.generate([PROMPT], params("a")) != [expected]


@pytest.mark.parametrize(
    ("name", "options"), [("Llama", {"quantize": "int8"}), ("Phi3", {}), ("Gemma4", {}), ("Qwen3_5", {}), ("Lfm2", {})]
)
def test_other_layers_and_quantised_weights(tmp_path, name, options):
    targets = [
        key for key, each in tiny.model(name).named_modules() if type(each) is torch.nn.Linear and "layers" in key
    ]
    folder = tiny.saved_adapter(tiny.model(name), tmp_path, target_modules=targets)
    with gs.Engine(tiny.model(name), adapters={"a": folder}, strict=True, **options) as engine:
        result, _ = engine.generate([PROMPT] * 2, [params("a"), params(None)])
    with gs.Engine(peft.PeftModel.from_pretrained(tiny.model(name), folder), **options) as own:
        assert own.generate([PROMPT], params(None)) == [result]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_dora": True}, "not plain LoRA"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"modules_to_save": ["norm"]}, "cannot load"),
        ({"init_lora_weights": "pissa"}, "changes the base model"),
    ],
)
def test_an_adapter_that_would_be_half_applied_is_refused(tmp_path, options, reason):
    folder = tiny.saved_adapter(tiny.llama(), tmp_path, **options)
    with pytest.raises(ValueError, match=reason):
        gs.Engine(tiny.llama(), adapters={"a": folder})


def test_wrong_names_models_and_folders_are_refused(adapters, tmp_path):
    with gs.Engine(tiny.llama(), adapters=adapters) as engine:
        with pytest.raises(ValueError, match="no adapter 'other'; this engine has 'all', 'few', 'wide'"):
            engine.generate([PROMPT], params("other"))
        with pytest.raises(ValueError, match=r"no adapter_config\.json"):
            engine.load_adapter("a", tmp_path)
    for model, reason in [
        (tiny.llama(hidden_size=32), "for another model"),
        (tiny.llama(num_hidden_layers=1), "no place for"),
        (tiny.model("StableLm"), "built-in"),
    ]:
        with pytest.raises(ValueError, match=reason):
            gs.Engine(model, adapters=adapters)
