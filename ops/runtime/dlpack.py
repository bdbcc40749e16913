"""Other frameworks' arrays as tensors and back, by DLPack and with no copy."""

import ctypes
import sys
from collections.abc import Callable, Container
from typing import Any

from torch import Tensor
from torch.utils.dlpack import from_dlpack

from .torch_internals import tree_leaves, tree_map, tree_map_only

_VERSIONED = b"dltensor_versioned"  # the name of a DLPack 1 capsule
_READ_ONLY = 1  # a bit of its flags
_capsule_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("owner", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("view", _DLTensor),
    )


def is_foreign(value: object) -> bool:
    return not isinstance(value, Tensor) and hasattr(type(value), "__dlpack__")


def holds_foreign(value: object) -> bool:
    """Whether there is a foreign array in it, through any lists, tuples and dicts."""
    if isinstance(value, dict):
        return any(map(holds_foreign, value.values()))
    return any(map(holds_foreign, value)) if isinstance(value, list | tuple) else is_foreign(value)


def as_tensor(array: Any, name: str, is_written: bool = False) -> Tensor:
    """A view of the array. torch takes no notice of a read-only flag, and aborts on a negative stride."""
    if isinstance(array, Tensor):
        return array
    if not is_foreign(array):
        raise TypeError(f"{name} must be a tensor or a DLPack array, but is {type(array).__name__}")
    try:
        capsule = array.__dlpack__(max_version=(1, 0))
    except TypeError:
        capsule = array.__dlpack__()
    if _capsule_is_valid(capsule, _VERSIONED):
        managed = _DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, _VERSIONED))
        view, is_read_only = managed.view, bool(managed.flags & _READ_ONLY)
    else:
        view, is_read_only = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")), False
    if view.strides and any(stride < 0 for stride in view.strides[: view.ndim]):
        raise ValueError(f"{name} has a negative stride; pass a copy")
    if is_written and (is_read_only or _framework(array) in ("jax", "jaxlib")):  # JAX sets no flag
        raise ValueError(f"{name} is written in place, but the array is read-only")
    return from_dlpack(array)


def call_with_arrays(
    function: Callable[..., Any], name: str, arguments: dict[str, Any], written: Container[str]
) -> Any:
    """Results are of the framework of the first foreign array, if that has a `from_dlpack`."""
    first = next(filter(is_foreign, tree_leaves(list(arguments.values()))))
    namespace = first.__array_namespace__() if hasattr(first, "__array_namespace__") else sys.modules[_framework(first)]

    def converted(key: str, value: Any) -> Any:
        return tree_map(lambda x: as_tensor(x, f"{name}: {key}", key in written) if is_foreign(x) else x, value)

    result = function(*(converted(key, value) for key, value in arguments.items()))
    if not hasattr(namespace, "from_dlpack"):
        return result
    return tree_map_only(Tensor, lambda tensor: namespace.from_dlpack(tensor.detach()), result)


def _framework(array: object) -> str:
    return type(array).__module__.partition(".")[0]
