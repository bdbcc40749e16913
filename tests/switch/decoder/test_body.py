"""A body that we describe runs on the built-in decoder, whatever is built on it."""

import gc
import weakref

import pytest
import tiny
import torch
import transformers as hf

import graphswitch as gs


def compare(call, mode="eager", calls=1):
    with torch.no_grad():
        with gs.mode(mode, strict=True) as scope:
            result = call()
        torch.testing.assert_close(result, call(), rtol=0, atol=1e-4)
    assert (scope.report.accelerated, scope.report.ways) == (calls, {"decoder": calls}), scope.report.reasons
    assert "paged_attention" in scope.report.kernels
    return scope.report


@pytest.mark.parametrize("name", ["Llama", "Mixtral", "Gemma3", "GPT2"])
def test_the_body_alone_gives_stock_s_output(name):
    body = (tiny.gpt2() if name == "GPT2" else tiny.model(name)).base_model

    def call():
        output = body(**tiny.prompts(6, 6), output_hidden_states=True)
        return output.last_hidden_state, output.hidden_states, hash((type(output), *output))

    compare(call)


@pytest.mark.parametrize("kind", [hf.LlamaForSequenceClassification, hf.LlamaForTokenClassification])
def test_a_classifier_or_reward_head(kind):
    model = tiny.randomised(kind(tiny.llama(num_labels=1).config), torch.float32, 0)
    inputs = {name: tensor.flip(1) for name, tensor in tiny.prompts(4, 7).items()}
    compare(lambda: model(**inputs).logits[:, :4])


class Biased(hf.LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **options):
        output = super().forward(input_ids, attention_mask, position_ids, **options)
        output.logits = output.logits.flip(-1)
        return output


@pytest.mark.parametrize("mode", ["eager", "replay"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_a_subclass_with_its_own_forward(model, mode, options):
    model.__class__ = Biased
    report = compare(lambda: model.generate(**tiny.prompts(4, 7), max_new_tokens=6, **options), mode)
    assert report.captures == (mode == "replay")


def test_a_direct_forward_and_a_hook_on_the_head(model):
    compare(lambda: model.forward(**tiny.prompts(4)).logits)
    model.lm_head.register_forward_hook(lambda _, given, result: -result)
    compare(lambda: model.generate(**tiny.prompts(4), max_new_tokens=3))


def test_it_follows_changes_and_keeps_nothing_alive():
    def run(body):
        for change in (lambda: None, lambda: body.layers.pop(1), lambda: body.half().float()):
            change()
            compare(lambda: body(**tiny.prompts(4), use_cache=False).last_hidden_state)
        return weakref.ref(body.norm.weight)

    weight = run(tiny.llama().model)
    gc.collect()
    assert weight() is None
