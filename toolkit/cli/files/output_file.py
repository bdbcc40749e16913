"""The results of a file of prompts, in input order.

Each result goes first to a journal beside the output, so that one which finishes before its turn survives a kill. The
journal starts with {"format": 1, "settings": {...}}, then has [index, digest of the input line, result] on each line.
It is removed when the output is whole. Until its first result, a run that is to overwrite an output changes nothing,
and only leaves a marker file, so that resuming that run does not take the old results for its own.

A stored result is kept only if its fingerprint is this run's, or, where it has none, if a journal vouches for it.
"""

import fcntl
import json
import os
import re
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, suppress
from hashlib import blake2b
from pathlib import Path
from typing import IO, Literal, Self

from graphswitch.engine.params import SamplingParams

from .fingerprints import Fingerprints
from .input_file import Requests
from .output_formats import format_for
from .records import NotOurs, Record, Torn, append_json, json_or_none

FORMAT = 1
IfExists = Literal["refuse", "resume", "overwrite"]
_JOURNAL_START = b'{"format": 1, "settings": {'
_MARKER = re.compile(rb"[0-9a-f\0]{0,128}")
_OPEN_FILE = re.compile(r"/dev/std\w+|/(dev|proc/\w+)/fd/\d+")
_START_AFRESH = "use another --output, or --overwrite"


class OutputFile:
    """Nothing is changed until the first result.

    Attributes:
        done: the indices of the lines that have a result.
    """

    def __init__(
        self,
        path: Path | None,
        if_exists: IfExists,
        requests: Requests,
        settings: Record,
        fingerprints: Fingerprints,
    ) -> None:
        self._format, self._lines = format_for(path, requests), requests.lines
        self._header = {"format": FORMAT, "settings": json.loads(json.dumps(settings))}
        self._fingerprints, self._model = fingerprints, ""
        self._files = ExitStack()
        self._finish_reasons: dict[int, str] = {}
        self._stored_models: dict[str, str] = {}  # each model's part of a fingerprint, and the first place that has it
        self._unwritten: dict[int, Record] = {}  # results that wait for an earlier line's
        self._written = self._written_bytes = 0
        self._journal: IO[bytes] | None = None
        self._journal_path: Path | None = None
        self._created_path: Path | None = None
        self._marker_path: Path | None = None
        self._has_begun = self._has_ended = False
        self._output: IO[bytes] = sys.stdout.buffer
        if path is not None:
            with self._files as files:
                self._open(path, if_exists)
                self._files = files.pop_all()
        self.done = {*range(self._written), *self._unwritten}

    @property
    def finish_reasons(self) -> Counter[str]:
        """Of all the results, this run's and those that are kept."""
        return Counter(self._finish_reasons.values())

    def set_model(self, model: str) -> None:
        """Give the model's part of the fingerprints, which is known only once it is loaded."""
        self._model = model
        for stored, where in self._stored_models.items():
            if stored != model:
                raise ValueError(
                    f"{where} is from another model, dtype or quantisation; restore that, or {_START_AFRESH}"
                )

    def add(self, index: int, record: Record) -> None:
        self._begin()
        line = self._lines[index]
        parts = self._fingerprints.of_prompt(line), self._fingerprints.of_settings(line), self._model
        record = record | {"fingerprint": "-".join(parts)}
        self._finish_reasons[index] = record["finish_reason"]
        if self._journal is not None:
            append_json(self._journal, [index, line.digest, record])
        self._unwritten[index] = record
        self._write_in_order()

    def finish(self) -> None:
        self._begin()
        self._write_in_order()
        self._end()
        if self._journal_path is not None and not self.finish_reasons["error"]:
            os.fsync(self._output.fileno())
            self._journal_path.unlink()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        is_interrupted = kind is not None and not issubclass(kind, Exception)
        if not self._has_begun:
            if self._created_path is not None:
                self._created_path.unlink(missing_ok=True)
            if self._marker_path is not None and not is_interrupted:
                self._marker_path.unlink(missing_ok=True)
        with self._files:
            if self._has_begun:
                self._end()

    def _end(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._format.end(self._output)

    def _open(self, path: Path, if_exists: IfExists) -> None:
        self._created_path = None if path.exists() else path
        try:
            self._output = self._files.enter_context(path.open("ab"))
        except OSError as error:
            raise ValueError(f"cannot write {path}: {error.strerror}") from None
        if not path.is_file() or _OPEN_FILE.fullmatch(str(path.absolute())):
            if if_exists == "resume":
                raise ValueError(f"--resume needs a file to read, and {path} is a stream")
            return
        with suppress(OSError):  # some file systems have no locks
            try:
                fcntl.flock(self._output, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run is writing {path}; wait for it, or use another --output") from None
        journal = self._journal_path = path.with_name(path.name + ".partial")
        marker = path.with_name(path.name + ".overwrite")
        for beside, is_ours in ((journal, _begins_a_journal), (marker, _MARKER.fullmatch)):
            if os.path.lexists(beside) and not (beside.is_file() and is_ours(_start_of(beside))):
                raise ValueError(
                    f"{beside} is in the way, and this version did not write it; move it, or use another --output"
                )
        has_results = path.stat().st_size > 0 or journal.exists()
        if if_exists == "refuse" and has_results:
            raise ValueError(f"{path} has results already; add --resume to carry on, or --overwrite to replace them")
        this_run = json.dumps([self._header, *(line.digest for line in self._lines)])
        run_digest = blake2b(this_run.encode()).hexdigest().encode()
        if if_exists == "overwrite" and has_results:
            marker.touch(0o600)
            marker.write_bytes(run_digest)
            self._marker_path = marker
        elif if_exists == "resume" and not (marker.exists() and marker.read_bytes() == run_digest):
            self._read_output(path, self._read_journal(journal) if journal.exists() else None)
            self._unwritten = {index: record for index, record in self._unwritten.items() if index >= self._written}

    def _read_output(self, path: Path, vouched: set[int] | None) -> None:
        """A line that a kill cut short is done again, and so is one that failed. With no journal, `vouched` is None."""
        has_any = False
        try:
            for index, (record, size) in enumerate(self._format.stored(path)):
                has_any = True
                if "error" in record:
                    continue
                self._check_belongs(index, record, f"{path}, line {index + 1}", index in (vouched or ()))
                if index == self._written and size:
                    self._written, self._written_bytes = index + 1, self._written_bytes + size
                else:
                    self._unwritten[index] = record
        except Torn:
            if not has_any and vouched is None:
                raise ValueError(f"{path}, line 1 is not a result; {_START_AFRESH}") from None
        except NotOurs as problem:
            raise ValueError(f"{path}{problem}; {_START_AFRESH}") from None

    def _check_belongs(self, index: int, record: Record, where: str, is_vouched_for: bool) -> None:
        line, parts = self._lines[index], str(record.get("fingerprint")).split("-")
        self._finish_reasons[index] = record.get("finish_reason", "")
        if len(parts) != 3:
            if is_vouched_for:
                return
            raise ValueError(
                f"{where} has no fingerprint and no journal, so there is no telling whether it belongs to this input; "
                f"{_START_AFRESH}"
            )
        prompt, settings, model = parts
        if prompt != self._fingerprints.of_prompt(line):
            raise ValueError(f"{where} is for another prompt than line {line.number} of the input; {_START_AFRESH}")
        if settings != self._fingerprints.of_settings(line):
            raise ValueError(f"{where} was made with other sampling settings; restore them, or {_START_AFRESH}")
        self._stored_models.setdefault(model, where)

    def _read_journal(self, journal: Path) -> set[int]:
        """Returns the indices that the journal vouches for: none, if a crash has destroyed its header."""
        vouched = set()
        with journal.open("rb") as file:
            if (header := json_or_none(file.readline())) is not None:
                self._check_settings(header["settings"])
            file.seek(0)
            for text in file:
                entry = json_or_none(text.rpartition(b"\0")[2])  # a crash may leave zeros before a whole entry
                if not (isinstance(entry, list) and len(entry) == 3) or "error" in (entry[2] or ()):
                    continue
                index, digest, record = entry
                if index >= len(self._lines) or self._lines[index].digest != digest:
                    where = f"at line {self._lines[index].number}" if index < len(self._lines) else "in length"
                    raise ValueError(f"the input has changed {where} since the run began; {_START_AFRESH}")
                if header is not None:
                    vouched.add(index)
                if record is not None:
                    self._check_belongs(index, record, f"result {index + 1} in {journal}", header is not None)
                    self._unwritten[index] = record
        return vouched

    def _check_settings(self, stored: Record) -> None:
        """A setting that an older journal lacks was at its default."""
        defaults = json.loads(json.dumps(vars(SamplingParams())))
        for name, now in self._header["settings"].items():
            if (then := stored.get(name, defaults.get(name))) != now:
                raise ValueError(f"the run began with {name} {then!r}, not {now!r}; restore it, or {_START_AFRESH}")

    def _begin(self) -> None:
        """Before the first result: write a fresh journal, and cut the output back to the results that are kept."""
        if not self._has_begun and (journal := self._journal_path) is not None:
            # Only its owner may read a file that mkstemp makes.
            descriptor, fresh = tempfile.mkstemp(".new", f"{journal.name}.", journal.parent)
            self._journal = self._files.enter_context(os.fdopen(descriptor, "wb"))
            self._files.callback(Path(fresh).unlink, missing_ok=True)
            append_json(self._journal, self._header)
            for index in sorted(self.done):  # for a result that is in the output, the digest is enough
                append_json(self._journal, [index, self._lines[index].digest, self._unwritten.get(index)])
            os.fsync(descriptor)  # a table's rows are about to be in the journal alone
            if not self.done:  # an earlier run's output must never stand beside this journal
                self._output.truncate(0)
            Path(fresh).replace(journal)
            self._output.truncate(self._written_bytes)
            journal.with_suffix(".overwrite").unlink(missing_ok=True)
        self._has_begun = True

    def _write_in_order(self) -> None:
        while self._written in self._unwritten:
            self._format.append(self._output, self._written, self._unwritten.pop(self._written))
            self._written += 1


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)


def _begins_a_journal(start: bytes) -> bool:
    """A crash may have cut the journal short, or left zeros."""
    return _JOURNAL_START.startswith(start.partition(b"\0")[0].rstrip(b"\n")[: len(_JOURNAL_START)])
