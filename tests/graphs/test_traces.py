"""A trace of torch's calls replays natively on new values, and whatever a replay would miss is refused."""

import pytest
import torch
from torch.nn import functional

import graphswitch as gs
from graphswitch.graphs.traces.player import Player
from graphswitch.graphs.traces.tracer import NotStatic, trace
from graphswitch.ops import pointwise, rows

WEIGHT = torch.randn(10, 6)
NATIVE = {  # of x [3, 4, 6] and i [3, 4], which holds 0 to 2
    "arithmetic": lambda x, i: (1 - x) * x[0] / (x.abs() + 2) + x.neg().exp() - i[..., None],
    "powers": lambda x, i: [x**2, x**3, x.abs() ** 0.5, x.abs() ** -0.5, x.abs() ** 1.7, 2**x, x.reciprocal()],
    "functions": lambda x, i: [f(x) for f in (torch.sin, torch.cos, torch.tanh, torch.sigmoid, functional.softplus)],
    "activations": lambda x, i: [
        functional.silu(x),
        x.relu(),
        functional.gelu(x),
        functional.gelu(x, approximate="tanh"),
    ],
    "comparisons": lambda x, i: [x > 0.3, x <= x[0], i == 1, i != 2, (i >= 1) & (i < 2) | ~(i > 0), i > 0.5],
    "choices": lambda x, i: [x.where(x > 0, -torch.inf), x.masked_fill(i[..., None] == 1, 2), x.clamp(-0.5, 0.4)],
    "integers": lambda x, i: [
        i * 2**40 + 1,
        -i,
        torch.minimum(i, 2 - i),
        i.clamp(max=1),
        i / 2,
        (x * 3).long(),
        x.bool(),
    ],
    "dtypes": lambda x, i: [x.float(), x.half() * 2, i.int() + 1, i.bool().to(x.dtype), x.bfloat16() == 0.1],
    "joins": lambda x, i: [torch.cat([x, -x[..., :2]], -1), torch.stack([i, i], 1), x.repeat(1, 2, 1)],
    "padding": lambda x, i: [
        functional.pad(x, (1, 2, 0, 1), value=3),
        torch.full_like(x, 2),
        x.new_zeros(2) + x[0, 0, 0],
    ],
    "layouts": lambda x, i: [x.permute(2, 0, 1).contiguous(), x[:, ::2].reshape(-1), x.mT[1:] + 1, x.unsqueeze(0)],
    "sums": lambda x, i: [x.sum(-1), x.mean((1, 2), keepdim=True), x.sum(0), x.sum(), x.softmax(1), x.softmax(-1)],
    "norms": lambda x, i: [functional.layer_norm(x, [6]), functional.layer_norm(x.mT, [4], x[0, :, 0], x[1, :, 1])],
    "products": lambda x, i: [x @ x.mT, x[0].T @ x[1]],
    "lookups": lambda x, i: [functional.embedding(i, WEIGHT), x.index_select(1, i[0]), x.gather(2, i[..., None])],
    "indexing": lambda x, i: [x[i], x[:, i - 3], x[i[0, :, None], i[1]], x[..., i[0]], x[i, i, i], x[:, :, i[0, 0:1]]],
    "in place": lambda x, i: [
        x.clone().mul_(2).add_(x),
        x.clone().index_copy_(1, i[0, :1], x[:, 3:]),
        x.clone().zero_(),
    ],
    "constants": lambda x, i: [x + torch.arange(6).cos(), torch.tensor([1.0, 2.0]).mul_(x[0, 0, :2])],
    "a state": lambda x, i: x[0].copy_(x[1] + x[0]).sum(-1),
    "in-place views": lambda x, i: (x + 1).unsqueeze_(0).transpose_(1, 2) * 2,
    "nothing": lambda x, i: torch.cat([x[:0], x * 2]),
}
WITH_TORCH = {
    "routing": lambda x, i: [*x.float().topk(2), i.cumsum(1) + 1],
    "options": lambda x, i: [x.add(x, alpha=2), i.div(2, rounding_mode="floor"), x.double().sin().float()],
    "apart": lambda x, i: x[i[0], :, i[1]] + 1,
    "in place": lambda x, i: x.clone().cumsum_(1) * 2,
}
REFUSED = {
    "reads a tensor on the host": [lambda x, i: x * x.sum().item(), lambda x, i: x * len(i.tolist())],
    "size depends on values": [lambda x, i: x[x > 0], lambda x, i: i.nonzero()],
    "draws random numbers": [lambda x, i: x + torch.rand(6)],
    "writes to a tensor of the model": [lambda x, i: WEIGHT[0].add_(1)],
}


def inputs(seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(3, 4, 6, generator=generator).to(dtype), torch.randint(3, (3, 4), generator=generator)]


def listed(result):
    return result if isinstance(result, list) else [result]


@torch.no_grad()
def replays(function, dtype):
    """Returns the calls that were left to torch."""
    buffers = inputs(0, dtype)
    with gs.mode("replay", strict=True) as scope:
        player = Player(trace(lambda: listed(function(*buffers)), buffers, scope), buffers, scope, "a test")
        for seed in (1, 2):
            fresh = inputs(seed, dtype)
            torch._foreach_copy_(buffers, fresh)
            torch.testing.assert_close((player.play(scope), buffers), (listed(function(*fresh)), fresh))
    return {op for op, kernels in scope.report.kernels.items() if "torch" in kernels}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NATIVE)
def test_common_calls_replay_without_torch(name, dtype):
    assert replays(NATIVE[name], dtype) == set()


@pytest.mark.parametrize("name", WITH_TORCH)
def test_other_calls_are_left_to_torch_and_reported(name):
    assert replays(WITH_TORCH[name], torch.float32)


@pytest.mark.parametrize(("reason", "function"), [(reason, f) for reason, each in REFUSED.items() for f in each])
def test_what_a_replay_would_miss_is_refused_before_it_happens(reason, function):
    buffers, before = inputs(0), WEIGHT.clone()
    with gs.mode("replay") as scope, pytest.raises(NotStatic, match=reason):
        trace(lambda: [function(*buffers)], buffers, scope)
    assert torch.equal(WEIGHT, before)


@pytest.mark.parametrize(("function", "index"), [(lambda x, i: x[i], 3), (lambda x, i: x[0].index_select(0, i[0]), -1)])
def test_an_index_out_of_range_raises_in_a_replay(function, index):
    buffers = inputs(0)
    with gs.mode("replay") as scope, torch.no_grad():
        player = Player(trace(lambda: [function(*buffers)], buffers, scope), buffers, scope, "a test")
        buffers[1].fill_(index)
        with pytest.raises(IndexError):
            player.play(scope)


@pytest.mark.parametrize("op", [pointwise.map_elements, rows.reduce_rows, rows.take_rows, rows.put_rows], ids=repr)
def test_the_kernels_match_their_definitions(op, share, pytestconfig):
    examples, seed = (pytestconfig.getoption(name) for name in ("examples", "seed"))
    gs.testing.check_op(
        op, examples=share(examples * (5 if op is pointwise.map_elements else 1)), seed=seed, compiled=False
    )


def with_a_number(x: torch.Tensor) -> tuple[torch.Tensor, int]:
    return x + 1, len(x)


def test_attention_may_return_a_size_as_cudnns_does_but_another_number_may_have_been_read_from_a_tensor():
    attention, other = (
        torch.library.custom_op(f"tests::{name}", with_a_number, mutates_args=()) for name in ("attention", "other")
    )
    with gs.mode("replay") as scope:
        traced = trace(lambda: [torch.mul(*attention(x))], [x := torch.ones(3)], scope)
        with pytest.raises(NotStatic, match="reads a tensor on the host"):
            trace(lambda: [torch.mul(*other(x))], [x], scope)
    assert traced.function(torch.arange(3.0))[0].tolist() == [3, 6, 9]
