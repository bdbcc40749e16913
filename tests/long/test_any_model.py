"""Real models that have no description, and a trainer that generates."""

import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
import transformers as hf
from PIL import Image
from sentence_transformers import SentenceTransformer

import graphswitch as gs

pytestmark = pytest.mark.long


def compare(call, ways, **tolerance):
    with torch.no_grad():
        expected = call()
    for mode, way in zip(("eager", "replay"), ways, strict=True):
        with gs.mode(mode, strict=True) as scope, torch.no_grad():
            torch.testing.assert_close(call(), expected, **tolerance)
        assert way in scope.report.ways, scope.report.reasons
        assert any(kernel.startswith("cpu/") for kernel in scope.report.kernels["linear"])
        assert scope.report.kernels.keys() & {"dense_attention", "attention_by_token", "packed_attention"}
    return expected


def test_t5_with_beams():
    name = "google/flan-t5-small"
    model, tokenizer = hf.AutoModelForSeq2SeqLM.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)
    texts = ["Translate to German: The house is wonderful.", "What is the capital of France?"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    tokens = compare(lambda: model.generate(**inputs, num_beams=4, max_new_tokens=20), ["swapped", "traced"])
    assert "house" in tokenizer.decode(tokens[0])


def test_whisper():
    name, time = "openai/whisper-tiny", np.arange(48_000) / 16_000
    model = hf.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    sound = np.sin(2 * np.pi * (200 + 80 * np.sin(3 * time)) * time) / 4
    inputs = hf.AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16_000, return_tensors="pt")
    compare(lambda: model.generate(**inputs, min_new_tokens=12, max_new_tokens=12), ["swapped", "traced"])


def test_smolvlm_with_an_image():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = hf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = hf.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    content = [{"type": "image"}, {"type": "text", "text": "What colour is this?"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.new("RGB", (64, 64), "red")], return_tensors="pt")
    tokens = compare(lambda: model.generate(**inputs, max_new_tokens=10), ["decoder", "decoder"])
    assert "red" in processor.decode(tokens[0, -10:]).lower()


def test_sentence_transformers():
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    texts = ["The sky is blue.", "A much longer sentence, which makes the other one padded."]
    compare(lambda: model.encode(texts, convert_to_tensor=True), ["encoder", "encoder"], rtol=0, atol=1e-5)


GRPO = """
import functools, sys
import datasets, torch, transformers as hf, trl

model = hf.AutoModelForCausalLM.from_pretrained("model")
seen, gradients, noise = [], [], torch.Generator().manual_seed(0)


def draw(ids, scores):  # with top_k=1 after it, this samples the same tokens in any mode
    seen.append(scores.clone())
    return scores - torch.rand(scores.shape, generator=noise).log().neg().log()


class Noting(hf.TrainerCallback):
    def on_pre_optimizer_step(self, *_, **__):
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


model.generate = functools.partial(model.generate, logits_processor=[draw])
sizes = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 6, "max_steps": 2}
config = trl.GRPOConfig("out", **sizes, top_k=1, learning_rate=0.05, optim="sgd", bf16=False, use_cpu=True)
data = datasets.Dataset.from_dict({"prompt": ["one two", "three"] * 2})
trl.GRPOTrainer(model, reward, config, data, callbacks=[Noting()]).train()
torch.save((seen, gradients), sys.argv[1])
"""


@pytest.mark.parametrize("name", ["Llama", "StableLm"])
def test_two_steps_of_grpo_under_graphswitch_run(name, tmp_path):
    tiny.model(name, eos_token_id=tiny.EOS).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "train.py").write_text(GRPO)

    def run(mode):
        command = [sys.executable, "-m", "graphswitch", "run", "--mode", mode, "train.py", mode]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return *torch.load(tmp_path / mode), done.stderr

    (logits, gradients, said), (expected_logits, expected_gradients, _) = run("replay"), run("stock")
    torch.testing.assert_close(logits, expected_logits, rtol=0, atol=1e-4)
    torch.testing.assert_close(gradients, expected_gradients, rtol=0, atol=0)
    assert len(gradients) == 2 and all(each.any() for each in gradients)
    assert "2 accelerated" in said and ("2 traced" if name == "StableLm" else "paged_attention") in said
