"""SmolLM2-135M-Instruct and GPT-2, as they load: memory-mapped and unaligned."""

import copy
import threading

import pytest
import tiny
import torch
import transformers as hf
from sweeps import mostly_long

import graphswitch as gs
from graphswitch.eager.cpu import INSTRUCTION_SETS

TEXTS = [
    "The capital of France is",
    "Once upon a time, in a small village by the sea, there lived",
    "def fibonacci(n):",
]


@pytest.fixture(scope="module")
def gpt2():
    name = "openai-community/gpt2"
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    return hf.AutoModelForCausalLM.from_pretrained(name), tokenizer


@pytest.fixture(scope="module")
def smol32(smol):
    return copy.deepcopy(smol[0]).float(), smol[1]


@pytest.fixture(scope="module", params=["smol32", "gpt2"])
def float32_case(request):
    model, tokenizer = request.getfixturevalue(request.param)
    inputs = tokenizer(TEXTS, return_tensors="pt", padding=True)
    return model, inputs, tiny.generate(model, inputs, "stock", max_new_tokens=16)


@pytest.mark.parametrize("mode", mostly_long(tiny.SWITCHED, "eager", "replay"))
def test_float32_greedy_tokens_equal_stocks(float32_case, mode):
    model, inputs, expected = float32_case
    assert torch.equal(tiny.generate(model, inputs, mode, max_new_tokens=16), expected)


@pytest.fixture(scope="module")
def bf16_case(smol, smol32):
    inputs = smol[1](TEXTS, return_tensors="pt", padding=True)
    truth = tiny.logits(smol32[0], inputs, "stock", max_new_tokens=12, eos_token_id=None)
    stock = tiny.logits(smol[0], inputs, "stock", **tiny.forcing(truth.argmax(-1)))
    return inputs, truth, (stock - truth).norm()


WAYS = [("eager", isa) for isa in INSTRUCTION_SETS] + [("reference", "")]


@pytest.mark.parametrize(("mode", "isa"), mostly_long(WAYS, WAYS[0]))
def test_bf16_logits_are_as_close_to_float32_as_stocks(smol, bf16_case, mode, isa, monkeypatch):
    monkeypatch.setenv("GRAPHSWITCH_CPU_ISA", isa)
    inputs, truth, stock_error = bf16_case
    assert smol[0].dtype == torch.bfloat16
    assert (tiny.logits(smol[0], inputs, mode, **tiny.forcing(truth.argmax(-1))) - truth).norm() <= stock_error


@pytest.mark.parametrize("name", ["smol", "gpt2"])
def test_a_row_has_the_same_bits_alone_and_in_a_batch(request, name):
    model, tokenizer = request.getfixturevalue(name)
    inputs = tokenizer(TEXTS, return_tensors="pt", padding=True)
    for row, together in zip(tiny.rows_of(inputs), tiny.logits(model, inputs, eos_token_id=None), strict=True):
        assert torch.equal(tiny.logits(model, tiny.padded([row]), eos_token_id=None)[0], together)


def test_the_pipeline_gives_stocks_text(smol32):
    pipeline = hf.pipeline("text-generation", model=smol32[0], tokenizer=smol32[1])
    chats = [[{"role": "user", "content": text}] for text in ("What is the capital of France?", "Count to five.")]
    options = {"max_new_tokens": 12, "do_sample": False, "batch_size": 2}
    with gs.mode(strict=True) as scope:
        answers = pipeline(chats, **options)
    assert scope.report.accelerated == 1
    assert answers == pipeline(chats, **options)
    assert "Paris" in answers[0][0]["generated_text"][-1]["content"]


def test_stop_strings_end_each_row_where_stock_does(gpt2):
    model, tokenizer = gpt2
    inputs = tokenizer(TEXTS[:2], return_tensors="pt", padding=True)
    options = {"stop_strings": ["French Rep", "."], "tokenizer": tokenizer, "max_new_tokens": 30}
    ours, theirs = (tiny.generate(model, inputs, each, **options) for each in ("eager", "stock"))
    assert ours.shape[1] < inputs["input_ids"].shape[1] + 30
    assert torch.equal(ours, theirs)


def test_a_chat_app_streams_from_a_thread(smol):
    model, tokenizer = smol
    inputs = tokenizer(TEXTS[0], return_tensors="pt")

    @gs.inference
    def chat():
        streamer = hf.TextIteratorStreamer(tokenizer, timeout=60)
        thread = threading.Thread(target=model.generate, kwargs={**inputs, "streamer": streamer, "max_new_tokens": 8})
        thread.start()
        yield from streamer
        thread.join()

    with gs.mode(strict=True) as scope:
        text = "".join(chat())
    assert scope.report.accelerated == 1
    assert text == tokenizer.decode(tiny.generate(model, inputs)[0])
