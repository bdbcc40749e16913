"""Results as a table that also has every column of the input: CSV, TSV or Parquet."""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from .cells import text_of
from .input_file import Line, Requests
from .output_lines import JsonLines
from .parquet import arrow, rows_of, write_parquet
from .records import NotOurs, Record, Torn, json_or_none
from .table import BadTable

_MAX_CELLS = 2**28
_LIKE_A_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # the last four are their wide forms
# A spreadsheet that expects another separator than ours splits within a cell, at that one and at line ends. There, a
# sign is guarded only before a call or a link, since lists in prose begin their lines with one.
_INNER_FORMULA = re.compile(r"""[,;\t\r\n][ "]*+(?==|[+\-@][^,;\t\r\n]*?(\w\(|![$'\w]))""")
_NUMBER = re.compile(r"[+-][\d.,]*\d([eE][+-]?\d+)?")
_DAMAGE = re.compile("[\0\udc80-\udcff]")  # a crash's zeros, or bytes that are not UTF-8
_FINGERPRINT = re.compile(r"[0-9a-f]{16}-[0-9a-f]{8}-[0-9a-f]{8}")


class _ResultTable(ABC):
    """The input's columns, the answer, a column for each of a schema's fields, and how the answer ended.

    A result that is read back has only its cells, so that one which its user has corrected stays so.
    """

    def __init__(self, requests: Requests) -> None:
        self._lines, self._table = requests.lines, requests.table
        self._json_lines = JsonLines(requests)
        last = ["finish_reason", "error", "fingerprint"]
        if any(line.params.logprobs is not None for line in self._lines):
            last = ["logprobs", "top_logprobs", *last]
        taken = {"text", "token_ids", *last}
        schemas = filter(None, dict.fromkeys(str(line.params.json_schema or "") for line in self._lines))
        fields = dict.fromkeys(name for schema in schemas for name in _fields_of(json.loads(schema)))
        self._fields = {_free_name(name, "answer_", taken): name for name in fields}
        self._own = ["text", *self._fields, *last]
        self.header = [*(_free_name(name, "input_", taken) for name in self._table.names), *self._own]
        if len(self.header) * len(self._lines) > _MAX_CELLS:
            raise ValueError(f"the results would be a table of over {_MAX_CELLS:,} cells; write them as JSON Lines")

    def stored(self, path: Path) -> Iterator[tuple[Record, int]]:
        with path.open("rb") as file:
            start = file.read(2)
        if start == b'{"':  # JSON Lines under a table's name become that table
            yield from ((record, 0) for record, _ in self._json_lines.stored(path))
        elif start:
            width = len(self._table.names)
            for index, row in enumerate(self._rows_in(path)):
                if index >= len(self._lines) or not self._is_same(row[:width], self._input_cells(index)):
                    raise NotOurs(f", row {index + 1} is for another input, or has been changed")
                record = dict(zip(self._own, row[width:], strict=True))
                yield {name: cell for name, cell in record.items() if name != "error" or cell}, 0

    @abstractmethod
    def _rows_in(self, path: Path) -> Iterator[Sequence[Any]]:
        """Those under the header, which must be this run's."""

    @abstractmethod
    def _is_same(self, stored: Sequence[Any], cells: Sequence[Any]) -> bool:
        """Whether the input's cells would be stored as these."""

    def _input_cells(self, index: int) -> list[Any]:
        return list(map(self._lines[index].cells.get, self._table.names))

    def _own_cells(self, index: int, record: Record) -> list[Any]:
        if "token_ids" in record:  # one that was read back from a table has its fields already
            record = self._with_fields(self._lines[index], record)
        return list(map(record.get, self._own))

    def _with_fields(self, line: Line, record: Record) -> Record:
        """An answer that is a JSON string loses its quotes. One that is no JSON, as if cut short, fills no field."""
        answer = None if line.params.json_schema is None else json_or_none(record["text"].encode(errors="replace"))
        found = answer if isinstance(answer, dict) else {}
        fields = {column: found.get(name) for column, name in self._fields.items()}
        if isinstance(answer, str):
            fields["text"] = answer
        return record | fields


def _fields_of(schema: Any) -> Iterator[str]:
    """At its top, or in the alternatives or the definition that the top stands for."""
    parts = [schema, *(part for kind in ("allOf", "anyOf", "oneOf") for part in schema.get(kind, ()))]
    for part in (each for each in parts if isinstance(each, dict)):
        if found := re.fullmatch(r"#/(\$defs|definitions)/(.+)", str(part.get("$ref"))):
            part = schema.get(found[1], {}).get(found[2])
        yield from part.get("properties", ()) if isinstance(part, dict) else ()


def _free_name(name: str, prefix: str, taken: set[str]) -> str:
    while name.casefold() in taken:
        name = prefix + name
    taken.add(name.casefold())
    return name


class DelimitedTable(_ResultTable):
    """It begins with a byte-order mark, without which Excel does not take it for UTF-8."""

    def __init__(self, requests: Requests, separator: str) -> None:
        super().__init__(requests)
        # A spreadsheet may split at another separator than ours, so a CSV file has all its cells in quotes.
        quoting = csv.QUOTE_MINIMAL if separator == "\t" else csv.QUOTE_ALL
        self._dialect: dict[str, Any] = {"delimiter": separator, "quoting": quoting}

    def append(self, file: IO[bytes], index: int, record: Record) -> None:
        rows = [self._input_cells(index) + self._own_cells(index, record)]
        text = io.StringIO()
        if index == 0:
            text.write("\ufeff")
            rows.insert(0, self.header)
        csv.writer(text, **self._dialect).writerows(map(_as_text, row) for row in rows)
        file.write(text.getvalue().encode())
        file.flush()

    def end(self, file: IO[bytes]) -> None:
        """Each row is whole as it is."""

    def _rows_in(self, path: Path) -> Iterator[Sequence[Any]]:
        """A row is whole if it ends in a whole fingerprint."""
        csv.field_size_limit(max(path.stat().st_size, csv.field_size_limit()))
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            rows = filter(None, csv.reader(file, **self._dialect))
            for number, row in enumerate(rows):
                text = "".join(row)
                is_whole = len(row) == len(self.header) and not _DAMAGE.search(text)
                if number == 0 and row == list(map(_as_text, self.header)):
                    continue
                if number > 0 and is_whole and _FINGERPRINT.fullmatch(row[-1]):
                    yield row
                elif ("\0" in text or next(rows, None) is None) and self._begins_row(number, row):
                    raise Torn
                elif number == 0:
                    raise NotOurs(" has other columns than this run writes, or is not UTF-8")
                else:
                    raise NotOurs(f", row {number} is not a result in UTF-8")

    def _begins_row(self, number: int, row: Sequence[str]) -> bool:
        """Whether a kill could have left this of that row, and so it is no row that the user has added."""
        if number > len(self._lines) or row[0].startswith(("\udcff", "\udcfe")):  # UTF-16's mark
            return False
        expected = "\n".join(map(_as_text, self._input_cells(number - 1) if number else self.header))
        written = _DAMAGE.split("\n".join(row), 1)[0]
        return expected.startswith(written) or (number > 0 and written.startswith(f"{expected}\n"))

    def _is_same(self, stored: Sequence[Any], cells: Sequence[Any]) -> bool:
        return list(stored) == list(map(_as_text, cells))


def _as_text(value: Any) -> str:
    """Text that a spreadsheet would run gets an apostrophe before it. A NUL, which a crash leaves, becomes its sign."""
    text = text_of(value).replace("\0", "\u2400").encode(errors="backslashreplace").decode()
    text = _INNER_FORMULA.sub(r"\g<0>'", text)
    return f"'{text}" if _LIKE_A_FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


class ParquetTable(_ResultTable):
    """It can only be written whole, so until the run ends its results are in the journal alone."""

    def __init__(self, requests: Requests) -> None:
        super().__init__(requests)
        arrow()  # so that a missing package is reported before any work
        self._rows: list[list[Any]] = []

    def append(self, file: IO[bytes], index: int, record: Record) -> None:
        self._rows.append(self._own_cells(index, record))

    def end(self, file: IO[bytes]) -> None:
        count, table = len(self._rows), self._table
        if table.arrow is None:
            given = [[line.cells.get(name) for line in self._lines[:count]] for name in table.names]
        else:
            given = table.arrow.slice(0, count).columns
        own = ([row[index] for row in self._rows] for index in range(len(self._own)))
        write_parquet(file, dict(zip(self.header, [*given, *own], strict=True)))
        file.flush()

    def _rows_in(self, path: Path) -> Iterator[Sequence[Any]]:
        pa = arrow()
        try:
            table = pa.parquet.ParquetFile(pa.BufferReader(path.read_bytes())).read()
            if table.column_names != self.header:
                raise NotOurs(" has other columns than this run writes")
            yield from (list(row.values()) for row in rows_of(table))
        except (pa.ArrowException, OSError, BadTable):
            raise Torn from None

    def _is_same(self, stored: Sequence[Any], cells: Sequence[Any]) -> bool:
        """A column of several types has been stored as text."""
        return all(a == b or text_of(a) == text_of(b) for a, b in zip(stored, cells, strict=True))
