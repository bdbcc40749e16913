"""Times the modes on a model, for `graphswitch bench`."""

import csv
import time
from contextlib import ExitStack
from itertools import pairwise, product
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor
from tqdm import tqdm

from graphswitch.ops.runtime.scope import FallbackError
from graphswitch.switch import scopes

from .model import context_of
from .terminal import refusing

_CSV_ONLY = ("prefill_token_times", "decode_token_times")


def time_modes(
    network: Any,
    modes: list[str],
    sizes: list[int],
    input_len: int,
    output_len: int,
    rounds: int,
    table: Path | None,
    overwrite: bool,
) -> None:
    with refusing(FallbackError), ExitStack() as files:
        if input_len + output_len > (context := context_of(network)):
            raise ValueError(f"--input-len and --output-len add up to more than the model's context of {context:,}")
        file = None if table is None else files.enter_context(table.open("a", newline="", encoding="utf-8"))
        cases = list(product(sizes, modes))
        runs: dict[tuple[int, str], list[list[float]]] = {case: [] for case in cases}
        for size, mode in tqdm(cases * (1 + rounds), unit="run", leave=False, disable=None):
            runs[size, mode].append(_time_tokens(network, mode, size, input_len, output_len))
        rows = []
        for (size, mode), (_warm_up, *timed) in runs.items():
            median = sorted(timed, key=max)[(rounds - 1) // 2]  # by the time of the last token
            rows.append(_row(median, size, input_len) | {"mode": mode})
        _print(rows)
        if file is not None:
            if overwrite and file.seekable() and file.tell():
                file.truncate(0)
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)


class _Clock:
    """A streamer that notes the time of the start, and of each token."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[1]  # `generate` first gives a streamer the prompt


def _time_tokens(model: Any, mode: str, rows: int, input_len: int, output_len: int) -> list[float]:
    """The seconds from the call to each token."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(len(model.get_input_embeddings().weight), (rows, input_len), generator=generator)
    inputs = {"input_ids": ids.to(model.device), "attention_mask": torch.ones_like(ids, device=model.device)}
    with scopes.mode(mode, strict=True, prefix_cache=False):  # every round has the same prompts
        clock = _Clock()
        model.generate(
            **inputs, max_new_tokens=output_len, do_sample=False, num_beams=1, eos_token_id=None, streamer=clock
        )
    return [at - clock.times[0] for at in clock.times[1:]]


def _row(token_times: list[float], rows: int, input_len: int) -> dict[str, Any]:
    steps = [later - earlier for earlier, later in pairwise(token_times)]
    return {
        "batch_size": rows,
        "input_seq_len": input_len,
        "output_seq_len": len(token_times),
        "e2e_time(ms)": round(1000 * token_times[-1], 2),
        "prefill_time(ms)": round(1000 * token_times[0], 2),
        "decoder_token_time(ms)": round(1000 * mean(steps), 3),
        "prefill_count": 1,
        "prefill_token_times": f"{token_times[0]:.6f}",
        "decode_token_times": ",".join(f"{step:.6f}" for step in steps),
        "max_generate_batch_size": rows,
    }


def _print(rows: list[dict[str, Any]]) -> None:
    names = ["mode", *(name for name in rows[0] if name not in (*_CSV_ONLY, "mode"))]
    table = Table(*names, "decode tokens/s", box=box.MARKDOWN, show_edge=False)
    for row in rows:
        rate = 1000 * row["batch_size"] / row["decoder_token_time(ms)"]
        table.add_row(*(str(row[name]) for name in names), f"{rate:,.1f}")
    Console(width=200, markup=False).print(table)
