"""The generated properties pass a right kernel, and fail each kind of wrong one."""

import ctypes

import pytest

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
    with pytest.raises(ValueError, match="no kernel that can run here"):
        gs.testing.check_op(bare)
    bare.kernel(lambda x: x)
    with pytest.raises(ValueError, match="no input description"):
        gs.testing.check_op(bare)
