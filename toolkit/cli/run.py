"""`graphswitch run`: an unchanged script under a mode."""

import json
import os
import runpy
import sys
import threading
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from .options import Mode, Quantize, QuantizeCache, check_options
from .terminal import refusing

CONTEXT = {"allow_extra_args": True, "allow_interspersed_args": False}
_FOR_CHILDREN = Path(__file__).with_name("children")


def run(
    context: typer.Context,
    script: Annotated[str, typer.Argument(help="A Python file, or a module. What follows it are its own arguments.")],
    mode: Mode = None,
    quantize: Quantize = None,
    quantize_cache: QuantizeCache = None,
    strict: Annotated[bool, typer.Option("--strict", help="Raise an error in place of a fallback.")] = False,
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
) -> None:
    """Run a script with its threads and children in a mode, and print the report to standard error at the end."""
    search = [str(Path.cwd() if is_module else Path(script).resolve().parent), *sys.path]
    with refusing(ValueError):
        check_options(mode, quantize=quantize, quantize_cache=quantize_cache)
        if is_module and not _is_importable(script.partition(".")[0], search):
            raise ValueError(f"there is no module {script!r}; install it, or name another")
        if not is_module and not Path(script).is_file():
            raise ValueError(f"there is no script {script!r}; name a Python file, or a module after -m")
        from graphswitch.switch import scopes

        scope = scopes.enable(mode, strict=strict, quantize=quantize, quantize_cache=quantize_cache)
    options = {"name": scope.mode, "strict": strict, "quantize": quantize, "quantize_cache": quantize_cache}
    paths = os.pathsep.join(filter(None, (str(_FOR_CHILDREN), os.environ.get("PYTHONPATH"))))
    old_environment = {name: os.environ.get(name) for name in ("PYTHONPATH", "_GRAPHSWITCH_RUN")}
    os.environ |= {"PYTHONPATH": paths, "_GRAPHSWITCH_RUN": json.dumps(options)}
    old_argv, old_path, old_threads = sys.argv, sys.path, set(threading.enumerate())
    parent = os.getpid()
    sys.argv, sys.path = [script, *context.args], search
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except Exception as error:
        _print_script_traceback(error)
        raise typer.Exit(1) from None
    finally:
        if os.getpid() == parent:  # a child that the script has forked comes here too
            if any(not thread.daemon for thread in set(threading.enumerate()) - old_threads):
                # As Python does at its end: idle thread pools are told to stop, and the script's threads may finish.
                threading._shutdown()  # type: ignore[attr-defined]
            sys.argv, sys.path = old_argv, old_path
            _restore_environment(old_environment)
            scopes.disable()
            typer.echo(scope.report, err=True)


def _print_script_traceback(error: Exception) -> None:
    """Without the frames of this module and of runpy."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)


def _restore_environment(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _is_importable(package: str, search: list[str]) -> bool:
    before, sys.path = sys.path, search
    try:
        return bool(package) and find_spec(package) is not None
    finally:
        sys.path = before
