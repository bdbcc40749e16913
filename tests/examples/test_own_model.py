import own_model as example
import pytest
import torch

import graphswitch as gs


@pytest.mark.parametrize("grows", [False, True])
@pytest.mark.parametrize("mode", ["auto", "replay", pytest.param("graph", marks=pytest.mark.long)])
def test_the_example_gives_the_same_tokens_in_every_mode(mode, grows):
    torch.manual_seed(0)
    model = example.Gpt(layers=1, grows=grows)
    with gs.mode("stock"):
        expected = example.generate(model, [1, 2, 3], 20)
    with gs.mode(mode, strict=True) as scope:
        assert example.generate(model, [1, 2, 3], 20) == expected
    assert len(set(expected)) > 5 and "torch" not in scope.report.kernels["linear"]
    # Inductor's first `cat`, onto an empty cache, has other strides than later ones, so one more step is read anew.
    expected_traced = {"auto": 0, "replay": 18, "graph": 17 if grows else 18}
    assert scope.report.ways.get("traced", 0) == expected_traced[mode]
