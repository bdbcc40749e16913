"""A kind of call that has come before skips its launcher, and launches just what the launcher would."""

import re
from pathlib import Path

import pytest
import torch

import graphswitch as gs
from graphswitch import ops
from graphswitch.eager.cuda import plans
from graphswitch.graphs.guard import unguarded

FOLDER = Path(__file__).parents[2] / "eager/triton"


def test_every_launch_can_be_noted():
    for text in map(Path.read_text, FOLDER.glob("*.py")):
        launched = set(re.findall(r"(?m)^ +(_\w+)\[.*\]\(", text))
        assert launched == set(re.findall(r"@Launchable\n@triton.jit.*\ndef (\w+)", text))


def norm(x, weight, eps, residual):
    with gs.mode("eager", strict=True):
        return ops.rms_norm(x, weight, eps, residual)


@pytest.fixture
def planned(monkeypatch):
    runs, run = [], plans.Plan.run
    monkeypatch.setattr(plans.Plan, "run", lambda *args: (runs.append(1), run(*args))[1])
    return runs


def test_a_plan_takes_each_calls_own_tensors_and_numbers(cuda, planned):
    for eps in (0.5, 0.25):
        for _ in range(4):
            x, weight, residual = (torch.randn(shape, device=cuda.device) for shape in ((3, 21), 21, (3, 21)))
            expected = ops.rms_norm.definition(x, weight, eps, stream := residual.clone())
            torch.testing.assert_close(norm(x, weight, eps, residual), expected)
            torch.testing.assert_close(residual, stream)
    assert len(planned) == 4


def test_two_arguments_that_were_one_tensor_stay_two(cuda, planned):
    x, first, second = (torch.randn(5, 23, device=cuda.device).bfloat16() for _ in range(3))
    with gs.mode("eager", strict=True):
        same = [ops.linear(x, [ops.Dense(first), ops.Dense(first)]) for _ in range(3)]
        apart = ops.linear(x, [ops.Dense(first), ops.Dense(second)])
        assert torch.equal(apart[:, 5:], ops.linear(x, [ops.Dense(second)]))
    assert torch.equal(apart[:, :5], same[-1][:, :5]) and not planned


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_launcher_that_also_calls_torch_always_runs(is_hidden):
    x = torch.zeros(2)
    with unguarded() if is_hidden else torch.no_grad():
        _, plan = plans.run_and_plan(lambda: (x.add_(1), None)[1], [x])
    assert plan is None and x.tolist() == [1, 1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it replaces Triton's driver")
def test_a_planned_call_skips_tritons_binder_and_gives_the_driver_the_same_launches(python):
    script = """
        import os
        os.environ.pop("TRITON_INTERPRET", None)
        import torch, graphswitch as gs
        from emulation import host_side
        from graphswitch import ops
        from triton.runtime.jit import JITFunction

        def outline(value):
            if isinstance(value, torch.Tensor):
                return known.get(value.data_ptr(), (value.shape, value.dtype))
            return tuple(map(outline, value)) if isinstance(value, tuple | list) else value

        host_side.install()
        seen, bound, bind = [], [], JITFunction.run
        JITFunction.run = lambda *args, **kwargs: (bound.append(1), bind(*args, **kwargs))[1]
        for _ in range(4):
            x, matrix, other, bias = (torch.empty(shape).bfloat16() for shape in ((1, 512), (32, 512), (16, 512), 16))
            known = {tensor.data_ptr(): index for index, tensor in enumerate((x, matrix, other, bias))}
            with gs.mode("eager", strict=True):
                ops.linear(x, [ops.Dense(matrix), ops.Dense(other, bias)])
            seen.append(outline(host_side.launches))
            host_side.launches.clear()
        print(len(seen[0]), len(bound), seen.count(seen[0]))
    """
    assert python(script).split() == ["2", "4", "4"]
