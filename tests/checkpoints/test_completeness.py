"""A checkpoint is read whole or refused."""

import json
import re
import shutil
from pathlib import Path

import census
import pytest
import tiny
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from sweeps import mostly_long

import graphswitch as gs
from graphswitch.checkpoints.loading import load_model, load_text_encoder

QUANTISED = Path(__file__).parents[1] / "released/quantized-1"


@pytest.fixture(params=["plain", "quantised"])
def folder(request, tmp_path, model):
    if request.param == "quantised":
        return shutil.copytree(QUANTISED, tmp_path / "model")
    model.save_pretrained(tmp_path), tiny.tokenizer().save_pretrained(tmp_path)
    return tmp_path


def add_tensors(folder, tensors):
    stored = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(stored | tensors, folder / "model.safetensors", {"format": "pt"})


def configure(folder, **settings):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))


def answer(folder):
    return gs.Engine(folder).generate([[5, 6, 7]], gs.SamplingParams(4, logprobs=True))[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.layers.9.input_layernorm.weight", "no place for 1 weights, such as model.layers.9"),
        ("model.layers.0.self_attn.q_norm.weight", "no place for"),
        ("model.layers.0.self_attn.q_proj.bias", "no place for"),
        ("model.layers.0.self_attn.q_proj.weight_scale_inv", "quantised in a way that is not supported"),
    ],
)
def test_a_tensor_that_would_be_dropped_is_refused_in_one_line(folder, name, message, capfd):
    add_tensors(folder, {name: torch.ones(64)})
    with pytest.raises(ValueError, match=message):
        gs.Engine(folder)
    assert "LOAD REPORT" not in capfd.readouterr().err


def test_tensors_that_are_known_to_be_spare_change_nothing(folder):
    expected, layers = answer(folder), json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    spare = "model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.fc.weight", "v_head.summary.weight"
    add_tensors(folder, {name: torch.ones(4) for name in (*spare, f"model.layers.{layers}.eh_proj.weight")})
    configure(folder, num_nextn_predict_layers=1)
    assert answer(folder) == expected


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_bare_codes_are_not_taken_for_values(folder, dtype):
    add_tensors(folder, {"model.norm.weight": load_file(folder / "model.safetensors")["model.norm.weight"].to(dtype)})
    with pytest.raises(ValueError, match=r"model\.norm"):
        gs.Engine(folder)


def test_a_size_that_is_not_the_tensors_is_named(folder):
    configure(folder, intermediate_size=160)
    with pytest.raises(ValueError, match=r"mlp.*its config gives"):
        gs.Engine(folder)


@pytest.mark.parametrize("damage", ["cut", "empty", "a link to nothing"])
@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_side_file_is_refused(folder, name, damage):
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    if damage == "a link to nothing":
        (folder / name).symlink_to("gone")
    else:
        (folder / name).write_bytes(data[: len(data) // 2 if damage == "cut" else 0])
    with pytest.raises(ValueError, match=name.partition(".")[0]):
        gs.Engine(folder)


def test_weights_that_would_be_passed_over_are_refused(tmp_path, model):
    model.save_pretrained(tmp_path / "whole"), model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    shutil.copy(tmp_path / "whole/model.safetensors", tmp_path / "shards")
    with pytest.raises(ValueError, match=r"both model\.safetensors and shards"):
        gs.Engine(tmp_path / "shards")
    (tmp_path / "whole/adapter_model.safetensors").touch()
    with pytest.raises(ValueError, match=r"no adapter_config\.json"):
        gs.Engine(tmp_path / "whole")


BERT = hf.BertConfig(vocab_size=32, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
WHISPER = {
    "d_model": 8,
    "encoder_attention_heads": 1,
    "decoder_attention_heads": 1,
    "encoder_layers": 1,
    "decoder_layers": 1,
}


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("encoder.layer.1.output.dense.weight", torch.ones(8, 8), "no place for 1 weights"),
        ("encoder.layer.0.output.dense.weight", torch.ones(8, 9), "its config gives"),
        ("encoder.layer.0.output.dense.weight", torch.ones(8, 8, dtype=torch.int8), "stored as torch.int8"),
    ],
)
def test_an_encoder_whose_layers_do_not_fit_its_config_is_refused(tmp_path, key, tensor, message):
    hf.BertModel(BERT).save_pretrained(tmp_path)
    add_tensors(tmp_path, {key: tensor})
    with pytest.raises(ValueError, match=message):
        load_text_encoder(tmp_path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hf.BertForSequenceClassification(BERT), "made for classification or reranking"),
        (lambda: hf.BertForMaskedLM(BERT), "made for filling in masked words"),
        (lambda: hf.BertForQuestionAnswering(BERT), "made for question answering"),
        (lambda: hf.BertModel(BERT), "an encoder"),
        (lambda: hf.LlamaForSequenceClassification(tiny.llama(tie_word_embeddings=True).config), "classification"),
        (lambda: hf.WhisperForConditionalGeneration(hf.WhisperConfig(**WHISPER)), "needs speech"),
    ],
)
def test_a_model_for_another_task_is_named_as_such(tmp_path, make, message):
    make().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"^[^\n]* does not generate text from text: [^\n]*{message}[^\n]*$"):
        gs.Engine(tmp_path)


def test_a_body_with_a_tied_output_layer_generates_unless_it_was_trained_for_embeddings(tmp_path):
    model = tiny.llama(tie_word_embeddings=True)
    model.model.save_pretrained(tmp_path)
    assert answer(tmp_path) == answer(model)
    (tmp_path / "modules.json").write_text("[]")
    with pytest.raises(ValueError, match="made for embeddings"):
        gs.Engine(tmp_path)


@pytest.mark.parametrize("name", mostly_long(["Llama", *tiny.ARCHITECTURES], "Qwen2"))
def test_every_stored_tensor_of_a_built_in_architecture_reaches_the_answer(tmp_path, name):
    def scores():
        [result] = gs.Engine(tmp_path).generate(tiny.ids(60), gs.SamplingParams(1, prompt_logprobs=True))
        return result.prompt_logprobs

    tiny.model(name).save_pretrained(tmp_path)
    stored, expected, ignored = (
        {key: each.clone() for key, each in load_file(tmp_path / "model.safetensors").items()},
        scores(),
        [],
    )
    for key, tensor in stored.items():
        add_tensors(tmp_path, stored | {key: tensor + torch.randn_like(tensor)})
        if scores() == expected and not re.search(r"experts\.\d", key):  # the router may never pick an expert
            ignored.append(key)
    assert ignored == []


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", census.MODEL_TYPES)
def test_whatever_decoder_transformers_saves_is_not_refused(tmp_path, model_type):
    try:
        census.build(model_type)[0].save_pretrained(tmp_path)
        expected, found = hf.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    except Exception:
        pytest.skip("transformers cannot make, save and load a tiny one")
    if found["missing_keys"] or expected.config.is_encoder_decoder:
        pytest.skip("transformers does not load it whole, as a decoder")
    assert load_model(tmp_path).num_parameters() == expected.num_parameters()
