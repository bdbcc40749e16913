"""How many threads run a launch, and what becomes of the ones that do not come."""

import pytest
import torch

import graphswitch as gs
from graphswitch.eager import cpu
from graphswitch.ops import Dense, embedding, linear

MS = 10**6
sizes_after = cpu._NATIVE.team_sizes_after


def test_a_team_keeps_its_size_through_uneven_shares_and_single_hiccups():
    assert set(sizes_after(16, [(8 * MS, MS)] * 500 + [(300 * MS, 100 * MS)] * 9)) == {16}


def test_a_stalling_team_shrinks_soon_tries_again_ever_less_often_and_grows_back():
    busy = sizes_after(2, [(MS, 3 * MS)] * 2500)
    assert busy.index(1) < 12
    assert 0 < busy[1250:].count(2) < 50
    sizes = sizes_after(16, [(MS, 3 * MS)] * 500 + [(4 * MS, 0)] * 1000)
    assert (min(sizes), sizes[-1]) == (1, 16)


@pytest.mark.parametrize("threads", [2, 5, 32])
def test_threads_that_stand_by_give_the_same_bits_and_outlast_an_error(threads):
    def ops():
        with pytest.raises(IndexError, match="token_ids holds 300"):
            embedding(torch.arange(301), weight.matrix)
        return [linear(x, [weight] * parts) for parts in (1, 3, 4) * 20]

    x, weight = torch.randn(2, 96), Dense(torch.randn(300, 96))
    with gs.mode(strict=True):
        expected = ops()
        with cpu.forced_threads(threads):
            assert all(map(torch.equal, cpu.with_team(ops), expected))
            with pytest.raises(ZeroDivisionError):
                cpu.with_team(lambda: 1 / 0)
            assert all(map(torch.equal, ops(), expected))


def test_a_user_s_kernel_keeps_torch_s_threads(python):
    script = """
        import tiny, torch, graphswitch as gs

        seen = set()
        torch.set_num_threads(2)

        @gs.ops.last_tokens.kernel
        def spy(x, query_starts):
            seen.add(omp.omp_in_parallel())
            return NotImplemented

        import ctypes
        omp = ctypes.CDLL("libgomp.so.1")
        with gs.eager.cpu.forced_threads(2):
            tiny.generate(tiny.llama(), tiny.prompts(4))
            gs.ops.last_tokens.kernels = gs.ops.last_tokens.kernels[1:]
            print(seen, gs.eager.cpu.with_team(omp.omp_in_parallel))
    """
    assert python(script) == "{0} 1\n"


def test_the_kernels_take_their_threads_from_torch_s_openmp_and_load_no_other(python):
    script = """
        import os, re, torch
        def runtimes():
            return set(re.findall(r"/\\S*/lib[gi]?omp[^/\\s]*$", open("/proc/self/maps").read(), re.MULTILINE))

        (torchs,) = runtimes()
        from graphswitch.eager import cpu
        assert runtimes() == {torchs} and os.path.samefile(cpu.OPENMP_RUNTIME, torchs)
        torch.set_num_threads(3)
        torch.ones(2**20).sum()
        threads = set(os.listdir("/proc/self/task"))
        with cpu.forced_threads(3):
            print(cpu.with_team(lambda: set(os.listdir("/proc/self/task")) == threads))
        with cpu.forced_threads(5):
            print(cpu.with_team(lambda: len(os.listdir("/proc/self/task")) - len(threads)))
    """
    assert python(script) == "True\n2\n"
