"""The back end that we give torch.compile: Inductor, with our options, a progress line and the report's counts."""

import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib.metadata import version
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from graphswitch.ops.runtime import torch_internals
from graphswitch.ops.runtime.registry import traced_ops
from graphswitch.ops.runtime.scope import active_scope

from .damaged_files import refusing_truncated_libraries
from .generated import cpu_recording, expose_kernels
from .guard import guarded

INDUCTOR = "inductor"
"""What the report calls the kernel of an op that was generated."""

_OPTIONS: dict[str, Any] = {
    "emulate_precision_casts": True,  # round where the definitions round
    "cpp.dynamic_threads": True,  # one compile for every thread count
    "cpp.vec_isa_ok": True,  # trust the CPU's flags; trial builds for each instruction set take seconds
    "size_asserts": False,  # Dynamo's guards have checked the inputs, and the opaque ops keep their promises
    "alignment_asserts": False,
}
_ON_ONE_THREAD = {"cpp.dynamic_threads": False, "cpp.threads": 1}
_FOR_ANY_CODE = {"fallback_random": True, "size_asserts": True}  # torch's own draws; no guard checks a piece's inputs
# Generated code that meets a bad index on several threads ends the process, so lookups are left to torch too.
_HEAVY_CALLS = [getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "embedding", "gather")]
_HEAVY_CALLS.append(torch.ops.aten.index.Tensor)


def _forget_build_threads() -> None:
    """The child of a fork would wait for ever on the parent's threads that run the C++ compiler."""
    if (clear_build_pool := torch_internals.find_if_imported("clear_build_pool")) is not None:
        clear_build_pool()


os.register_at_fork(after_in_child=_forget_build_threads)


def missing_compiler() -> str | None:
    """Why Inductor could not build anything, if that is known before it tries."""
    name = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    return None if shutil.which(name) else f"there is no C++ compiler ({name!r} was not found; install it or set CXX)"


def backend(label: str, graph: torch.fx.GraphModule, inputs: list[Any], is_small: bool = False) -> Callable[..., Any]:
    with reported_compile(label):
        return compile_graph(graph, inputs, is_small=is_small)


def compile_graph(
    graph: torch.fx.GraphModule, inputs: list[Any], *, is_small: bool, keeps_heavy_calls: bool = False
) -> Callable[..., Any]:
    """Inductor's code for the graph, which joins any recording that it is called in.

    Args:
        is_small: its loops are too short to share between threads.
        keeps_heavy_calls: matmuls and lookups stay calls of torch's, which our ops may then take.
    """
    generated = Counter((name, INDUCTOR) for name in traced_ops())
    traced_ops().clear()  # of several pieces, the first counts them
    options = _OPTIONS | (_ON_ONE_THREAD if is_small else {})
    if keeps_heavy_calls:
        options |= _FOR_ANY_CODE | {"post_grad_custom_post_pass": _keeping_heavy_calls()}
    run, why_not_recordable = _compile(graph, inputs, options)

    def run_and_count(*args: Any) -> Any:
        if (scope := active_scope()) is not None:
            scope.add_calls(generated)
        if (recording := cpu_recording()) is None:
            return run(*args)
        if why_not_recordable is not None:
            recording.refuse(why_not_recordable)
        recording.calls.update(generated)
        with guarded(recording):
            return run(*args)

    return run_and_count


@cache
def _keeping_heavy_calls() -> Any:
    class KeepHeavyCalls(torch_internals.CustomGraphPass):  # type: ignore[misc]
        def __call__(self, graph: torch.fx.Graph) -> None:
            for node in graph.nodes:
                if node.target in _HEAVY_CALLS and node.meta["val"].is_cpu:
                    node.meta["should_fallback"] = True

        def uuid(self) -> str:
            return repr(_HEAVY_CALLS)

    return KeepHeavyCalls()


def _compile(graph: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> tuple[Any, str | None]:
    """The compiled graph, and why a CPU recording could not hold it, if so.

    Inductor keys its disk cache on the graph, constants included, the options and torch; we add our version.
    """
    problems: list[str | None] = []

    def compile_inner(*args: Any, **kwargs: Any) -> Any:
        compiled = torch_internals.compile_fx_inner(*args, **kwargs)
        problems.append(expose_kernels(compiled))
        return compiled

    tag = f"{torch.compiler.config.cache_key_tag} graphswitch {version('graphswitch')}"
    with (
        refusing_truncated_libraries(),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        # A hit in AOTAutograd's cache would skip `compile_inner`.
        torch_internals.patch_functorch_config(enable_autograd_cache=False),
    ):
        run = torch_internals.compile_fx(graph, inputs, compile_inner, config_patches=options)
    if len(problems) != 1:
        return run, "it was not compiled as one graph"
    return run, problems[0]


@contextmanager
def reported_compile(label: str) -> Iterator[None]:
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    start = time.perf_counter()
    message = f"graphswitch: compiling {label}"
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    spinner = Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    spinner.add_task(message)
    if not console.is_terminal:
        console.print(f"{message} ...")
    with spinner if console.is_terminal else nullcontext():
        yield
    console.print(f"graphswitch: compiled {label} in {time.perf_counter() - start:.1f} s")
    if (scope := active_scope()) is not None:
        scope.count("compiles")
