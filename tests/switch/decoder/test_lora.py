import peft
import pytest
import tiny
import torch
from sweeps import graph_is_long

import graphswitch as gs


def adapted(model, **options):
    torch.manual_seed(0)
    settings = {"r": 8, "lora_alpha": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings)).eval()


def agreeing(model, mode, is_unmerged):
    inputs = tiny.prompts(9, 4)
    with gs.mode(mode, strict=True) as scope, torch.no_grad():
        ours = tiny.logits(model, inputs, mode), model(**inputs).logits, model(**inputs).logits
    with torch.no_grad():
        theirs = tiny.logits(model, inputs, "stock"), *[model(**inputs).logits] * 2
    torch.testing.assert_close(ours, theirs, atol=5e-5, rtol=0)
    assert (scope.report.accelerated, "add_low_rank" in scope.report.kernels) == (3, is_unmerged)
    return ours[1]


@graph_is_long
def test_adapters_unmerged_toggled_switched_and_merged(model, mode):
    model = adapted(model)
    first = agreeing(model, mode, True)
    with model.disable_adapter():
        assert not torch.allclose(agreeing(model, mode, False), first, atol=0.01)
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["v_proj", "lm_head"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])
    assert not torch.allclose(agreeing(model.eval(), mode, True), first, atol=0.01)
    model.set_adapter("default")
    model.merge_adapter()
    torch.testing.assert_close(agreeing(model, mode, False), first, atol=1e-4, rtol=0)
    torch.testing.assert_close(agreeing(model.merge_and_unload(), mode, False), first, atol=1e-4, rtol=0)


@torch.no_grad()
def test_wrapping_a_model_after_its_first_call_takes_effect(model, mode):
    before = agreeing(model, mode, False)
    assert not torch.allclose(agreeing(adapted(model), mode, True), before, atol=0.01)


def test_switching_between_adapters_captures_nothing_again(model):
    def run(name):
        model.set_adapter(name)
        with gs.mode("replay") as scope:
            return tiny.logits(model, tiny.prompts(9), "replay"), scope.report.captures

    model = adapted(model)
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["v_proj"], init_lora_weights=False))
    logits, captures = zip(*map(run, ["default", "other"] * 2), strict=True)
    assert captures == (1, 1, 0, 0)
    assert torch.equal(logits[0], logits[2]) and torch.equal(logits[1], logits[3])
    assert not torch.equal(logits[0], logits[1])


@graph_is_long
@torch.no_grad()
def test_adapter_names_give_each_row_its_own_adapter_and_the_bits_that_it_has_alone(model, mode):
    model, names = adapted(model), ["other", "__base__", "default", "other"]
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["v_proj"], init_lora_weights=False))
    inputs = tiny.padded([*tiny.ids(40) * 3, *tiny.ids(5)])

    def run(mode):
        with gs.mode(mode, strict=True) as scope:
            results = [tiny.logits(model.eval(), inputs, mode, adapter_names=names)]
            results.append(tiny.generate(model, inputs, mode, num_beams=2, adapter_names=names))
            results.append(model(**inputs, adapter_names=names).logits)
            results.append(model(inputs["input_ids"][:3], adapter_names=names[:3]).logits)
        assert mode == "stock" or (
            scope.report.ways == {"decoder": 4} and "add_routed_low_rank" in scope.report.kernels
        )
        return results

    torch.testing.assert_close(ours := run(mode), run("stock"), atol=5e-5, rtol=0)
    if mode in ("eager", "replay"):
        assert torch.equal(ours[0][2:3], tiny.logits(model, tiny.prompts(40), mode))
    with gs.mode(mode), pytest.raises(ValueError, match="Length of `adapter_names`"):
        model.generate(**inputs, adapter_names=names[:2], max_new_tokens=2)


@torch.no_grad()
def test_toggling_inside_one_scope(model):
    model, inputs = adapted(model), tiny.prompts(1)
    with gs.mode("replay", strict=True):
        on = [model(**inputs).logits for _ in range(3)]
        with model.disable_adapter():
            off = model(**inputs).logits
        assert torch.equal(model(**inputs).logits, on[0])
    with model.disable_adapter():
        torch.testing.assert_close(off, model(**inputs).logits, atol=5e-5, rtol=0)


@pytest.mark.parametrize("name", ["Qwen3_5", "Qwen3Next", "Lfm2", "Gemma4"])
def test_other_kinds_of_layer(name):
    model = tiny.model(name, num_experts=0)
    names = [name for name, module in model.model.named_modules() if isinstance(module, torch.nn.Linear)]
    agreeing(adapted(model, target_modules=names), "replay", True)


def test_gpt2_s_transposed_weights():
    agreeing(adapted(tiny.gpt2(), fan_in_fan_out=True, use_rslora=True), "replay", True)


def test_float32_adapters_on_a_bfloat16_model_in_the_engine():
    model, (prompt,) = adapted(tiny.llama(torch.bfloat16)), tiny.ids(9)
    (result,) = gs.Engine(model).generate([prompt], gs.SamplingParams(8))
    assert tiny.generate(model, tiny.padded([prompt]))[0].tolist() == prompt + result.token_ids
    ours, theirs = (tiny.logits(model, tiny.padded([prompt]), each, max_new_tokens=1) for each in ("eager", "stock"))
    truth = tiny.logits(model.float(), tiny.padded([prompt]), "stock", max_new_tokens=1)
    assert (ours - truth).norm() <= (theirs - truth).norm()


@pytest.mark.parametrize(
    ("options", "reason"), [({"use_dora": True}, "not plain LoRA"), ({"lora_dropout": 0.5}, "eval")]
)
def test_what_is_not_plain_lora_runs_swapped(model, options, reason):
    def generate(mode):
        torch.manual_seed(0)
        return tiny.generate(model, tiny.prompts(3), mode)

    model = adapted(model, **options).train()
    with gs.mode() as scope:
        assert torch.equal(generate("eager"), generate("stock"))
    assert scope.report.ways == {"swapped": 1} and reason in scope.report.reasons[0]
