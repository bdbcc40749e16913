"""A flag that is given acts, or is refused."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import typer
from typer.core import TyperCommand

from .terminal import refusing


class EachFlagOnce(TyperCommand):
    """Refuses a second value for a flag that takes one. By default, the last would silently win."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        with refusing(ValueError):
            for flag, count in Counter(given).items():
                if count > 1 and not flag.multiple and not getattr(flag, "is_flag", False):
                    raise ValueError(f"{flag.opts[0]} is given {count} times; give it once")
        return super().parse_args(ctx, args)


def given_values(context: typer.Context, names: Iterable[str]) -> dict[str, Any]:
    """The values of those of a command's parameters that are on the command line."""
    sources = {name: context.get_parameter_source(name) for name in names}
    return {name: context.params[name] for name, source in sources.items() if source and source.name == "COMMANDLINE"}


def refuse_flags(context: typer.Context, names: Iterable[str], why: str) -> None:
    """Raises ValueError if any of these parameters was given. The message is the flag's name and then `why`."""
    given = given_values(context, names)
    for parameter in context.command.params:
        if parameter.name in given:
            raise ValueError(f"{parameter.opts[0]} {why}")


def note_unused_seed(seed: int | None, is_sampled: bool) -> None:
    """A seed without sampling is not refused, since a greedy answer repeats, as a seed promises."""
    if seed is not None and not is_sampled:
        typer.echo("decoding is greedy, so every --seed gives this answer; give a --temperature to sample", err=True)
