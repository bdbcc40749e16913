"""Reading a user's model. Anything that might make it compute something else than we do is refused."""

import sys
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from graphswitch.eager.cuda.probe import problem_with
from graphswitch.models.internals import ALL_ATTENTION_FUNCTIONS, incompatibility, reason_for
from graphswitch.models.parts import DeltaRule, Linear, Mxfp4, Rope, Router, Scalar
from graphswitch.models.quantised.compressed_tensors import is_compressed, is_its_wrapper, weight_of
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops import Dense, LowRank, RoutedLowRank
from graphswitch.ops.quantised import Quantised
from graphswitch.ops.runtime import torch_internals
from graphswitch.ops.runtime.shapes import FLOATS

from .adapters import choices_among, names_by_row, names_in, routed
from .provenance import (
    is_library_code,
    is_stock,
    methods_called,
    patched_functionals,
    patched_functions,
    patched_methods,
)

P = ParamSpec("P")
R = TypeVar("R")

_LORA = "peft.tuners.lora.layer", "Linear"
_FOR_GRADIENTS = "transformers.modeling_utils", "make_inputs_require_grads"
_ACTIVATIONS = {
    "SiLUActivation": "silu",
    "SiLU": "silu",
    "GELUActivation": "gelu",
    "NewGELUActivation": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "ReLU": "relu",
}


def check_transformers() -> None:
    if (reason := incompatibility()) is not None:
        raise Unsupported(reason)


def refuses_unknown_attributes(read: Callable[P, R]) -> Callable[P, R]:
    """For our code that only reads transformers' objects. A later version may have renamed one of their attributes."""

    @wraps(read)
    def reading(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return read(*args, **kwargs)
        except AttributeError as error:
            if not (kind := type(error.obj)).__module__.startswith("transformers."):
                raise
            raise Unsupported(reason_for(f"{kind.__name__}.{error.name}")) from error

    return reading


def expect(module: Any, kind: str | type) -> Any:
    """The module, if it is of exactly this class: a subclass or a wrapper may compute anything.

    A class of transformers or torch is given by its name, since whatever that name is bound to may be a stranger's.
    """
    if not (is_stock(module, kind) if isinstance(kind, str) else type(module) is kind):
        found = f"{type(module).__module__}.{type(module).__name__}"
        name = kind if isinstance(kind, str) else kind.__name__
        raise Unsupported(f"a {name} has been replaced by {found}; merge or remove adapters and wrappers")
    return module


def linears(*modules: Any) -> Linear:
    """Linear layers side by side, each plain or under PEFT's LoRA."""
    weights: list[Dense] = []
    adapters: list[LowRank | RoutedLowRank] = []
    for module in modules:
        if (type(module).__module__, type(module).__name__) == _LORA:
            adapters += _adapters_of(module, sum(len(weight.matrix) for weight in weights))
            module = module.base_layer
        matrix = module.weight.T if is_stock(module, "Conv1D") else _weight(expect(module, "Linear"))
        weights.append(Dense(matrix, module.bias))
    return Linear(tuple(weights), tuple(adapters))


def _adapters_of(module: Any, column: int) -> Iterator[LowRank | RoutedLowRank]:
    if type(module).forward.__globals__["__name__"] != _LORA[0]:
        raise Unsupported("PEFT's Linear.forward has been patched by other code")
    by_row = names_by_row(module)
    if module.merged and (module.disable_adapters or by_row is not None):
        raise Unsupported("adapters are both merged and disabled or chosen by name; call unmerge_adapter() first")
    if module.disable_adapters or module.merged:
        return
    names = module.active_adapters if by_row is None else choices_among(by_row)
    for choice, name in enumerate(names):
        if name not in module.lora_A:
            continue
        down, up = (expect(half[name], "Linear") for half in (module.lora_A, module.lora_B))
        if name in module.lora_variant or down.bias is not None or up.bias is not None:
            raise Unsupported(f"the adapter {name!r} is not plain LoRA; merge it")
        adapter = LowRank(down.weight, up.weight, float(module.scaling[name]), column)
        yield adapter if by_row is None else routed(adapter, choice, len(names))


def table_of(module: Any, kind: str | type = "Embedding") -> Tensor:
    if expect(module, kind).max_norm is not None:
        raise Unsupported("an embedding with max_norm is not supported")
    return _weight(module)


def _weight(module: Any) -> Tensor:
    try:
        return weight_of(module)
    except ValueError as error:
        raise Unsupported(str(error)) from None


def activation_of(module: Any) -> str:
    if (name := type(module).__name__) not in _ACTIVATIONS or not is_stock(module, name):
        raise Unsupported(f"the activation {name} is not supported")
    return _ACTIVATIONS[name]


def attention_of(module: Any, index: int) -> Any:
    if module.layer_idx != index:
        raise Unsupported(f"layer {index} has layer_idx {module.layer_idx}; renumber the layers")
    if not module.is_causal:
        raise Unsupported("attention that is not causal is not supported")
    if module.training and getattr(module, "attention_dropout", 0):
        raise Unsupported("dropout is active; call model.eval()")
    return module


@refuses_unknown_attributes
def check_untouched(model: Any, takes_adapter_names: bool = False) -> None:
    """Refuse hooks, patched methods, dropout and unknown attention: our ops would skip them all."""
    check_transformers()
    if torch_internals.global_forward_hooks or torch_internals.global_forward_pre_hooks:
        raise Unsupported("a global forward hook is registered; remove it")
    classes: dict[type[nn.Module], list[str]] = {}
    for module in walk(model):
        if (kind := type(module)) not in classes:
            classes[kind] = methods_called(kind)
        if problem := _problem_with(module, classes[kind], takes_adapter_names):
            name = next(name for name, other in model.named_modules() if other is module)
            raise Unsupported(f"{name or 'the model'} {problem}")
    patched = [name for kind, called in classes.items() for name in patched_methods(kind, called)]
    if type(model).__module__.startswith("transformers."):
        for home in sorted({kind.__module__ for kind in classes if kind.__module__.startswith("transformers.models.")}):
            patched += patched_functions(sys.modules[home])
    patched += patched_functionals()
    if patched:
        raise Unsupported(f"{patched[0]} has been patched by other code")
    config = model.config.get_text_config()
    attention = config._attn_implementation
    if attention != "eager" and not (attention == "sdpa" and is_library_code(ALL_ATTENTION_FUNCTIONS["sdpa"])):
        raise Unsupported(f"attn_implementation {attention!r} is not transformers' own 'sdpa' or 'eager'")
    if not getattr(config, "is_causal", True):
        raise Unsupported("attention that is not causal is not supported")


def walk(model: nn.Module) -> Iterator[nn.Module]:
    """As `model.modules()`, without the cost of building every name."""
    pending, seen = [model], set()
    while pending:
        if (module := pending.pop()) not in seen:
            seen.add(module)
            yield module
            pending.extend(child for child in torch_internals.own_modules(module).values() if child is not None)


def is_hooked(module: nn.Module) -> bool:
    return bool(torch_internals.forward_hooks(module) or torch_internals.forward_pre_hooks(module))


def _problem_with(module: nn.Module, methods: list[str], takes_adapter_names: bool) -> str | None:
    for hook in torch_internals.forward_pre_hooks(module).values():
        if not (is_its_wrapper(hook) or (takes_adapter_names and names_in(hook) is not None)):
            return "has a forward hook; remove it"
    if not all(map(_is_harmless, torch_internals.forward_hooks(module).values())):
        return "has a forward hook; remove it"
    if "_original_forward_func" in vars(module):
        return "has been widened by compressed-tensors, as a call on stock does; load the model again"
    has_own_forward = "forward" in vars(module) and not (is_compressed(module) and is_its_wrapper(module.forward))
    if has_own_forward or torch_internals.compiled_call(module) is not None:
        return "has had its forward replaced or compiled; use the plain model"
    if replaced := (vars(module).keys() & methods) - {"forward", "__call__"}:  # Python ignores an instance's __call__
        return f"has had its {min(replaced)} replaced; use the plain model"
    if module.training and isinstance(module, nn.Dropout) and module.p > 0:
        return "is an active dropout; call model.eval()"
    if module.training and vars(module).get("gradient_checkpointing"):
        return "is training with gradient checkpointing; call model.eval()"
    return None


def _is_harmless(hook: object) -> bool:
    """transformers leaves hooks that record outputs when asked to, and one that matters only with gradients."""
    home, name = getattr(hook, "__module__", ""), getattr(hook, "__name__", "")
    return home == "transformers.utils.output_capturing" or (home, name) == _FOR_GRADIENTS


def check_kernels_exist(dtype: torch.dtype, device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise Unsupported(f"the model is on {device.type}, and there are kernels for the CPU and CUDA only")
    if device.type == "cuda" and (problem := problem_with(device)):
        raise Unsupported(problem)
    if dtype not in FLOATS:
        raise Unsupported(f"weights in {dtype} are not supported; use bfloat16, float16 or float32")


def check_parts(model: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> None:
    """Refuse a decoder or an encoder whose weights are not plain tensors of this dtype, on this device."""
    check_kernels_exist(dtype, device)

    def check(parts: tuple[Any, ...], dtypes: tuple[torch.dtype, ...]) -> None:
        for part in parts:
            if isinstance(part, Quantised):
                check((part.codes, part.bias), (torch.uint8, dtype))
            elif isinstance(part, RoutedLowRank):
                check((part.down, part.up), FLOATS)
            elif isinstance(part, tuple):
                own = FLOATS if isinstance(part, Rope | LowRank | DeltaRule | Scalar) else dtypes
                check(part, {Router: (dtype, torch.float32), Mxfp4: (dtype, torch.uint8)}.get(type(part), own))
            elif not isinstance(part, Tensor):
                continue
            elif type(part) not in (Tensor, nn.Parameter) or part.layout != torch.strided:
                raise Unsupported("quantised, sparse or sharded weights are not supported")
            elif part.device != device:
                raise Unsupported(f"the weights are on both {device} and {part.device}; put the model on one device")
            elif part.dtype not in dtypes:
                raise Unsupported(f"the weights mix {dtype} and {part.dtype}; convert them with model.to(dtype)")

    check(model, (dtype,))
