"""A module of plain PyTorch is switched with no wrapper: swapped, captured or compiled, as the mode says."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import own_models
import pytest
import tiny
import torch
from own_models import STYLES, Gpt, generate
from torch import nn

import graphswitch as gs


def in_mode(mode, function, *args, **options):
    with gs.mode(mode, strict=True, **options) as scope, torch.no_grad():
        return function(*args), scope.report


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.mlp, self.function = mlp(), function

    def forward(self, *args):
        return self.function(self, *args)


def thrice(module, *args):
    return [module(*args) for _ in range(3)]


@pytest.mark.parametrize("style", STYLES)
def test_eager_swaps_and_replay_captures_with_the_same_bits(style):
    model = Gpt(style)
    eager, report = in_mode("eager", generate, model)
    torch.testing.assert_close(eager, generate(model))
    assert report.ways == {"swapped": 8} and "torch" not in report.kernels["linear"]
    assert torch.equal(in_mode("auto", generate, model)[0], eager)
    for _ in range(3):
        replayed, report = in_mode("replay", generate, model)
        assert torch.equal(replayed, eager)
    assert report.ways == {"traced": 8} and report.compiles == 0


@pytest.mark.parametrize(
    "style", ["grown", *(pytest.param(each, marks=pytest.mark.long) for each in STYLES[::2]), "counted"]
)
def test_graph_compiles_around_our_kernels_and_captures(style):
    model = Gpt(style, layers=1)
    first, report = in_mode("graph", generate, model, 1)
    torch.testing.assert_close(first, generate(model, 1))
    assert report.compiles
    in_mode("graph", generate, model, 1)
    later, report = in_mode("graph", generate, model, 1)
    torch.testing.assert_close(later, first)
    assert report.ways == {"traced": 8} and report.compiles == 0 and "torch" not in report.kernels["linear"]


@pytest.mark.parametrize("style", ["sliced", "grown"])
def test_new_lengths_and_batches_need_no_new_graph(style, monkeypatch):
    from graphswitch.graphs.modules import stepper

    graphs, model = [], Gpt(style, layers=1)
    monkeypatch.setattr(stepper, "Piecewise", lambda *args, make=stepper.Piecewise: graphs.append(1) or make(*args))
    counts = []
    for rows, prompt in [(2, 3), (3, 5), (4, 7), (5, 2), (6, 11), (2, 30)]:
        model.rows = rows
        result, report = in_mode("replay", generate, model, prompt)
        assert torch.equal(result, in_mode("eager", generate, model, prompt)[0])
        assert report.ways["traced"] >= 5
        counts.append(len(graphs))
    assert counts[2] == counts[-1] <= 8


def test_a_position_that_indexes_a_cache_needs_no_new_graph():
    def step(self, x, position, cache):
        cache[:, position] = self.mlp(x)
        return self.mlp(cache[:, position - 1].unflatten(1, (1, -1)) + cache[..., position, None, :])

    def run():
        cache = torch.zeros(2, 30, 16)
        return torch.stack([module(torch.full((2, 16), position / 9), position, cache) for position in range(1, 30)])

    module = Calling(step)
    result, report = in_mode("replay", run)
    assert torch.equal(result, in_mode("eager", run)[0]) and report.ways == {"swapped": 2, "traced": 27}


def test_on_cuda_the_static_pieces_become_graphs(cuda):
    model = Gpt("sliced").to(cuda.device)
    result, report = in_mode("replay", generate, model)
    torch.testing.assert_close(result, generate(model))
    assert report.ways["traced"] >= 5 and len(cuda.graphs) >= 3


def test_inference_mode_and_no_grad_may_alternate():
    model = Gpt("sliced", layers=1)
    expected = in_mode("eager", generate, model)[0]
    for _ in range(2):
        with torch.inference_mode():
            result, report = in_mode("replay", generate, model)
        assert torch.equal(result, expected) and report.ways["traced"] >= 5
        assert torch.equal(in_mode("replay", generate, model)[0], expected)


def test_a_result_is_the_callers_to_keep_and_keeps_its_aliases():
    module = Calling(lambda self, x: ((y := self.mlp(x)), y[0], x.view(-1)))
    inputs = [torch.randn(2, 16) for _ in range(4)]
    results, report = in_mode("replay", lambda: [module(x) for x in inputs])
    assert report.ways["traced"] == 3
    for x, (y, row, flat) in zip(inputs, results, strict=True):
        torch.testing.assert_close(y, module.mlp(x))
        assert row.data_ptr() == y.data_ptr() and flat.data_ptr() == x.data_ptr()


def test_writes_to_arguments_and_buffers_and_python_side_effects_all_happen():
    def step(self, x, log):
        self.total += self.mlp(x).sum(0)
        self.last = self.mlp(x) * 2
        x.mul_(0.5)
        log["calls"] += 1
        return self.mlp(x) + self.total

    def run(module):
        x, log = torch.ones(2, 16), {"calls": 0}
        return [module(x, log) for _ in range(6)], x, log, module.total, module.last

    module = Calling(step)
    module.register_buffer("total", torch.zeros(16))
    expected = in_mode("eager", run, copy.deepcopy(module))[0]
    result, report = in_mode("replay", run, module)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    assert report.ways["traced"] >= 3


CHANGES = {
    "a write": lambda module: module[0].weight.data.mul_(2),
    "a new weight": lambda module: setattr(module[0], "weight", nn.Parameter(torch.randn(32, 16))),
    "new memory": lambda module: setattr(module[2].bias, "data", torch.randn(16)),
    "a new layer": lambda module: module.__setitem__(1, nn.Tanh()),
    "a setting": lambda module: setattr(module[1], "approximate", "tanh"),
    "a hook": lambda module: module[1].register_forward_hook(lambda _, inputs, output: -output),
    "a hook on the whole": lambda module: module.register_forward_pre_hook(lambda _, inputs: (-inputs[0],)),
    "a new forward": lambda module: setattr(module[1], "forward", torch.sin),
}


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_applies_from_the_next_call(change, quantize):
    module, x = mlp(), torch.randn(2, 16)
    with gs.mode("replay", strict=True, quantize=quantize) as scope, torch.no_grad():
        before = thrice(module, x)[-1]
        assert scope.report.captures == 1
        CHANGES[change](module)
        after = thrice(module, x)
    expected, report = in_mode("eager", module, x, quantize=quantize)
    assert ("quantised_linear" in report.kernels) == bool(quantize)
    assert all(torch.equal(each, expected) for each in after) and not torch.equal(before, expected)


def test_random_draws_are_stock_s():
    module = Calling(lambda self, x: torch.multinomial(nn.functional.dropout(self.mlp(x)).softmax(-1), 3))
    results = []
    for mode in ("stock", "replay"):
        torch.manual_seed(1)
        result, report = in_mode(mode, lambda: torch.stack(thrice(module, torch.ones(2, 16))))
        results.append(result)
    assert torch.equal(*results) and report.captures == 1 and not torch.equal(result[1], result[2])


def test_what_cannot_be_traced_is_swapped_and_the_report_names_the_line():
    def step(self, x):
        y = self.mlp(x)
        if y.sum() > 0:
            return y
        return -y

    module, x = Calling(step), torch.randn(2, 16)
    results, report = in_mode("replay", thrice, module, x)
    assert torch.equal(results[-1], in_mode("eager", module, x)[0]) and report.ways == {"swapped": 3}
    (reason,) = report.reasons
    assert __file__ in reason and "`if y.sum() > 0:`" in reason


def test_a_read_on_the_host_cuts_the_capture():
    module = Calling(lambda self, x: self.mlp(self.mlp(x) * x.sum().item()))
    inputs = [torch.randn(2, 16) for _ in range(4)]
    results, _ = in_mode("replay", lambda: [module(x) for x in inputs])
    assert all(torch.equal(y, in_mode("eager", module, x)[0]) for x, y in zip(inputs, results, strict=True))


@pytest.mark.parametrize("mode", ["eager", "replay"])
def test_bad_arguments_get_torch_s_errors_and_spoil_nothing(mode):
    model = Gpt("uncached", layers=1)
    ids = torch.tensor([[1, 2]])
    with gs.mode(mode, strict=True) as scope, torch.no_grad():
        with pytest.raises(RuntimeError, match="indices"):
            model(ids.float())
        expected = thrice(model, ids)[-1]
        with pytest.raises(IndexError):
            model(ids + own_models.VOCAB)
        assert torch.equal(model(ids), expected)
    assert scope.report.captures == (mode == "replay")


@gs.op(shapes={"x": "float[..., width]"})
def halve(x):
    return x / 2


def test_an_op_in_a_module_keeps_its_kernel_in_replay():
    calls = []
    halve.kernel("cpu", name="mine")(lambda x: calls.append(1) or x * 0.5)
    weight = torch.ones(16)
    module = Calling(lambda self, x: self.mlp(gs.ops.rms_norm(halve(self.mlp(x)), weight, 1e-6)))
    x = torch.randn(2, 16)
    results, report = in_mode("replay", thrice, module, x)
    assert len(calls) == 3 and report.captures == 1 and report.kernels["halve"] == {"mine": 3}
    assert torch.equal(results[-1], in_mode("eager", module, x)[0])


def test_a_module_that_cannot_be_switched_is_a_fallback():
    x = torch.ones(2, 16)
    with pytest.raises(gs.FallbackError, match="float64"):
        in_mode("auto", mlp().double(), x.double())
    with pytest.raises(gs.FallbackError, match="invariant=True needs the built-in decoder"):
        in_mode("auto", mlp(), x, invariant=True)
    with pytest.raises(gs.FallbackError, match=r"wrapped by torch\.compile"):
        in_mode("auto", torch.compile(mlp(), backend="eager"), x)


def test_a_scope_in_which_nothing_was_switched_says_why():
    def why(mode, function):
        with gs.mode(mode, strict=True) as scope:
            function()
        assert (scope.report.why_not_switched is not None) == ("Nothing was switched" in str(scope.report))
        return scope.report.why_not_switched

    module, x = mlp(), torch.ones(2, 16)
    assert "Sequential was called with gradients enabled" in why("auto", lambda: module(x).sum().backward())
    assert module[0].weight.grad is not None
    assert why("auto", lambda: x @ x.T) == "no model, module or op was called"
    assert why("stock", torch.no_grad()(lambda: module(x))) == "the mode is stock"
    assert "no kernel here" in why("auto", torch.no_grad()(lambda: nn.Conv2d(1, 1, 3)(torch.ones(1, 1, 5, 5))))
    assert why("auto", torch.no_grad()(lambda: module(x))) is None


def test_a_forward_that_switches_gradients_off_itself_is_one_step():
    class Frozen(Calling):
        forward = torch.no_grad()(Calling.forward)

    module = Frozen(lambda self, x: self.mlp(self.mlp(x)))
    with gs.mode("replay", strict=True) as scope:
        thrice(module, torch.ones(2, 16))
    assert scope.report.ways == {"swapped": 1, "traced": 2}


def test_a_model_inside_a_module_still_takes_its_own_way():
    wrapper = Calling(lambda self, ids: self.mlp(self.model(ids).logits[..., :16]))
    wrapper.model = tiny.llama().float()
    _, report = in_mode("eager", wrapper, torch.tensor([[1, 2, 3]]))
    assert report.ways == {"decoder": 1, "swapped": 1}
    wrapper.prompt = nn.Parameter(torch.ones(2, 2))
    with gs.mode("eager", invariant=True) as scope, torch.no_grad(), pytest.warns(gs.FallbackWarning, match="Calling"):
        wrapper(torch.tensor([[1, 2, 3]]))
    assert scope.report.ways == {"decoder": 1}


def test_threads_share_a_module():
    model, barrier = Gpt("grown", layers=1), threading.Barrier(3)
    expected = [in_mode("eager", generate, model, prompt)[0] for prompt in (2, 3, 4)]

    def run(prompt):
        barrier.wait()
        return [in_mode("replay", generate, model, prompt)[0] for _ in range(3)]

    with ThreadPoolExecutor(3) as pool:
        for results, wanted in zip(pool.map(run, (2, 3, 4)), expected, strict=True):
            assert all(torch.equal(result, wanted) for result in results)


def test_it_leaves_no_trace_and_keeps_no_weight_alive():
    call, module = nn.Module.__call__, mlp()
    before = dict(vars(module))
    assert in_mode("replay", thrice, module, torch.ones(2, 16))[1].captures == 1
    assert nn.Module.__call__ is call and vars(module) == before
    memory = weakref.ref(module[0].weight.untyped_storage())
    del module, before
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize("style", ["grown", "counted"])
def test_verify_checks_such_a_function(style):
    verification = gs.verify(generate, Gpt(style, layers=1), 3, 5, modes=["eager", "auto", "replay"])
    assert verification.ok and verification.modes["replay"].verdict == "identical bits"
