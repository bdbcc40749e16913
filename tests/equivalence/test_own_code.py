"""`gs.verify` on models that run their own code."""

import pytest
import tiny
import torch
from switch.traced.test_steps import t5

import graphswitch as gs
from graphswitch import ops
from graphswitch.ops.pointwise import map_elements
from graphswitch.switch.swapped import heavy_ops


def verify(model, folder, modes=("replay",), **options):
    inputs = tiny.prompts(3, 4)
    return gs.verify(lambda: model.generate(**inputs, max_new_tokens=4, **options), modes=modes, folder=folder)


def register(op, run, monkeypatch):
    monkeypatch.setattr(op, "kernels", op.kernels)
    op.kernel(run)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("build", [lambda: tiny.model("StableLm"), t5])
def test_a_sound_model_passes_and_is_measured_against_float32(build, dtype, tmp_path):
    result = verify(build().to(dtype), tmp_path)
    assert result.ok, result
    assert all(0 < result.modes[mode].rms_error < result.allowed_rms_error for mode in ("reference", "eager", "replay"))
    assert (result.modes["stock"].rms_error > 0) == (dtype != torch.float32)


def test_the_first_wrong_op_is_named_with_its_layer_and_step(monkeypatch, tmp_path):
    model = tiny.model("StableLm")
    target = model.model.layers[1].mlp.down_proj.weight

    def wrong_in_decode(x, weights, float32):
        is_wrong = len(x) == 2 and weights[0].matrix.data_ptr() == target.data_ptr()
        return ops.linear.definition(x, weights, float32) * (1.01 if is_wrong else 1)

    register(ops.linear, wrong_in_decode, monkeypatch)
    fault = (result := verify(model, tmp_path)).modes["eager"].fault
    assert (result.ok, fault.cause, fault.op, fault.layer, fault.step) == (False, "kernel", "linear", 1, 1)
    assert result.modes["reference"].verdict == "within rounding"


def test_a_wrong_kernel_that_only_a_traced_step_uses_is_named(monkeypatch, tmp_path):
    def slightly_off(out, kind, *inputs):
        map_elements.definition(out, kind, *inputs)
        if kind == "mul" and out.is_floating_point():
            out.mul_(1.0002)

    register(map_elements, slightly_off, monkeypatch)
    result = verify(tiny.model("StableLm"), tmp_path)
    assert (result.modes["eager"].fault, result.modes["replay"].fault.op) == (None, "map_elements")


def test_a_swap_that_is_not_the_model_s_meaning_is_found(monkeypatch, tmp_path):
    monkeypatch.setattr(heavy_ops, "Dense", lambda matrix, bias=None: ops.Dense(matrix.flip(0), bias))
    assert verify(tiny.model("StableLm"), tmp_path, []).modes["reference"].fault.cause == "model"
