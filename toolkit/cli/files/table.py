"""What every format of prompts is read into, and how a header is found among a spreadsheet's top rows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from .cells import is_blank

TOP_ROWS = 20  # among which the header is
MAX_COLUMNS = 16_384


class Entry(NamedTuple):
    number: int  # of its first line, or of its row
    cells: dict[str, Any]  # a short row lacks some


class Table(NamedTuple):
    """A file of prompts.

    Attributes:
        names: of the columns, in order. An entry may have more.
        column: the name of the prompts' column, or None for JSON Lines in which each line is a request.
        separator: of a CSV file.
        arrow: a Parquet file's own columns, with their types.
    """

    names: list[str]
    column: str | None
    entries: Iterable[Entry]
    separator: str = ","
    arrow: Any = None


class Row(NamedTuple):
    number: int
    cells: Sequence[Any]

    @property
    def width(self) -> int:
        """Up to its last cell that is not empty."""
        return 1 + max(index for index, cell in enumerate(self.cells) if not is_blank(cell))


class Header(NamedTuple):
    separator: str
    row: Row
    column_index: int  # of the prompts' column

    @property
    def names(self) -> list[str]:
        return [name.strip() for name in self.row.cells]


class BadTable(ValueError):
    """The message is to follow the file's name."""


def library(name: str, purpose: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise ValueError(f"{purpose} needs more packages; pip install 'graphswitch[tables]'") from None


def no_such_column(wanted: Sequence[str], names: Sequence[str], advice: str = "") -> BadTable:
    listed = ", ".join(repr(name[:40]) for name in names[:20])
    return BadTable(f" has no column {' or '.join(map(repr, wanted[:3]))}; name one of {listed} with --column{advice}")


def column_among(names: Sequence[str], wanted: Sequence[str]) -> str:
    """The first wanted column that there is, in any letter case."""
    for name in wanted:
        if name in names:
            return name
        if alike := [each for each in names if each.strip().casefold() == name.strip().casefold()]:
            return alike[0]
    raise no_such_column(wanted, names)


def find_header(top_rows: dict[str, list[Row]], wanted: Sequence[str]) -> Header | None:
    """By the first wanted column that there is. The rows are of text, as each separator splits them."""
    return next(filter(None, (_header_with(top_rows, name.strip().casefold()) for name in wanted)), None)


def _header_with(top_rows: dict[str, list[Row]], name: str) -> Header | None:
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
    return first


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


def table_under(header: Header, rows: Iterable[Row]) -> Table:
    """A column with no name is kept if it has a value."""
    names = header.names
    if len(names) > MAX_COLUMNS:
        raise BadTable(f" has over {MAX_COLUMNS:,} columns")
    if twice := [name for name, count in Counter(map(str.casefold, names)).items() if name and count > 1]:
        raise BadTable(f", line {header.row.number}: two columns are named {twice[0]!r}; rename one")

    def entries() -> Iterator[Entry]:
        for number, cells in rows:
            if number > header.row.number:
                named = dict(pair for pair in zip(names, cells, strict=False) if pair[0])
                for index, cell in enumerate(cells):
                    if not (index < len(names) and names[index]) and not is_blank(cell):
                        name = f"column {index + 1}"
                        named[f"unnamed {name}" if name in names else name] = cell
                yield Entry(number, named)

    return Table(list(filter(None, names)), names[header.column_index], entries())
