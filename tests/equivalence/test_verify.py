import itertools
import json
import threading
from collections import defaultdict

import model_of_ops
import numpy as np
import pytest
import tiny
import torch
from sweeps import mostly_long
from transformers import AutoModelForCausalLM, AutoTokenizer

import graphswitch as gs
from graphswitch import ops
from graphswitch.core.model_runner import ModelRunner


def generate(model, lengths=(5, 9, 2), seed=0, **options):
    return model.generate(**tiny.prompts(*lengths, seed=seed), **{"max_new_tokens": 6} | options)


def verdicts(result):
    return {name: mode.verdict for name, mode in result.modes.items()}


def test_sound_modes_pass_and_leave_no_trace(model):
    state = torch.get_rng_state()
    result = gs.verify(generate, model, do_sample=True, top_p=0.9, eos_token_id=[*range(3, 20)])
    rounding = dict.fromkeys(["reference", "eager", "graph"], "within rounding")
    assert verdicts(result) == rounding | {"auto": "identical bits", "replay": "identical bits", "stock": "baseline"}
    assert result.ok and result and str(result).endswith("OK")
    assert 0 < result.modes["eager"].rms_error < result.allowed_rms_error < 1e-4
    assert len({tuple(result.modes[name].texts) for name in rounding}) == 1
    assert torch.equal(torch.get_rng_state(), state)
    assert json.loads(result.to_json())["modes"]["replay"]["verdict"] == "identical bits"


SWEEPS = [(tiny.llama, range(30, 50), ["replay"])]
SWEEPS += [(make, range(50), ["replay", "graph"]) for make in (tiny.llama, tiny.gpt2)]


@pytest.mark.parametrize(("make", "seeds", "modes"), mostly_long(SWEEPS, SWEEPS[0]))
def test_no_false_alarm_over_many_seeds(make, seeds, modes):
    flips = []
    for seed in seeds:
        model = make([torch.bfloat16, torch.float16, torch.float32][seed % 3], seed)
        options = {"do_sample": True, "temperature": 0.7, "top_p": 0.9} if seed % 5 == 0 else {}
        torch.manual_seed(seed)
        result = gs.verify(
            generate, model, (1 + seed, 3, 7)[: 1 + seed % 4], seed, max_new_tokens=1 + seed % 7, modes=modes, **options
        )
        assert result.ok, (seed, result)
        assert result.modes["replay"].verdict == "identical bits"
        flips += [flip for mode in result.modes.values() for flip in mode.flips]
    assert flips or len(seeds) < 50  # they are rare, and which seeds have one depends on the CPU
    assert all(flip.near_tie for flip in flips)


@pytest.mark.parametrize("cut_off", [{"top_k": 1}, {"top_k": 3}, {"top_k": 0, "top_p": 0.2}], ids=str)
def test_a_flip_at_a_cut_off_between_nearly_equal_tokens_is_a_near_tie(cut_off):
    model = tiny.llama(tie_word_embeddings=False)
    torch.manual_seed(0)
    head = model.lm_head.weight.data
    head[1::2] = head[:-1:2] * (1 + 2e-7 * torch.randn_like(head[1::2]))
    options = {"do_sample": True, "max_new_tokens": 40, "eos_token_id": None} | cut_off
    result = gs.verify(generate, model, modes=["eager"], **options)
    flips = result.modes["eager"].flips
    assert result.ok and flips and all(flip.near_tie for flip in flips), result


@pytest.mark.long
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_no_false_alarm_on_a_real_model_in_bfloat16(name):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16"), AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("The capital of France is", return_tensors="pt")
    result = gs.verify(model.generate, **inputs, max_new_tokens=6, pad_token_id=0, tokenizer=tokenizer)
    assert result.ok, result
    assert result.modes["eager"].rms_error < 1.5 * result.modes["stock"].rms_error
    assert result.modes["eager"].texts[0].startswith((" Paris", " the"))
    assert model.dtype == torch.bfloat16


def test_one_flipped_token_does_not_spoil_the_rest(model, monkeypatch, tmp_path):
    monkeypatch.setattr(ops.sample_tokens, "kernels", ops.sample_tokens.kernels)

    @ops.sample_tokens.kernel
    def second_best_once(scores, temperature, seeds, positions):
        return scores.topk(2).indices[:, 1] if positions[0] == 7 else NotImplemented

    result = gs.verify(generate, model, (5,), modes=[], folder=tmp_path)
    (flip,), eager = result.modes["eager"].flips, result.modes["eager"]
    best, second = tiny.logits(model, tiny.prompts(5), "reference")[0, 2].topk(2).values
    assert (flip.row, flip.step, flip.near_tie, flip.margin) == (0, 2, False, pytest.approx(float(best - second)))
    assert eager.rms_error < result.allowed_rms_error
    assert eager.texts[0].split()[3:] == result.modes["reference"].texts[0].split()[3:]


def test_it_follows_named_modes_turns_threads_generators_and_coroutines(model):
    @gs.inference(mode="stock")
    def turns():
        first = generate(model, (4,))
        yield model.generate(first, attention_mask=torch.ones_like(first), max_new_tokens=3)

    async def threaded():
        thread = threading.Thread(target=model.generate, kwargs=tiny.prompts(3) | {"max_new_tokens": 2})
        thread.start()
        thread.join()

    for function, lengths in [(turns, [6, 3]), (threaded, [2])]:
        result = gs.verify(function, modes="replay")
        assert result.ok, result
        assert [len(text.split()) for text in result.modes["replay"].texts] == lengths


@pytest.mark.parametrize("strict", [False, True])
def test_a_function_that_only_fell_back_is_not_a_pass(model, strict):
    result = gs.verify(gs.inference(strict=strict)(generate), model.double())
    assert (result.ok, set(verdicts(result).values())) == (False, {"fell back"})
    assert "eager fell back: weights in torch.float64" in str(result)
    assert not gs.verify(lambda: torch.ones(2) + 1).ok


def test_a_static_cache_is_checked_on_the_model_s_own_code(model):
    result = gs.verify(generate, model, modes=["replay"], cache_implementation="static")
    assert result.ok, str(result)


def test_beams_and_direct_calls_are_compared_too(model):
    result = gs.verify(generate, model, num_beams=3)
    assert result.ok, str(result)
    assert verdicts(result)["replay"] == "identical bits"


def test_graph_without_a_compiler_is_not_a_pass(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = gs.verify(generate, tiny.llama(intermediate_size=48))
    assert not result.ok
    assert (result.modes["graph"].verdict, result.modes["eager"].verdict) == ("fell back", "within rounding")


def test_bad_input_is_refused(model):
    seeds = itertools.count()
    with pytest.raises(ValueError, match="must start from the same prompts"):
        gs.verify(lambda: generate(model, seed=next(seeds)))
    with pytest.raises(ValueError, match="unknown mode 'graf'"):
        gs.verify(generate, model, modes=["graf"])
    with pytest.raises(TypeError, match="takes a function"):
        gs.verify("generate")
    with pytest.raises(IndexError, match="out of range"):
        gs.verify(model.generate, torch.tensor([[500]]), max_new_tokens=1)


def test_users_text_stays_text(model):
    class Tokenizer:
        def decode(self, tokens):
            return "[red]\x1b[2J"

    assert r"[red]\x1b[2J" in str(gs.verify(generate, model, modes=[], tokenizer=Tokenizer()))


@pytest.mark.parametrize("whole", [True, False], ids=["captured", "op by op"])
def test_a_model_of_the_users_own(whole, monkeypatch, tmp_path):
    if not whole:
        monkeypatch.setattr(model_of_ops.Model, "forward", model_of_ops.Model.forward.__wrapped__)
    torch.manual_seed(0)
    model = model_of_ops.Model()
    result = gs.verify(model_of_ops.generate, model, [1, 2, 3], 8)
    assert verdicts(result) == dict.fromkeys(["reference", "eager", "graph"], "within rounding") | {
        "auto": "identical bits",
        "replay": "identical bits",
        "stock": "baseline",
    }

    monkeypatch.setattr(ops.gated_activation, "kernels", ops.gated_activation.kernels)
    ops.gated_activation.kernel(lambda x, kind: ops.gated_activation.definition(x, "gelu"))
    fault = gs.verify(model_of_ops.generate, model, [1, 2, 3], 8, modes=[], folder=tmp_path).modes["eager"].fault
    assert (fault.cause, fault.op, fault.layer) == ("kernel", "gated_activation", 0)


def test_a_number_that_a_users_capture_has_frozen_is_found(tmp_path):
    eps, weight = np.ones(1), torch.ones(8)
    step = gs.capture(lambda x: ops.rms_norm(x, weight, float(eps[0])))

    def function():
        for eps[0] in (1, 1, 1, 2):
            step(torch.ones(1, 8))

    fault = gs.verify(function, modes=["replay"], folder=tmp_path).modes["replay"].fault
    assert (fault.cause, fault.op, fault.detail) == ("capture", "rms_norm", "the recording holds another eps than 2.0")


def test_large_attention_scores_raise_no_false_alarm_yet_a_wrong_scale_does(monkeypatch, tmp_path):
    model = tiny.llama(hidden_size=128, num_attention_heads=2, attention_bias=True, num_hidden_layers=1)
    attention = model.model.layers[0].self_attn
    attention.q_proj.bias.data[30::32] = attention.k_proj.bias.data[30::32] = 100  # as some real checkpoints have
    assert gs.verify(generate, model, modes=[]).modes["eager"].fault is None
    monkeypatch.setattr(ops.paged_attention, "kernels", ops.paged_attention.kernels)
    ops.paged_attention.kernel(lambda *values: ops.paged_attention.definition(*values[:6], values[6] * 1.1))
    assert gs.verify(generate, model, modes=[], folder=tmp_path).modes["eager"].fault.op == "paged_attention"


@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 4}, {"eos_token_id": list(range(3, 30))}], ids=str)
def test_it_watches_the_steps_that_an_unwatched_call_takes(model, options, monkeypatch):
    def function():
        rows = [[5, 6, 7] * 14] if "prompt_lookup_num_tokens" in options else tiny.ids(40, 40, 5)
        return [model.generate(**tiny.padded(rows), max_new_tokens=30, **options) for _ in range(2)]

    def spy(runner, plan, *rest):
        steps[gs.current_mode()].append([(count, len(request.drafts)) for request, count in plan.items()])
        return execute(runner, plan, *rest)

    steps, execute = defaultdict(list), ModelRunner.execute
    monkeypatch.setattr(ModelRunner, "execute", spy)
    gs.inference(mode="replay")(function)()
    unwatched = steps.pop("replay")
    assert len(set(map(tuple, unwatched))) > 3
    result = gs.verify(function, modes=["replay"])
    assert (result.ok, result.modes["replay"].verdict, steps["replay"]) == (True, "identical bits", unwatched)
