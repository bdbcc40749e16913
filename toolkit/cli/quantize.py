"""`graphswitch quantize`: make a quantised checkpoint."""

from pathlib import Path
from typing import Annotated

import typer

from .files.text_file import read_bytes, text_in
from .options import DEFAULT_MODEL, Model, Revision, Subfolder, located
from .terminal import refusing

_MAX_BYTES = 2**24


def quantize(
    output: Annotated[Path, typer.Option(help="The new folder.", show_default=False)],
    model: Model = DEFAULT_MODEL,
    revision: Revision = None,
    subfolder: Subfolder = None,
    bits: Annotated[int, typer.Option(help="4 or 8.")] = 4,
    calibration: Annotated[Path | None, typer.Option(help="A text file; by default the model samples text.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The encoding of that file, such as cp1251.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a model that this command wrote there.")
    ] = False,
) -> None:
    """Round a model to 4 or 8 bits with error feedback, and save it as compressed-tensors."""
    with refusing(ValueError, OSError):
        if bits not in (4, 8):
            raise ValueError(f"--bits must be 4 or 8, but is {bits}")
        if encoding is not None and calibration is None:
            raise ValueError("--encoding is that of a --calibration file; give one, or leave it out")
        text = None
        if calibration is not None:
            text = text_in(read_bytes(calibration, _MAX_BYTES, "the calibration text"), calibration, encoding)

        from graphswitch.calibration import api

        from .model import quiet_unless_watched

        quiet_unless_watched()
        try:
            result = api.quantize(
                located(model, revision, subfolder), output, bits=bits, calibration=text, overwrite=overwrite
            )
        except FileExistsError:
            raise ValueError(f"{output} exists; name another folder, or add --overwrite") from None
    typer.echo(f"{result.path}: {result.size / 1e6:,.1f} MB, from {result.original_size / 1e6:,.1f} MB")
    typer.echo(
        f"KL divergence from the original: {result.divergence:.4f}, on {result.tokens:,} tokens kept out of calibration"
    )
