"""A CUDA kernel is tried against its definition before it is trusted."""

import errno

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


def test_each_binary_is_tried_once_with_the_real_sizes_and_alignment(untried):
    x, calls = untried(lambda real, *args: real(*args))
    state, real = torch.get_rng_state(), [x, x[:1], x.half(), x[:, :64], x[:, 1:65], x]
    with gs.mode("eager", strict=True) as scope:
        for each in real:
            ops.activation(each, "silu")
        ops.activation(x, "relu")
    trials = [(t.dtype, t.shape[1], t.data_ptr() % 16, kind) for t, kind in calls if all(t is not r for r in real)]
    assert trials == [
        (torch.float32, 300, 0, "silu"),
        (torch.float16, 300, 0, "silu"),
        (torch.float32, 64, 0, "silu"),
        (torch.float32, 64, 4, "silu"),
        (torch.float32, 300, 0, "relu"),
    ]
    assert scope.report.kernels == {"activation": {"cuda/triton": 7}}
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("in_the_trial", [True, False])
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        MemoryError(),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        OSError(errno.ENOSPC, "No space left on device"),
    ],
    ids=repr,
)
def test_a_shortage_is_tried_again_and_never_remembered(untried, error, in_the_trial):
    def launch(real, each, kind):
        if (each is not x) == in_the_trial and next(failures, None) is not None:
            raise error
        return real(each, kind)

    (x, _), failures = untried(launch), iter(range(4))
    with gs.mode("eager", strict=True) as scope:
        with pytest.raises(type(error)):
            ops.activation(x, "relu")
        assert torch.equal(ops.activation(x, "relu"), x.relu())  # at its second try
    assert scope.report.kernels == {"activation": {"cuda/triton": 1}}


@pytest.mark.parametrize(
    ("launch", "reason"),
    [
        (lambda real, x, kind: real(x, kind) * 1.001, "failed its check on .* differs from the definition"),
        (broken, r"could not be built or run on .* \(RuntimeError: out of resources\)"),
        (lambda real, x, kind: real(x, kind) * (1.001 if x.shape[1] == 300 else 1), "failed its check"),
        (lambda real, x, kind: broken(real, x, kind) if x[0, 0] == -2 else real(x, kind), "could not be built or run"),
    ],
    ids=["wrong", "does not build", "wrong at the real size", "fails after its trial"],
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


@pytest.mark.parametrize("tokens", [1, 5])
def test_attention_that_sees_ahead_passes_its_trial(cuda, tokens):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator) for shape in ((tokens, 2, 16), (1, 1, 16, 32), (1, 1, 32, 16))]
    tensors += [torch.tensor([[0]]), torch.tensor([0, tokens]), torch.tensor([tokens])]
    ahead = torch.arange(tokens).flip(0)
    with gs.mode("eager", strict=True):
        out = ops.paged_attention(*(each.to(cuda.device) for each in tensors), 0.2, ahead=ahead.to(cuda.device))
    torch.testing.assert_close(out.cpu(), ops.paged_attention.definition(*tensors, 0.2, ahead=ahead))


def test_a_cpu_install_needs_neither_triton_nor_cupy(python):
    script = """
        import sys
        sys.modules["triton"] = sys.modules["cupy"] = None  # so that importing either fails
        import tiny
        from graphswitch.eager.cuda.probe import problem_with

        for mode in ("eager", "replay", "graph"):
            tiny.generate(tiny.llama(), tiny.prompts(3), mode)
        print([name for name in sys.modules if name.startswith(("graphswitch.eager.triton", "graphswitch.eager.cupy"))])
        print(problem_with(None))
    """
    assert python(script) == "[]\nthe CUDA kernels need triton and cupy; install graphswitch[cuda]\n"
