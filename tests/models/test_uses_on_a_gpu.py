"""What users do with a model, on a real GPU. Under emulation these would take too long."""

import json
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import census
import chatting
import multimodal
import pytest
import tiny
import torch
import transformers as hf
from quantised_files import distance, save_llama_gguf
from sweeps import mostly_long
from switch.decoder.test_forward import loop
from switch.decoder.test_lora import adapted
from switch.traced.test_steps import t5
from torch.nn.attention import SDPBackend, sdpa_kernel
from typer.testing import CliRunner

import graphswitch as gs
from graphswitch.calibration.divergence import all_logits
from graphswitch.cli import app

pytestmark = pytest.mark.parametrize("cuda", [pytest.param("gpu", marks=pytest.mark.cuda)], indirect=True)
each_mode = pytest.mark.parametrize("mode", ["eager", "replay"])


def moved(cuda, inputs):
    return {name: tensor.to(cuda.device) for name, tensor in inputs.items()}


def ran_on(cuda, report):
    return any(name.startswith(f"{cuda.device.type}/") for kernels in report.kernels.values() for name in kernels)


@torch.no_grad()
def as_stock(cuda, mode, function, way="decoder", **options):
    with gs.mode(mode, strict=True, **options) as scope:
        actual = function()
    torch.testing.assert_close(actual, function(), atol=2e-4, rtol=0)
    assert list(scope.report.ways) == [way], scope.report.reasons
    assert way != "decoder" or ran_on(cuda, scope.report)
    return scope.report


def generating(model, inputs, **options):
    def generate():
        result = model.generate(**inputs, max_new_tokens=6, return_dict_in_generate=True, output_logits=True, **options)
        return result.sequences, result.logits

    return generate


def wide_llama(cuda, dtype=torch.bfloat16):
    """Two layers of Llama 3.2 1B's shape, so that the tiles and the splits are those of a real model."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=128_256, max_position_embeddings=16_384)
    with cuda.device:
        return hf.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@pytest.mark.parametrize("lengths", mostly_long([((9,),), ((300, 5, 77),), ((3,) * 70,), ((4500,),)], ((9,),)))
def test_at_a_real_width_replay_has_eagers_bits_and_is_as_close_to_float32_as_stock(cuda, lengths):
    model, inputs = wide_llama(cuda), moved(cuda, tiny.prompts(*lengths))
    tokens = torch.randint(3, 128_256, (len(lengths), 6), device=cuda.device)
    eager, replay, stock = (
        tiny.logits(model, inputs, mode, **tiny.forcing(tokens)) for mode in ("eager", "replay", "stock")
    )
    truth = tiny.logits(model.float(), inputs, "stock", **tiny.forcing(tokens))
    assert torch.equal(eager, replay)
    assert (eager - truth).norm() <= (stock - truth).norm()


def test_at_a_real_width_a_seed_gives_the_same_tokens_every_time(cuda):
    def sample(mode):
        torch.manual_seed(0)
        return tiny.generate(model, inputs, mode, max_new_tokens=300, do_sample=True, top_p=0.9, eos_token_id=None)

    model, inputs = wide_llama(cuda), moved(cuda, tiny.prompts(9))
    first = sample("eager")
    assert all(torch.equal(sample("replay"), first) for _ in range(5))


@pytest.mark.long
@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_each_described_architecture_gives_stocks_logits(cuda, name):
    run = generating(tiny.model(name).to(cuda.device), moved(cuda, tiny.prompts(9, 2)))
    as_stock(cuda, "replay", run)


@pytest.mark.long
@pytest.mark.parametrize("model_type", census.MODEL_TYPES)
def test_no_architecture_of_transformers_is_wrong(cuda, model_type, monkeypatch):
    if (built := census.build(model_type)) is None:
        pytest.skip("it does not shrink, or does not run on stock")
    model, expected = (each.to(cuda.device) for each in built)
    monkeypatch.setattr(census, "inputs", moved(cuda, census.inputs()).copy)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with warnings.catch_warnings(action="ignore"), gs.mode("replay"):
        assert census.error(census.logits(model, expected.argmax(2)), expected) < 1e-4


@pytest.mark.parametrize("name", mostly_long(["SmolVLM", "Gemma3", "Qwen3VL"], "SmolVLM"))
def test_images(cuda, name):
    inputs = moved(cuda, multimodal.inputs(name, (3, 5), (2, 6)))
    model = multimodal.model(name).to(cuda.device)
    encodes_apart = name == "SmolVLM" or hasattr(model, "_prepare_multimodal_encoder_kwargs_for_generation")
    as_stock(cuda, "replay", generating(model, inputs), "decoder" if encodes_apart else "traced")


@each_mode
def test_beams_and_a_hand_written_loop(cuda, model, mode):
    model, inputs = model.to(cuda.device), moved(cuda, tiny.prompts(9, 4))
    as_stock(cuda, mode, lambda: model.generate(**inputs, num_beams=3, max_new_tokens=6))
    as_stock(cuda, mode, lambda: loop(model, inputs)[0])


@each_mode
def test_lora_and_a_weight_that_changes_in_place(cuda, model, mode):
    run = generating(model := adapted(model).to(cuda.device), moved(cuda, tiny.prompts(9, 4)))
    assert "add_low_rank" in as_stock(cuda, mode, run).kernels
    model.get_output_embeddings().weight.data.neg_()
    as_stock(cuda, mode, run)


@each_mode
def test_an_encoder_and_decoder(cuda, mode):
    run = generating(t5().to(cuda.device), moved(cuda, tiny.prompts(9, 4)))
    as_stock(cuda, mode, run, "traced" if mode == "replay" else "swapped")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
def test_16_bit_steps_are_traced_whichever_attention_torch_chooses(cuda, dtype, backend):
    model, inputs = tiny.model("StableLm", dtype).to(cuda.device), moved(cuda, tiny.prompts(9, 4))
    with sdpa_kernel([getattr(SDPBackend, backend), SDPBackend.MATH], set_priority=True):
        expected = tiny.logits(model, inputs, "stock", max_new_tokens=6)
        with gs.mode("replay", strict=True) as scope:
            options = tiny.forcing(expected.argmax(-1)) | {"return_dict_in_generate": True, "output_logits": True}
            logits = model.generate(**inputs, **options).logits
    assert scope.report.ways == {"traced": 1}, scope.report.reasons
    assert (torch.stack(logits, 1) - expected).abs().max() <= 4 * torch.finfo(dtype).eps * expected.abs().max()


@each_mode
def test_a_prefix_is_reused_until_a_weight_changes(cuda, model, mode):
    run = generating(model.to(cuda.device), moved(cuda, tiny.prompts(400)))
    assert [as_stock(cuda, mode, run, prefix_cache=True).reused_tokens > 0 for _ in range(2)] == [False, True]
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    assert not as_stock(cuda, mode, run, prefix_cache=True).reused_tokens


@each_mode
def test_threads_get_their_own_answers(cuda, model, mode):
    model, each = model.to(cuda.device), [moved(cuda, tiny.prompts(length)) for length in range(2, 10)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda inputs: tiny.generate(model, inputs, mode, max_new_tokens=20), each))
    torch.testing.assert_close(together, [model.generate(**inputs, max_new_tokens=20) for inputs in each])


def test_verify_finds_that_the_modes_agree(cuda):
    model, inputs = tiny.llama(torch.bfloat16).to(cuda.device), moved(cuda, tiny.prompts(5, 9))
    result = gs.verify(lambda: model.generate(**inputs, max_new_tokens=6), modes=["eager", "replay"])
    assert result.ok, result
    assert result.modes["replay"].verdict == "identical bits"


def test_an_engine_keeps_to_a_format(cuda):
    options = {"mode": "replay", "strict": True, "num_blocks": 16}
    with gs.Engine(chatting.model().to(cuda.device), chatting.tokenizer(), **options) as engine:
        each = [gs.SamplingParams(60, 1.0, seed=seed, regex=r"[A-Z]{2,5}/\d{3}") for seed in range(3)]
        assert all(re.fullmatch(each[0].regex, result.text) for result in engine.generate(["a", "bc", "d"], each))
        assert ran_on(cuda, engine.report)


def test_a_gguf_file(cuda, tmp_path):
    model, (ids,) = (
        tiny.llama(hidden_size=256, intermediate_size=512, num_hidden_layers=1, vocab_size=112),
        tiny.ids(24),
    )
    path = save_llama_gguf(model, tmp_path / "model.gguf", ["Q4_K", "Q6_K"])
    with gs.Engine(path, mode="eager", strict=True) as engine:
        assert distance(all_logits(engine, ids).cpu(), model(torch.tensor([ids])).logits[0].detach()) < 0.05
        assert ran_on(cuda, engine.report)


def test_the_command_line_takes_the_gpu_and_gives_the_cpus_tokens(cuda, model, tmp_path):
    def generate(*options):
        arguments = ["generate", "--input", "-", "--model", str(tmp_path), "--max-new-tokens", "8", *options]
        result = CliRunner().invoke(app, arguments, input="Hello", catch_exceptions=False)
        return json.loads(result.stdout)["token_ids"], "replay" in result.stderr

    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert generate() == (generate("--device", "cpu")[0], True)  # it says that replay is faster
