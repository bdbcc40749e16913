"""`graphswitch bench`: the modes side by side on the user's model."""

from pathlib import Path
from typing import Annotated

import typer

from graphswitch.choices import checked_mode

from .options import DEFAULT_MODEL, Device, Dtype, Model, Revision, Subfolder, check_options, located
from .terminal import refusing

_MAX_BATCH_SIZE = 1024


def bench(
    model: Model = DEFAULT_MODEL,
    revision: Revision = None,
    subfolder: Subfolder = None,
    mode: Annotated[
        list[str] | None, typer.Option(help="May be repeated; by default stock, eager, replay and graph.")
    ] = None,
    batch_size: Annotated[list[int] | None, typer.Option(help="May be repeated; by default 1.")] = None,
    input_len: Annotated[int, typer.Option(min=1, help="Tokens in each prompt.")] = 128,
    output_len: Annotated[int, typer.Option(min=2, help="Tokens to generate for each.")] = 64,
    rounds: Annotated[int, typer.Option(min=1, max=1000, help="The modes take turns; the median is shown.")] = 3,
    table: Annotated[Path | None, typer.Option("--csv", help="Also write this file, in ATB's columns.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a --csv file that exists.")] = False,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Time `model.generate` in each mode, after one call that warms it up."""
    with refusing(ValueError, OSError):
        modes = list(dict.fromkeys(map(checked_mode, mode or ("stock", "auto", "eager", "replay", "graph"))))
        sizes = list(dict.fromkeys(batch_size or [1]))
        if not all(1 <= size <= _MAX_BATCH_SIZE for size in sizes):
            raise ValueError(f"--batch-size must be from 1 to {_MAX_BATCH_SIZE:,}")
        if overwrite and table is None:
            raise ValueError("--overwrite needs --csv")
        if table is not None and not overwrite and table.is_file() and table.stat().st_size:
            raise ValueError(f"{table} exists; name another file, or add --overwrite")
        check_options(dtype=dtype)
        from .model import load_network
        from .timing import time_modes

        network = load_network(located(model, revision, subfolder), device, dtype)
        time_modes(network, modes, sizes, input_len, output_len, rounds, table, overwrite)
