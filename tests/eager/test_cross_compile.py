"""Every CUDA kernel builds for real GPUs, and fits them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from sweeps import mostly_long

FOLDER = Path(__file__).parents[2] / "eager"
SHARED_LIMIT = 99 * 1024  # a block's on sm_86 and sm_89; sm_80 allows 163 KB and sm_90 227 KB
MATRIX_KERNELS = {"_matmul", "_by_tiles", "_by_spans", "_routed"}


def build(arch, head_dim):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("cross_compile.py"), str(arch), str(head_dim)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def names_in(files, pattern):
    return {name for path in FOLDER.glob(files) for name in re.findall(pattern, path.read_text())}


@pytest.mark.parametrize("arch", mostly_long([80, 90], 90))
def test_every_kernel_fits_at_the_shapes_of_an_8b_llama(arch):
    built = build(arch, 128)
    launched = names_in("triton/*.py", r"(?m)^ +(_\w+)\[.*\]\(") | names_in("cupy/*.py", r'launch\(\s*"\w+", "(\w+)"')
    assert {each["kernel"] for each in built} == launched
    assert [each for each in built if each["spilt"] or each["shared"] > SHARED_LIMIT] == []
    assert all(each["tensor_cores"] and each["wide_loads"] for each in built if each["kernel"] in MATRIX_KERNELS)


@pytest.mark.long
@pytest.mark.parametrize(("arch", "head_dim"), [(80, 64), (80, 256), (90, 64), (90, 80), (90, 256)])
def test_attention_fits_at_other_head_sizes(arch, head_dim):
    built = build(arch, head_dim)
    assert {"_by_tiles", "_by_spans", "_rotate_and_store"} < {each["kernel"] for each in built}
    assert all(each["shared"] <= SHARED_LIMIT for each in built)
    assert [each for each in built if each["spilt"] and (each["dtype"], head_dim) != ("torch.float32", 256)] == []
