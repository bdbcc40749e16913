"""That the checks can fail: wrong kernels, captures and compiles are each caught, and the right op is named."""

import runpy
import subprocess
import sys

import cores
import pytest
import tiny
import torch
import wrong_kernels
from torch._inductor import config as inductor_config

import graphswitch as gs
from graphswitch import ops
from graphswitch.core import input_batch
from graphswitch.graphs import runner
from graphswitch.models import borrowing, skeleton
from graphswitch.models.architectures import llama

MODELS = {"llama": tiny.llama, "replayed llama": tiny.llama, "gpt2": tiny.gpt2}
MODELS["bf16 llama"] = lambda: tiny.llama(torch.bfloat16)
SHOWING = [each for each in wrong_kernels.ALL if each.model]


def name_of(wrong):
    return f"{wrong.op.name} {wrong.run.__name__}"


def register(op, run, monkeypatch):
    monkeypatch.setattr(op, "kernels", op.kernels)
    op.kernel(run)


def generate(model):
    options = {"do_sample": True, "top_k": 5, "repetition_penalty": 1.3, "max_new_tokens": 5}
    inputs = tiny.prompts(40, 40, 40)
    return model.generate(**inputs, **options)


@pytest.mark.parametrize("wrong", wrong_kernels.ALL, ids=name_of)
def test_the_properties_catch_a_wrong_kernel(wrong, monkeypatch):
    register(wrong.op, wrong.run, monkeypatch)
    with pytest.raises(AssertionError, match=f"kernel cpu/{wrong.run.__name__} of {wrong.op.name}") as failure:
        gs.testing.check_op(wrong.op, f"cpu/{wrong.run.__name__}", compiled=False)
    assert any(note.startswith(f"{wrong.op.name}(") for note in failure.value.__notes__)


@pytest.mark.parametrize("wrong", SHOWING, ids=name_of)
def test_verify_names_a_wrong_kernel(wrong, monkeypatch, tmp_path):
    register(wrong.op, wrong.run, monkeypatch)
    result = gs.verify(generate, MODELS[wrong.model](), modes=["replay"], folder=tmp_path)
    fault = result.modes["replay"].fault
    assert (result.ok, fault.cause, fault.op) == (False, "kernel", wrong.op.name)
    assert wrong.run.__name__ in fault.detail
    assert (result.modes["eager"].verdict == "diverged") == (wrong.model != "replayed llama")
    assert result.modes["reference"].verdict == "within rounding"


def test_the_first_wrong_layer_and_step_are_named_and_show_in_the_heat_map(monkeypatch, tmp_path):
    model = tiny.llama(num_hidden_layers=4)
    target = model.model.layers[2].mlp.down_proj.weight

    def wrong_in_decode(x, weights, float32):
        return ops.linear.definition(x, weights) * 1.5 if weights[0].matrix is target and len(x) < 5 else NotImplemented

    register(ops.linear, wrong_in_decode, monkeypatch)
    result = gs.verify(generate, model, modes=[], folder=tmp_path)
    eager = result.modes["eager"]
    assert (eager.fault.op, eager.fault.layer, eager.fault.step) == ("linear", 2, 1)
    assert [[error > 1e-3 for error in layer[:2]] for layer in eager.heat] == [[False, False]] * 3 + [[False, True]] * 2
    assert "eager diverged through a wrong kernel (op linear, layer 2, step 1)" in str(result)
    assert "@@@@" in str(result)


def forget_what_moved(model, monkeypatch):
    structure = borrowing.load(model).structure
    monkeypatch.setattr(skeleton, "digest", lambda value: structure)
    monkeypatch.setattr(runner.Buckets, "anchor", lambda self, anchor: None)


def freeze_a_scalar(model, monkeypatch):
    forget_what_moved(model, monkeypatch)
    model.model.layers[1].post_attention_layernorm.variance_epsilon = 1e-4
    return "rms_norm", 1


def keep_an_old_weight(model, monkeypatch):
    forget_what_moved(model, monkeypatch)
    weight = model.model.layers[1].self_attn.o_proj.weight
    model.old, weight.data = weight.data, weight.data * 1.01
    return "linear", 1


def let_a_padding_row_be_live(model, monkeypatch):
    def load(self, plan, rows):
        batch = real(self, plan, rows)
        for name, value in {"query_lens": 1, "block_tables": 0, "lengths": 1, "computed": 0}.items():
            getattr(batch.rows, name)[len(plan) :] = value
        batch.finish[len(plan) :] = 0
        return batch

    real = input_batch.InputBatch.load
    monkeypatch.setattr(input_batch.InputBatch, "load", load)
    return "paged_attention", 0


def leave_a_static_buffer_unloaded(model, monkeypatch):
    def load(*args):
        batch = real(*args)
        return batch._replace(repetition=batch.repetition.fill_(1)) if gs.current_mode() == "replay" else batch

    real = input_batch.InputBatch.load
    monkeypatch.setattr(input_batch.InputBatch, "load", load)
    return "apply_penalties", None


def keep_the_caches_old_address(model, monkeypatch):
    forget_what_moved(model, monkeypatch)
    cache = cores.shared(model).cache
    with cache.locked() as layers:
        model.old = list(layers)
    cache.pool.release(cache.pool.allocate(200))
    return "rope_cache_write", 0


@pytest.mark.parametrize(
    "spoil",
    [
        freeze_a_scalar,
        keep_an_old_weight,
        let_a_padding_row_be_live,
        leave_a_static_buffer_unloaded,
        keep_the_caches_old_address,
    ],
)
def test_verify_names_a_wrong_capture(spoil, monkeypatch, tmp_path):
    model = tiny.llama()
    tiny.generate(model, tiny.prompts(40, 40, 40, seed=1), "replay")
    op, layer = spoil(model, monkeypatch)
    result = gs.verify(generate, model, modes=["replay"], folder=tmp_path)
    fault = result.modes["replay"].fault
    assert [result.modes[name].verdict for name in ("eager", "replay")] == ["within rounding", "diverged"]
    assert (fault.cause, fault.op, fault.layer) == ("capture", op, layer)


def test_verify_names_a_compiler_fault(tmp_path):
    with inductor_config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}):
        result = gs.verify(generate, tiny.llama(hidden_act="relu", intermediate_size=56), folder=tmp_path)
    fault = result.modes["graph"].fault
    assert [result.modes[name].verdict for name in ("replay", "graph")] == ["identical bits", "diverged"]
    assert (fault.cause, fault.op, fault.layer, fault.step) == ("compiler", "gated_activation", 0, 0), fault.detail


def test_a_model_that_computes_something_else_is_not_blamed_on_a_kernel(monkeypatch, tmp_path):
    model = tiny.llama(num_hidden_layers=3)
    read = llama.LlamaLike.mlp
    monkeypatch.setattr(
        llama.LlamaLike,
        "mlp",
        lambda self, block: read(self, block)._replace(activation="relu" if block is model.model.layers[1] else "silu"),
    )
    fault = gs.verify(generate, model, modes=[], folder=tmp_path).modes["eager"].fault
    assert (fault.cause, fault.op, fault.layer) == ("model", None, 1)


def test_a_kernel_that_raises_diverges(monkeypatch):
    register(ops.last_tokens, lambda x, starts: 1 / 0, monkeypatch)
    fault = gs.verify(generate, tiny.llama(), modes=[]).modes["eager"].fault
    assert (fault.cause, fault.op) == ("kernel", "last_tokens")
    assert "ZeroDivisionError" in fault.detail


def test_the_script_fails_until_the_kernel_is_mended(tmp_path, monkeypatch, capsys):
    kernel = tmp_path / "my_kernels.py"
    kernel.write_text(
        "from graphswitch import ops\n"
        "@ops.linear.kernel\n"
        "def mine(x, weights, float32):\n"
        "    return ops.linear.definition(x, weights, float32) * 1.001\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(ops.linear, "kernels", ops.linear.kernels)
    __import__("my_kernels")
    fault = gs.verify(generate, tiny.gpt2(), modes=[], folder=tmp_path / "it's new").modes["eager"].fault
    del sys.modules["my_kernels"]
    done = subprocess.run([sys.executable, fault.script], capture_output=True, text=True, timeout=300)
    assert (done.returncode, "not close" in done.stderr, "cannot be imported" in done.stdout) == (1, True, False)
    kernel.write_text(kernel.read_text().replace(" * 1.001", ""))
    runpy.run_path(fault.script)
    del sys.modules["my_kernels"]
    assert capsys.readouterr().out.endswith("It now agrees with its definition.\n")


def test_the_script_shows_what_cannot_be_run_again(tmp_path, monkeypatch, capsys):
    model = tiny.llama()
    gs.inference(mode="replay")(generate)(model)
    keep_an_old_weight(model, monkeypatch)
    stale = gs.verify(generate, model, modes=["replay"], folder=tmp_path).modes["replay"].fault
    register(ops.rope_cache_write, wrong_kernels.pairs_the_wrong_dims, monkeypatch)
    unimportable = gs.verify(generate, model, modes=[], folder=tmp_path).modes["eager"].fault
    monkeypatch.undo()
    monkeypatch.setattr(sys, "path", [*sys.path])  # the script adds to it
    for fault, said in [(stale, "holds another tensor as weights"), (unimportable, "cannot be imported here")]:
        with pytest.raises(AssertionError, match="Mismatched elements"):
            runpy.run_path(fault.script)
        assert said in capsys.readouterr().out
