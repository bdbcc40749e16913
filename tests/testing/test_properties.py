"""The generated properties pass a right kernel, and fail each kind of wrong one."""

import ctypes

import pytest
import torch
from hypothesis import given

import graphswitch as gs


def row_sums_with(kernel):
    @gs.op(shapes={"x": "float[rows, width]"}, sums_over="width")
    def row_sums(x):
        return x.float().sum(1).to(x.dtype)

    row_sums.inputs(lambda draw: {"x": draw.floats(draw.size(0, 4), draw.size(1, 300))})
    row_sums.kernel(kernel)
    return row_sums


def right(x):
    return x.flip(1).double().sum(1).to(x.dtype)


def drops_the_tail(x):
    return right(x[:, : x.shape[1] // 8 * 8])


def sums_in_half_precision(x):
    return sum(x.unbind(1))


def ignores_strides(x):
    return right(x.as_strided(x.shape, (x.stride(0), min(1, x.stride(1)))))


def changes_its_input(x):
    out = right(x)
    x[:1, :1] = 0
    return out


def writes_past_its_output(x):
    out = x.new_empty(len(x)).copy_(right(x))
    if len(x):
        ctypes.memset(out.data_ptr() + out.nbytes, 0, 1)
    return out


def returns_float32(x):
    return right(x).float()


def test_a_right_kernel_passes():
    assert gs.testing.check_op(row_sums_with(right)) is None


@pytest.mark.parametrize(
    ("kernel", "complaint"),
    [
        (drops_the_tail, "differs from the definition"),
        (sums_in_half_precision, "differs from the definition"),
        (ignores_strides, "differs from the definition"),
        (changes_its_input, "changed its input x"),
        (writes_past_its_output, "wrote outside a tensor"),
        (returns_float32, r"is float32\[\d\], not"),
        (lambda x: NotImplemented, "accepted none"),
    ],
)
def test_a_wrong_kernel_fails(kernel, complaint):
    with pytest.raises(AssertionError, match=complaint):
        gs.testing.check_op(row_sums_with(kernel))


def test_an_op_that_cannot_be_tested_says_what_it_lacks():
    bare = gs.op(lambda x: x)
    with pytest.raises(ValueError, match="no kernel named 'fast' that can run here"):
        gs.testing.check_op(bare, "fast")
    bare.kernel(lambda x: x)
    with pytest.raises(ValueError, match="no input description"):
        gs.testing.check_op(bare)


def test_a_result_that_is_frozen_once_its_input_keeps_one_address_fails_in_replay():
    remembered = {}

    def remembers_by_identity(x):
        return remembered.setdefault(id(x), (x, right(x)))[1]

    with pytest.raises(AssertionError, match="replayed: in call 2, output 0 differs"):
        gs.testing.check_op(row_sums_with(remembers_by_identity))


def test_returning_its_own_input_fails_opcheck():
    @gs.op(shapes={"x": "float[rows]"})
    def same(x):
        return x.clone()

    same.inputs(lambda draw: {"x": draw.floats(draw.size(1, 4))})
    same.kernel(lambda x: x)
    with pytest.raises(AssertionError, match="opcheck: test_schema"):
        gs.testing.check_op(same)


def test_a_definition_that_compiles_to_something_else_or_not_at_all_fails():
    def check(definition, **options):
        op = gs.op(definition)
        op.inputs(lambda draw: {"x": draw.floats(4, dtype=torch.float32)})
        gs.testing.check_op(op, **options)

    with pytest.raises(AssertionError, match="compiled: output 0 differs"):
        check(lambda x: x + torch.compiler.is_compiling())
    with pytest.raises(AssertionError, match=r"cannot be compiled.*pass compiled=False"):
        check(lambda x: x + 1 if x[0] > 0 else x - 1)


def test_batch_invariance_is_checked_only_where_it_is_claimed():
    def make(**claim):
        op = gs.op(shapes={"x": "float32[rows, width]"}, sums_over="width", **claim)(lambda x: x.sum(1))
        op.inputs(lambda draw: {"x": draw.floats(draw.size(1, 4), 300, dtype=torch.float32)})
        op.kernel(lambda x: x.contiguous().sum(1) if len(x) > 1 else x.double().sum(1).float())
        return op

    gs.testing.check_op(make(), compiled=False)
    with pytest.raises(AssertionError, match="changed with the other rows"):
        gs.testing.check_op(make(invariant_over="rows"), compiled=False)
    with pytest.raises(TypeError, match="no dim named 'tokens'"):
        make(invariant_over="tokens")


@given(gs.testing.arguments(gs.ops.rms_norm))
def test_the_strategy_gives_valid_arguments_by_name(arguments):
    assert gs.ops.rms_norm(**arguments).shape == arguments["x"].shape
