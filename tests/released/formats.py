"""The runs that write each stored format. They work in the current folder, so that no file names a path."""

import json
from pathlib import Path

import tiny
import torch
from typer.testing import CliRunner

from graphswitch.cli import app

RELEASES = sorted(Path(__file__).parent.glob("v[0-9]*"))
GENERATE = ["generate", "--model", "model", "--device", "cpu", "--max-new-tokens", "3"]


def save_model(seed):
    tiny.llama(seed=seed).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")


def run(*arguments, status=0):
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def generate(prompts, output, *options, status=0):
    return run(*GENERATE, "--input", prompts, "--output", output, *options, status=status)


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def spoil_logits(source, target, step):
    """Copy a folder of logits, with one step's negated."""
    Path(target).mkdir()
    for path in Path(source).iterdir():
        torch.save(torch.load(path) * (-1 if path.name == f"logits_{step}.pth" else 1), Path(target, path.name))


def verify_model():
    options = ["--device", "cpu", "--mode", "replay", "--max-new-tokens", "2"]
    return run("verify", "--model", "model", *options, "--json").stdout


def verify_logits():
    """The folders differ, so that the JSON has a fault and flips."""
    spoil_logits("logits", "spoilt", 1)
    return run("verify", "--logits", "logits", "spoilt", "--json", status=1).stdout


def lost_fields(stored, today, path="$"):
    """The places in a JSON value that a later one lacks, or gives another type."""
    if type(today) is not type(stored):
        return [f"{path} was {type(stored).__name__}, and is {type(today).__name__}"]
    if isinstance(stored, dict):
        gone = [f"{path}.{key} is gone" for key in stored if key not in today]
        kept = [key for key in stored if key in today]
        return gone + [line for key in kept for line in lost_fields(stored[key], today[key], f"{path}.{key}")]
    if isinstance(stored, list) and stored:
        return lost_fields(stored[0], today[0], f"{path}[0]") if today else [f"{path} is empty"]
    return []
