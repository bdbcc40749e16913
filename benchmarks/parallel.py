"""Two ranks of one thread each against one, on loopback. It starts itself under torchrun."""

import argparse
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from statistics import median

import torch
import transformers as hf
from command_line import add_model, new_parser
from inputs import TEXT
from tables import print_table, ratio
from timing import time_interleaved
from torch import distributed

import graphswitch as gs
from graphswitch.models.loaded import LoadedModel
from graphswitch.ops.runtime.trees import tensors_in

RANKS = 2
TENSOR_PARALLEL_DEGREES = {"one rank": None, "two data-parallel ranks": 1, "two tensor-parallel ranks": RANKS}


def weight_bytes(engine: gs.Engine) -> int:
    """The bytes of this rank's weights. Tied ones count once."""
    model = engine._open().read().target
    assert isinstance(model, LoadedModel)
    storages = (weight.untyped_storage() for weight in tensors_in(model.decoder))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure(options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    hf.utils.logging.disable_progress_bar()
    make = partial(gs.Engine, options.model, mode=options.mode, device="cpu", prefix_cache=False, strict=True)
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(make(tensor_parallel=degree)) for name, degree in TENSOR_PARALLEL_DEGREES.items()
        }
        sizes: list[dict[str, int]] = [{}] * RANKS
        distributed.all_gather_object(sizes, {name: weight_bytes(engine) for name, engine in engines.items()})
        if distributed.get_rank() != 0:
            return
        ids = engines["one rank"].tokenizer(TEXT, verbose=False)["input_ids"]
        prompts = [ids[7 * at % 1500 :][: options.input_len] for at in range(options.prompts)]
        params = gs.SamplingParams(options.output_len, ignore_eos=True)
        alone, data_parallel, _ = (engine.generate(prompts[:4], params) for engine in engines.values())
        assert alone == data_parallel, "data parallelism changed a result"
        runs = {name: partial(engine.generate, prompts, params) for name, engine in engines.items()}
        times = time_interleaved(runs, options.rounds)
    print(f"{options.model}, {options.mode}: {len(prompts)} prompts of {options.input_len}, {options.output_len} new\n")
    rows = [["", "new tokens/s", "against one rank", "each rank's share of the weights"]]
    for name, degree in TENSOR_PARALLEL_DEGREES.items():
        ranks = 1 if degree is None else RANKS
        shares = ", ".join(f"{size[name] / size['one rank']:.1%}" for size in sizes[:ranks])
        rate = len(prompts) * options.output_len / median(times[name])
        rows.append([name, f"{rate:,.0f}", ratio(times["one rank"], times[name]), shares])
    print_table(rows)


def main() -> None:
    parser = new_parser(__doc__)
    add_model(parser)
    parser.add_argument("--mode", default="eager")
    parser.add_argument("--prompts", type=int, default=128, help="by default, a full batch for each of two ranks")
    parser.add_argument("--input-len", type=int, default=16)
    parser.add_argument("--output-len", type=int, default=32)
    options = parser.parse_args()
    if "RANK" in os.environ:
        measure(options)
    else:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        command = [*launcher, "--nproc-per-node", str(RANKS), "--", *sys.argv]
        sys.exit(subprocess.call(command, env=os.environ | {"OMP_NUM_THREADS": "1"}))


if __name__ == "__main__":
    main()
