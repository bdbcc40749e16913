"""What we keep for a model between calls. It is kept off the model, which so still pickles and copies."""

import os
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from graphswitch.graphs.runner import Runner
from graphswitch.models.parts import Decoder

from .kv_cache import KVCache


class Resources(NamedTuple):
    kv_cache: KVCache
    runner: Runner


_by_model: WeakKeyDictionary[nn.Module, Resources] = WeakKeyDictionary()
os.register_at_fork(after_in_child=_by_model.clear)  # a thread that the child lacks may hold their locks


def resources_of(model: nn.Module, decoder: Decoder) -> Resources:
    """They are freed with the model, or when its dtype, device or shape has changed."""
    found = _by_model.get(model) or _by_model.setdefault(model, Resources(KVCache(decoder), Runner()))
    if not found.kv_cache.suits(decoder):
        found = _by_model[model] = Resources(KVCache(decoder), Runner())
    return found
