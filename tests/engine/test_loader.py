"""What an engine keeps from one request to the next."""

import pytest
import tiny

import graphswitch as gs
from graphswitch.engine import client
from graphswitch.models.inspection import registry


def counted(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.mark.parametrize("drafter_is_named", [True, False])
def test_only_a_borrowed_model_is_read_again_and_no_cache_is_made_again(drafter_is_named, tmp_path, monkeypatch):
    tiny.llama().save_pretrained(tmp_path)
    reads, caches = counted(monkeypatch, registry, "described"), counted(monkeypatch, client, "KVCache")
    borrowed = tiny.llama()
    with gs.Engine(tmp_path, speculate=tmp_path if drafter_is_named else borrowed, device="cpu") as engine:
        for _ in range(3):
            engine.generate([5, 6, 7], gs.SamplingParams(6))
            borrowed.model.norm.variance_epsilon *= 2
    assert engine.report.accepted > 0
    assert sum(model is not borrowed for (model,) in reads) == 1 + drafter_is_named
    assert drafter_is_named or sum(model is borrowed for (model,) in reads) > 2
    assert len(caches) == 2
