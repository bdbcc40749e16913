"""Times the modes on a model, for `graphswitch bench`."""

import csv
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from statistics import mean
from typing import Any, TextIO

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor
from tqdm import tqdm

from graphswitch.choices import MODES
from graphswitch.ops.runtime.integers import ceil_div
from graphswitch.ops.runtime.scope import FallbackError
from graphswitch.switch import scopes

from .bench_case import Case
from .bench_prompts import Prompts
from .model import context_of
from .terminal import refusing

_TOKENS_TO_ADAPT, _MAX_WARM_UPS = 192, 6


def time_cases(
    network: Any,
    cases: list[Case],
    sizes: list[int],
    prompts: Prompts,
    output_len: int,
    rounds: int,
    table: Path | None,
    overwrite: bool,
) -> None:
    with refusing(FallbackError), ExitStack() as files:
        if prompts.length + output_len > (context := context_of(network)):
            raise ValueError(f"--input-len and --output-len add up to more than the model's context of {context:,}")
        file = None if table is None else files.enter_context(table.open("a", newline="", encoding="utf-8"))
        bar = files.enter_context(tqdm(total=len(sizes) * len(cases) * rounds, unit="run", leave=False, disable=None))
        runs: dict[tuple[int, Case], list[list[float]]] = {}
        # Cases take turns only if they have the same weights, since others would undo their captures and copies.
        for size, weights in product(sizes, dict.fromkeys(case.quantize for case in cases)):
            run = partial(_time_tokens, network, prompts, size, output_len)
            ready = [case for case in cases if case.quantize == weights and _warm_up(run, case, output_len)]
            for number, case in product(range(rounds), ready):
                runs.setdefault((size, case), []).append(run(case, number))
                bar.update()
        bar.close()
        medians = {key: sorted(runs[key], key=max)[(rounds - 1) // 2] for key in product(sizes, cases) if key in runs}
        rows = {(size, case): _row(times, size, prompts.length) for (size, case), times in medians.items()}
        _print(rows)
        if file is not None:
            _write_csv(file, rows, overwrite)


def _warm_up(run: Callable[[Case, int], object], case: Case, output_len: int) -> bool:
    """Returns whether the case can run. `auto` captures, and makes its 4-bit copy, only once those would pay."""
    calls = min(ceil_div(_TOKENS_TO_ADAPT, output_len), _MAX_WARM_UPS) if MODES[case.mode].adapts else 1
    try:
        for number in range(calls):
            run(case, -1 - number)
    except FallbackError as error:
        if not case.may_fail:
            raise
        tqdm.write(f"{case} is left out: {error}", sys.stderr)
        return False
    return True


class _Clock:
    """A streamer that notes the time of the start, and of each token."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[1]  # `generate` first gives a streamer the prompt


def _time_tokens(model: Any, prompts: Prompts, rows: int, output_len: int, case: Case, number: int) -> list[float]:
    """The seconds from the call to each token."""
    ids = prompts.batch(number, rows).to(model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    speculate: Any = False if case.speculate == "off" else case.speculate
    with scopes.mode(case.mode, strict=True, prefix_cache=False, quantize=case.quantize, speculate=speculate):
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


def _write_csv(file: TextIO, rows: dict[tuple[int, Case], dict[str, Any]], overwrite: bool) -> None:
    """The file is open for appending, so that its old contents stay until there are new ones."""
    if overwrite and file.seekable() and file.tell():
        file.truncate(0)
    labelled = [
        row | {"mode": case.mode, "quantize": case.quantize, "speculate": case.speculate}
        for (_, case), row in rows.items()
    ]
    writer = csv.DictWriter(file, labelled[0])
    writer.writeheader()
    writer.writerows(labelled)


def _print(rows: dict[tuple[int, Case], dict[str, Any]]) -> None:
    """Each speed-up is over the first case with that batch size."""
    [(_, first), *_] = rows
    table = Table("mode", box=box.MARKDOWN, show_edge=False)
    for title in ("batch", "first token, ms", f"over {first}", "decode, tokens/s", f"over {first}"):
        table.add_column(title, justify="right")
    for (size, case), row in rows.items():
        base = rows[size, first]
        prefill, base_prefill = row["prefill_time(ms)"], base["prefill_time(ms)"]
        step, base_step = row["decoder_token_time(ms)"], base["decoder_token_time(ms)"]
        decode = f"{1000 * size / step:,.1f}", f"{base_step / step:.2f}"
        table.add_row(str(case), f"{size:,}", f"{prefill:,.1f}", f"{base_prefill / prefill:.2f}", *decode)
    Console(width=100, markup=False).print(table)
