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

    libraries = [source.with_suffix(".so") for source in kernel_sources(tmp_path)]
    assert len(libraries) >= 4
    for index, library in enumerate(libraries):  # as a linker leaves it if it is killed
        os.truncate(library, library.stat().st_size * (index % 4) // 4)
    for module in tmp_path.glob("*/*.py"):
        os.truncate(module, module.stat().st_size // 2)
    for eps in ("0.5", "1e-6"):
        assert sum(hits_and_misses(start(tmp_path, eps))) >= 3


@pytest.mark.parametrize("mode", ["replay", "graph"])
def test_a_forked_child_runs_what_its_parent_captured_and_compiles_more(mode, python):
    script = """
        import os, signal, tiny, torch

        mode, model, inputs = os.environ["MODE"], tiny.llama(), tiny.prompts(200)
        expected = tiny.generate(model, inputs, mode)
        if os.fork() == 0:
            signal.alarm(300)
            other = tiny.llama(intermediate_size=8)
            same = torch.equal(tiny.generate(other, inputs, mode), tiny.generate(other, inputs))
            print(torch.equal(tiny.generate(model, inputs, mode), expected), same, flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(script, MODE=mode).split() == ["True", "True"]


def test_a_child_forked_straight_after_the_import_generates(python):
    script = """
        import os, signal, graphswitch, tiny, torch

        if os.fork() == 0:
            signal.alarm(120)
            model, inputs = tiny.llama(hidden_size=256), tiny.prompts(200)
            print(torch.equal(tiny.generate(model, inputs), tiny.generate(model, inputs, "replay")), flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(script) == "True\n"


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
