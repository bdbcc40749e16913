"""Every feature through every interface, beside stock and this machine's limits, with the widest gap first."""

import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers as hf
from command_line import add_threads, new_parser
from contenders import Work
from features import FEATURES, Feature
from interfaces import COMMAND, INTERFACES, STOCK, loaded, ways_to_run
from limits import Limits
from tables import print_table, ratio
from timing import interleave, let_threads_settle, seconds_of

from graphswitch.models.inspection.adapters import unwrapped
from graphswitch.models.loaded import load
from graphswitch.ops.runtime.scope import Quantisation

IMPORT = "importing transformers' Llama"


class Corner(NamedTuple):
    share_of_limit: float
    feature: str
    work: Work
    interface: str
    seconds: float
    over_stock: str

    def cells(self) -> list[str]:
        size = f"{self.work.rows} x {len(self.work.prompt):,} in, {self.work.new_tokens} out"
        return [
            self.feature,
            size,
            self.interface,
            f"{self.seconds:.2f}",
            self.over_stock,
            f"{self.share_of_limit:.0%}",
        ]


def import_llama() -> None:
    """No command that opens a transformers model can take less."""
    subprocess.run([sys.executable, "-c", "from transformers import LlamaForCausalLM"], check=True)


def least_seconds(feature: Feature, model: Any, work: Work, bandwidth: float, flops: float) -> float:
    """Each step must read its weights and its cache, and do its arithmetic. Drafts can beat that."""
    module, config = unwrapped(model), model.config.get_text_config()
    whole, stored = (load(module, Quantisation(kind)) for kind in (None, feature.engine.get("quantize")))
    itemsize, head = model.dtype.itemsize, config.vocab_size * config.hidden_size
    if model.dtype != torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16"):
        flops /= 2
    layers = whole.step_bytes.for_rows(1) / itemsize - head
    cached = sum(2 * each.heads.kv_heads * each.heads.head_dim for each in whole.spec.layers if each.heads)
    attending = cached * config.num_attention_heads / config.num_key_value_heads

    def step(rows: int, tokens: int, context: float, outputs: int) -> float:
        read = stored.step_bytes.for_rows(rows * tokens) + work.rows * context * cached * itemsize
        multiply_adds = rows * (tokens * (layers + context * attending) + outputs * head)
        return float(max(read / bandwidth, 2 * multiply_adds / flops))

    prompt = len(work.prompt)
    seconds = step(work.rows, prompt, prompt / 2, prompt if feature.scores_prompts else 1)
    if feature.has_image:
        tower = model.model.vision_model
        seconds += 2 * work.rows * tower.num_parameters() * tower.embeddings.num_patches / flops
    return seconds + (work.new_tokens - 1) * step(work.rows * feature.beams, 1, prompt + work.new_tokens / 2, 1)


def corners_of(feature: Feature, wanted: Collection[str], limits: Limits, rounds: int) -> Iterator[Corner]:
    def timed(run: Any, *arguments: Any) -> float:
        let_threads_settle()
        return seconds_of(partial(run, *arguments))

    model = loaded(feature)
    bandwidth, flops = limits.bytes_a_second(), limits.flops()
    with ways_to_run(feature, model, wanted) as ways:
        for work in feature.works:
            names = [name for name in ways if name != COMMAND or work is feature.works[-1]]
            for name in set(names) - {COMMAND}:
                ways[name](Work(work.prompt[:64], min(work.new_tokens, 8), rows=work.rows))
            runs = {name: partial(timed, ways[name], work) for name in names}
            times = interleave(runs | ({IMPORT: partial(timed, import_llama)} if COMMAND in runs else {}), rounds)
            least, stock = least_seconds(feature, model, work, bandwidth, flops), times.get(STOCK)
            for name in set(names) - {STOCK}:
                start, seconds = median(times[IMPORT]) if name == COMMAND else 0, median(times[name])
                over_stock = ratio([start + each for each in stock], times[name]) if stock else ""
                yield Corner((start + least) / seconds, feature.name, work, name, seconds, over_stock)


def main() -> None:
    parser = new_parser(__doc__)
    add_threads(parser)
    parser.add_argument("--features", nargs="+", metavar="WORDS", help="those whose names have these words")
    parser.add_argument("--through", nargs="+", choices=(STOCK, *INTERFACES), default=(STOCK, *INTERFACES))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    hf.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        limits = Limits(options.threads, Path(folder))
    corners: list[Corner] = []
    for feature in FEATURES:
        if not options.features or any(words in feature.name for words in options.features):
            for corner in corners_of(feature, options.through, limits, options.rounds):
                print(*corner.cells(), sep="; ", file=sys.stderr)
                corners.append(corner)
    heading = ["feature", "input", "interface", "seconds", "over stock", "share of the limit"]
    print_table([heading, *(corner.cells() for corner in sorted(corners, key=lambda corner: corner.share_of_limit))])


if __name__ == "__main__":
    main()
