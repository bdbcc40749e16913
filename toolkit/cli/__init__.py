"""The `graphswitch` command."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from .bench import bench
from .chat import chat
from .doctor import doctor
from .flags import EachFlagOnce
from .generate import generate
from .quantize import quantize
from .run import CONTEXT, run
from .serve import serve
from .verify import verify

app = typer.Typer(
    help="Run transformers models on fast, exact kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        typer.echo(f"graphswitch {version('graphswitch')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    pass


app.command(cls=EachFlagOnce)(generate)
app.command(cls=EachFlagOnce)(chat)
app.command(cls=EachFlagOnce)(serve)
app.command(cls=EachFlagOnce)(quantize)
app.command(cls=EachFlagOnce, context_settings=CONTEXT)(run)
app.command(cls=EachFlagOnce)(verify)
app.command(cls=EachFlagOnce)(bench)
app.command(cls=EachFlagOnce)(doctor)


def main() -> None:
    """The process is ours, unless it runs a user's script.

    Importing torch and transformers makes a million objects that never die. Looking among them for garbage, as they
    come and again at the exit, would take a fifth of a short answer's time. `generate` collects again once it has them.
    """
    if sys.argv[1:2] == ["generate"]:
        gc.disable()
    if sys.argv[1:2] != ["run"]:
        atexit.register(gc.freeze)
    app(prog_name="graphswitch")
