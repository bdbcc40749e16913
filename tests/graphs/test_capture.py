"""Every way in which a captured function could surprise its author."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import graphswitch as gs
from graphswitch import ops

WEIGHT = torch.linspace(0.5, 1.5, 8)
ARRAY = WEIGHT.numpy()
CALLS = 6  # the first two record, and the rest replay


def rows(seed, count=3):
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))


def norm(x, eps=1e-6):
    return ops.rms_norm(x, WEIGHT, eps)


def eagerly(function, *args):
    with gs.mode("eager"):
        return function(*args)


def agree(function, inputs, captured=None):
    """Calls in `replay` give eager's bits. Returns the report."""
    captured = captured or gs.capture(function)
    with gs.mode("replay") as scope:
        for args in inputs:
            assert torch.equal(captured(*args), eagerly(function, *args))
    return scope.report


def fresh():
    return [(rows(seed),) for seed in range(CALLS)]


class Counted:
    """Counts the runs of a function's Python body."""

    def __init__(self, function):
        self.function, self.runs = function, 0

    def __call__(self, *args):
        self.runs += 1
        return self.function(*args)


def test_a_replay_runs_no_python_and_leaves_earlier_results_alone():
    body = Counted(lambda x: ops.activation(norm(x)[:, 2:], "silu"))
    captured = gs.capture(body)
    with gs.mode("replay", strict=True) as scope:
        results = [captured(*args) for args in fresh()]
    assert (body.runs, scope.report.captures) == (2, 1)
    assert sum(scope.report.kernels["activation"].values()) == CALLS
    assert all(torch.equal(result, eagerly(body, *args)) for result, args in zip(results, fresh(), strict=True))


@pytest.mark.parametrize("mode", ["eager", "reference", "stock"])
def test_in_other_modes_it_is_simply_called(mode):
    body = Counted(norm)
    captured = gs.capture(body)
    with gs.mode(mode, strict=True) as scope:
        for args in fresh():
            captured(*args)
    assert (body.runs, scope.report.captures, scope.report.compiles) == (CALLS, 0, 0)


@gs.capture
def decorated(x):
    return norm(x)


def test_it_pickles_as_a_function_does():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert torch.equal(pickle.loads(pickle.dumps(gs.capture(norm)))(rows(0)), norm(rows(0)))


def test_each_shape_layout_and_plain_argument_has_its_own_recording():
    inputs = [
        args
        for seed in range(4)
        for args in [
            (rows(seed),),
            (rows(seed, 5),),
            (rows(seed), 0.5),
            (rows(seed, 8).T,),
            (rows(seed, 1).expand(4, 8),),
        ]
    ]
    assert agree(norm, inputs).captures == 5


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: norm(x)[x > 0], r"size must be read on the host at .*test_capture.py:\d+ \(`.*x > 0"),
        (lambda x: norm(x) + torch.from_numpy(ARRAY), "NumPy"),
        (lambda x: (x * 2).resize_(4), "resizes a tensor"),
        (lambda x: norm(x, abs(x[0, 0].item())), r"on the host at .*test_capture.py:\d+ \(`.*item\(\)"),
        (lambda x: norm(x, abs(x.tolist()[0][0])), "on the host"),
        (lambda x: norm(x, float(abs(x.numpy()[0, 0]))), "on the host"),
        (lambda x: norm(x) if x[0, 0] else x, "on the host"),
    ],
)
def test_what_cannot_be_captured_is_named_and_still_right(function, reason):
    with pytest.warns(gs.FallbackWarning, match=reason):
        assert agree(function, fresh()).captures == 0
    with gs.mode("replay", strict=True), pytest.raises(gs.FallbackError, match=reason):
        gs.capture(function)(rows(0))


@pytest.mark.parametrize(
    ("function", "left_to_torch"),
    [
        (lambda x: norm(x.T.contiguous().T) * 2 + torch.arange(8.0), set()),
        (lambda x: torch.tensor([1.0] * 8).add_(norm(x)[0]).unsqueeze_(0), set()),
        (lambda x: torch.empty(3, 8).copy_(x).index_copy_(0, torch.tensor([1]), -x[:1]), set()),
        (lambda x: norm((x @ x.T).softmax(-1) @ x), {"mm", "_softmax"}),
        (lambda x: torch.sort(x).indices[:, :2].float() + torch.exp(x, out=torch.empty(3, 8))[:, :2], {"sort", "exp"}),
        (lambda x: (x.bfloat16() + torch.arange(255, 263)).float(), {"add"}),
    ],
)
def test_torch_s_own_calls_are_captured_with_their_very_bits(function, left_to_torch):
    body = Counted(function)
    report = agree(function, fresh(), gs.capture(body))
    assert (body.runs, report.captures) == (2, 1)
    assert {name for name, kernels in report.kernels.items() if "torch" in kernels} == left_to_torch


def test_a_capture_made_in_inference_mode_draws_new_numbers_outside_it():
    captured = gs.capture(function := lambda x: x + torch.rand(8))
    results = []
    for each in (captured, function):
        torch.manual_seed(0)
        with gs.mode("replay", strict=True), torch.no_grad():
            results.append([torch.inference_mode(call < 3)(torch.no_grad()(each))(rows(0)) for call in range(CALLS)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_torch_s_calls_on_a_weight_that_needs_gradients_are_not_captured():
    weight = nn.Parameter(torch.ones(8))
    captured = gs.capture(lambda x: x * weight)
    with gs.mode("replay"), pytest.warns(gs.FallbackWarning, match="gradients"):
        assert all(captured(*args).requires_grad for args in fresh())


def test_a_python_kernel_is_a_break_between_pieces():
    @gs.op
    def centre(x):
        return x - x.mean()

    kernel = Counted(lambda x: x - x.mean().item())
    centre.kernel(name="python")(kernel)
    body = Counted(lambda x: norm(centre(norm(x))))
    report = agree(body.function, fresh(), gs.capture(body))
    assert (body.runs, kernel.runs, report.captures, report.fallbacks) == (2, 2 * CALLS, 1, [])


def test_a_kernel_registered_after_the_capture_takes_effect():
    @gs.op
    def same(x):
        return x.clone()

    captured = gs.capture(function := lambda x: same(norm(x)))
    agree(function, fresh(), captured)
    same.kernel(name="doubling")(lambda x: 2 * x)
    assert agree(function, fresh(), captured).kernels["same"] == {"doubling": 2 * CALLS}


def test_writes_reach_the_callers_tensors_even_through_an_alias():
    captured = gs.capture(function := lambda x, residual: ops.rms_norm(x, WEIGHT, 1e-6, residual))
    ours, theirs = rows(9), rows(9)
    with gs.mode("replay", strict=True):
        for seed in range(2 * CALLS):
            x, y = (rows(seed), rows(seed)) if seed % 2 else (ours, theirs)
            assert torch.equal(captured(x, ours), eagerly(function, y, theirs))
            assert torch.equal(ours, theirs)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.eps = nn.Linear(8, 8).requires_grad_(False), 1e-6

    @gs.capture
    def forward(self, x):
        return ops.linear(norm(x, self.eps), [ops.Dense(self.layer.weight, self.layer.bias)])


@pytest.mark.parametrize("mode", ["replay", "graph"])
@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.layer.weight.data.mul_(2),
        lambda block: setattr(block.layer.weight, "data", rows(0, 8)),
        lambda block: setattr(block.layer.weight, "data", block.layer.weight.data.T),
        lambda block: setattr(block.layer, "bias", None),
        lambda block: setattr(block, "layer", nn.Linear(8, 8).requires_grad_(False)),
        lambda block: setattr(block, "eps", 0.5),
    ],
    ids=["in place", "moved", "transposed", "removed", "replaced", "number"],
)
def test_a_change_to_what_it_reads_is_seen(mode, change):
    block = Block()
    with gs.mode(mode, strict=True):
        before = [block(rows(0)) for _ in range(CALLS)][-1]
        change(block)
        for _ in range(CALLS):
            torch.testing.assert_close(block(rows(0)), eagerly(block, rows(0)))
        assert not torch.allclose(block(rows(0)), before)


def test_a_rebound_global_or_closure_variable_is_seen(monkeypatch):
    eps = 1e-6
    captured = gs.capture(function := lambda x: norm(x, eps))
    agree(function, fresh(), captured)
    eps = 0.5
    agree(function, fresh(), captured)
    monkeypatch.setitem(globals(), "WEIGHT", torch.ones(8))
    assert agree(function, fresh(), captured).captures == 1


def test_a_function_that_never_does_the_same_twice_is_not_replayed():
    counts = iter(range(1, 100))
    captured = gs.capture(lambda x: norm(x, float(next(counts))))
    with gs.mode("replay"), pytest.warns(gs.FallbackWarning, match="Python values that change"):
        results = [captured(rows(0)) for _ in range(CALLS)]
    assert all(torch.equal(result, eagerly(norm, rows(0), eps + 1.0)) for eps, result in enumerate(results))


def test_a_bad_index_at_replay_raises_and_the_next_call_works():
    table = rows(0, 5)
    captured = gs.capture(lambda ids: ops.embedding(ids, table))
    with gs.mode("replay", strict=True):
        for _ in range(CALLS):
            captured(torch.tensor([1]))
        with pytest.raises(IndexError, match="embedding"):
            captured(torch.tensor([5]))
        assert torch.equal(captured(torch.tensor([4])), table[4:])


@pytest.mark.parametrize("mode", ["replay", "graph"])
def test_threads_may_share_one(mode):
    captured, start = gs.capture(norm), threading.Barrier(4)

    @gs.inference(mode=mode, strict=True)
    def work(seed):
        start.wait()
        return [captured(rows(seed + i)) for i in range(50)]

    with ThreadPoolExecutor(4) as pool:
        for seed, results in enumerate(pool.map(work, range(4))):
            torch.testing.assert_close(results, [norm(rows(seed + i)) for i in range(50)])


@pytest.mark.parametrize("mode", ["replay", "graph"])
def test_a_model_with_a_captured_method_copies_and_is_freed(mode):
    block = Block()
    with gs.mode(mode, strict=True):
        for _ in range(CALLS):
            expected = block(rows(0))
        for duplicate in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
            duplicate.layer.bias.data += 1
            torch.testing.assert_close(duplicate(rows(0)), expected + 1)
    weight = weakref.ref(block.layer.weight)
    del block
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("mode", ["replay", "graph"])
def test_gradients_flow_through_the_definitions(mode):
    x = rows(0).requires_grad_()
    with gs.mode(mode), pytest.warns(gs.FallbackWarning, match="gradients"):
        gs.capture(norm)(x).sum().backward()
    assert x.grad.abs().sum() > 0


def test_in_graph_one_compile_serves_every_size_and_may_hold_torch_calls():
    captured = gs.capture(function := lambda x: norm(x).tanh() * 2)
    with gs.mode("graph", strict=True) as scope:
        for count in (3, 5, 40):
            torch.testing.assert_close(captured(rows(0, count)), eagerly(function, rows(0, count)))
    assert (scope.report.compiles, scope.report.kernels["rms_norm"]["inductor"]) == (1, 3)


def test_in_graph_a_branch_on_a_value_is_named_and_still_right():
    def branching(x):
        if x[0, 0] > 0:
            return norm(x)
        return x

    captured = gs.capture(branching)
    with gs.mode("graph") as scope, pytest.warns(gs.FallbackWarning):
        for args in fresh():
            assert torch.equal(captured(*args), eagerly(branching, *args))
    assert any("cannot be compiled" in why and "if x[0, 0] > 0" in why for why in scope.report.fallbacks)


@pytest.mark.parametrize("mode", ["replay", "graph"])
def test_bad_arguments_get_the_ops_own_error(mode):
    captured = gs.capture(norm)
    with gs.mode(mode, strict=True):
        with pytest.raises(ValueError, match="rms_norm: weight must have shape"):
            captured(torch.ones(3, 7))
        torch.testing.assert_close(captured(rows(0)), eagerly(norm, rows(0)))
    with pytest.raises(TypeError, match="takes a function"):
        gs.capture("norm")
