"""The time and memory that `graphswitch generate` takes for a file of prompts, and how soon the command answers."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import openpyxl
import pyarrow as pa
import transformers as hf
from command_line import run_parts
from inputs import SMALL_MODEL
from pyarrow import csv, parquet
from tables import print_table
from timing import time_interleaved


def _save(path: Path, count: int) -> None:
    reviews = [f"Text {number}, over\ntwo lines. {'More of it. ' * 12}" for number in range(count)]
    table = pa.table({"id": range(count), "review": reviews, "note": ["note"] * count})
    if path.suffix != ".xlsx":
        (csv.write_csv if path.suffix == ".csv" else parquet.write_table)(table, path)
        return
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in (table.column_names, *(list(each.values()) for each in table.to_pylist())):
        sheet.append(row)
    book.save(path)


def _cost(*arguments: object) -> str:
    start = time.perf_counter()
    words = [sys.executable, "-m", "graphswitch", "generate", *map(str, arguments)]
    with subprocess.Popen(words, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"this has failed: {' '.join(words)}")
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1024:,.0f} MB"


def files(_: int) -> None:
    """Whole commands, on a model so small that the files' cost shows. A resumed run reads both files, and rewrites."""
    counts = 10, 10_000, 100_000
    rows = [["input; output", *(f"{count:,} rows" for count in counts), "resumed, with nothing left"]]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = hf.AutoConfig.from_pretrained(SMALL_MODEL, num_key_value_heads=1, **sizes)
        hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
        hf.AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(folder / "model")
        for given, made in (("csv", "csv"), ("xlsx", "jsonl"), ("parquet", "parquet")):
            source, row = folder / f"in.{given}", [f"{given}; {made}"]
            flags = "--model", folder / "model", "--input", source, "--template", "Summarise: {review}"
            for count in counts:
                _save(source, count)
                command = *flags, "--max-new-tokens", 1, "--output", folder / f"{count}.{made}"
                row.append(_cost(*command))
            rows.append([*row, _cost(*command, "--resume")])
    print_table(rows)


def start(rounds: int) -> None:
    runs = {
        line: partial(subprocess.run, [sys.executable, "-m", "graphswitch", *line.split()], capture_output=True)
        for line in ("--help", "generate hi --mode x")
    }
    rows = [[line, f"{median(seconds):.2f}"] for line, seconds in time_interleaved(runs, 3 * rounds).items()]
    print_table([["command", "seconds"], *rows])


if __name__ == "__main__":
    run_parts(__doc__, files, start)
