"""A real mixture of experts."""

import pytest
import tiny
import torch
import transformers as hf

pytestmark = pytest.mark.long

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_its_tokens_and_logits_are_stock_s_and_bf16_is_as_accurate():
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(NAME), hf.AutoTokenizer.from_pretrained(NAME)
    inputs = tiny.padded([tokenizer(text)["input_ids"] for text in ("The capital of France is", "def fibonacci(n):")])
    tokens = tiny.generate(model, inputs, eos_token_id=None)[:, -8:]
    half = {mode: tiny.logits(model, inputs, mode, **tiny.forcing(tokens)) for mode in ("stock", "eager", "replay")}
    truth = tiny.logits(model.float(), inputs, "stock", **tiny.forcing(tokens))
    assert "Paris" in tokenizer.decode(tokens[0])
    assert torch.equal(half["eager"], half["replay"])
    assert (half["eager"] - truth).norm() <= (half["stock"] - truth).norm()
    for mode in ("eager", "graph"):
        torch.testing.assert_close(tiny.logits(model, inputs, mode, **tiny.forcing(tokens)), truth, atol=1e-3, rtol=0)
