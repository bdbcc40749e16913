"""The ops that a compiler calls and does not generate.

Their kernels beat any generated code (matmul, attention, the sampler), or take indices, which our kernels check
and generated code would wrap around or abort on.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import graphswitch.ops as ops
from graphswitch.eager import collectives as _kernels  # noqa: F401 - registers them
from graphswitch.ops import Dense, LowRank, Packed, Quantised, RoutedLowRank, collectives
from graphswitch.ops.lossless import packed_linear
from graphswitch.ops.runtime.registry import Op

from .guard import unguarded
from .identity import describe, form

_library = torch.library.Library("graphswitch", "DEF")


def _define(op: Op[..., Any], call: Callable[..., Any], schema: str, result_like: Callable[..., Any]) -> Any:
    """Register `call` as torch.ops.graphswitch.NAME, with `result_like` as its fake implementation."""

    def run(*args: Any) -> Any:
        result = call(*args)
        if not op.kernels[0].native:  # generated code reads a result unchecked, and a user's kernel may return anything
            with unguarded():
                if describe(result, form) != describe(result_like(*args), form):
                    raise RuntimeError(f"a kernel of {op.name} returned another shape or dtype than its definition")
        if result is None:
            return None
        return result.contiguous() if isinstance(result, Tensor) else tuple(map(Tensor.contiguous, result))

    _library.define(op.name + schema)
    _library.impl(op.name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"graphswitch::{op.name}", result_like, lib=_library)
    return getattr(torch.ops.graphswitch, op.name).default


def _opaque(op: Op[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates a function that takes the op's arguments and makes unwritten tensors like its result."""

    def register(result_like: Callable[..., Any]) -> Callable[..., Any]:
        op.opaque = _define(op, op, torch.library.infer_schema(op.definition, mutates_args=op.mutates), result_like)
        return result_like

    return register


def _fields_of(item: tuple[Any, ...], kind: Any) -> tuple[Any, ...]:
    """`quantised_linear` may have a Dense among its weights. That goes as the codes of a Quantised with no scales."""
    if kind is Quantised and isinstance(item, Dense):
        return item.matrix, None, 0, item.bias, None, 0, None, None
    return item


def _from_fields(fields: tuple[Any, ...], kind: Any) -> Any:
    item = kind(*fields)
    return Dense(item.codes, item.bias) if kind is Quantised and item.scales is None else item


def _with_weights(op: Op[..., Any], kind: Any, schema: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """As `_opaque`, for an op that takes a list of named tuples. A schema has none, so each field goes as a list."""
    names, field_count = list(op.signature.parameters), len(kind._fields)
    index = names.index("adapters" if "adapters" in names else "weights")
    defaults = {name: parameter.default for name, parameter in op.signature.parameters.items()}

    def taking_lists(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*flat: Any) -> Any:
            before, lists, after = flat[:index], flat[index : index + field_count], flat[index + field_count :]
            return function(*before, [_from_fields(fields, kind) for fields in zip(*lists, strict=True)], *after)

        return call

    def register(result_like: Callable[..., Any]) -> Callable[..., Any]:
        operator = _define(op, taking_lists(op), schema, taking_lists(result_like))

        def opaque(*args: Any, **kwargs: Any) -> Any:
            values = [*args, *(kwargs.get(name, defaults[name]) for name in names[len(args) :])]
            items = [_fields_of(item, kind) for item in values[index]]
            lists = [[item[field] for item in items] for field in range(field_count)]
            return operator(*values[:index], *lists, *values[index + 1 :])

        op.opaque = opaque
        return result_like

    return register


_DENSE = "Tensor x, Tensor[] matrices, Tensor?[] biases"
_QUANTISED = "Tensor x, Tensor[] codes, Tensor?[] scales, SymInt[] outputs, Tensor?[] biases"
_QUANTISED += ", Tensor?[] steps, SymInt[] spans, Tensor?[] orders, Tensor?[] levels"
_LOW_RANK = "Tensor(a!) y, Tensor x, Tensor[] downs, Tensor[] ups"
_PACKED = f"{_DENSE}, Tensor[] words, Tensor[] lowest, Tensor[] patches"


def _outputs(weights: Sequence[Dense | Packed | Quantised]) -> int:
    return sum(w.matrix.shape[-2] if isinstance(w, Dense | Packed) else w.outputs for w in weights)


@_with_weights(ops.linear, Dense, f"({_DENSE}, bool float32) -> Tensor")
@_with_weights(ops.bulk_linear, Dense, f"({_DENSE}, bool float32) -> Tensor")
@_with_weights(packed_linear, Packed, f"({_PACKED}, bool float32) -> Tensor")
@_with_weights(ops.quantised_linear, Quantised, f"({_QUANTISED}, bool float32) -> Tensor")
def _(x: Tensor, weights: Any, float32: bool) -> Tensor:
    return x.new_empty(x.shape[0], _outputs(weights), dtype=torch.float32 if float32 else x.dtype)


@_with_weights(ops.routed_linear, Dense, f"({_DENSE}, Tensor? experts, int parts) -> Tensor")
@_with_weights(ops.quantised_routed_linear, Quantised, f"({_QUANTISED}, Tensor? experts, int parts) -> Tensor")
def _(x: Tensor, weights: Any, experts: Tensor | None, parts: int) -> Tensor:
    tokens, choices = (x if experts is None else experts).shape[:2]
    first_of_each_part = weights[:: len(weights) // parts]
    return x.new_empty(tokens, choices, _outputs(first_of_each_part))


@_with_weights(ops.add_low_rank, LowRank, f"({_LOW_RANK}, float[] scales, int[] at) -> ()")
@_with_weights(
    ops.add_routed_low_rank,
    RoutedLowRank,
    f"({_LOW_RANK}, Tensor[] spans, Tensor[] scales, int[] at, Tensor choices, Tensor query_starts) -> ()",
)
def _(*_: Any) -> None:
    return None


@_opaque(ops.embedding)
def _(token_ids: Tensor, table: Tensor, *_: Any) -> Tensor:
    return table.new_empty(token_ids.shape[0], table.shape[1], dtype=torch.float32)


@_opaque(ops.quantised_embedding)
def _(token_ids: Tensor, codes: Tensor, scales: Tensor, hidden: int, *_: Any) -> Tensor:
    return scales.new_empty(token_ids.shape[0], hidden, dtype=torch.float32)


@_opaque(ops.pack_tokens)
def _(history: Tensor, computed: Tensor, query_lens: Tensor, tables: Tensor, block_size: int, tokens: int) -> Any:
    rows = history.shape[0]
    return tuple(history.new_empty(size) for size in (tokens, tokens, tokens, rows + 1, rows))


@_opaque(ops.last_tokens)
def _(x: Tensor, query_starts: Tensor) -> Tensor:
    return x.new_empty(query_starts.shape[0] - 1, x.shape[1])


@_opaque(ops.rope_cache_write)
def _(qkv: Tensor, slot_mapping: Tensor, key_cache: Tensor, *_: Any) -> Tensor:
    kv_heads, head_dim = key_cache.shape[1:3]
    return qkv.new_empty(qkv.shape[0], qkv.shape[1] // head_dim - 2 * kv_heads, head_dim)


@_opaque(ops.paged_attention)
def _(q: Tensor, key_cache: Tensor, value_cache: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[1] * value_cache.shape[3])


@_opaque(ops.dense_attention)
def _(q: Tensor, keys: Tensor, values: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:3], values.shape[3])


@_opaque(ops.attention_by_token)
def _(q: Tensor, keys: Tensor, values: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], values.shape[3])


@_opaque(ops.packed_attention)
def _(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[1] * q.shape[2])


@_opaque(ops.causal_conv)
def _(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


@_opaque(ops.gated_delta)
def _(qkv: Tensor, gates: Tensor, states: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(qkv.shape[0], states.shape[1] * states.shape[3])


@_opaque(ops.mxfp4_routed_linear)
def _(x: Tensor, blocks: Tensor, exponents: Tensor, bias: Tensor, experts: Tensor) -> Tensor:
    return x.new_empty(*experts.shape, blocks.shape[1])


@_opaque(ops.reweigh_experts)
def _(weights: Tensor, *_: Any) -> Tensor:
    return weights.new_empty(weights.shape)


@_opaque(ops.long_rope_angles)
@_opaque(ops.stretched_rope_angles)
def _(positions: Tensor, query_starts: Tensor, prompt_lens: Tensor, inv_freq: Tensor, *_: Any) -> Tensor:
    return inv_freq.new_empty(positions.shape[0], 2, inv_freq.shape[0], dtype=torch.float32)


@_opaque(ops.route_experts)
def _(logits: Tensor, top_k: int, *_: Any) -> tuple[Tensor, ...]:
    return tuple(logits.new_empty(logits.shape[0], top_k, dtype=dtype) for dtype in (torch.int64, torch.float32))


@_opaque(ops.expert_load)
def _(logits: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(logits.new_empty(logits.shape[1], dtype=dtype) for dtype in (torch.int64, torch.float32))


@_opaque(ops.apply_penalties)
@_opaque(ops.steer_logits)
@_opaque(ops.filter_logits)
def _(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape, dtype=torch.float32)


@_opaque(ops.sample_tokens)
def _(scores: Tensor, *_: Any) -> Tensor:
    return scores.new_empty(scores.shape[0], dtype=torch.int64)


@_opaque(ops.update_state)
@_opaque(ops.latent_cache_write)
@_opaque(ops.quantised_cache_write)
def _(*_: Any) -> None:
    return None


@_opaque(ops.speculate_verify)
def _(logits: Tensor, sampled: Tensor, starts: Tensor, drafts: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return drafts.new_empty(drafts.shape[0], drafts.shape[1] + 1), drafts.new_empty(drafts.shape[0])


@_opaque(collectives.sum_over_ranks)
@_opaque(collectives.take_from_owners)
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@_opaque(collectives.join_over_ranks)
def _(x: Tensor, bounds: Sequence[int], group: int) -> Tensor:
    return x.new_empty(x.shape[0], bounds[-1])
