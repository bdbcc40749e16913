"""GGUF files. tests/long/test_llama_cpp.py has those that llama.cpp itself makes and runs."""

import random
import struct

import gguf
import numpy as np
import pytest
import tiny
import torch
from quantised_files import SCALES_AT, coded_weights, decoder_of, distance, save_llama_gguf, values_of
from server.hosting import launched
from sweeps import since_transformers
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel
from transformers.utils import cached_file, hub
from typer.testing import CliRunner

import graphswitch as gs
from graphswitch import ops
from graphswitch.calibration.divergence import all_logits
from graphswitch.checkpoints.gguf import file as gguf_file
from graphswitch.cli import app

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
[IDS] = tiny.ids(24)
MESSAGES = [{"role": "user", "content": "It's  1234.5 °C,\n\n  12 naïve <|im_end|> 日本語"}]


def expected_logits(model):
    return model(torch.tensor([IDS])).logits[0].detach()


@pytest.mark.parametrize("kind", SCALES_AT)
def test_every_weight_has_the_value_that_the_gguf_package_reads_in_at_most_a_tenth_more_bytes(tmp_path, kind):
    path = save_llama_gguf(model := tiny.llama(**WIDE, vocab_size=112), tmp_path / "model.gguf", [kind])
    with gs.Engine(path, mode="replay", strict=True) as engine:
        matrices, weights = [each for each in model.parameters() if each.ndim == 2], coded_weights(engine)
        for weight, expected in zip(weights, matrices, strict=True):
            assert torch.equal(values_of(weight, expected.shape[1])[0], expected)
        assert sum(t.nbytes for weight in weights for t in weight if torch.is_tensor(t)) < 1.1 * path.stat().st_size
        assert distance(all_logits(engine, IDS), expected_logits(model)) < 0.05
        assert [*engine.report.kernels["quantised_linear"]] == [ops.linear.kernels[0].name]


@pytest.mark.parametrize(("kind", "dtype"), [("F32", torch.float32), ("F16", torch.half), ("BF16", torch.bfloat16)])
def test_a_plain_file_runs_in_its_own_dtype_with_the_models_bits(tmp_path, kind, dtype):
    path = save_llama_gguf(model := tiny.llama(dtype, tie_word_embeddings=True), tmp_path / "model.gguf", [kind])
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)  # its frequencies as they are in float32
    with gs.Engine(path, strict=True) as engine, gs.Engine(model) as original:
        assert torch.equal(all_logits(engine, IDS), all_logits(original, IDS))
        assert decoder_of(engine).embedding.table.is_set_to(decoder_of(engine).head.linear.weights[0].matrix)


@pytest.mark.parametrize("name", ["Llama", "Mixtral"])
def test_with_types_mixed_a_requests_bits_are_its_own(tmp_path, name):
    model = tiny.model(name, **WIDE | ({"sliding_window": None} if name == "Mixtral" else {}))
    path = save_llama_gguf(model, tmp_path / "model.gguf", ["Q6_K", "Q4_K", "Q8_0", "Q5_K", "Q5_0"])
    prompts, params = tiny.ids(5, 70, 1), gs.SamplingParams(4, logprobs=3)
    with gs.Engine(path, mode="replay", strict=True, max_prefill_tokens=33) as engine:
        together = engine.generate(prompts, params)
        assert distance(all_logits(engine, IDS), expected_logits(model)) < 0.05
    with gs.Engine(path, mode="eager", strict=True) as engine:
        assert [engine.generate([ids], params)[0].top_logprobs for ids in prompts] == [r.top_logprobs for r in together]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, torch.float32])
def test_a_quantised_file_runs_in_the_smallest_dtype_that_holds_its_norms(tmp_path, dtype):
    path = save_llama_gguf(tiny.llama(dtype).float(), tmp_path / "model.gguf", ["Q8_0"])
    assert decoder_of(gs.Engine(path)).dtype == dtype


def test_a_bfloat16_model_that_was_stored_in_float16_runs_in_bfloat16(tmp_path):
    path = save_llama_gguf(tiny.llama(torch.bfloat16).float(), tmp_path / "model.gguf", ["F16"])
    assert decoder_of(gs.Engine(path)).dtype == torch.bfloat16


def test_a_file_opens_under_any_name_and_in_parts(tmp_path):
    whole = save_llama_gguf(tiny.llama(), tmp_path / "sha256-0a1b", ["Q8_0"])
    save_llama_gguf(tiny.llama(), tmp_path / "m.gguf", ["Q8_0"], split_max_tensors=8)
    first, second, last = sorted(tmp_path.glob("m-*"))
    for part in (first, last):
        assert torch.equal(all_logits(gs.Engine(part), IDS), all_logits(gs.Engine(whole), IDS))
    second.unlink()
    with pytest.raises(ValueError, match=r"part m-00002-of-00003\.gguf is not beside it"):
        gs.Engine(first)


def test_a_setting_of_zero_or_the_same_for_each_layer_changes_nothing(tmp_path):
    def more(writer):
        setting("expert_shared_feed_forward_length", 0)(writer), without("llama.attention.head_count_kv")(writer)
        writer.add_head_count_kv([tiny.llama().config.num_key_value_heads] * 2)

    plain, other = (save_llama_gguf(tiny.llama(), tmp_path / n, ["Q8_0"], None, c) for n, c in (("a", id), ("b", more)))
    assert torch.equal(all_logits(gs.Engine(plain), IDS), all_logits(gs.Engine(other), IDS))


def test_llama_3s_vocabulary_has_a_bos_whole_words_and_any_control_token(tmp_path):
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, "ab", "abc", "<\uff5cbegin\u2581\uff5c>", "<|end|>", "<|call|>", "<|return|>"]

    def vocabulary(writer):
        writer.kv_data[0]["tokenizer.ggml.model"].value = "gpt2"
        writer.add_tokenizer_pre("llama-bpe"), writer.add_token_list(tokens), writer.add_token_merges(["a b"])
        writer.add_token_types([1] * 258 + [3] * 4), writer.add_bos_token_id(258)

    with gs.Engine(save_llama_gguf(tiny.llama(vocab_size=288), tmp_path / "m", ["Q8_0"], None, vocabulary)) as engine:
        assert list(engine.prepare("abc<\uff5cbegin\u2581\uff5c>ab")) == [258, 257, 258, 256]
        assert (len(engine.tokenizer), sorted(engine._open().end_ids)) == (len(tokens), [260, 261])


def test_llama_3s_rope_comes_from_a_tensor(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 16}
    model = tiny.llama(rope_parameters=rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0})
    divisors = (500 ** -(torch.arange(0, 16, 2) / 16) / model.model.rotary_emb.inv_freq).numpy()
    path = save_llama_gguf(
        model, tmp_path / "m.gguf", ["F32"], None, lambda w: w.add_tensor("rope_freqs.weight", divisors)
    )
    assert distance(all_logits(gs.Engine(path), IDS), expected_logits(model)) < 1e-5


@pytest.fixture
def with_tokenizer(tmp_path, smol):
    model = tiny.llama(vocab_size=len(smol[1]), num_hidden_layers=1, hidden_size=32, tie_word_embeddings=True)
    return save_llama_gguf(model, tmp_path / "model.gguf", ["Q8_0"], smol[1])


@since_transformers("5.20", "earlier transformers cannot keep a control token text")
def test_the_tokenizer_the_template_and_the_end_tokens_come_from_the_file(with_tokenizer, smol):
    path, tokenizer = with_tokenizer, smol[1]
    with gs.Engine(path) as engine:
        result = engine.generate([MESSAGES], gs.SamplingParams(3))[0]
        text = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
        expected = Tokenizer.from_file(cached_file(tokenizer.name_or_path, "tokenizer.json")).encode(text).ids
        assert engine.generate(text, gs.SamplingParams(1))[0].prompt_token_ids == expected
        assert (tokenizer.decode(result.prompt_token_ids), result.text) == (text, tokenizer.decode(result.token_ids))
        assert engine._open().end_ids == tuple(
            tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>", "<reponame>"])
        )
    done = CliRunner().invoke(app, ["generate", MESSAGES[0]["content"], "--model", str(path), "--max-new-tokens", "3"])
    assert (done.exit_code, done.stdout) == (0, result.text + "\n")
    refused = CliRunner().invoke(app, ["bench", "--model", str(path)])
    assert "only the engine, generate, chat and serve" in refused.stderr


@pytest.mark.long
def test_the_server_answers_from_a_file_as_the_engine_does(with_tokenizer):
    with gs.Engine(with_tokenizer) as engine:
        reply = engine.chat(MESSAGES, gs.SamplingParams(3)).reply()
        spelt = engine.generate([MESSAGES], gs.SamplingParams(1))[0].prompt_token_ids
    with launched("--model", with_tokenizer, "--name", "m") as server:
        answer = server.api.chat.completions.create(model="m", messages=MESSAGES, max_tokens=3, temperature=0)
        assert answer.choices[0].message.content == reply.content
        assert answer.usage.prompt_tokens == len(spelt)


@pytest.mark.parametrize("file", ["model.gguf", "Q8_0/Model.GGUF"])
def test_a_file_in_a_hugging_face_repository_is_downloaded_by_its_name(tmp_path, monkeypatch, file):
    def download(*name, revision):
        if name != ("owner/repo", file):
            raise OSError(f"{name[0]} has no file named {name[1]}")
        return str(path)

    path = save_llama_gguf(tiny.llama(), tmp_path / "downloaded", ["Q8_0"])
    monkeypatch.setattr(hub, "cached_file", download)
    (local := tmp_path / "local.gguf").write_bytes(path.read_bytes())
    assert torch.equal(all_logits(gs.Engine(f"owner/repo/{file}"), IDS), all_logits(gs.Engine(local), IDS))
    with pytest.raises(ValueError, match=r"cannot load the model .*owner/repo has no file named other\.gguf"):
        gs.Engine("owner/repo/other.gguf")
    for name in ("repo/model.gguf", "./owner/repo/model.gguf"):
        with pytest.raises(ValueError, match="there is no such file"):
            gs.Engine(name)


def test_the_header_is_parsed_once_until_the_file_changes(tmp_path, monkeypatch):
    parsed, parse = [], gguf_file._read_header
    monkeypatch.setattr(gguf_file, "_read_header", lambda *given: parsed.append(given[1]) or parse(*given))
    for count, eps in enumerate((0.5, 0.25), 1):  # the two files have one size
        path = save_llama_gguf(tiny.llama(rms_norm_eps=eps), tmp_path / "model.gguf", ["Q8_0"])
        assert (decoder_of(gs.Engine(path)).final_norm.eps, len(parsed)) == (eps, count)


def test_the_header_is_what_the_gguf_package_reads(tmp_path):
    def more(writer):
        writer.add_array("numbers", [1.5, 2.5]), writer.add_bool("flag", True), writer.add_int64("large", -(2**40))

    path = save_llama_gguf(tiny.llama(), tmp_path / "model.gguf", ["Q8_0", "F16"], None, more)
    ours, theirs = gguf_file.read_header(path), gguf.GGUFReader(path)
    assert ours.metadata == {
        name: each.contents() for name, each in theirs.fields.items() if not name.startswith("GGUF.")
    }
    assert [(info.name, info.kind, info.shape[::-1], info.offset) for info in ours.tensors.values()] == [
        (each.name, each.tensor_type.name, tuple(each.shape), each.data_offset) for each in theirs.tensors
    ]


def renamed(writer):
    writer.kv_data[0]["general.architecture"].value = "mamba"


def without(name):
    return lambda writer: (writer.kv_data[0].pop(name, None), writer.tensors[0].pop(name, None))


def with_splitting(writer):
    writer.kv_data[0]["tokenizer.ggml.model"].value = "gpt2"
    writer.add_tokenizer_pre("deepseek-v9")


def setting(name, value):
    return lambda writer: (without(f"llama.{name}")(writer), writer.add_uint32(f"llama.{name}", value))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda w: w.add_tensor("x", np.zeros((1, 110), np.uint8), raw_dtype=gguf.GGMLQuantizationType.IQ3_S),
            "IQ3_S is not",
        ),
        (renamed, "the GGUF architecture 'mamba' is not supported"),
        (with_splitting, "pre-tokenizer 'deepseek-v9' is not supported"),
        (lambda writer: writer.add_uint16("split.count", 2), "one part of a model"),
        (
            lambda writer: writer.add_tensor("blk.0.attn_sinks.weight", np.ones(4, np.float32)),
            "attn_sinks.weight is not",
        ),
        (setting("attention.sliding_window", 8), "llama.attention.sliding_window is not understood"),
        (setting("rope.dimension_count", 8), "rope.dimension_count of 8 is not supported"),
        (setting("block_count", 10**6), "lacks the tensors for an embedding and 1,000,000 layers"),
        (setting("block_count", 1), "blk.1.attn_k.weight is not understood"),
        (setting("embedding_length", 2**31), "which no model has"),
        (setting("feed_forward_length", 2**24), "does not make the shape"),
        (without("llama.block_count"), "lacks llama.block_count"),
        (without("blk.1.ffn_up.weight"), "lacks 1 weights, such as model.layers.1.mlp.up_proj.weight"),
    ],
)
def test_what_we_lack_or_does_not_fit_is_refused_by_name(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        gs.Engine(save_llama_gguf(tiny.llama(), tmp_path / "model.gguf", ["Q4_0"], None, change))


def test_a_missing_cut_or_damaged_file_gets_an_error_and_never_a_crash(tmp_path):
    with pytest.raises(ValueError, match="there is no such file"):
        gs.Engine(tmp_path / "none.gguf")
    path, draw = tmp_path / "model.gguf", random.Random(0)
    save_llama_gguf(tiny.llama(num_hidden_layers=1), path, ["Q4_0"], None, lambda w: w.add_array("list", ["a", "b"]))
    whole, header = path.read_bytes(), gguf.GGUFReader(path).data_offset
    for size in (*range(0, header, 37), len(whole) // 2, len(whole) - 40):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="cannot load the model"):
            gs.Engine(path)
    refused = 0
    for at in draw.sample(range(header - 8), 150):
        path.write_bytes(whole[:at] + struct.pack("<I", draw.choice([0, 2**23, 2**31, 2**32 - 1])) + whole[at + 4 :])
        try:
            assert len(gs.Engine(path).generate([[3]], gs.SamplingParams(1))) == 1
        except (ValueError, RuntimeError):
            refused += 1
    assert refused > 100
