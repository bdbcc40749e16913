"""Triton's interpreter, with bfloat16 as a GPU has it: rounded to nearest, and widened for a product."""

import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from emulation import streams
from graphswitch.graphs.guard import unguarded

lock = threading.RLock()  # the interpreter's state is global
stock_cast, stock_run = InterpreterBuilder.cast_impl, InterpretedFunction.run
stock_patch, stock_patch_language = interpreter._patch_lang_tensor, interpreter._patch_lang
patched = set()  # the modules whose functions this launch has called


def widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def cast(builder, source, kind):
    if kind.scalar != tl.bfloat16:
        return stock_cast(builder, widened(source), kind)
    rounded = torch.tensor(np.array(widened(source).data, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def dot(builder, a, b, total, *options):
    """Term by term in order, since a BLAS may sum different rows in different orders."""
    if a.dtype.scalar == tl.int8:
        return TensorHandle(total.data + a.data.astype(np.int32) @ b.data.astype(np.int32), tl.int32)
    a, b = (widened(side).data.astype(np.float32) for side in (a, b))
    return TensorHandle(
        total.data + np.einsum("mk,kn->mn", np.ascontiguousarray(a), np.ascontiguousarray(b)), tl.float32
    )


def inline_asm(builder, text, constraints, values, *options):
    assert text.startswith("dp4a.s32.s32 ")
    a, b, total = np.broadcast_arrays(*(value.data for value in values))
    a, b = (np.ascontiguousarray(side[..., None]).view(np.int8).astype(np.int32) for side in (a, b))
    return SimpleNamespace(get_result=lambda _: TensorHandle(total + (a * b).sum(-1, dtype=np.int32), tl.int32))


def patch_tensor(tensor, scope):
    """Triton 3.6 turns a loop bound into an int in a way that NumPy 2.4 refuses."""
    stock_patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def patch_language(function):
    """Triton patches its whole language again at every call of a device function, which is half of a launch's time."""
    if function.__module__ in patched:
        return None
    patched.add(function.__module__)
    return stock_patch_language(function)


class Binary:
    """Stands for the compiled kernel that a launch returns."""

    def __init__(self, function, options):
        self.function, self.options = function, options

    def __getitem__(self, grid):
        return lambda *args: run(self.function, *args, **self.options)


def run(function, *args, **kwargs):
    def launch():
        with lock, unguarded(), np.errstate(all="ignore"):
            patched.clear()
            stock_run(function, *args, **kwargs)

    streams.launch_kernel(streams.current_stream().cuda_stream, function.__name__, kwargs["grid"], launch)
    return Binary(function, kwargs)


def install(monkeypatch):
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", inline_asm)
    monkeypatch.setattr(InterpretedFunction, "run", run)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_language)
    # It would compute each 32-bit operation twice, for an assertion that only its debug mode makes.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
