"""Tells transformers' and torch's own code from what has been put in its place, as Liger and Unsloth do.

Any name in those packages can be rebound, so a class or function is known by where it was written.
"""

import inspect
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from torch import nn
from torch.nn import functional

from graphswitch.ops.runtime.torch_internals import CALL_IMPL

_LIBRARIES = ("transformers", "torch", "kernels", "graphswitch")
_CALLED_BY_MODELS = (
    "apply_rotary_pos_emb",
    "apply_rotary_pos_emb_interleave",
    "rotate_half",
    "repeat_kv",
    "eager_attention_forward",
    "create_causal_mask",
    "create_bidirectional_mask",
    "create_bidirectional_sliding_window_mask",
    "create_sliding_window_causal_mask",
    "create_recurrent_attention_mask",
    "create_masks_for_vision_model",
    "_apply_rotary_emb",
    "apply_mask_to_padding_states",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "causal_conv1d_forward",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "l2norm",
)
_FUNCTIONALS = ("linear", "scaled_dot_product_attention", "embedding", "layer_norm", "softmax", "silu", "gelu", "relu")


def is_stock(module: object, name: str) -> bool:
    """Whether it is exactly of the class of that name in `torch.nn` or, if there is none there, in transformers."""
    home = "torch.nn.modules." if hasattr(nn, name) else "transformers."
    return type(module).__name__ == name and type(module).__module__.startswith(home)


def is_library_code(function: Any) -> bool:
    """Whether a function, and all that it wraps, was written in transformers or torch and not patched in."""
    if isinstance(function, nn.Module):  # transformers makes some functions modules, for hub kernels to replace
        return "forward" not in vars(function) and is_library_code(type(function).forward)
    inner = getattr(function, "__wrapped__", None)
    return _is_library(_origin(function)[0]) and (inner is None or is_library_code(inner))


def is_written_in(function: Any, package: str) -> bool:
    return _origin(function)[0].partition(".")[0] == package


def patched_functions(home: ModuleType) -> Iterator[str]:
    """The replaced functions among those that a model's file calls. Another model's of that name may differ too."""
    for name in _CALLED_BY_MODELS:
        if (function := getattr(home, name, None)) is not None:
            file, own_name = _origin(_innermost(function))
            is_borrowed = file.startswith("transformers.models.") and file != home.__name__
            if not is_library_code(function) or is_borrowed or own_name != name:
                yield f"{home.__name__}.{name}"


def patched_functionals() -> Iterator[str]:
    """The replaced functions of `torch.nn.functional` that our ops stand for. SageAttention replaces one."""
    for name in _FUNCTIONALS:
        function = getattr(functional, name)
        if getattr(function, "__name__", "") != name or not (inspect.isbuiltin(function) or is_library_code(function)):
            yield f"torch.nn.functional.{name}"


def patched_methods(kind: type[nn.Module], called: Iterable[str]) -> Iterator[str]:
    """Those of its `methods_called` that other code has replaced. A user's own class has none."""
    if not _is_library(kind.__module__):
        return
    is_modelling = kind.__module__.startswith(("transformers.models.", "transformers.activations"))
    if (
        is_modelling
        and "forward" in vars(kind)
        and _origin(_innermost(kind.forward)) != (kind.__module__, f"{kind.__qualname__}.forward")
    ):
        yield f"{kind.__name__}.forward"
    for name in called:
        if not is_library_code(getattr(kind, name)):
            yield f"{kind.__name__}.{name}"


def methods_called(kind: type[nn.Module]) -> list[str]:
    """`forward`, what leads to it, and the class's own methods that it names."""
    named = getattr(getattr(_innermost(kind.forward), "__code__", None), "co_names", ())
    return ["forward", "__call__", CALL_IMPL, *(name for name in named if _is_method(vars(kind).get(name)))]


def _is_method(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


def _is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARIES


def _origin(function: Any) -> tuple[str, str]:
    """Its file and name, from its code: `functools.wraps` copies the attributes."""
    function = getattr(function, "__func__", function)
    if not isinstance(function, FunctionType):
        return "", ""
    return function.__globals__.get("__name__", ""), function.__code__.co_qualname


def _innermost(function: Any) -> Any:
    if isinstance(function, nn.Module):
        held = (cell.cell_contents for cell in type(function).forward.__closure__ or ())
        function = next((each for each in held if isinstance(each, FunctionType)), None)
    return inspect.unwrap(function)
