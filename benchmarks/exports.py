"""A model in each peer's format. The files are kept under build/, since making them takes minutes."""

import os
import subprocess
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from shutil import rmtree

import torch
import transformers as hf
from turns import SMALL

BUILD = Path(__file__).parents[1] / "build"
OPENVINO_PYTHON = BUILD / "openvino/bin/python"
RANDOM_3B = "random-3b"

# Its releases read one or the other.
os.environ["OPENVINO_TELEMETRY_OPTOUT"], os.environ["CI"] = "1", "true"


def checkpoint(name: str) -> str:
    """`RANDOM_3B` has the layers of Llama 3.2 3B and the vocabulary of SmolLM2."""

    def make(folder: Path) -> None:
        sizes = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "head_dim": 128}
        config = hf.AutoConfig.from_pretrained(SMALL, num_attention_heads=24, num_key_value_heads=8, **sizes)
        config.initializer_range = 0.01
        torch.manual_seed(0)
        hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        hf.AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)

    return _kept(name, "transformers", make) if name == RANDOM_3B else name


def for_llama_cpp(name: str) -> str | None:
    """None if llama.cpp is not installed."""

    def make(path: Path) -> None:
        from gguf_export import export

        export(hf.AutoModelForCausalLM.from_pretrained(checkpoint(name), dtype=torch.bfloat16), path)

    return _kept(name, "bf16.gguf", make) if find_spec("llama_cpp") and find_spec("gguf") else None


def for_openvino(name: str) -> str | None:
    """With 16-bit weights, by its makers' exporter. None if it is not installed."""

    def make(folder: Path) -> None:
        options = "--task", "text-generation-with-past", "--weight-format", "fp16", "--model", checkpoint(name)
        command = [str(OPENVINO_PYTHON.with_name("optimum-cli")), "export", "openvino", *options, str(folder)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise SystemExit(f"OpenVINO's export failed:\n{done.stderr}")

    return _kept(name, "openvino", make) if OPENVINO_PYTHON.exists() else None


def _kept(model: str, kind: str, make: Callable[[Path], None]) -> str:
    """A folder of the user's may have changed, so its exports are made afresh."""
    path = BUILD / "exports" / model.strip("/.").replace("/", "--") / kind
    if not path.exists() or (model != RANDOM_3B and Path(model).is_dir()):
        path.parent.mkdir(parents=True, exist_ok=True)
        make(unfinished := path.with_suffix(".partial"))
        rmtree(path, ignore_errors=True)
        unfinished.replace(path)
    return str(path)
