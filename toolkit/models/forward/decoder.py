"""The decoder that every architecture shares, written in ops. It reads no tensor's value on the host."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import graphswitch.ops as ops
from graphswitch.eager.cpu import has_only_our_kernels
from graphswitch.models.parts import Attention, Decoder, Head, Layer, NoNorm, Norm, PerLayerInput
from graphswitch.models.protocol import ModelSpec
from graphswitch.models.spec import spec_of
from graphswitch.models.step import LayerCache, Output, Step
from graphswitch.ops import collectives
from graphswitch.ops.fused import can_fuse, qkv_cache_write
from graphswitch.ops.rescoring import rescore_best
from graphswitch.ops.scaling import DTYPE_NAMES

from .embedding import embed, embed_per_layer
from .feed_forward import feed_forward
from .mixers import mix_tokens, store_keys
from .projections import normalise, project

_RESCORED = 32  # tokens
_MIN_SKIPPED = 32  # tokens; for fewer, a matmul costs about as much as for one


def decoder_layer(
    layer: Layer,
    next_norm: Norm | NoNorm,
    x: Tensor,
    residual: Tensor,
    cache: LayerCache,
    step: Step,
    angles: Tensor | None,
    own_input: Tensor | None,
) -> Tensor:
    """From one layer's normalised input [tokens, hidden] to the next one's. Adds to residual in place."""
    is_partial = layer.group is not None  # a rank's part of a sum stays in float32 until it is summed
    x = project(mix_tokens(x, layer.attention, cache, step, angles), layer.attention.out, step, is_partial)
    if layer.group is not None:
        x = collectives.sum_over_ranks(x, layer.group)
    if layer.after_attention is not None:
        x = normalise(x, layer.after_attention)

    x = normalise(x, layer.mlp_norm, residual, layer.residual_scale)
    x = feed_forward(x, residual, layer.mlp, step, is_partial)
    if layer.group is not None:
        x = collectives.sum_over_ranks(x, layer.group)
    if layer.after_mlp is not None:
        x = normalise(x, layer.after_mlp)

    if layer.own_input is not None and own_input is not None:
        x = _gated_own_input(layer.own_input, x, residual, own_input, step)
    if layer.scalar is not None:
        return normalise(ops.update_residual(residual, "float32", x, layer.scalar.value), next_norm)
    return normalise(x, next_norm, residual, layer.residual_scale)


def _gated_own_input(part: PerLayerInput, x: Tensor, residual: Tensor, own_input: Tensor, step: Step) -> Tensor:
    gates = project(ops.update_residual(residual, DTYPE_NAMES[own_input.dtype], x), part.gate, step)
    x = project(ops.apply_gate(own_input[:, None], gates[:, None], part.activation), part.out, step)
    return normalise(x, part.norm, scale=part.scale)


def logits_of(head: Head, x: Tensor, query_starts: Tensor | None) -> Tensor:
    """The logits of each row's last token or, without `query_starts`, of every token."""
    if query_starts is not None:
        x = ops.last_tokens(x, query_starts)
    logits = project(x, head.linear, None, float32=True)
    if head.exact is not None:
        rescore_best(logits, x, head.exact.matrix, min(_RESCORED, logits.shape[1]), head.exact.bias)
    if head.share is not None:
        logits = collectives.join_over_ranks(logits, head.share.bounds, head.share.group)
    return logits if head.scale == 1 and head.cap is None else ops.rescale(logits, head.scale, head.cap)


class Forward:
    """Runs steps through a decoder, filling the cache. A subclass may replace its parts by compiled ones."""

    splits_layers = True  # it may run a part of a layer

    def __init__(self, decoder: Decoder, spec: ModelSpec | None = None) -> None:
        self.decoder, self.spec = decoder, spec or spec_of(decoder)
        sources = [getattr(layer.attention, "source", None) for layer in decoder.layers]
        self._cache_of = [index if source is None else source for index, source in enumerate(sources)]
        self._is_windowed = [self.spec.layers[index].group == "windows" for index in self._cache_of]
        self._cached_layers = max(self._cache_of, default=0) + 1  # later layers leave nothing for later tokens
        self._norms = [layer.attention_norm for layer in decoder.layers] + [decoder.final_norm]
        self._width = decoder.hidden_size

    def __call__(self, step: Step, cache: Sequence[LayerCache], needs_hidden: bool = True) -> Output:
        """Without `needs_hidden`, the hidden states may be only those of each row's last token."""
        narrow_from = None if needs_hidden else self._first_narrow_layer(step)
        hidden = self.hidden(step, cache, narrow_from=narrow_from)
        return Output(hidden, self.logits(hidden, step.query_starts if narrow_from is None else None))

    def _first_narrow_layer(self, step: Step) -> int | None:
        """Later tokens need only the keys and values of the last layer that has any, and nothing of those after it."""
        skipped, last = len(step.token_ids) - len(step.seq_lens), self._cached_layers - 1
        # Keys that were stored apart would be rounded twice, and so lack the bits of a fused matmul's.
        may_split = self.splits_layers and step.media is None and not can_fuse(qkv_cache_write, step.token_ids)
        is_attention = any(isinstance(layer.attention, Attention) for layer in self.decoder.layers[last : last + 1])
        if skipped >= _MIN_SKIPPED and may_split and is_attention and has_only_our_kernels():
            return last
        return last + 1 if skipped > 0 and last + 1 < len(self.decoder.layers) else None

    def hidden(
        self,
        step: Step,
        cache: Sequence[LayerCache],
        vectors: Tensor | None = None,
        layer_inputs: list[Tensor] | None = None,
        narrow_from: int | None = None,
    ) -> Tensor:
        """The final hidden states. With `vectors`, token ids index those. `layer_inputs` gets each layer's input.

        The layers from `narrow_from` on run on each row's last token alone.
        """
        decoder, embedding, media = self.decoder, self.decoder.embedding, step.media
        run = self.run if media is None else _uncompiled
        if vectors is not None:
            embedding = embedding._replace(table=vectors, scale=embedding.scale if embedding.scales_given else 1.0)
        full_step, window_step = _by_group(step)
        x, residual, *angles = run(embed, embedding, decoder.ropes, self._norms[0], self._width, full_step)
        own_inputs = None if decoder.per_layer is None else embed_per_layer(decoder.per_layer, residual, full_step)
        for index, layer in enumerate(decoder.layers):
            if layer_inputs is not None:
                layer_inputs.append(residual.to(decoder.dtype, copy=True))
            layer_cache = cache[self._cache_of[index]]
            if index == narrow_from:
                if index < self._cached_layers and isinstance(layer.attention, Attention):
                    own_step = window_step if self._is_windowed[index] else full_step
                    own_angles = None if layer.rope is None else angles[layer.rope]
                    store_keys(x, layer.attention, layer_cache, own_step, own_angles)
                x, residual, *angles = (_last_tokens(each, step) for each in (x, residual, *angles))
                own_inputs = None if own_inputs is None else _last_tokens(own_inputs, step)
                full_step, window_step = _by_group(_of_last_tokens(step))
            next_norm = self._norms[index + 1]
            x = run(
                decoder_layer,
                layer,
                next_norm,
                x,
                residual,
                layer_cache,
                window_step if self._is_windowed[index] else full_step,
                None if layer.rope is None else angles[layer.rope],
                None if own_inputs is None else own_inputs[:, index],
            )
            if media is not None and index + 1 < media.vectors.shape[1]:
                residual[media.places] += media.vectors[:, index + 1]
                x = normalise(residual, next_norm)
        hidden: Tensor = x
        return hidden

    def logits(self, x: Tensor, query_starts: Tensor | None = None) -> Tensor:
        logits: Tensor = self.run(logits_of, self.decoder.head, x, query_starts)
        return logits

    def rounded_logits(self, x: Tensor) -> Tensor:
        """As `logits` and then a cast to x's dtype, for a head that `is_one_matmul`."""
        return project(x, self.decoder.head.linear, None)

    def run(self, part: Callable[..., Any], weights: Any, *args: Any) -> Any:
        return part(weights, *args)


def _uncompiled(part: Callable[..., Any], *args: Any) -> Any:
    return part(*args)


def _by_group(step: Step) -> tuple[Step, Step]:
    """The step as most layers see it, and as windowed ones do."""
    if step.window_slots is None or step.window_tables is None:
        return step, step
    plain = step._replace(window_slots=None, window_tables=None)
    return plain, plain._replace(slot_mapping=step.window_slots, block_tables=step.window_tables)


def _last_tokens(x: Tensor, step: Step) -> Tensor:
    return ops.last_tokens(x.flatten(1), step.query_starts).view(-1, *x.shape[1:])


def _of_last_tokens(step: Step) -> Step:
    """The step with only each row's last token, which is in the cache already. Rows of padding come last."""
    starts = torch.cat([step.query_starts[:1], step.query_starts.diff().sign().cumsum(0)])
    nowhere = torch.full_like(step.seq_lens, -1)
    window_slots = None if step.window_slots is None else nowhere
    step = step._replace(positions=(step.seq_lens - 1).clamp(min=0), query_starts=starts)
    return step._replace(slot_mapping=nowhere, window_slots=window_slots, media=None)
