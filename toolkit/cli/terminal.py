"""How a command writes to the user, and tells them that it cannot go on."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer


def write(text: str, end: str = "") -> None:
    """To standard output, at once. A character that its encoding lacks is replaced."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end=end, flush=True)


@contextmanager
def refusing(*errors: type[Exception]) -> Iterator[None]:
    """Turn these errors into one message on standard error and exit status 2, with no traceback."""
    try:
        yield
    except BrokenPipeError:  # the reader has closed the pipe, and typer then exits quietly
        raise
    except errors as error:
        typer.echo(f"graphswitch: {error}", err=True)
        raise typer.Exit(2) from None
