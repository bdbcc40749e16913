"""Walks over nested tuples, lists and dicts, such as an op's arguments or a decoder's parts."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in a value, through any lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def mapped(tree: Any, kind: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """The tree with the function applied to each leaf of that kind. Several times faster than torch's `tree_map`."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {name: mapped(item, kind, function) for name, item in tree.items()}
    if isinstance(tree, list | tuple):
        make = getattr(tree, "_make", tuple)  # a named tuple keeps its class
        return make(mapped(item, kind, function) for item in tree)
    return tree
