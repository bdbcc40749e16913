"""`graphswitch verify`: a model in every mode, every op on this machine, or two folders of saved logits."""

import json
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from graphswitch.checkpoints.loading import chosen_dtype
from graphswitch.equivalence.saved_logits import compare_logits
from graphswitch.equivalence.verification import FORMAT, Verification
from graphswitch.equivalence.verify import verify as verify_function
from graphswitch.ops.registry import REGISTRY
from graphswitch.switch.names import checked_mode

from .model import DEFAULT_MODEL, Device, Dtype, context_of, encode, load
from .prompts import BUILT_IN, read_prompts
from .terminal import refusing, write


def verify(
    model: Annotated[
        str | None, typer.Option(help=f"A Hugging Face name, or a folder; by default {DEFAULT_MODEL}.")
    ] = None,
    prompts: Annotated[Path | None, typer.Option(help="A text file with one prompt on each line.")] = None,
    mode: Annotated[list[str] | None, typer.Option(help="A mode to check; may be repeated. By default, all.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, max=512, help="For each prompt.")] = 16,
    dtype: Dtype = None,
    device: Device = None,
    folder: Annotated[Path | None, typer.Option(help="Where the scripts that reproduce faults go.")] = None,
    ops: Annotated[bool, typer.Option("--ops", help="Instead, run the property tests of every op.")] = False,
    logits: Annotated[
        tuple[Path, Path] | None, typer.Option(help="Instead, compare two folders of saved logits.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")] = False,
) -> None:
    """Check that the modes agree. The exit status is 1 if one diverged or only fell back."""
    with refusing(ValueError, IndexError, ModuleNotFoundError):
        if ops + (logits is not None) + (model is not None or prompts is not None) > 1:
            raise ValueError("give only one of --ops, --logits, and --model with --prompts")
        modes = [checked_mode(name) for name in mode or ("eager", "replay", "graph")]
        if ops:
            raise typer.Exit(0 if _check_ops("graph" in modes, as_json) else 1)
        if logits is not None:
            result = compare_logits(*logits, chosen_dtype(dtype))
        else:
            texts = BUILT_IN if prompts is None else read_prompts(prompts)
            network, tokenizer = load(model or DEFAULT_MODEL, device, dtype)
            result = _check_model(network, tokenizer, texts, max_new_tokens, modes, folder)
    write(result.to_json() if as_json else str(result), "\n")
    raise typer.Exit(0 if result.ok else 1)


def _check_model(
    model: Any, tokenizer: Any, prompts: list[str], new_tokens: int, modes: list[str], folder: Path | None
) -> Verification:
    rows = [encode(tokenizer, prompt)["input_ids"][0] for prompt in prompts]
    longest, context = max(map(len, rows)), context_of(model)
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


def _check_ops(compiled: bool, as_json: bool) -> bool:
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
