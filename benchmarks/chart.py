"""Draws docs/speed.svg from the first table of speeds in docs/performance.md."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = "#1f6feb", "#57606a", "#8c959f", "#c9d1d9"
_PITCH = 0.21  # of a bar, where a row's is 1


def main() -> None:
    page = (DOCS / "performance.md").read_text()
    table = next(each for each in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE) if "tokens/s" in each)
    heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure, axes = pyplot.subplots(figsize=(7.5, 0.6 + 0.7 * len(rows)), layout="constrained")
    speeds = [[float(cell.replace(",", "") or 0) for cell in row[1 : 1 + len(COLOURS)]] for row in rows]
    for place, colour in enumerate(COLOURS):
        shares, heights = [each[place] / max(each) for each in speeds], [i + _PITCH * place for i in range(len(rows))]
        bars = axes.barh(heights, shares, 0.92 * _PITCH, color=colour, label=heading[1 + place])
        axes.bar_label(bars, [_label(each[place]) for each in speeds], padding=3)
    middle = _PITCH * (len(COLOURS) - 1) / 2
    axes.set_yticks([i + middle for i in range(len(rows))], [row[0].replace("`", "") for row in rows])
    axes.margins(y=0.01)
    axes.set(xticks=[], xlim=(0, 1.08), title=f"{heading[0]}, each row to its own scale")
    axes.tick_params(length=0)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(COLOURS), frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


def _label(speed: float) -> str:
    return f"{speed:,.{int(speed < 20)}f}" if speed else ""


if __name__ == "__main__":
    main()
