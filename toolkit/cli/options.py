"""The options that several commands have.

The modules that declare commands import torch only when a command's arguments have passed their checks.
"""

from typing import Annotated, Any

import typer

from graphswitch.choices import (
    MODES,
    check_dtype,
    check_quantisation,
    checked_mode,
    is_mode_in_environment,
    mode_from_environment,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Model = Annotated[str, typer.Option(help="A Hugging Face name, a folder, or a GGUF file.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of the model's repository.")]
Subfolder = Annotated[str | None, typer.Option(help="The folder that holds the model, within its repository.")]
ChatTemplate = Annotated[
    str | None, typer.Option(help="A Jinja file, the name of one of the model's templates, or another model.")
]
Device = Annotated[str | None, typer.Option(help="cpu or cuda; by default the GPU, if it can be used.")]
Dtype = Annotated[str | None, typer.Option(help="bfloat16, float16 or float32; by default the checkpoint's.")]
Quantize = Annotated[
    str | None, typer.Option(help="int8 or int4: run on a rounded copy of the weights. lossless: on a packed one.")
]
QuantizeCache = Annotated[str | None, typer.Option(help="int8: keep keys and values in 8 bits.")]
Mode = Annotated[str | None, typer.Option(help="By default, the one in DYNAMIC_INFERENCE_MODE, or auto.")]
FastMode = Annotated[
    str | None, typer.Option(help="By default, the one in DYNAMIC_INFERENCE_MODE, or auto; on a GPU, replay.")
]
Speculate = Annotated[
    str | None, typer.Option(help="Drafts: self, ngram, a smaller model's name, or off. By default auto decides.")
]
System = Annotated[str | None, typer.Option(help="A system message, for a chat model.")]
TensorParallel = Annotated[
    int | None,
    typer.Option(
        help="Split the model over this many ranks; groups share prompts.", min=1, rich_help_panel="Under torchrun"
    ),
]
RankTimeout = Annotated[
    float | None,
    typer.Option(
        help="Seconds until a silent rank counts as lost; by default 300.", min=1, rich_help_panel="Under torchrun"
    ),
]
Column = Annotated[str | None, typer.Option(help="The column or field of the prompts; by default 'prompt'.")]
Sheet = Annotated[str | None, typer.Option(help="In an xlsx file, the sheet; by default the one that has that column.")]
Encoding = Annotated[str | None, typer.Option(help="The encoding of a file that is not Unicode, such as cp1252.")]


def check_options(
    mode: str | None = None, dtype: str | None = None, quantize: str | None = None, quantize_cache: str | None = None
) -> None:
    if mode is not None:
        checked_mode(mode)
    check_dtype(dtype)
    check_quantisation(quantize, quantize_cache)
    if mode is not None and not MODES[checked_mode(mode)].switches and (quantize or quantize_cache):
        raise ValueError(
            "--mode stock runs transformers untouched, so it cannot go with --quantize or --quantize-cache"
        )


def engine_options(
    mode: str | None,
    device: str | None,
    dtype: str | None,
    quantize: str | None,
    quantize_cache: str | None,
    speculate: str | None,
    chat_template: str | None,
) -> dict[str, Any]:
    """These flags, checked, as arguments of `gs.Engine`."""
    check_options(mode, dtype, quantize, quantize_cache)
    return {
        "mode": mode,
        "device": device,
        "dtype": dtype,
        "speculate": False if speculate == "off" else speculate,
        "quantize": quantize,
        "quantize_cache": quantize_cache,
        "chat_template": chat_template,
    }


def mode_for_a_service(mode: str | None, device: str | None) -> str:
    """For a command that lives long enough for a GPU to capture every step at its start."""
    from graphswitch.checkpoints.loading import chosen_device

    if mode is not None:
        return checked_mode(mode)
    return "replay" if not is_mode_in_environment() and chosen_device(device) != "cpu" else mode_from_environment()


def located(model: str, revision: str | None, subfolder: str | None) -> str:
    """What to open for these flags."""
    from graphswitch.checkpoints.revisions import resolved

    return str(resolved(model, revision, subfolder))
