"""What the decoder cannot run exactly runs swapped, or else on stock with one warning. Each has a reason."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import transformers as hf
from torch import nn
from torch.ao.nn import qat
from torch.ao.quantization import default_qat_qconfig, disable_observer
from transformers import masking_utils
from transformers.models.cohere import modeling_cohere
from transformers.models.gemma3 import modeling_gemma3
from transformers.models.gpt2 import modeling_gpt2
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


def runs_swapped(call, reason):
    expected = call()
    for mode in ("eager", "replay"):
        with gs.mode(mode, strict=True) as scope:
            torch.testing.assert_close(call(), expected, rtol=0, atol=1e-4)
        assert scope.report.accelerated == 1 and "decoder" not in scope.report.ways
        assert re.search(reason, scope.report.reasons[0])
    with pytest.raises(gs.FallbackError, match=reason), gs.mode(strict=True, invariant=True):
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
    "replaced by .*qat.*Linear": lambda m: setattr(
        m.layers[0].self_attn, "q_proj", qat.Linear(64, 64, qconfig=default_qat_qconfig).apply(disable_observer)
    ),
    "forward replaced": lambda m: setattr(m.norm, "forward", doubled(m.norm.forward)),
    "activation Tanh": lambda m: setattr(m.layers[0].mlp, "act_fn", nn.Tanh()),
    "not causal": lambda m: setattr(m.config, "is_causal", False),
    "default cache": lambda m: setattr(m.config, "sliding_window", 3),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_to_the_model_after_a_first_call_takes_effect(reason):
    model = tiny.llama(tie_word_embeddings=True)
    tiny.generate(model, tiny.prompts(4))
    CHANGES[reason](model.model)
    runs_swapped(generating(model), reason)


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("output_attentions", {"output_attentions": True}),
        ("default cache", {"cache_implementation": "static"}),
    ],
)
def test_unsupported_arguments(model, reason, options):
    runs_swapped(generating(model, **options), reason)


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("attention_mask must be", {"attention_mask": torch.ones(1, 1, 4, 4, dtype=torch.bool)}),
        ("pack several sequences", {"position_ids": torch.tensor([[0, 1, 0, 1]]), "use_cache": False}),
        ("output_attentions", {"output_attentions": True}),
    ],
)
def test_unsupported_arguments_of_a_direct_call(model, reason, options):
    runs_swapped(torch.no_grad()(lambda: model(tiny.prompts(4)["input_ids"], **options).logits), reason)


def test_float64(model):
    falls_back(generating(model.double()), "float64")


def test_early_exit_runs_in_transformers_loop(model):
    call = generating(model, assistant_early_exit=1, **tiny.prompts(6))
    with gs.mode(strict=True) as scope:
        tokens = call()
    assert torch.equal(tokens, call()) and "paged_attention" in scope.report.kernels


def test_a_patched_function_of_torch(model, monkeypatch):
    monkeypatch.setattr(
        nn.functional, "scaled_dot_product_attention", doubled(nn.functional.scaled_dot_product_attention)
    )
    runs_swapped(generating(model), "scaled_dot_product_attention has been patched")


def test_another_architecture():
    config = hf.OPTConfig(hidden_size=16, ffn_dim=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=100)
    runs_swapped(generating(hf.OPTForCausalLM(config).eval()), "OPTForCausalLM is not a built-in architecture")


def test_a_config_setting_that_is_not_understood():
    runs_swapped(generating(tiny.model("Gemma3", attn_logit_softcapping=5.0)), "sets attn_logit_softcapping to 5.0")


def test_padding_after_a_token_under_a_sliding_window():
    model, mask = tiny.model("Mistral", sliding_window=3), torch.tensor([[1, 0, 0, 1, 1, 1, 1]] * 2)
    runs_swapped(generating(model, attention_mask=mask), "pad on the left")


@pytest.mark.parametrize("make", [tiny.gpt2, functools.partial(tiny.llama, attention_dropout=0.5)])
def test_active_dropout(make):
    runs_swapped(generating(make().train()), r"model.eval\(\)")


def test_autocast(model):
    runs_swapped(torch.autocast("cpu")(generating(model)), "autocast")


def test_a_forward_pass_with_gradients_still_trains(model):
    def gradient():
        loss = model(**tiny.prompts(4)).logits.sum()
        return torch.autograd.grad(loss, model.lm_head.weight)[0]

    falls_back(gradient, "gradients enabled")


@pytest.mark.parametrize(("owner", "name"), [(modeling_llama.LlamaMLP, "forward"), (modeling_llama, "rotate_half")])
def test_patched_transformers_code(model, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    runs_swapped(generating(model), f"{name} has been patched")


@pytest.mark.parametrize(
    ("home", "name", "build"),
    [
        *((modeling_llama, f"Llama{part}", tiny.llama) for part in ("RMSNorm", "MLP")),
        (modeling_gpt2, "GPT2MLP", tiny.gpt2),
        (modeling_gemma3, "Gemma3TextScaledWordEmbedding", lambda: tiny.model("Gemma3")),
        *((nn, name, tiny.gpt2) for name in ("Linear", "LayerNorm", "Embedding", "Dropout")),
    ],
)
@pytest.mark.parametrize("poses", [False, True], ids=["a subclass", "one that takes its name and module"])
def test_a_class_that_was_rebound_before_the_model_was_built(monkeypatch, home, name, build, poses):
    stock = getattr(home, name)
    members = {"forward": doubled(stock.forward), "__module__": stock.__module__ if poses else __name__}
    monkeypatch.setattr(home, name, type(name, (stock,), members))
    runs_swapped(generating(build()), f"{name}.forward has been patched" if poses else f"{name} has been replaced by")


def test_a_class_that_was_rebound_to_another_model_s(monkeypatch):
    monkeypatch.setattr(modeling_llama, "LlamaRMSNorm", modeling_gemma3.Gemma3RMSNorm)
    runs_swapped(generating(tiny.llama()), "LlamaRMSNorm has been replaced by .*Gemma3RMSNorm")


def test_a_class_that_was_rebound_afterwards_leaves_the_model_on_our_ops(model, monkeypatch):
    expected = generating(model)()
    monkeypatch.setattr(modeling_llama, "LlamaRMSNorm", OffsetNorm)
    with gs.mode(strict=True) as scope:
        assert torch.equal(generating(model)(), expected)
    assert scope.report.accelerated == 1


@pytest.mark.parametrize(
    ("owner", "name", "other"),
    [
        (modeling_llama, "rotate_half", modeling_cohere.rotate_half),
        (modeling_llama, "apply_rotary_pos_emb", modeling_cohere.apply_rotary_pos_emb),
        (modeling_llama, "create_causal_mask", masking_utils.create_bidirectional_mask),
        (modeling_llama, "create_causal_mask", lambda **arguments: None),
        (modeling_llama.LlamaRMSNorm, "forward", modeling_cohere.CohereLayerNorm.forward),
        (modeling_llama.LlamaMLP, "__call__", doubled(nn.Module.__call__)),
    ],
)
def test_code_that_was_taken_from_elsewhere(model, monkeypatch, owner, name, other):
    monkeypatch.setattr(owner, name, other)
    runs_swapped(generating(model), f"{name} has been patched")


@pytest.mark.parametrize("in_class", [True, False])
def test_a_patched_method_that_forward_calls_acts_from_the_next_token(monkeypatch, in_class):
    def patch(ids, scores):
        if ids.shape[1] == 9:
            monkeypatch.setattr(owner, "_norm", doubled(owner._norm))
        return scores

    def scores():
        options = {"logits_processor": [patch], "return_dict_in_generate": True, "output_scores": True}
        try:
            return generating(model, **options)().scores
        finally:
            monkeypatch.undo()
            vars(model.model.norm).pop("_norm", None)

    model = tiny.model("Gemma3")
    owner = modeling_gemma3.Gemma3RMSNorm if in_class else model.model.norm
    expected = scores()
    with gs.mode() as scope:
        torch.testing.assert_close(scores(), expected, rtol=0, atol=1e-4)
    assert re.search("_norm (has been patched|replaced)", scope.report.reasons[0])


def test_a_global_hook(model):
    with nn.modules.module.register_module_forward_hook(lambda *args: None):
        runs_swapped(generating(model), "global forward hook")


def test_transformers_own_hooks_are_not_user_hooks(model):
    model.enable_input_require_grads()
    model(**tiny.prompts(4), output_hidden_states=True)
    assert model.model.layers[0]._forward_hooks
    with gs.mode(invariant=True):
        assert torch.equal(tiny.generate(model, tiny.prompts(4)), tiny.generate(model, tiny.prompts(4), "stock"))


def test_stock_mode_is_not_a_fallback(model):
    with gs.mode("stock", strict=True) as scope:
        generating(model, num_beams=2)()
    assert (scope.report.fallbacks, scope.report.kernels) == ([], {})


def test_a_compiled_model(model):
    wrapper = torch.compile(model, backend="eager")
    falls_back(torch.no_grad()(lambda: wrapper(**tiny.prompts(4)).logits), "wrapped by torch.compile")


@pytest.mark.parametrize("depth", [1, 2])
def test_a_thread_that_a_scope_starts_and_that_has_none_of_its_own(model, depth):
    def in_thread(function):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function).result()

    call = generating(model) if depth == 1 else functools.partial(in_thread, generating(model))
    with pytest.warns(gs.FallbackWarning, match="a thread that was started in the scope"), gs.mode() as scope:
        result = in_thread(call)
    assert torch.equal(result, call()) and (scope.report.accelerated, len(scope.report.fallbacks)) == (0, 1)
    with gs.mode(strict=True):
        in_thread(gs.inference(generating(model)))
        with pytest.raises(gs.FallbackError):
            in_thread(call)


@pytest.mark.parametrize("route", ["generate", "model", "body"])
def test_false_is_a_request_too(model, route):
    def call(**more):
        if route == "generate":
            return model.generate(
                ids, max_new_tokens=1, return_dict_in_generate=True, output_logits=True, **more
            ).logits[0]
        with torch.no_grad():
            return (model if route == "model" else model.model)(ids, **more)[0]

    ids = tiny.prompts(6)["input_ids"]
    with gs.mode(strict=True) as scope:
        call(output_attentions=False, is_causal=None)
    assert scope.report.ways == {"decoder": 1}
    runs_swapped(lambda: call(is_causal=False), "is_causal is not supported")


@pytest.mark.parametrize("outputs", [1, 90, 104])
def test_an_output_layer_of_another_size_gives_stock_s_logits(model, outputs):
    model.lm_head, inputs = nn.Linear(64, outputs, bias=False), tiny.prompts(6, 3)
    call = torch.no_grad()(lambda: model(**inputs).logits[inputs["attention_mask"] > 0])
    with gs.mode(strict=True) as scope:
        found = call()
    torch.testing.assert_close(found, call(), rtol=0, atol=1e-4)
    assert scope.report.ways == {"decoder": 1}  # its body, under its own head
    assert found.shape[1] == outputs
