import mmap
import threading

import pytest
import torch

import graphswitch as gs
from graphswitch.eager import cpu


@pytest.fixture(params=cpu.INSTRUCTION_SETS)
def on_each_set(request, monkeypatch):
    monkeypatch.setenv(cpu.ISA_VARIABLE, request.param)
    with gs.mode(strict=True) as scope:
        yield
    assert {name for kernels in scope.report.kernels.values() for name in kernels} == {f"cpu/{request.param}"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_value_widens_and_every_midpoint_rounds_as_in_torch(on_each_set, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    widened = gs.ops.embedding(torch.arange(len(values)), values)
    torch.testing.assert_close(widened, values.float(), rtol=0, atol=0, equal_nan=True)

    middles = widened[:-1] / 2 + widened[1:] / 2
    x = torch.cat([widened, middles, middles * (1 + 2**-20), middles * (1 - 2**-20), torch.tensor([[65520.0], [1e30]])])
    ones, keys, cache = (torch.ones(shape, dtype=dtype) for shape in ((len(x), 6), (1, 1, 2, 1), (1, 1, 1, 2)))
    angles = torch.stack([x, torch.zeros_like(x)], dim=1)  # a cosine of x turns 1 into x
    rounded = gs.ops.rope_cache_write(ones, torch.full((len(x),), -1), keys, cache, angles)[:, :, 0]
    torch.testing.assert_close(rounded, x.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_rows_past_element_two_to_the_31(on_each_set):
    flat = torch.frombuffer(mmap.mmap(-1, 2**32 + 4096), dtype=torch.bfloat16)  # untouched pages take no memory
    far = flat.as_strided((2, 40), (2**31 + 8, 1))
    far.copy_(torch.randn(2, 40))
    near = far.contiguous()
    assert torch.equal(gs.ops.linear(far, [gs.ops.Dense(far)]), gs.ops.linear(near, [gs.ops.Dense(near)]))
    assert torch.equal(gs.ops.embedding(torch.tensor([1]), far), near[1:].float())


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv(cpu.ISA_VARIABLE, "avx9000")
    with pytest.raises(ValueError, match=r"'avx9000'.*can run only .*portable"), gs.mode():
        pass


def test_a_new_thread_uses_torchs_thread_count():
    before, counts = torch.get_num_threads(), []
    torch.set_num_threads(1)
    try:
        thread = threading.Thread(target=lambda: counts.append(cpu.thread_count()))
        thread.start()
        thread.join()
    finally:
        torch.set_num_threads(before)
    assert counts == [1]


def test_pinned_to_one_core_no_second_thread_spins(python):
    output = python("""
        import os, torch
        from graphswitch.eager import cpu
        torch.set_num_threads(8)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(cpu.thread_count())
    """)
    assert output.strip() == "1"


def test_under_a_quota_of_one_cpu_no_second_thread_spins(python):
    output = python("""
        import pathlib, torch
        files = {"/proc/self/cgroup": "0::/", "/sys/fs/cgroup/cpu.max": "100000 100000"}
        read = pathlib.Path.read_text
        pathlib.Path.read_text = lambda path, *args, **kwargs: files.get(str(path)) or read(path, *args, **kwargs)
        from graphswitch.eager import cpu
        torch.set_num_threads(8)
        print(cpu.thread_count())
    """)
    assert output.strip() == "1"


def test_a_build_of_the_portable_kernels_alone_runs_on_any_cpu(python):
    output = python(
        f"""
        import sys, torch
        sys.modules.update({{f"graphswitch.eager.cpu._{{isa}}": None for isa in {cpu.INSTRUCTION_SETS[:-1]}}})
        import graphswitch as gs
        with gs.mode("eager", strict=True) as scope:
            gs.ops.activation(torch.ones(1, 2), "relu")
        print(*scope.report.kernels["activation"])
    """,
        GRAPHSWITCH_CPU_ISA="",
    )
    assert output.strip() == "cpu/portable"
