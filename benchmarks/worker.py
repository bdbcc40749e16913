"""Keeps a contender alive in a fresh process, so that none shares threads, caches or memory with another."""

import os
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from contenders import Work


class Worker:
    """`python` may be another environment's, if `make` needs nothing from this one."""

    def __init__(self, make: Callable[[], object], python: str = sys.executable) -> None:
        self._pipe, theirs = Pipe()
        self._process = subprocess.Popen([python, __file__, str(theirs.fileno())], pass_fds=[theirs.fileno()])
        theirs.close()
        self._exchange(make)

    def run(self, work: Work) -> list[float]:
        times: list[float] = self.ask("run", work)
        return times

    def ask(self, method: str, *arguments: Any) -> Any:
        return self._exchange((method, arguments))

    def peak_megabytes(self) -> float:
        """The most that the process has had resident. Linux only."""
        lines = Path(f"/proc/{self._process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024

    def close(self) -> None:
        self._pipe.close()
        self._process.wait()

    def _exchange(self, message: object) -> Any:
        self._pipe.send(message)
        try:
            return self._pipe.recv()
        except EOFError:
            raise SystemExit("a contender has failed; its error is above") from None


def check_same_model(workers: dict[str, Worker], prompt: list[int]) -> None:
    """After each of a few beginnings, every contender must pick the first one's token, or one that nearly ties."""
    for length in (len(prompt) // 4, len(prompt) // 2, len(prompt)):
        logits = next(iter(workers.values())).ask("logits", prompt[:length])
        for name, worker in workers.items():
            if logits.max() - logits[worker.ask("likeliest", prompt[:length])] > 0.2 * logits.std():
                raise SystemExit(f"{name} is not running the same model: it picks another token")


def _serve(pipe: "Connection[Any, Any]") -> None:
    contender = pipe.recv()()
    pipe.send(None)
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            return
        pipe.send(getattr(contender, method)(*arguments))


if __name__ == "__main__":
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    _serve(Connection(descriptor))
