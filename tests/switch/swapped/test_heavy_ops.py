"""Each of torch's calls that is swapped gives torch's result, its layout and its errors."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import graphswitch as gs
from graphswitch.switch.swapped import limits

attention = functional.scaled_dot_product_attention
CAUSAL = torch.ones(5, 9, dtype=torch.bool).tril()
CASES = {  # the op that must run, the call, and the shapes of its tensors
    "linear": ("linear", functional.linear, [(2, 3, 40), (7, 40), (7,)]),
    "linear of a vector": ("linear", functional.linear, [(40,), (7, 40)]),
    "linear of four dims": ("linear", lambda x, w: functional.linear(x.transpose(0, 2), w), [(2, 3, 2, 40), (7, 40)]),
    "linear of rows apart": ("linear", lambda x, w: functional.linear(x[:, :2], w), [(2, 3, 40), (7, 40)]),
    "linear of last tokens": ("linear", lambda x, w: functional.linear(x[:, -1:], w), [(2, 3, 40), (7, 40)]),
    "matmul": ("linear", torch.matmul, [(2, 3, 40), (40, 7)]),
    "addmm": ("linear", torch.addmm, [(7,), (3, 40), (40, 7)]),
    "scaled addmm": (None, lambda *given: torch.addmm(*given, alpha=2), [(7,), (3, 40), (40, 7)]),
    "addmm to a matrix": (None, torch.addmm, [(3, 7), (3, 40), (40, 7)]),
    "no tokens": (None, functional.linear, [(0, 40), (7, 40)]),
    "float64": (None, lambda x, w: functional.linear(x.double(), w.double()), [(3, 40), (7, 40)]),
    "sparse": (None, lambda x, w: torch.mm(x.to_sparse(), w), [(3, 40), (40, 7)]),
    "vmap": (None, torch.vmap(functional.linear), [(2, 3, 40), (2, 7, 40)]),
    "bmm": ("routed_linear", torch.bmm, [(3, 5, 40), (3, 40, 7)]),
    "experts": (
        "routed_linear",
        lambda x, w: functional.grouped_mm(x, w.mT, offs=torch.tensor([2, 2, 6], dtype=torch.int32)),
        [(6, 40), (3, 8, 40)],
    ),
    "attention": ("dense_attention", attention, [(2, 3, 5, 16), (2, 3, 9, 16), (2, 3, 9, 24)]),
    "causal": ("dense_attention", lambda *x: attention(*x, is_causal=True), [(2, 3, 5, 16), *[(2, 3, 9, 16)] * 2]),
    "grouped": (
        "dense_attention",
        lambda *x: attention(*x, CAUSAL, scale=0.1, enable_gqa=True),
        [(2, 4, 5, 16), *[(2, 2, 9, 16)] * 2],
    ),
    "blind rows": ("dense_attention", lambda *x: attention(*x, CAUSAL.tril(-2)), [(1, 1, 5, 8), *[(1, 1, 9, 8)] * 2]),
    "bias": ("dense_attention", attention, [(2, 3, 5, 16), *[(2, 3, 9, 16)] * 2, (3, 1, 9)]),
    "shared queries": (None, attention, [(1, 3, 5, 16), *[(2, 3, 9, 16)] * 2]),
    "by token": ("attention_by_token", lambda x: attention(*x.permute(2, 0, 3, 1, 4)), [(2, 5, 3, 3, 16)]),
    "tokens first": ("attention_by_token", lambda x: attention(*x.permute(2, 1, 3, 0, 4)), [(5, 2, 3, 3, 16)]),
    "layer norm": ("layer_norm", lambda x, *rest: functional.layer_norm(x.mT, [9], *rest), [(2, 9, 4), (9,), (9,)]),
    "dense norm": ("layer_norm", lambda x, *rest: functional.layer_norm(x, [9], *rest), [(2, 1, 9), (9,), (9,)]),
    "dense gelu": ("activation", functional.gelu, [(2, 3, 9)]),
    "norm with no bias": ("layer_norm", lambda x, weight: functional.layer_norm(x, [9], weight), [(2, 9), (9,)]),
    "norm of two dims": (None, lambda x, weight: functional.layer_norm(x, [2, 9], weight), [(3, 2, 9), (2, 9)]),
    "rms norm": ("rms_norm", lambda x, weight: functional.rms_norm(x, [9], weight, 0.1), [(2, 3, 9), (9,)]),
    "gelu": ("activation", lambda x: functional.gelu(x[..., :4], approximate="tanh"), [(2, 3, 9)]),
    "silu": ("activation", functional.silu, [(9,)]),
    "silu of columns": (None, lambda x: functional.silu(x.mT), [(2, 3, 9)]),
    "speech": ("linear", lambda *x: functional.conv1d(*x, stride=2, padding=1), [(2, 5, 30), (6, 5, 3), (6,)]),
    "patches": ("linear", lambda *x: functional.conv2d(*x, stride=(4, 2)), [(2, 3, 13, 8), (6, 3, 4, 2), (6,)]),
    "valid": ("linear", lambda *x: functional.conv2d(*x, stride=4, padding="valid"), [(2, 3, 13, 8), (6, 3, 4, 4)]),
    "same": (None, lambda *x: functional.conv1d(*x, padding="same"), [(2, 5, 30), (6, 5, 3)]),
    "depthwise": (None, lambda *x: functional.conv1d(*x, groups=4), [(2, 4, 9), (4, 1, 3)]),
}
WRONG = {
    "linear": (functional.linear, [(3, 40), (7, 41)]),
    "dtypes": (lambda x, w: functional.linear(x, w.half()), [(3, 40), (7, 40)]),
    "bmm": (torch.bmm, [(3, 5, 40), (2, 40, 7)]),
    "heads": (attention, [(2, 4, 5, 16), *[(2, 2, 9, 16)] * 2]),
    "mask": (attention, [(2, 3, 5, 16), *[(2, 3, 9, 16)] * 2, (5, 8)]),
    "norm": (lambda x, *rest: functional.layer_norm(x, [8], *rest), [(2, 9), (9,), (9,)]),
    "gelu": (lambda x: functional.gelu(x, approximate="other"), [(2, 9)]),
    "window": (functional.conv1d, [(2, 5, 2), (6, 5, 3)]),
}


class Calling(nn.Module):
    def forward(self, function, *tensors):
        return function(*tensors)


@pytest.fixture(params=["eager", "reference"])
def swapped(request, monkeypatch):
    """With no limit on sizes, as for bf16 on a CPU that has no products for it."""
    monkeypatch.setattr(limits, "_limits", lambda isa, all_sizes=limits._limits(None): all_sizes)  # noqa: B008
    return torch.no_grad()(gs.inference(mode=request.param, strict=True)(Calling()).__call__)


@pytest.mark.parametrize("name", CASES)
def test_it_gives_torch_s_result(swapped, name):
    op, function, shapes = CASES[name]
    tensors = [torch.randn(shape) for shape in shapes]
    with gs.mode("stock") as outer:
        result = swapped(function, *tensors)
    torch.testing.assert_close(result, function(*tensors), rtol=1e-5, atol=2e-5)
    assert result.stride() == function(*tensors).stride() or (
        result.is_contiguous() and function(*tensors).is_contiguous()
    )
    assert [op for op, kernels in outer.report.kernels.items() if set(kernels) != {"torch"}] == [op] * bool(op)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_call_gets_torch_s_error(swapped, name):
    function, tensors = WRONG[name][0], [torch.randn(shape) for shape in WRONG[name][1]]
    with pytest.raises(RuntimeError) as expected:
        function(*tensors)
    with pytest.raises(RuntimeError) as error:
        swapped(function, *tensors)
    assert str(error.value) == str(expected.value)


@pytest.mark.parametrize(
    ("flags", "dtype", "tokens", "is_ours"),
    [
        ({}, torch.float32, 8, True),
        ({}, torch.float32, 500, True),
        ({"avx512_f": True}, torch.float32, 500, False),
        ({}, torch.bfloat16, 500, True),
        ({"avx512_bf16": True}, torch.bfloat16, 500, False),
        ({"avx512_bf16": True}, torch.float16, 500, True),
        ({"amx_bf16": True}, torch.bfloat16, 16, False),
        ({"amx_bf16": True}, torch.bfloat16, 1, True),
    ],
)
def test_where_torch_s_op_is_faster_it_is_kept(monkeypatch, flags, dtype, tokens, is_ours):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    found = limits._limits.__wrapped__("avx512" if flags else "avx2")
    monkeypatch.setattr(limits, "_limits", lambda isa: found)
    layer = gs.inference(mode="eager")(nn.Linear(8, 8, dtype=dtype))
    with gs.mode("stock") as outer, torch.no_grad():
        layer(torch.ones(tokens, 8, dtype=dtype))
    assert (outer.report.kernels.get("linear") != {"torch": 1}) == is_ours and outer.report.kernels


@pytest.mark.parametrize(
    ("has_amx", "dtype", "is_transposed", "is_ours"),
    [
        (False, torch.float32, True, True),
        (False, torch.bfloat16, False, True),
        (False, torch.bfloat16, True, False),
        (True, torch.float32, False, False),
    ],
)
def test_with_bf16_pairs_a_long_prompt_is_ours(monkeypatch, has_amx, dtype, is_transposed, is_ours):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True, "amx_bf16": has_amx})
    found = limits._limits.__wrapped__("avx512_bf16")
    monkeypatch.setattr(limits, "_limits", lambda isa: found)
    x, matrix = torch.ones(200, 8, dtype=dtype), torch.ones(8, 8, dtype=dtype)
    with gs.mode("stock") as outer, torch.no_grad():
        gs.inference(mode="eager")(Calling())(functional.linear, x, matrix.T if is_transposed else matrix)
    assert ("torch" not in outer.report.kernels["linear"]) == is_ours
