"""`quantize="lossless"` beside the plain weights: decode speed, the time to pack, and peak memory."""

import tempfile
from functools import partial
from pathlib import Path

import exports
import numpy as np
from command_line import add_model, add_threads, new_parser
from contenders import Transformers, Work
from inputs import TEXT
from tables import print_table
from transformers import AutoTokenizer
from worker import Worker, close_all, speedup


def main() -> None:
    parser = new_parser(__doc__, rounds=7)
    add_model(parser, help=f"a model in bf16, or {' or '.join(exports.RANDOM)}")
    parser.add_argument("--modes", nargs="+", default=["replay", "eager"])
    add_threads(parser)
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()
    checkpoint = exports.checkpoint(options.model)
    ids = AutoTokenizer.from_pretrained(checkpoint)(TEXT, verbose=False)["input_ids"][:32]
    rows = [[options.model, "decode over plain", "seconds to pack", "peak memory over plain"]]
    with tempfile.TemporaryDirectory() as folder:
        for mode in options.modes:
            make = partial(Transformers, checkpoint, options.threads, mode, Path(folder))
            packed, plain = Worker(partial(make, quantize="lossless")), Worker(make)
            workers = [packed, plain]
            with_packing, without = (worker.run(Work(ids[:1], 1))[0] for worker in workers)
            if not np.array_equal(*(worker.ask("all_logits", ids[:8]) for worker in workers)):
                raise SystemExit("the packed weights gave other logits")
            speed = speedup(workers, Work(ids, options.tokens), options.rounds)
            memory = packed.peak_megabytes() / plain.peak_megabytes()
            rows.append([f"`{mode}`", speed, f"{with_packing - without:.1f}", f"{memory:.2f}"])
            close_all(workers)
    print_table(rows)


if __name__ == "__main__":
    main()
