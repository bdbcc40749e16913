"""Cuts Dynamo's graph of a step into static pieces, which can be captured, and the dynamic ones between them.

A symbol that sets the size of a matmul's rows, such as the batch, is a *bucket symbol*: each of its values gets its own
capture. Any other, such as a position or a cache's length, may change at each call. A node that depends on one is
dynamic. So a decoder is usually cut at each layer's cache and attention.

A static piece works on a copy of whatever a dynamic one or the caller gives it, except for the module's own weights and
buffers. So memory that is written must not cross a cut in a way that a copy would hide.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from graphswitch.graphs.guard import at_line
from graphswitch.graphs.traces.tracer import NotStatic
from graphswitch.ops.runtime import torch_internals
from graphswitch.ops.runtime.torch_internals import example_of, is_module_state, schema_of, tree_leaves, write_count

_MATMULS = ("linear", "matmul", "mm", "addmm", "einsum", "conv1d", "conv2d", "conv3d", "quantised_linear")
_NUMBERS = (torch.SymInt, torch.SymBool, torch.SymFloat)
_MAX_COPIED_BYTES = 1 << 18  # of an argument; a larger one is presumably a cache, and is read where it lies
_MIN_CALLS = 3  # in a static piece that has no matmul


class Piece(NamedTuple):
    """`module` takes the values of `inputs`, and returns those of `outputs`. All are nodes of the whole graph."""

    module: GraphModule
    inputs: list[Node]
    outputs: list[Node]
    is_static: bool


class Partition:
    """Raises NotStatic if nothing in the graph is static.

    Attributes:
        fixed: the placeholders that are the module's weights and buffers, which a capture uses in place.
        buckets: the placeholders of the bucket symbols.
    """

    def __init__(self, graph: GraphModule) -> None:
        self._graph = graph
        self.placeholders = [node for node in graph.graph.nodes if node.op == "placeholder"]
        self._nodes = [node for node in graph.graph.nodes if node.op not in ("placeholder", "output")]
        self._output = next(node for node in graph.graph.nodes if node.op == "output")
        self.results: list[Node] = list(self._output.args[0])
        if any(_name(node) == "_set_grad_enabled" for node in self._nodes):
            raise NotStatic("it switches gradients on")
        self._symbols = self._bucket_symbols()
        self.buckets = [node for node in self.placeholders if _is_number(node) and _symbols_in(node) & self._symbols]
        self.fixed = {node for node in self.placeholders if _is_fixed(node)}
        devices = [
            tensor.device for node in (*self.fixed, *self.placeholders, *self._nodes) for tensor in _tensors(node)
        ]
        self.device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        self._given = {_memory(tensor) for node in self.placeholders for tensor in _tensors(node)}
        self._written = self._written_memory()
        self.loose = set(self.placeholders) - self.fixed  # and the dynamic nodes: their values are not in a capture
        while (more := self._dynamic_nodes()) - self.loose:
            self.loose |= more
        if self._nodes and self.loose.issuperset(self._nodes):
            cause = next((node for node in self._nodes if _name(node) in _MATMULS), self._nodes[0])
            raise NotStatic(line_of("all of its work depends on sizes or memory that change", cause))

    def pieces(self) -> Iterator[Piece]:
        for is_dynamic, run in self._runs():
            inside = set(run)
            used = [each for node in run for each in node.all_input_nodes if each not in inside]
            inputs = list(dict.fromkeys(used if is_dynamic else [*self.buckets, *used]))
            outputs = [node for node in run if not inside.issuperset(node.users)]
            graph = Graph()
            copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
            for node, placeholder in copies.items():
                placeholder.meta = {"example_value": example_of(node)}
            for index, node in enumerate(run):
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].name = f"value_{index}"  # so that the same piece of each layer has the same code
            graph.output(tuple(copies[node] for node in outputs))
            yield Piece(GraphModule(self._graph, graph), inputs, outputs, not is_dynamic)

    def mean_size(self) -> Any:
        """The mean number of elements that a static node makes, in terms of the bucket symbols."""
        made = [_tensors(node) for node in self._nodes if node not in self.loose and not _is_view(node)]
        return sum(tensor.numel() for tensors in made for tensor in tensors) // max(len(made), 1)

    def _runs(self) -> list[tuple[bool, list[Node]]]:
        return [(is_dynamic, list(run)) for is_dynamic, run in groupby(self._nodes, self.loose.__contains__)]

    def _bucket_symbols(self) -> set[Any]:
        numbers = {symbol for node in self.placeholders if _is_number(node) for symbol in _symbols_in(node)}
        weights = {_memory(each) for each in map(example_of, self.placeholders) if isinstance(each, nn.Parameter)}
        reading = [node for node in self._nodes if any(_memory(each) in weights for each in _arguments(node))]
        sized = [node for node in reading if _name(node) in _MATMULS] or self.placeholders
        return {symbol for node in sized if not _is_number(node) for symbol in _symbols_in(node)} & numbers

    def _written_memory(self) -> set[Any]:
        tensors = [tensor for node in (*self.placeholders, *self._nodes) for tensor in _tensors(node)]
        written = {_memory(tensor) for tensor in tensors if tensor.is_inference() or write_count(tensor)}
        for node in self._nodes:  # an op of another library may write without counting
            if isinstance(node.target, torch_internals.OpOverload):
                for declared, given in zip(schema_of(node.target).arguments, node.args, strict=False):
                    if declared.is_write:
                        written |= {_memory(each) for leaf in tree_leaves(given) if leaf for each in _tensors(leaf)}
        return written

    def _dynamic_nodes(self) -> set[Node]:
        """Those that must be dynamic, given the ones that are so far."""
        dynamic, casts = set(self.loose), 0
        for node in self._nodes:
            if _name(node) == "_enter_autocast":
                casts += 1
            elif _name(node) == "_exit_autocast":
                casts -= 1
            if casts or self._varies(node) or self._reads_in_place(node, dynamic):
                dynamic.add(node)
        if dynamic != self.loose:
            return dynamic
        exposed = self._exposed_memory()
        dynamic |= {node for node in self._nodes if exposed & set(map(_memory, (*_tensors(node), *_arguments(node))))}
        for is_dynamic, run in self._runs():
            calls = [node for node in run if _tensors(node) and not _is_view(node)]
            is_short = len(calls) < _MIN_CALLS and not any(_name(node) in _MATMULS for node in run)
            if not is_dynamic and is_short and len(run) < len(self._nodes):
                dynamic.update(run)
        return dynamic

    def _varies(self, node: Node) -> bool:
        """Whether it may do something else at the next call, or is no computation that a capture can hold."""
        around = [node, *node.all_input_nodes]
        if node.op == "get_attr" or not any(_tensors(each) or _is_number(each) for each in around):
            return True
        if any(each.op == "get_attr" or example_of(each) is None for each in node.all_input_nodes):
            return True
        tensors = [tensor for each in around for tensor in _tensors(each)]
        if any(tensor.device != self.device or tensor.layout != torch.strided for tensor in tensors):
            return True
        return any(_symbols_in(each) - self._symbols for each in around)

    def _reads_in_place(self, node: Node, dynamic: set[Node]) -> bool:
        """Whether it needs a dynamic value itself, or one that is too large to copy at each call."""
        loose = [each for each in node.all_input_nodes if each in dynamic]
        if node.target is operator.getitem and isinstance(example_of(node.args[0]), tuple | list):
            return bool(loose)
        own = set(map(_memory, _tensors(node)))
        for tensor in (tensor for each in loose for tensor in _tensors(each)):
            is_large = torch_internals.size_hint(tensor.numel()) * tensor.itemsize > _MAX_COPIED_BYTES
            if _memory(tensor) in own or (is_large and _memory(tensor) in self._given):
                return True
        return False

    def _exposed_memory(self) -> set[Any]:
        """Written memory that a static piece would copy, or that crosses a cut under two names."""
        exposed = {_memory(tensor) for node in self.loose for tensor in _tensors(node)}
        runs = [run for _, run in self._runs()]
        piece_of = {node: index for index, run in enumerate(runs) for node in run} | {self._output: len(runs)}
        crossings: defaultdict[Any, list[range]] = defaultdict(list)
        for node in (*self.placeholders, *self._nodes):
            last = len(runs) if node.op == "placeholder" else max(map(piece_of.__getitem__, node.users), default=0)
            for memory in self._written.intersection(map(_memory, _tensors(node))):
                cuts = range(piece_of.get(node, -1), last)
                if any(set(cuts) & set(other) for other in crossings[memory]):
                    exposed.add(memory)
                crossings[memory].append(cuts)
        return exposed & self._written


def line_of(problem: str, node: Node) -> str:
    """The problem, with the user's line that made the node."""
    places = [line.strip().split('"') for line in (node.stack_trace or "").splitlines() if 'File "' in line]
    own = [(file, rest) for _, file, rest in places if not file.startswith(torch_internals.FOLDER)]
    return at_line(problem, own[-1][0], int(own[-1][1].split()[2].rstrip(","))) if own else problem


def _name(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "").partition(".")[0]


def _tensors(node: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(example_of(node)) if isinstance(leaf, Tensor)]


def _arguments(node: Node) -> list[Tensor]:
    return [tensor for each in node.all_input_nodes for tensor in _tensors(each)]


def _memory(tensor: Tensor) -> object:
    return tensor.untyped_storage() if tensor.layout == torch.strided else id(tensor)


def _is_view(node: Node) -> bool:
    return set(map(_memory, _tensors(node))) <= set(map(_memory, _arguments(node)))


def _is_number(node: Node) -> bool:
    return isinstance(example_of(node), _NUMBERS)


def _is_fixed(node: Node) -> bool:
    example = example_of(node)
    is_state = isinstance(example, nn.Parameter) or (isinstance(example, Tensor) and is_module_state(node))
    return is_state and not free_symbols(example)


def _symbols_in(node: Node) -> set[Any]:
    """In its numbers and its tensors' sizes. Strides do not count, since a capture copies what is not its own."""
    leaves = tree_leaves(example_of(node))
    numbers = [each for leaf in leaves for each in (leaf.shape if isinstance(leaf, Tensor) else [leaf])]
    return {symbol for number in numbers if isinstance(number, _NUMBERS) for symbol in free_symbols(number)}
