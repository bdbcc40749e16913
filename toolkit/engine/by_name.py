"""Opens an engine's model, or its draft model, from a name or a folder."""

from pathlib import Path
from typing import Any

import torch
import transformers

from graphswitch.checkpoints.loading import copied_out_of_files, load_model, load_tokenizer, method_of, read_config
from graphswitch.checkpoints.shard import is_read_by_us, load_shard
from graphswitch.models import internals
from graphswitch.models.architectures.multimodal import Multimodal
from graphswitch.models.foreign import FOREIGN, ForeignModel, LoadedForeign
from graphswitch.models.inspection.registry import DESCRIPTIONS, read_model
from graphswitch.models.loaded import LoadedModel
from graphswitch.models.protocol import Model, ModelSpec
from graphswitch.models.quantised.quantising import with_cache
from graphswitch.models.sharding import Place
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops.runtime.scope import Quantisation
from graphswitch.switch.telechat2 import TeleChat2ForCausalLM
from graphswitch.switch.ways import model_for_engine

_MIN_SHARED_VOCABULARY = 0.9


def open_model(
    name: Any, device: str, dtype: torch.dtype | None, place: Place | None, quantisation: Quantisation
) -> tuple[Any, Model]:
    """The object that was loaded, and the model for the core, whose weights are not quantised yet. Raises Unsupported.

    An architecture that is registered from another framework beats transformers'.
    """
    config = read_config(name)
    shard = place if place is not None and place.ranks > 1 else None
    foreign = next((FOREIGN[each] for each in config.get("architectures") or [] if each in FOREIGN), None)
    if foreign is not None and Path(name).is_dir():
        if shard is not None:
            raise ValueError("a model in another framework cannot be split; use tensor_parallel=1")
        loaded = foreign.load(Path(name), config)
        return loaded, foreign_model(loaded, quantisation, is_borrowed=False)
    _check_architecture(config, is_split=shard is not None)
    if shard is not None or is_read_by_us(config):
        module, decoder = load_shard(name, shard, device, dtype)
        return module, LoadedModel(with_cache(decoder, quantisation.cache))
    is_copied = quantisation.weights is not None or device != "cpu"  # so the files may be mapped meanwhile
    try:
        module = load_model(name, dtype, may_map=is_copied, telechat=TeleChat2ForCausalLM).to(device)
    except ValueError as error:
        if (method := method_of(config)) is None:
            raise
        raise ValueError(f"graphswitch has no kernels for checkpoints quantised by {method}, and {error}") from error
    return module, model_for_engine(
        on_decoder=lambda: LoadedModel(with_cache(read_model(module), quantisation.cache)),
        module=lambda: copied_out_of_files(module),
        quantisation=quantisation,
        is_borrowed=False,
    )


def open_drafter(name: Any, target: ModelSpec, tokenizer: Any) -> LoadedModel:
    """In the target's dtype and on its device. Raises Unsupported."""
    if is_read_by_us(read_config(name)):
        _, decoder = load_shard(name, None, str(target.device), target.dtype)
    else:
        decoder = read_model(load_model(name, target.dtype).to(target.device))
    if tokenizer is not None and (own := load_tokenizer(name)) is not None:
        vocabulary = tokenizer.get_vocab()
        shared = sum(vocabulary.get(token) == id_ for token, id_ in own.get_vocab().items())
        if shared < _MIN_SHARED_VOCABULARY * len(own):
            raise ValueError(f"the draft model {str(name)!r} has another vocabulary; use one of the model's family")
    return LoadedModel(decoder)


def foreign_model(model: ForeignModel, quantisation: Quantisation, is_borrowed: bool) -> LoadedForeign:
    loaded = LoadedForeign(model, is_borrowed)
    if quantisation.cache is not None:
        raise Unsupported("quantize_cache cannot be applied to a model that runs its own code; leave it out")
    if quantisation.weights is not None:
        raise ValueError("quantize cannot be applied to a model in another framework")
    return loaded


def _check_architecture(config: dict[str, Any], is_split: bool) -> None:
    named, has_own_code = config.get("architectures") or [], "auto_map" in config
    # transformers picks the class by the model's type, unless the checkpoint brings its own.
    by_type = None if has_own_code else internals.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.get("model_type"))
    if named and not any(each in DESCRIPTIONS for each in (*named, by_type)):
        names = " and ".join(map(str, named))
        if is_split:
            raise ValueError(f"{names} cannot be split over ranks, since it is not a built-in architecture")
        if has_own_code and not any(hasattr(transformers, str(each)) for each in named):
            raise ValueError(
                f"{names} is not a supported architecture by name, since no checkpoint's code is run; load it"
            )
    if is_split and any(issubclass(DESCRIPTIONS.get(each, object), Multimodal) for each in named):
        raise ValueError("a multimodal model cannot be split over ranks yet; use tensor_parallel=1")
