"""The rows of a CSV or TSV file, as spreadsheets save it."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # a table of one column may have any of them in its cells, unquoted
_TOP_ROWS = 20  # among which the header is
_TOP_CHARACTERS = 2**20
MOST_COLUMNS = 16_384


class Row(NamedTuple):
    number: int  # of its first line
    cells: list[str]


class Header(NamedTuple):
    separator: str
    row: Row
    place: int  # of the prompts' column


class BadTable(ValueError):
    """The message goes on from the file's name."""


def read_table(text: str, column: str | None) -> Iterator[tuple[int, str, dict[str, str]]] | None:
    """Each row's line number, prompt and other cells. None if no column was asked for and it is not a table."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    tops = {separator: _top(text, separator) for separator in _SEPARATORS}
    wanted = "prompt" if column is None else column
    if (header := _header(tops, wanted.strip().casefold())) is not None:
        return _records(text, header)
    widest = max(tops.values(), key=_usual_width)
    if column is None and _usual_width(widest) < 2:
        return None
    names = next(
        (row.cells for row in widest if len(row.cells) == _usual_width(widest)), widest[0].cells if widest else []
    )
    raise BadTable(
        f" has no column {wanted!r}; name one of {', '.join(repr(name[:40]) for name in names[:20])} with --column, "
        "or, if each line is a prompt, give it a name that ends in .txt"
    )


def single_cells(text: str) -> Iterator[tuple[int, str, dict[str, str]]]:
    """As `read_table`, for one column with no header."""
    return ((row.number, row.cells[0], {}) for row in _rows(text, _NO_SEPARATOR))


def _rows(text: str, separator: str) -> Iterator[Row]:
    """Those that are not empty."""
    reader, number = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield Row(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        raise BadTable(f", line {number}: its quotes do not pair up ({error}); double any inside a cell") from None


def _top(text: str, separator: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(BadTable):
        rows += islice(_rows(text[:_TOP_CHARACTERS], separator), _TOP_ROWS)
    return rows


def _usual_width(rows: list[Row]) -> int:
    """That of the last row, if most rows have it."""
    widths = [len(row.cells) for row in rows]
    return widths[-1] if len(widths) > 1 and widths.count(widths[-1]) > max(1, len(widths) / 2) else 0


def _header(tops: dict[str, list[Row]], name: str) -> Header | None:
    found = [
        Header(separator, row, place)
        for separator, rows in tops.items()
        for row in rows
        for place, cell in enumerate(row.cells)
        if cell.casefold() == name
    ]
    if not found:
        return None
    first = min(found, key=lambda header: (header.row.number, -len(header.row.cells)))
    for other in found:
        if other.row == first.row and other.place != first.place:
            raise BadTable(f", line {first.row.number}: two columns are named {name!r}; rename one")
        if sum(map(bool, first.row.cells)) == 1 and sum(map(bool, other.row.cells)) > 1:
            raise BadTable(
                f": line {first.row.number} and line {other.row.number} could each be the header; change one"
            )
    return first._replace(separator=_NO_SEPARATOR) if len(first.row.cells) == 1 else first


def _records(text: str, header: Header) -> Iterator[tuple[int, str, dict[str, str]]]:
    names = header.row.cells
    if len(names) > MOST_COLUMNS:
        raise BadTable(f" has over {MOST_COLUMNS:,} columns")
    if twice := [name for name, count in Counter(map(str.casefold, names)).items() if name and count > 1]:
        raise BadTable(f", line {header.row.number}: two columns are named {twice[0]!r}; rename one")
    for number, cells in _rows(text, header.separator):
        if number <= header.row.number:
            continue
        if any(cells[len(names) :]):
            raise BadTable(
                f", line {number}: it has more cells than the header's {len(names)}; "
                f"put quotes around text that holds {header.separator!r}"
            )
        prompt = cells[header.place] if header.place < len(cells) else ""
        others = (
            (i, name, cell) for i, (name, cell) in enumerate(zip(names, cells, strict=False)) if i != header.place
        )
        yield number, prompt, {name or f"column {i + 1}": cell for i, name, cell in others if name or cell}
