"""Which format a file of prompts is in, and its rows."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from .delimited import read_delimited
from .json_lines import PROMPT_KINDS, is_batch_line, parsed
from .parquet import read_parquet
from .table import MAX_COLUMNS, BadTable, Entry, Table, column_among
from .template import Template
from .text_file import STANDARD_INPUT, blaming, name_of, read_bytes, text_in
from .workbook import read_workbook

_TABLE_HEADER = re.compile(r'(?i)([^\n{]{0,4096}[,;\t|] *)?"?prompt"? *([,;\t|][^\n]*)?\n')


class InputOptions(NamedTuple):
    """The flags that say how a file of prompts is read."""

    encoding: str | None = None
    column: str | None = None
    template: Template | None = None
    system: str | None = None
    sheet: str | None = None

    @property
    def wanted(self) -> list[str]:
        """The names that the prompts' column may have, the best first."""
        if self.column is not None:
            return [self.column]
        if self.template is None:
            return ["prompt"]
        return ["prompt", "text"] if self.template.has_text else self.template.names

    @property
    def names_fields(self) -> bool:
        return self.column is not None or (self.template is not None and not self.template.has_text)


def read_table(path: Path, options: InputOptions, max_bytes: int, max_entries: int) -> Table:
    """With its entries in a list, and with every column that any of them has. Blank rows are left out."""
    try:
        table = _table_in(read_bytes(path, max_bytes), path, options, max_bytes, max_entries)
        entries = list(_within(islice(table.entries, max_entries + 1), max_bytes))
        if not 0 < len(entries) <= max_entries:
            count = f"over {max_entries:,}" if entries else "0"
            raise BadTable(f" has {count} prompts; give 1 to {max_entries:,}, one on each line")
        names = list(dict.fromkeys([*table.names, *(name for entry in entries for name in entry.cells)]))
        if len(names) > MAX_COLUMNS:
            raise BadTable(f" has over {MAX_COLUMNS:,} columns")
        column = table.column
        if column is None and not _are_requests(names, entries[0], options):
            column = column_among(names, options.wanted)
    except BadTable as error:
        raise ValueError(f"{name_of(path)}{error}") from None
    return table._replace(names=names, column=column, entries=entries)


def _within(entries: Iterable[Entry], max_characters: int) -> Iterator[Entry]:
    """A workbook and Parquet store a repeated text once, so a small file may stand for any amount of it."""
    characters = 0
    for entry in entries:
        characters += sum(len(cell) if isinstance(cell, str) else 1 for cell in entry.cells.values())
        if characters > max_characters:
            raise BadTable(f" unpacks to over {max_characters:,} characters; give only a part of the prompts")
        yield entry


def _are_requests(names: Sequence[str], first: Entry, options: InputOptions) -> bool:
    """Whether JSON Lines are requests, whose fields may be settings, and not rows of data."""
    if options.names_fields:
        return False
    return options.template is None or is_batch_line(first.cells) or bool(PROMPT_KINDS.keys() & names)


def _table_in(data: bytes, path: Path, options: InputOptions, max_bytes: int, max_entries: int) -> Table:
    suffix = path.suffix.lower()
    is_parquet = suffix == ".parquet" or (data.startswith(b"PAR1") and data.endswith(b"PAR1"))
    is_workbook = suffix in (".xlsx", ".xlsm")
    if suffix in (".xls", ".ods", ".numbers"):
        raise BadTable(" is in a format that cannot be read; save it as xlsx or CSV")
    if options.sheet is not None and not is_workbook:
        raise BadTable(" is no xlsx file, so leave out --sheet")
    if options.encoding is not None and (is_parquet or is_workbook):
        raise BadTable(" has an encoding of its own, so leave out --encoding")
    if is_parquet:
        wanted = options.wanted if options.names_fields else [*options.wanted, *PROMPT_KINDS]
        return read_parquet(data, list(dict.fromkeys(wanted)), max_bytes, max_entries)
    if is_workbook:
        return read_workbook(data, options.wanted, options.sheet, max_bytes)
    text = text_in(data, path, options.encoding)
    is_delimited = suffix in (".csv", ".tsv", ".tab")
    if not is_delimited and _is_json_lines(suffix, next(_lines(text), (0, ""))[1], options):
        return Table([], None, _objects(path, text))
    if path == STANDARD_INPUT:
        is_delimited = options.names_fields or _TABLE_HEADER.match(text.lstrip()) is not None
    if is_delimited or options.column is not None:
        return read_delimited(text, options.wanted)
    return Table(["prompt"], "prompt", (Entry(number, {"prompt": line}) for number, line in _lines(text)))


def _is_json_lines(suffix: str, first_line: str, options: InputOptions) -> bool:
    if suffix in (".jsonl", ".ndjson", ".json"):
        return True
    has_field = options.names_fields or any(f'"{kind}"' in first_line for kind in PROMPT_KINDS)
    return first_line.lstrip().startswith("{") and has_field


def _objects(path: Path, text: str) -> Iterator[Entry]:
    for number, line in _lines(text):
        with blaming(path, number):
            cells = parsed(line.strip())
        yield Entry(number, cells)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(io.StringIO(text), 1):
        line = line.removeprefix("\ufeff").removesuffix("\n")  # concatenated files have a byte-order mark each
        if line.strip():
            yield number, line
