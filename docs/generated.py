"""Rewrites the manual's generated tables. Run it after adding an op or an architecture."""

import re
from pathlib import Path

import graphswitch as gs
from graphswitch.models.registry import DESCRIPTIONS
from graphswitch.ops.registry import Op


def architectures() -> list[list[str]]:
    ours = [kind for kind in dict.fromkeys(DESCRIPTIONS.values()) if kind.__module__.startswith("graphswitch.")]
    rows = [
        [", ".join(f"`{name}`" for name in DESCRIPTIONS if DESCRIPTIONS[name] is kind), kind.summary] for kind in ours
    ]
    return [["architecture", "what it has"], *rows]


def ops() -> list[list[str]]:
    rows = [["op", "CPU", "CUDA", "in `graph`"]]
    for op in sorted((op for op in vars(gs.ops).values() if isinstance(op, Op)), key=lambda op: op.qualified_name):
        libraries = {kernel.device: kernel.name.partition("/")[2] for kernel in op.kernels if kernel.native}
        cuda = {"triton": "Triton", "cupy": "CuPy"}.get(libraries.get("cuda", ""), "none")
        rows.append(
            [f"`{op.name}`", "C++" if "cpu" in libraries else "none", cuda, "kernel" if op.opaque else "generated"]
        )
    return rows


def rewritten(page: str) -> str:
    def table(found: re.Match[str]) -> str:
        header, *rows = {"architectures": architectures, "ops": ops}[found[2]]()
        return found[1] + "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))

    return re.sub(r"(<!-- (\w+), by docs/generated\.py -->\n)(?:\|.*\n)*", table, page)


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.md"):
        path.write_text(rewritten(path.read_text()))
