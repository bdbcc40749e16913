"""Paged attention with what a few models add to it: capped scores, sinks, and images that are seen whole."""

from typing import Any

import torch
from torch import Tensor

from .attention import ATTENTION_SHAPES, attend, attention_terms, check_attention, draw_attention
from .packing import locate_tokens
from .quantised_cache import CODED_SHAPES, drawn_cache, scaled_cache
from .runtime.draw import Draw
from .runtime.registry import op
from .runtime.shapes import TensorType, bind_dims, check_range

_PLAIN_TYPES, _CODED_TYPES = (
    {name: TensorType.parse(shape) for name, shape in shapes.items()}
    for shapes in (ATTENTION_SHAPES, ATTENTION_SHAPES | CODED_SHAPES)
)


@op(shapes={"q": ATTENTION_SHAPES["q"], "sinks": "float[heads]", "ahead": "int64[tokens]"})
def extended_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int = 0,
    cap: float | None = None,
    sinks: Tensor | None = None,
    ahead: Tensor | None = None,
    scales: Tensor | None = None,
) -> Tensor:
    """As `paged_attention` or, with `scales`, as `quantised_attention`.

    With a cap, each score s becomes cap * tanh(s / cap). A head's sink is one more score, whose value is zero. A token
    also sees the next `ahead` tokens of its row.
    """
    caches = (key_cache, value_cache) if scales is None else scaled_cache(key_cache, value_cache, scales)
    return attend(q, *caches, (block_tables, query_starts, seq_lens), scale, window, cap, sinks, ahead)


extended_attention.terms = attention_terms


@extended_attention.check
def _check(*values: Any) -> None:
    q, *_, starts, _, _, _, cap, _, ahead, scales = values
    arguments = dict(zip(extended_attention.signature.parameters, values, strict=True))
    bind_dims(_PLAIN_TYPES if scales is None else _CODED_TYPES, arguments)
    check_attention(*values[:8])
    if cap is not None and not cap > 0:
        raise ValueError(f"cap must be positive, or None, but is {cap!r}")
    if ahead is not None:
        check_range("ahead", ahead, 0, len(q))
        check_range("the tokens of a row past `ahead`", _tokens_after(starts, len(q)) - ahead, 0, len(q))


def _tokens_after(query_starts: Tensor, tokens: int) -> Tensor:
    row, offset, real = locate_tokens(query_starts, tokens)
    return (query_starts.diff()[row] - offset - 1).where(real, 0)


@extended_attention.inputs
def _inputs(draw: Draw) -> dict[str, Any]:
    arguments = draw_attention(draw, is_latent=False)
    tokens, heads, _ = arguments["q"].shape
    ahead = _tokens_after(arguments["query_starts"], tokens).minimum(draw.integers(tokens, low=0, end=40))
    return (
        arguments
        | (drawn_cache(draw, arguments["key_cache"], arguments["value_cache"]) if draw.flag() else {})
        | {
            "cap": draw.choice([None, None, 50.0, 0.7]),
            "sinks": draw.floats(heads, dtype=draw.choice([draw.dtype, torch.float32]), scale=4)
            if draw.flag()
            else None,
            "ahead": draw.place(ahead) if draw.flag() else None,
        }
    )
