"""A verification as text. The user's own text is shown with its control characters escaped."""

from collections.abc import Iterator
from io import StringIO
from itertools import zip_longest

from rich import box
from rich.console import Console
from rich.table import Table

from graphswitch.ops.runtime.integers import ceil_div

from .result import Fault, ModeResult

_CAUSES = {
    "kernel": "a wrong kernel",
    "capture": "a stale or wrong capture",
    "compiler": "a compiler fault",
    "model": "a difference from the model's own code",
    "error": "an error",
    "unknown": "a difference",
}
_SHADES = ((0.5, "."), (1, ":"), (4, "+"), (16, "#"))  # up to so many times stock's worst in that layer
_COLUMNS = 16  # of a heat map; more steps than this share them
_FLOAT32_NOISE = 2e-6  # stands for stock's error where the model is in float32, and stock so has none


def render(modes: dict[str, ModeResult], allowed_rms_error: float | None, is_ok: bool) -> str:
    text = StringIO()
    console = Console(file=text, width=120, markup=False, emoji=False, color_system=None, force_jupyter=False)
    for part in (*_parts(modes, allowed_rms_error), "OK" if is_ok else "FAILED"):
        console.print(part, soft_wrap=isinstance(part, str))
        console.print()
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip("\n")


def _parts(modes: dict[str, ModeResult], allowed_rms_error: float | None) -> Iterator[Table | str]:
    rows = [
        [name, mode.verdict, _number(mode.max_error), _number(mode.rms_error), str(len(mode.flips) or "")]
        for name, mode in modes.items()
    ]
    yield _table(["mode", "verdict", "largest logit error", "RMS in the worst step", "flipped tokens"], rows)
    if allowed_rms_error is not None:
        yield f"Rounding accounts for an RMS error of up to {_number(allowed_rms_error)}."
    if flips := [(name, flip) for name, mode in modes.items() for flip in mode.flips]:
        rows = [
            [name, *map(str, (f.row, f.step, f.expected, f.picked)), _number(f.margin), "yes" if f.near_tie else "NO"]
            for name, f in flips
        ]
        yield _table(["mode", "row", "step", "expected", "picked", "margin", "near-tie"], rows)
    if "stock" in modes and modes["stock"].heat:
        yield _heat_map(modes)
        scale = ", ".join(f"{shade} up to {limit:g}" for limit, shade in _SHADES)
        yield f"Error by layer, with steps across, in multiples of stock's worst in that layer: {scale}, @ more."
    if texts := {name: mode.texts for name, mode in modes.items() if mode.texts}:
        yield (
            "Every mode was fed reference's tokens, so that all are compared on the same input.\n"
            "Each text below is what its mode picked at each of those steps. After a flipped token it may not\n"
            "read as a sentence, and it is not what that mode writes when left to itself."
        )
        by_row = zip_longest(*texts.values(), fillvalue="")
        rows = [[str(row), *map(_printable, each)] for row, each in enumerate(by_row)]
        yield _table(["row", *texts], rows, lines=True)
    for name, mode in modes.items():
        for reason in mode.fallbacks:
            yield _printable(f"{name} fell back: {reason}")
        if mode.fault is not None:
            yield _fault(name, mode.fault)


def _fault(name: str, fault: Fault) -> str:
    places = {"op": fault.op, "layer": fault.layer, "step": fault.step}
    where = ", ".join(f"{label} {value}" for label, value in places.items() if value is not None)
    cause = f"{_CAUSES[fault.cause]} ({where})" if where else _CAUSES[fault.cause]
    text = _printable(f"{name} diverged through {cause}: {fault.detail}")
    if fault.script:
        text += f"\nThe script that reproduces it is {_printable(fault.script)}"
    return text


def _heat_map(modes: dict[str, ModeResult]) -> Table:
    maps = {name: mode.heat for name, mode in modes.items() if mode.heat}
    rows = []
    for layer, stock in enumerate(maps["stock"]):
        unit = max(*stock, _FLOAT32_NOISE)
        label = "logits" if layer == len(maps["stock"]) - 1 else str(layer)
        rows.append([label, *(_shaded(heat[layer], unit) for heat in maps.values())])
    return _table(["layer", *maps], rows)


def _shaded(errors: list[float], unit: float) -> str:
    steps_per_column = ceil_div(len(errors), _COLUMNS)
    worst = (max(errors[start : start + steps_per_column]) for start in range(0, len(errors), steps_per_column))
    return "".join(next((shade for limit, shade in _SHADES if error / unit <= limit), "@") for error in worst)


def _table(header: list[str], rows: list[list[str]], lines: bool = False) -> Table:
    table = Table(box=box.MARKDOWN, show_edge=False, show_lines=lines)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
