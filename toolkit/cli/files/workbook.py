"""The rows of an Excel workbook."""

import io
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from .cells import is_blank, plain, text_of
from .table import TOP_ROWS, BadTable, Row, Table, find_header, library, no_such_column, table_under

_MAX_ROWS = 2**20  # Excel's own limit
_XML_PER_BYTE = 4  # its XML may be this many times the limit on a file, since tags make up most of it


def read_workbook(data: bytes, wanted: Sequence[str], sheet: str | None, max_bytes: int) -> Table:
    """From the named sheet, or else from the one visible sheet that has the column."""
    openpyxl = library("openpyxl", "reading a workbook")
    with _reading():
        if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()) > _XML_PER_BYTE * max_bytes:
            raise BadTable(f" unpacks to over {_XML_PER_BYTE * max_bytes:,} bytes; give only a part of the prompts")
        formulas, values = (
            openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=each) for each in (False, True)
        )
    titles = [each.title for each in values.worksheets]
    if sheet is not None and sheet not in titles:
        raise BadTable(f" has no sheet {sheet!r}; name one of {', '.join(map(repr, titles[:20]))}")
    titles = [title for title in titles if values[title].sheet_state == "visible"] if sheet is None else [sheet]
    top_rows = {title: _top_rows(values[title]) for title in titles}
    headers = {title: header for title, rows in top_rows.items() if (header := find_header({"": rows}, wanted))}
    if len(headers) > 1:
        raise BadTable(f" has the column on the sheets {', '.join(map(repr, headers))}; name one with --sheet")
    for title, header in headers.items():
        return table_under(header, _rows(values[title], formulas[title]))
    if rows := next(filter(None, top_rows.values()), None):
        raise no_such_column(wanted, list(filter(None, max(rows, key=lambda row: row.width).cells)))
    return Table([], wanted[0], [])


@contextmanager
def _reading() -> Iterator[None]:
    """openpyxl raises errors of many types for a damaged file, and warns of the styles that it leaves out."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except BadTable:
        raise
    except Exception as error:
        raise BadTable(f" is damaged, has a password, or is no xlsx file ({str(error)[:200]}); save it again") from None


def _top_rows(sheet: Any) -> list[Row]:
    top = islice(_rows(sheet), TOP_ROWS)
    return [Row(number, list(map(text_of, cells))) for number, cells in top]


def _rows(sheet: Any, formulas: Any = None) -> Iterator[Row]:
    """The rows that are not blank. With the sheet of `formulas`, each must have its result stored."""
    unescape = library("openpyxl.utils.escape", "reading a workbook").unescape
    rows, formula_rows, formulas_read = _cells_of(sheet), None, 0
    for number in range(1, _MAX_ROWS + 1):
        with _reading():
            if (cells := next(rows, None)) is None:
                return
            # Only a cell that is written and yet has no value can be such a formula, and most sheets have none.
            if formulas is not None and any(cell.value is None and hasattr(cell, "row") for cell in cells):
                formula_rows = formula_rows or _cells_of(formulas)
                written = next(islice(formula_rows, number - formulas_read - 1, None))
                formulas_read = number
                _check_computed(cells, written)
        values = [unescape(cell.value) if isinstance(cell.value, str) else plain(cell.value) for cell in cells]
        if not all(map(is_blank, values)):
            yield Row(number, values)
    raise BadTable(f" has over {_MAX_ROWS:,} rows")


def _cells_of(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs store a wrong size, which would cut the sheet short
    yield from sheet.iter_rows()


def _check_computed(cells: Sequence[Any], written: Sequence[Any]) -> None:
    for cell, source in zip(cells, written, strict=True):
        if source.data_type == "f" and cell.value is None and cell.data_type == "n":
            raise BadTable(f": the formula in {source.coordinate} has no result; open and save the file in Excel")
