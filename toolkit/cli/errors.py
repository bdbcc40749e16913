"""How a command tells the user that it cannot go on."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer


@contextmanager
def refusing(*errors: type[Exception]) -> Iterator[None]:
    """Turn these errors into one message on standard error and exit status 2, with no traceback."""
    try:
        yield
    except errors as error:
        typer.echo(f"graphswitch: {error}", err=True)
        raise typer.Exit(2) from None
