"""All of torch's private names that graphswitch uses.

A later version may move any of them, and importing this must not fail. Where a public name does the same job, it is
used instead. Otherwise a placeholder that raises `UnknownTorch` takes the name's place, and `incompatibility` gives the
reason to fall back. A name that is found is torch's own object, with no wrapper, so the guard costs a call nothing.
"""

import inspect
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import attrgetter
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import torch
from torch import Tensor, nn

TESTED_VERSION = "2.13.0"

Feature = Literal["models", "swap", "capture", "compile", "testing"]
"""What needs a name. Every feature also needs the names of "models", without which a model runs on stock."""

_missing: dict[Feature, str] = {}  # the first name that each feature lacks


class UnknownTorch(ValueError):
    """A feature that cannot fall back needs something that the installed torch lacks."""


def reason_for(path: str) -> str:
    advice = f"install torch {TESTED_VERSION}, with which this graphswitch is tested"
    return f"torch {torch.__version__} lacks or has changed its {path.replace(':', '.')}; {advice}"


def incompatibility(feature: Feature = "models") -> str | None:
    """Why the feature cannot work with the installed torch, or None if it can. "compile" imports Inductor."""
    path = _missing.get("models") or _missing.get(feature)
    if path is None and feature == "compile":
        path = next((each for each in _FOUND_ON_USE.values() if _find(each) is None), None)
    return None if path is None else reason_for(path)


def _find(path: str) -> Any:
    """The object at "module:attribute", or None if it is gone."""
    try:
        return resolve_name(path)
    except (ImportError, AttributeError):
        return None


def _placeholder(feature: Feature, path: str) -> Any:
    """It is a class, so that it can stand for a base class as well as for a function."""
    _missing.setdefault(feature, path)

    class Missing:
        def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
            raise UnknownTorch(reason_for(path))

    return Missing


def _needed(feature: Feature, path: str) -> Any:
    found = _find(path)
    return _placeholder(feature, path) if found is None else found


def _getter(feature: Feature, example: object, name: str) -> Any:
    """A function that reads a private attribute of objects like the example."""
    if hasattr(example, name):
        return attrgetter(name)
    kind = example if isinstance(example, type) else type(example)
    return _placeholder(feature, f"{kind.__name__}.{name}")


# Names for which a public one does the same job, a little more slowly.


def _is_cpu_or_cuda_autocasting() -> bool:
    return torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")


def _has_same_storage(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def _copy_one_by_one(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


is_autocasting: Callable[[], bool] = _find("torch._C:_is_any_autocast_enabled") or _is_cpu_or_cuda_autocasting
is_alias_of: Callable[[Tensor, Tensor], bool] = _find("torch._C:_is_alias_of") or _has_same_storage
foreach_copy_: Callable[[Sequence[Tensor], Sequence[Tensor]], None] = _find("torch:_foreach_copy_") or _copy_one_by_one
InferenceMode: Callable[[bool], AbstractContextManager[Any]] = _find("torch._C:_InferenceMode") or torch.inference_mode
is_profiling: Callable[[], bool] = _find("torch._C._autograd:_profiler_enabled") or bool
# The public `record_function` is a call through the dispatcher, which a capture would record.
RecordFunction: Callable[[str], AbstractContextManager[Any]] = (
    _find("torch._C._profiler:_RecordFunctionFast") or nullcontext
)
grouped_mm: Callable[..., Tensor] | None = _find("torch:_grouped_mm")

EXTENSION_FILE = inspect.getfile(torch.Generator)
"""The file of `torch._C`, the extension module that loads torch's libraries."""
FOLDER = os.path.join(torch.__path__[0], "")  # noqa: PTH118 - with a separator at its end


def compiled_module_class() -> type:
    """The class of `torch.compile(module)`. Imports Dynamo."""
    found: type | None = _find("torch._dynamo:OptimizedModule")
    return found or type(torch.compile(nn.Identity(), backend="eager"))


# Reading a model, and the state of torch that a call of it runs under.

if TYPE_CHECKING:
    from torch.utils._pytree import tree_flatten as tree_flatten
    from torch.utils._pytree import tree_flatten_with_path as tree_flatten_with_path
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_map as tree_map
    from torch.utils._pytree import tree_map_only as tree_map_only
    from torch.utils._pytree import tree_unflatten as tree_unflatten
else:
    tree_flatten = _needed("models", "torch.utils._pytree:tree_flatten")
    tree_flatten_with_path = _needed("models", "torch.utils._pytree:tree_flatten_with_path")
    tree_leaves = _needed("models", "torch.utils._pytree:tree_leaves")
    tree_map = _needed("models", "torch.utils._pytree:tree_map")
    tree_map_only = _needed("models", "torch.utils._pytree:tree_map_only")
    tree_unflatten = _needed("models", "torch.utils._pytree:tree_unflatten")

write_count: Callable[[Tensor], int] = _getter("models", Tensor, "_version")

_module = nn.Module()
own_modules: Callable[[nn.Module], dict[str, Any]] = _getter("models", _module, "_modules")
own_parameters: Callable[[nn.Module], dict[str, Any]] = _getter("models", _module, "_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = _getter("models", _module, "_buffers")
forward_hooks: Callable[[nn.Module], dict[int, Any]] = _getter("models", _module, "_forward_hooks")
forward_pre_hooks: Callable[[nn.Module], dict[int, Any]] = _getter("models", _module, "_forward_pre_hooks")
compiled_call: Callable[[nn.Module], object] = _getter("models", _module, "_compiled_call_impl")
global_forward_hooks = _needed("models", "torch.nn.modules.module:_global_forward_hooks")
global_forward_pre_hooks = _needed("models", "torch.nn.modules.module:_global_forward_pre_hooks")
CALL_IMPL = "_call_impl"
"""The method between a module's `__call__` and its `forward`."""
_needed("models", f"torch.nn:Module.{CALL_IMPL}")

is_transformed: Callable[[], bool] = _needed("models", "torch._C:_are_functorch_transforms_active")
_jit_tracing_state = _needed("models", "torch._C:_get_tracing_state")
_forward_ad = _needed("models", "torch.autograd.forward_ad")
_needed("models", "torch.autograd.forward_ad:_current_level")


def is_traced_or_transformed() -> bool:
    """By `torch.jit.trace`, by `torch.func` or by forward-mode differentiation."""
    return bool(_jit_tracing_state() or is_transformed() or _forward_ad._current_level >= 0)


# Swapping ATen ops for ours, under dispatch keys.

DispatchKeySet = _needed("swap", "torch._C:DispatchKeySet")
keys_after = _needed("swap", "torch._C:_dispatch_keyset_full_after")
IncludeDispatchKeyGuard = _needed("swap", "torch._C:_IncludeDispatchKeyGuard")
ExcludeDispatchKeyGuard = _needed("swap", "torch._C:_ExcludeDispatchKeyGuard")
SetExcludeDispatchKeyGuard = _needed("swap", "torch._C:_SetExcludeDispatchKeyGuard")
higher_order_ops = _needed("swap", "torch._ops:_higher_order_ops")
higher_order_fallthrough_keys = _needed("swap", "torch._ops:_HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS")
_needed("swap", "torch:ops.aten._grouped_mm")


def _dispatch_key(name: str) -> Any:
    parse = _find("torch._C:_parse_dispatch_key")
    key = None if parse is None else parse(name)
    return _placeholder("swap", f"dispatch key {name}") if key is None else key


SPARE_KEY_NAMES = "TESTING_ONLY_GenericMode", "TESTING_ONLY_GenericWrapper"
"""Two dispatch keys above autograd, to which torch gives no job."""
SPARE_KEYS = [_dispatch_key(name) for name in SPARE_KEY_NAMES]
SPARE_KEY_SET = None if "swap" in _missing else DispatchKeySet(SPARE_KEYS[0]).add(SPARE_KEYS[1])
below_swapping: Callable[[], AbstractContextManager[Any]] = (
    nullcontext if SPARE_KEY_SET is None else partial(ExcludeDispatchKeyGuard, SPARE_KEY_SET)
)
"""A block in which torch's calls are torch's own."""


# Watching torch's calls, to capture or trace a function.

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    TorchDispatchMode = _needed("capture", "torch.utils._python_dispatch:TorchDispatchMode")

schema_of: Callable[[Any], torch.FunctionSchema] = _getter("capture", torch.ops.aten.add.Tensor, "_schema")
OpOverload = type(torch.ops.aten.add.Tensor)
DisableTorchFunction = _needed("capture", "torch._C:DisableTorchFunction")
DisableTorchDispatch = _needed("capture", "torch._C:_DisableTorchDispatch")
if "capture" in _missing:  # nothing is then watched, so there is nothing to switch off
    DisableTorchFunction = DisableTorchDispatch = nullcontext

scoped_library = _needed("testing", "torch.library:_scoped_library")


# Compiling. Dynamo and Inductor take seconds to import, so their names are found when they are used.

_tracing_context = _find("torch._guards:TracingContext.get")
if _tracing_context is None:
    _missing["compile"] = "torch._guards:TracingContext.get"


_context_if_any = _find("torch._guards:TracingContext.try_get")


def is_compiling_here() -> bool:
    """Whether this thread is inside a compiler or an export, which call modules on fake tensors."""
    return torch.compiler.is_compiling() if _context_if_any is None else _context_if_any() is not None


def tracing_context() -> object:
    """An object that stands for the graph which Dynamo is working on, or None if this torch does not say."""
    return None if _tracing_context is None else _tracing_context()


def example_of(node: Any) -> Any:
    """The fake tensors or the symbolic number that stood for a node's value while Dynamo traced it."""
    return node.meta.get("example_value")


def is_module_state(placeholder: Any) -> bool:
    """Whether Dynamo found the tensor among a module's parameters or buffers."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def size_hint(size: Any) -> int:
    """The value that a size had while it was traced, or 0 if it depends on a tensor's values."""
    return int(size if isinstance(size, int) else size.node.hint or 0)


_FOUND_ON_USE = {
    "patch_dynamo_config": "torch._dynamo.config:patch",
    "forget_code": "torch._dynamo:reset_code",
    "CustomGraphPass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    "FailOnRecompileLimitHit": "torch._dynamo.exc:FailOnRecompileLimitHit",
    "TorchDynamoException": "torch._dynamo.exc:TorchDynamoException",
    "mark_unbacked": "torch._dynamo.decorators:mark_unbacked",
    "patch_functorch_config": "torch._functorch.config:patch",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "compile_fx_inner": "torch._inductor.compile_fx:compile_fx_inner",
    "inductor_cache_dir": "torch._inductor.runtime.cache_dir_utils:cache_dir",
    "CppCodeCache": "torch._inductor.codecache:CppCodeCache",
    "CppPythonBindingsCodeCache": "torch._inductor.codecache:CppPythonBindingsCodeCache",
    "PyCodeCache": "torch._inductor.codecache:PyCodeCache",
    "load_library": "torch._inductor.codecache:CppPythonBindingsCodeCache._load_library_inner",
    "clear_build_pool": "torch._inductor.async_compile:AsyncCompile.pool.cache_clear",
}


def __getattr__(name: str) -> Any:
    """Write `torch_internals.compile_fx` where it is used. Importing it by name would import Inductor at once."""
    if name not in _FOUND_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if (found := _find(_FOUND_ON_USE[name])) is None:
        raise UnknownTorch(reason_for(_FOUND_ON_USE[name]))
    return found


def find_if_imported(name: str) -> Any:
    """One of the compiler's names, or None if it is gone or its module has not been imported."""
    path = _FOUND_ON_USE[name]
    return _find(path) if path.partition(":")[0] in sys.modules else None
