"""Markdown tables, ready for the manual."""

from collections.abc import Mapping, Sequence
from statistics import median


def print_table(rows: Sequence[Sequence[str]]) -> None:
    heading, *body = rows
    for row in (heading, ["---"] * len(heading), *body):
        print("| " + " | ".join(row) + " |")
    print(flush=True)


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """One for each round."""
    return [a / b for a, b in zip(above, below, strict=True)]


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The median and the range of the ratios within each round."""
    each = ratios(above, below)
    return f"{median(each):.2f} ({min(each):.2f} to {max(each):.2f})"


def print_against(title: str, times: Mapping[str, Sequence[float]], ours: str) -> None:
    """Each contender's time, and how many times as fast as it `ours` is."""
    rows = [[name, f"{median(each) * 1000:,.0f}", ratio(each, times[ours])] for name, each in times.items()]
    print_table([[title, "ms", f"{ours} over it"], *rows])
