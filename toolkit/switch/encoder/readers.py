"""Who reads an encoder's hidden states. Padded positions are skipped only where known code alone could see them."""

import inspect
from typing import Any

from graphswitch.models.encoders.families import ModernBert, family_of
from graphswitch.models.encoders.packing import Seen
from graphswitch.models.inspection.provenance import is_library_code, is_stock, is_written_in
from graphswitch.models.inspection.reading import is_hooked, walk
from graphswitch.models.internals import PreTrainedModel

_POOLING_HEADS = ("ForSequenceClassification", "ForMultipleChoice", "ForNextSentencePrediction")
_SLICING_HEAD = "ClassificationHead"
_EMBEDDER = "sentence_transformers"
_AFTER_POOLING = ("Dense", "Normalize")


def has_encoder_body(model: Any) -> bool:
    """Whether it is a head of transformers' own on a built-in encoder."""
    if not isinstance(model, PreTrainedModel) or (body := model.base_model) is model:
        return False
    return family_of(body) is not None and type(model).__module__ == type(body).__module__


def seen_by(caller: Any, body: Any) -> Seen:
    """`caller` is the model in whose call the body is called, if any."""
    pooler = getattr(body, "pooler", None)
    if pooler is not None and type(pooler).__module__ != type(body).__module__:
        return Seen.ALL
    if _is_pooling_head(caller, body):
        takes_the_mean = family_of(body) is ModernBert and caller.config.classifier_pooling != "cls"
        return Seen.UNPADDED if takes_the_mean else Seen.FIRST
    return Seen.UNPADDED if _is_pooling_embedder(caller, body) and _is_encoding_sentences(caller) else Seen.ALL


def _is_pooling_head(model: Any, body: Any) -> bool:
    if not (has_encoder_body(model) and model.base_model is body and type(model).__name__.endswith(_POOLING_HEADS)):
        return False
    # These families' `classifier` is given every position, and takes the first.
    family = type(body).__name__.removesuffix("Model")
    if type(model).__name__ == family + _POOLING_HEADS[0] and hasattr(inspect.getmodule(body), family + _SLICING_HEAD):
        head = model.classifier
        if not is_stock(head, family + _SLICING_HEAD) or not is_library_code(head):
            return False
    around = [model, *(part for child in model.children() if child is not body for part in walk(child))]
    return is_library_code(model) and not any(map(is_hooked, around))  # a hook could even call the body for itself


def _is_pooling_embedder(model: Any, body: Any) -> bool:
    """sentence-transformers' own modules, of which the second pools with the mask."""
    if type(model).__name__ != "SentenceTransformer" or len(parts := list(model.children())) < 2:
        return False
    names = [type(part).__name__ for part in parts]
    if names[:2] != ["Transformer", "Pooling"] or not set(names[2:]) <= set(_AFTER_POOLING):
        return False
    is_its_own = all(
        "forward" not in vars(each) and is_written_in(type(each).forward, _EMBEDDER) for each in (model, *parts)
    )
    return is_its_own and not any(map(is_hooked, (model, *parts))) and body in walk(parts[0])


def _is_encoding_sentences(embedder: Any) -> bool:
    """A direct call of the embedder returns every position, and so does `encode` with `output_value=None`.

    It looks at the stack, since `model.encode` may have been looked up before a scope could put a stand-in there.
    """
    frame = inspect.currentframe()
    while frame is not None:
        home = frame.f_globals.get("__name__", "").partition(".")[0]
        if home == _EMBEDDER and "output_value" in frame.f_code.co_varnames:
            given = frame.f_locals
            return given.get("self") is embedder and given["output_value"] in ("sentence_embedding", "token_embeddings")
        if home not in (_EMBEDDER, "graphswitch", "torch", "transformers", "peft"):
            return False
        frame = frame.f_back
    return False
