"""Draws docs/speed.svg from the first table of docs/performance.md."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = "#1f6feb", "#8c959f", "#c9d1d9"


def main() -> None:
    page = (DOCS / "performance.md").read_text()
    table = re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE)[0]
    heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure, axes = pyplot.subplots(figsize=(7.5, 3.6), layout="constrained")
    for place, colour in enumerate(COLOURS):
        speeds = [[float(cell.replace(",", "")) for cell in row[1:4]] for row in rows]
        shares, heights = [each[place] / max(each) for each in speeds], [i + 0.27 * place for i in range(len(rows))]
        bars = axes.barh(heights, shares, 0.25, color=colour, label=heading[1 + place])
        axes.bar_label(bars, [f"{each[place]:,.0f}" for each in speeds], padding=3)
    axes.set_yticks([i + 0.27 for i in range(len(rows))], [row[0] for row in rows])
    axes.set(xticks=[], xlim=(0, 1.08), title=f"{heading[0]}, each row to its own scale")
    axes.tick_params(length=0)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(COLOURS), frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
