"""A random-weight Llama in every mode, beside transformers plain and compiled, interleaved on one GPU."""

import argparse
import copy
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from statistics import median
from typing import Any

import torch
import transformers as hf
from command_line import new_parser
from contenders import compile_decode_step
from tables import print_table, ratios
from timing import interleave
from torch import Tensor

import graphswitch as gs

COMPILED = "compiled transformers"
BATCH_1 = "decode, batch 1"
_COMMON = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES: dict[str, dict[str, Any]] = {  # those of Llama 3.2 1B and Llama 3.1 8B
    "1B": dict(_COMMON, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True),
    "8B": dict(_COMMON, hidden_size=4096, intermediate_size=14_336, num_hidden_layers=32),
}
OUR_OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "replay": {"mode": "replay"},
    "eager": {"mode": "eager"},
    "default, invariant": {"invariant": True},
    "default, int4": {"quantize": "int4"},
    "graph": {"mode": "graph"},
}


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = new_parser(description)
    parser.add_argument("--device", default="cuda", type=_present_device)
    parser.add_argument("--shape", choices=SHAPES, default="1B")
    parser.add_argument("--model-type", default="llama", help="such as stablelm, which replay traces")
    parser.add_argument("--layers", type=int, help="in place of the shape's own number")
    return parser


def _present_device(name: str) -> torch.device:
    if (device := torch.device(name)).type == "cuda" and not torch.cuda.is_available():
        raise SystemExit("torch sees no CUDA GPU")
    return device


def random_model(options: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    sizes = SHAPES[options.shape] | ({"num_hidden_layers": options.layers} if options.layers else {})
    config = hf.AutoConfig.for_model(options.model_type, **sizes)
    try:
        with options.device:
            return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    except torch.OutOfMemoryError:
        print(f"The {options.shape} shape does not fit this GPU.")
        raise SystemExit(0) from None


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--decode-only", action="store_true", help="batch 1, and of our modes the default and replay")
    parser.add_argument("--no-compiled", action="store_true", help=f"leave out {COMPILED}, which takes a minute")
    parser.add_argument("--new-tokens", type=int, default=64)
    options = parser.parse_args()
    model, device = random_model(options), options.device
    ids = torch.randint(model.config.vocab_size, (16, 512), device=device)
    prompts = {BATCH_1: ids[:1, :32]}
    if not options.decode_only:
        prompts |= {"decode, batch 16": ids[:, :32], "prefill 512": ids[:1]}
    contenders = {"transformers": model.generate}
    for name in ["default", "replay"] if options.decode_only else OUR_OPTIONS:
        contenders[name] = gs.inference(strict=True, prefix_cache=False, **OUR_OPTIONS[name])(model.generate)
    if not options.no_compiled:
        contenders[COMPILED] = compiled(model).generate

    runs = {
        (name, job): partial(rate, generate, prompt, options.new_tokens if "decode" in job else 1)
        for name, generate in contenders.items()
        for job, prompt in prompts.items()
        if job == BATCH_1 or name != COMPILED  # each would take another compile
    }
    expected = first_logits(model.generate, prompts[BATCH_1])
    working = {}
    for (name, job), run in runs.items():  # to compile and capture; what fails is left out, and the rest goes on
        try:
            if job == BATCH_1 and "int4" not in name:
                check_same_model(first_logits(contenders[name], prompts[BATCH_1]), expected)
            print(f"warmed up {name}, {job}: {run():,.1f} tokens/s")
        except Exception:
            print(f"{name} has failed at {job}:\n{traceback.format_exc()}")
        else:
            working[name, job] = run
    report(model, device, list(contenders), list(prompts), interleave(working, options.rounds))
    if len(working) < len(runs):
        raise SystemExit(1)


def compiled(model: Any) -> Any:
    """A model on the same weights whose decode step transformers compiles, and on a GPU captures too."""
    duplicate = copy.copy(model)
    duplicate.generation_config = copy.deepcopy(model.generation_config)
    compile_decode_step(duplicate.generation_config)
    return duplicate


def first_logits(generate: Callable[..., Any], prompt: Tensor) -> Tensor:
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    logits: Tensor = generate(prompt, attention_mask=torch.ones_like(prompt), **options).logits[0]
    return logits


def check_same_model(logits: Tensor, expected: Tensor) -> None:
    if not (correlation := float(torch.corrcoef(torch.cat([logits, expected]))[0, 1])) > 0.995:
        raise ValueError(f"it is not running the same model: its logits correlate by {correlation:.4f}")


def rate(generate: Callable[..., Any], prompt: Tensor, new_tokens: int) -> float:
    """Tokens a second, of an unchanged call. For decoding, the time of a call for one token is taken off."""

    def seconds(count: int) -> float:
        start = time.perf_counter()
        generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, eos_token_id=None).tolist()
        return time.perf_counter() - start

    # The run before may have had other weights or a smaller cache, and the default mode captures a step's fourth run.
    for _ in range(4 if new_tokens == 1 else 1):
        seconds(new_tokens)
    if new_tokens == 1:
        return prompt.numel() / seconds(1)
    first_token = min(seconds(1) for _ in range(4))
    return len(prompt) * (new_tokens - 1) / (seconds(new_tokens) - first_token)


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written a second, in copies far larger than any cache."""
    source = torch.randint(255, (2**30,), dtype=torch.uint8, device=device)
    target, times = torch.empty_like(source), []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(10):
            target.copy_(source)
        target[0].item()  # waits for the copies
        times.append((time.perf_counter() - start) / 10)
    return 2 * source.nbytes / min(times)


def report(
    model: Any, device: torch.device, names: list[str], jobs: list[str], rates: dict[tuple[str, str], list[float]]
) -> None:
    def ratio(name: str, peer: str) -> str:
        if (peer, BATCH_1) not in rates:
            return ""
        return f"{median(ratios(rates[name, BATCH_1], rates[peer, BATCH_1])):.2f}"

    weights = sum(weight.nbytes for weight in model.parameters())
    bandwidth = copy_bandwidth(device)
    if not model.config.tie_word_embeddings:  # a step reads one row of the embedding
        weights -= model.get_input_embeddings().weight.nbytes
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{hardware}; " + ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers")))
    print(f"{weights / 1e9:.2f} GB of bf16 weights in a step; a copy moves {bandwidth / 1e9:,.0f} GB/s")
    print("Tokens/s, as medians. The ratios, and the share of that bandwidth spent on weights, are at batch 1.\n")
    rows = [["", *jobs, "over transformers", f"over {COMPILED}", "share of bandwidth"]]
    for name in names:
        if (name, BATCH_1) not in rates:
            continue
        speeds = [f"{median(rates[name, job]):,.1f}" if (name, job) in rates else "" for job in jobs]
        share = "" if "int4" in name else f"{weights * median(rates[name, BATCH_1]) / bandwidth:.0%}"
        rows.append([name, *speeds, ratio(name, "transformers"), ratio(name, COMPILED), share])
    print_table(rows)


if __name__ == "__main__":
    main()
