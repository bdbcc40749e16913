"""Every feature through every interface, beside stock and this machine's limits, with the widest gap first."""

import os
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
from tables import print_table
from timing import interleave, let_threads_settle, seconds_of

from graphswitch.models.borrowing import load
from graphswitch.models.inspection.adapters import unwrapped
from graphswitch.ops.runtime.scope import Quantisation

_MAX_SECONDS_FOR_STOCK = 2.5  # at the limit, since stock may take ten times that
IMPORT = "importing transformers' Llama"


class Figure(NamedTuple):
    share_of_limit: float
    over_stock: float | None

    def __str__(self) -> str:
        return f"{self.share_of_limit:.0%}" + ("" if self.over_stock is None else f"; {self.over_stock:.1f}")


class Corner(NamedTuple):
    feature: str
    work: Work
    figures: dict[str, Figure]  # by interface

    def worst_share(self) -> float:
        return min((figure.share_of_limit for figure in self.figures.values()), default=1)

    def cells(self) -> list[str]:
        size = f"{self.work.rows} x {len(self.work.prompt):,} + {self.work.new_tokens}"
        return [self.feature, size, *(str(self.figures.get(name, "")) for name in INTERFACES)]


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
        patches, sizes = tower.embeddings.num_patches, tower.config
        for_a_patch = tower.num_parameters() + 2 * patches * sizes.hidden_size * sizes.num_hidden_layers
        seconds += 2 * work.rows * patches * for_a_patch / flops
    return seconds + (work.new_tokens - 1) * step(work.rows * feature.beams, 1, prompt + work.new_tokens / 2, 1)


def corners_of(feature: Feature, wanted: Collection[str], limits: Limits, rounds: int) -> Iterator[Corner]:
    def timed(run: Any, *arguments: Any) -> float:
        let_threads_settle()
        return seconds_of(partial(run, *arguments))

    model = loaded(feature)
    bandwidth, flops = limits.bytes_a_second(), max(limits.flops() for _ in range(3))
    with ways_to_run(feature, model, wanted) as ways:
        for work in feature.works:
            least = least_seconds(feature, model, work, bandwidth, flops)
            is_left_out = {COMMAND: work is not feature.works[-1], STOCK: least > _MAX_SECONDS_FOR_STOCK}
            names = [name for name in ways if not is_left_out.get(name)]
            for name in set(names) - {COMMAND}:
                is_ours = name != STOCK  # so it has steps to capture, and a copy to draft with
                for _ in range(3 if is_ours and work.rows == 1 else 1):
                    ways[name](Work(work.prompt[:8], work.new_tokens if is_ours else 1, rows=work.rows))
            runs = {name: partial(timed, ways[name], work) for name in names}
            times = interleave(runs | ({IMPORT: partial(timed, import_llama)} if COMMAND in runs else {}), rounds)
            seconds, figures = {name: median(each) for name, each in times.items()}, {}
            for name in set(names) - {STOCK}:
                start = seconds[IMPORT] if name == COMMAND else 0
                over_stock = (start + seconds[STOCK]) / seconds[name] if STOCK in seconds else None
                figures[name] = Figure((start + least) / seconds[name], over_stock)
            yield Corner(feature.name, work, figures)


def main() -> None:
    parser = new_parser(__doc__)
    add_threads(parser)
    parser.add_argument("--features", nargs="+", metavar="WORDS", help="those whose names have these words")
    parser.add_argument("--through", nargs="+", choices=(STOCK, *INTERFACES), default=(STOCK, *INTERFACES))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    hf.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        limits = Limits(options.threads, Path(folder))
    corners: list[Corner] = []
    for feature in FEATURES:
        if not options.features or any(words in feature.name for words in options.features):
            for corner in corners_of(feature, options.through, limits, options.rounds):
                print(*corner.cells(), sep="; ", file=sys.stderr)
                corners.append(corner)
    print("The share of the limit, and then the speed over stock's")
    heading = ["feature", "rows x tokens in + out", *INTERFACES]
    print_table([heading, *(corner.cells() for corner in sorted(corners, key=Corner.worst_share))])


if __name__ == "__main__":
    main()
