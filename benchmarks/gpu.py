"""A random-weight 1B Llama in every mode, beside transformers plain and compiled, interleaved on one GPU."""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from statistics import median
from typing import Any

import torch
import transformers as hf
from contenders import Clock
from tables import print_table
from torch import Tensor

import graphswitch as gs

COMPILED = "compiled transformers"
SIZES: dict[str, Any] = {  # those of Llama 3.2 1B
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit("torch sees no CUDA GPU")

    torch.manual_seed(0)
    with device:
        config = hf.LlamaConfig(num_hidden_layers=options.layers, **SIZES)
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.randint(config.vocab_size, (16, 512))
    works = {"decode, batch 1": ids[:1, :32], "decode, batch 16": ids[:, :32], "prefill 512": ids[:1]}
    contenders = {"transformers": model.generate, COMPILED: compiled(model).generate}
    for mode in ("eager", "replay", "graph", "reference"):
        contenders[mode] = gs.inference(mode=mode, strict=True, prefix_cache=False)(model.generate)
    contenders["replay, invariant"] = gs.inference(mode="replay", strict=True, invariant=True, prefix_cache=False)(
        model.generate
    )

    check_same_model(contenders, ids[:1, :32])
    turns = {
        (name, job): partial(rate, generate, prompt, options.new_tokens if "decode" in job else 1)
        for name, generate in contenders.items()
        for job, prompt in works.items()
        if job == "decode, batch 1" or name not in (COMPILED, "reference")  # the others would take minutes
    }
    rates: dict[tuple[str, str], list[float]] = {turn: [] for turn in turns}
    for round_ in range(options.rounds + 2):  # the first two compile and capture
        for turn in list(turns)[:: 1 if round_ % 2 else -1]:
            rates[turn].append(turns[turn]())
    report(model, device, list(contenders), list(works), {turn: each[2:] for turn, each in rates.items()})


def compiled(model: Any) -> Any:
    """With a static cache, transformers compiles its decode step by itself, and on a GPU captures it too."""
    twin = copy.deepcopy(model)
    twin.generation_config.cache_implementation = "static"
    twin.generation_config.compile_config = hf.CompileConfig(fullgraph=True)
    twin.generation_config.compile_config._compile_all_devices = True
    return twin


def check_same_model(contenders: dict[str, Callable[..., Any]], prompt: Tensor) -> None:
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    logits = {
        name: run(prompt, attention_mask=torch.ones_like(prompt), **options).logits[0]
        for name, run in contenders.items()
    }
    for name, each in logits.items():
        if not (correlation := float(torch.corrcoef(torch.cat([each, logits["transformers"]]))[0, 1])) > 0.995:
            raise SystemExit(f"{name} is not running the same model: its logits correlate by {correlation:.4f}")


def rate(generate: Callable[..., Any], prompt: Tensor, new_tokens: int) -> float:
    """Tokens a second. A streamer is given each token on the host, so the GPU has finished it by then."""
    clock, mask = Clock(), torch.ones_like(prompt)
    generate(prompt, attention_mask=mask, max_new_tokens=new_tokens, eos_token_id=None, streamer=clock)
    if new_tokens == 1:
        return prompt.numel() / clock.times[-1]
    return len(prompt) * (new_tokens - 1) / (clock.times[-1] - clock.times[1])


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written a second, in copies far larger than any cache."""
    source = torch.randint(255, (2**30,), dtype=torch.uint8, device=device)
    target, times = torch.empty_like(source), []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(10):
            target.copy_(source)
        target[0].item()
        times.append((time.perf_counter() - start) / 10)
    return 2 * source.nbytes / min(times)


def report(
    model: Any, device: torch.device, names: list[str], jobs: list[str], rates: dict[tuple[str, str], list[float]]
) -> None:
    def ratio(name: str, peer: str) -> str:
        return f"{median(a / b for a, b in zip(rates[name, jobs[0]], rates[peer, jobs[0]], strict=True)):.2f}"

    weights, bandwidth = sum(weight.nbytes for weight in model.parameters()), copy_bandwidth(device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{hardware}; " + ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers")))
    print(f"{weights / 1e9:.2f} GB of bf16 weights; a copy moves {bandwidth / 1e9:,.0f} GB/s")
    print("Tokens/s, as medians. The ratios, and the share of that bandwidth spent on weights, are at batch 1.\n")
    rows = [["", *jobs, "over transformers", f"over {COMPILED}", "share of bandwidth"]]
    for name in names:
        speeds = [f"{median(rates[name, job]):,.1f}" if (name, job) in rates else "" for job in jobs]
        share = weights * median(rates[name, jobs[0]]) / bandwidth
        rows.append([name, *speeds, ratio(name, "transformers"), ratio(name, COMPILED), f"{share:.0%}"])
    print_table(rows)


if __name__ == "__main__":
    main()
