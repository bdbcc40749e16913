"""Loads the model that a name or a folder holds."""

import json
import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from transformers import (
    CONFIG_NAME,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    PreTrainedConfig,
)

from graphswitch.choices import check_dtype
from graphswitch.eager.cuda.probe import problem_with
from graphswitch.models import internals
from graphswitch.models.multimodal import Multimodal
from graphswitch.models.registry import DESCRIPTIONS
from graphswitch.models.telechat2 import ARCHITECTURES

from .telechat2 import TeleChat2ForCausalLM

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


class Location(NamedTuple):
    """What a name stands for. For an adapter, `base` and `config` are those of the model that it goes on."""

    base: str | os.PathLike[str]
    has_adapter: bool
    config: dict[str, Any]


def chosen_device(name: str | torch.device | None) -> str:
    """By default, the GPU if there is one and our kernels run on it."""
    if name is None:
        return "cuda" if torch.cuda.is_available() and _is_usable(problem_with(torch.device("cuda"))) else "cpu"
    known = ["cpu", *(["cuda"] * torch.cuda.is_available()), *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if str(name) not in known:
        raise ValueError(f"there is no device {str(name)!r} here; use one of {', '.join(known)}")
    return str(name)


@cache
def _is_usable(problem: str | None) -> bool:
    """Warns once of each problem."""
    if problem is not None:
        warnings.warn(f"running on the CPU and not the GPU, because {problem}", RuntimeWarning, stacklevel=4)
    return problem is None


def chosen_dtype(name: str | torch.dtype | None) -> torch.dtype | None:
    check_dtype(name)
    return None if name is None else getattr(torch, str(name).removeprefix("torch."))


def gguf_file(name: str | os.PathLike[str]) -> Path | None:
    """The GGUF file that a path or OWNER/REPO/FILE.gguf names, downloaded if need be. None for any other name."""
    if not str(name).lower().endswith(".gguf") or Path(name).is_dir():
        return None
    *repository, file = str(name).split("/", 2)
    if Path(name).is_file():
        return Path(name)
    if len(repository) < 2 or str(name).startswith((".", "/", "~")) or Path(repository[0]).is_dir():
        raise ValueError("there is no such file")
    return Path(internals.cached_file("/".join(repository), file) or "")


def method_of(config: dict[str, Any]) -> str | None:
    """The method by which a checkpoint is quantised, or None."""
    method: str | None = (config.get("quantization_config") or {}).get("quant_method")
    return method


def base_of(name: str | os.PathLike[str]) -> tuple[str | os.PathLike[str], bool]:
    """Where `from_pretrained` finds the weights, and whether the name has an adapter to go on them."""
    with loading(name):
        if gguf_file(name) is not None:
            return name, False
        if str(name).startswith((".", "/", "~")) and not Path(name).exists():
            raise ValueError("there is no such folder")
        if (file := internals.find_adapter_config_file(str(name))) is None:
            return name, False
        if find_spec("peft") is None:
            raise ValueError("it has an adapter, which needs PEFT; pip install 'graphswitch[lora]'")
        if Path(name, CONFIG_NAME).is_file():
            return name, True
        if not (base := json.loads(Path(file).read_bytes()).get("base_model_name_or_path")):
            raise ValueError("it has only an adapter, whose config names no base model")
        return base, True


def read_config(name: str | os.PathLike[str]) -> dict[str, Any]:
    return locate(name).config


def locate(name: str | os.PathLike[str]) -> Location:
    base, has_adapter = base_of(name)
    with loading(name if base == name else f"{base}, the base of the adapter {name}"):
        if (path := gguf_file(base)) is not None:
            from .gguf.checkpoint import GgufCheckpoint

            config = GgufCheckpoint(path).config | {"quantization_config": {"quant_method": "gguf"}}
        elif not (config := PreTrainedConfig.get_config_dict(base)[0]):
            raise ValueError("it has no config.json")
    return Location(base, has_adapter, config)


def load_model(name: str | os.PathLike[str], dtype: torch.dtype | None = None) -> Any:
    """Raises ValueError if there is none to be had, or weights are missing. No code from the checkpoint is run."""
    base, has_adapter, config = locate(name)
    is_ours = is_telechat(config)
    if method_of(config) == "gguf":
        raise ValueError(f"{name} is a GGUF file, which only the engine, generate, chat and serve can open")
    with loading(name), _without_adapter(base) if has_adapter and base == name else nullcontext(base) as weights:
        kind: Any = TeleChat2ForCausalLM if is_ours else auto_class(config)
        model, found = kind.from_pretrained(
            weights, dtype=dtype or "auto", trust_remote_code=False, output_loading_info=True, **attention_for(config)
        )
        check_keys(found["missing_keys"], found["unexpected_keys"] if is_ours else ())
        if has_adapter:
            found = model.load_adapter(str(name))
            check_keys(getattr(found, "missing_keys", ()), getattr(found, "unexpected_keys", ()))
        return model.eval()


def attention_for(config: dict[str, Any]) -> dict[str, str]:
    """Older transformers would give Gemma 2 an attention that leaves its cap out."""
    return {"attn_implementation": "eager"} if config.get("model_type") == "gemma2" else {}


def auto_class(config: dict[str, Any]) -> Any:
    """A causal model, unless the checkpoint is of an encoder and a decoder, or takes images that we can give it."""
    kind = config.get("model_type")
    if config.get("is_encoder_decoder") and kind in internals.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        return AutoModelForSeq2SeqLM
    is_multimodal = kind in internals.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    is_causal = kind in internals.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    sees = any(issubclass(DESCRIPTIONS.get(name, object), Multimodal) for name in config.get("architectures") or ())
    return AutoModelForImageTextToText if is_multimodal and (sees or not is_causal) else AutoModelForCausalLM


@contextmanager
def _without_adapter(folder: str | os.PathLike[str]) -> Iterator[str]:
    """A folder of links to all but the adapter's config, which would stop transformers reporting missing weights."""
    with TemporaryDirectory() as links:
        for file in Path(folder).resolve().iterdir():
            if file.name != "adapter_config.json":
                Path(links, file.name).symlink_to(file)
        yield links


def is_telechat(config: dict[str, Any]) -> bool:
    return config.get("model_type") == "telechat" or bool(set(config.get("architectures") or ()) & {*ARCHITECTURES})


def check_keys(missing: Collection[str], extra: Collection[str]) -> None:
    if missing:
        raise ValueError(f"it lacks {len(missing):,} weights, such as {min(missing)}")
    if extra:
        raise ValueError(f"its config has no place for {len(extra):,} weights, such as {min(extra)}")


@contextmanager
def loading(name: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client, the parsers and safetensors each have errors of their own
        is_name_sound = Path(name).exists() or isinstance(error, internals.UnknownTransformers)
        advice = "" if is_name_sound else "; give a Hugging Face name or a folder that holds one"
        raise ValueError(f"cannot load the model {str(name)!r}{advice} ({_cause(error)})") from error


def load_tokenizer(name: str | os.PathLike[str]) -> Any:
    """None for a folder without one. An adapter that has none takes its base's."""
    if Path(name).is_dir() and not any(Path(name, file).exists() for file in _TOKENIZER_FILES):
        return None if (base := base_of(name)[0]) == name else load_tokenizer(base)
    try:
        if (path := gguf_file(name)) is not None:
            from .gguf.tokenizer import load_gguf_tokenizer

            return load_gguf_tokenizer(path)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"cannot load the tokenizer of {str(name)!r} ({_cause(error)})") from error
    # Without its vocabulary file, transformers makes one of special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
