"""Markdown tables, ready for the manual."""

from collections.abc import Sequence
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
