"""What we cannot run exactly runs on stock, with one warning and a reason."""

import functools

import pytest
import tiny
import torch
import transformers as hf
from torch import nn
from transformers.models.llama import modeling_llama

import graphswitch as gs


def falls_back(call, reason):
    expected = call()
    with pytest.warns(gs.FallbackWarning, match=reason) as warned, gs.mode() as scope:
        results = [call(), call()]
    ours = [warning for warning in warned if warning.category is gs.FallbackWarning]
    assert [warning.filename for warning in ours] == [__file__]
    assert all(torch.equal(result, expected) for result in results)
    assert scope.report.accelerated == 0
    assert len(scope.report.fallbacks) == 1
    assert scope.report.fallbacks[0] in str(scope.report)
    with pytest.raises(gs.FallbackError, match=reason), gs.mode(strict=True), gs.mode("reference"):
        call()


def generating(model, **options):
    def call():
        torch.manual_seed(0)
        return model.generate(**{"max_new_tokens": 5} | tiny.prompts(4, 7) | options)

    return call


class Adapted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x


class OffsetNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) * (1 + self.weight) / self.weight


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


CHANGES = {
    "layers.1.mlp has a forward hook": lambda m: m.layers[1].mlp.register_forward_hook(lambda _, x, y: -y),
    "norm has a forward hook": lambda m: m.norm.register_forward_pre_hook(lambda _, x: -x[0]),
    "replaced by .*Adapted": lambda m: setattr(m.layers[0].self_attn, "q_proj", Adapted(64, 64)),
    "replaced by .*OffsetNorm": lambda m: setattr(m, "norm", OffsetNorm(64)),
    "replaced by .*ParametrizedLinear": lambda m: nn.utils.parametrizations.weight_norm(m.layers[0].mlp.up_proj),
    "forward replaced": lambda m: setattr(m.norm, "forward", doubled(m.norm.forward)),
    "activation Tanh": lambda m: setattr(m.layers[0].mlp, "act_fn", nn.Tanh()),
    "float64": lambda m: m.double(),
    "not causal": lambda m: setattr(m.config, "is_causal", False),
    "default cache": lambda m: setattr(m.config, "sliding_window", 3),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_to_the_model_after_a_first_call_takes_effect(reason):
    model = tiny.llama(tie_word_embeddings=True)
    tiny.generate(model, tiny.prompts(4))
    CHANGES[reason](model.model)
    falls_back(generating(model), reason)


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("assistant_early_exit", {"assistant_early_exit": 1, **tiny.prompts(6)}),
        ("output_attentions", {"output_attentions": True}),
        ("default cache", {"cache_implementation": "static"}),
    ],
)
def test_unsupported_arguments(model, reason, options):
    falls_back(generating(model, **options), reason)


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("attention_mask must be", {"attention_mask": torch.ones(1, 1, 4, 4, dtype=torch.bool)}),
        ("pack several sequences", {"position_ids": torch.tensor([[0, 1, 0, 1]]), "use_cache": False}),
        ("output_attentions", {"output_attentions": True}),
    ],
)
def test_unsupported_arguments_of_a_direct_call(model, reason, options):
    falls_back(torch.no_grad()(lambda: model(tiny.prompts(4)["input_ids"], **options).logits), reason)


def test_calling_the_body_alone(model):
    falls_back(torch.no_grad()(lambda: model.forward(**tiny.prompts(4)).logits), "call the whole model")


def test_another_architecture():
    config = hf.OPTConfig(hidden_size=16, ffn_dim=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=100)
    falls_back(generating(hf.OPTForCausalLM(config).eval()), "OPTForCausalLM is not a supported architecture")


def test_a_config_setting_that_is_not_understood():
    falls_back(generating(tiny.model("Gemma3", attn_logit_softcapping=5.0)), "sets attn_logit_softcapping to 5.0")


def test_padding_after_a_token_under_a_sliding_window():
    model, mask = tiny.model("Mistral", sliding_window=3), torch.tensor([[1, 0, 0, 1, 1, 1, 1]] * 2)
    falls_back(generating(model, attention_mask=mask), "pad on the left")


@pytest.mark.parametrize("make", [tiny.gpt2, functools.partial(tiny.llama, attention_dropout=0.5)])
def test_active_dropout(make):
    falls_back(generating(make().train()), r"model.eval\(\)")


def test_autocast(model):
    falls_back(torch.autocast("cpu")(generating(model)), "autocast")


def test_a_forward_pass_with_gradients_still_trains(model):
    def gradient():
        loss = model(**tiny.prompts(4)).logits.sum()
        return torch.autograd.grad(loss, model.lm_head.weight)[0]

    falls_back(gradient, "gradients enabled")


@pytest.mark.parametrize(("owner", "name"), [(modeling_llama.LlamaMLP, "forward"), (modeling_llama, "rotate_half")])
def test_patched_transformers_code(model, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    falls_back(generating(model), f"{name} has been patched")


def test_a_global_hook(model):
    with nn.modules.module.register_module_forward_hook(lambda *args: None):
        falls_back(generating(model), "global forward hook")


def test_transformers_own_recording_hooks_are_not_user_hooks(model):
    model(**tiny.prompts(4), output_hidden_states=True)
    assert model.model.layers[0]._forward_hooks
    assert torch.equal(tiny.generate(model, tiny.prompts(4)), tiny.generate(model, tiny.prompts(4), "stock"))


def test_stock_mode_is_not_a_fallback(model):
    with gs.mode("stock", strict=True) as scope:
        generating(model, num_beams=2)()
    assert (scope.report.fallbacks, scope.report.kernels) == ([], {})
