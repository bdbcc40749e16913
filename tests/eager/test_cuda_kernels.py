"""Every CUDA kernel against its definition: emulated, and on a GPU where there is one."""

import emulation
import pytest
import torch
from torch.utils._pytree import tree_map_only

import graphswitch as gs
from graphswitch import ops
from graphswitch.eager.cuda import kernel_for
from graphswitch.eager.cupy import launch
from graphswitch.ops.fused import gated_linear, qkv_cache_write
from graphswitch.ops.runtime.integers import ceil_div

WITHOUT_A_KERNEL = {
    "dense_attention": "on CUDA, a swapped model keeps torch's own attention",
    "attention_by_token": "likewise",
    "packed_attention": "the built-in encoder runs only on the CPU",
}
"""The ops that have no CUDA kernel, each with the reason."""

OPS = [op for op in emulation.OPS if op.name not in WITHOUT_A_KERNEL]
SLOW = ("quantised_routed", "mxfp4", "causal_conv", "gated_delta", "low_rank")
CASES = [pytest.param(op, False, id=op.name, marks=[pytest.mark.long] * op.name.startswith(SLOW)) for op in OPS] + [
    pytest.param(op, True, id=f"{op.name}-invariant", marks=pytest.mark.long)
    for op in (ops.linear, gated_linear, qkv_cache_write, ops.paged_attention)
]


@pytest.mark.parametrize("op", emulation.OPS, ids=lambda op: op.name)
def test_every_op_has_a_cuda_kernel_or_a_stated_reason(op):
    kernels = [kernel for kernel in op.kernels if kernel.device == "cuda"]
    has_one = any(hasattr(kernel.run.module, op.name) for kernel in kernels)
    assert has_one != bool(WITHOUT_A_KERNEL.get(op.name))


@pytest.mark.parametrize(("op", "invariant"), CASES)
def test_kernel_matches_its_definition(cuda, op, invariant, share, pytestconfig, monkeypatch):
    monkeypatch.setattr(op, "kernels", (emulation.trusted_kernel(op, cuda.device.type),))
    # A case takes a second in the interpreter, and as long on a GPU, where each shape is compiled.
    examples = share(pytestconfig.getoption("examples") // (3 if cuda.device.type == "cpu" else 10))
    with gs.mode(invariant=invariant):
        gs.testing.check_op(
            op, op.kernels[-1].name, examples=examples, seed=pytestconfig.getoption("seed"), compiled=False
        )
    assert op.kernels[-1].name.startswith("cuda/")


@pytest.mark.long
@pytest.mark.parametrize("op", [op for op in OPS if kernel_for(op).name == "cuda/triton"], ids=lambda op: op.name)
def test_the_first_use_check_passes_a_sound_kernel_whatever_its_arguments(cuda, op, pytestconfig):
    gs.testing.check_op(op, op.kernels[-1].name, examples=10, seed=pytestconfig.getoption("seed"), compiled=False)
    assert set(op.kernels[-1].run._trials.values()) <= {""}


def test_linear_where_cublas_may_not_round_early(cuda, share):
    settings, kernel = torch.backends.cuda.matmul, ops.linear.kernels[-1]
    settings.allow_bf16_reduced_precision_reduction = False
    try:
        gs.testing.check_op(ops.linear, kernel.name, examples=share(50), compiled=False)
        assert kernel.run.module.variant(torch.ones(65, dtype=torch.bfloat16))[0] == "cublas"
    finally:
        settings.allow_bf16_reduced_precision_reduction = True


@pytest.mark.parametrize("cuda", ["emulated"], indirect=True)
@pytest.mark.parametrize(("op", "stem"), [(ops.apply_penalties, "penalties"), (ops.filter_logits, "sampling")])
def test_the_shim_notices_a_missing_barrier(cuda, op, stem, monkeypatch):
    source = launch.source_of(stem)
    before, _, after = source.rpartition("  __syncthreads();\n" if stem == "penalties" else "  __syncthreads();  //")
    monkeypatch.setattr(launch, "source_of", lambda stem: before + "//" * (stem == "sampling") + after)
    monkeypatch.setattr(op, "kernels", (kernel_for(op, "cpu"),))
    with pytest.raises(AssertionError, match=r"differs from the definition|different barriers"):
        gs.testing.check_op(op, compiled=False)


def run(cuda, op, *values):
    """The kernel's result, on the CPU. Tensors that are already on the device are passed as they are."""
    with gs.mode("eager", strict=True) as scope:
        result = op(*(value.to(cuda.device) if isinstance(value, torch.Tensor) else value for value in values))
    assert list(scope.report.kernels[op.name]) == [op.kernels[-1].name]
    return result.cpu() if isinstance(result, torch.Tensor) else result


@pytest.mark.long
def test_a_seed_gives_the_cpus_draws_over_a_large_vocabulary(cuda):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(6, 128_256, generator=generator) * torch.tensor([[1.0], [3], [3], [3], [0.1], [3]])
    temperature, seeds, positions = torch.full((6,), 0.8), torch.arange(6) - 2**40, torch.arange(6) * 1000
    top_k, top_p = torch.tensor([0, 50, 0, 5000, 0, 0]), torch.tensor([1, 1, 0.95, 0.9, 0.5, 1])
    settings = temperature, top_k, top_p, torch.tensor([0, 0, 0, 0, 0, 0.01])
    scores = run(cuda, ops.filter_logits, logits, *settings)
    assert torch.equal(scores, ops.filter_logits(logits, *settings))
    tokens = run(cuda, ops.sample_tokens, scores, temperature, seeds, positions)
    assert torch.equal(tokens, ops.sample_tokens(scores, temperature, seeds, positions))
    assert not torch.equal(tokens, scores.argmax(-1))


def test_penalties_reach_every_slice_of_a_large_vocabulary(cuda):
    generator = torch.Generator().manual_seed(0)
    logits, history = torch.randn(2, 9000, generator=generator), torch.randint(9000, (2, 3000), generator=generator)
    settings = [torch.tensor(pair) for pair in ([3000, 2000], [100, 1500], [1.3, 0.7], [0.3, 0.0], [0.0, 0.2])]
    values = logits, history, *settings, torch.tensor([[4095, 4096], [8999, 0]]), torch.full((2, 2), 10**6)
    assert torch.equal(run(cuda, ops.apply_penalties, *values), ops.apply_penalties(*values))


@pytest.mark.parametrize("query_lens", [[1, 0, 1], [1] * 130, [2] * 130], ids=["long", "many rows", "many tiles"])
def test_attention_over_many_spans_and_many_rows(cuda, query_lens):
    generator, rows = torch.Generator().manual_seed(0), len(query_lens)
    seq_lens = torch.tensor([4500, 0, 1] if rows == 3 else [2 + row % 5 for row in range(rows)])
    width = ceil_div(int(seq_lens.max()), 32)
    q = torch.randn(sum(query_lens), 2, 16, generator=generator)
    keys = torch.randn(rows * width, 1, 16, 32, generator=generator)
    cache = keys, torch.randn(rows * width, 1, 32, 16, generator=generator)
    values = (
        q,
        *cache,
        torch.arange(rows * width).view(rows, -1),
        torch.tensor([0, *query_lens]).cumsum(0),
        seq_lens,
        0.5,
    )
    torch.testing.assert_close(run(cuda, ops.paged_attention, *values), ops.paged_attention(*values))


@pytest.mark.parametrize(("bits", "has_bias"), [(16, True), (16, False), (8, False), (4, True)])
def test_a_split_sum_has_the_same_bits_in_one_program_as_in_many(cuda, bits, has_bias):
    generator = torch.Generator().manual_seed(0)
    x, matrix, bias = (torch.randn(shape, generator=generator).bfloat16() for shape in ((70, 300), (40, 300), (40,)))
    weight = ops.Dense(matrix, bias if has_bias else None)
    weight = weight if bits == 16 else ops.quantise(weight, bits)
    weights = [tree_map_only(torch.Tensor, lambda tensor: tensor.to(cuda.device), weight)] * 2
    with gs.mode(invariant=True):
        few, more, many = (
            run(cuda, ops.linear if bits == 16 else ops.quantised_linear, x[:n], weights, True) for n in (3, 12, 70)
        )
    assert torch.equal(few, many[:3]) and torch.equal(more, many[:12])


def test_a_row_may_start_past_element_two_to_the_31(cuda):
    memory = torch.empty(2**31 + 4096, dtype=torch.bfloat16, device=cuda.device)  # only two pages are touched
    far = memory.as_strided((3, 64), (2**30 + 16, 1)).copy_(torch.randn(3, 64))
    near = far.contiguous()
    calls = [
        lambda x: run(cuda, ops.rms_norm, x, near[0], 1e-6),
        lambda x: run(cuda, ops.gated_activation, x, "silu"),
        lambda x: run(cuda, ops.embedding, torch.tensor([2, 0]), x),
        lambda x: run(cuda, ops.last_tokens, x, torch.tensor([0, 3])),
        lambda x: run(cuda, ops.linear, x, [ops.Dense(x)]),
        lambda x: attend(x.view(3, 1, 16, 4), x.view(3, 1, 4, 16)),
    ]

    def attend(keys, values):
        q = run(cuda, ops.rope_cache_write, near[:1, :48], torch.tensor([8]), keys, values)
        where = torch.tensor([[2]]), torch.tensor([0, 1]), torch.tensor([4])
        return run(cuda, ops.paged_attention, q, keys, values, *where, 1.0)

    with gs.mode(invariant=True):
        for call in calls:
            assert torch.equal(call(far), call(far.contiguous()))


def test_an_index_out_of_range_never_reaches_memory(cuda, monkeypatch):
    for op in OPS:  # on the CPU these would raise first
        monkeypatch.setattr(op, "_checks", [])
    wild, ones = torch.tensor([2**40, -(2**40)]), torch.ones(2, 48)
    keys = torch.zeros(1, 1, 16, 4, device=cuda.device)
    cache = keys, keys.mT.contiguous()
    assert run(cuda, ops.embedding, wild, ones).isnan().all()
    assert not run(cuda, ops.last_tokens, ones, torch.tensor([0, 2**40])).any()
    q = run(cuda, ops.rope_cache_write, ones, wild, *cache)
    assert not any(tensor.any() for tensor in cache)
    for invariant in (False, True):
        with gs.mode(invariant=invariant):
            assert not run(cuda, ops.paged_attention, q, *cache, wild[:, None], torch.arange(3), wild.abs(), 1.0).any()
    packed = run(cuda, ops.pack_tokens, wild[:, None], wild, wild.abs(), wild[:, None], 4, 2)
    assert packed[2].tolist() == [-1, -1]


def test_a_wrong_shape_raises_and_an_unusual_dtype_falls_back(cuda):
    x = torch.ones(2, 4, device=cuda.device)
    with pytest.raises(ValueError, match="rms_norm: weight must have shape"):
        run(cuda, ops.rms_norm, x, x[0, :3], 1e-6)
    with pytest.raises(gs.FallbackError, match="takes only plain bfloat16"):
        run(cuda, ops.activation, x.double(), "relu")
