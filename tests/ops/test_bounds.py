"""An op's bound covers all of its sums, and still catches a bug."""

import pytest
import torch

from graphswitch import ops
from graphswitch.ops.runtime.oracle import disagreement, results_of

KERNELS = [kernel for kernel in ops.paged_attention.kernels if kernel.device == "cpu"]


def attention(keys, values):
    """One query on a context in one block."""
    _, _, head_dim, length = keys.shape
    arguments = {"q": torch.ones(1, 1, head_dim), "key_cache": keys, "value_cache": values}
    arguments |= {"block_tables": torch.tensor([[0]]), "query_starts": torch.tensor([0, 1])}
    arguments |= {"seq_lens": torch.tensor([length]), "scale": 0.4, "window": 0}
    return arguments | dict.fromkeys(("cap", "sinks", "ahead", "cache_scales"))


def judged(arguments, output):
    return disagreement(ops.paged_attention, arguments, results_of(ops.paged_attention, output, arguments))


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_many_equal_values_under_a_small_head_raise_no_false_alarm(kernel):
    for value in torch.linspace(0.5, 4, 200).tolist():
        arguments = attention(torch.zeros(1, 1, 6, 121), torch.full((1, 1, 121, 6), value))
        assert judged(arguments, kernel.run(*arguments.values())) is None


@pytest.mark.parametrize("length", [3, 300, 4096])
def test_a_lost_token_or_a_scale_that_is_off_by_a_thousandth_is_caught(length):
    generator = torch.Generator().manual_seed(0)
    arguments = attention(*(torch.randn(1, 1, *shape, generator=generator) for shape in ((16, length), (length, 16))))
    arguments["key_cache"][..., -1] = 0.5
    for bug in ({"seq_lens": torch.tensor([length - 1])}, {"scale": 0.4004}):
        assert "differs" in judged(arguments, ops.paged_attention.definition(**arguments | bug))


@pytest.mark.parametrize("gate", [-5.7109, -3.0, -2.2])
def test_a_gelu_that_cancels_raises_no_false_alarm_and_the_other_gelu_is_caught(gate):
    def judged(x, kind):
        arguments = {"x": x, "kind": "gelu"}
        output = ops.gated_activation.kernels[0].run(x, kind)
        return disagreement(ops.gated_activation, arguments, results_of(ops.gated_activation, output, arguments))

    assert judged(torch.tensor([[gate, 42.7799]]), "gelu") is None
    assert "differs" in judged(torch.tensor([[gate, -2.7, 42.7799, 42.7799]]), "gelu_tanh")
