"""Quantised checkpoints: how good ours are, how quickly they open, and a Q4_K_M file beside llama.cpp."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import exports
import torch
from command_line import run_parts
from contenders import OnEngine, Work
from divergence import float32_log_probs, kl_divergence
from inputs import LARGER_MODEL, SMALL_MODEL, TEXT
from peers import LlamaCpp
from tables import print_table, ratio
from timing import seconds_of
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from worker import Worker, check_same_model, close_all, speedup

import graphswitch as gs

_OPEN_SCRIPT = """
import json, sys, time
import memory, transformers
import graphswitch as gs

checkpoint, tiny_checkpoint, model_name = sys.argv[1:]
gs.Engine(tiny_checkpoint, mode="replay").generate([[5, 6]], gs.SamplingParams(2))  # imports all that is needed
tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
open("/proc/self/clear_refs", "w").write("5")  # resets the peak
before, start = memory.resident(), time.perf_counter()
engine = gs.Engine(checkpoint, tokenizer, mode="replay")
engine.generate([[5, 6]], gs.SamplingParams(1))
print(json.dumps([time.perf_counter() - start, memory.peak() - before]))
"""


def _gguf(model: str) -> str:
    return exports.required_gguf(model, "Q4_K_M")


def _quantized_folder(model: str) -> Path:
    return exports.folder_of(model) / "quantized"


def _label(model: str, name: str) -> str:
    size = model.split("-")[1]
    return f"{size}: {name}"


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else sum(file.stat().st_size for file in path.glob("*.safetensors"))


def quality(_: int) -> None:
    """On this project's licence, which is unlike the text that the model samples."""
    threads = torch.get_num_threads()
    rows = [["at 4 bits", "MB", "KL", "over plain rounding's", "seconds to make"]]
    for model in (SMALL_MODEL, LARGER_MODEL):
        ids = AutoTokenizer.from_pretrained(model)(TEXT * 2)["input_ids"][:1024]
        expected = float32_log_probs(AutoModelForCausalLM.from_pretrained(model), ids)
        folder, gguf = _quantized_folder(model), _gguf(model)
        command = [sys.executable, "-m", "graphswitch", "quantize", "--model", model, "--overwrite", "--output"]
        seconds = seconds_of(partial(subprocess.run, [*command, str(folder)], check=True, stderr=subprocess.DEVNULL))
        plain = OnEngine(model, threads, quantize="int4")
        contenders: dict[str, tuple[Any, int, str]] = {
            "plain rounding": (plain, plain.weight_bytes(), ""),
            "graphswitch quantize": (OnEngine(str(folder), threads), _size(folder), f"{seconds:.0f}"),
            "llama.cpp's Q4_K_M": (LlamaCpp(gguf, threads, flash_attention=False), _size(Path(gguf)), ""),
        }
        divergences = {}
        for name, (contender, size, seconds_to_make) in contenders.items():
            own = divergences[name] = kl_divergence(expected, contender.all_logits(ids))
            over_plain = own / divergences["plain rounding"]
            rows.append([_label(model, name), f"{size / 1e6:.1f}", f"{own:.3f}", f"{over_plain:.2f}", seconds_to_make])
    print_table(rows)


def opening(rounds: int) -> None:
    """To the first token, each in a fresh process, after `quality` has made the folders."""
    rows = [["", "seconds", "over 16 bits", "peak memory over the file"]]
    with tempfile.TemporaryDirectory(dir=exports.BUILD) as scratch:
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = AutoConfig.for_model("llama", vocab_size=64, **sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(scratch)
        tiny_quantized = gs.quantize(scratch, Path(scratch, "quantized"), progress=False).path
        for model in (SMALL_MODEL, LARGER_MODEL):
            plain = Path(scratch, model)
            AutoModelForCausalLM.from_pretrained(model).save_pretrained(plain)
            files = {"16 bits": plain, "our folder": _quantized_folder(model), "Q4_K_M": Path(_gguf(model))}
            seconds: dict[str, list[float]] = {name: [] for name in files}
            peaks: dict[str, list[int]] = {name: [] for name in files}
            for _, name in product(range(rounds), files):
                tiny = scratch if name == "16 bits" else tiny_quantized
                command = [sys.executable, "-c", _OPEN_SCRIPT, str(files[name]), str(tiny), model]
                took, peak = json.loads(subprocess.check_output(command, cwd=Path(__file__).parent))
                seconds[name].append(took)
                peaks[name].append(peak)
            for name, path in files.items():
                over_16_bits = ratio(seconds[name], seconds["16 bits"])
                over_the_file = median(peaks[name]) / _size(path)
                rows.append([_label(model, name), f"{median(seconds[name]):.2f}", over_16_bits, f"{over_the_file:.2f}"])
    print_table(rows)


def speed(rounds: int) -> None:
    """Only the 1B shape has widths that divide by 256. Most of the others' matrices are Q5_0 and Q8_0."""
    _beside_llama_cpp([(model, "Q4_K_M") for model in ("random-1b", LARGER_MODEL, SMALL_MODEL)], rounds)


def types(rounds: int) -> None:
    """The smaller types of GGUF."""
    _beside_llama_cpp([("random-1b", kind) for kind in ("IQ4_XS", "IQ4_NL", "Q3_K_M", "Q2_K")], rounds)


def mxfp4(rounds: int) -> None:
    """As in gpt-oss's own file, the experts are in MXFP4 and the rest in Q8_0."""
    _beside_llama_cpp([("random-gpt-oss", "MXFP4_MOE")], rounds)


def _beside_llama_cpp(files: list[tuple[str, str]], rounds: int) -> None:
    ids = AutoTokenizer.from_pretrained(SMALL_MODEL)(TEXT)["input_ids"]
    threads = torch.get_num_threads()
    works = {"decode": Work(ids[:32], 48), "prefill": Work(ids[:512], 1)}
    rows = [["the same file", *(f"{work} over llama.cpp" for work in works)]]
    for model, kind in files:
        path = exports.required_gguf(model, kind)
        workers = {"graphswitch": Worker(partial(OnEngine, path, threads))}
        workers |= {f"flash {on}": Worker(partial(LlamaCpp, path, threads, on)) for on in (True, False)}
        check_same_model(workers, ids[:32], tolerance=0.5)
        rows.append([f"{model}, {kind}", *(speedup(list(workers.values()), work, rounds) for work in works.values())])
        close_all(workers.values())
    print_table(rows)


if __name__ == "__main__":
    run_parts(__doc__, quality, opening, speed, types, mxfp4)
