"""A transformers decoder with no built-in support, as a model that the engine can drive."""

import copy
import inspect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.foreign import opaque_decoder
from graphswitch.models.inspection.reading import check_kernels_exist, check_untouched, walk
from graphswitch.models.inspection.shallow_copy import shallow_copy
from graphswitch.models.internals import PreTrainedConfig
from graphswitch.models.parts import CacheShape, Decoder
from graphswitch.models.step import LayerCache, Step
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops.runtime.scope import Scope, active_scope, innermost
from graphswitch.ops.runtime.tolerance import is_close, model_error
from graphswitch.ops.runtime.torch_internals import incompatibility

from .dispatch import as_own_code, with_swap
from .heavy_ops import swap_for
from .paged import NAME, AttentionContext, NoCache, attention_context, register
from .rounding import RoundedWeights

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "moe", "mlp", "dummy"}
_PROBES, _PROBE_BLOCK = (5, 3), 8  # the lengths of two rows
_numbers = itertools.count()


class OwnCode:
    """A shallow copy of the model, whose attention is ours. It is the `foreign` of a decoder.

    Attributes:
        reason: why the model is not on the built-in decoder.
    """

    def __init__(self, model: Any, reason: str) -> None:
        register()
        self.reason, self._number, self._model_copy = reason, next(_numbers), shallow_copy(model)
        self._rounded: RoundedWeights | None = None
        self._takes_ours = bool(model._supports_sdpa)  # without SDPA, its attention does more than ours
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self._picks_logits = "logits_to_keep" in parameters
        owners: list[Any] = [
            each for each in walk(self._model_copy) if isinstance(vars(each).get("config"), PreTrainedConfig)
        ]
        for owner, config in zip(owners, copy.deepcopy([each.config for each in owners]), strict=True):
            owner.config, config._attn_implementation = config, NAME

    def round_weights(self, kind: str | None) -> None:
        """Each weight is rounded when it is next used, from the values that it has then."""
        self._rounded = None if kind is None else RoundedWeights(self._model_copy, kind)

    def __call__(self, step: Step, cache: Sequence[LayerCache]) -> tuple[Tensor, Tensor]:
        logits = self.logits(AttentionContext(step, cache, self._takes_ours))
        return logits.new_empty(len(step.token_ids), 0), logits

    def logits(self, state: AttentionContext) -> Tensor:
        ids, lasts = state.step.token_ids[None], (state.step.query_starts[1:] - 1).clamp(min=0)
        arguments = {"position_ids": state.step.positions[None], "attention_mask": torch.ones_like(ids)}
        options = {self._cache_name: NoCache(), "use_cache": True, "return_dict": True}
        options |= {"logits_to_keep": lasts} if self._picks_logits else {}
        scope, token = active_scope(), attention_context.set(state)
        try:
            swap = None if scope is None else swap_for(self._model_copy, scope, self._rounded)
            forward = partial(self._model_copy, input_ids=ids, **arguments, **options)
            with outside_inference_mode(), torch.no_grad():
                logits: Tensor = with_swap(swap, partial(as_own_code, forward)).logits[0]
        finally:
            attention_context.reset(token)
        return (logits if self._picks_logits else logits[lasts]).float()

    def __repr__(self) -> str:
        """It is part of the key of cached prefixes, so it must be unique to this instance."""
        return f"OwnCode({self._number})"


def read_own_code(model: Any, reason: str) -> Decoder:
    """Raises Unsupported unless packed steps through the paged cache give the model's own logits."""
    if not hasattr(model, "generate") or getattr(getattr(model, "config", None), "is_encoder_decoder", True):
        raise Unsupported(f"{type(model).__name__} is not one of transformers' decoders")
    if (problem := incompatibility("swap")) is not None:
        raise Unsupported(problem)
    check_untouched(model)
    check_kernels_exist(model.dtype, model.device)
    name, config = type(model).__name__, model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise Unsupported(f"{name} has a state besides attention, in its {min(others)} layers")
    own = OwnCode(model, reason)
    try:
        shape, vocab = _probe(model, own)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        said = cause if isinstance(error, Unsupported) else f"{type(error).__name__}: {cause}"
        raise Unsupported(f"{name} does not run on packed tokens, since {said}") from None
    nothing = torch.empty(vocab, 0, dtype=model.dtype, device=model.device)
    return opaque_decoder(own, nothing, shape, _context(config), [*model.parameters(), *model.buffers()])


def _probe(model: Any, own: OwnCode) -> tuple[CacheShape, int]:
    """Run two packed prompts and one decode step, and compare with stock. Returns the cache's shape and the vocab."""
    size = len(model.get_input_embeddings().weight)
    rows = [(torch.arange(length, device=model.device) * 7 + 11 * length) % size for length in _PROBES]
    with _in_mode("eager"):
        vocab = own.logits(found := AttentionContext(_step(rows, [(0, 2), (0, 1)]), None, True)).shape[1]
        if not found.sizes:
            raise Unsupported("it does not use transformers' attention interface")
        shape = CacheShape(len(found.sizes), 1, max(found.sizes))
        tensors = shape.of_block(_PROBE_BLOCK, model.dtype)
        zeros = model.get_input_embeddings().weight.new_zeros
        cache = [tuple(zeros(len(rows), *each, dtype=dtype) for each, dtype in tensors) for _ in found.sizes]
        own(_step(rows, [(0, length - 1) for length in _PROBES]), cache)
        _, ours = own(_step(rows, [(length - 1, length) for length in _PROBES]), cache)
    with _in_mode("stock"), outside_inference_mode(), torch.no_grad():
        model_copy, places = shallow_copy(model), torch.arange(max(_PROBES), device=model.device)[None]
        stock = [
            model_copy(input_ids=row[None], position_ids=places[:, : len(row)], return_dict=True).logits for row in rows
        ]
    if not is_close(ours, torch.stack([logits[0, -1] for logits in stock]).float(), model_error([model.dtype])):
        raise Unsupported("its logits are then not its own")
    return shape, vocab


def _step(rows: Sequence[Tensor], spans: Sequence[tuple[int, int]]) -> Step:
    """Row i has block i."""
    owners = [row for row, (start, end) in enumerate(spans) for _ in range(start, end)]
    positions, ends = [place for span in spans for place in range(*span)], [end for _, end in spans]
    slots = [row * _PROBE_BLOCK + place for row, place in zip(owners, positions, strict=True)]
    starts = [0, *itertools.accumulate(end - start for start, end in spans)]
    ids = torch.cat([row[start:end] for row, (start, end) in zip(rows, spans, strict=True)])
    fields: Any = map(ids.new_tensor, (positions, slots, starts, ends, [[i] for i in range(len(rows))], ends))
    return Step(ids, *fields)


@contextmanager
def _in_mode(mode: str) -> Iterator[None]:
    """A scope with no parent, so that its ops count in no report."""
    token = innermost.set(Scope(mode, False, None))
    try:
        yield
    finally:
        innermost.reset(token)


def _context(config: Any) -> int | None:
    """Past its trained length, a RoPE that goes by the longest row would let requests change each other."""
    context: int | None = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    for each in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        trained = each.get("original_max_position_embeddings") or context
        if each.get("rope_type") == "longrope":
            return trained
        if each.get("rope_type") in ("linear", "yarn") and context and trained:
            context = max(context, int(trained * (each.get("factor") or 1)))
    return context
