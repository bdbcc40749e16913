"""Rewrites the manual's generated tables. Run it after changing an op, a model, a flag or a public docstring."""

import inspect
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

import graphswitch as gs
from graphswitch.cli import app
from graphswitch.models.inspection.registry import DESCRIPTIONS
from graphswitch.ops.runtime.registry import Op

_HEADS = re.compile("ForCausalLM|(With)?LMHeadModel")
_SHARED_BY = 3  # a flag that this many commands have is explained once


def architectures() -> list[list[str]]:
    classes = sorted(name for name, kind in DESCRIPTIONS.items() if kind.__module__.startswith("graphswitch."))
    kinds = dict.fromkeys(DESCRIPTIONS[name] for name in classes)
    rows = [[", ".join(f"`{name}`" for name in classes if DESCRIPTIONS[name] is kind), kind.summary] for kind in kinds]
    return [["architecture", "what it has"], *rows]


def census() -> list[list[str]]:
    """tests/census.py writes the file."""
    groups: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, (eager, replay, is_served) in json.loads(Path(__file__).with_name("census.json").read_text()).items():
        groups[f"`{eager}`", f"`{replay}`", "yes" if is_served else "no"].append(_HEADS.sub("", name))
    rows = [[*ways, str(len(group)), ", ".join(group)] for ways, group in groups.items()]
    return [["in `eager`", "in `replay`", "engine", "count", "architectures"], *sorted(rows, key=_fastest_first)]


def _fastest_first(row: list[str]) -> tuple[str, bool, bool]:
    eager, replay, engine, *_ = row
    return eager, replay != "`traced`", engine != "yes"


def templates() -> list[list[str]]:
    """tests/templates.py writes the file."""
    groups: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, row in json.loads(Path(__file__).with_name("templates.json").read_text()).items():
        groups[tuple(row)].append(name)
    rows = [[*row, str(len(group)), ", ".join(group)] for row, group in sorted(groups.items())]
    return [["calls", "reasoning", "count", "templates"], *rows]


def names() -> list[list[str]]:
    """Names with the same entry share a row, so the classes have one and the modules another."""
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for name in sorted([*gs.__all__, "testing"]):
        value = getattr(gs, name)
        if inspect.ismodule(value):
            entry = "Modules"
        elif name.islower():
            entry = _summary(value)
        else:
            entry = "Classes"
        groups[entry].append(f"`gs.{name}`")
    return [["name", "what it is"], *([", ".join(group), entry] for entry, group in groups.items())]


def _summary(documented: Any) -> str:
    """The first paragraph of a docstring."""
    return " ".join(inspect.cleandoc(documented.__doc__).partition("\n\n")[0].split())


def parameters(name: str) -> list[list[str]]:
    """From the signature and the docstring. A parameter with no entry shares the row of the one before it."""
    function = getattr(gs, name)
    signature = inspect.signature(function).parameters
    entries = re.findall(r"^    (\w[\w, ]*): (.*(?:\n {8}.*)*)", inspect.cleandoc(function.__doc__), re.MULTILINE)
    meanings = {each: " ".join(meaning.split()) for group, meaning in entries for each in group.split(", ")}
    groups: defaultdict[str, list[inspect.Parameter]] = defaultdict(list)
    meaning = ""
    for parameter in signature.values():
        meaning = meanings.get(parameter.name, meaning)
        groups[meaning].append(parameter)
    rows = [
        [", ".join(f"`{each.name}`" for each in group), _defaults(group), meaning[0].upper() + meaning[1:]]
        for meaning, group in groups.items()
    ]
    return [["name", "default", "meaning"], *rows]


def _defaults(group: list[inspect.Parameter]) -> str:
    return ", ".join(f"`{each.default!r}`" for each in group if each.default is not each.empty)


def ops() -> list[list[str]]:
    rows = [["op", "what it does", "CUDA", "in `graph`"]]
    others = []
    for name, op in sorted(vars(gs.ops).items()):
        if isinstance(op, Op) and name in gs.ops.__all__:
            libraries = {kernel.device: kernel.name.partition("/")[2] for kernel in op.kernels if kernel.native}
            cuda = {"triton": "Triton", "cupy": "CuPy"}.get(libraries.get("cuda", ""), "none")
            rows.append([f"`{name}`", _summary(op.definition), cuda, "kernel" if op.opaque else "generated"])
        elif isinstance(op, Op):
            others.append(f"`{name}`")
    meaning = "These serve particular models or features, and their arguments may change between versions."
    return [*rows, [", ".join(others), meaning, "", ""]]


def shared_flags() -> list[list[str]]:
    counts = Counter(tuple(row) for rows in _flags_by_command().values() for row in rows)
    return [["flag", "default", "meaning"], *(list(row) for row, count in counts.items() if count >= _SHARED_BY)]


def flags(command: str) -> list[list[str]]:
    header, *shared = shared_flags()
    rows = _flags_by_command()[command]
    table = [header, *(row for row in rows if row not in shared)]
    if shared_names := [row[0] for row in rows if row in shared]:
        table.append([", ".join(shared_names), "", "[Shared](#commands)"])
    return table


def _flags_by_command() -> dict[str, list[list[str]]]:
    """In the words of each command's `--help`."""
    group: Any = typer.main.get_command(app)
    return {
        name: [_flag(option) for option in command.params if option.param_type_name == "option"]
        for name, command in group.commands.items()
    }


def _flag(option: Any) -> list[str]:
    if option.is_flag:
        default = "off"
    elif option.default is None:
        default = ""
    else:
        default = f"`{option.default}`"
    panel = f"{option.rich_help_panel}: " if option.rich_help_panel else ""
    limits = {"Minimum": getattr(option, "min", None), "Maximum": getattr(option, "max", None)}
    allowed = "".join(f" {word} {limit:,}." for word, limit in limits.items() if limit is not None)
    return [f"`{option.opts[0]}`", default, panel + option.help + allowed]


TABLES: dict[str, Callable[..., list[list[str]]]] = {
    table.__name__: table for table in (architectures, census, templates, names, parameters, ops, shared_flags, flags)
}


def rewritten(page: str) -> str:
    def table(found: re.Match[str]) -> str:
        name, *arguments = found[2].split()
        header, *rows = TABLES[name](*arguments)
        return found[1] + "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))

    return re.sub(r"(<!-- ([\w ]+), by docs/generated\.py -->\n)(?:\|.*\n)*", table, page)


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.md"):
        path.write_text(rewritten(path.read_text()))
