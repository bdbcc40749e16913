from torch import Tensor

from .launch import launch


def update_state(tokens: Tensor, *state: Tensor) -> None:
    launch("state", "update_state", (len(tokens),), 32, tokens, *state)
