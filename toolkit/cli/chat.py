"""`graphswitch chat`: a conversation in the terminal."""

import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from graphswitch.engine.params import SamplingParams

from .flags import given_values, note_unused_seed
from .options import (
    DEFAULT_MODEL,
    ChatTemplate,
    Device,
    Dtype,
    FastMode,
    Model,
    Quantize,
    QuantizeCache,
    Revision,
    Speculate,
    Subfolder,
    System,
    engine_options,
    located,
    mode_for_a_service,
)
from .speed import print_speed
from .terminal import refusing, write

if TYPE_CHECKING:
    from graphswitch.engine.engine import Engine

_COMMAND = re.compile(r"/[^\W\d][\w-]*([ \t].*)?")  # and not a path, or the first of several lines
_HELP = (
    "/mode NAME switches the mode, /clear forgets the conversation, and /exit or Ctrl-D ends. Ctrl-C stops an answer."
)


def chat(
    context: typer.Context,
    model: Model = DEFAULT_MODEL,
    revision: Revision = None,
    subfolder: Subfolder = None,
    chat_template: ChatTemplate = None,
    mode: FastMode = None,
    device: Device = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    quantize_cache: QuantizeCache = None,
    speculate: Speculate = None,
    system: System = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens in an answer.")] = 2048,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(help="Needs a temperature; 1 is off.")] = 1.0,
    seed: Annotated[int | None, Option(help="The same seed gives the same conversation.")] = None,
) -> None:
    """Talk with a model in the terminal."""
    with refusing(ValueError, OSError):
        options = engine_options(mode, device, dtype, quantize, quantize_cache, speculate, chat_template)
        params = SamplingParams(max_new_tokens, **given_values(context, ("temperature", "top_p", "seed")))
        note_unused_seed(seed, temperature > 0)
        options["mode"] = mode_for_a_service(mode, device)

        from graphswitch.core.request import NoValidToken
        from graphswitch.engine.engine import Engine

        from .model import quiet_unless_watched

        quiet_unless_watched()
        with refusing(NoValidToken), Engine(located(model, revision, subfolder), **options) as engine:
            if getattr(engine.tokenizer, "chat_template", None) is None:
                raise ValueError(f"{model} has no chat template; use graphswitch generate")
            typer.echo(f"{model}, in {engine.mode}. {_HELP}", err=True)
            _converse(engine, [] if system is None else [{"role": "system", "content": system}], params)


def _converse(engine: "Engine", opening: list[dict[str, Any]], params: SamplingParams) -> None:
    read = _typed_reader() if sys.stdin.isatty() else input
    messages = list(opening)
    while True:
        try:
            line = read().removesuffix("\r")
            if not _COMMAND.fullmatch(line):
                if line.strip():
                    asked = [*messages, {"role": "user", "content": line}]
                    messages = [*asked, _answer(engine, asked, params)]
                continue
            match line.split():
                case ["/exit"]:
                    return
                case ["/clear"]:
                    messages = list(opening)
                case ["/mode", *name] if len(name) < 2:
                    engine.mode = name[0] if name else engine.mode
                    typer.echo(f"the mode is {engine.mode}", err=True)
                case ["/help"]:
                    typer.echo(_HELP, err=True)
                case _:
                    advice = "to send it as a message, put a space before it"
                    raise ValueError(f"{line[:40]!r} is no command; /help lists them, and {advice}")
        except EOFError:
            return
        except KeyboardInterrupt:
            write("\n")
        except ValueError as error:
            advice = "; /clear starts again" if "model's context" in str(error) else ""
            typer.echo(f"graphswitch: {error}{advice}", err=True)


def _typed_reader() -> Callable[[], str]:
    """With editing and a history. A paste is one message, however many lines it has."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    return PromptSession[str]([("ansigreen", "> ")], output=create_output(always_prefer_tty=True)).prompt


def _answer(engine: "Engine", messages: list[dict[str, Any]], params: SamplingParams) -> dict[str, Any]:
    """Stream the answer, and return it as a message. After Ctrl-C, the message has the text so far."""
    start, token_times = time.perf_counter(), []
    with engine.chat(messages, params) as stream, suppress(KeyboardInterrupt):
        for part in stream:
            if part.piece is not None:
                token_times += [time.perf_counter()] * len(part.piece.token_ids)
            typer.secho(part.reasoning, dim=True, nl=False, err=True)
            write(part.content)
    write("\n")
    if token_times:
        result = stream.job.result()
        print_speed(engine.mode, len(result.prompt_token_ids), start, token_times, cached_tokens=result.cached_tokens)
    return stream.reply().message
