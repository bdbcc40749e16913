"""Rewrites the manual's generated tables. Run it after adding an op, an architecture or a flag."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

import graphswitch as gs
from graphswitch.cli import app
from graphswitch.models.registry import DESCRIPTIONS
from graphswitch.ops.registry import Op
from graphswitch.switch import scopes as scopes  # which gives the ops their kernels

_HEADS = re.compile("ForCausalLM|(With)?LMHeadModel")


def architectures() -> list[list[str]]:
    names = sorted(name for name, kind in DESCRIPTIONS.items() if kind.__module__.startswith("graphswitch."))
    kinds = dict.fromkeys(DESCRIPTIONS[name] for name in names)
    rows = [[", ".join(f"`{name}`" for name in names if DESCRIPTIONS[name] is kind), kind.summary] for kind in kinds]
    return [["architecture", "what it has"], *rows]


def census() -> list[list[str]]:
    """tests/census.py writes the file."""
    groups: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, (eager, replay, is_served) in json.loads(Path(__file__).with_name("census.json").read_text()).items():
        groups[f"`{eager}`", f"`{replay}`", "yes" if is_served else "no"].append(_HEADS.sub("", name))
    rows = [[*ways, str(len(names)), ", ".join(names)] for ways, names in groups.items()]
    order = sorted(rows, key=lambda row: (row[0], row[1] != "`traced`", row[2] != "yes"))
    return [["in `eager`", "in `replay`", "engine", "count", "architectures"], *order]


def ops() -> list[list[str]]:
    rows = [["op", "CPU", "CUDA", "in `graph`"]]
    for op in sorted((op for op in vars(gs.ops).values() if isinstance(op, Op)), key=lambda op: op.qualified_name):
        libraries = {kernel.device: kernel.name.partition("/")[2] for kernel in op.kernels if kernel.native}
        cuda = {"triton": "Triton", "cupy": "CuPy"}.get(libraries.get("cuda", ""), "none")
        rows.append(
            [f"`{op.name}`", "C++" if "cpu" in libraries else "none", cuda, "kernel" if op.opaque else "generated"]
        )
    return rows


def flags(command: str) -> list[list[str]]:
    """In the words of the command's `--help`."""
    group: Any = typer.main.get_command(app)
    options = [option for option in group.commands[command].params if option.param_type_name == "option"]
    return [["flag", "default", "meaning"], *map(_flag, options)]


def _flag(option: Any) -> list[str]:
    name = f"`{option.opts[0]}{'' if option.is_flag else ' VALUE' * option.nargs}`"
    default = "" if option.is_flag or option.default is None else f"`{option.default}`"
    panel = f"{option.rich_help_panel}: " if option.rich_help_panel else ""
    limits = {"at least": getattr(option, "min", None), "at most": getattr(option, "max", None)}
    allowed = " and ".join(f"{words} {limit:,}" for words, limit in limits.items() if limit is not None)
    return [name, default, panel + option.help + (f" It must be {allowed}." if allowed else "")]


TABLES: dict[str, Callable[..., list[list[str]]]] = {
    table.__name__: table for table in (architectures, census, ops, flags)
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
