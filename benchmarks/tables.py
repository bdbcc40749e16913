"""Markdown tables, ready for the manual."""

from typing import Any


def print_table(rows: list[list[Any]]) -> None:
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("| " + " | ".join(row) + " |")
    print()
