"""Draws docs/speed.svg from the first table of speeds in docs/performance.md."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = "#1f6feb", "#8c959f"
_PITCH = 0.38  # from one bar to the next, where rows are 1 apart


def main() -> None:
    page = (DOCS / "performance.md").read_text()
    tables = re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE)
    table = next(each for each in tables if "tokens/s" in each)
    heading, _, *rows = map(_cells, table.splitlines())
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure, axes = pyplot.subplots(figsize=(7.5, 0.6 + 0.5 * len(rows)), layout="constrained")
    speeds = [[float(cell.replace(",", "") or 0) for cell in row[1 : 1 + len(COLOURS)]] for row in rows]
    for column, colour in enumerate(COLOURS):
        lengths = [row[column] / max(row) for row in speeds]
        positions = [i + _PITCH * column for i in range(len(rows))]
        bars = axes.barh(positions, lengths, 0.92 * _PITCH, color=colour, label=heading[1 + column])
        axes.bar_label(bars, [_label(row[column]) for row in speeds], padding=3)
    middle = _PITCH * (len(COLOURS) - 1) / 2
    axes.set_yticks([i + middle for i in range(len(rows))], [row[0].replace("`", "") for row in rows])
    axes.margins(y=0.01)
    axes.set(xticks=[], xlim=(0, 1.08), title=f"{heading[0]}, each row to its own scale")
    axes.tick_params(length=0)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(COLOURS), frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.split("|")[1:-1]]


def _label(speed: float) -> str:
    if not speed:
        return ""
    return f"{speed:,.1f}" if speed < 20 else f"{speed:,.0f}"


if __name__ == "__main__":
    main()
