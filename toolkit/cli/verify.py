"""`graphswitch verify`: a model in every mode, every op on this machine, or two folders of saved logits."""

from pathlib import Path
from typing import Annotated

import typer

from graphswitch.choices import MODES, checked_mode

from .files.input_file import read_prompts
from .files.input_formats import InputOptions
from .flags import refuse_flags
from .options import DEFAULT_MODEL, Column, Device, Dtype, Encoding, Revision, Sheet, Subfolder, check_options, located
from .terminal import refusing, write

_DEFAULT_PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that returns the n-th Fibonacci number, and explain how long it takes to run.",
    "Translate into English: ¿Dónde está la estación?",
]


def verify(
    context: typer.Context,
    model: Annotated[
        str | None, typer.Option(help=f"A generator or an encoder, by name or folder; by default {DEFAULT_MODEL}.")
    ] = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    prompts: Annotated[Path | None, typer.Option(help="A text file with one prompt on each line, or a table.")] = None,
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
    column: Column = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
) -> None:
    """Check that the modes agree. The exit status is 1 if one diverged or only fell back."""
    with refusing(ValueError, IndexError, ModuleNotFoundError):
        subjects = [ops, logits is not None, any(each is not None for each in (model, prompts, revision, subfolder))]
        if subjects.count(True) > 1:
            raise ValueError("give only one of --ops, --logits, and --model with --prompts")
        if prompts is None:
            refuse_flags(context, ("column", "sheet", "encoding"), "is for a --prompts file; give one, or leave it out")
        if ops:
            refuse_flags(
                context, ("max_new_tokens", "dtype", "device", "folder"), "does not apply to --ops; leave it out"
            )
        if logits is not None:
            refuse_flags(
                context, ("mode", "max_new_tokens", "device", "folder"), "does not apply to --logits; leave it out"
            )
        modes = [checked_mode(name) for name in mode or ("eager", "auto", "replay", "graph")]
        texts = (
            _DEFAULT_PROMPTS if prompts is None else read_prompts(prompts, InputOptions(encoding, column, sheet=sheet))
        )
        check_options(dtype=dtype)
        from graphswitch.checkpoints.loading import chosen_dtype, read_config
        from graphswitch.checkpoints.tasks import is_text_encoder
        from graphswitch.equivalence.saved_logits import compare_logits

        from .checking import check_encoder, check_model, check_ops
        from .model import load

        if ops:
            compiled = any(MODES[name].compiles for name in modes)
            raise typer.Exit(0 if check_ops(compiled, as_json) else 1)
        if logits is not None:
            result = compare_logits(*logits, chosen_dtype(dtype))
        elif is_text_encoder(read_config(source := located(model or DEFAULT_MODEL, revision, subfolder))):
            refuse_flags(context, ["max_new_tokens"], "does not apply to an encoder; leave it out")
            result = check_encoder(*load(source, device, dtype, is_encoder=True), texts, modes, folder)
        else:
            result = check_model(*load(source, device, dtype), texts, max_new_tokens, modes, folder)
    write(result.to_json() if as_json else str(result), "\n")
    raise typer.Exit(0 if result.ok else 1)
