"""torch's heavy ops, written with ours. Each gives None for a call that is better left to torch, errors included."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import graphswitch.ops as ops
from graphswitch.graphs.definitions import COMPILED_DEFINITIONS
from graphswitch.models.side_table import kept_for
from graphswitch.ops import Dense
from graphswitch.ops.runtime.scope import Scope, active_scope
from graphswitch.ops.runtime.shapes import FLOATS
from graphswitch.ops.runtime.torch_internals import is_autocasting

from .beams import sharing
from .limits import Limits, limits_in
from .quantised_weights import QuantisedCopies

_PLAIN = (Tensor, nn.Parameter)
GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_MIN_DEPTH = 16  # of a matmul of two activations; less is an outer product or the like


class Swap(NamedTuple):
    limits: Limits
    copies: QuantisedCopies | None
    takes_bmm_and_conv: bool
    takes_any: bool = True  # if not, torch's ops do not even pass through Python


def swap_for(model: nn.Module, scope: Scope, copies: QuantisedCopies | None, limits: Limits | None = None) -> Swap:
    limits, weight = limits or limits_in(scope), next(model.parameters(), None)
    if copies is not None or weight is None or weight.dtype not in FLOATS or is_autocasting():
        return Swap(limits, copies, takes_bmm_and_conv=True)
    sizes = limits.of(weight)
    takes_any = sizes.tokens > 0 or _may_have_experts(model)
    return Swap(limits, None, sizes.takes_bmm_and_conv, takes_any)


def _may_have_experts(model: nn.Module) -> bool:
    return kept_for(model, "has stacks", lambda: any(weight.ndim == 3 for weight in model.parameters()))


def _are_alike(x: Tensor, *others: Tensor | None) -> bool:
    """Whether they are plain tensors that the kernels take, of one dtype and device."""
    dtype, device = x.dtype, x.get_device()  # a number is quicker to get than a device
    for tensor in (x, *others):
        if tensor is None:
            continue
        is_plain = type(tensor) in _PLAIN and tensor.layout is torch.strided and (tensor.is_cpu or tensor.is_cuda)
        if not is_plain or tensor.dtype is not dtype or tensor.get_device() != device:
            return False
    return dtype in FLOATS and not x.is_nested


def linear(swap: Swap, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not _are_alike(x, matrix, bias) or matrix.ndim != 2 or not x.ndim:
        return None
    (*rows, depth), (outputs, inputs), size = x.shape, matrix.shape, x.numel()
    if depth != inputs or not (size and outputs) or (bias is not None and bias.shape != (outputs,)):
        return None
    if (beams := sharing(x)) > 1 and (once := linear(swap, x[::beams].contiguous(), matrix, bias)) is not None:
        return once.repeat_interleave(beams, dim=0)
    if swap.copies is not None and (copy := swap.copies.of(matrix)) is not None:
        return ops.quantised_linear(x.reshape(-1, depth), (copy._replace(bias=bias),)).view(*rows, outputs)
    tokens, sizes = size // depth, swap.limits.of(x)
    if tokens > sizes.tokens_for(matrix):
        return None
    op = ops.linear if tokens <= sizes.few_tokens else ops.bulk_linear
    return op(x.reshape(-1, depth), (Dense(matrix, bias),)).view(*rows, outputs)


def mm(swap: Swap, x: Tensor, matrix: Tensor) -> Tensor | None:
    return addmm(swap, None, x, matrix)


def addmm(
    swap: Swap, bias: Tensor | None, x: Tensor, matrix: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor | None:
    is_plain = beta == alpha == 1 and x.ndim == matrix.ndim == 2 and _are_alike(matrix) and 1 in matrix.stride()
    return linear(swap, x, matrix.T, bias) if is_plain else None


def bmm(swap: Swap, x: Tensor, matrices: Tensor) -> Tensor | None:
    if not (_are_alike(x, matrices) and x.ndim == matrices.ndim == 3 and x.numel() and matrices.numel()):
        return None
    count, _, depth = x.shape
    if matrices.shape[:2] != (count, depth) or depth < _MIN_DEPTH or 1 not in matrices.stride()[1:]:
        return None
    y = _routed(swap, x.transpose(0, 1), matrices.mT, None, swap.limits.of(x).takes_bmm_and_conv)
    return None if y is None else y.transpose(0, 1).contiguous()


def grouped_mm(
    swap: Swap, x: Tensor, matrices: Tensor, ends: Any = None, bias: Any = None, dtype: Any = None
) -> Tensor | None:
    """Rows that are sorted by expert, as transformers' experts give them."""
    if not (_are_alike(x, matrices) and x.ndim == 2 and matrices.ndim == 3 and x.numel() and bias is dtype is None):
        return None
    if ends is None or ends.shape != matrices.shape[:1] or x.shape[1] != matrices.shape[1]:
        return None
    rows = torch.arange(len(x), device=x.device, dtype=ends.dtype)
    experts = torch.searchsorted(ends[:-1], rows, right=True)[:, None]
    y = _routed(swap, x[:, None], matrices.mT, experts, len(x) <= swap.limits.for_experts(matrices.mT) * len(matrices))
    return None if y is None else y[:, 0]


def _routed(swap: Swap, x: Tensor, matrices: Tensor, experts: Tensor | None, pays: bool) -> Tensor | None:
    if swap.copies is not None and (copy := swap.copies.of(matrices)) is not None:
        return ops.quantised_routed_linear(x, (copy,), experts)
    return ops.routed_linear(x, (Dense(matrices),), experts) if pays else None


def attention(
    swap: Swap,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if dropout or not (_are_alike(q, keys, values) and q.ndim == keys.ndim == values.ndim == 4):
        return None
    (rows, heads, queries, dims), (key_rows, kv_heads, length, key_dims) = q.shape, keys.shape
    if (key_rows, key_dims) != (rows, dims) or values.shape[:3] != (rows, kv_heads, length):
        return None
    if not (q.numel() and values.numel()):
        return None
    if heads != kv_heads and not (enable_gqa and heads % kv_heads == 0):
        return None
    if queries > swap.limits.of(q).queries:
        return None
    if mask is not None:
        shape = rows, heads, queries, length
        fits = 2 <= mask.ndim <= 4 and all(a in (1, b) for a, b in zip(mask.shape[::-1], shape[::-1], strict=False))
        is_plain = type(mask) in _PLAIN and mask.dtype in (torch.bool, q.dtype, torch.float32)
        if is_causal or not (fits and is_plain and mask.device == q.device):
            return None
        mask = mask.expand(shape)
    scale = dims**-0.5 if scale is None else scale
    if queries == 1 and not is_causal and (beams := sharing(keys, values)) > 1:

        def as_queries(tensor: Tensor) -> Tensor:
            return torch.unflatten(tensor[:, :, 0], 0, (-1, beams)).transpose(1, 2)

        mask = None if mask is None else as_queries(mask)
        y = _by_token(as_queries(q), keys[::beams], values[::beams], scale, mask, False)
        return y.view(rows, heads, 1, -1)
    # torch lays out its result as q is laid out, and a model's `view` of it may count on that.
    if queries == 1 or q.is_contiguous() or not q.is_cpu or values.shape[3] != dims:
        return ops.dense_attention(q, keys, values, scale, mask, is_causal)
    y = _by_token(q, keys, values, scale, mask, is_causal).transpose(1, 2)
    is_by_token = q.stride(1) < q.stride(2) and (rows == 1 or q.stride(2) < q.stride(0))
    return y if is_by_token else torch.empty_like(q).copy_(y)


def _by_token(*values: Any) -> Tensor:
    if ops.dense_attention.kernels[0].native:
        return ops.attention_by_token(*values)
    return ops.dense_attention(*values).transpose(1, 2).contiguous()  # a user's kernel must not be skipped


def layer_norm(
    swap: Swap, x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor | None:
    if not _is_row_norm(x, shape, weight, bias):
        return None
    bias = torch.zeros_like(weight) if bias is None else bias
    return _run(ops.layer_norm, x.contiguous().view(-1, shape[0]), weight, bias, eps).view(x.shape)


def rms_norm(swap: Swap, x: Tensor, shape: Sequence[int], weight: Any = None, eps: Any = None) -> Tensor | None:
    if not (_is_row_norm(x, shape, weight, None) and x.is_contiguous()) or eps is None:  # torch would keep x's layout
        return None
    return _run(ops.rms_norm, x.view(-1, shape[0]), weight, eps).view(x.shape)


def _is_row_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None) -> bool:
    if weight is None or not (_are_alike(x, weight, bias) and x.is_cpu and x.numel()):
        return False
    return x.shape[-1:] == weight.shape == tuple(shape) and (bias is None or bias.shape == weight.shape)


def gelu(swap: Swap, x: Tensor, *, approximate: str = "none") -> Tensor | None:
    return _activation(x, GELUS.get(approximate))


def silu(swap: Swap, x: Tensor) -> Tensor | None:
    return _activation(x, "silu")


def _activation(x: Tensor, kind: str | None) -> Tensor | None:
    if kind is None or not (_are_alike(x) and x.is_cpu and x.ndim and x.numel()):
        return None
    is_in_rows = x.is_contiguous() or (x.stride(-1) == 1 and list(x.stride()) == sorted(x.stride(), reverse=True))
    return _run(ops.activation, x.reshape(-1, x.shape[-1]), kind).view(x.shape) if is_in_rows else None


def _run(op: Callable[..., Tensor], *values: Any) -> Tensor:
    """On its kernel, even in `graph`, where compiling this one call would only take time."""
    scope = active_scope()
    if scope is None or scope.interceptor is not COMPILED_DEFINITIONS:
        return op(*values)
    with scope.inner("eager"):
        return op(*values)


def convolution(
    swap: Swap,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor | None:
    """As a linear layer over windows, where that is a vision tower's patches or a speech model's first layers."""
    if not (_are_alike(x, weight, bias) and x.ndim == weight.ndim and x.shape[1] == weight.shape[1] * groups):
        return None
    sizes = weight.shape[2:]
    stride = list(stride) * len(sizes) if len(stride) == 1 else list(stride)  # one number stands for every dim
    padding = list(padding) * len(sizes) if len(padding) == 1 else list(padding)
    fits = len(stride) == len(padding) == len(sizes) and min(padding) >= 0 and min(stride) > 0 and x.numel()
    if not fits or groups != 1 or set(dilation) != {1} or not swap.limits.of(x).takes_bmm_and_conv:
        return None
    if any(length + 2 * more < size for length, more, size in zip(x.shape[2:], padding, sizes, strict=True)):
        return None
    if len(sizes) > 1 and list(sizes) != stride:  # windows that overlap both ways would take many times the memory
        return None
    windows = functional.pad(x, [more for more in padding[::-1] for _ in range(2)]) if any(padding) else x
    for dim, (size, step) in enumerate(zip(sizes, stride, strict=True), 2):
        windows = windows.unfold(dim, size, step)
    y = linear(swap, windows.movedim(1, 1 + len(sizes)).flatten(1 + len(sizes)), weight.flatten(1), bias)
    return None if y is None else y.movedim(-1, 1).contiguous()


def named_convolution(
    swap: Swap, x: Tensor, weight: Tensor, bias: Any = None, stride: Any = (1,), padding: str = "valid", *rest: Any
) -> Tensor | None:
    """Its padding is a word, as in SigLIP's patches."""
    return convolution(swap, x, weight, bias, stride, (0,), *rest) if padding == "valid" else None


HEAVY_OPS: dict[str, Callable[..., Tensor | None]] = {
    "linear": linear,
    "mm": mm,
    "addmm": addmm,
    "_grouped_mm": grouped_mm,
    "scaled_dot_product_attention": attention,
    # These are light. With our kernels in every mode, a capture holds them natively and still gives eager's bits.
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "gelu": gelu,
    "silu": silu,
}
BMM_AND_CONV: dict[str, Callable[..., Tensor | None]] = {
    "bmm": bmm,
    "conv1d": convolution,
    "conv2d": convolution,
    "conv1d.padding": named_convolution,
    "conv2d.padding": named_convolution,
}
