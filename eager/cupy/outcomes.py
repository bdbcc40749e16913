from torch import Tensor

from .launch import launch


def step_outcomes(tokens: Tensor, finish: Tensor, scores: Tensor) -> Tensor:
    out = tokens.new_empty(len(tokens), 3)
    launch("outcomes", "step_outcomes", (1,), 64, out, tokens, finish, scores)
    return out
