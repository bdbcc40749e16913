"""Saves a call's logits as `logits_<step>.pth`: float32 [rows, vocab], a row for each prompt that got that far."""

import os
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor


class LogitFiles:
    """Prompts reach a step at different times, so their rows wait on disk until the call ends."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if any(self._folder.glob("logits_*.pth")):
                raise ValueError(f"{folder} holds saved logits already; name an empty folder")
            self._spool = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        except OSError as error:
            raise ValueError(f"cannot save logits in {folder}: {error.strerror}") from None
        self._offsets: defaultdict[int, list[int]] = defaultdict(list)  # by prompt
        self._vocab = 0
        self._failure: OSError | None = None

    def add(self, prompt: int, logits: Tensor) -> None:
        offset, self._vocab = self._spool.tell(), len(logits)
        try:
            self._spool.write(logits.float().cpu().numpy().tobytes())
        except OSError as error:
            self._failure = error
            raise
        self._offsets[prompt].append(offset)

    def close(self) -> None:
        with self._spool:
            if self._failure is not None:  # with rows missing, later rows would be taken for the wrong prompts'
                raise OSError(self._failure.errno, f"cannot save logits in {self._folder}: {self._failure.strerror}")
            rows = [offsets for _, offsets in sorted(self._offsets.items())]
            for step in range(max(map(len, rows), default=0)):
                rows = [offsets for offsets in rows if step < len(offsets)]
                logits = torch.empty(len(rows), self._vocab, dtype=torch.float32, device="cpu")
                for row, offsets in zip(logits.numpy(), rows, strict=True):
                    self._spool.seek(offsets[step])
                    self._spool.readinto(row)
                with (self._folder / f"logits_{step}.pth").open("xb") as file:  # another run may have the folder too
                    torch.save(logits, file)
