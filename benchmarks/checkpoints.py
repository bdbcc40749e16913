"""Quantised checkpoints: how good ours are, how quickly they open, and a Q4_K_M file beside llama.cpp."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import exports
import torch
from contenders import OnEngine, Work
from peers import LlamaCpp
from tables import print_table, ratio
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from turns import LARGER, SMALL, TEXT, lead, run_parts
from worker import Worker, check_same_model

import graphswitch as gs

_OPENING = """
import json, sys, time
import memory, transformers
import graphswitch as gs

gs.Engine(sys.argv[2], mode="replay").generate([[5, 6]], gs.SamplingParams(2))  # which imports all that is needed
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[3])
open("/proc/self/clear_refs", "w").write("5")
before, start = memory.resident(), time.perf_counter()
engine = gs.Engine(sys.argv[1], tokenizer, mode="replay")
engine.generate([[5, 6]], gs.SamplingParams(1))
print(json.dumps([time.perf_counter() - start, memory.peak() - before]))
"""


def _gguf(model: str, kind: str = "Q4_K_M") -> str:
    if (path := exports.for_llama_cpp(model, kind)) is None:
        raise SystemExit("llama.cpp is missing; `make bench` installs it")
    return path


def _folder(model: str) -> Path:
    return exports.BUILD / "exports" / model.replace("/", "--") / "quantized"


def quality(_: int) -> None:
    """On this project's licence, which is unlike the text that the model samples."""
    rows = [["at 4 bits", "MB", "KL", "over plain rounding's", "seconds to make"]]
    for model in (SMALL, LARGER):
        ids, threads = AutoTokenizer.from_pretrained(model)(TEXT * 2)["input_ids"][:1024], torch.get_num_threads()
        with torch.no_grad():
            truth = AutoModelForCausalLM.from_pretrained(model).float()(torch.tensor([ids])).logits[0].log_softmax(1)
        start = time.perf_counter()
        command = sys.executable, "-m", "graphswitch", "quantize", "--model", model, "--overwrite", "--output"
        subprocess.run([*command, str(_folder(model))], check=True, stderr=subprocess.DEVNULL)
        seconds, plain = time.perf_counter() - start, OnEngine(model, threads, quantize="int4")
        contenders: dict[str, tuple[Any, int, str]] = {
            "plain rounding": (plain, plain.weight_bytes(), ""),
            "graphswitch quantize": (OnEngine(str(_folder(model)), threads), _size(_folder(model)), f"{seconds:.0f}"),
            "llama.cpp's Q4_K_M": (LlamaCpp(_gguf(model), threads, False), _size(Path(_gguf(model))), ""),
        }
        divergences = []
        for name, (contender, size, took) in contenders.items():
            logits = torch.from_numpy(contender.all_logits(ids))
            divergences.append(own := float((truth.exp() * (truth - logits.log_softmax(1))).sum(1).mean()))
            label = f"{model.split('-')[1]}: {name}"
            rows.append([label, f"{size / 1e6:.1f}", f"{own:.3f}", f"{own / divergences[0]:.2f}", took])
    print_table(rows)


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else sum(file.stat().st_size for file in path.glob("*.safetensors"))


def opening(rounds: int) -> None:
    """To the first token, each in a fresh process, after `quality` has made the folders."""
    rows = [["", "seconds", "over 16 bits", "peak memory over the file"]]
    with tempfile.TemporaryDirectory(dir=exports.BUILD) as scratch:
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = AutoConfig.for_model("llama", vocab_size=64, **sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(scratch)
        first = gs.quantize(scratch, Path(scratch, "quantized"), progress=False).path
        for model in (SMALL, LARGER):
            plain = Path(scratch, model)
            AutoModelForCausalLM.from_pretrained(model).save_pretrained(plain)
            files = {"16 bits": plain, "our folder": _folder(model), "Q4_K_M": Path(_gguf(model))}
            runs: dict[str, list[list[float]]] = {name: [] for name in files}
            for _, name in product(range(rounds), files):
                words = [sys.executable, "-c", _OPENING, files[name], scratch if name == "16 bits" else first, model]
                runs[name].append(json.loads(subprocess.check_output([*map(str, words)], cwd=Path(__file__).parent)))
            for name, path in files.items():
                own, plain_ones = ([run[0] for run in runs[each]] for each in (name, "16 bits"))
                share = median(run[1] for run in runs[name]) / _size(path)
                figures = f"{median(own):.2f}", ratio(own, plain_ones), f"{share:.2f}"
                rows.append([f"{model.split('-')[1]}: {name}", *figures])
    print_table(rows)


def speed(rounds: int) -> None:
    """Only the 1B shape has widths that divide by 256. Most of the others' matrices are Q5_0 and Q8_0."""
    ids, threads = AutoTokenizer.from_pretrained(SMALL)(TEXT)["input_ids"], torch.get_num_threads()
    works = {"decode": Work(ids[:32], 48), "prefill": Work(ids[:512], 1)}
    rows = [["the same Q4_K_M file", *(f"{work} over llama.cpp" for work in works)]]
    for model in ("random-1b", LARGER, SMALL):
        workers = {"graphswitch": Worker(partial(OnEngine, _gguf(model), threads))}
        workers |= {f"flash {on}": Worker(partial(LlamaCpp, _gguf(model), threads, on)) for on in (True, False)}
        check_same_model(workers, ids[:32], tolerance=0.5)
        rows.append([model, *(lead(list(workers.values()), work, rounds) for work in works.values())])
        for worker in workers.values():
            worker.close()
    print_table(rows)


if __name__ == "__main__":
    run_parts(__doc__, quality, opening, speed)
