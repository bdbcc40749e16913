"""The `graphswitch` command."""

import typer

from .bench import bench
from .doctor import doctor
from .generate import generate
from .run import CONTEXT, run
from .verify import verify

app = typer.Typer(
    help="Run transformers models on fast, exact kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(generate)
app.command(context_settings=CONTEXT)(run)
app.command()(verify)
app.command()(bench)
app.command()(doctor)
