"""Results as JSON Lines, in input order.

Each result goes first to a journal beside the output, so that one which finishes before its turn survives a kill. The
journal starts with {"format": 1, "settings": {...}}, then has [index, digest of the input line, result] on each line.
It is removed when the output is whole. Until its first result, a run that is to overwrite an output changes nothing,
and only leaves a mark, so that resuming that run does not take the old results for its own.
"""

import fcntl
import json
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from hashlib import blake2b
from pathlib import Path
from typing import IO, Any, Self

from .input_file import Line

FORMAT = 1
Record = dict[str, Any]
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # as Python's splitlines sees them
_OPENING = b'{"format": 1, "settings": {'
_START_AFRESH = "use another --output, or --overwrite"


class OutputFile:
    """Nothing is changed until the first result.

    Attributes:
        done: the indices of the lines that have a result.
    """

    def __init__(self, path: Path | None, keep: str | None, lines: Sequence[Line], settings: Record) -> None:
        self._lines, self._header = lines, {"format": FORMAT, "settings": json.loads(json.dumps(settings))}
        self._files = ExitStack()
        self._early: dict[int, Record] = {}
        self._written = self._written_bytes = 0
        self._journal: IO[bytes] | None = None
        self._journal_path: Path | None = None
        self._made: Path | None = None
        self._mark: Path | None = None
        self._has_begun = self._has_errors = False
        self._output: IO[bytes] = sys.stdout.buffer
        if path is not None:
            with self._files as files:
                self._open(path, keep)
                self._files = files.pop_all()
        self.done = {*range(self._written), *self._early}

    def add(self, index: int, record: Record) -> None:
        self._begin()
        self._has_errors |= "error" in record
        if self._journal is not None:
            _append(self._journal, [index, self._lines[index].digest, record])
        self._early[index] = record
        self._write_in_turn()

    def finish(self) -> None:
        self._begin()
        self._write_in_turn()
        if self._journal_path is not None and not self._has_errors:
            self._journal_path.unlink()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        is_interrupted = kind is not None and not issubclass(kind, Exception)
        for path in () if self._has_begun else (self._made, None if is_interrupted else self._mark):
            if path is not None:
                path.unlink(missing_ok=True)
        self._files.close()

    def _open(self, path: Path, keep: str | None) -> None:
        self._made = None if path.exists() else path
        try:
            self._output = self._files.enter_context(path.open("ab"))
        except OSError as error:
            raise ValueError(f"cannot write {path}: {error.strerror}") from None
        if not path.is_file() or path.parts[:2] == ("/", "dev"):
            return
        with suppress(OSError):  # some file systems have no locks
            try:
                fcntl.flock(self._output, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run is writing {path}; wait for it, or use another --output") from None
        journal = self._journal_path = path.with_name(path.name + ".partial")
        if keep is None and (path.stat().st_size or journal.exists()):
            raise ValueError(f"{path} has results already; add --resume to carry on, or --overwrite to replace them")
        mark = path.with_name(path.name + ".overwrite")
        run = blake2b(json.dumps([self._header, *(line.digest for line in self._lines)]).encode()).hexdigest().encode()
        if keep == "overwrite" and (path.stat().st_size or journal.exists()):
            mark.write_bytes(run)
            self._mark = mark
        elif keep == "resume" and not (mark.exists() and mark.read_bytes() == run):
            self._read_output(path)
            if journal.exists():
                self._read_journal(journal)

    def _read_output(self, path: Path) -> None:
        """A line that a kill cut short is done again, and so is one that failed."""
        with path.open("rb") as file:
            for index, text in enumerate(file):
                if b"\0" in text and text.startswith((b"{", b"\0")):  # a crash has left a hole
                    break
                if not text.endswith(b"\n") and text.startswith(b"{") and _record(text) is None:
                    break
                record = _record(text)
                if not text.strip() and not file.read().strip():
                    break
                if not isinstance(record, dict) or not record.keys() >= {"text", "token_ids", "finish_reason"}:
                    raise ValueError(f"{path}, line {index + 1} is not a result; {_START_AFRESH}")
                if index >= len(self._lines) or not _has_labels(record, self._lines[index].labels):
                    raise ValueError(f"{path}, line {index + 1} is for another input; {_START_AFRESH}")
                if "error" not in record and index == self._written and text.endswith(b"\n"):
                    self._written, self._written_bytes = index + 1, self._written_bytes + len(text)
                elif "error" not in record:
                    self._early[index] = record

    def _read_journal(self, journal: Path) -> None:
        with journal.open("rb") as file:
            header = _record(first := file.readline())
            if header is None and _OPENING.startswith(first.partition(b"\0")[0].rstrip(b"\n")[: len(_OPENING)]):
                header = {"format": FORMAT, "settings": {}}  # a crash has taken it, and the digests must do
            if not isinstance(header, dict) or header.get("format") != FORMAT:
                raise ValueError(f"{journal} is not a journal that this version can read; {_START_AFRESH}")
            file.seek(0)
            for name, value in header["settings"].items():
                if (now := self._header["settings"].get(name, value)) != value:
                    raise ValueError(
                        f"the run began with {name} {value!r}, not {now!r}; restore it, or {_START_AFRESH}"
                    )
            for entry in (_record(text.rpartition(b"\0")[2]) for text in file):
                if isinstance(entry, list) and len(entry) == 3 and "error" not in (entry[2] or ()):
                    index, digest, record = entry
                    if index >= len(self._lines) or self._lines[index].digest != digest:
                        where = f"at line {self._lines[index].number}" if index < len(self._lines) else "in length"
                        raise ValueError(f"the input has changed {where} since the run began; {_START_AFRESH}")
                    if index >= self._written and record is not None:
                        self._early[index] = record

    def _begin(self) -> None:
        if not self._has_begun and (journal := self._journal_path) is not None:
            fresh = journal.with_name(journal.name + ".new")
            self._journal = self._files.enter_context(fresh.open("wb"))
            _append(self._journal, self._header)
            for index in sorted(self.done):  # for those in the output, the digest is enough
                _append(self._journal, [index, self._lines[index].digest, self._early.get(index)])
            if not self.done:  # an earlier run's output must never stand beside this journal
                self._output.truncate(0)
            fresh.replace(journal)
            self._output.truncate(self._written_bytes)
            journal.with_suffix(".overwrite").unlink(missing_ok=True)
        self._has_begun = True

    def _write_in_turn(self) -> None:
        while self._written in self._early:
            _append(self._output, self._early.pop(self._written))
            self._written += 1


def _has_labels(record: Record, labels: Record) -> bool:
    """They are compared as text, since NaN is not equal to itself."""
    return all(
        record.get(name) == labels.get(name) or json.dumps(record.get(name)) == json.dumps(labels.get(name))
        for name in ("id", *labels)
    )


def _append(file: IO[bytes], value: Any) -> None:
    file.write(json.dumps(value, ensure_ascii=False).translate(_LINE_BREAKS).encode(errors="backslashreplace") + b"\n")
    file.flush()


def _record(text: bytes) -> Any:
    with suppress(ValueError):
        return json.loads(text)
