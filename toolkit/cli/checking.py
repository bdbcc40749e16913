"""Checks a model or the ops, for `graphswitch verify`."""

import json
from pathlib import Path
from typing import Any

import torch

from graphswitch.equivalence.verification import FORMAT, Verification
from graphswitch.equivalence.verify import verify as verify_function
from graphswitch.ops.runtime.registry import REGISTRY

from .model import context_of, encode
from .terminal import write


def check_model(
    model: Any, tokenizer: Any, prompts: list[str], new_tokens: int, modes: list[str], folder: Path | None
) -> Verification:
    context = context_of(model)
    rows = [torch.tensor(encode(tokenizer, prompt, context)) for prompt in prompts]
    longest = max(map(len, rows))
    if longest + new_tokens > context:
        raise ValueError(
            f"a prompt has {longest:,} tokens and asks for {new_tokens:,} more, but the model's context is {context:,}"
        )

    def padded(tensors: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side="left").to(model.device)

    def generate() -> None:
        for start in range(0, len(rows), 3):  # three rows fill a bucket of four, so that padding is checked too
            batch = rows[start : start + 3]
            mask = padded([torch.ones_like(row) for row in batch])
            model.generate(
                padded(batch), attention_mask=mask, max_new_tokens=new_tokens, do_sample=False, pad_token_id=0
            )

    return verify_function(generate, modes=modes, tokenizer=tokenizer, folder=folder)


def check_ops(compiled: bool, as_json: bool) -> bool:
    from graphswitch.testing import check_op  # which needs Hypothesis

    failures: dict[str, str | None] = {}
    for op in [op for op in REGISTRY.values() if op.describe_inputs is not None]:
        try:
            check_op(op, examples=30, compiled=compiled)
        except AssertionError as error:
            failures[op.name] = "\n".join(
                [str(error), *(note for note in getattr(error, "__notes__", ()) if op.name in note)]
            )
        if not as_json:
            write(f"{op.name}: {'FAILED: ' + failure if (failure := failures.get(op.name)) else 'ok'}", "\n")
        failures.setdefault(op.name, None)
    ok = not any(failures.values())
    write(json.dumps({"format": FORMAT, "ok": ok, "ops": failures}) if as_json else "OK" if ok else "FAILED", "\n")
    return ok
