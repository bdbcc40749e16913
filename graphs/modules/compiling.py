"""Has Inductor compile a step's static pieces. Equal pieces, such as each layer has, share one compile."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from graphswitch.graphs.compiler import CannotCompile, explain
from graphswitch.graphs.damaged_files import remove_damaged_files
from graphswitch.graphs.inductor import compile_graph, missing_compiler, reported_compile
from graphswitch.ops.runtime.torch_internals import SPARE_KEY_NAMES, example_of, incompatibility, size_hint

from .partition import Piece

# Inductor would pick one of torch's attention kernels for good. This op leaves that to the time of the call, when ours
# may take it. Under the key of swapped ops, it comes before a recording's guard.
_library = torch.library.Library("graphswitch_torch", "DEF")
_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, "
    "bool is_causal=False, float? scale=None, bool enable_gqa=False) -> Tensor"
)


def _attention(*args: Any) -> Tensor:
    names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"
    result, like = functional.scaled_dot_product_attention(**dict(zip(names, args, strict=False))), _like_result(*args)
    return result if result.stride() == like.stride() else like.copy_(result)


def _like_result(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return torch.empty_permuted(query.shape, dense_order(query), dtype=query.dtype, device=query.device)


_library.impl("attention", _attention, "CompositeExplicitAutograd")
if incompatibility("swap") is None:
    _library.impl("attention", _attention, SPARE_KEY_NAMES[0])
torch.library.register_fake("graphswitch_torch::attention", _like_result, lib=_library)


def dense_order(tensor: Tensor) -> list[int]:
    """Its dims, from the outermost in memory. Those that are broadcast come first."""
    strides = [size_hint(stride) or float("inf") for stride in tensor.stride()]
    return sorted(range(tensor.ndim), key=lambda dim: -strides[dim])


def compile_pieces(
    pieces: Sequence[Piece], copied: Sequence[dict[int, list[int]]], label: str, is_small: bool
) -> list[Callable[..., Any]]:
    """What runs each piece. A static one gets dense copies of the inputs in `copied`. Raises CannotCompile."""
    if problem := missing_compiler():
        raise CannotCompile(problem)
    compiled: dict[Hashable, Callable[..., Any]] = {}
    runs = []
    with reported_compile(label):
        for piece, orders in zip(pieces, copied, strict=True):
            if not piece.is_static:
                runs.append(piece.module.forward)
                continue
            inputs = [example_of(node) for node in piece.inputs]
            for index, order in orders.items():
                with (like := inputs[index]).fake_mode:
                    inputs[index] = torch.empty_permuted(like.shape, order, dtype=like.dtype, device=like.device)
            key = piece.module.code, _described(inputs)
            if key not in compiled:
                _keep_attention_open(piece)
                compiled[key] = _compile(piece, inputs, is_small)
            runs.append(compiled[key])
    return runs


def _compile(piece: Piece, inputs: list[Any], is_small: bool) -> Callable[..., Any]:
    try:
        return compile_graph(piece.module, inputs, is_small=is_small, keeps_heavy_calls=True)
    except Exception as error:
        if remove_damaged_files(error):
            return _compile(piece, inputs, is_small)
        raise CannotCompile(explain(error)) from error


def _described(inputs: list[Any]) -> str:
    """Their layouts, and which of them share memory."""
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    storages = [tensor.untyped_storage() for tensor in tensors]
    layouts = [(t.shape, t.stride(), t.storage_offset(), t.dtype, storages.index(t.untyped_storage())) for t in tensors]
    return repr((layouts, [None if isinstance(each, Tensor) else each for each in inputs]))


def _keep_attention_open(piece: Piece) -> None:
    for node in piece.module.graph.nodes:
        if node.target is functional.scaled_dot_product_attention and (result := example_of(node)).is_cpu:
            query = node.args[0] if node.args else node.kwargs["query"]
            has_dropout = node.kwargs.get("dropout_p") or any(node.args[4:5])
            if not has_dropout and str(example_of(query).shape) == str(result.shape):
                node.target = torch.ops.graphswitch_torch.attention.default
    piece.module.recompile()
