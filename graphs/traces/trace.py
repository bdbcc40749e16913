"""The calls that one run of a function made, in order, with the layout of every tensor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(eq=False, slots=True)
class Memory:
    """One storage. Views share theirs, so a back end that goes by layouts need not run them."""

    nbytes: int
    constant: Tensor | None = None  # a tensor on it, if its contents depend on no input and no weight


@dataclass(eq=False, slots=True)
class Value:
    """A tensor. `kept` is the tensor itself if it came from outside the function, as a weight does."""

    memory: Memory
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    kept: Tensor | None = None


class Node(NamedTuple):
    """One call of an ATen overload or of one of our ops. Its arguments have values in place of tensors."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    written: tuple[Memory, ...]  # the memory that it fills or changes; none if it only makes views
    is_view: bool


@dataclass(eq=False)
class Trace:
    inputs: list[Value] = field(default_factory=list)
    outside: list[Value] = field(default_factory=list)  # the other tensors that it reads, such as weights
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def prune(self) -> None:
        """Drop the calls whose results nothing needs."""
        needed: set[Value | Memory] = {*self.outputs, *(value.memory for value in self.outputs)}
        needed.update(value.memory for value in self.inputs)  # the caller sees what is written there
        kept = []
        for node in reversed(self.nodes):
            is_check = node.result is None and not node.written  # such as an assertion
            if is_check or any(each in needed for each in (*node.written, *values_in(node.result))):
                kept.append(node)
                for value in values_in((node.args, node.kwargs)):
                    needed.update((value, value.memory))
        self.nodes = kept[::-1]

    @cached_property
    def used(self) -> set[Memory]:
        """The memory that a call reads, or that is returned."""
        computing = [(node.args, node.kwargs) for node in self.nodes if not node.is_view]
        return {value.memory for value in values_in([computing, self.outputs])}

    @cached_property
    def function(self) -> Callable[..., Sequence[Tensor]]:
        """Takes the inputs and gives the outputs. It is straight-line code, which a compiler reads quickly."""
        names = {value: f"t{i}" for i, value in enumerate(self.inputs)}
        namespace: dict[str, Any] = {}

        def constant(value: Any) -> str:
            name = f"c{len(namespace)}"
            namespace[name] = value
            return name

        def text(value: Any) -> str:
            if isinstance(value, Value):
                return names.setdefault(value, f"t{len(names)}")
            if not isinstance(value, list | tuple):
                return repr(value) if value is None or type(value) in (int, bool) else constant(value)
            items = "".join(f"{text(item)}, " for item in value)
            return f"{constant(type(value))}({items})" if hasattr(value, "_fields") else f"[{items}]"

        def assigned(result: Any) -> str:
            """Beside its tensors, a call may return sizes, as cuDNN's attention does."""
            if isinstance(result, list | tuple):
                return f"[{', '.join(map(assigned, result))}]"
            return text(result) if isinstance(result, Value) else "_"

        lines = [f"def traced({', '.join(names.values())}):"]
        names |= {value: constant(value.kept) for value in self.outside}
        for node in self.nodes:
            arguments = [*map(text, node.args), *(f"{name}={text(value)}" for name, value in node.kwargs.items())]
            lines.append(f"    {assigned(node.result)} = {constant(node.target)}({', '.join(arguments)})")
        lines.append(f"    return {text(self.outputs)}")
        exec("\n".join(lines), namespace)
        function: Callable[..., Sequence[Tensor]] = namespace["traced"]
        return function


def values_in(tree: Any) -> Iterator[Value]:
    if isinstance(tree, Value):
        yield tree
    elif isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from values_in(item)
