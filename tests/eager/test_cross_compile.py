"""Every CUDA kernel builds for real GPUs, and fits them."""

import json
import os
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "eager"
SHARED_KB = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99}  # for a block
MATRIX_KERNELS = {"_matmul", "_gated_matmul", "_rotated_matmul", "_by_tiles", "_by_spans", "_routed"}
QUANTISED_KERNELS = {"_plain", "_by_expert"}  # whose layout allows loads of a word and no wider
CUDA_C_KERNEL = r"__global__ void\s+(?:__launch_bounds__\(\d+\)\s+)?(\w+)\("


def build(arch, head_dim, *dtypes):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("cross_compile.py"), str(arch), str(head_dim), *dtypes]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def names_in(files, pattern):
    return {name for path in FOLDER.glob(files) for name in re.findall(pattern, path.read_text())}


@pytest.mark.long
@pytest.mark.parametrize(("arch", "dtype"), [*product(SHARED_KB, ["bfloat16", "float16", "float32"])])
def test_every_kernel_fits_at_the_shapes_of_an_8b_llama_and_its_trial_builds_the_same_binary(arch, dtype):
    built = build(arch, 128, dtype)
    launched = names_in("triton/*.py", r"(?m)^ +(_\w+)\[.*\]\(") | names_in("cupy/*.py", r'launch\(\s*"\w+", "(\w+)"')
    assert {each["kernel"] for each in built} == launched or dtype != "bfloat16"
    assert [each for each in built if each.get("untried")] == []
    assert [each for each in built if each["spilt"] or each["shared"] > SHARED_KB[arch] * 1024] == []
    assert all(each["tensor_cores"] and each["wide_loads"] for each in built if each["kernel"] in MATRIX_KERNELS)
    assert all(each["multiplies_bytes"] for each in built if each["kernel"] in QUANTISED_KERNELS)


def test_the_cuda_c_and_attention_build_for_hopper():
    built = build(90, 64, "bfloat16")
    assert {"_by_tiles", "_by_spans", *names_in("cupy/*.cu", CUDA_C_KERNEL)} < {each["kernel"] for each in built}
    assert [each for each in built if each["spilt"]] == []


@pytest.mark.long
@pytest.mark.parametrize(("arch", "head_dim"), [*product(SHARED_KB, [64, 256]), (90, 80)])
def test_attention_fits_at_other_head_sizes(arch, head_dim):
    built = build(arch, head_dim)
    assert {"_by_tiles", "_by_spans", "_rotate_and_store"} < {each["kernel"] for each in built}
    assert all(each["shared"] <= SHARED_KB[arch] * 1024 for each in built)
    assert [each for each in built if each["spilt"] and (each["dtype"], head_dim) != ("torch.float32", 256)] == []
