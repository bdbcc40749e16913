"""What an output file needs of a format, and which format a file's name picks."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Protocol

from .input_file import Requests
from .output_lines import JsonLines
from .output_tables import DelimitedTable, ParquetTable
from .records import Record


class OutputFormat(Protocol):
    def stored(self, path: Path) -> Iterator[tuple[Record, int]]:
        """Each result that the file has, with its number of bytes if those may stay as they are, or else 0."""

    def append(self, file: IO[bytes], index: int, record: Record) -> None:
        """Results come in input order."""

    def end(self, file: IO[bytes]) -> None:
        """After the last result that this run has."""


def check_output_name(path: Path | None) -> None:
    if path is not None and path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods", ".numbers"):
        raise ValueError(f"{path} cannot be written; end its name in .csv, which a spreadsheet opens")


def format_for(path: Path | None, requests: Requests) -> OutputFormat:
    """A CSV file has semicolons if the input has, as its user's spreadsheet then expects."""
    suffix = "" if path is None else path.suffix.lower()
    if suffix == ".csv":
        return DelimitedTable(requests, ";" if requests.table.separator == ";" else ",")
    if suffix in (".tsv", ".tab"):
        return DelimitedTable(requests, "\t")
    return ParquetTable(requests) if suffix == ".parquet" else JsonLines(requests)
