import copy
import pickle

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

import graphswitch as gs
from graphswitch.ops import Dense, embedding, linear, rms_norm
from graphswitch.ops.runtime.registry import Op
from graphswitch.ops.runtime.trees import tensors_in
from graphswitch.testing.drawing import HypothesisDraw

OPS = [value for value in vars(gs.ops).values() if isinstance(value, Op)]


@pytest.fixture
def scale():
    @gs.op(shapes={"x": "float[rows, width]"})
    def scale(x, factor=2.0):
        return x * factor

    return scale


def test_an_op_imported_before_the_scope_switches():
    x, weight = torch.ones(2, 4), torch.ones(4)
    for mode, ran in {"eager": [rms_norm.kernels[0].name], "reference": ["definition"], "stock": []}.items():
        with gs.mode(mode) as scope:
            assert torch.equal(rms_norm(x, eps=0.0, weight=weight), x)
        assert list(scope.report.kernels.get("rms_norm", {})) == ran


def test_a_users_kernel_runs_only_in_eager_and_only_for_what_it_accepts(scale):
    @scale.kernel
    def general(x, factor):
        return x * factor

    @scale.kernel("cpu", name="narrow", accepts=lambda x, factor: x.shape[1] < 4)
    def narrow(x, factor):
        return x * factor

    @scale.kernel("cuda")
    def elsewhere(x, factor):
        raise AssertionError

    with gs.mode(strict=True) as scope:
        assert scale(torch.ones(1, 2)).tolist() == [[2, 2]]
        scale(torch.ones(1, 9), factor=3)
        with gs.mode("reference"):
            scale(torch.ones(1, 2))
    assert scope.report.kernels == {"scale": {"narrow": 1, "cpu/general": 1, "definition": 1}}


def test_an_op_without_kernels_runs_its_definition_and_is_no_fallback(scale):
    with gs.mode(strict=True) as scope:
        assert scale(torch.ones(1, 1)).item() == 2
    assert scope.report.kernels == {"scale": {"definition": 1}}


def test_arguments_that_no_kernel_takes_fall_back_visibly():
    x = torch.ones(2, 4, dtype=torch.float64)
    with gs.mode(), pytest.warns(gs.FallbackWarning, match="rms_norm .*torch.float64 on cpu"):
        assert torch.equal(rms_norm(x, x[0], 0.0), x)


def test_gradients_flow_through_the_definition():
    weight = torch.ones(3, 4, requires_grad=True)
    with gs.mode(), pytest.warns(gs.FallbackWarning, match="gradients"):
        linear(torch.ones(2, 4), [Dense(weight)]).sum().backward()
    assert torch.equal(weight.grad, torch.full((3, 4), 2.0))


def test_a_lazily_negated_view_is_not_read_raw():
    x = torch.complex(torch.zeros(1, 4), torch.ones(1, 4)).conj().imag
    with gs.mode(), pytest.warns(gs.FallbackWarning):
        assert gs.ops.activation(x, "relu").tolist() == [[0, 0, 0, 0]]


def test_ops_pickle_and_copy_by_name():
    assert pickle.loads(pickle.dumps(linear)) is copy.deepcopy(linear) is linear


def test_a_bad_declaration_is_refused():
    with pytest.raises(ValueError, match="cannot read the shape"):
        gs.op(shapes={"x": "real(rows)"})(lambda x: x)
    with pytest.raises(TypeError, match="no parameter named 'y'"):
        gs.op(mutates=["y"])(lambda x: x)


X = torch.ones(2, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rms_norm(X, X[0, :3], 0.1), ValueError, r"rms_norm: weight .* \[hidden\], but has \[3\]; hidden is 4"),
        (lambda: rms_norm(X[0], X[0], 0.1), ValueError, r"x must have shape \[tokens, hidden\], but has \[4\]"),
        (lambda: rms_norm(X.long(), X[0], 0.1), TypeError, "x must have a floating dtype, but has torch.int64"),
        (lambda: rms_norm([1.0], X[0], 0.1), TypeError, "x must be a tensor, but is list"),
        (lambda: rms_norm(X, X[0].to("meta"), 0.1), ValueError, "one device"),
        (lambda: rms_norm(X), TypeError, "rms_norm: missing .* 'weight'"),
        (lambda: linear(X, [Dense(X.half())]), TypeError, "matrix must have the dtype of x, torch.float32"),
        (lambda: linear(X, X), TypeError, "list of one or more gs.ops.Dense"),
        (lambda: embedding(torch.tensor([2]), X), IndexError, "embedding: token_ids holds 2, .* below 2"),
        (lambda: embedding(torch.tensor([-1]), X), IndexError, "token_ids holds -1"),
        (lambda: gs.ops.activation(X, "swoosh"), ValueError, "silu, .* but is 'swoosh'"),
    ],
)
def test_bad_arguments_get_the_same_clear_error_in_every_mode(mode, call, error, message):
    with gs.mode(mode, strict=True):
        with pytest.raises(error, match=message):
            call()
        assert torch.equal(rms_norm(X, X[0], 0.0), X)


SPOILERS = [
    lambda t: t[None],
    lambda t: t[1:],
    lambda t: t[..., 1:],
    lambda t: t[..., :0],
    lambda t: t.to(torch.int32),
    lambda t: t.long() if t.is_floating_point() else t.float(),
    lambda t: t + 2**40,
    lambda t: t - 3,
    lambda t: t * 2,
]


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
@hypothesis.settings(max_examples=80)
@hypothesis.given(data=st.data())
def test_kernels_refuse_exactly_the_arguments_that_the_op_refuses(op, data):
    draw = HypothesisDraw(data.draw, [torch.float32, torch.bfloat16])
    values = tree_map_only(torch.Tensor, torch.clone, op.positional((), op.describe_inputs(draw)))
    victim, spoil = draw.choice(list(tensors_in(values))), draw.choice(SPOILERS)
    values = tree_map_only(torch.Tensor, lambda t: spoil(t) if t is victim else t, values)
    try:
        op.validate(values)
    except (TypeError, ValueError, IndexError) as refusal:
        with gs.mode(strict=True), pytest.raises(type(refusal)):
            op(*values)
    else:
        assert op.kernels[0].run(*values) is not NotImplemented


def test_shapes_take_leading_dims():
    @gs.op(shapes={"x": "T[..., width]", "gate": "T[..., 1]", "weight": "T[width]"}, invariant_over="...")
    def scaled(x, gate, weight):
        return x * gate * weight

    for leading in ((), (2,), (2, 3, 4)):
        assert scaled(torch.ones(*leading, 5), torch.ones(*leading, 1), torch.ones(5)).shape == (*leading, 5)
    for x, gate, message in [
        ((2, 5), (3, 1), "leading dim 0 is 2 in x"),
        ((2, 5), (1,), "x has 1 leading"),
        ((), (), "x must"),
    ]:
        with pytest.raises(ValueError, match=message):
            scaled(torch.ones(x), torch.ones(gate), torch.ones(5))
    with pytest.raises(ValueError, match="cannot read the shape"):
        gs.op(shapes={"x": "float[width, ...]"})(lambda x: x)

    scaled.kernel(name="by the batch")(lambda x, gate, weight: x * gate * weight * (1 + 2**-23 * (len(x) > 1)))
    scaled.inputs(lambda draw: {"x": draw.floats(3, 2, 5), "gate": draw.floats(3, 2, 1), "weight": draw.floats(5)})
    with pytest.raises(AssertionError, match="changed with the other"):
        gs.testing.check_op(scaled, compiled=False)
