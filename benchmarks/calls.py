"""What a call costs besides its arithmetic: short calls, loops, adapters, the command's start, and many rows."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers as hf
from command_line import run_parts
from corners import import_llama
from inputs import SMALL_MODEL
from tables import print_table, ratio
from timing import Clock, interleave, seconds_of, time_interleaved
from transformers.utils import cached_file
from uses import by_hand, generate

import graphswitch as gs

STEPS = 32
switched, undrafted = gs.inference(strict=True), gs.inference(strict=True, speculate=False)


def small_model() -> Any:
    return hf.AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.bfloat16)


def short(rounds: int) -> None:
    """Each call has a scope of its own, and a prompt of one token."""

    def decode_step() -> float:
        clock = Clock()
        undrafted(generate)(model, ids, 9, streamer=clock)
        return (clock.times[-1] - clock.times[1]) / 8

    model, ids = small_model(), torch.tensor([[504]])
    runs: dict[str, Callable[[], float]] = {
        "a decode step": decode_step,
        "`generate` for one token": partial(seconds_of, partial(switched(generate), model, ids, 1)),
        "a direct call": partial(seconds_of, partial(switched(by_hand), model, ids, 1)),
    }
    times = interleave(runs, 20 * rounds, warm_up=20)
    rows = [
        [name, f"{1000 * median(own):.1f}", f"{median(own) / median(times['a decode step']):.2f}"]
        for name, own in times.items()
    ]
    print_table([["work", "ms", "in decode steps"], *rows])


def loops(rounds: int) -> None:
    import peft

    def with_adapters(*names: str) -> None:
        for name in names:
            adapted.set_adapter(name)
            with gs.mode(strict=True, speculate=False) as scope:
                generate(adapted, ids, STEPS)
            captures.append(scope.report.captures)

    model, ids = small_model(), torch.arange(504, 520)[None]
    lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    adapted: Any = peft.get_peft_model(small_model(), lora, "x").eval()
    adapted.add_adapter("y", lora)
    captures: list[int] = []
    with_adapters(*"xyxy")
    captures.clear()
    runs: dict[str, Callable[[], object]] = {
        "generate": partial(undrafted(generate), model, ids, 2 * STEPS),
        "loop": partial(switched(by_hand), model, ids, 2 * STEPS),
        "one adapter": partial(with_adapters, "x", "x"),
        "two adapters": partial(with_adapters, "y", "x"),
    }
    times = time_interleaved(runs, 3 * rounds, warm_up=1)
    rows = [
        ["a hand-written loop, over `generate`", ratio(times["generate"], times["loop"])],
        [
            f"two adapters in turn, over one; {sum(captures)} captures",
            ratio(times["one adapter"], times["two adapters"]),
        ],
    ]
    print_table([["with no drafts", "speed"], *rows])


def start(rounds: int) -> None:
    """By name, a part of the time is the Hub's. The first round leaves bytecode, as an installed package has."""

    def command(model: str) -> None:
        words = "graphswitch", "generate", "Hello", "--model", model, "--max-new-tokens", "1"
        subprocess.run([sys.executable, "-m", *words], check=True, capture_output=True)

    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    models = {"from a folder": str(Path(cached_file(SMALL_MODEL, "config.json") or "").parent), "by name": SMALL_MODEL}
    runs: dict[str, Callable[[], object]] = {label: partial(command, model) for label, model in models.items()}
    times = time_interleaved(runs | {"import": import_llama}, rounds, warm_up=1)
    rows = [[label, f"{median(times[label]):.2f}", ratio(times[label], times["import"])] for label in models]
    print_table([["`graphswitch generate` for one token", "seconds", "over importing transformers' Llama"], *rows])


def scaling(rounds: int) -> None:
    """The model is tiny, so nearly all of the time is Python's."""

    def prompts(rows: int) -> torch.Tensor:
        return torch.randint(3, 500, (rows, 12))

    def on_engine(rows: int, new_tokens: int) -> None:
        engine.generate(prompts(rows).tolist(), gs.SamplingParams(new_tokens, ignore_eos=True))

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.AutoConfig.for_model("llama", vocab_size=512, max_position_embeddings=8192, pad_token_id=0, **sizes)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    ways: dict[str, Callable[[int, int], object]] = {
        "the decorator": lambda rows, count: gs.inference(strict=True)(generate)(model, prompts(rows), count),
        "direct calls": lambda rows, count: gs.inference(strict=True)(by_hand)(model, prompts(rows), count),
        "an engine": on_engine,
    }
    table = [["time on a tiny model", "6,400 rows over 640", "2,000 new tokens over 200"]]
    with gs.Engine(model) as engine:
        for name, way in ways.items():
            table.append([name])
            for few, many in (((640, 8), (6400, 8)), ((1, 200), (1, 2000))):
                times = time_interleaved({"few": partial(way, *few), "many": partial(way, *many)}, rounds, warm_up=1)
                table[-1].append(f"{ratio(times['many'], times['few'])}; {median(times['many']):.2f} s")
    print_table(table)


if __name__ == "__main__":
    run_parts(__doc__, short, loops, start, scaling)
