"""`graphswitch bench`: the modes side by side on the user's model."""

from itertools import product
from pathlib import Path
from typing import Annotated

import typer

from graphswitch.choices import MODES, checked_mode

from .bench_case import Case
from .files.text_file import read_bytes, text_in
from .options import DEFAULT_MODEL, Device, Dtype, Model, Revision, Subfolder, check_options, located
from .terminal import refusing

_MAX_BATCH_SIZE, _MAX_TEXT = 1024, 2**22


def bench(
    model: Model = DEFAULT_MODEL,
    revision: Revision = None,
    subfolder: Subfolder = None,
    mode: Annotated[list[str] | None, typer.Option(help="May be repeated; by default all but reference.")] = None,
    quantize: Annotated[
        list[str] | None, typer.Option(help="Also time each mode with int8, int4 or lossless; may be repeated.")
    ] = None,
    speculate: Annotated[
        list[str] | None, typer.Option(help="Also time each mode with the drafts self, ngram or off; may be repeated.")
    ] = None,
    text: Annotated[
        Path | None, typer.Option(help="A file that the prompts are cut from; by default Python's own manual.")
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
    """Time `model.generate` in each mode, and with quantised weights and without drafts, beside stock."""
    with refusing(ValueError, OSError):
        cases = _cases(mode, quantize, speculate)
        sizes = list(dict.fromkeys(batch_size or [1]))
        if not all(1 <= size <= _MAX_BATCH_SIZE for size in sizes):
            raise ValueError(f"--batch-size must be from 1 to {_MAX_BATCH_SIZE:,}")
        if overwrite and table is None:
            raise ValueError("--overwrite needs --csv")
        if table is not None and not overwrite and table.is_file() and table.stat().st_size:
            raise ValueError(f"{table} exists; name another file, or add --overwrite")
        check_options(dtype=dtype)
        passage = None if text is None else text_in(read_bytes(text, _MAX_TEXT, "the text"), text, None)
        from graphswitch.checkpoints.loading import load_tokenizer

        from .bench_prompts import Prompts
        from .model import load_network
        from .timing import time_cases

        source = located(model, revision, subfolder)
        network = load_network(source, device, dtype)
        prompts = Prompts(network, load_tokenizer(source), passage, input_len)
        time_cases(network, cases, sizes, prompts, output_len, rounds, table, overwrite)


def _cases(modes: list[str] | None, quantize: list[str] | None, speculate: list[str] | None) -> list[Case]:
    if not (modes or quantize or speculate):
        extras = Case("auto", speculate="off"), Case("auto", "int8"), Case("auto", "int4")
        return [
            *map(Case, ("stock", "auto", "eager", "replay", "graph")),
            *(each._replace(may_fail=True) for each in extras),
        ]
    for kind in quantize or ():
        check_options(quantize=kind)
    if unknown := {*(speculate or ())} - {"self", "ngram", "off"}:
        raise ValueError(f"--speculate takes self, ngram or off, but has {min(unknown)!r}")
    names = list(map(checked_mode, modes or ("stock", "auto")))
    ours = [name for name in names if MODES[name].switches]
    if (quantize or speculate) and not ours:
        raise ValueError(
            "--mode stock runs transformers untouched, so --quantize and --speculate need another mode too"
        )
    variants = product(ours, [None, *(quantize or ())], [None, *(speculate or ())])
    return list(dict.fromkeys([*map(Case, names), *(Case(*each) for each in variants)]))
