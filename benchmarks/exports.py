"""A model in each peer's format. The files are kept under build/, since making them takes minutes."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from shutil import rmtree
from typing import Any

import torch
import transformers as hf
from inputs import SMALL_MODEL

BUILD = Path(__file__).parents[1] / "build"
OPENVINO_PYTHON = BUILD / "openvino/bin/python"
LLAMA_SERVER = BUILD / "llama_server/objects/bin/llama-server"
IK_LLAMA_SERVER = BUILD / "ik_llama/objects/bin/llama-server"


def _llama(**sizes: Any) -> Any:
    """The layers of Llama 3.2, with SmolLM2's tied vocabulary and context of 8,192 tokens."""
    return hf.AutoConfig.from_pretrained(
        SMALL_MODEL, intermediate_size=8192, num_key_value_heads=8, initializer_range=0.01, **sizes
    )


def _shallow(**sizes: Any) -> Any:
    """Eight of SmolLM2-135M's layers."""
    return hf.AutoConfig.from_pretrained(SMALL_MODEL, num_hidden_layers=8, **sizes)


RANDOM: dict[str, Callable[[], Any]] = {
    "random-long": partial(_shallow, max_position_embeddings=32_768),
    "random-wide": partial(_shallow, vocab_size=262_144),
    "random-1b": partial(_llama, hidden_size=2048, num_hidden_layers=16, num_attention_heads=32, head_dim=64),
    "random-3b": partial(_llama, hidden_size=3072, num_hidden_layers=28, num_attention_heads=24, head_dim=128),
    "random-gpt-oss": partial(  # four layers of gpt-oss-20b, with half of their experts
        hf.AutoConfig.for_model,
        "gpt_oss",
        num_hidden_layers=4,
        num_local_experts=16,
        vocab_size=49_152,
        initializer_range=0.005,
    ),
    "random-qwen3.5-0.8b": partial(
        hf.AutoConfig.for_model,
        "qwen3_5_text",
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    "random-lfm2-350m": partial(
        hf.AutoConfig.for_model,
        "lfm2",
        hidden_size=1024,
        intermediate_size=6656,
        num_hidden_layers=16,
        num_attention_heads=16,
        full_attn_idxs=[2, 5, 8, 10, 12, 14],
    ),
    "random-gemma4-e2b": partial(
        hf.AutoConfig.for_model,
        "gemma4_text",
        hidden_size=1536,
        intermediate_size=6144,
        num_hidden_layers=35,
        num_key_value_heads=1,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
        final_logit_softcapping=30.0,
    ),
}
"""What makes the config of each model with random weights."""
_made_in_this_run: set[Path] = set()

# These switch off OpenVINO's telemetry. Its releases read one or the other.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["CI"] = "true"


def checkpoint(name: str) -> str:
    """What to give `from_pretrained`. A `RANDOM` model is saved with random weights of a real shape."""

    def make(folder: Path) -> None:
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_config(RANDOM[name](), dtype=torch.bfloat16)
        # Gemma 4 leaves the scale of attention to its norms. With ones there, any rounding changes the logits by half.
        if model.config.model_type == "gemma4_text":
            for layer in model.model.layers:
                layer.self_attn.q_norm.weight.data *= layer.self_attn.head_dim**-0.5
        model.save_pretrained(folder)
        hf.AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(folder)

    return _cached(name, "transformers", make) if name in RANDOM else name


def for_llama_cpp(name: str, kind: str = "BF16") -> str | None:
    """A GGUF file, which ik_llama.cpp reads too. None if llama.cpp is not installed."""
    if not (find_spec("llama_cpp") and find_spec("gguf")):
        return None
    from gguf_export import convert, export

    def make(path: Path) -> None:
        model = hf.AutoModelForCausalLM.from_pretrained(checkpoint(name), dtype=torch.bfloat16)
        has_its_tokenizer = "SmolLM2" in name or name in RANDOM
        export(model, path, hf.AutoTokenizer.from_pretrained(SMALL_MODEL) if has_its_tokenizer else None)

    source = _cached(name, "bf16.gguf", make)
    if kind == "BF16":
        return source
    return _cached(name, f"{kind.lower()}.gguf", lambda path: convert(source, path, kind))


def encoder_for_llama_cpp(name: str, kind: str) -> str:
    """By llama.cpp's own converter. `kind` is its name for a floating type."""
    from huggingface_hub import snapshot_download

    def make(path: Path) -> None:
        folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        script = BUILD / "llama_cpp/source/convert_hf_to_gguf.py"
        command = [sys.executable, str(script), folder, "--outtype", kind, "--outfile", str(path)]
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL)

    return _cached(name, f"{kind}.gguf", make)


def random_adapter(name: str, seed: int) -> str:
    """A LoRA adapter of rank 8 on every linear layer, which changes the answers a little."""
    import peft

    def make(folder: Path) -> None:
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=8, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
        peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(name), config).save_pretrained(str(folder))

    return _cached(name, f"adapter{seed}", make)


def required_gguf(name: str, kind: str) -> str:
    if (path := for_llama_cpp(name, kind)) is None:
        raise SystemExit("llama.cpp is missing; `make bench` installs it")
    return path


def for_openvino(name: str, weights: str = "fp16") -> str | None:
    """By its makers' exporter. None if it is not installed."""

    def make(folder: Path) -> None:
        options = "--task", "text-generation-with-past", "--weight-format", weights, "--model", checkpoint(name)
        grouping = ("--group-size", "32", "--ratio", "1") if weights == "int4" else ()
        command = [
            str(OPENVINO_PYTHON.with_name("optimum-cli")),
            "export",
            "openvino",
            *options,
            *grouping,
            str(folder),
        ]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise SystemExit(f"OpenVINO's export failed:\n{done.stderr}")

    return _cached(name, f"openvino-{weights}", make) if OPENVINO_PYTHON.exists() else None


def for_onnx_runtime(name: str, model: Any, is_int8: bool = False) -> str:
    """An encoder, with its attention, norms and activations fused by ONNX Runtime's own optimiser."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    def make(path: Path) -> None:
        ids = torch.ones(2, 9, dtype=torch.int64)
        inputs = {"input_ids": ids, "attention_mask": ids.tril(5)}
        axes = {each: {0: "rows", 1: "tokens"} for each in inputs}
        torch.onnx.export(
            _FirstOutput(model), (*inputs.values(),), path, dynamo=False, input_names=[*inputs], dynamic_axes=axes
        )
        config = model.config
        optimize_model(str(path), "bert", config.num_attention_heads, config.hidden_size).save_model_to_file(str(path))

    source = _cached(name, "float32.onnx", make)
    options = {"DefaultTensorType": 1}  # float32, which the fused ops do not declare
    return _cached(name, "int8.onnx", partial(quantize_dynamic, source, extra_options=options)) if is_int8 else source


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def for_ctranslate2(name: str) -> str:
    from ctranslate2.converters import TransformersConverter

    return _cached(name, "ctranslate2", lambda folder: TransformersConverter(name).convert(str(folder), force=True))


def folder_of(model: str) -> Path:
    return BUILD / "exports" / model.strip("/.").replace("/", "--")


def _cached(model: str, kind: str, make: Callable[[Path], None]) -> str:
    """A folder of the user's may have changed, so its exports are made afresh in each run."""
    path = folder_of(model) / kind
    is_users_folder = model not in RANDOM and Path(model).is_dir()
    if not path.exists() or (is_users_folder and path not in _made_in_this_run):
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".partial")
        make(unfinished)
        rmtree(path, ignore_errors=True)
        unfinished.replace(path)
        _made_in_this_run.add(path)
    return str(path)
