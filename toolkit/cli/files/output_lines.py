"""Results as JSON Lines."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .input_file import Requests
from .records import NotOurs, Record, Torn, append_json, json_or_none


class JsonLines:
    def __init__(self, requests: Requests) -> None:
        self._lines = requests.lines

    def stored(self, path: Path) -> Iterator[tuple[Record, int]]:
        with path.open("rb") as file:
            for index, text in enumerate(file):
                record = json_or_none(text)
                is_torn = b"\0" in text or (not text.endswith(b"\n") and record is None)  # a crash may leave zeros
                if is_torn and text.startswith((b"{", b"\0")):
                    raise Torn
                if not text.strip() and not file.read().strip():
                    return
                if not isinstance(record, dict) or not record.keys() >= {"text", "token_ids", "finish_reason"}:
                    raise NotOurs(f", line {index + 1} is not a result")
                if index >= len(self._lines) or not _has_labels(record, self._lines[index].labels):
                    raise NotOurs(f", line {index + 1} is for another input")
                yield record, len(text) if text.endswith(b"\n") else 0

    def append(self, file: IO[bytes], index: int, record: Record) -> None:
        append_json(file, record)

    def end(self, file: IO[bytes]) -> None:
        """Each line is whole as it is."""


def _has_labels(record: Record, labels: Record) -> bool:
    """Labels are also compared as text, since NaN is not equal to itself."""
    return all(
        record.get(name) == labels.get(name) or json.dumps(record.get(name)) == json.dumps(labels.get(name))
        for name in ("id", *labels)
    )
