"""`gs.quantize`."""

import os
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from graphswitch.checkpoints.loading import is_telechat, load_model, load_tokenizer, locate, method_of
from graphswitch.checkpoints.revisions import resolved
from graphswitch.engine import checks
from graphswitch.engine.engine import Engine
from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.architectures.multimodal import multimodal_description
from graphswitch.models.inspection.registry import read_model
from graphswitch.models.unsupported import Unsupported
from graphswitch.switch import scopes

from . import destination, folder, text
from .divergence import mean_divergence
from .gptq import quantise_matrix
from .layers import Calibration, chosen_weights


class Quantized(NamedTuple):
    """What `gs.quantize` has written.

    Attributes:
        size, original_size: of the weights, in bytes.
        divergence: the mean KL divergence from the original, in nats, on `tokens` that it was not calibrated on.
    """

    path: Path
    size: int
    original_size: int
    divergence: float
    tokens: int


def quantize(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    bits: int = 4,
    calibration: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Quantized:
    """Round a model's weights with error feedback, and save it in the compressed-tensors format.

    Args:
        model: a Hugging Face name or a folder.
        output: the new folder. It appears only when it is whole.
        bits: 4 or 8. The embedding and the output layer get 8 in either case.
        calibration: text like that which the model will see. By default, the model samples its own.
        overwrite: replace a model that this function wrote into `output`. Other files there are kept.
        progress: show progress bars.
        revision, subfolder: as for `gs.Engine`.
    """
    if not isinstance(model, str | os.PathLike) or not isinstance(calibration, str | None):
        raise TypeError("gs.quantize takes a model's name or folder, and calibration text as a string")
    if type(bits) is not int or bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, but is {bits!r}")
    if calibration is not None and len(calibration) > text.MAX_CHARACTERS:
        raise ValueError(f"the calibration text has over {text.MAX_CHARACTERS:,} characters; give a part of it")
    model, path = resolved(model, revision, subfolder), Path(output).expanduser().resolve()
    destination.check_output(path, Path(model), checks.flag("overwrite", overwrite))
    no_outer_scope = scopes.opened(scopes.Options("stock"), None)  # its `quantize` would change the original
    with (
        no_outer_scope,
        outside_inference_mode(),
        torch.no_grad(),
        destination.staging(path, Path(model), overwrite) as staged,
    ):
        original, tokenizer = _load(model), load_tokenizer(model)
        held_out = _write(staged, original, tokenizer, bits, calibration, checks.flag("progress", progress))
        if multimodal_description(original) is not None:
            transformers.AutoProcessor.from_pretrained(model, trust_remote_code=False).save_pretrained(staged)
        divergence = mean_divergence(original, staged, held_out)
        size = sum(file.stat().st_size for file in staged.glob("*.safetensors"))
    original_size = sum(weight.nbytes for weight in original.parameters())
    return Quantized(path, size, original_size, divergence, tokens=held_out[:, 1:].numel())


def _load(name: str | os.PathLike[str]) -> Any:
    _, has_adapter, config = locate(name)
    if (method := method_of(config)) is not None:
        raise ValueError(f"{name} is quantised already, by {method}; start from the original")
    if has_adapter or is_telechat(config):
        raise ValueError(f"{name} has an adapter, or is not one of transformers' own models; merge any adapter first")
    return load_model(name)


def _write(to: Path, model: Any, tokenizer: Any, bits: int, calibration: str | None, progress: bool) -> Tensor:
    """Quantise the model into the folder `to`. Returns the held-out rows of token ids."""
    try:
        decoder = read_model(model)
    except Unsupported as unsupported:
        raise ValueError(
            f"only a model that runs on the built-in decoder can be quantised, and {unsupported}"
        ) from None
    layer_names, table_names = chosen_weights(model, decoder)
    _check_storable(model, layer_names)
    length = min(text.LENGTH, decoder.context or text.LENGTH)
    if calibration is None:
        with Engine(model, tokenizer, mode="replay", prefix_cache=False) as engine:
            rows, held_out = text.split(text.sampled_rows(engine, decoder.vocab, length, progress))
    else:
        rows, held_out = text.split(text.rows_of(calibration, tokenizer, length))
    layers = Calibration(model, layer_names, bits).run(rows, progress)
    quantise_table = cache(partial(quantise_matrix, bits=8))  # tied weights are quantised once
    tables = {name: quantise_table(model.get_parameter(name)) for name in table_names}
    if tokenizer is not None:
        tokenizer.save_pretrained(to)
    folder.save(to, model, layers, tables)
    return held_out


def _check_storable(model: Any, names: list[str]) -> None:
    """The format has a place only for a linear layer's weight."""
    stored = folder.by_stored_key(model, {name: model.get_parameter(name).to("meta") for name in names})
    if any(weight.ndim != 2 for weight in stored.values()):
        raise ValueError("compressed-tensors has no place for experts that are stored as one tensor; use --quantize")
    owners = (model.get_submodule(name.removesuffix(".weight")) for name in names if name.endswith(".weight"))
    if not names or not all(isinstance(owner, torch.nn.Linear) for owner in owners):
        raise ValueError(
            "it has no Linear layers whose inputs divide by 32, as compressed-tensors needs; use --quantize"
        )
