"""Tells a checkpoint that generates text from one that was made for another task.

transformers would load either as a causal model, leaving out an encoder or a head, and its text would be nonsense.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

import transformers

from graphswitch.models import internals
from graphswitch.models.inspection.registry import DESCRIPTIONS

from .files import optional_file

_SENTENCE_TASKS = {"SentenceTransformer": "embeddings", "CrossEncoder": "reranking"}
_TASKS = {"SequenceClassification": "classification or reranking", "MaskedLM": "filling in masked words"}


def sentence_task(name: str | os.PathLike[str]) -> str | None:
    """What a model in sentence-transformers' format is for. None for any other."""
    if optional_file(name, "modules.json") is None:
        return None
    file = optional_file(name, "config_sentence_transformers.json")
    kind = "SentenceTransformer" if file is None else json.loads(Path(file).read_bytes()).get("model_type")
    return _SENTENCE_TASKS.get(kind or "SentenceTransformer", f"use as a {kind}")


def other_task(name: str | os.PathLike[str], config: dict[str, Any]) -> str | None:
    """What kind of model the checkpoint is, for an error message. None if it continues or answers text."""
    model_type, is_encoder_decoder = config.get("model_type"), config.get("is_encoder_decoder")
    architectures = [str(each) for each in config.get("architectures") or ()]
    if is_encoder_decoder and model_type not in internals.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        return f"a {model_type} model, whose encoder needs speech or pictures"
    if not architectures or any(map(_may_generate, architectures)):
        return None
    architecture = architectures[0]
    if head := re.search(r"(?<=For)[A-Z]\w+", architecture):
        task = _TASKS.get(head[0]) or re.sub(r"(?<=[a-z])(?=[A-Z])", " ", head[0]).lower()
        return f"a {architecture}, made for {task}"
    if (purpose := sentence_task(name)) is not None:
        return f"a {architecture}, made for {purpose}"
    # A decoder that was saved without its output layer still has one, if that is tied to its embedding.
    is_decoder = model_type in internals.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or is_encoder_decoder
    is_encoder = model_type in internals.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_encoder_decoder
    if is_decoder and not is_encoder and "Encoder" not in architecture:
        return None
    return f"a {architecture}, which is an encoder"


def is_text_encoder(config: dict[str, Any]) -> bool:
    """Whether it is of BERT's kind, under any head or none."""
    architectures = list(map(str, config.get("architectures") or ()))
    is_masked = config.get("model_type") in internals.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return is_masked and not config.get("is_encoder_decoder") and not any(map(_may_generate, architectures))


def _may_generate(architecture: str) -> bool:
    if architecture in DESCRIPTIONS or not hasattr(transformers, architecture):
        return True
    tables = (
        internals.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        internals.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        internals.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    return any(architecture in table.values() for table in tables)
