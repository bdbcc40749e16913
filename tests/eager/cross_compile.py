"""Builds every CUDA kernel for one architecture, with no GPU, and prints what each needs as JSON lines.

The real launchers run on meta tensors, so that Triton specialises each kernel just as it would on a GPU.
Each call comes after its first-use trial, and `untried` says whether it had to build a binary of its own.
Usage: python cross_compile.py 90 [head size] [dtypes]
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from cupy_backends.cuda.libs import nvrtc
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.runtime.jit import JITFunction

import graphswitch as gs
from graphswitch import ops
from graphswitch.eager.cupy import launch
from graphswitch.eager.triton import checksum
from graphswitch.ops.fused import gated_linear, qkv_cache_write

ARCH = int(sys.argv[1])
HEAD_DIM = int(sys.argv[2]) if len(sys.argv) > 2 else 128
HIDDEN, MLP, HEADS, KV_HEADS, VOCAB = 4096, 14336, 32, 8, 128_256  # Llama 3 8B


def assemble(ptx):
    """As Triton does it. For each kernel: its name, registers, bytes spilt and static shared memory."""
    target = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(ptx)
        command = [get_ptxas(ARCH).path, "-v", "--regAllocOptLevel=2", f"--gpu-name={target}", "k.ptx"]
        return resources(subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr)


def resources(log):
    for name, text in re.findall(r"entry function '(\w+)'(.*?Used [^\n]*)", log, re.DOTALL):
        spilt, shared = re.findall(r"(\d+) bytes spill", text), re.findall(r"(\d+) bytes smem", text)
        assert spilt, log
        registers = int(re.search(r"Used (\d+) registers", text)[1])
        yield {"kernel": name, "registers": registers, "spilt": sum(map(int, spilt)), "shared": sum(map(int, shared))}


def build_cuda_c():
    for path in sorted(Path(launch.__file__).parent.glob("*.cu")):
        program = nvrtc.createProgram(launch.source_of(path.stem), path.name, (), ())
        try:
            nvrtc.compileProgram(program, [*launch.OPTIONS, "-ftz=true", f"-arch=sm_{ARCH}", "--ptxas-options=-v"])
        except nvrtc.NVRTCError:
            sys.exit(nvrtc.getProgramLog(program))
        for found in resources(nvrtc.getProgramLog(program)):
            print(json.dumps(found))


def build_triton(dtype):
    def build(function, *args, grid, warmup, **kwargs):
        kernel = stock_run(function, *args, grid=grid, warmup=True, **kwargs)
        if kernel.hash not in built:
            built.add(kernel.hash)
            (found,) = assemble(ptx := kernel.asm["ptx"])
            found |= {"shared": found["shared"] + kernel.metadata.shared, "dtype": str(dtype), "untried": is_real}
            found["multiplies_bytes"] = bool(re.search(r"mma.*s32\.s8\.s8|kind::i8", ptx))
            print(json.dumps(found | {"tensor_cores": "mma" in ptx, "wide_loads": bool(re.search(WIDE, ptx))}))

    def floats(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def integers(*shape):
        return floats(*shape, dtype=torch.int64)

    def call(op, *args, **kwargs):
        nonlocal is_real
        checked, values, is_real = op.kernels[-1].run, op.positional(args, kwargs), False
        launcher = getattr(checked.module, op.name)
        launcher(*checked.trial_of(values).values())
        is_real = True
        launcher(*values)

    built, stock_run, is_real = set(), JITFunction.run, False
    JITFunction.run = build
    cache = floats(4096, KV_HEADS, HEAD_DIM, 32), floats(4096, KV_HEADS, 32, HEAD_DIM)
    for tokens in (1, 512):
        x, residual, ids = floats(tokens, HIDDEN), floats(tokens, HIDDEN, dtype=torch.float32), integers(tokens)
        qkv, angles = floats(tokens, (HEADS + 2 * KV_HEADS) * HEAD_DIM), floats(tokens, 2, HEAD_DIM // 2).float()
        where = integers(1, 256), integers(2), integers(1)
        call(ops.paged_attention, floats(tokens, HEADS, HEAD_DIM), *cache, *where, 0.1)
        call(ops.rope_cache_write, qkv, ids, *cache, angles)
        call(ops.rope_cache_write, qkv, ids, *cache, angles, True, floats(HEAD_DIM), floats(HEAD_DIM))
        codes = *(part.to(torch.int8) for part in cache), floats(4096, KV_HEADS, 2, 32).float()
        call(ops.paged_attention, floats(tokens, HEADS, HEAD_DIM), *codes[:2], *where, 0.1, cache_scales=codes[2])
        if HEAD_DIM != 128:
            continue
        call(ops.rope_heads, qkv, KV_HEADS, HEAD_DIM, angles)
        call(ops.quantised_cache_write, *[floats(tokens, KV_HEADS, HEAD_DIM)] * 2, ids, *codes)
        call(ops.paged_attention, floats(tokens, HEADS, HEAD_DIM), *cache, *where, 0.1, 4096)
        call(ops.rescale, floats(tokens, VOCAB).float(), 0.5, 30.0)
        chosen, stack = integers(tokens, 2), [ops.Dense(floats(8, 2 * MLP, HIDDEN))]
        call(ops.routed_linear, x[:, None], stack, chosen)
        for bits in (8, 4) if dtype == torch.bfloat16 else ():
            packed = floats(MLP // 16, 128, bits, 64, dtype=torch.uint8), floats(MLP // 16, 128, 16).half()
            call(ops.quantised_linear, x, [ops.Quantised(*packed, MLP)])
            call(ops.quantised_linear, floats(16, HIDDEN), [ops.Quantised(*packed, MLP)])
            call(ops.quantised_routed_linear, x[:, None], [ops.Quantised(*packed, MLP // 8)], chosen)
            call(ops.quantised_embedding, ids, *packed, HIDDEN)
        for bits in (2, 3, 4, 5, 6, 8) if dtype == torch.bfloat16 else ():
            codes_, scales = floats(256, 128, bits, 64, dtype=torch.uint8), floats(256, 16, 2, 16).half()
            steps, order = floats(256, 128, 2, 16, dtype=torch.int8), integers(HIDDEN) if bits == 8 else None
            call(ops.quantised_linear, x, [ops.Quantised(codes_, scales, 4096, None, steps, 8, order)])
            call(ops.quantised_routed_linear, x[:, None], [ops.Quantised(codes_, scales, 512, None, steps, 8)], chosen)
            call(ops.quantised_embedding, ids, codes_, scales, HIDDEN, steps, 8)
            if bits == 4:
                scales, steps = (each[:, :, :1].contiguous() for each in (scales, steps))
                levels = floats(16, dtype=torch.int8)
                call(ops.quantised_linear, x, [ops.Quantised(codes_, scales, 4096, None, steps, 8, None, levels)])
                call(ops.quantised_embedding, ids, codes_, scales, HIDDEN, steps, 8, levels)
        call(ops.combine_experts, floats(tokens, 2, HIDDEN), chosen.float(), x)
        if dtype != torch.float32:  # DeepSeek-V3's shapes
            latent = floats(4096, 1, 32, 576)
            call(ops.rope_join, floats(tokens, 128, 512), floats(tokens, 128, 64), angles[..., :32], True)
            call(ops.latent_cache_write, floats(tokens, 576), ids, latent[:, 0])
            call(ops.paged_attention, floats(tokens, 128, 576), latent.mT, latent[..., :512], *where, 0.1)
            call(ops.routed_linear, floats(tokens, 128, 128), [ops.Dense(floats(128, 128, 512).mT)])
        slots, own = (integers(1, 2), integers(2)), floats(32).float()
        call(ops.causal_conv, floats(tokens, 8192), floats(8192, 4), floats(8, 4, 8192), *slots)
        call(ops.causal_conv, floats(tokens, 6144), floats(2048, 3), floats(8, 3, 2048), *slots, floats(2048), True)
        states, gates = floats(8, 32, 128, 128).float(), floats(tokens, 32 * 130)
        call(ops.gated_delta, floats(tokens, 8192), gates, states, *slots, own, own, floats(128), 1e-6)
        call(ops.paged_attention, floats(tokens, HEADS, HEAD_DIM), *cache, *where, 0.1, 128, 50.0, floats(HEADS))
        call(ops.paged_attention, floats(tokens, HEADS, HEAD_DIM), *cache, *where, 0.1, 128, ahead=ids)
        blocks = floats(32, 5760, HIDDEN // 32, 16, dtype=torch.uint8)
        call(ops.mxfp4_routed_linear, x[:, None], blocks, blocks[..., 0].contiguous(), floats(32, 5760), chosen)
        call(ops.clamped_swiglu, floats(tokens, 5760), 1.702, 7.0)
        call(ops.apply_gate, *[floats(tokens, HEADS, HEAD_DIM)] * 2, "sigmoid")
        call(ops.unit_heads, qkv, KV_HEADS, HEAD_DIM, 1e-6)
        call(ops.update_residual, residual, "bfloat16", x, floats(1))
        call(ops.reweigh_experts, chosen.float(), chosen, 1e-6, 1.0, floats(128))
        call(
            ops.steer_logits,
            floats(tokens, VOCAB).float(),
            floats(tokens, VOCAB // 8, dtype=torch.uint8),
            chosen,
            chosen.float(),
        )
        call(ops.replace_token, ids, 5, 0)
        call(ops.position_scales, ids, 0.1, 4096)
        call(ops.long_rope_angles, ids, *where[1:], own, own, 4096, 1.2)
        call(ops.rope_angles, ids, floats(HEAD_DIM // 2).float())
        call(ops.embedding, ids, floats(VOCAB, HIDDEN))
        call(ops.embedding, ids, floats(VOCAB, HIDDEN), ids, floats(8192, HIDDEN))
        call(ops.rms_norm, residual, floats(HIDDEN), 1e-5)
        call(ops.rms_norm, x, floats(HIDDEN), 1e-5, residual)
        call(ops.layer_norm, x, floats(HIDDEN), floats(HIDDEN), 1e-5, residual)
        call(ops.gated_activation, floats(tokens, 2 * MLP), "silu")
        for kind in ("gelu", "gelu_tanh", "relu"):
            call(ops.activation, floats(tokens, MLP), kind)
    for tokens, invariant in [(1, False), (40, False), (1, True), (512, True)] if HEAD_DIM == 128 else ():
        x = floats(tokens, HIDDEN)
        with gs.mode(invariant=invariant):
            call(ops.linear, x, [ops.Dense(floats(size, HIDDEN), floats(size)) for size in (4096, 1024, 1024)])
            qkv = [ops.Dense(floats(size, HIDDEN), floats(size)) for size in (4096, 1024, 1024)]
            call(qkv_cache_write, x, qkv, integers(tokens), *cache, floats(tokens, 2, HEAD_DIM // 2).float())
            call(gated_linear, x, [ops.Dense(floats(MLP, HIDDEN))] * 2, "silu")
            call(ops.linear, floats(tokens, MLP), [ops.Dense(floats(HIDDEN // 2, MLP))])
            call(ops.linear, x, [ops.Dense(floats(VOCAB, HIDDEN))], True)
            if dtype == torch.bfloat16:
                call(ops.add_low_rank, x, x, [ops.LowRank(floats(16, HIDDEN), floats(HIDDEN, 16))])
                rows = torch.zeros(2, dtype=torch.int64, device=x.device)
                tables = rows.new_zeros(256, 2), floats(256).float()
                pool = ops.RoutedLowRank(floats(256, HIDDEN), floats(256, HIDDEN).T, *tables)
                call(ops.add_routed_low_rank, x, x, [pool], rows[:1], rows)
    is_real = False
    checksum._sum_words[(1,)](*[integers(2)] * 4, 2, checksum._COLUMNS, checksum._ROWS)
    JITFunction.run = stock_run


WIDE = r"ld\.global\S*\.v4|cp\.async\.cg"
target = GPUTarget("cuda", ARCH, 32)
driver = {"get_current_device": lambda: 0, "get_current_stream": lambda device: 0, "get_current_target": lambda: target}
triton.runtime.driver.set_active(SimpleNamespace(**driver))
torch.cuda.get_device_capability = lambda device: divmod(ARCH, 10)
if "bfloat16" in sys.argv:  # it takes every dtype, so once is enough
    build_cuda_c()
for name in sys.argv[3:] or ("bfloat16", "float16", "float32"):
    build_triton(getattr(torch, name))
