"""A property of random small modules, called as a decode loop calls them: every mode gives plain PyTorch's results."""

import copy

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import graphswitch as gs

WIDTH, CONTEXT, CALLS = 16, 12, 6


def attend(layer, x, keys):
    q, keys = (each.unflatten(2, (2, -1)).transpose(1, 2) for each in (layer.linear(x), keys))
    return functional.scaled_dot_product_attention(q, keys, keys).transpose(1, 2).flatten(2)


def grown(layer, x, earlier, position, state):
    state[layer.name] = torch.cat([state[layer.name], x], 1) if layer.name in state else x
    return attend(layer, x, state[layer.name])


def written(layer, x, earlier, position, state):
    layer.cache[: len(x), position] = x[:, -1]
    return attend(layer, x, layer.cache[: len(x), : position + 1])


def written_through_a_view(layer, x, earlier, position, state):
    y = layer.linear(x)
    half = y[..., : WIDTH // 2]
    shifted = x + position
    half.mul_(shifted[..., :1].sin())
    return y


def recurrent(layer, x, earlier, position, state):
    layer.total.mul_(0.5).add_(x.mean((0, 1)))
    return x - layer.total


def counted(layer, x, earlier, position, state):
    layer.calls += 1
    return x * (1 + 1 / layer.calls)


PARTS = {
    "linear": lambda layer, x, *_: layer.linear(x),
    "matmul": lambda layer, x, *_: x @ layer.linear.weight,
    "einsum": lambda layer, x, *_: torch.einsum("rtw,vw->rtv", x, layer.linear.weight),
    "convolution": lambda layer, x, *_: functional.conv1d(x.mT, layer.linear.weight[..., None]).mT,
    "layer norm": lambda layer, x, *_: functional.layer_norm(x, [WIDTH], layer.linear.bias + 1),
    "own norm": lambda layer, x, *_: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1),
    "gelu": lambda layer, x, *_: functional.gelu(x),
    "gate": lambda layer, x, earlier, *_: functional.silu(x) * earlier.sigmoid(),
    "residual": lambda layer, x, earlier, *_: x + earlier / 3,
    "in place": lambda layer, x, earlier, *_: x.add_(0.25).clamp_(-1, 2),
    "softmax": lambda layer, x, *_: x.softmax(-1) * 4,
    "rotation": lambda layer, x, *_: torch.cat([-x[..., 8:], x[..., :8]], -1),
    "mask": lambda layer, x, *_: x.masked_fill(torch.arange(WIDTH) % 3 == 0, 0.5),
    "position": lambda layer, x, earlier, position, _: x + layer.linear.weight[position],
    "attention": lambda layer, x, *_: attend(layer, x, x),
    **{each.__name__: each for each in (grown, written, written_through_a_view, recurrent, counted)},
}


class Layer(nn.Module):
    def __init__(self, kind, name):
        super().__init__()
        self.part, self.name, self.calls, self.linear = PARTS[kind], name, 0, nn.Linear(WIDTH, WIDTH)
        self.register_buffer("cache", torch.zeros(3, CONTEXT, WIDTH))
        self.register_buffer("total", torch.zeros(WIDTH))


class Random(nn.Module):
    """Each layer reads the last value and one of the earlier ones."""

    def __init__(self, layers):
        super().__init__()
        self.first, self.sources = nn.Linear(WIDTH, WIDTH), [source for _, source in layers]
        self.layers = nn.ModuleList(Layer(kind, str(index)) for index, (kind, _) in enumerate(layers))

    def forward(self, x, position, state):
        values = [self.first(x)]
        for layer, source in zip(self.layers, self.sources, strict=True):
            values.append(layer.part(layer, values[-1], values[source % len(values)], position, state))
        return values[-1], values[len(values) // 2]


def run(module, inputs, mode):
    module, state = copy.deepcopy(module), {}
    with gs.mode(mode, strict=True) as scope, torch.no_grad():
        results = [module(x, position, state) for position, x in enumerate(inputs)]
    return (results, state, list(module.buffers()), [layer.calls for layer in module.layers]), scope.report


@pytest.mark.parametrize(
    ("mode", "examples"),
    [
        ("replay", 25),
        ("graph", 3),
        *(pytest.param(*each, marks=pytest.mark.long) for each in [("replay", 250), ("graph", 30)]),
    ],
)
def test_all_modes_agree(mode, examples):
    captures = []

    @settings(max_examples=examples, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
    @given(
        layers=st.lists(st.tuples(st.sampled_from(sorted(PARTS)), st.integers(0, 5)), min_size=2, max_size=7),
        rows=st.integers(1, 3),
        tokens=st.integers(1, 2),
        dtype=st.sampled_from([torch.float32, torch.bfloat16] if mode == "replay" else [torch.float32]),
    )
    def agree(layers, rows, tokens, dtype):
        torch.manual_seed(0)
        module, inputs = Random(layers).to(dtype), torch.randn(CALLS, rows, tokens, WIDTH).to(dtype)
        eager = run(module, inputs, "eager")[0]
        if dtype == torch.float32:
            for other in ("stock", "reference"):
                torch.testing.assert_close(run(module, inputs, other)[0], eager, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(run(module, inputs, "auto")[0], eager, rtol=0, atol=0)
        ours, report = run(module, inputs, mode)
        rounding = 0 if mode == "replay" else 1e-5
        torch.testing.assert_close(ours, eager, rtol=10 * rounding, atol=rounding)
        assert not any("refused" in reason for reason in report.reasons), report.reasons
        captures.append(report.captures > 0)

    agree()
    assert sum(captures) > len(captures) / 2
