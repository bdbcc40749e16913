"""Markdown tables, ready for the manual."""

from collections.abc import Sequence
from statistics import median
from typing import Any


def print_table(rows: list[list[Any]]) -> None:
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("| " + " | ".join(row) + " |")
    print(flush=True)


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The median and the range of the ratios within each round."""
    each = [a / b for a, b in zip(above, below, strict=True)]
    return f"{median(each):.2f} ({min(each):.2f} to {max(each):.2f})"
