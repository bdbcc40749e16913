"""One row of `graphswitch bench`."""

from typing import NamedTuple


class Case(NamedTuple):
    """One that `may_fail` was not asked for, so a model that cannot run it is timed without it."""

    mode: str
    quantize: str | None = None
    speculate: str | None = None
    may_fail: bool = False

    def __str__(self) -> str:
        drafts = {None: None, "off": "no drafts"}.get(self.speculate, f"{self.speculate} drafts")
        return ", ".join(filter(None, (self.mode, self.quantize, drafts)))
