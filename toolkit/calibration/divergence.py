"""How far a quantised model's predictions are from its original's."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graphswitch.engine.engine import Engine
from graphswitch.engine.params import SamplingParams
from graphswitch.models.loaded import LoadedModel
from graphswitch.switch import scopes


def all_logits(engine: Engine, ids: list[int]) -> Tensor:
    """[tokens, vocab], as the engine computes them, with its rounding of activations."""
    hidden = engine.generate([ids], SamplingParams(1, hidden_states=True))[0].hidden_states
    assert hidden is not None
    with scopes.mode("eager"):
        model = engine._open().read().target
        assert isinstance(model, LoadedModel)  # no other model gives hidden states
        return model.plain.logits(hidden[: len(ids)])


def mean_divergence(original: Any, saved: Path, rows: Tensor) -> float:
    """The KL divergence of the saved model from the original, in nats a token."""
    divergences = []
    with Engine(original, mode="eager") as before, Engine(saved, mode="eager", device="cpu") as after:
        for ids in rows.tolist():
            log_p = all_logits(before, ids[:-1]).log_softmax(1)
            log_q = all_logits(after, ids[:-1]).log_softmax(1)
            divergences.append((log_p.exp() * (log_p - log_q)).sum(1).mean())
    return float(torch.stack(divergences).mean())
