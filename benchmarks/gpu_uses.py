"""On one GPU, with random weights: a GPT in plain PyTorch, an engine with mixed requests, and the server."""

import random
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import torch
import transformers as hf
from gpu import parser_for, random_model
from hosting import complete, listening
from plain_gpt import EXAMPLE, TOKENS, generate
from tables import print_against, print_table
from timing import seconds_of, time_interleaved
from tokenizers import Tokenizer, models

import graphswitch as gs

CLIENTS = 64


def own_model(options: Namespace) -> None:
    torch.manual_seed(0)
    model = EXAMPLE.Gpt(layers=options.layers or 12, width=768, vocab=50_257).eval().to(options.device)
    modes = "auto", "eager", "replay", "graph", "stock"
    runs = {mode: partial(gs.inference(mode=mode)(generate), model) for mode in modes}
    for mode, run in runs.items():
        print(f"first call in {mode}: {seconds_of(run):.1f} s")
    if len({tuple(run()) for run in runs.values()}) > 1:
        raise SystemExit("the modes gave different tokens")
    print_against(f"a GPT in plain PyTorch, {TOKENS} tokens", time_interleaved(runs, options.rounds), "stock")


def mixed_requests(count: int, vocab: int) -> list[tuple[list[int], int]]:
    """Each one's prompt and number of new tokens, both drawn from 16 to 512."""
    draw = random.Random(0)
    return [(draw.choices(range(vocab), k=draw.randint(16, 512)), draw.randint(16, 512)) for _ in range(count)]


def matmul_peak(device: torch.device) -> float:
    """Multiply-adds a second in one large matmul of bf16."""
    size = 8192 if device.type == "cuda" else 1024
    square = torch.randn(size, size, device=device).bfloat16()

    def ten_matmuls() -> None:
        for _ in range(10):
            product = square @ square
        product[0, 0].item()  # waits for them

    return 10 * size**3 / min(seconds_of(ten_matmuls) for _ in range(4))


def engine(options: Namespace) -> None:
    model = random_model(options)
    requests = mixed_requests(options.requests, model.config.vocab_size)
    params = [gs.SamplingParams(count, temperature=0.7, top_p=0.95, ignore_eos=True) for _, count in requests]
    read, made = sum(len(prompt) for prompt, _ in requests), sum(count for _, count in requests)
    in_layers = sum(weight.numel() for weight in model.model.layers.parameters())
    multiply_adds = (read + made) * in_layers + made * model.lm_head.weight.numel()
    peak = matmul_peak(options.device)
    with gs.Engine(model, strict=True, prefix_cache=False, max_batch_size=256) as running:
        for call in ("first", "second"):
            seconds = seconds_of(partial(running.generate, [prompt for prompt, _ in requests], params))
            share = multiply_adds / seconds / peak
            print(f"{call} call: {seconds:.1f} s, {made / seconds:,.0f} new tokens/s, {share:.0%} of the matmul peak")


def server(options: Namespace) -> None:
    model = random_model(options)
    vocab = model.config.vocab_size
    requests = mixed_requests(options.requests // 4, vocab)

    def ask(port: int, request: tuple[list[int], int]) -> None:
        complete(port, model="m", prompt=request[0], max_tokens=request[1], ignore_eos=True, stream=True)

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        words = Tokenizer(models.WordLevel({f"w{id_}": id_ for id_ in range(vocab)}, "w0"))
        hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        flags = "--model", folder, "--name", "m", "--device", options.device.type, "--strict", "--no-prefix-cache"
        command = sys.executable, "-m", "graphswitch", "serve", *flags
        with listening(*command) as (port, _), ThreadPoolExecutor(CLIENTS) as pool:
            runs: dict[str, Callable[[], object]] = {
                "alone": partial(ask, port, (requests[0][0][:16], 128)),
                "together": lambda: list(pool.map(partial(ask, port), requests)),
            }
            alone, seconds = map(median, time_interleaved(runs, options.rounds).values())
    made = sum(count for _, count in requests)
    print_table([["streams", "new tokens/s"], ["1", f"{128 / alone:,.0f}"], [str(CLIENTS), f"{made / seconds:,.0f}"]])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (own_model, engine, server)}
    parser = parser_for(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--requests", type=int, default=1000, help="for the engine; the server gets a quarter")
    chosen = parser.parse_args()
    parts[chosen.part](chosen)
