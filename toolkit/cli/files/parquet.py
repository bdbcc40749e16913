"""Parquet files, read and written."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from .cells import plain, text_of
from .table import MAX_COLUMNS, BadTable, Entry, Table, column_among, library

_BATCH_ROWS = 1024


def arrow() -> Any:
    library("pyarrow.parquet", "Parquet")
    return library("pyarrow", "Parquet")


def read_parquet(data: bytes, wanted: Sequence[str], max_bytes: int, max_rows: int) -> Table:
    pa, batches, size = arrow(), [], 0
    with _reading():
        file = pa.parquet.ParquetFile(pa.BufferReader(data))
        names = file.schema_arrow.names
        if file.metadata.num_rows > max_rows or len(names) > MAX_COLUMNS:
            raise BadTable(f" has over {max_rows:,} rows or {MAX_COLUMNS:,} columns; give only a part of the prompts")
        if len(set(names)) < len(names):
            raise BadTable(" has two columns of one name; rename one")
        column = column_among(names, wanted)
        for batch in file.iter_batches(_BATCH_ROWS):
            batches.append(batch)
            if (size := size + batch.nbytes) > max_bytes:
                raise BadTable(f" unpacks to over {max_bytes:,} bytes; give only a part of the prompts")
    table = pa.Table.from_batches(batches, file.schema_arrow)
    return Table(names, column, (Entry(*pair) for pair in enumerate(rows_of(table), 1)), arrow=table)


def rows_of(table: Any) -> Iterator[dict[str, Any]]:
    """Python's dates stop at microseconds, so finer ones become text."""
    for batch in table.to_batches():
        with _reading():
            columns = [
                each.cast("string") if getattr(each.type, "unit", "") == "ns" else each for each in batch.columns
            ]
            rows = arrow().record_batch(columns, batch.schema.names).to_pylist()
        yield from map(plain, rows)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (arrow().ArrowException, OSError, OverflowError) as error:
        raise BadTable(f" cannot be read as Parquet ({str(error)[:200]})") from None


def write_parquet(file: IO[bytes], columns: Mapping[str, Any]) -> None:
    """Each column is a list of values, or is Arrow's already."""
    pa = arrow()
    arrays = {name: _array(values) if isinstance(values, list) else values for name, values in columns.items()}
    pa.parquet.write_table(pa.table(arrays), file)


def _array(values: list[Any]) -> Any:
    """Values of several types become text. So do objects, whose keys may differ from row to row."""
    pa = arrow()
    if not any(isinstance(value, list | dict) and "{" in json.dumps(value) for value in values):
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            if (array := pa.array(values)).type != pa.null():
                return array
    texts = (None if value is None else text_of(value).encode(errors="backslashreplace") for value in values)
    return pa.array(texts, pa.string())
