"""The rows of a CSV or TSV file, as spreadsheets save it."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from .table import TOP_ROWS, BadTable, Header, Row, Table, find_header, no_such_column, table_under

SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # a table of one column may have any of them in its cells, unquoted
_TOP_CHARACTERS = 2**20


def read_delimited(text: str, wanted: Sequence[str]) -> Table:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    top_rows = {separator: _top_rows(text, separator) for separator in SEPARATORS}
    if (header := find_header(top_rows, wanted)) is not None:
        if len(header.row.cells) == 1:
            return table_under(header, _body(text, header._replace(separator=_NO_SEPARATOR)))
        return table_under(header, _body(text, header))._replace(separator=header.separator)
    if not (widest := max(top_rows.values(), key=_usual_width)):
        return Table([], wanted[0], [])
    names = next((row.cells for row in widest if len(row.cells) == _usual_width(widest)), widest[0].cells)
    raise no_such_column(wanted, names, ", or, if each line is a prompt, give it a name that ends in .txt")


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
        rows += islice(_rows(text[:_TOP_CHARACTERS], separator), TOP_ROWS)
    return rows


def _usual_width(rows: list[Row]) -> int:
    """The last row's number of cells, if most rows have that many. Otherwise 0."""
    widths = [len(row.cells) for row in rows]
    return widths[-1] if len(widths) > 1 and widths.count(widths[-1]) > max(1, len(widths) / 2) else 0


def _body(text: str, header: Header) -> Iterator[Row]:
    """Spaces beside a separator belong to the cell, unless the header has them beside every one of its own."""
    width, separator = len(header.row.cells), header.separator
    line = next(islice(io.StringIO(text), header.row.number - 1, None)).strip().strip(separator)
    is_padded_after = 0 < line.count(separator) == line.count(f"{separator} ")
    is_padded_before = is_padded_after and line.count(separator) == line.count(f" {separator}")
    for number, cells in _rows(text, separator, is_padded_after):
        if number > header.row.number and any(cell.strip() for cell in cells[width:]):
            raise BadTable(
                f", line {number}: it has more cells than the header's {width}; "
                f"put quotes around text that holds {separator!r}"
            )
        yield Row(number, [cell.rstrip(" ") for cell in cells] if is_padded_before else cells)
