"""Records the installed release's file formats, in a new folder named for its version.

Usage, at the release's commit: PYTHONPATH=tests python -m released.record

The tests hold every such folder, so those of earlier releases stay as they are.
"""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from released import formats

import graphswitch as gs

PROMPTS = [
    {"prompt": "first", "id": "café"},
    {"messages": [{"role": "user", "content": "second"}], "id": 7, "logprobs": 2},
    {"input_ids": [5, 6, 7], "temperature": 0.7, "seed": 1},
]
SLOW = {"prompt": "slow", "id": "slow", "max_new_tokens": 400, "ignore_eos": True}


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def kill_a_run():
    """The slow prompt is second, so the results after it have reached the journal but not the output."""
    write_lines("killed-prompts.jsonl", [PROMPTS[0], SLOW, *PROMPTS[1:]])
    journal = Path("killed.jsonl.partial")
    files = ["--input", "killed-prompts.jsonl", "--output", "killed.jsonl"]
    flags = ["-S"] * sys.flags.no_site  # so that the child finds the same installation
    with subprocess.Popen([sys.executable, *flags, "-m", "graphswitch", *formats.GENERATE, *files]) as process:
        while process.poll() is None and not (journal.exists() and journal.read_bytes().count(b"\n") > len(PROMPTS)):
            time.sleep(0.001)
        process.kill()
    if not journal.exists() or len(formats.json_lines("killed.jsonl")) != 1:
        raise SystemExit("the run was not killed in the middle of its slow prompt; try again")


def record(folder):
    if folder.exists():
        raise SystemExit(f"{folder} is recorded already; a new release needs a new version")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        formats.save_model(seed=0)
        write_lines("prompts.jsonl", PROMPTS)
        formats.generate("prompts.jsonl", "results.jsonl", "--save-logits", "logits")
        Path("verify-model.json").write_text(formats.verify_model())
        Path("verify-logits.json").write_text(formats.verify_logits())
        kill_a_run()
        shutil.copytree(scratch, folder, ignore=shutil.ignore_patterns("model", "spoilt", ".*"))
        shutil.copymode(folder.parent, folder)


if __name__ == "__main__":
    record(Path(__file__).resolve().parent / f"v{gs.__version__}")
