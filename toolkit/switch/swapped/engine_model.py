"""A transformers decoder with no built-in support, as a model that the engine can drive."""

import copy
import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from graphswitch.core.step_builder import Rows, build_step
from graphswitch.eager.cpu import identities
from graphswitch.graphs.interrupts import outside_inference_mode
from graphswitch.models.foreign import OpaqueModel, uniform_layers
from graphswitch.models.inspection.reading import check_kernels_exist, check_untouched, walk
from graphswitch.models.inspection.shallow_copy import shallow_copy
from graphswitch.models.internals import PreTrainedConfig
from graphswitch.models.parts import CacheShape
from graphswitch.models.protocol import ModelSpec
from graphswitch.models.step import LayerCache, Step
from graphswitch.models.unsupported import Unsupported
from graphswitch.models.weights import WatchedWeights, prepared_bytes
from graphswitch.ops.runtime.scope import Scope, active_scope, on_kernels
from graphswitch.ops.runtime.tolerance import is_close, model_error
from graphswitch.ops.runtime.torch_internals import incompatibility

from .dispatch import as_own_code, with_swap
from .heavy_ops import swap_for
from .paged import NAME, AttentionContext, NoCache, attention_context, register
from .quantised_weights import QuantisedCopies

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "moe", "mlp", "dummy"}
_PROBES, _PROBE_BLOCK = (5, 3), 8  # the lengths of two rows


class OwnCodeModel(OpaqueModel):
    """Raises Unsupported unless packed steps through the paged cache give the module's own logits.

    Attributes:
        refusal: why the module is not on the built-in decoder.
    """

    def __init__(self, module: Any, refusal: str, quantize: str | None, is_borrowed: bool) -> None:
        _check_kind(module)
        self.refusal = refusal
        self._quantize = quantize
        self._paged = _PagedCopy(module)
        try:
            spec = _probe(module, self._paged)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            said = cause if isinstance(error, Unsupported) else f"{type(error).__name__}: {cause}"
            raise Unsupported(f"{type(module).__name__} does not run on packed tokens, since {said}") from None
        self._parameters = [*module.parameters(), *module.buffers()] if is_borrowed else []
        with outside_inference_mode():
            tensors = [tensor.detach() for tensor in (*module.parameters(), *module.buffers())]
        self._weights = WatchedWeights(tensors, is_borrowed)
        super().__init__(spec, prepared_bytes(tensors))
        self.requantise()

    def requantise(self) -> None:
        """Have each weight quantised when it is next used, from the values that it has then."""
        self._paged.copies = None if self._quantize is None else QuantisedCopies(self._paged.module, self._quantize)

    def logits(self, step: Step, cache: Sequence[LayerCache]) -> Tensor:
        return self._paged.logits(step, cache)

    def values(self) -> bytes:
        return self._weights.values()

    def marks(self) -> object:
        """The module reads its parameters and not their detached views, so one that has moved is a change too."""
        return self._weights.marks(), identities([], [], self._parameters)


class _PagedCopy:
    """A shallow copy of a module, whose attention is ours."""

    def __init__(self, module: Any) -> None:
        register()
        self.module = shallow_copy(module)
        self.copies: QuantisedCopies | None = None
        self._takes_ours = bool(module._supports_sdpa)  # without SDPA, its attention does more than ours
        parameters = inspect.signature(module.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self._picks_logits = "logits_to_keep" in parameters
        owners: list[Any] = [
            each for each in walk(self.module) if isinstance(vars(each).get("config"), PreTrainedConfig)
        ]
        for owner, config in zip(owners, copy.deepcopy([each.config for each in owners]), strict=True):
            owner.config, config._attn_implementation = config, NAME

    def logits(self, step: Step, cache: Sequence[LayerCache]) -> Tensor:
        return self.run(AttentionContext(step, cache, self._takes_ours))

    def run(self, context: AttentionContext) -> Tensor:
        step = context.step
        ids, lasts = step.token_ids[None], (step.query_starts[1:] - 1).clamp(min=0)
        arguments = {"input_ids": ids, "position_ids": step.positions[None], "attention_mask": torch.ones_like(ids)}
        options = {self._cache_name: NoCache(), "use_cache": True, "return_dict": True}
        if self._picks_logits:
            options["logits_to_keep"] = lasts
        scope, token = active_scope(), attention_context.set(context)
        try:
            swap = None if scope is None else swap_for(self.module, scope, self.copies)
            forward = partial(self.module, **arguments, **options)
            with outside_inference_mode(), torch.no_grad():
                logits: Tensor = with_swap(swap, partial(as_own_code, forward)).logits[0]
        finally:
            attention_context.reset(token)
        return (logits if self._picks_logits else logits[lasts]).float()


def _check_kind(module: Any) -> None:
    name = type(module).__name__
    if not hasattr(module, "generate") or getattr(getattr(module, "config", None), "is_encoder_decoder", True):
        raise Unsupported(f"{name} is not one of transformers' decoders")
    if (problem := incompatibility("swap")) is not None:
        raise Unsupported(problem)
    check_untouched(module)
    check_kernels_exist(module.dtype, module.device)
    layer_types = getattr(module.config.get_text_config(), "layer_types", None) or ()
    if others := set(layer_types) - _ATTENTION_LAYERS:
        raise Unsupported(f"{name} has a state besides attention, in its {min(others)} layers")


def _probe(module: Any, paged: _PagedCopy) -> ModelSpec:
    """Run two packed prompts and one decode step, and compare with stock."""
    device, dtype, embedded = module.device, module.dtype, len(module.get_input_embeddings().weight)
    lengths = torch.tensor(_PROBES, device=device)
    zeros = torch.zeros_like(lengths)
    places = torch.arange(max(_PROBES), device=device)
    history = (places * 7 + 11 * lengths[:, None]) % embedded
    spec = ModelSpec(device, dtype, vocab=0, layers=(), context=_context(module.config.get_text_config()))

    def step(computed: Tensor, query_lens: Tensor) -> Step:
        """Row i has block i."""
        unused = lengths.new_empty(len(_PROBES), 0)
        rows = Rows(
            history=history,
            lengths=lengths,
            prompt_lens=lengths,
            computed=computed,
            query_lens=query_lens,
            block_tables=torch.arange(len(_PROBES), device=device)[:, None],
            adapters=torch.full_like(lengths, -1),
            window_tables=unused,
            state_slots=unused,
            positions=unused,
        )
        return build_step(rows, spec, _PROBE_BLOCK, int(query_lens.sum()))

    with on_kernels():
        measuring = AttentionContext(step(zeros, lengths.new_tensor([2, 1])), cache=None, takes_ours=True)
        vocab = paged.run(measuring).shape[1]
        if not measuring.sizes:
            raise Unsupported("it does not use transformers' attention interface")
        shape = CacheShape(layers=len(measuring.sizes), kv_heads=1, head_dim=max(measuring.sizes))
        sizes = [(len(_PROBES), *size) for size, _ in shape.of_block(_PROBE_BLOCK, dtype)]
        cache = [tuple(torch.zeros(size, dtype=dtype, device=device) for size in sizes) for _ in range(shape.layers)]
        paged.logits(step(zeros, lengths - 1), cache)
        ours = paged.logits(step(lengths - 1, torch.ones_like(lengths)), cache)
    unreported = Scope("stock", strict=False, parent=None)
    with unreported.inner("stock"), outside_inference_mode(), torch.no_grad():
        stock = partial(shallow_copy(module), return_dict=True)
        expected = [
            stock(input_ids=row[None, :length], position_ids=places[None, :length]).logits[0, -1]
            for row, length in zip(history, _PROBES, strict=True)
        ]
    if not is_close(ours, torch.stack(expected).float(), model_error([dtype])):
        raise Unsupported("its logits are then not its own")
    return spec._replace(vocab=vocab, layers=uniform_layers(shape))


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
