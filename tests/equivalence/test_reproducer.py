"""The script that `gs.verify` writes for a fault."""

import runpy
import sys

import pytest
import torch

import graphswitch as gs
from graphswitch import ops


def test_the_script_loads_arguments_that_hold_adapters(monkeypatch, tmp_path):
    def wrong(*values):
        values[0].add_(1)

    def adapted():
        return ops.add_low_rank(torch.ones(2, 8), torch.ones(2, 8), [ops.LowRank(torch.ones(3, 8), torch.ones(8, 3))])

    monkeypatch.setattr(ops.add_low_rank, "kernels", ops.add_low_rank.kernels)
    ops.add_low_rank.kernel(wrong)
    fault = gs.verify(adapted, modes=["eager"], folder=tmp_path).modes["eager"].fault
    monkeypatch.setattr(sys, "path", [*sys.path])  # the script adds to it
    with pytest.raises(AssertionError, match="not close"):
        runpy.run_path(fault.script)
