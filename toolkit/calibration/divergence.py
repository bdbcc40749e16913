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
    with Engine(original, mode="eager") as before, Engine(saved, mode="eager", device="cpu") as after:
        pairs = ([all_logits(engine, ids[:-1]).log_softmax(1) for engine in (before, after)] for ids in rows.tolist())
        return float(torch.stack([(p.exp() * (p - q)).sum(1).mean() for p, q in pairs]).mean())
