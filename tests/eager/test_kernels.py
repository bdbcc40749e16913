import pytest

import graphswitch as gs
from graphswitch.eager.cpu import INSTRUCTION_SETS
from graphswitch.ops.registry import Op

OPS = [value for value in vars(gs.ops).values() if isinstance(value, Op)]
CASES = [(op, kernel) for op, kernel in gs.testing.kernel_cases() if op in OPS and kernel.startswith("cpu/")]


@pytest.mark.parametrize(("op", "kernel"), CASES, ids=[f"{op.name}-{kernel}" for op, kernel in CASES])
def test_kernel_matches_its_definition(op, kernel, pytestconfig):
    gs.testing.check_op(op, kernel, examples=pytestconfig.getoption("examples"), seed=pytestconfig.getoption("seed"))


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_every_op_has_a_kernel_for_every_instruction_set(op):
    assert {kernel.name for kernel in op.kernels if kernel.device == "cpu"} == {
        f"cpu/{isa}" for isa in INSTRUCTION_SETS
    }
