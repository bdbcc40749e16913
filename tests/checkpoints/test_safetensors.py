"""Other people's compressed-tensors, GPTQ and AWQ checkpoints."""

import json

import multimodal
import pytest
import tiny
import torch
import transformers as hf
from quantised_files import change_config, coded_weights, decoder_of, distance, save_safetensors, values_of
from safetensors.torch import load_file, save_file
from sweeps import mostly_long, needs_images

import graphswitch as gs
from graphswitch import ops
from graphswitch.calibration.divergence import all_logits

WIDE = {"hidden_size": 128, "intermediate_size": 320}
CT = "compressed-tensors"
[IDS] = tiny.ids(24)
FORMATS = {
    "compressed-tensors, as ours": (CT, {}, "symmetric"),
    "compressed-tensors, groups of 128": (CT, {"group": 128, "scales": torch.bfloat16}, "symmetric"),
    "compressed-tensors, zero points": (CT, {"group": 64, "symmetric": False}, "affine"),
    "compressed-tensors, 8 bits by channel": (CT, {"bits": 8, "group": -1, "scales": torch.float32}, "affine"),
    "compressed-tensors, 8 bits with zero points": (CT, {"bits": 8, "symmetric": False}, "affine"),
    "compressed-tensors, in activation order": (CT, {"shuffled": True}, "affine"),
    "GPTQ": ("gptq", {"group": 128}, "symmetric"),
    "GPTQ, zero points in activation order": ("gptq", {"group": 128, "symmetric": False, "shuffled": True}, "affine"),
    "GPTQ, 8 bits": ("gptq", {"bits": 8, "group": -1, "symmetric": False}, "affine"),
    "GPTQ's second version": ("gptq_v2", {"symmetric": False}, "affine"),
    "AWQ": ("awq", {"group": 128, "symmetric": False}, "affine"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_weight_has_the_files_value_and_the_kernels_give_a_requests_own_bits(tmp_path, name):
    method, options, layout = FORMATS[name]
    widened = save_safetensors(tiny.llama(**WIDE), tmp_path / "model", method, **options)
    with gs.Engine(tmp_path / "model", mode="replay", strict=True, max_prefill_tokens=17) as engine:
        matrices = [weight for key, weight in widened.named_parameters() if key.endswith("proj.weight")]
        for weight, expected in zip(coded_weights(engine), matrices, strict=True):
            assert weight.is_affine == (layout == "affine")
            torch.testing.assert_close(values_of(weight, expected.shape[1])[0], expected, rtol=0, atol=1e-7)
        assert distance(all_logits(engine, IDS), widened(torch.tensor([IDS])).logits[0].detach()) < 0.05
        prompts, params = tiny.ids(5, 30, 1), gs.SamplingParams(4, logprobs=3, cache_salt="together")
        together = engine.generate(prompts, params)
        assert [*engine.report.kernels["quantised_linear"]] == [ops.linear.kernels[0].name]
    with gs.Engine(tmp_path / "model", mode="eager", strict=True) as engine:
        assert [engine.generate([ids], params)[0].top_logprobs for ids in prompts] == [r.top_logprobs for r in together]


@pytest.mark.parametrize("options", [{"group": 64, "symmetric": False}, {"bits": 8, "group": -1}], ids=str)
def test_our_test_files_mean_to_transformers_what_they_mean_to_us(tmp_path, options):
    widened = save_safetensors(tiny.llama(**WIDE), tmp_path / "model", CT, scales=torch.float32, **options)
    loaded, ids = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "model"), torch.tensor([IDS])
    torch.testing.assert_close(loaded(ids).logits, widened(ids).logits)


_WHOLE_GROUPS = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "linear_value_head_dim": 16}
NAMES = ["Qwen2", "Phi3", "Gemma3", "Gemma4", "Mixtral", "Qwen3Moe", "DeepseekV3", "Qwen3_5", "Qwen3Next", "Lfm2Moe"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shuffled", [False, True])
def test_every_kind_of_layer_opens(tmp_path, name, shuffled):
    changes = {key: size for key, size in _WHOLE_GROUPS.items() if key in tiny.ARCHITECTURES[name]}
    options = {"symmetric": False, "shuffled": shuffled, "bits": 8, "skip": ("k_proj.weight", "in_proj_a.weight")}
    widened = save_safetensors(tiny.model(name, **changes), tmp_path / "model", CT, **options)
    with gs.Engine(tmp_path / "model", mode="replay", strict=True) as engine:
        assert distance(all_logits(engine, IDS), widened(torch.tensor([IDS])).logits[0].detach()) < 0.1
        assert "routed_linear" not in engine.report.kernels or name == "DeepseekV3"
        assert len(coded_weights(engine)) >= 4 * len(decoder_of(engine).layers)


@pytest.mark.parametrize("name", mostly_long(["Qwen3_5", "Mixtral"], "Qwen3_5"))
@pytest.mark.long
def test_graph_takes_weights_of_several_layouts_side_by_side(tmp_path, name):
    options = {"symmetric": False, "shuffled": True, "skip": ("k_proj.weight", "in_proj_a.weight")}
    save_safetensors(tiny.model(name), tmp_path / "model", CT, **options)
    engines = [gs.Engine(tmp_path / "model", mode=mode, strict=True) for mode in ("graph", "eager")]
    assert distance(*(all_logits(engine, IDS) for engine in engines)) < 0.02
    assert engines[0].report.compiles > 0


@needs_images
def test_a_multimodal_checkpoint_keeps_its_tower(tmp_path):
    widened = save_safetensors(multimodal.model("Gemma3"), tmp_path / "model", CT, bits=8)
    inputs, params = multimodal.inputs("Gemma3", (3, 4)), gs.SamplingParams(1, hidden_states=True)
    engines = gs.Engine(tmp_path / "model", strict=True), gs.Engine(widened)
    assert distance(*(engine.generate([inputs], params)[0].hidden_states for engine in engines)) < 0.05
    assert coded_weights(engines[0])


def test_it_serves_as_a_draft_model_and_under_an_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    widened = save_safetensors(tiny.llama(), tmp_path / "model", "gptq", bits=8)
    with gs.Engine(widened, speculate=tmp_path / "model", strict=True) as engine:
        params = gs.SamplingParams(12)
        assert engine.generate([IDS], params)[0].token_ids == tiny.alone(widened, IDS, params).token_ids
    adapted = peft.get_peft_model(widened, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    adapted.peft_config["default"].base_model_name_or_path = str(tmp_path / "model")
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    with gs.Engine(tmp_path / "adapter", strict=True) as engine:
        assert distance(all_logits(engine, IDS), adapted(torch.tensor([IDS])).logits[0].detach()) < 0.05
        assert {"add_low_rank", "quantised_linear"} < engine.report.kernels.keys()


def scheme(**changes):
    def change(config):
        group = config["config_groups"]["group_0"]
        (group["weights"] if changes.keys() <= group["weights"].keys() else group).update(changes)

    return change


@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        (CT, scheme(num_bits=3), "with int3 weights by group is not supported"),
        (CT, scheme(type="float", num_bits=4), "with float4 weights"),
        (CT, scheme(strategy="block"), "by block is not supported"),
        (CT, scheme(input_activations={"num_bits": 8}), "quantised activations"),
        (CT, lambda config: config.update(transform_config={"config_groups": {}}), "with a transform_config"),
        (CT, scheme(group_size=16), "groups of 16 are not supported"),
        (CT, scheme(group_size=64), r"weight_scale of .* is float16\[64, \d\], where its sizes and the config need"),
        (CT, scheme(num_bits=8), "the codes of .* where its sizes and the config need"),
        (CT, scheme(symmetric=False), "lacks its weight_zero_point"),
        ("gptq", lambda config: config.update(bits=3), "GPTQ with 3 bits"),
        ("gptq", lambda config: config.update(checkpoint_format="marlin"), "in the format marlin is not supported"),
        ("gptq", lambda config: config.update(bits=8), "where its sizes and the config need"),
        ("awq", lambda config: config.update(version="gemv"), "AWQ with 4 bits in the format gemv"),
        ("awq", lambda config: config.update(quant_method="bitsandbytes"), "no kernels for .* by bitsandbytes"),
    ],
)
def test_a_type_that_we_lack_or_a_config_that_does_not_fit_is_refused_by_name(tmp_path, method, change, message):
    save_safetensors(tiny.llama(), folder := tmp_path / "model", method)
    change(config := json.loads((folder / "config.json").read_text())["quantization_config"])
    change_config(folder, quantization_config=config)
    with pytest.raises(ValueError, match=message):
        gs.Engine(folder)


@pytest.mark.parametrize(
    ("method", "part", "change", "message"),
    [
        (CT, "weight_shape", lambda _: torch.tensor([2**40, 2**20]), "where its sizes and the config need"),
        (CT, "weight_scale", lambda scales: scales / 0, "a scale of .*up_proj is inf or nan"),
        (CT, "weight_scale", None, "lacks its weight_scale"),
        (CT, "weight_packed", None, "it lacks 1 weights"),
        ("gptq", "g_idx", lambda groups: groups * 10**6, "does not make groups of 32"),
        ("gptq", "qweight", lambda codes: codes.float(), "the qweight of .* is float32"),
        ("gptq", "bias", lambda _: torch.ones(96), "no place for 1 weights"),
        ("awq", "qzeros", lambda zeros: zeros[:1], "the qzeros of"),
    ],
)
def test_an_inconsistent_tensor_is_named(tmp_path, method, part, change, message):
    save_safetensors(tiny.llama(), folder := tmp_path / "model", method)
    tensors, key = load_file(folder / "model.safetensors"), f"model.layers.1.mlp.up_proj.{part}"
    old = tensors.pop(key, None)
    save_file(
        {key: each.clone() for key, each in (tensors | ({key: change(old)} if change else {})).items()},
        tmp_path / "new",
    )
    (tmp_path / "new").replace(folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        gs.Engine(folder)


def test_a_cut_file_a_config_of_another_size_and_a_second_rounding_are_refused(tmp_path):
    save_safetensors(tiny.llama(), folder := tmp_path / "model", "awq")
    with pytest.raises(ValueError, match="quantised already"):
        gs.Engine(folder, quantize="int8")
    for changes, message in [
        ({"hidden_size": 2**20}, "does not make the shape"),
        ({"num_hidden_layers": 10**4}, "layers"),
    ]:
        change_config(folder, **changes)
        with pytest.raises(ValueError, match=message):
            gs.Engine(folder)
    (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"cannot load the model .*incomplete"):
        gs.Engine(folder)


@pytest.mark.parametrize(("written", "said"), [("gptq_v2", "gptq"), ("gptq", "gptq_v2")])
@pytest.mark.parametrize("symmetric", [True, False])
def test_gptq_s_zero_points_are_right_wherever_their_version_is_said(tmp_path, written, said, symmetric):
    """A symmetric file may give the wrong version, and any file may give it only in its side file."""
    save_safetensors(tiny.llama(**WIDE), folder := tmp_path / "model", written, symmetric=symmetric)
    expected = all_logits(gs.Engine(folder), IDS)
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": symmetric}
    change_config(folder, quantization_config=config)
    (folder / "quantize_config.json").write_text(json.dumps({"checkpoint_format": said if symmetric else written}))
    assert torch.equal(all_logits(gs.Engine(folder), IDS), expected)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 8}))
    with pytest.raises(ValueError, match=r"bits is 4 in config\.json, but 8"):
        gs.Engine(folder)


@pytest.mark.parametrize(
    ("method", "settings", "file"),
    [
        ("gptq", {"bits": 4, "group_size": 32, "sym": False}, "quantize_config.json"),
        ("awq", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}, "quant_config.json"),
        ("gptq", {"packing_format": "auto_round:auto_gptq"}, None),
        ("gptq_v2", {"packing_format": "auto_round"}, None),
        ("awq", {"packing_format": "auto_round:auto_awq"}, None),
    ],
)
def test_settings_in_a_side_file_or_in_auto_round_s_words(tmp_path, method, settings, file):
    save_safetensors(tiny.llama(), folder := tmp_path / "model", method, symmetric=False)
    expected, config = all_logits(gs.Engine(folder), IDS), json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    if file:
        (folder / file).write_text(json.dumps(settings))
    else:
        config["quantization_config"] = settings | {"quant_method": "auto-round", "bits": 4, "group_size": 32}
    (folder / "config.json").write_text(json.dumps(config))
    assert torch.equal(all_logits(gs.Engine(folder, strict=True), IDS), expected)


def test_gptq_s_layers_may_be_skipped_or_have_their_own_bits_and_groups(tmp_path):
    model, folder = tiny.llama(**WIDE), tmp_path / "model"
    widened = save_safetensors(model, folder, "gptq", symmetric=False, skip=("k_proj.weight",))
    other = save_safetensors(model, tmp_path / "other", "gptq", bits=8, group=128, symmetric=False)
    own = {key: each for key, each in load_file(tmp_path / "other/model.safetensors").items() if ".mlp." in key}
    save_file(load_file(folder / "model.safetensors") | own, tmp_path / "new")
    (tmp_path / "new").replace(folder / "model.safetensors")
    widened.load_state_dict({key: each for key, each in other.state_dict().items() if ".mlp." in key}, strict=False)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    dynamic = {"-:.*k_proj.*": {}, "+:.*mlp.*": {"bits": 8, "group_size": 128}}
    change_config(folder, quantization_config=config | {"dynamic": dynamic})
    with gs.Engine(folder, strict=True) as engine:
        assert distance(all_logits(engine, IDS), widened(torch.tensor([IDS])).logits[0].detach()) < 0.05
        assert {weight.codes.shape[2] for weight in coded_weights(engine)} == {4, 8}


def save_fp8(model, folder, block, suffix, settings):
    """Returns the model with the values that the file stands for."""
    model.save_pretrained(widened := folder.with_name("widened"))
    model.save_pretrained(folder)
    values, stored = load_file(widened / "model.safetensors"), {}
    for key, weight in values.items():
        stored[key] = weight.clone()
        if weight.ndim == 2 and ".layers." in key and not key.endswith("gate.weight") and "vision" not in key:
            rows, columns = (torch.arange(size) // each for size, each in zip(weight.shape, block, strict=True))
            scales = (torch.rand(rows[-1] + 1, columns[-1] + 1) + 0.5) / 100
            stored[key] = (weight / scales[rows][:, columns]).to(torch.float8_e4m3fn)
            stored[key + suffix] = scales.reshape(()) if scales.numel() == 1 else scales
            stored[key.replace("weight", "input_scale")] = torch.ones(1)
            values[key] = stored[key].float() * scales[rows][:, columns]
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    change_config(folder, quantization_config=settings)
    return type(model).from_pretrained(None, config=model.config, state_dict=values).eval()


_FP8_BY_ROW = {"quant_method": CT, "config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8}}}}


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3Moe"])
@pytest.mark.parametrize(
    ("block", "suffix", "settings"),
    [
        ((16, 40), "_scale_inv", {"quant_method": "fp8", "weight_block_size": [16, 40]}),
        ((999, 999), "_scale", {"quant_method": "fp8", "activation_scheme": "static"}),
        ((1, 999), "_scale", _FP8_BY_ROW),
    ],
    ids=["block", "tensor", "row"],
)
def test_fp8_weights_are_multiplied_by_their_scales(tmp_path, name, block, suffix, settings):
    widened = save_fp8(tiny.model(name), folder := tmp_path / "model", block, suffix, settings)
    with gs.Engine(folder, strict=True) as engine:
        assert distance(all_logits(engine, IDS), widened(torch.tensor([IDS])).logits[0].detach()) < 1e-4
    tensors = load_file(folder / "model.safetensors")
    save_file({key: each for key, each in tensors.items() if "o_proj.weight_" not in key}, tmp_path / "new")
    (tmp_path / "new").replace(folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"o_proj\.weight is in FP8, but has no scales"):
        gs.Engine(folder)


@needs_images
def test_ministral_s_fp8_checkpoint_keeps_its_tower(tmp_path):
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    widened = save_fp8(multimodal.model("Mistral3"), tmp_path / "model", (999, 999), "_scale_inv", settings)
    inputs, params = multimodal.inputs("Mistral3", (3, 4)), gs.SamplingParams(1, hidden_states=True)
    engines = [gs.Engine(model, strict=True) for model in (tmp_path / "model", widened)]
    assert distance(*(engine.generate([inputs], params)[0].hidden_states for engine in engines)) < 1e-4
