"""Awkward layouts and head sizes by name. The properties draw these too, but only by chance."""

import pytest
import torch

import graphswitch as gs
from graphswitch import ops
from graphswitch.eager.cpu import INSTRUCTION_SETS, ISA_VARIABLE
from graphswitch.testing.layouts import aligned_copy, guarded_copy, same_bits

LAYOUTS = {
    "column slice": lambda x: torch.cat([x, x], 1)[:, 3:43],
    "transpose": lambda x: x.T.contiguous().T,
    "broadcast row": lambda x: x[:1].expand_as(x),
    "zero rows": lambda x: x[:0],
    "unaligned": lambda x: guarded_copy(x, 1, "cpu").tensor,
}


@pytest.fixture(params=INSTRUCTION_SETS, autouse=True)
def on_each_set(request, monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, request.param)
    torch.manual_seed(0)
    with gs.mode("eager", strict=True) as scope:
        yield
    assert {name for kernels in scope.report.kernels.values() for name in kernels} == {f"cpu/{request.param}"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_bits_of_a_contiguous_copy_and_is_left_unchanged(layout, dtype):
    x, weights = LAYOUTS[layout](torch.randn(5, 40).to(dtype)), torch.randn(7, 40).to(dtype)
    contiguous = aligned_copy(x)
    calls = [
        lambda x: ops.linear(x, [ops.Dense(weights)]),
        lambda x: ops.rms_norm(x, weights[0], 1e-6),
        lambda x: ops.layer_norm(x, weights[0], weights[1], 1e-6),
        lambda x: ops.gated_activation(x, "silu"),
        lambda x: ops.activation(x, "gelu"),
    ]
    for call in calls:
        assert same_bits(call(x), call(contiguous))
    assert same_bits(x, contiguous)


@pytest.mark.parametrize("head_dim", [6, 40, 80, 96, 256])
def test_nine_query_heads_over_three_match_the_definition_at_each_head_size(head_dim):
    qkv, positions = torch.randn(21, (9 + 2 * 3) * head_dim), torch.tensor([*range(20), 30])
    slots, angles = positions + 32 * (positions == 30), ops.rope_angles(positions, torch.rand(head_dim // 2))
    rows = torch.tensor([[0, 1], [2, 3]]), torch.tensor([0, 20, 21]), torch.tensor([20, 31])  # a prompt and a decode
    keys, values = torch.randn(4, 3, head_dim, 16), torch.randn(4, 3, 16, head_dim)

    def run(write, attend):
        cache = keys.clone(), values.clone()
        return attend(write(qkv, slots, *cache, angles), *cache, *rows, head_dim**-0.5), cache

    expected = run(ops.rope_cache_write.definition, ops.paged_attention.definition)
    torch.testing.assert_close(run(ops.rope_cache_write, ops.paged_attention), expected)
