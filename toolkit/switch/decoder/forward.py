"""Runs a direct `model(...)` call on the built-in decoder, and gives back what stock transformers would."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, get_args
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from graphswitch.core.direct.scoring import score_rows
from graphswitch.core.direct.steps import DirectInputs
from graphswitch.core.media import Array, Media
from graphswitch.core.sharing import SharedCore, core_of
from graphswitch.graphs import idle
from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.borrowing import load
from graphswitch.models.inspection.adapters import adapters_by_row
from graphswitch.models.inspection.registry import description_of
from graphswitch.models.internals import BaseModelOutputWithPast, CausalLMOutputWithPast, DynamicCache, GenerationMixin
from graphswitch.models.loaded import LoadedModel
from graphswitch.models.parts import Decoder, windows_of
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops.runtime.scope import active_scope
from graphswitch.switch.arguments import asks_for_something, named_arguments

from .body import with_head
from .checks import check_padding, check_tokens, check_torch_state, has_padding_after_a_token
from .images import ENCODED, coordinates_in, encoded, media_arguments, own_position_ids, read_media
from .paged_cache import CACHE_NAMES, attach, check_cache, keeps_windows, pages_in

_OUTPUTS = ("MoeCausalLMOutputWithPast", "CausalLMOutputWithCrossAttentions")
_BODY_OUTPUTS = ("MoeModelOutputWithPast", "BaseModelOutputWithPastAndCrossAttentions")
_FOR_THE_LOSS = ("labels", "num_items_in_batch", "shift_labels", "ignore_index")
_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position")  # stock ignores the last
_OPTIONS = ("use_cache", "return_dict", "output_hidden_states", "logits_to_keep")
_FROM_THE_CONFIG = ("use_cache", "output_hidden_states", "output_attentions", "output_router_logits")
_HONOURED = frozenset((*CACHE_NAMES, *_FOR_THE_LOSS, *_INPUTS, *_OPTIONS))


@dataclasses.dataclass
class _DirectCall:
    """One call that we can run. `model` is `whole`, or else its body, which gives hidden states in place of logits."""

    model: Any
    whole: Any
    loaded: LoadedModel
    inputs: DirectInputs
    past_mask: Array
    cache: Any
    given: dict[str, Any]

    def run(self) -> Any:
        core = core_of(self.whole, self.loaded.spec)
        version = core.cache.version
        is_decode = self.past_mask.size > 0 and self.inputs.mask.shape[1] == 1
        try:
            return self._output(*self._score(core))
        finally:
            nothing_grew = is_decode and core.runner.has_replayed and core.cache.version is version
            if not nothing_grew:
                idle.trim()

    def _score(self, core: SharedCore) -> tuple[Tensor, list[Tensor]]:
        kept = self.given.get("logits_to_keep", 0)
        core.weight_bytes = self.loaded.weight_bytes
        if self.model is not self.whole:
            kept = None
        elif not isinstance(kept, Tensor | slice):
            kept = slice(-kept, None)
        all_layers = bool(self.given.get("output_hidden_states"))
        with outside_inference_mode(), torch.no_grad():  # one compile then serves every caller
            pages = core.in_turn(lambda: pages_in(self.cache, core.cache, self.past_mask))
            result, hidden, pages = score_rows(core, self.loaded, pages, self.inputs, kept, all_layers)
        if self.cache is not None:
            attach(self.cache, pages)
        if (scope := active_scope()) is not None and scope.observer is not None:
            scope.observer.returned_from("model", torch.from_numpy(self.inputs.token_ids), result)
        return result, hidden

    def _output(self, result: Tensor, hidden: list[Tensor]) -> Any:
        model, given, has_head = self.model, self.given, self.model is self.whole
        output_class, cache_name = _output_type(model.__class__, has_head)
        fields = {"logits" if has_head else "last_hidden_state": result, cache_name: self.cache}
        if hidden:
            fields["hidden_states"] = tuple(hidden)
        if has_head and "labels" in given:
            options = {name: given[name] for name in _FOR_THE_LOSS if name in given}
            vocab = model.config.get_text_config().vocab_size
            fields["loss"] = model.loss_function(logits=result, vocab_size=vocab, **options)
        for modality, encoder_output in (given.get(ENCODED) or {}).items():
            fields[f"{modality}_outputs"] = encoder_output
        output = output_class(**fields)
        return output.to_tuple() if given.get("return_dict") is False else output


def prepare_forward(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
    """Returns a function that runs the call. Raises Unsupported before anything has been changed."""
    check_torch_state()
    is_next_step = any(_holds_tokens(kwargs.get(name)) for name in CACHE_NAMES)
    whole: Any = model if isinstance(model, GenerationMixin) else with_head(model)
    loaded = _loaded(whole, afresh=not is_next_step)
    decoder, media_names = loaded.decoder, media_arguments(whole, is_encoded=False)
    given = _checked_arguments(model, args, kwargs, media_names)
    cache = _cache(model, whole, given)
    token_ids, vectors = _tokens(decoder, given.get("input_ids"), given.get("inputs_embeds"))
    past = 0 if cache is None else check_cache(cache, loaded, len(token_ids))
    mask = _mask(decoder, given.get("attention_mask"), (len(token_ids), past + token_ids.shape[1]))
    check_padding(decoder, mask, past)
    if vectors is not None and (media_names or decoder.per_layer is not None):
        raise Unsupported("this model needs input_ids, not inputs_embeds")

    if media_names and "position_ids" not in given:
        given["position_ids"] = own_position_ids(model, given["input_ids"], given)
    position_ids: Any = given.get("position_ids")
    is_bare = cache is None and "attention_mask" not in given
    coordinates = coordinates_in(position_ids, decoder, token_ids.shape)
    if coordinates is None:
        positions = _positions(decoder, position_ids, mask, past, is_bare)
    else:  # the first of four kinds is the only one that can show packed sequences
        _positions(decoder, position_ids[0], mask, past, is_bare and len(position_ids) == 4)
        positions = coordinates[0]
        if (coordinates == positions).all():
            coordinates = None

    media: list[Media | None] = []
    if media_names or coordinates is not None:
        given = encoded(whole, given)
        media = read_media(whole, decoder, token_ids, mask, coordinates, given)
    if given.get("output_hidden_states") and any(each and each.vectors.shape[1] > 1 for each in media):
        raise Unsupported("output_hidden_states is not supported with this model's images")
    keeps_all = cache is not None and keeps_windows(cache, decoder)
    adapters = adapters_by_row(model, loaded, len(token_ids))
    inputs = DirectInputs(token_ids, positions, mask[:, past:], vectors, media, keeps_all, adapters)
    return _DirectCall(model, whole, loaded, inputs, mask[:, :past], cache, given).run


def _holds_tokens(cache: Any) -> bool:
    return hasattr(cache, "get_seq_length") and bool(cache.get_seq_length())


def _checked_arguments(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], more: list[str]) -> dict[str, Any]:
    """The arguments that are not None, over the config's defaults. `more` names those of images."""
    if (named := named_arguments(model, args, kwargs)) is None:
        raise Unsupported("the call's arguments do not fit the model's forward")
    config, text_config = model.config, model.config.get_text_config()
    given = {name: getattr(config, name, None) for name in _FROM_THE_CONFIG}
    if text_config is not config:
        given = {name: value or getattr(text_config, name, None) for name, value in given.items()}
    given["return_dict"] = config.return_dict
    given |= {name: value for name, value in named.items() if value is not None}
    for name, value in given.items():
        is_unknown = name not in _HONOURED and name not in more and asks_for_something(name, value)
        picks_layers = name == "output_hidden_states" and not isinstance(value, bool | None)
        if is_unknown or picks_layers:
            raise Unsupported(f"the argument {name} is not supported")
    return given


def _cache(model: Any, whole: Any, given: dict[str, Any]) -> Any:
    """The caller's cache, or a new one if stock would make one, or None."""
    cache = next((given[name] for name in CACHE_NAMES if name in given), None)
    if cache is not None or not given["use_cache"]:
        return cache
    if description_of(whole).keeps_no_cache and not type(model).__module__.startswith("graphswitch."):
        raise Unsupported("this model's code has a cache of its own kind; pass use_cache=False, or use generate")
    return DynamicCache(config=model.config)


def _loaded(model: Any, afresh: bool) -> LoadedModel:
    """A hand-written loop calls for every token, so from its second call the model is kept until the scope closes."""
    scope = active_scope()
    assert scope is not None
    kept: WeakKeyDictionary[Any, LoadedModel | None] = scope.kept.setdefault(__name__, WeakKeyDictionary())
    is_again = model in kept
    try:
        loaded = load(model, scope.quantisation, watch=is_again, afresh=afresh)
    finally:
        kept[model] = None
    kept[model] = loaded if is_again else None
    return loaded


def _tokens(decoder: Decoder, input_ids: Any, vectors: Any) -> tuple[Array, Tensor | None]:
    """The ids [rows, tokens]. With `inputs_embeds` they are indices into its flattened rows, which come second."""
    tensor = input_ids if vectors is None else vectors
    if (input_ids is None) == (vectors is None) or type(tensor) not in (Tensor, torch.nn.Parameter):
        raise Unsupported("give either input_ids or inputs_embeds, as a plain tensor")
    token_shape = () if vectors is None else (decoder.hidden_size,)
    dtypes = [torch.int64, torch.int32] if vectors is None else [decoder.dtype]
    if tensor.ndim < 2 or tensor.shape[2:] != token_shape or not tensor.numel() or tensor.dtype not in dtypes:
        raise Unsupported("give input_ids as integers [rows, tokens], or inputs_embeds in the model's dtype and width")
    if tensor.device != decoder.device:
        raise Unsupported(f"the input is on {tensor.device}, but the model is on {decoder.device}; move it there")
    if vectors is not None:
        return np.arange(tensor.shape[:2].numel()).reshape(tensor.shape[:2]), tensor.detach().flatten(0, 1).contiguous()
    token_ids: Array = tensor.cpu().numpy().astype(np.int64)
    check_tokens(int(token_ids.min()), int(token_ids.max()), decoder.vocab)
    return token_ids, None


def _mask(decoder: Decoder, given: Any, shape: tuple[int, int]) -> Array:
    if given is None:
        return np.ones(shape, bool)
    if not isinstance(given, Tensor) or given.shape != shape:
        raise Unsupported("attention_mask must be [rows, cached and new tokens]; other shapes are not supported")
    mask: Array = given.bool().cpu().numpy().copy()
    if has_padding_after_a_token(mask) and any(0 < window < shape[1] for window in windows_of(decoder)):
        raise Unsupported("a row has padding after a token, and is longer than the sliding window; pad on the left")
    return mask


def _positions(decoder: Decoder, given: Any, mask: Array, past: int, is_bare: bool) -> Array:
    """In a bare call, with no cache and no mask, stock takes positions that restart to be packed sequences."""
    shape = len(mask), mask.shape[1] - past
    if given is None:
        positions = np.arange(past, mask.shape[1])
    elif isinstance(given, Tensor) and not given.is_floating_point() and given.shape in (shape, (1, shape[1])):
        positions = given.cpu().numpy().astype(np.int64)
        if is_bare and (np.diff(positions) != 1).any():
            raise Unsupported("position_ids that restart, to pack several sequences into a row, are not supported")
    else:
        raise Unsupported("position_ids must be integers in the shape of the input")
    table = decoder.embedding.position_table
    if table is not None and not 0 <= positions.min() <= positions.max() < len(table):
        raise IndexError(f"a position is out of range: the model's context is {len(table):,}; give fewer tokens")
    return np.broadcast_to(positions, shape)


@functools.cache
def _output_type(model_class: Any, has_head: bool) -> tuple[Any, str]:
    """The class that the model's own forward returns, and the name of its field for the cache."""
    home = vars(sys.modules[model_class.__module__])
    names, usual = (_OUTPUTS, CausalLMOutputWithPast) if has_head else (_BODY_OUTPUTS, BaseModelOutputWithPast)
    declared = inspect.signature(model_class.forward).return_annotation
    # An annotation may name one of the usual classes where the code returns a richer one.
    own = [each for each in get_args(declared) or [declared] if dataclasses.is_dataclass(each) and each is not usual]
    kind: Any = next(iter(own + [home[name] for name in names if name in home]), usual)
    return kind, next(field.name for field in dataclasses.fields(kind) if field.name in CACHE_NAMES)
