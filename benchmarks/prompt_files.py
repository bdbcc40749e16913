"""The time and memory that reading a table of prompts takes, and how soon the command line answers."""

import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path
from statistics import median

from command_line import run_parts
from tables import print_table
from timing import time_interleaved

from graphswitch.cli.files.input_file import InputOptions, read_requests
from graphswitch.cli.files.template import Template


def tables(rounds: int) -> None:
    rows = [["rows of CSV", "seconds", "peak MB"]]
    with tempfile.TemporaryDirectory() as folder:
        for count in (10_000, 100_000):
            lines = (f'{row};"Text {row}, over\ntwo lines. {"More of it. " * 12}";note\n' for row in range(count))
            path = Path(folder, "prompts.csv")
            path.write_text("id;prompt;note\n" + "".join(lines))
            read = partial(read_requests, path, {}, InputOptions(template=Template("Summarise: {text}")))
            seconds = median(time_interleaved({"read": read}, rounds)["read"])
            tracemalloc.start()
            read()
            rows.append([f"{count:,}", f"{seconds:.2f}", f"{tracemalloc.get_traced_memory()[1] / 2**20:.0f}"])
            tracemalloc.stop()
    print_table(rows)


def start(rounds: int) -> None:
    runs = {
        line: partial(subprocess.run, [sys.executable, "-m", "graphswitch", *line.split()], capture_output=True)
        for line in ("--help", "generate hi --mode x")
    }
    rows = [[line, f"{median(seconds):.2f}"] for line, seconds in time_interleaved(runs, 3 * rounds).items()]
    print_table([["command", "seconds"], *rows])


if __name__ == "__main__":
    run_parts(__doc__, tables, start)
