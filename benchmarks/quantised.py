"""Our int8 and int4 beside llama.cpp's Q8_0 and Q4_0: speed, bytes, and KL divergence from the unquantised model."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from contenders import Transformers, Work
from exports import for_llama_cpp
from lineup import GGUF_TYPES, LLAMA, settings_of
from tables import print_table
from transformers import AutoModelForCausalLM, AutoTokenizer
from turns import SMALL, TEXT, lead
from worker import Worker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL, help="a Llama model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cache", action="store_true", help="also compare the 8-bit cache with the plain one")
    options = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(options.model)(TEXT * 2)["input_ids"]
    works = {"decode": Work(ids[:32], 96), "prefill": Work(ids[:512], 1)}
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).float()
        truth = model(torch.tensor([ids[:1024]])).logits[0].log_softmax(1)

    def divergence(worker: Worker) -> str:
        logits = torch.from_numpy(worker.ask("all_logits", ids[:1024]))
        return f"{(truth.exp() * (truth - logits.log_softmax(1))).sum(1).mean():.4f}"

    rows = [[options.model, *(f"{work} over llama.cpp" for work in works), "MB", "KL"]]
    with tempfile.TemporaryDirectory() as folder:
        ours = partial(Transformers, options.model, options.threads, "replay", Path(folder))
        for kind, peer in GGUF_TYPES.items():
            if (path := for_llama_cpp(options.model, peer)) is None:
                raise SystemExit("llama.cpp is missing; `make bench` installs it")
            workers = [Worker(partial(ours, quantize=kind))]
            workers += [each.start() for each in settings_of(LLAMA, options.model, options.threads, kind).values()]
            speeds = [lead(workers, work, options.rounds) for work in works.values()]
            counts = workers[0].ask("weight_bytes"), Path(path).stat().st_size
            sizes = ", ".join(f"{count / 1e6:.1f}" for count in counts)
            divergences = map(divergence, (workers[0], workers[-1]))  # llama.cpp's with plain attention
            rows.append([f"{kind}, {peer}", *speeds, sizes, ", ".join(divergences)])
            for worker in workers:
                worker.close()
        print_table(rows)
        if not options.cache:
            return
        workers = [Worker(partial(ours, quantize_cache=kind)) for kind in ("int8", None)]
        speed = lead(workers, Work(ids[:2048], 64), options.rounds)
        heading = ["cache", "decode after 2,048 tokens, over bf16", "KL"]
        print_table([heading, ["int8, bf16", speed, ", ".join(map(divergence, workers))]])
        for worker in workers:
            worker.close()


if __name__ == "__main__":
    main()
