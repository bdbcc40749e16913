"""An op is one plain PyTorch definition plus kernels. The current mode decides which of them runs."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, cast, overload
from weakref import WeakKeyDictionary

from torch import Tensor, is_grad_enabled
from torch.compiler import assume_constant_result, is_dynamo_compiling
from torch.nn import Parameter

from .dlpack import call_with_arrays, holds_foreign, is_foreign
from .draw import Draw
from .profiling import is_watched, watched
from .scope import Scope, active_scope, default, innermost
from .shapes import TensorType, bind_dims
from .torch_internals import below_swapping, is_autocasting, is_profiling, tracing_context
from .trees import tensors_in

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])
Arguments = dict[str, Any]
Values = tuple[Any, ...]  # all of an op's arguments, in order

DEFINITION = "definition"
REGISTRY: "dict[str, Op[..., Any]]" = {}
"""Every op, by qualified name."""
keeps_kernels = ContextVar("graphswitch_keeps_kernels", default=False)
"""Whether Dynamo is to keep each op's call whole, in place of reading its definition."""
_OWN_TYPES = frozenset((Tensor, Parameter, tuple, list, type(None), bool, int, float, str))
_traced_ops: WeakKeyDictionary[object, list[str]] = WeakKeyDictionary()


class Program(Protocol):
    """Calls of C++ kernels, which run as they are added and again, together, at each replay."""

    nbytes: int

    def add(self, op: str, values: Values, lend: Callable[[int], int], /) -> Any: ...
    def empty(self, size: int, lend: Callable[[int], int], /) -> Tensor: ...
    def add_function(self, address: int, words: Sequence[int], /) -> bool: ...
    def replay(self) -> None: ...
    def launch_ops(self) -> list[str]: ...
    def replay_launch(self, index: int, /) -> None: ...


@dataclass(frozen=True)
class Kernel:
    """`run` takes all of the op's arguments by position, and returns NotImplemented for any it cannot take."""

    name: str
    device: str
    run: Callable[..., Any]
    native: bool = False  # one of our own, which take every valid input and read nothing on the host
    program: type[Program] | None = None  # what captures its calls, on the CPU
    explain: Callable[[Values], str | None] = lambda values: None  # why it has declined these arguments
    module: str = ""  # for a user's kernel, the module whose import registers it


class Op(Generic[P, R]):
    """What `@op` makes of a function. Its public methods are the decorators `kernel`, `check` and `inputs`."""

    def __init__(
        self,
        definition: Callable[P, R],
        shapes: Mapping[str, str],
        mutates: Sequence[str],
        sums_over: str | None,
        exact: bool,
        invariant_over: str | None,
    ) -> None:
        functools.update_wrapper(self, definition)
        self.name = definition.__name__
        self.qualified_name = f"{definition.__module__}.{definition.__qualname__}"
        self.is_built_in = self.qualified_name.startswith("graphswitch.")
        self.definition = definition
        self.signature = inspect.signature(definition)
        self.types = {name: TensorType.parse(declaration) for name, declaration in shapes.items()}
        self.mutates = tuple(mutates)
        self.sums_over = sums_over
        self.exact = exact
        self.invariant_over = invariant_over
        self.kernels: tuple[Kernel, ...] = ()
        # The kernels that it was found for, the first one's `run` if that is C++, and the call's key in a tally.
        self._shortcut: tuple[object, Any, tuple[str, str]] = None, None, ("", "")
        self.describe_inputs: Callable[[Draw], Arguments] | None = None
        # Slightly different arguments whose results are right too, for an op that compares with a threshold.
        self.near_ties: Callable[[Arguments], Iterable[Arguments]] = lambda arguments: ()
        # The length of a call's longest sum, where no one dim gives it. A result of None makes that call exact.
        self.terms: Callable[[Arguments], int | None] | None = None
        # The size of a sum's terms, for an op in which they may be much larger than the result.
        self.term_size: Callable[[Arguments], float] = lambda arguments: 1.0
        self.opaque: Callable[..., Any] | None = None  # what a compiler sees of a heavy op, in place of its definition
        self.fuses: tuple[Op[..., Any], ...] = ()  # the ops that it replaces, unless a user has a kernel for one
        self._checks: list[Callable[..., None]] = []

        parameters = self.signature.parameters
        if any(p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters.values()):
            raise TypeError(f"op {self.name} may not have *args, **kwargs or keyword-only parameters")
        if unknown := {*shapes, *mutates} - parameters.keys():
            raise TypeError(f"op {self.name} has no parameter named {sorted(unknown)[0]!r}")
        if invariant_over is not None and not any(invariant_over in declared.dims for declared in self.types.values()):
            raise TypeError(f"op {self.name} has no dim named {invariant_over!r} in its shapes")
        self._names = tuple(parameters)
        self._optional_tensors = tuple(name for name in shapes if parameters[name].default is None)
        optional = tuple(p.default for p in parameters.values() if p.default is not p.empty)
        required = len(parameters) - len(optional)
        # For each valid number of positional arguments, the defaults that complete the call.
        self._defaults = {required + i: optional[i:] for i in range(len(optional) + 1)}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_dynamo_compiling():  # Dynamo cannot read a ContextVar.
            return cast(R, self._traced(args, kwargs))
        # A decode step comes through here hundreds of times, with cold caches, so the usual case is kept short.
        scope = innermost.get() or default.scope
        if scope is not None and scope.is_fast and scope.is_open and not (scope.interceptor or scope.audit or kwargs):
            kernels, run, call = self._shortcut
            if kernels is not self.kernels:
                self._find_shortcut()
            elif run is not None and not (is_grad_enabled() or is_autocasting() or scope.timers or is_profiling()):
                defaults = self._defaults.get(len(args))
                result: R = NotImplemented if defaults is None else run(*args + defaults)
                if result is not NotImplemented:
                    for tally in scope.tallies:
                        tally[call] += 1
                    return result
        with below_swapping():  # a swapped module may call an op, whose own calls of torch must stay torch's
            return self._dispatch(args, kwargs)

    def _find_shortcut(self) -> None:
        """A first kernel in C++ needs no checks in Python, since it declines any argument that is not torch's."""
        kernels = self.kernels
        if kernels and kernels[0].program:
            self._shortcut = kernels, kernels[0].run, (self.name, kernels[0].name)
        else:
            self._shortcut = kernels, None, (self.name, "")

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
        defaults = None if kwargs else self._defaults.get(len(args))
        values = self.positional(args, kwargs) if defaults is None else args + defaults
        if not _OWN_TYPES.issuperset(map(type, values)) and any(map(is_foreign, values)):
            return self._run_on_arrays(values)
        scope = active_scope()
        may_have_obstacle = is_grad_enabled() or is_autocasting()
        if scope is None or not scope.is_fast or (may_have_obstacle and obstacle(values)):
            return self._run_definition(scope, values)
        if scope.interceptor is None:
            return self.run_kernel(scope, values)
        result: R = scope.interceptor(self, scope, values)
        return result

    def run_kernel(self, scope: Scope, values: Values) -> R:
        """Run the newest kernel that accepts the arguments, or else the definition."""
        if scope.audit is not None:
            return cast(R, scope.audit.op_call(self, scope, values, functools.partial(self.run_kernel, values=values)))
        if is_watched(scope):
            is_on_cpu = all(tensor.is_cpu for tensor in tensors_in(values[:1]))
            return watched(self.name, scope, functools.partial(self._run_first_kernel, scope, values), is_on_cpu)
        return self._run_first_kernel(scope, values)

    def _run_first_kernel(self, scope: Scope, values: Values) -> R:
        for kernel in self.kernels:
            result: R = kernel.run(*values)
            if result is not NotImplemented:
                for tally in scope.tallies:
                    tally[self.name, kernel.name] += 1
                return result
        return self._run_definition(scope, values)

    @overload
    def kernel(self, device: F, /) -> F: ...
    @overload
    def kernel(
        self, device: str = "cpu", *, name: str | None = None, accepts: Callable[..., bool] | None = None
    ) -> Callable[[F], F]: ...
    def kernel(self, device: Any = "cpu", *, name: Any = None, accepts: Any = None) -> Any:
        """Register a kernel, which takes the definition's arguments. The newest that accepts them runs.

        Args:
            device: the device type of the tensors that it works on.
            name: what reports call it; by default, the device and the function's name.
            accepts: given the arguments, says whether the kernel handles them.
        """
        if callable(device):
            return self.kernel()(device)

        def register(function: F) -> F:
            def run(*values: Any) -> Any:
                self.validate(values)
                is_on_device = all(tensor.device.type == device for tensor in tensors_in(values))
                if is_on_device and (accepts is None or accepts(*values)):
                    return function(*values)
                return NotImplemented

            kernel = Kernel(
                name or f"{device}/{function.__name__}", device, run, module=getattr(function, "__module__", "")
            )
            self.kernels = (kernel, *(other for other in self.kernels if other.name != kernel.name))
            return function

        return register

    def check(self, function: F) -> F:
        """Register a function that takes the arguments and raises for those that `shapes` cannot rule out."""
        self._checks.append(function)
        return function

    def inputs(self, function: Callable[[Draw], Arguments]) -> Callable[[Draw], Arguments]:
        """Register the input description: a function that draws one valid set of arguments, by name."""
        self.describe_inputs = function
        return function

    def with_only(self, kernel: Kernel) -> "Op[P, R]":
        """A copy, for tests, that has no other kernel."""
        duplicate = object.__new__(Op)
        vars(duplicate).update(vars(self), kernels=(kernel,))
        return duplicate

    def positional(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """All arguments in order, with defaults filled in."""
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        return bound.args

    def mutated(self, values: Sequence[Any]) -> list[Tensor]:
        """The tensors that a call writes to."""
        return list(tensors_in([values[self._names.index(name)] for name in self.mutates]))

    def validate(self, values: Sequence[Any]) -> dict[str, int]:
        """Raise for arguments that break the op's contract; otherwise return the sizes of its named dims."""
        try:
            dims = self._bind_dims(dict(zip(self._names, values, strict=True)))
            for check in self._checks:
                check(*values)
        except (TypeError, ValueError, IndexError) as error:
            error.args = (f"{self.name}: {error}",)
            raise
        return dims

    def _bind_dims(self, arguments: Mapping[str, Any]) -> dict[str, int]:
        given = {
            name: declared
            for name, declared in self.types.items()
            if arguments.get(name) is not None or name not in self._optional_tensors
        }
        return bind_dims(given, arguments)

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What torch.compile sees of a call. Shapes are checked now, since the definition might broadcast them."""
        if self.opaque is not None and not obstacle((*args, *kwargs.values())):
            return self.opaque(*args, **kwargs)
        if _keeps_kernels():
            return call_by_name(self.qualified_name, *args, **kwargs)
        self._bind_dims(dict(zip(self._names, args, strict=False)) | kwargs)
        return self.traced_definition(*args, **kwargs)

    def traced_definition(self, *args: Any, **kwargs: Any) -> Any:
        _note_traced(self.name)
        return self.definition(*args, **kwargs)

    def _run_on_arrays(self, values: Values) -> R:
        return cast(R, call_with_arrays(self, self.name, dict(zip(self._names, values, strict=True)), self.mutates))

    def _run_definition(self, scope: Scope | None, values: Values) -> R:
        if any(holds_foreign(value) for value in values if isinstance(value, list | tuple)):
            return self._run_on_arrays(values)
        self.validate(values)
        if scope is not None and scope.traits.switches:
            self._report_definition(scope, values)
        definition: Callable[..., R] = self.definition
        return definition(*values)

    def _report_definition(self, scope: Scope, values: Values) -> None:
        if scope.is_fast and (self.kernels or scope.traits.compiles):
            scope.fall_back(f"{self.name} ran its PyTorch definition, because {self._why_no_kernel(values)}")
        for tally in scope.tallies:
            tally[self.name, DEFINITION] += 1

    def _why_no_kernel(self, values: Values) -> str:
        if reason := obstacle(values):
            return reason
        for kernel in self.kernels:
            if reason := kernel.explain(values):
                return reason
        kinds = sorted({f"{tensor.dtype} on {tensor.device.type}" for tensor in tensors_in(values)})
        return f"no kernel accepts its arguments ({', '.join(kinds)})"

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __reduce__(self) -> str:
        """Pickle and copy by name, as a function does."""
        return self.definition.__qualname__


@overload
def op(definition: Callable[P, R], /) -> Op[P, R]: ...
@overload
def op(
    *,
    shapes: Mapping[str, str] | None = None,
    mutates: Sequence[str] = (),
    sums_over: str | None = None,
    exact: bool = False,
    invariant_over: str | None = None,
) -> Callable[[Callable[P, R]], Op[P, R]]: ...
def op(
    definition: Any = None,
    /,
    *,
    shapes: Mapping[str, str] | None = None,
    mutates: Sequence[str] = (),
    sums_over: str | None = None,
    exact: bool = False,
    invariant_over: str | None = None,
) -> Any:
    """Make a plain PyTorch function an op. The function stays its meaning, its fallback and its test oracle.

    Args:
        shapes: declarations such as `{"x": "float[tokens, hidden]"}`, which every call must satisfy.
        mutates: the arguments that it writes to.
        sums_over: the dim of its longest sum, which sets the rounding error that tests allow.
        exact: kernels must give the definition's very bits.
        invariant_over: a dim, such as the rows, along which no entry's bits depend on the other entries.
    """

    def register(function: Callable[P, R]) -> Op[P, R]:
        if not callable(function) or not hasattr(function, "__name__"):
            raise TypeError(f"gs.op decorates a function, not {function!r}")
        made = Op(function, shapes or {}, mutates, sums_over, exact, invariant_over)
        REGISTRY[made.qualified_name] = made
        return made

    return register if definition is None else register(definition)


def traced_ops() -> list[str]:
    """The ops whose definitions have gone into the graph that Dynamo is working on."""
    context = tracing_context()
    return [] if context is None else _traced_ops.setdefault(context, [])


def _note_traced(name: str) -> None:
    traced_ops().append(name)


def _keeps_kernels() -> bool:
    return keeps_kernels.get()


def call_by_name(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """An op's call, as one node of a graph that will not be compiled. Dynamo runs it on fake tensors first."""
    op = REGISTRY[name]
    is_real = all(type(tensor) in _OWN_TYPES for tensor in tensors_in((*args, *kwargs.values())))
    return op(*args, **kwargs) if is_real else op.definition(*args, **kwargs)


for _function in (_note_traced, _keeps_kernels):
    assume_constant_result(_function)  # so Dynamo really calls it, once, as it traces


def obstacle(values: Sequence[Any]) -> str | None:
    """What torch is being asked for that a kernel would ignore."""
    if is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(values)):
        return "gradients are enabled; call it under torch.no_grad()"
    if is_autocasting():
        return "autocast is enabled; convert the tensors instead"
    return None
