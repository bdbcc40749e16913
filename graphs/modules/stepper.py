"""Has Dynamo read a module's call. Its guards and its replay of side effects keep the module's Python right."""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import free_symbols

from graphswitch.graphs.compiler import explain
from graphswitch.graphs.interrupts import holding_ctrl_c
from graphswitch.graphs.runner import IdleBuckets
from graphswitch.graphs.traces.tracer import NotStatic
from graphswitch.ops.runtime import torch_internals
from graphswitch.ops.runtime.registry import call_by_name, keeps_kernels
from graphswitch.ops.runtime.scope import Scope

from .idioms import Rewriting
from .piecewise import Piecewise, Weights

Around = Callable[[Callable[[], Any]], Any]
_MAX_GRAPHS = 16  # of one module. A size or a number that has changed once is a symbol from then on.
_DYNAMO_OPTIONS = {
    "allow_unspec_int_on_nn_module": True,  # a position that the module counts for itself
    "skip_nnmodule_hook_guards": False,  # a hook that is added later must fire
    "specialize_float": True,
    "recompile_limit": _MAX_GRAPHS,
}
# Before 2.13, all threads may share Dynamo's options, so one thread at a time has them patched.
_OPTIONS_LOCK = threading.RLock() if torch.__version__ < "2.13" else nullcontext()
_numbers = itertools.count()


@dataclass
class Call:
    """One call of a module.

    Attributes:
        around: runs the graph. Dynamo itself runs outside it.
        why_not_captured: is filled in, if so.
        why_not_compiled: likewise.
    """

    scope: Scope
    around: Around
    weights: Weights
    why_not_captured: str | None = None
    why_not_compiled: str | None = None


_current: ContextVar[tuple[Call, IdleBuckets, bool]] = ContextVar("graphswitch_module_call")


class _Refused(Exception):
    """As NotStatic, which Dynamo would not let through."""


class _Specialised(Exception):
    """A number that is known to vary has been traced for one value."""


class Stepper:
    """One module's graphs and captures, in one mode. It does not keep the module alive. Raises NotStatic.

    Attributes:
        problems: why Dynamo cannot read the module, for each kind of call in which it has failed.
    """

    def __init__(self, label: str, compiles: bool) -> None:
        if problem := torch_internals.incompatibility("capture") or torch_internals.incompatibility("compile"):
            raise NotStatic(problem)
        torch.compiler.allow_in_graph(call_by_name)
        # Dynamo counts compiles for each code object, and remembers what has varied by its name.
        code = _call.__code__.replace(co_name=f"{label}_{next(_numbers)}")
        backend = partial(_read_graph, f"a step of {label}", compiles)
        compiled = torch.compile(FunctionType(code, globals()), fullgraph=True, backend=backend)
        self._run = torch_internals.patch_dynamo_config(_DYNAMO_OPTIONS)(compiled)
        self._compiles, self._buckets = compiles, IdleBuckets()
        self._rewritten: set[Hashable] = set()  # the kinds of call that need `Rewriting`
        self.problems: dict[Hashable, str] = {}
        weakref.finalize(self, torch_internals.forget_code, code).atexit = False

    def run(self, call: Call, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Raises NotStatic before anything has run."""
        kind = _kind_of_call(args, kwargs)
        if kind in self.problems:
            raise NotStatic(self.problems[kind])
        rewrites = kind in self._rewritten
        current, keeping = _current.set((call, self._buckets, rewrites)), keeps_kernels.set(not self._compiles)
        try:
            # Dynamo changes much of torch's state, and Python's way of running frames.
            with _OPTIONS_LOCK, holding_ctrl_c():
                return self._run(module, args, kwargs, rewrites)
        except (torch_internals.TorchDynamoException, torch_internals.FailOnRecompileLimitHit) as error:
            inner = getattr(error, "inner_exception", error)
            if not rewrites and (isinstance(inner, _Specialised) or "'is_causal' must be bool" in str(error)):
                self._rewritten.add(kind)
            else:
                self.problems[kind] = str(inner) if isinstance(inner, _Refused) else explain(error)
        finally:
            keeps_kernels.reset(keeping)
            _current.reset(current)
        return self.run(call, module, args, kwargs)


def _kind_of_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Enough to tell a prompt from a decode step, so that one can be traced though the other cannot."""
    first = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and not each.is_nested), None)
    return None if first is None else (first.dtype, *(size == 1 for size in first.shape))


def _call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], rewrites: bool) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise NotStatic("torch.compile is disabled here")
    with Rewriting() if rewrites else nullcontext():
        return module(*args, **kwargs)


def _read_graph(label: str, compiles: bool, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    _, _, is_rewritten = _current.get()
    if not is_rewritten and any(isinstance(each, torch.SymInt) and not free_symbols(each) for each in inputs):
        raise _Specialised
    try:
        piecewise = Piecewise(graph, label, compiles)
    except NotStatic as refusal:
        raise _Refused(str(refusal)) from None

    def run(*inputs: Any) -> Any:
        call, buckets, _ = _current.get()
        results, call.why_not_captured = call.around(partial(piecewise.run, inputs, call.scope, buckets, call.weights))
        call.why_not_compiled = piecewise.problem
        return results

    return run
