"""Loads the model that a name or a folder holds."""

import json
import logging
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import transformers
from transformers import (
    CONFIG_NAME,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
)

from graphswitch.choices import check_dtype
from graphswitch.eager.cuda.probe import problem_with
from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.graphs.memory import release_pages
from graphswitch.models import internals
from graphswitch.models.architectures.multimodal import Multimodal
from graphswitch.models.architectures.telechat2 import ARCHITECTURES
from graphswitch.models.inspection.adapters import check_adapters
from graphswitch.models.inspection.registry import DESCRIPTIONS

from .completeness import check_encoder_keys, check_files, check_keys, without_spare
from .files import TOKENIZER_FILES, adapter_config_file, optional_file, weight_files
from .gguf.parts import is_gguf, part_names
from .side_settings import quantisation_settings
from .stored import open_tensors
from .tasks import other_task
from .telechat2 import TeleChat2ForCausalLM


class Location(NamedTuple):
    """What a name stands for. For an adapter, `base` and `config` are those of the model that it goes on."""

    base: str | os.PathLike[str]
    has_adapter: bool
    config: dict[str, Any]


def chosen_device(name: str | torch.device | None) -> str:
    """By default, the GPU if there is one and our kernels run on it."""
    if name is None:
        return "cuda" if torch.cuda.is_available() and _is_usable(problem_with(torch.device("cuda"))) else "cpu"
    known = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    known += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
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


def gguf_file(name: str | os.PathLike[str], revision: str | None = None) -> Path | None:
    """The GGUF file that a path or OWNER/REPO/FILE.gguf names, downloaded if need be. None for any other name."""
    has_suffix = str(name).lower().endswith(".gguf")
    if Path(name).is_file():
        return Path(name) if has_suffix or is_gguf(Path(name)) else None
    if not has_suffix or Path(name).is_dir():
        return None
    *repository, file = str(name).split("/", 2)
    if len(repository) < 2 or str(name).startswith((".", "/", "~")) or Path(repository[0]).is_dir():
        raise ValueError("there is no such file")
    first, *_ = [internals.cached_file("/".join(repository), part, revision=revision) for part in part_names(file)]
    return Path(first or "")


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
        if (file := adapter_config_file(name)) is None:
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
        elif settings := quantisation_settings(base, config.get("quantization_config")):
            config["quantization_config"] = settings
    return Location(base, has_adapter, config)


def locate_generator(name: str | os.PathLike[str]) -> Location:
    """As `locate`, but raises ValueError unless the checkpoint's files are sound and the model generates text."""
    location = locate(name)
    if method_of(location.config) == "gguf":
        return location
    with loading(name):
        task = other_task(location.base, location.config)
        for folder in {location.base, name}:
            check_files(folder)
    if task is not None:
        raise ValueError(f"{name} does not generate text from text: it is {task}")
    return location


def load_model(
    name: str | os.PathLike[str],
    dtype: torch.dtype | None = None,
    may_map: bool = False,
    telechat: type[TeleChat2ForCausalLM] = TeleChat2ForCausalLM,
) -> Any:
    """Raises ValueError unless the whole checkpoint can be read. No code from the checkpoint is run.

    Args:
        may_map: the weights may stay mapped from their files, so the caller must copy any that it keeps.
        telechat: the class for a TeleChat2 checkpoint. To call such a model, give a subclass that has a `forward`.
    """
    base, has_adapter, config = locate_generator(name)
    if method_of(config) == "gguf":
        raise ValueError(f"{name} is a GGUF file, which only the engine, generate, chat and serve can open")
    with loading(name), _without_adapter(base, has_adapter and base == name) as source:
        model_class = telechat if is_telechat(config) else auto_class(config)
        model, loading_info = _from_pretrained(model_class, source, config, dtype)
        check_keys(loading_info["missing_keys"], without_spare(loading_info["unexpected_keys"], model, config))
        _check_tensors(source, config, loading_info)
        if has_adapter:
            adapter_info = model.load_adapter(str(name))
            check_keys(getattr(adapter_info, "missing_keys", ()), getattr(adapter_info, "unexpected_keys", ()))
            check_adapters(model)
            read_generation_config(model, name)
        model.eval()
        return model if may_map else copied_out_of_files(model)


def load_text_encoder(name: str | os.PathLike[str], dtype: torch.dtype | None = None) -> Any:
    """With the head that it was saved with. Raises ValueError unless all of its layers can be read."""
    base, has_adapter, config = locate(name)
    with loading(name), _without_adapter(base, has_adapter and base == name) as source:
        for folder in {base, name}:
            check_files(folder)
        saved_as = (config.get("architectures") or ["AutoModel"])[0]
        model, loading_info = _from_pretrained(getattr(transformers, saved_as), source, config, dtype)
        check_encoder_keys(loading_info)
        _check_tensors(source, config, loading_info)
        if has_adapter:
            with without_load_report():
                adapter_info = model.load_adapter(str(name))
            check_keys(getattr(adapter_info, "missing_keys", ()), ())  # it may also have a head for another task
        return copied_out_of_files(model.eval())


def _from_pretrained(
    model_class: Any, source: str | os.PathLike[str], config: dict[str, Any], dtype: torch.dtype | None
) -> tuple[Any, dict[str, Any]]:
    """A weight that is missing or has another shape gets random values, so the caller must check the loading info."""
    with without_load_report():
        model, loading_info = model_class.from_pretrained(
            source,
            dtype=dtype or "auto",
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **attention_for(config),
        )
    return model, loading_info


def _check_tensors(source: str | os.PathLike[str], config: dict[str, Any], loading_info: dict[str, Any]) -> None:
    for key, stored_shape, shape in loading_info["mismatched_keys"]:
        raise ValueError(f"{key} has the shape {list(stored_shape)}, but its config gives {list(shape)}")
    if method_of(config) is not None or not weight_files(source):
        return
    # transformers would cast quantised integers to floats, without their scales.
    for key, stored in open_tensors(source).items():
        if key.endswith(".weight") and stored.dtype in (torch.int8, torch.uint8, torch.int32):
            raise ValueError(f"{key} is stored as {stored.dtype}, which its config does not explain")


def copied_out_of_files(model: Any) -> Any:
    """A mapped weight changes if its file is written to, and kills the process if the file is cut short."""
    mapped: defaultdict[torch.UntypedStorage, list[torch.Tensor]] = defaultdict(list)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_cpu and not tensor.untyped_storage().resizable():  # torch can resize only its own memory
            mapped[tensor.untyped_storage()].append(tensor)
    with outside_inference_mode():
        for storage, tensors in mapped.items():
            copy = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).clone().untyped_storage()
            for tensor in tensors:
                tensor.data = tensor.new_empty(0).set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())
            release_pages(storage)  # or else the whole file would count as memory beside its copy
    return model


def read_generation_config(model: Any, name: str | os.PathLike[str]) -> None:
    """If the checkpoint has no generation config, the model keeps its own."""
    if optional_file(name, "generation_config.json") is not None:
        model.generation_config = GenerationConfig.from_pretrained(name)


@contextmanager
def without_load_report() -> Iterator[None]:
    """Our own errors say in one line what transformers' table would."""

    def is_shown(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    logger = logging.getLogger("transformers.modeling_utils")
    try:
        logger.addFilter(is_shown)
        yield
    finally:
        logger.removeFilter(is_shown)


def attention_for(config: dict[str, Any]) -> dict[str, str]:
    """Older transformers would give Gemma 2 an attention that leaves its cap out."""
    return {"attn_implementation": "eager"} if config.get("model_type") == "gemma2" else {}


def auto_class(config: dict[str, Any]) -> Any:
    """The class for a causal model, unless the checkpoint is an encoder-decoder, or takes images that we support."""
    model_type = config.get("model_type")
    if config.get("is_encoder_decoder") and model_type in internals.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        return AutoModelForSeq2SeqLM
    is_multimodal = model_type in internals.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    is_causal = model_type in internals.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    architectures = config.get("architectures") or ()
    supports_images = any(issubclass(DESCRIPTIONS.get(name, object), Multimodal) for name in architectures)
    if is_multimodal and (supports_images or not is_causal):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


@contextmanager
def _without_adapter(folder: str | os.PathLike[str], holds_adapter: bool) -> Iterator[str | os.PathLike[str]]:
    """The folder, or links to all but its adapter's config, which would stop transformers reporting missing weights."""
    if not holds_adapter:
        yield folder
        return
    with TemporaryDirectory() as links:
        for file in Path(folder).resolve().iterdir():
            if file.name != "adapter_config.json":
                Path(links, file.name).symlink_to(file)
        yield links


def is_telechat(config: dict[str, Any]) -> bool:
    architectures = config.get("architectures") or ()
    return config.get("model_type") == "telechat" or any(name in ARCHITECTURES for name in architectures)


@contextmanager
def loading(name: str | os.PathLike[str]) -> Iterator[None]:
    """Turn any error in the block into a ValueError of one line that names the model."""
    try:
        yield
    except Exception as error:  # the hub client, the parsers and safetensors each have errors of their own
        is_name_sound = Path(name).exists() or isinstance(error, internals.UnknownTransformers)
        advice = "" if is_name_sound else "; give a Hugging Face name or a folder that holds one"
        raise ValueError(f"cannot load the model {str(name)!r}{advice} ({_cause(error)})") from error


def load_tokenizer(name: str | os.PathLike[str]) -> Any:
    """None for a model without one. An adapter that has none takes its base's."""
    with loading(name):
        has_none = gguf_file(name) is None and not any(optional_file(name, file) for file in TOKENIZER_FILES)
    if has_none:
        base, _ = base_of(name)
        return None if base == name else load_tokenizer(base)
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
