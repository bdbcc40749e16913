"""The options that several commands have.

The modules that declare commands import torch only when a command's arguments have passed their checks.
"""

from typing import Annotated

import typer

from graphswitch.choices import check_dtype, check_quantisation, checked_mode

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Model = Annotated[str, typer.Option(help="A Hugging Face name, or a folder.")]
Device = Annotated[str | None, typer.Option(help="cpu or cuda; by default the GPU, if it can be used.")]
Dtype = Annotated[str | None, typer.Option(help="bfloat16, float16 or float32; by default the checkpoint's.")]
Quantize = Annotated[str | None, typer.Option(help="int8 or int4: run on a rounded copy of the weights.")]
QuantizeCache = Annotated[str | None, typer.Option(help="int8: keep keys and values in 8 bits.")]
Column = Annotated[str | None, typer.Option(help="In a table, the column of the prompts; by default 'prompt'.")]
Encoding = Annotated[str | None, typer.Option(help="The encoding of the file of prompts, such as cp1251.")]


def check_options(
    mode: str | None = None, dtype: str | None = None, quantize: str | None = None, quantize_cache: str | None = None
) -> None:
    if mode is not None:
        checked_mode(mode)
    check_dtype(dtype)
    check_quantisation(quantize, quantize_cache)
