"""Whole processes: the compile cache on disk, kills, forks and a single core."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

SCRIPT = """
import os, tiny, torch
from torch._dynamo.utils import counters

model, inputs = tiny.llama(rms_norm_eps=float(os.environ["EPS"])), tiny.prompts(5)
torch.testing.assert_close(tiny.logits(model, inputs, "graph"), tiny.logits(model, inputs, "eager"))
print(counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"])
"""


def start(cache, eps):
    variables = {"PYTHONPATH": str(Path(__file__).parents[1]), "TORCHINDUCTOR_CACHE_DIR": str(cache), "EPS": eps}
    command = [sys.executable, "-c", SCRIPT]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    return subprocess.Popen(command, cwd=cache, env=os.environ | variables, **options)


def hits_and_misses(process):
    output, _ = process.communicate(timeout=900)
    assert process.returncode == 0
    return tuple(map(int, output.split()))


def kernel_sources(cache):
    return [path for path in cache.glob("*/*.cpp") if "BFloat16" not in (text := path.read_text()) and "sqrt" in text]


def cut_short(cache):
    """As a linker or a full disk leaves them. Returns the number of libraries."""
    libraries = [source.with_suffix(".so") for source in kernel_sources(cache)]
    for index, library in enumerate(libraries, 1):
        os.truncate(library, library.stat().st_size * (index % 4) // 4)
    for module in cache.glob("*/*.py"):
        os.truncate(module, module.stat().st_size // 2)
    return len(libraries)


@pytest.mark.long
def test_a_later_process_uses_the_cache_and_builds_again_what_was_cut_short(tmp_path):
    assert hits_and_misses(start(tmp_path, "0.5")) == (0, 3)
    assert cut_short(tmp_path) >= 2
    hits, misses = hits_and_misses(start(tmp_path, "0.5"))
    assert hits > 0 and hits + misses >= 3


@pytest.mark.long
def test_processes_share_a_cache_and_outlive_a_killed_compile(tmp_path):
    killed = start(tmp_path, "1e-6")
    while not kernel_sources(tmp_path):  # it is written just before the C++ compiler starts
        assert killed.poll() is None
        time.sleep(0.02)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()

    for process in [start(tmp_path, "1e-6"), start(tmp_path, "0.5")]:
        assert hits_and_misses(process)[1] > 0
    assert hits_and_misses(start(tmp_path, "0.5")) == (3, 0)

    assert cut_short(tmp_path) >= 4
    for eps in ("0.5", "1e-6"):
        assert sum(hits_and_misses(start(tmp_path, eps))) >= 3


@pytest.mark.long
def test_a_child_forked_after_the_import_or_after_a_capture_generates_and_compiles_more(python):
    script = """
        import os, signal, tiny, torch
        from graphswitch import inference

        def in_child(check):
            if os.fork() == 0:
                signal.alarm(300)
                print(check(), flush=True)
                os._exit(0)
            os.wait()

        def agrees(model, mode):
            return torch.equal(tiny.generate(model, inputs, mode), tiny.generate(model, inputs))

        inputs = tiny.prompts(200)
        in_child(lambda: agrees(tiny.llama(hidden_size=256), "replay"))
        for mode in ("replay", "graph"):
            expected = tiny.generate(model := tiny.llama(), inputs, mode)
            in_child(lambda: torch.equal(tiny.generate(model, inputs, mode), expected))
            in_child(lambda: agrees(tiny.llama(intermediate_size=8), mode))

        from torch._inductor.async_compile import AsyncCompile

        def builds():  # as a compile does, but only if the cache on disk lacks its kernels
            return AsyncCompile.submit(lambda: True).result(30)

        builds()
        in_child(builds)
    """
    assert python(script, TORCHINDUCTOR_COMPILE_THREADS="2").split() == ["True"] * 6


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system cannot pin a process to a core")
def test_pinned_to_one_core_no_mode_starts_a_second_thread_to_spin(python):
    script = """
        import os, tiny, torch, graphswitch as gs
        from graphswitch.eager.cpu import thread_count

        model, inputs, seen = tiny.llama(), tiny.prompts(40), set()
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
        torch.set_num_threads(8)

        @gs.ops.last_tokens.kernel
        def spy(x, query_starts):
            seen.add((gs.current_mode(), thread_count(), torch.get_num_threads()))
            return NotImplemented

        for mode in ("replay", "graph"):
            tiny.generate(model, inputs, mode)
        print(sorted(seen), torch.get_num_threads())
    """
    assert python(script).strip() == "[('graph', 1, 1), ('replay', 1, 8)] 8"
