"""The engine reads a folder as `from_pretrained` does, and answers as `generate` does."""

import json
import threading

import peft
import pytest
import tiny
import torch
import transformers as hf
from engine.parallel.launching import engine, on_ranks, saved

import graphswitch as gs

PROMPT, PARAMS = tiny.ids(9)[0], gs.SamplingParams(8, logprobs=True)


def on_stock(model, prompt=PROMPT):
    return model.generate(torch.tensor([prompt]), max_new_tokens=8)[0, len(prompt) :].tolist()


def with_adapter(model, base, folder):
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    model = type(model).from_pretrained(saved(model, base))
    peft.get_peft_model(model, lora).save_pretrained(folder)
    return str(folder)


def answers(folders, degree=None):
    results = []
    for folder in folders:
        with engine(folder, tensor_parallel=degree) as opened:
            results.append(None if opened.rank else opened.generate(PROMPT, PARAMS)[0])
        assert "add_low_rank" in opened.report.kernels
    return results


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_beside_its_model_or_alone_on_one_rank_or_two(tmp_path):
    models = [tiny.llama(), tiny.model("Phi3"), tiny.gpt2()]
    folders = [with_adapter(model, tmp_path / f"{i}", tmp_path / f"{i}") for i, model in enumerate(models)]
    folders.append(with_adapter(tiny.llama(), tmp_path / "base", tmp_path / "alone"))
    expected = [on_stock(hf.AutoModelForCausalLM.from_pretrained(folder)) for folder in folders]
    assert expected[0] == expected[3] != on_stock(tiny.llama())
    for whole, split, tokens in zip(answers(folders), on_ranks(2, answers, folders, 2)[0], expected, strict=True):
        assert whole.token_ids == split.token_ids == tokens
        assert whole.text == split.text != ""
        assert split.logprobs == pytest.approx(whole.logprobs, abs=1e-4)


@pytest.mark.parametrize("is_alone", [True, False])
def test_weights_that_the_base_lacks_are_refused_under_an_adapter_too(tmp_path, is_alone):
    folder = with_adapter(tiny.llama(), tmp_path, tmp_path / "alone" if is_alone else tmp_path)
    edit_config(tmp_path, attention_bias=True)
    with pytest.raises(ValueError, match="lacks 8 weights"):
        engine(folder)


def test_an_adapter_whose_base_is_gone_says_so(tmp_path):
    folder = with_adapter(tiny.llama(), tmp_path / "base", tmp_path / "alone")
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="the base of the adapter"):
        engine(folder)


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_the_class_goes_by_the_model_s_type_unless_the_checkpoint_brings_its_own(tmp_path):
    saved(tiny.llama(), tmp_path), edit_config(tmp_path, architectures=["LLaMAForCausalLM"])
    with engine(tmp_path) as opened:
        assert opened.generate(PROMPT, PARAMS)[0].token_ids == on_stock(tiny.llama())
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "own.LLaMAForCausalLM"})
    with pytest.raises(ValueError, match="LLaMAForCausalLM is not a supported"):
        engine(tmp_path)


@pytest.mark.parametrize(
    "rope", [{"rope_type": "yarn", "original_max_position_embeddings": 64}, {"rope_type": "linear"}]
)
def test_a_stretched_rope_stretches_the_context(rope):
    model = tiny.model("Qwen2", max_position_embeddings=64, rope_parameters=rope | {"factor": 4.0, "rope_theta": 1e4})
    with gs.Engine(model, strict=True) as opened:
        for prompt in tiny.ids(60, 100):
            assert opened.generate(prompt, PARAMS)[0].token_ids == on_stock(model, prompt)
        with pytest.raises(ValueError, match="context is 256"):
            opened.submit(tiny.ids(256)[0])


def test_the_engine_and_another_user_of_its_tokenizer_do_not_disturb_each_other(model):
    def truncate():
        while not is_over.is_set():
            lengths.add(len(tokenizer(text, truncation=True, max_length=4)["input_ids"]))

    tokenizer, text, is_over, lengths = tiny.tokenizer(), "a long prompt " * 9, threading.Event(), set()
    with gs.Engine(model, tokenizer) as opened:
        (thread := threading.Thread(target=truncate)).start()
        try:
            results = opened.generate([text] * 500, gs.SamplingParams(1))
        finally:
            is_over.set(), thread.join()
        assert ({len(result.prompt_token_ids) for result in results}, lengths) == ({len(text)}, {4})
        assert tokenizer.backend_tokenizer.truncation["max_length"] == 4
        tokenizer.add_tokens(["long"])
        with pytest.raises(ValueError, match="token id 97"):
            opened.submit(text)


@pytest.mark.parametrize("speculate", [None, "ngram"])
@pytest.mark.parametrize("place", ["model.layers.0.mlp.down_proj.weight", "lm_head.weight"])
def test_greedy_decoding_of_nan_is_an_error(model, mode, speculate, place):
    model.get_parameter(place).data[5, 5] = torch.nan
    with gs.Engine(model, tiny.tokenizer(), mode=mode, speculate=speculate) as opened:
        with pytest.raises(RuntimeError, match="NaN"):
            opened.generate([5, 6] * 4, PARAMS)
        repaired = gs.SamplingParams(3, logits_processors=[hf.InfNanRemoveLogitsProcessor()])
        assert opened.generate([5, 6] * 4, repaired)[0].finish_reason == "length"
