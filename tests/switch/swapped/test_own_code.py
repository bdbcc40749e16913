"""A model with no built-in support runs its own code, with our ops in place of torch's heavy ones."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import transformers as hf
from torch import nn
from torch.autograd import forward_ad
from transformers.models.stablelm import modeling_stablelm

import graphswitch as gs


@pytest.fixture
def model():
    return tiny.model("StableLm")


def ours(report, op="linear"):
    return sum(calls for kernel, calls in report.kernels.get(op, {}).items() if kernel.startswith("cpu/"))


def direct(model, mode="eager", inputs=None, **options):
    with gs.mode(mode, strict=True, **options) as scope, torch.no_grad():
        return model(**inputs or tiny.prompts(4, 7)), scope.report


@pytest.mark.parametrize("mode", ["eager", "reference"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True}, {"cache_implementation": "static"}])
def test_generate_gives_stock_s_tokens_and_the_report_says_how(model, mode, options):
    def run(mode):
        torch.manual_seed(0)
        with gs.mode(mode, strict=True) as scope:
            return model.generate(**tiny.prompts(4, 7), max_new_tokens=6, **options), scope.report

    (tokens, report), (expected, _) = run(mode), run("stock")
    assert torch.equal(tokens, expected)
    assert (report.accelerated, report.ways) == (1, {"swapped": 1})
    assert report.reasons == [
        "it ran its own code on graphswitch's kernels, because StableLmForCausalLM is not a built-in architecture"
    ]
    assert report.reasons[0] in str(report) and "1 swapped" in str(report)
    for op in ("linear", "dense_attention"):
        assert "definition" in report.kernels[op] if mode == "reference" else ours(report, op)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.usefixtures("undescribed")
@pytest.mark.parametrize("name", ["StableLm", "Olmoe", "Gemma2"])
def test_16_bit_logits_are_as_close_to_float32_s_as_stock_s(name, dtype):
    experts = {"num_experts": 2, "num_experts_per_tok": 2} if name == "Olmoe" else {"head_dim": 16}
    narrow, inputs = tiny.model(name, dtype, **experts), tiny.prompts(8)
    exact = direct(tiny.model(name, dtype, **experts).float(), "stock", inputs)[0].logits
    (swapped, report), (stock, _) = direct(narrow, inputs=inputs), direct(narrow, "stock", inputs)
    assert (swapped.logits - exact).norm() < 1.5 * (stock.logits - exact).norm()
    assert ours(report, "routed_linear" if name == "Olmoe" else "linear")


@pytest.mark.parametrize("name", ["StableLm", "Llama"])
@pytest.mark.parametrize("mode", ["eager", "replay"])
def test_hooks_fire_and_see_what_they_see_on_stock(name, mode):
    model, seen = tiny.model(name), []
    model.model.layers[0].register_forward_hook(lambda _, given, result: seen.append(result) or result + 0.5)
    model.model.layers[1].mlp.up_proj.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    expected, theirs = tiny.logits(model, tiny.prompts(6), "stock"), seen.copy()
    seen.clear()
    with gs.mode() as scope:
        logits = tiny.logits(model, tiny.prompts(6), mode)
    torch.testing.assert_close((logits, seen), (expected, theirs), rtol=0, atol=1e-4)
    assert scope.report.ways == {"swapped": 1}
    assert any("has a forward hook" in reason for reason in scope.report.reasons) == (
        name == "Llama" or mode != "eager"
    )


def test_other_threads_and_inner_stock_scopes_are_untouched(model):
    x, layer, results = torch.randn(5, 64), model.model.layers[0].mlp.up_proj, []
    expected = torch.no_grad()(layer)(x)

    def look(*_):
        thread = threading.Thread(target=torch.no_grad()(lambda: results.append(layer(x))))
        thread.start()
        thread.join()
        with gs.mode("stock"):
            results.append(layer(x))

    plain = ours(direct(model)[1])
    model.model.norm.register_forward_hook(look)
    with pytest.warns(gs.FallbackWarning, match="a thread that was started in the scope"):
        assert ours(direct(model)[1]) == plain
    assert len(results) == 2 and all(torch.equal(result, expected) for result in results)


def test_after_an_error_torch_s_ops_are_its_own(model):
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    with gs.mode() as scope, torch.no_grad():
        with pytest.raises(IndexError):
            model(torch.tensor([[tiny.VOCAB]]))
        nn.functional.linear(torch.ones(4), torch.ones(4, 4))
    assert not scope.report.kernels and torch._C._dispatch_tls_local_include_set().raw_repr() == keys


def test_gs_swap_applies(model, monkeypatch):
    monkeypatch.setattr(modeling_stablelm, "f_rotate_half", torch.zeros_like, raising=False)
    few = tiny.prompts(2, 4)  # even the portable kernels take so many tokens
    with gs.swap(modeling_stablelm.__name__):
        output, report = direct(model, inputs=few)
    monkeypatch.setattr(modeling_stablelm, "rotate_half", torch.zeros_like)
    torch.testing.assert_close(output.logits[1], direct(model, "stock", few)[0].logits[1], rtol=0, atol=1e-4)
    assert ours(report) and report.kernels[f"{modeling_stablelm.__name__}.rotate_half"] == {"f_rotate_half": 4}


@pytest.mark.parametrize("mode", ["eager", "replay"])
@pytest.mark.parametrize("name", ["StableLm", "Olmoe"])
def test_quantize_applies_and_follows_the_weights(name, mode):
    def run(model):
        with gs.mode(quantize="int8") as scope:
            return tiny.logits(model, tiny.prompts(6), mode, **tiny.forcing(torch.arange(4)[None] + 5)), scope.report

    def build():
        return tiny.model(name, **{"num_experts": 2, "num_experts_per_tok": 2} if name == "Olmoe" else {})

    model, changed = build(), build()
    (logits, report), exact = run(model), tiny.logits(model, tiny.prompts(6), "stock", max_new_tokens=1)
    assert 1e-3 < (logits[:, :1] - exact).norm() / exact.norm() < 0.1
    assert ours(report, "quantised_routed_linear" if name == "Olmoe" else "quantised_linear")
    assert ours(report) == (2 * 4 if name == "Olmoe" else 0)  # the routers
    for each in (model, changed):
        each.model.layers[1].self_attn.o_proj.weight.data.neg_()
    assert torch.equal(run(model)[0], run(changed)[0]) and not torch.equal(run(model)[0], logits)


def test_quantize_cache_is_reported_as_not_applied(model):
    with (
        pytest.warns(gs.FallbackWarning, match="quantize_cache needs the built-in decoder"),
        gs.mode(quantize_cache="int8"),
    ):
        model.generate(**tiny.prompts(4), max_new_tokens=2)


def test_invariant_demands_our_decoder(model):
    with pytest.raises(gs.FallbackError, match="invariant=True needs the built-in decoder"):
        direct(model, invariant=True)


def test_autocast_and_dropout_act_as_on_stock():
    model = tiny.gpt2().train()

    def run(mode):
        torch.manual_seed(0)
        with torch.autocast("cpu"):
            return direct(model, mode, tiny.prompts(7))

    (output, report), (expected, _) = run("eager"), run("stock")
    assert output.logits.dtype == torch.bfloat16 and ours(report)
    assert (output.logits - expected.logits).norm() < 0.03 * expected.logits.norm()


def test_forward_mode_derivatives_are_stock_s(model):
    vectors = torch.randn(1, 3, 64)
    model.set_attn_implementation("eager")
    with pytest.warns(gs.FallbackWarning, match="transformed"), gs.mode(), torch.no_grad(), forward_ad.dual_level():
        logits = model(inputs_embeds=forward_ad.make_dual(vectors, vectors)).logits
        assert forward_ad.unpack_dual(logits).tangent.any()


def test_an_encoder_with_gradients_warns_but_is_no_error_under_strict():
    config = hf.BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    encoder = hf.BertModel(config).eval()
    with pytest.warns(gs.FallbackWarning, match="gradients"), gs.mode(strict=True):
        expected = encoder(**tiny.prompts(4, 7)).last_hidden_state
    output, report = direct(encoder)
    torch.testing.assert_close(output.last_hidden_state, expected, rtol=0, atol=1e-5)
    assert expected.requires_grad and report.ways == {"encoder": 1}


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(32, 2, 48, dropout=0.0)

    def forward(self, x):
        return self.layer(x)

    @torch.no_grad()
    def twice(self, x):
        return self(self(x))


def test_any_module_under_gs_inference():
    module, x = Plain().eval(), torch.randn(5, 1, 32)
    wrapped = gs.inference(mode="eager", strict=True)(module)
    with gs.mode("stock") as outer:
        torch.testing.assert_close(wrapped.twice(x), module.twice(x), rtol=0, atol=1e-5)
        with torch.no_grad():
            torch.testing.assert_close(wrapped(x), module(x), rtol=0, atol=1e-5)
    assert (outer.report.accelerated, ours(outer.report), ours(outer.report, "attention_by_token")) == (2, 12, 3)


def test_a_user_s_kernel_gets_the_calls_on_the_model_s_own_weights(model, monkeypatch):
    monkeypatch.setattr(gs.ops.linear, "kernels", gs.ops.linear.kernels)
    addresses = set()

    @gs.ops.linear.kernel
    def spy(x, weights, float32):
        addresses.add(weights[0].matrix.data_ptr())
        return gs.ops.linear.definition(x, weights, float32)

    direct(model, inputs=tiny.prompts(200))
    assert addresses == {module.weight.data_ptr() for module in model.modules() if isinstance(module, nn.Linear)}


@pytest.mark.parametrize("is_defined_late", [False, True])
def test_a_direct_forward_is_swapped_and_skips_the_model_s_own_hooks(is_defined_late):
    def define():
        return type("Mine", (hf.StableLmForCausalLM,), {"forward": lambda self, x: self.lm_head(x)})

    config, kind, x = tiny.model("StableLm").config, None if is_defined_late else define(), torch.ones(2, 64)
    with gs.mode(strict=True) as scope, torch.no_grad():
        model = (kind or define())(config)
        model.register_forward_hook(lambda *_: 1 / 0)
        result = model.forward(x)
    torch.testing.assert_close(result, model.lm_head(x))
    assert (scope.report.accelerated, ours(scope.report)) == (1, 1) and type(model).forward.__module__ == __name__
    assert not hasattr(type(model).forward, "__wrapped__")


def test_a_compiled_function_in_another_thread_is_untouched(model):
    compiled = torch.compile(lambda ids: model.forward(ids, use_cache=False).logits, backend="eager", fullgraph=True)
    ids = tiny.prompts(4)["input_ids"]
    with gs.mode(strict=True) as scope, ThreadPoolExecutor(1) as pool:
        result = pool.submit(compiled, ids).result()
    assert torch.equal(result, model(ids).logits) and not scope.report.kernels


class Doubling(torch.autograd.Function):
    generate_vmap_rule = True
    forward, setup_context = staticmethod(lambda x: 2 * x), staticmethod(lambda *_: None)


HIGHER_ORDER = {
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "a custom function under vmap": torch.vmap(Doubling.apply),
}


@pytest.mark.parametrize("mode", ["eager", "replay"])
@pytest.mark.parametrize("name", HIGHER_ORDER)
def test_a_model_may_use_torchs_higher_order_ops(model, name, mode):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: HIGHER_ORDER[name](output))
    inputs = tiny.prompts(4, 7)
    with gs.mode() as scope:
        logits = tiny.logits(model, inputs, mode, max_new_tokens=4)
    torch.testing.assert_close(logits, tiny.logits(model, inputs, "stock", max_new_tokens=4), atol=5e-5, rtol=0)
    assert ours(scope.report) > 0


@pytest.mark.long
def test_a_model_may_use_flex_attention():
    model, inputs = tiny.llama(attn_implementation="flex_attention"), tiny.prompts(7)
    (ours_, report), (theirs, _) = (direct(model, mode, inputs) for mode in ("eager", "stock"))
    torch.testing.assert_close(ours_.logits, theirs.logits, atol=5e-5, rtol=0)
    assert ours(report) > 0
