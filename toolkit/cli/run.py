"""`graphswitch run`: an unchanged script under a mode."""

import os
import runpy
import sys
import threading
import traceback
from pathlib import Path
from typing import Annotated

import typer

from graphswitch.switch import scopes

from .model import Quantize, QuantizeCache
from .terminal import refusing

CONTEXT = {"allow_extra_args": True, "allow_interspersed_args": False}


def run(
    context: typer.Context,
    script: Annotated[str, typer.Argument(help="A Python file. What follows it are its own arguments.")],
    mode: Annotated[str | None, typer.Option(help="By default, the one in DYNAMIC_INFERENCE_MODE, or eager.")] = None,
    quantize: Quantize = None,
    quantize_cache: QuantizeCache = None,
    strict: Annotated[bool, typer.Option("--strict", help="Raise an error in place of a fallback.")] = False,
) -> None:
    """Run a script with all of its threads in a mode, and print the report to standard error at the end."""
    with refusing(ValueError):
        if not Path(script).is_file():
            raise ValueError(f"there is no script {script!r}; name a Python file")
        scope = scopes.enable(mode, strict=strict, quantize=quantize, quantize_cache=quantize_cache)
    argv, path, process, earlier = sys.argv, sys.path, os.getpid(), set(threading.enumerate())
    sys.argv, sys.path = [script, *context.args], [str(Path(script).resolve().parent), *path]
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        raise typer.Exit(1) from None
    finally:
        if os.getpid() == process:
            if any(not thread.daemon for thread in set(threading.enumerate()) - earlier):
                # As Python does at its end: idle thread pools are told to stop, and the script's threads may finish.
                threading._shutdown()  # type: ignore[attr-defined]
            sys.argv, sys.path = argv, path
            scopes.disable()
            typer.echo(scope.report, err=True)
