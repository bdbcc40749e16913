"""What ran inside a scope."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from io import StringIO
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from graphswitch.choices import MODES

TORCH = "torch"
"""What the report calls the kernel where a model's own call of torch was left as it was."""


@dataclass
class Timer:
    """What `profile=True` measures.

    Attributes:
        bandwidth_of: times how many bytes a second a device can read.
        decoded_bytes: of weights and of the KV cache, that decode steps have read on the `device`.
    """

    bandwidth_of: Callable[[Any], float]
    op_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    decoded_bytes: float = 0.0
    device: Any = None


class Report:
    """The counts of one scope, including the scopes opened inside it.

    Attributes:
        accelerated: `generate` and direct model calls that ran on graphswitch's ops.
        fallbacks: each distinct reason why something did not.
        ways: the number of those calls that ran each way: "decoder", "encoder", "traced" or "swapped".
        reasons: each distinct reason why one of them did not run in a faster way.
        compiles: graphs compiled.
        captures: steps captured.
        drafts: the draft tokens that were checked, by their source: "self", "ngram" or "model".
        accepted: those of them that were kept.
        reused_tokens: prompt tokens that were not computed, since an earlier call or another row had them.
        new_tokens: tokens generated, over all rows.
    """

    def __init__(self, mode: str) -> None:
        self.accelerated = 0
        self.fallbacks: list[str] = []
        self.ways: dict[str, int] = {}
        self.reasons: list[str] = []
        self.compiles = 0
        self.captures = 0
        self.drafts: dict[str, int] = {}
        self.accepted = 0
        self.reused_tokens = 0
        self.new_tokens = 0
        self._first_tokens, self._seconds_to_first = 0, 0.0
        self._later_tokens, self._seconds_decoding, self._decoded_until = 0, 0.0, 0.0
        self._mode = mode
        self._timer: Timer | None = None
        self._not_switched: str | None = None
        self._no_drafts: str | None = None
        self._calls: defaultdict[tuple[str, str], int] = defaultdict(int)  # by (op, kernel)

    @property
    def drafted(self) -> int:
        """The draft tokens that were checked."""
        return sum(self.drafts.copy().values())

    @property
    def why_not_drafted(self) -> str | None:
        """Why nothing was drafted, where the mode or `speculate` would have allowed it."""
        return None if self.drafts else self._no_drafts

    @property
    def why_not_switched(self) -> str | None:
        """Why nothing ran on graphswitch's ops, or None if something did."""
        if self.compiles or self.captures or any(kernel != TORCH for _, kernel in self._calls.copy()):
            return None
        if self.fallbacks or self._not_switched:
            return self.fallbacks[0] if self.fallbacks else self._not_switched
        if self.accelerated:
            return "each of torch's calls was one that torch does as fast, or that has no kernel here"
        return "no model, module or op was called" if MODES[self._mode].switches else f"the mode is {self._mode}"

    @property
    def acceptance_rate(self) -> float | None:
        """The share of drafts that were accepted, or None if there were none."""
        return self.accepted / self.drafted if self.drafted else None

    @property
    def time_to_first_token(self) -> float | None:
        """The mean seconds from a request to its first token, or None if there was none."""
        return self._seconds_to_first / self._first_tokens if self._first_tokens else None

    @property
    def tokens_per_second(self) -> float | None:
        """The tokens after each request's first, over the time in which any was decoding. None if there were none."""
        return self._later_tokens / self._seconds_decoding if self._seconds_decoding else None

    @property
    def kernels(self) -> dict[str, dict[str, int]]:
        """For each op that ran, its number of calls by kernel name."""
        by_op: dict[str, dict[str, int]] = {}
        for (op, kernel), calls in self._calls.copy().items():
            by_op.setdefault(op, {})[kernel] = calls
        return by_op

    @property
    def op_seconds(self) -> dict[str, float]:
        """With `profile=True`, the time in each op's CPU kernels, the longest first."""
        seconds = {} if self._timer is None else self._timer.op_seconds.copy()
        return dict(sorted(seconds.items(), key=lambda item: -item[1]))

    @property
    def bandwidth_share(self) -> float | None:
        """With `profile=True`, the bytes a second that decoding read, over those that this machine's memory gives."""
        if (timer := self._timer) is None or not timer.decoded_bytes or not self._seconds_decoding:
            return None
        return timer.decoded_bytes / self._seconds_decoding / timer.bandwidth_of(timer.device)

    def __str__(self) -> str:
        text = StringIO()
        console = Console(file=text, width=110, markup=False, emoji=False, color_system=None, force_jupyter=False)
        console.print(self._summary(), soft_wrap=True)
        if (waited := self.time_to_first_token) is not None:
            rate = "" if self.tokens_per_second is None else f", then {self.tokens_per_second:,.1f} tokens/s"
            counts = f"{self.new_tokens:,} new tokens, {self.reused_tokens:,} prompt tokens reused"
            console.print(f"{counts}; the first token after {waited:.3f} s{rate}", soft_wrap=True)
        if self.drafts:
            console.print("Drafts by source: " + ", ".join(f"{count:,} {name}" for name, count in self.drafts.items()))
        elif self._no_drafts is not None:
            console.print(f"Nothing was drafted, because {self._no_drafts}.", soft_wrap=True)
        if self.ways.keys() - {"decoder"}:
            console.print("Calls by way: " + ", ".join(f"{calls:,} {way}" for way, calls in self.ways.items()))
        if self._timer is not None and (share := self.bandwidth_share) is not None:
            limit = self._timer.bandwidth_of(self._timer.device) / 1e9
            console.print(
                f"Decoding read {share * limit:,.1f} GB/s, which is {share:.0%} of the memory's {limit:,.1f}."
            )
        if self._calls:
            console.print(self._table_of_ops())
        if self._timer is not None and self._calls and not self.op_seconds:
            console.print("Only kernels on the CPU are timed. torch.profiler shows those on a GPU.")
        if (why := self.why_not_switched) is not None:
            console.print(f"Nothing was switched in this scope, because {why}.", soft_wrap=True)
        for reason in self.reasons:
            console.print(f"Slower way: {reason}", soft_wrap=True)
        for reason in self.fallbacks:
            console.print(f"Fallback: {reason}", soft_wrap=True)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def __repr__(self) -> str:
        return f"<Report {self._summary()}>"

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """For IPython and notebooks."""
        printer.text(str(self))

    def _table_of_ops(self) -> Table:
        table = Table("op", "kernel", box=box.MARKDOWN, show_edge=False)
        seconds, kernels = self.op_seconds, self.kernels
        for title in ("calls", "ms", "share") if seconds else ("calls",):
            table.add_column(title, justify="right")
        total = sum(seconds.values())
        for op in dict.fromkeys([*seconds, *kernels]):
            time = [f"{1000 * seconds[op]:,.1f}", f"{seconds[op] / total:.0%}"] if op in seconds else []
            for kernel, calls in kernels.get(op, {"": 0}).items():
                table.add_row(op, kernel, f"{calls:,}" if calls else "", *time)
                time = []
        return table

    def _note_way(self, way: str | None, reasons: Iterable[str] = ()) -> None:
        if way is not None:
            self.ways[way] = self.ways.get(way, 0) + 1
        self.reasons += [reason for reason in reasons if reason not in self.reasons]

    def _note_tokens(self, count: int, is_first: bool, since: float, now: float) -> None:
        """A request has got tokens. `since` is when it came, or got its last."""
        self.new_tokens += count
        if is_first:
            self._first_tokens += 1
            self._seconds_to_first += now - since
        else:
            self._later_tokens += count
            self._seconds_decoding += max(now - max(since, self._decoded_until), 0)
            self._decoded_until = max(now, self._decoded_until)

    def _summary(self) -> str:
        return (
            f"mode {self._mode}: {self.accelerated} accelerated, {len(self.fallbacks)} fallbacks, "
            f"{self.compiles} compiles, {self.captures} captures"
            + (f", {self.acceptance_rate:.0%} of {self.drafted:,} drafts accepted" if self.drafted else "")
        )
