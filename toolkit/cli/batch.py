"""A file of prompts through the engine."""

import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import typer
from tqdm import tqdm

from graphswitch.delivery.results import Result
from graphswitch.eager.collectives import RankFailure
from graphswitch.eager.cpu import release_threads
from graphswitch.frontend.params import SamplingParams
from graphswitch.serving.engine import Engine

from .input_file import Line, blaming, read_requests
from .model import as_chat, quiet_unless_watched
from .output_file import OutputFile, Record

_LEAST_IN_FLIGHT = 256


def run_file(
    source: Path,
    output: Path | None,
    keep: str | None,
    defaults: SamplingParams,
    raw: bool,
    save_logits: Path | None,
    model: str,
    options: dict[str, Any],
) -> int:
    """Returns the exit status."""
    lines = read_requests(source, defaults)
    if output is not None and output.exists() and output.is_file() and output.samefile(source):
        raise ValueError("--output is the input file; name another")
    if save_logits is not None and keep == "resume":
        raise ValueError("--save-logits cannot go with --resume, since the files hold all prompts' logits together")
    settings = {"model": model, "raw": raw} | {name: options[name] for name in ("dtype", "quantize", "quantize_cache")}
    settings |= {name: value for name, value in asdict(defaults).items() if name != "logits_processors"}
    quiet_unless_watched()
    with closing(OutputFile(output, keep, lines, settings)) as results, Engine(model, **options) as engine:
        left = {index: line for index, line in enumerate(lines) if index not in results.done}
        for index, line in left.items():
            with blaming(source, line.number):
                prompt = as_chat(engine.tokenizer, line.prompt, raw) if isinstance(line.prompt, str) else line.prompt
                left[index] = line._replace(prompt=engine._checked_ids(prompt, line.params))
        in_flight = max(_LEAST_IN_FLIGHT, 2 * options.get("max_batch_size", 0))
        outcomes = _as_finished(engine, left, in_flight) if save_logits is None else _at_once(engine, left, save_logits)
        start, tokens, failures = time.perf_counter(), 0, 0
        with tqdm(total=len(lines), initial=len(results.done), unit="prompt", mininterval=0.5) as bar:
            for index, outcome in outcomes:
                record = lines[index].labels | _record(outcome)
                results.add(index, record)
                tokens, failures = tokens + len(record["token_ids"]), failures + ("error" in record)
                bar.update()
        results.finish()
    rate, accepted = tokens / (time.perf_counter() - start), engine.report.acceptance_rate
    summary = f"{engine.mode}: {len(left):,} prompts, {tokens:,} new tokens at {rate:,.1f} tokens/s"
    typer.echo(summary + ("" if accepted is None else f", {accepted:.0%} of drafts accepted"), err=True)
    if failures:
        typer.echo(f"{failures:,} failed, and their results say why; --resume tries them again", err=True)
    return int(failures > 0)


def _as_finished(engine: Engine, lines: dict[int, Line], most: int) -> Iterator[tuple[int, Result | BaseException]]:
    coming = iter(lines.items())
    running: dict[Future[Result], int] = {}
    release_threads()
    lost: RankFailure | None = None  # raised last, so that every result which came is kept
    while True:
        try:
            for index, line in islice(coming, 0 if lost else most - len(running)):
                running[engine.submit(line.prompt, line.params)._future] = index
        except RankFailure as error:
            lost = error
        if not running:
            break
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            index, outcome = running.pop(future), future.exception() or future.result()
            if isinstance(outcome, RankFailure):
                lost = outcome
            else:
                yield index, outcome
    if lost is not None:
        raise lost


def _at_once(engine: Engine, lines: dict[int, Line], folder: Path) -> Iterator[tuple[int, Result]]:
    prompts, params = [line.prompt for line in lines.values()], [line.params for line in lines.values()]
    yield from zip(lines, engine.generate(prompts, params, save_logits=folder), strict=True)


def _record(outcome: Result | BaseException) -> Record:
    if isinstance(outcome, BaseException):
        return {"text": "", "token_ids": [], "finish_reason": "error", "error": str(outcome)}
    names = ("text", "token_ids", "finish_reason", "logprobs", "top_logprobs")
    return {name: value for name in names if (value := getattr(outcome, name)) is not None}
