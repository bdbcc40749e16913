"""Times the modes on a model, for `graphswitch bench`."""

import csv
import random
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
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

from graphswitch.choices import MODES
from graphswitch.engine.prompts import MAX_CONTEXT_LENGTH
from graphswitch.ops.runtime.integers import ceil_div
from graphswitch.ops.runtime.scope import FallbackError
from graphswitch.switch import scopes

from .bench_case import Case
from .model import context_of, encode
from .terminal import refusing

_TOKENS_TO_ADAPT, _MAX_WARM_UPS = 192, 6
_QUESTION, _ENDING = "\n\nExplain that at length, in your own words.", 24  # and the tokens that surely hold it


class Prompts:
    """Each is another piece of a text, since drafts gain nothing on random tokens, and too much on a repeated prompt.

    A chat model is asked to explain its piece. Without a tokenizer, the tokens are random after all.
    """

    def __init__(self, network: Any, tokenizer: Any, text: str | None, length: int) -> None:
        self.length, self._tokenizer, self._vocab = length, tokenizer, len(network.get_input_embeddings().weight)
        self._text = text if text is not None else "\n".join(import_module("pydoc_data.topics").topics.values())
        self._drawn: dict[int, list[int]] = {}
        if tokenizer is not None and len(self._ids_of(self._text)) < length:
            raise ValueError(f"the text has under {length:,} tokens; lower --input-len, or give a longer --text")

    def batch(self, number: int, rows: int) -> Tensor:
        """The same for every case."""
        return torch.tensor([self._prompt(number * rows + row) for row in range(rows)])

    def _prompt(self, number: int) -> list[int]:
        if number not in self._drawn:
            self._drawn[number] = self._draw(random.Random(str(number)))
        return self._drawn[number]

    def _draw(self, chance: random.Random) -> list[int]:
        if self._tokenizer is None:
            return chance.choices(range(self._vocab), k=self.length)
        start = chance.randrange(len(self._text))
        ids = self._ids_of(" ".join((self._text[start:] + self._text[:start]).split()))
        if len(ids) < self.length:
            ids = self._ids_of(self._text)
        if self.length < 3 * _ENDING or getattr(self._tokenizer, "chat_template", None) is None:
            return ids[: self.length]
        asked, _ = encode(self._tokenizer, self._tokenizer.decode(ids[: self.length]) + _QUESTION, MAX_CONTEXT_LENGTH)
        return asked[: self.length - _ENDING] + asked[-_ENDING:]

    def _ids_of(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text[: 16 * self.length], add_special_tokens=False, verbose=False)
        return ids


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
            if overwrite and file.seekable() and file.tell():
                file.truncate(0)
            labelled = [row | dict(zip(Case._fields[:3], case, strict=False)) for (_, case), row in rows.items()]
            writer = csv.DictWriter(file, labelled[0])
            writer.writeheader()
            writer.writerows(labelled)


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


def _print(rows: dict[tuple[int, Case], dict[str, Any]]) -> None:
    """Each speed-up is over the first case with that batch size."""
    [(_, first), *_] = rows
    table = Table("mode", box=box.MARKDOWN, show_edge=False)
    for title in ("batch", "first token, ms", f"over {first}", "decode, tokens/s", f"over {first}"):
        table.add_column(title, justify="right")
    for (size, case), row in rows.items():
        (prefill, base_prefill), (step, base_step) = (
            (row[name], rows[size, first][name]) for name in ("prefill_time(ms)", "decoder_token_time(ms)")
        )
        decode = f"{1000 * size / step:,.1f}", f"{base_step / step:.2f}"
        table.add_row(str(case), f"{size:,}", f"{prefill:,.1f}", f"{base_prefill / prefill:.2f}", *decode)
    Console(width=100, markup=False).print(table)
