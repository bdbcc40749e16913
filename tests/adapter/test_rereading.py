"""What a hand-written loop checks between its calls."""

import tiny
import torch

import graphswitch as gs
from graphswitch.graphs.identity import Addresses


def test_a_loops_call_checks_the_weights_addresses_once_and_sees_a_move(model, monkeypatch):
    ids, checks, have_moved = tiny.prompts(1)["input_ids"], [], Addresses.have_moved
    monkeypatch.setattr(Addresses, "have_moved", lambda self: checks.append(self) or have_moved(self))
    with gs.mode("replay", strict=True) as scope, torch.no_grad():
        for _ in range(3):
            before = model(ids).logits
        checks.clear()
        model(ids)
        assert len(checks) == 1
        model.lm_head.weight.data = model.lm_head.weight * 2
        assert torch.equal(model(ids).logits, before * 2)
    assert scope.report.captures == 2
