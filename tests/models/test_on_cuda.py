"""Whole models on the CUDA kernels: emulated, and on a GPU where there is one."""

import cores
import pytest
import tiny
import torch
from accelerate import dispatch_model
from sweeps import mostly_long

import graphswitch as gs
from graphswitch.core.scheduler import SchedulerConfig

MODELS = [(make, dtype) for make in (tiny.llama, tiny.gpt2) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
only_on_a_gpu = pytest.mark.parametrize("cuda", [pytest.param("gpu", marks=pytest.mark.cuda)], indirect=True)


def prompts(cuda, *lengths):
    return {name: tensor.to(cuda.device) for name, tensor in tiny.prompts(*lengths).items()}


@pytest.mark.parametrize(("make", "dtype"), mostly_long(MODELS, (tiny.llama, torch.bfloat16)))
def test_a_model_generates_on_the_kernels_and_agrees_with_reference(cuda, make, dtype):
    model, inputs = make(dtype).to(cuda.device), prompts(cuda, 5, 40, 1)
    expected = tiny.logits(model, inputs, "reference", max_new_tokens=4)
    with gs.mode() as scope:
        logits = tiny.logits(model, inputs, "eager", **tiny.forcing(expected.argmax(-1)))
    assert {name for kernels in scope.report.kernels.values() for name in kernels} == {"cuda/triton", "cuda/cupy"}
    steps = 64 if dtype == torch.float32 else 4  # as between graph and eager
    assert (logits - expected).abs().max() <= steps * torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize(
    "name",
    mostly_long(["Gemma3", "Gemma4", "GptOss", "GraniteMoe", "DeepseekV3", "Qwen3_5Moe", "Lfm2Moe"], "DeepseekV3"),
)
def test_every_kind_of_layer_is_captured_and_agrees_with_reference(cuda, name):
    model, inputs = tiny.model(name).to(cuda.device), prompts(cuda, 9, 2)
    expected, logits = (tiny.logits(model, inputs, mode, max_new_tokens=4) for mode in ("reference", "replay"))
    torch.testing.assert_close(logits, expected, atol=5e-5, rtol=0)
    assert sum(graph.replays for graph in cuda.graphs) >= 2


@pytest.mark.long
@pytest.mark.parametrize("mode", ["eager", "replay"])
def test_a_seed_gives_references_tokens(cuda, mode):
    model, inputs = tiny.llama().to(cuda.device), prompts(cuda, 5, 9, 1)
    options = {"do_sample": True, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.2, "eos_token_id": [*range(3, 12)]}

    def generate(mode):
        torch.manual_seed(0)
        return tiny.generate(model, inputs, mode, **options)

    tokens = generate(mode)
    assert torch.equal(tokens, generate("reference"))
    assert tokens.device == cuda.device
    assert tiny.PAD in tokens[:, -1]
    assert bool(cuda.graphs) == (mode == "replay")


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_when_invariant_a_requests_bits_do_not_depend_on_batch_chunks_or_mode(cuda, dtype):
    model, inputs = tiny.llama(dtype).to(cuda.device), prompts(cuda, 70, 3, 9)
    first = {name: tensor[:1] for name, tensor in inputs.items()}
    tiny.logits(model, inputs, "replay", max_new_tokens=3)  # whose captures must not be used below
    with gs.mode(invariant=True):
        alone = tiny.generate(model, first, max_new_tokens=3, return_dict_in_generate=True, output_logits=True)
        recomputed = tiny.logits(model, {"input_ids": alone.sequences[:, :-1]}, max_new_tokens=1)
        cores.shared(model).scheduler.config = SchedulerConfig(max_prefill_tokens=23)
        batched = tiny.logits(model, inputs, "replay", max_new_tokens=3)
    assert torch.equal(batched[:1], torch.stack(alone.logits, dim=1))
    assert torch.equal(recomputed[:, 0], alone.logits[-1])


@pytest.mark.long
def test_a_warm_up_captures_every_bucket(cuda):
    model = tiny.llama().to(cuda.device)
    report = gs.warm_up(model, "replay", max_batch_size=2, max_length=12)
    assert (report.captures, report.fallbacks) == (len(cuda.graphs), [])
    tiny.generate(model, prompts(cuda, 5, 3), "replay", max_new_tokens=3)
    assert (len(cuda.graphs), sum(graph.replays for graph in cuda.graphs)) == (report.captures, 3)


@pytest.mark.parametrize("name", mostly_long(["Llama", "Phi3"], "Phi3"))
def test_gate_and_up_are_one_launch_until_a_user_has_a_kernel_for_a_part(cuda, name, monkeypatch):
    model, inputs = tiny.model(name, torch.bfloat16, num_hidden_layers=1).to(cuda.device), prompts(cuda, 3)
    with gs.mode() as scope:
        fused = tiny.logits(model, inputs, "replay", max_new_tokens=2)
    assert (scope.report.kernels["gated_linear"], "gated_activation" in scope.report.kernels) == (
        {"cuda/triton": 2},
        False,
    )
    monkeypatch.setattr(gs.ops.gated_activation, "kernels", gs.ops.gated_activation.kernels)
    gs.ops.gated_activation.kernel(cuda.device.type, name="own")(gs.ops.gated_activation.definition)
    with gs.mode() as scope:
        apart = tiny.logits(model, inputs, "replay", **tiny.forcing(fused.argmax(-1)))
    assert (scope.report.kernels["gated_activation"], "gated_linear" in scope.report.kernels) == ({"own": 2}, False)
    assert (fused - apart).abs().max() <= 4 * torch.finfo(torch.bfloat16).eps * apart.abs().max()


def test_the_rotation_joins_its_matmul_unless_something_lies_between(cuda):
    for name, fused in (("Llama", True), ("Qwen3", False)):
        model = tiny.model(name, torch.bfloat16).to(cuda.device)
        with gs.mode() as scope:
            tiny.logits(model, prompts(cuda, 3), "eager", max_new_tokens=1)
        assert ("qkv_cache_write" in scope.report.kernels, "rope_cache_write" in scope.report.kernels) == (
            fused,
            not fused,
        )


def test_auto_gives_eagers_bits_while_it_moves_to_replays(cuda):
    model, inputs = tiny.llama(torch.bfloat16, num_hidden_layers=1).to(cuda.device), prompts(cuda, 5, 2)
    with gs.mode() as scope:
        logits = tiny.logits(model, inputs, "auto", max_new_tokens=7)
    assert torch.equal(logits, tiny.logits(model, inputs, "eager", max_new_tokens=7))
    assert (sum(graph.replays for graph in cuda.graphs), scope.report.drafted) == (2, 0)


@pytest.mark.parametrize("options", mostly_long(["drafts", "int4", "int8 cache", "bias"], "bias"))
def test_an_engine_gives_references_answers(cuda, options):
    settings = {
        "drafts": {"speculate": "ngram"},
        "int4": {"quantize": "int4"},
        "int8 cache": {"quantize_cache": "int8"},
    }
    each = [gs.SamplingParams(5, logit_bias={9: 4.0}), gs.SamplingParams(3, temperature=1, seed=1, logprobs=True)]
    model, answers = tiny.llama(num_hidden_layers=1).to(cuda.device), []
    for mode in ("reference", "replay"):
        with gs.Engine(model, strict=True, num_blocks=8, **settings.get(options, {})) as engine, gs.mode(mode):
            answers.append([result.token_ids for result in engine.generate([[5, 9] * 4, [7]], each)])
            engine.generate([[5, 9] * 4, [7]], each)  # with drafts, no two steps of one call need be alike
    assert answers[0] == answers[1]
    assert sum(graph.replays for graph in cuda.graphs)


@only_on_a_gpu
@pytest.mark.parametrize("mode", ["eager", "replay", "graph"])
def test_float32_gives_stocks_tokens_and_a_cache_that_stock_can_continue(cuda, mode):
    model, inputs = tiny.llama().to(cuda.device), prompts(cuda, 150)
    expected = tiny.generate(model, inputs, "stock", max_new_tokens=12)
    result = tiny.generate(model, inputs, mode, return_dict_in_generate=True)
    assert torch.equal(result.sequences, expected[:, :-4])
    so_far = {"attention_mask": torch.ones_like(result.sequences), "past_key_values": tiny.cache_of(result)}
    assert torch.equal(model.generate(result.sequences, **so_far, max_new_tokens=4), expected)


@only_on_a_gpu
@pytest.mark.parametrize("mode", ["eager", "replay"])
def test_a_model_split_between_devices_runs_its_own_code(cuda, mode):
    model, inputs = dispatch_model(tiny.llama(), {"model": 0, "lm_head": "cpu"}), prompts(cuda, 3)
    with gs.mode(mode, strict=True) as scope:
        tokens = model.generate(**inputs, max_new_tokens=6)
    assert torch.equal(tokens, model.generate(**inputs, max_new_tokens=6))
    assert scope.report.ways == {"swapped": 1}
