"""Puts a quantised model into its folder. It replaces only files that `gs.quantize` wrote, and never a folder."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import CONFIG_NAME

from graphswitch.checkpoints.files import SIDE_FILES, WEIGHTS_FILE
from graphswitch.graphs.interrupts import holding_ctrl_c


def check_output(output: Path, model: Path, overwrite: bool) -> None:
    if not output.exists():
        return
    if not output.is_dir():
        raise ValueError(f"{output} is a file; name a folder")
    if all(path.match(".*.partial") for path in output.iterdir()):  # left by runs that were killed
        return
    if model.exists() and model.resolve().is_relative_to(output):
        raise ValueError(f"{output} holds the original model; name another folder")
    if not _holds_our_model(output):
        raise ValueError(f"{output} is not empty, and holds no model that graphswitch quantised; name another folder")
    if not overwrite:
        raise FileExistsError(f"{output} exists; name another folder, or ask to overwrite it")


@contextmanager
def staging(output: Path, model: Path, overwrite: bool) -> Iterator[Path]:
    """A hidden folder to write into. If the block succeeds, its files become the output's.

    If the output exists, the hidden folder lies inside it, and so is just as private.
    """
    staged = (output if output.exists() else output.parent) / f".{output.name}.{secrets.token_hex(4)}.partial"
    staged.mkdir(parents=True)
    try:
        yield staged
        for path in (*staged.rglob("*"), staged):
            _sync(path)
        check_output(output, model, overwrite)  # again, since minutes have passed
        with holding_ctrl_c():
            if output.exists():
                _replace_model(staged, output)
            else:
                staged.rename(output)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _holds_our_model(folder: Path) -> bool:
    """Other tools number their groups of weights, and ours are named."""
    try:
        groups = json.loads((folder / CONFIG_NAME).read_bytes())["quantization_config"]["config_groups"]
        return set(groups) in ({"layers"}, {"layers", "tables"})
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _replace_model(staged: Path, output: Path) -> None:
    """The old weights go first and the new ones come last, so a kill leaves no mixture that opens."""
    new = [path.relative_to(staged) for path in staged.rglob("*") if path.is_file()]
    for name in new:
        if (output / name).exists():
            shutil.copymode(output / name, staged / name)
    (output / WEIGHTS_FILE).unlink(missing_ok=True)
    for pattern in SIDE_FILES:  # an old chat template, say, must not pass for the new model's
        for old in output.glob(pattern):
            if old.relative_to(output) not in new:
                old.unlink()
    for name in sorted(new, key=lambda name: (name.name != CONFIG_NAME, name.name == WEIGHTS_FILE)):
        (output / name).parent.mkdir(exist_ok=True)
        (staged / name).replace(output / name)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
