"""Checks a model or the ops, for `graphswitch verify`."""

import json
from pathlib import Path
from typing import Any

import torch

from graphswitch.engine.prompts import PrivateTokenizer
from graphswitch.equivalence.verification import FORMAT, Verification
from graphswitch.equivalence.verify import verify as verify_function
from graphswitch.ops.runtime.registry import REGISTRY

from .model import context_of, encode
from .terminal import write

_BATCH_SIZE = 3  # these rows go into a bucket of four, so that its padding is checked too


def check_model(
    model: Any, tokenizer: Any, prompts: list[str], new_tokens: int, modes: list[str], folder: Path | None
) -> Verification:
    context, encoder = context_of(model), PrivateTokenizer(tokenizer)
    rows = [torch.tensor(encode(encoder, prompt, context)[0]) for prompt in prompts]
    longest = max(map(len, rows))
    if longest + new_tokens > context:
        raise ValueError(
            f"a prompt has {longest:,} tokens and asks for {new_tokens:,} more, but the model's context is {context:,}"
        )

    def left_padded(tensors: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side="left").to(model.device)

    def generate() -> None:
        for start in range(0, len(rows), _BATCH_SIZE):
            batch = rows[start : start + _BATCH_SIZE]
            mask = left_padded([torch.ones_like(row) for row in batch])
            model.generate(
                left_padded(batch), attention_mask=mask, max_new_tokens=new_tokens, do_sample=False, pad_token_id=0
            )

    return verify_function(generate, modes=modes, tokenizer=tokenizer, folder=folder)


def check_encoder(model: Any, tokenizer: Any, texts: list[str], modes: list[str], folder: Path | None) -> Verification:
    context = min(tokenizer.model_max_length, context_of(model))
    batches = [texts[start : start + _BATCH_SIZE] for start in range(0, len(texts), _BATCH_SIZE)]
    inputs = [tokenizer(batch, padding=True, return_tensors="pt", verbose=False).to(model.device) for batch in batches]
    if (longest := max(each["input_ids"].shape[1] for each in inputs)) > context:
        raise ValueError(f"a prompt has {longest:,} tokens, but the model's context is {context:,}; shorten it")

    @torch.no_grad()
    def encode_all() -> list[torch.Tensor]:
        return [model(**each)[0] for each in inputs]

    return verify_function(encode_all, modes=modes, folder=folder)


def check_ops(compiled: bool, as_json: bool) -> bool:
    failures: dict[str, str | None] = {}
    for op in list(REGISTRY.values()):
        if op.describe_inputs is None:
            continue
        failures[op.name] = failure = _failure_of(op, compiled)
        if not as_json:
            write(f"{op.name}: FAILED: {failure}" if failure else f"{op.name}: ok", "\n")
    ok = not any(failures.values())
    if as_json:
        write(json.dumps({"format": FORMAT, "ok": ok, "ops": failures}), "\n")
    else:
        write("OK" if ok else "FAILED", "\n")
    return ok


def _failure_of(op: Any, compiled: bool) -> str | None:
    from graphswitch.testing import check_op  # which needs Hypothesis

    try:
        check_op(op, examples=30, compiled=compiled)
    except AssertionError as error:
        notes = [note for note in getattr(error, "__notes__", ()) if op.name in note]
        return "\n".join([str(error), *notes])
    return None
