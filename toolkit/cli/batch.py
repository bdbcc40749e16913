"""A file of prompts through the engine."""

import time
from collections.abc import Iterator
from contextlib import closing, nullcontext
from functools import partial
from itertools import chain, islice
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import typer
from tqdm import tqdm

from graphswitch.checkpoints.identity import model_digest
from graphswitch.eager.collectives import RankFailure
from graphswitch.eager.cpu import release_threads
from graphswitch.engine.delivery.job import Job
from graphswitch.engine.delivery.logit_files import LogitFiles
from graphswitch.engine.delivery.results import Result
from graphswitch.engine.engine import Engine

from .files import fingerprints
from .files.input_file import EMPTY, Line
from .files.output_file import OutputFile
from .files.records import Record
from .files.text_file import blaming
from .model import as_chat
from .speed import drafts_accepted

_MIN_IN_FLIGHT = 256


def run_file(
    source: Path,
    lines: list[Line],
    results: OutputFile,
    raw: bool,
    system: str | None,
    save_logits: Path | None,
    model: str,
    options: dict[str, Any],
) -> int:
    """Returns the exit status."""
    logits = nullcontext() if save_logits is None else closing(LogitFiles(save_logits))
    with logits as files, Engine(model, **options) as engine:
        template = None if options["chat_template"] is None else engine.tokenizer.chat_template
        results.set_model(fingerprints.of_model(model_digest(model), options, engine.lossy_rule, template))
        pending = {index: line for index, line in enumerate(lines) if index not in results.done}
        empty = [(index, ValueError(EMPTY)) for index, line in pending.items() if not line.prompt]
        pending = {index: line for index, line in pending.items() if line.prompt}
        for index, line in pending.items():
            with blaming(source, line.number):
                prompt = as_chat(engine.tokenizer, line.prompt, raw or line.is_raw, system)
                pending[index] = line._replace(prompt=engine.prepare(prompt, line.params))
        max_in_flight = max(_MIN_IN_FLIGHT, 2 * options.get("max_batch_size", 0))
        outcomes = chain(empty, _as_finished(engine, pending, max_in_flight, files))
        start, tokens = time.perf_counter(), 0
        with tqdm(total=len(lines), initial=len(results.done), unit="prompt", mininterval=0.5) as bar:
            for index, outcome in outcomes:
                record = lines[index].labels | _record(outcome)
                results.add(index, record)
                tokens += len(record["token_ids"])
                bar.update()
        results.finish()
    rate = tokens / (time.perf_counter() - start)
    summary = f"{engine.mode}: {len(pending):,} prompts, {tokens:,} new tokens at {rate:,.1f} tokens/s"
    typer.echo(summary + drafts_accepted(engine.report.acceptance_rate), err=True)
    failures, cut_short = results.finish_reasons["error"], results.finish_reasons["length"]
    if cut_short:
        typer.echo(f"{cut_short:,} of {len(lines):,} were cut short by --max-new-tokens or the context", err=True)
    if failures:
        typer.echo(
            f"{failures:,} of {len(lines):,} failed, and their results say why; --resume tries them again", err=True
        )
    return 1 if failures else 0


def _as_finished(
    engine: Engine, lines: dict[int, Line], max_in_flight: int, files: LogitFiles | None
) -> Iterator[tuple[int, Result | BaseException]]:
    """Each line's index and outcome, in the order in which they finish."""
    unsubmitted = iter(lines.items())
    running: dict[Job, int] = {}
    finished: SimpleQueue[Job] = SimpleQueue()
    release_threads()
    rank_failure: RankFailure | None = None  # raised last, so that every result which came is kept
    while True:
        free_places = max_in_flight - len(running) if rank_failure is None else 0
        try:
            for index, line in islice(unsubmitted, free_places):
                on_logits = None if files is None else partial(files.add, index)
                job = engine.submit(line.prompt, line.params, on_logits=on_logits)
                running[job] = index
                job.add_done_callback(finished.put)
        except RankFailure as error:
            rank_failure = error
        if not running:
            break
        job = finished.get()
        index, outcome = running.pop(job), job.exception() or job.result()
        if isinstance(outcome, RankFailure):
            rank_failure = outcome
        else:
            yield index, outcome
    if rank_failure is not None:
        raise rank_failure


def _record(outcome: Result | BaseException) -> Record:
    if isinstance(outcome, BaseException):
        return {"text": "", "token_ids": [], "finish_reason": "error", "error": str(outcome)}
    names = ("text", "token_ids", "finish_reason", "logprobs", "top_logprobs")
    return {name: value for name in names if (value := getattr(outcome, name)) is not None}
