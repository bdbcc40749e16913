"""Tells embedding models and rerankers from those that generate, and loads them whole through sentence-transformers."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from transformers import PreTrainedModel

from graphswitch.checkpoints.completeness import check_encoder_keys
from graphswitch.checkpoints.identity import refusing_changes
from graphswitch.checkpoints.loading import (
    base_of,
    chosen_device,
    chosen_dtype,
    copied_out_of_files,
    gguf_file,
    loading,
    read_config,
    without_load_report,
)
from graphswitch.checkpoints.tasks import sentence_task


def retrieval_task(name: str | os.PathLike[str]) -> str | None:
    """Either "embeddings" or "reranking", or else None. Raises ValueError for sentence-transformers' other tasks."""
    base = base_of(name)[0]
    with loading(name):
        if gguf_file(base) is not None:
            return None
        task = sentence_task(name) or sentence_task(base)
    if task not in (None, "embeddings", "reranking"):
        raise ValueError(f"{name} gives neither text, embeddings nor ranks: it is made for {task}")
    if task is None:
        config = read_config(name)
        classifies = any(str(each).endswith("ForSequenceClassification") for each in config.get("architectures") or ())
        return "reranking" if classifies and len(config.get("id2label") or ()) == 1 else None
    return task


def load_encoder(class_name: str, name: str, device: str | None, dtype: str | None) -> Any:
    """`class_name` is one of sentence-transformers'."""
    if find_spec("sentence_transformers") is None:
        raise ValueError(f"{name} needs more packages; pip install 'graphswitch[embeddings]'")
    import sentence_transformers

    _, has_adapter = base_of(name)
    with refusing_changes(name), loading(name), without_load_report():
        # With an adapter, transformers does not report the base model's keys.
        collecting: AbstractContextManager[dict[Any, Any]] = (
            nullcontext({}) if has_adapter else _collecting_loading_info()
        )
        with collecting as loading_info:
            model = getattr(sentence_transformers, class_name)(
                name, device=chosen_device(device), trust_remote_code=False
            )
        if model.transformers_model in loading_info:
            check_encoder_keys(loading_info[model.transformers_model])
        return copied_out_of_files(model.eval().to(chosen_dtype(dtype)))


@contextmanager
def _collecting_loading_info() -> Iterator[dict[Any, dict[str, Any]]]:
    """For each model that transformers loads in the block, what `output_loading_info=True` gives.

    sentence-transformers cannot pass that argument on, since it changes what `from_pretrained` returns.
    """
    by_model: dict[Any, dict[str, Any]] = {}
    stock = vars(PreTrainedModel)["from_pretrained"]

    def from_pretrained(model_class: Any, /, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        model, loading_info = stock.__func__(model_class, *args, output_loading_info=True, **kwargs)
        by_model[model] = loading_info
        return (model, loading_info) if output_loading_info else model

    with patch.object(PreTrainedModel, "from_pretrained", classmethod(from_pretrained)):
        yield by_model
