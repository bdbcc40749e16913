"""A CUDA kernel is tried against its definition before it is trusted."""

import pytest
import torch

import graphswitch as gs
from graphswitch import ops
from graphswitch.eager.cuda import kernel_for


@pytest.fixture
def untried(cuda, monkeypatch):
    """Puts a function in the place of the activation's launcher, and gives an input and the launcher's calls."""

    def install(launch):
        kernel, calls = kernel_for(ops.activation, cuda.device.type), []
        real = kernel.run.module.activation
        monkeypatch.setattr(ops.activation, "kernels", (kernel,))
        monkeypatch.setattr(kernel.run.module, "activation", lambda *args: calls.append(args) or launch(real, *args))
        return torch.linspace(-2, 2, 600, device=cuda.device).view(2, 300), calls

    return install


def broken(real, x, kind):
    raise RuntimeError("ptxas\nout of resources")


def test_each_dtype_and_variant_is_tried_once(untried):
    x, calls = untried(lambda real, *args: real(*args))
    state = torch.get_rng_state()
    with gs.mode("eager", strict=True) as scope:
        for each, kind in [(x, "silu"), (x[:1], "silu"), (x.half(), "silu"), (x, "relu"), (x, "silu")]:
            ops.activation(each, kind)
    trials = [(each.dtype, kind) for each, kind in calls if each.shape[1] != 300]
    assert trials == [(torch.float32, "silu"), (torch.float16, "silu"), (torch.float32, "relu")]
    assert scope.report.kernels == {"activation": {"cuda/triton": 5}}
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("launch", "reason"),
    [
        (lambda real, x, kind: real(x, kind) * 1.001, "failed its check on .* differs from the definition"),
        (broken, r"could not be built or run on .* \(RuntimeError: out of resources\)"),
        (
            lambda real, x, kind: (broken if x.shape[1] == 300 else lambda real, *args: real(*args))(real, x, kind),
            "built",
        ),
    ],
    ids=["wrong", "does not build", "does not build at the real size"],
)
def test_one_that_fails_gives_way_to_the_definition(untried, launch, reason):
    x, calls = untried(launch)
    with gs.mode("eager") as scope, pytest.warns(gs.FallbackWarning, match=reason) as warnings:
        results = [ops.activation(x, "silu") for _ in range(3)]
    assert all(torch.equal(result, ops.activation.definition(x, "silu")) for result in results)
    assert (len(warnings), scope.report.kernels) == (1, {"activation": {"definition": 3}})
    assert len(calls) <= 2
    with gs.mode("eager", strict=True), pytest.raises(gs.FallbackError, match=reason):
        ops.activation(x, "silu")


def test_a_cpu_install_needs_neither_triton_nor_cupy(python):
    script = """
        import sys
        sys.modules["triton"] = sys.modules["cupy"] = None  # so that importing either fails
        import tiny
        from graphswitch.eager.cuda import missing_library

        for mode in ("eager", "replay", "graph"):
            tiny.generate(tiny.llama(), tiny.prompts(3), mode)
        print([name for name in sys.modules if name.startswith(("graphswitch.eager.triton", "graphswitch.eager.cupy"))])
        print(missing_library())
    """
    assert python(script) == "[]\nthe CUDA kernels need triton and cupy; install graphswitch[cuda]\n"
