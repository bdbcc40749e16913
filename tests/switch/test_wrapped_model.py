"""`gs.inference(model)`."""

import copy

import tiny
import torch
import transformers as hf

import graphswitch as gs


def test_its_calls_and_generate_run_in_the_mode_and_all_else_is_the_model_s(model):
    inputs, wrapped = tiny.prompts(5), gs.inference(mode="replay", strict=True)(model).eval().to("cpu")
    with gs.mode("stock") as outer, torch.no_grad():
        assert torch.equal(wrapped.generate(**inputs, max_new_tokens=4), model.generate(**inputs, max_new_tokens=4))
        for call in (wrapped, wrapped.forward, copy.deepcopy(wrapped)):
            torch.testing.assert_close(call(**inputs).logits, model(**inputs).logits, rtol=0, atol=5e-5)
    assert (outer.report.accelerated, outer.report.captures) == (4, 1)
    wrapped.label = "mine"
    assert (model.label, wrapped.config, isinstance(wrapped, hf.LlamaForCausalLM)) == ("mine", model.config, True)


def test_a_pipeline_takes_it(model):
    pipeline = hf.pipeline(
        "text-generation", gs.inference(mode="eager")(model), tokenizer=tiny.tokenizer(), device="cpu"
    )
    with gs.mode("stock") as outer:
        pipeline("Hello", max_new_tokens=3)
    assert outer.report.accelerated == 1
