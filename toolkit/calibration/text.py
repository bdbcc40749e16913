"""The text that a model is calibrated on, and the other text that it is then judged on."""

from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from graphswitch.engine.engine import Engine
from graphswitch.engine.params import SamplingParams

ROWS, HELD_OUT, LENGTH = 48, 8, 256
MIN_TOKENS, MAX_CHARACTERS = 2 * LENGTH, 2**24


def sampled_rows(engine: Engine, vocab: int, length: int, shows_progress: bool) -> Tensor:
    """Rows that the model samples, each from a random token. For a chat model, every other row is a user's turn."""
    tokenizer, generator = engine.tokenizer, torch.Generator().manual_seed(0)
    common = min(vocab, len(tokenizer) if tokenizer else vocab) // 4  # a vocabulary's first tokens are its commonest
    openings = [_bos_ids(tokenizer), _user_turn(tokenizer)[: length // 2] or _bos_ids(tokenizer)]
    first_ids = torch.randint(max(common, 1), (ROWS + HELD_OUT,), generator=generator).tolist()
    prompts = [[*openings[row % 2], first_id] for row, first_id in enumerate(first_ids)]
    streams = [
        engine.stream(ids, SamplingParams(length - len(ids), temperature=1, seed=row, ignore_eos=True))
        for row, ids in enumerate(prompts)
    ]
    steps = length - len(prompts[0])
    for _ in tqdm(streams[0], desc="Sampling text", total=steps, unit="step", disable=not shows_progress):
        pass
    return torch.tensor([ids + stream.job.result().token_ids for ids, stream in zip(prompts, streams, strict=True)])


def rows_of(text: str, tokenizer: Any, length: int) -> Tensor:
    """Rows of tokens that do not overlap, drawn from all over the text."""
    if tokenizer is None:
        raise ValueError("the model has no tokenizer, so it cannot be calibrated on text; leave the text out")
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) < MIN_TOKENS:
        raise ValueError(f"the calibration text has {len(ids):,} tokens, and needs {MIN_TOKENS}; 14,000 are best")
    bos_ids = _bos_ids(tokenizer)
    run_length = length - len(bos_ids)
    runs = torch.tensor(ids).unfold(0, size=run_length, step=run_length)
    shuffled = torch.randperm(len(runs), generator=torch.Generator().manual_seed(0))
    runs = runs[shuffled[: ROWS + HELD_OUT]]
    return torch.cat([runs.new_tensor(bos_ids).expand(len(runs), -1), runs], 1)


def split(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows to calibrate on, and the held-out rows."""
    held_out = max(len(rows) * HELD_OUT // (ROWS + HELD_OUT), 1)
    return rows[:-held_out], rows[-held_out:]


def _bos_ids(tokenizer: Any) -> list[int]:
    """The token that the tokenizer puts before any text, if there is one."""
    first = [] if tokenizer is None else tokenizer("a")["input_ids"][:1]
    return first if first and first[0] == tokenizer.bos_token_id else []


def _user_turn(tokenizer: Any) -> list[int]:
    """The ids that the chat template puts before a user's text."""
    if not getattr(tokenizer, "chat_template", None):
        return []
    mark = "\ue000"  # a private-use character
    text = tokenizer.apply_chat_template([{"role": "user", "content": mark}], tokenize=False)
    ids: list[int] = tokenizer(text.partition(mark)[0], add_special_tokens=False)["input_ids"]
    return ids
