"""Our int8 and int4 beside llama.cpp's Q8_0 and Q4_0: speed, bytes, and KL divergence from the unquantised model."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from command_line import add_model, add_threads, new_parser
from contenders import Transformers, Work
from divergence import float32_log_probs, kl_divergence
from exports import required_gguf
from inputs import TEXT
from lineup import GGUF_TYPES, LLAMA, settings_of
from tables import print_table
from transformers import AutoModelForCausalLM, AutoTokenizer
from worker import Worker, close_all, speedup


def main() -> None:
    parser = new_parser(__doc__, rounds=5)
    add_model(parser, help="a Llama model")
    add_threads(parser)
    parser.add_argument("--cache", action="store_true", help="also compare the 8-bit cache with the plain one")
    options = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(options.model)(TEXT * 2)["input_ids"]
    works = {"decode": Work(ids[:32], 96), "prefill": Work(ids[:512], 1)}
    expected = float32_log_probs(AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16), ids[:1024])

    def divergence(worker: Worker) -> str:
        return f"{kl_divergence(expected, worker.ask('all_logits', ids[:1024])):.4f}"

    rows = [[options.model, *(f"{work} over llama.cpp" for work in works), "MB", "KL"]]
    with tempfile.TemporaryDirectory() as folder:
        ours = partial(Transformers, options.model, options.threads, "replay", Path(folder))
        for kind, gguf_type in GGUF_TYPES.items():
            path = required_gguf(options.model, gguf_type)
            workers = [Worker(partial(ours, quantize=kind))]
            workers += [each.start() for each in settings_of(LLAMA, options.model, options.threads, kind).values()]
            speeds = [speedup(workers, work, options.rounds) for work in works.values()]
            counts = workers[0].ask("weight_bytes"), Path(path).stat().st_size
            sizes = ", ".join(f"{count / 1e6:.1f}" for count in counts)
            divergences = map(divergence, (workers[0], workers[-1]))  # llama.cpp's with plain attention
            rows.append([f"{kind}, {gguf_type}", *speeds, sizes, ", ".join(divergences)])
            close_all(workers)
        print_table(rows)
        if not options.cache:
            return
        workers = [Worker(partial(ours, quantize_cache=kind)) for kind in ("int8", None)]
        speed = speedup(workers, Work(ids[:2048], 64), options.rounds)
        heading = ["cache", "decode after 2,048 tokens, over bf16", "KL"]
        print_table([heading, ["int8, bf16", speed, ", ".join(map(divergence, workers))]])
        close_all(workers)


if __name__ == "__main__":
    main()
