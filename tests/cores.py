"""The core, driven by hand."""

import torch

from graphswitch.core.core import EngineCore
from graphswitch.core.kv.kv_cache import KVCache
from graphswitch.core.sharing import core_of
from graphswitch.models import read_model
from graphswitch.models.loaded import LoadedModel
from graphswitch.models.spec import spec_of
from graphswitch.ops.runtime.scope import active_scope


def shared(model):
    """The one that the decorator uses."""
    return core_of(model, spec_of(read_model(model)))


def cache_for(decoder, *sizes, **options):
    return KVCache(spec_of(decoder), *sizes, **options)


def add(core, decoder, requests):
    """In the current scope. Each keeps its logits."""
    model = LoadedModel(decoder)
    for request in requests:
        request.bind(model, active_scope()).collected.logits = []
    core.add(requests)
    return core


def step(core):
    for request in core.step():
        if request.error is not None:
            raise request.error


def run(decoder, requests, core=None):
    """To the end. Returns each request's logits."""
    core = add(core or EngineCore(cache_for(decoder)), decoder, requests)
    while core.scheduler.requests:
        step(core)
    return [torch.stack(request.collected.logits) for request in requests]
