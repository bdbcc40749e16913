import pytest
import torch
from sweeps import mostly_long

import graphswitch as gs
from graphswitch.eager.cpu import INSTRUCTION_SETS
from graphswitch.ops.runtime.registry import Op

OPS = [value for value in vars(gs.ops).values() if isinstance(value, Op)]
CASES = [(op, kernel) for op, kernel in gs.testing.kernel_cases() if op in OPS and kernel.startswith("cpu/")]


@pytest.mark.parametrize(("op", "kernel"), CASES, ids=[f"{op.name}-{kernel}" for op, kernel in CASES])
def test_kernel_matches_its_definition(op, kernel, share, pytestconfig):
    examples, seed = (pytestconfig.getoption(name) for name in ("examples", "seed"))
    gs.testing.check_op(op, kernel, examples=share(examples), seed=seed, compiled=False)


@pytest.mark.parametrize("op", mostly_long(OPS, gs.ops.rms_norm, gs.ops.linear), ids=lambda op: op.name)
def test_an_op_traces_and_matches_its_definition_when_compiled(op, pytestconfig):
    gs.testing.check_op(op, op.kernels[0].name, examples=1, seed=pytestconfig.getoption("seed"))


@pytest.mark.long
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_a_right_kernel_raises_no_false_alarm_over_50_seeds(op):
    for seed in range(1, 51):
        gs.testing.check_op(op, op.kernels[0].name, examples=3, seed=seed, compiled=False)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_every_op_has_a_kernel_for_every_instruction_set(op):
    assert {kernel.name for kernel in op.kernels if kernel.device == "cpu"} == {
        f"cpu/{isa}" for isa in INSTRUCTION_SETS
    }


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("inputs", [1025, 2100])
def test_the_largest_blocks_of_tokens_over_several_slabs(isa, inputs):
    kernel = next(kernel for kernel in gs.ops.linear.kernels if kernel.name == f"cpu/{isa}")
    generator = torch.Generator().manual_seed(0)
    x, matrix = (torch.randn(rows, inputs, generator=generator) for rows in (600, 70))
    for tokens in (141, 255, 256, 600):
        arguments = x[:tokens], [gs.ops.Dense(matrix / 40)], False
        torch.testing.assert_close(kernel.run(*arguments), gs.ops.linear.definition(*arguments), rtol=0, atol=2e-5)
