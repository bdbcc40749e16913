"""Direct calls of the model, kept caches and beams, each against stock."""

import copy
import gc
import weakref

import cores
import pytest
import tiny
import torch
import transformers as hf

import graphswitch as gs

KINDS = {"llama": tiny.llama, "gpt2": tiny.gpt2} | {
    name: lambda name=name: tiny.model(name) for name in ("Gemma3", "GraniteMoe", "DeepseekV3")
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
IDS = tiny.prompts(9)["input_ids"]


def as_stock(function, mode="eager", grad_mode=torch.no_grad):
    with grad_mode():
        expected = function()
        with gs.mode(mode, strict=True) as scope:
            actual = function()
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-5)
    assert scope.report.accelerated > 0
    assert ("definition" in scope.report.kernels["linear"]) == (mode == "reference")
    return scope.report


def tensors(cache):
    return [(layer.keys, layer.values) for layer in cache.layers]


def loop(model, inputs, cache=None, name="past_key_values", steps=5):
    ids, mask, outputs = inputs["input_ids"], inputs["attention_mask"], []
    for _ in range(steps):
        outputs.append(model(ids, attention_mask=mask, **{name: cache}))
        ids, cache = outputs[-1].logits[:, -1:].argmax(-1), tiny.cache_of(outputs[-1])
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
    return [output.logits[:, -1] for output in outputs], cache


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_a_cached_loop_is_captured_and_its_earlier_logits_stay_valid(model, mode, grad_mode):
    report = as_stock(lambda: loop(model, tiny.prompts(9, 4, 30))[0], mode, grad_mode)
    assert (report.accelerated, report.captures) == (5, mode in ("graph", "replay"))


@each_kind
def test_the_caller_s_own_cache_is_updated_in_place(make):
    def run():
        cache = hf.DynamicCache(config=model.config)
        logits, returned = loop(model, tiny.prompts(9, 9), cache)
        assert returned is cache
        return logits, cache.get_seq_length(), tensors(cache)

    model = make()
    as_stock(run, "replay")


@each_kind
@pytest.mark.parametrize("mask", [[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 0, 1, 1]], ids=["right", "left", "hole"])
def test_scoring_gives_stock_s_logits_loss_and_hidden_states_even_at_the_padding(make, mask):
    def run():
        output = model(ids, attention_mask=torch.tensor([[1] * 5, mask]), labels=ids, output_hidden_states=True)
        kinds.append((type(output), list(output)))
        return output.logits, output.loss, output.hidden_states, tensors(tiny.cache_of(output))

    model, ids, kinds = make(), tiny.prompts(5, 5)["input_ids"], []
    as_stock(run)
    assert kinds[0] == kinds[1]


def test_options_of_a_call(model, mode):
    inputs = tiny.prompts(30, 7)
    as_stock(lambda: model(inputs["input_ids"].flip(1), inputs["attention_mask"].flip(1)).logits, mode)
    as_stock(lambda: model(IDS.int(), use_cache=False, return_dict=False, logits_to_keep=2), mode)
    as_stock(
        lambda: model(IDS, logits_to_keep=torch.tensor([4, 0]), position_ids=3 * torch.arange(9)[None]).logits, mode
    )
    with gs.mode(mode), torch.no_grad(), pytest.raises(IndexError, match="token id 97"):
        model(torch.tensor([[97]]))


@each_kind
def test_inputs_embeds(make):
    model = make()
    vectors = torch.randn(2, 5, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    as_stock(lambda: model(inputs_embeds=vectors).logits)
    assert as_stock(lambda: model.generate(inputs_embeds=vectors, max_new_tokens=6), "replay").accelerated == 1


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 2, "output_scores": True, "return_dict_in_generate": True},
        {"output_hidden_states": True, "return_dict_in_generate": True},
        {"attention_mask": torch.tensor([[1] * 4 + [0] * 3, [1] * 7])},
        {"position_ids": 2 * torch.arange(7).expand(2, 7)},
        {"use_cache": False, "num_beams": 2},
        {"custom_generate": lambda model, ids, **_: model(ids).logits},
    ],
    ids=lambda options: "-".join(options),
)
def test_generate_s_other_loops_run_on_our_ops(model, mode, options):
    def run():
        result = model.generate(**tiny.prompts(4, 7) | {"max_new_tokens": 9} | options)
        return result if torch.is_tensor(result) else {k: v for k, v in result.items() if not isinstance(v, hf.Cache)}

    assert as_stock(run, mode).accelerated == 1


@each_kind
def test_beams_share_their_prompt_s_blocks(make):
    def note(ids, scores):
        in_use.append(pool.in_use)
        return scores

    model, in_use = make(), []
    pool = cores.shared(model).cache.pool
    as_stock(lambda: model.generate(**tiny.prompts(320), num_beams=4, max_new_tokens=40, logits_processor=[note]))
    assert 10 < max(in_use) <= 10 + 4 * 2
    gc.collect()
    assert pool.in_use == 0


@each_kind
@pytest.mark.parametrize("made_by", ["stock", "eager"])
def test_a_prefix_can_be_copied_continued_twice_and_cropped(make, made_by):
    def run():
        with gs.mode(made_by if gs.current_mode() else "stock"):
            model(IDS, past_key_values=(prefix := hf.DynamicCache()))
        copies, results = [copy.deepcopy(prefix) for _ in range(2)], []
        for cache, more in zip([*copies, prefix], tiny.ids(3, 40, 1), strict=True):
            results.append(
                model.generate(**tiny.padded([IDS[0].tolist() + more]), past_key_values=cache, max_new_tokens=4)
            )
        copies[0].crop(-4)
        branch = copy.deepcopy(copies[1])
        branch.crop(-30)
        branch.batch_repeat_interleave(2)
        results.append(model(torch.tensor([[5], [6]]), past_key_values=branch).logits)
        results += [model(torch.tensor([[7, 8]]), past_key_values=cache).logits for cache in (*copies, prefix)]
        return results, [tensors(cache) for cache in (*copies, prefix, branch)]

    model = make()
    as_stock(run, "replay")


def test_ready_made_keys_and_values_and_edits_to_a_cache_are_honoured(model, mode):
    def run():
        keys = torch.randn(2, 2, 1, 2, 6, 16, generator=torch.Generator().manual_seed(0))
        cache = hf.DynamicCache([tuple(layer) for layer in keys])
        first = model.generate(
            IDS, attention_mask=torch.ones(1, 15, dtype=int), past_key_values=cache, max_new_tokens=3
        )
        cache.layers[0].values.mul_(2)
        cache.layers[1].keys = torch.ones(1, 2, 17, 16)
        mask = (torch.arange(18) % 3 > 0)[None]
        return first, model(IDS[:, :1], past_key_values=cache, attention_mask=mask).logits, tensors(cache)

    as_stock(run, mode)


def test_a_sliding_cache_passes_between_stock_and_us():
    def run():
        cache, logits = hf.DynamicCache(config=model.config), []
        for index in range(6):
            with gs.mode("stock" if index % 2 else gs.current_mode() or "stock"):
                logits.append(model(IDS[:, : 1 + index], past_key_values=cache).logits)
        return logits

    model = tiny.model("Gemma3")
    as_stock(run)


def test_rollouts_see_each_optimizer_step_and_conversion(mode):
    def run():
        model, results = tiny.llama(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.02, fused=True)
        for _ in range(3):
            results += [model.generate(IDS, max_new_tokens=3), loop(model, tiny.prompts(5), steps=3)[0]]
            with torch.enable_grad(), gs.mode("stock"):
                model(IDS, labels=IDS).loss.backward()
            optimizer.step()
        return results, loop(model.half().float(), tiny.prompts(5), steps=3)[0]

    as_stock(run, mode)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.model.layers[0].self_attn, "scaling", 1.0),
        lambda m: setattr(m.model.norm, "weight", torch.nn.Parameter(torch.ones(64))),
        lambda m: setattr(w := m.model.layers[0].self_attn.o_proj.weight, "data", w.data.T),
        lambda m: setattr(m, "lm_head", tiny.llama(seed=1).lm_head),
        lambda m: setattr(m.config, "num_hidden_layers", 1),
        lambda m: m.model.norm.register_forward_hook(lambda _, x, y: -y),
        lambda m: m.register_forward_pre_hook(lambda _, x: x[0].flip(1)),
    ],
)
@pytest.mark.filterwarnings("ignore::graphswitch.FallbackWarning")
@torch.no_grad()
def test_a_change_in_the_middle_of_a_loop_takes_effect(model, change):
    with gs.mode("replay") as scope:
        before = [model(IDS).logits for _ in range(3)]
        change(model)
        after = model(IDS).logits
    assert scope.report.accelerated >= 3
    assert not torch.allclose(after, before[0], atol=1e-3)
    torch.testing.assert_close(after, model(IDS).logits, atol=5e-5, rtol=0)


@torch.no_grad()
def test_a_model_is_freed_while_its_scope_and_cache_live_on():
    with gs.mode("replay"):
        _, cache = loop(model := tiny.llama(), tiny.prompts(5))
        weight = weakref.ref(model.lm_head.weight)
        del model
        gc.collect()
        assert (weight(), cache.layers[0].keys.shape[2]) == (None, 9)


def test_device_map_auto_on_one_device(model, tmp_path):
    model.save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto")
    as_stock(lambda: loaded.generate(IDS.to(loaded.device), max_new_tokens=5))
