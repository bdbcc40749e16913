import model_of_ops as example
import pytest
import torch

import graphswitch as gs
from graphswitch.eager.cpu import select_instruction_set

NATIVE = f"cpu/{select_instruction_set()}"


@pytest.mark.parametrize("whole", [True, False], ids=["captured", "op by op"])
@pytest.mark.parametrize(
    ("mode", "light", "heavy"),
    [
        ("eager", NATIVE, NATIVE),
        ("replay", NATIVE, NATIVE),
        pytest.param("graph", "inductor", NATIVE, marks=pytest.mark.long),
        ("reference", "definition", "definition"),
    ],
)
def test_the_example_gives_the_same_tokens_in_every_mode(mode, light, heavy, whole, monkeypatch):
    if not whole:
        monkeypatch.setattr(example.Model, "forward", example.Model.forward.__wrapped__)
    torch.manual_seed(0)
    model = example.Model()
    with gs.mode("stock"):
        expected = example.generate(model, [1, 2, 3], 40)
    assert len(set(expected)) > 5
    with gs.mode(mode, strict=True) as scope:
        assert example.generate(model, [1, 2, 3], 40) == expected
    assert scope.report.kernels["rms_norm"] == {light: 40 * 5}
    assert scope.report.kernels["linear"] == {heavy: 40 * 9}
    assert (scope.report.captures > 0) == (mode == "replay" or (mode == "graph" and not whole))
