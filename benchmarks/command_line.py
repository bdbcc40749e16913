"""The options that the scripts share."""

import argparse
from collections.abc import Callable

import torch
import transformers as hf
from inputs import SMALL_MODEL


def new_parser(description: str | None, rounds: int = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def add_model(parser: argparse.ArgumentParser, help: str | None = None) -> None:
    parser.add_argument("--model", default=SMALL_MODEL, help=help)


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, default=2)


def run_parts(description: str | None, *parts: Callable[[int], None]) -> None:
    """Run every part, or the one that --only names. Each is given the number of rounds."""
    parser = new_parser(description)
    add_threads(parser)
    parser.add_argument("--only", choices=[part.__name__ for part in parts])
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    hf.utils.logging.disable_progress_bar()
    for part in parts:
        if options.only in (None, part.__name__):
            part(options.rounds)
