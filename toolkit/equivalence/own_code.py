"""Judges each call of a model that runs its own code, by what stock makes of the very same arguments and cache."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from graphswitch.graphs.interrupts import holding_ctrl_c
from graphswitch.graphs.traces.tracer import NotStatic
from graphswitch.models.inspection.shallow_copy import shallow_copy
from graphswitch.ops.runtime.tolerance import model_error
from graphswitch.ops.runtime.torch_internals import own_buffers, tree_leaves, tree_map_only
from graphswitch.switch.decoder.paged_cache import make_unpaged
from graphswitch.switch.scopes import Options, opened
from graphswitch.switch.traced.state import State

from .baseline import Widened, forked_rng
from .measures import nan_as_inf, rms


class Errors(NamedTuple):
    """Of one call's logits, or of its first floating result, against the float32 model's."""

    largest: float
    rms: float


class JudgedCall(NamedTuple):
    ours: Errors
    stock: Errors
    floor: float  # the RMS error that float32 rounding accounts for


def judged(model: nn.Module, arguments: tuple[Any, Any], run: Callable[[], Any]) -> tuple[Any, JudgedCall | None]:
    """The result of `run`, which is the call itself."""
    is_narrow = any(weight.itemsize < 4 for weight in model.parameters() if weight.is_floating_point())
    stock = _on_stock(model, arguments, widened=False)
    exact = _on_stock(model, arguments, widened=True) if is_narrow else stock
    result = run()
    if exact is None or stock is None or (ours := _main_result(result)) is None:
        return result, None
    is_ordinary = stock.abs() < torch.finfo(stock.dtype).max / 2  # not a logit that the model has masked
    wanted = exact[is_ordinary].double()
    if not len(wanted):
        return result, None

    def errors(tensor: Tensor) -> Errors:
        if tensor.shape != exact.shape:
            return Errors(math.inf, math.inf)
        wrong = nan_as_inf(tensor[is_ordinary] - wanted)
        return Errors(float(wrong.abs().max()), float(rms(wrong)))

    floor = model_error([]) * float(rms(wanted))
    return result, JudgedCall(errors(ours), errors(stock), floor)


def worst(errors: Sequence[Errors]) -> Errors:
    return Errors(max(each.largest for each in errors), max(each.rms for each in errors))


def _on_stock(model: nn.Module, arguments: tuple[Any, Any], widened: bool) -> Tensor | None:
    """On a shallow copy of the model and a copy of its cache, with the random numbers that the call itself will get."""
    if isinstance(model, PreTrainedModel):
        model_copy, arguments = shallow_copy(model), tree_map_only(Cache, copy.deepcopy, arguments)
    else:
        model_copy, arguments = _with_own_state(model, arguments)
    args, kwargs = tree_map_only(Tensor, _wide if widened else Tensor.clone, arguments)
    if widened:
        for buffers in map(own_buffers, model_copy.modules()):
            buffers.update({name: _wide(buffer) for name, buffer in buffers.items() if buffer is not None})
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Cache):
                _widen_cache(leaf)
    with (
        holding_ctrl_c(),
        opened(Options("stock"), None),
        forked_rng(),
        Widened(torch.float32) if widened else nullcontext(),
    ):
        return _main_result(model_copy(*args, **kwargs))


def _with_own_state(module: nn.Module, arguments: Any) -> tuple[Any, Any]:
    """A user's module may keep its cache in any of its attributes or arguments, so only the weights are shared."""
    try:
        return copy.deepcopy((module, arguments), {id(weight): weight for weight in module.parameters()})
    except (TypeError, RuntimeError) as error:
        name = type(module).__name__
        raise ValueError(
            f"gs.verify runs a copy of {name} and of its arguments, but cannot make one: {error}"
        ) from None


def _widen_cache(cache: Cache) -> None:
    make_unpaged(cache)
    with suppress(NotStatic):
        for holder, name, _ in State(cache).places:
            holder[name] = _wide(holder[name])


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _main_result(result: Any) -> Tensor | None:
    """The logits, or else the first floating tensor. A scalar, such as a loss, comes last."""
    leaves = [getattr(result, "logits", None), *tree_leaves(result)]
    floating = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    return next((leaf for leaf in floating if leaf.ndim), floating[0] if floating else None)
