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
MAX_COLUMNS = 16_384


class Row(NamedTuple):
    number: int  # of its first line
    cells: list[str]

    @property
    def width(self) -> int:
        """Up to its last cell that is not empty."""
        return 1 + max(index for index, cell in enumerate(self.cells) if cell.strip())


class Header(NamedTuple):
    separator: str
    row: Row
    column_index: int  # of the prompts' column


class Entry(NamedTuple):
    """A prompt as it is written, with its row's other cells. A cell that a short row lacks is None."""

    number: int
    text: str
    cells: dict[str, str | None]


class BadTable(ValueError):
    """The message is to follow the file's name."""


def read_table(text: str, column: str | None) -> Iterator[Entry]:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    top_rows = {separator: _top_rows(text, separator) for separator in _SEPARATORS}
    wanted = "prompt" if column is None else column
    if (header := _find_header(top_rows, wanted.strip().casefold())) is not None:
        return _entries(text, header)
    if not (widest := max(top_rows.values(), key=_usual_width)):
        return iter(())
    names = next((row.cells for row in widest if len(row.cells) == _usual_width(widest)), widest[0].cells)
    raise BadTable(
        f" has no column {wanted!r}; name one of {', '.join(repr(name[:40]) for name in names[:20])} with --column, "
        "or, if each line is a prompt, give it a name that ends in .txt"
    )


def _rows(text: str, separator: str, skips_spaces: bool = True) -> Iterator[Row]:
    """The rows that are not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=skips_spaces, strict=True)
    number = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield Row(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        raise BadTable(f", line {number}: its quotes do not pair up ({error}); double any inside a cell") from None


def _top_rows(text: str, separator: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(BadTable):
        rows += islice(_rows(text[:_TOP_CHARACTERS], separator), _TOP_ROWS)
    return rows


def _usual_width(rows: list[Row]) -> int:
    """The last row's number of cells, if most rows have that many. Otherwise 0."""
    widths = [len(row.cells) for row in rows]
    return widths[-1] if len(widths) > 1 and widths.count(widths[-1]) > max(1, len(widths) / 2) else 0


def _find_header(top_rows: dict[str, list[Row]], name: str) -> Header | None:
    found = [
        Header(separator, row, column_index)
        for separator, rows in top_rows.items()
        for row in rows
        for column_index, cell in enumerate(row.cells)
        if cell.strip().casefold() == name
    ]
    if not found:
        return None
    first = min(found, key=lambda header: (header.row.number, -len(header.row.cells)))
    for other in found:
        if other.row == first.row and other.column_index != first.column_index:
            raise BadTable(f", line {first.row.number}: two columns are named {name!r}; rename one")
        if first.row.width == 1 and other.row.width > 1:
            raise BadTable(
                f": line {first.row.number} and line {other.row.number} could each be the header; change one"
            )
    if (above := _rival_above(top_rows, first)) is not None:
        raise BadTable(
            f": line {first.row.number} has the cell {name!r}, but line {above.number} could be the header; "
            "name one of its columns with --column, or remove the lines above the header"
        )
    return first._replace(separator=_NO_SEPARATOR) if len(first.row.cells) == 1 else first


def _rival_above(top_rows: dict[str, list[Row]], header: Header) -> Row | None:
    """A row above the header that is not a title. The supposed header may then be data, with rows lost above it."""
    number = header.row.number
    for separator, rows in top_rows.items():
        own = next((row for row in rows if row.number == number), None)
        above = [row for row in rows if row.number < number and not row.cells[0].lower().startswith("sep=")]
        if own is None or not above:
            continue
        if len(own.cells) > 1 and (rival := next((row for row in above if row.width >= own.width), None)):
            return rival
        if separator == header.separator and own.width == 1 and above[-1].number == number - 1:  # a title stands apart
            return above[0]
    return None


def _entries(text: str, header: Header) -> Iterator[Entry]:
    """Spaces beside a separator belong to the cell, unless the header has them beside every one of its own."""
    names, separator = [name.strip() for name in header.row.cells], header.separator
    if len(names) > MAX_COLUMNS:
        raise BadTable(f" has over {MAX_COLUMNS:,} columns")
    if twice := [name for name, count in Counter(map(str.casefold, names)).items() if name and count > 1]:
        raise BadTable(f", line {header.row.number}: two columns are named {twice[0]!r}; rename one")
    line = next(islice(io.StringIO(text), header.row.number - 1, None)).strip().strip(separator)
    is_padded_after = 0 < line.count(separator) == line.count(f"{separator} ")
    is_padded_before = is_padded_after and line.count(separator) == line.count(f" {separator}")
    for number, cells in _rows(text, separator, is_padded_after):
        if number <= header.row.number:
            continue
        if any(cell.strip() for cell in cells[len(names) :]):
            raise BadTable(
                f", line {number}: it has more cells than the header's {len(names)}; "
                f"put quotes around text that holds {separator!r}"
            )
        if is_padded_before:
            cells = [cell.rstrip(" ") for cell in cells]
        prompt, others = "", {}
        for index, name in enumerate(names):
            cell = cells[index] if index < len(cells) else None
            if index == header.column_index:
                prompt = cell or ""
            elif name or (cell or "").strip():
                others[name or f"column {index + 1}"] = cell
        yield Entry(number, prompt, others)
