"""`graphswitch doctor`: what this installation will run on."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import typer

from graphswitch.choices import mode_from_environment

from .terminal import refusing


def doctor() -> None:
    """Say whether graphswitch is ready, and then on what it runs. The exit status is 1 if it is not."""
    from importlib.metadata import version

    import torch
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from graphswitch.eager import cpu
    from graphswitch.eager.cpu.tuning import cpu_name
    from graphswitch.graphs.recording import first_kernel
    from graphswitch.ops.runtime.registry import DEFINITION, REGISTRY

    with refusing(ValueError):
        mode, isa = mode_from_environment(), cpu.select_instruction_set()
    facts = {
        "versions": ", ".join(f"{name} {version(name)}" for name in ("graphswitch", "torch", "transformers")),
        "device": f"cpu ({cpu_name()})",
        "threads": cpu.thread_count(),
        "OpenMP": cpu.OPENMP_RUNTIME or "none was found in torch, so the kernels have one thread",
        "instruction set": f"{isa} (this CPU can run {', '.join(cpu.INSTRUCTION_SETS)})",
        "reading weights": f"{cpu.tune()} (timed once; delete {cpu.tuning_file()} to time it again)",
        "default mode": mode,
    }
    gpus = _gpus()
    for gpu, problem in gpus.items():
        facts[gpu] = f"{torch.cuda.get_device_name(gpu)} ({problem or 'Triton and CuPy run on it'})"
    if not gpus:
        facts["cuda"] = "no GPU"
    faults, limits = _faults(), list(_limits(isa, gpus))
    typer.echo("graphswitch is not ready." if faults else f"graphswitch is ready, on {_devices(isa, gpus)}.")
    for finding in (*faults, *limits):
        typer.echo(f"- {finding}")
    typer.echo()
    for name, value in facts.items():
        typer.echo(f"{name}: {value}")
    table = Table("op", "CPU kernel", "CUDA kernel", box=box.MARKDOWN, show_edge=False)
    for op in REGISTRY.values():
        kernels = (first_kernel(op, torch.device(device)) for device in ("cpu", "cuda"))
        table.add_row(op.name, *(kernel.name if kernel else DEFINITION for kernel in kernels))
    typer.echo()
    Console(markup=False).print(table)
    raise typer.Exit(1 if faults else 0)


def _faults() -> list[str]:
    """Why a tiny model cannot generate on the kernels, or gets other tokens than on stock."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from graphswitch.ops.runtime.scope import FallbackError
    from graphswitch.switch import scopes

    config = LlamaConfig(
        vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model: Any = LlamaForCausalLM(config).eval()
    generate = partial(model.generate, torch.tensor([[5, 6, 7]]), max_new_tokens=3, eos_token_id=None)
    try:
        with scopes.mode("replay", strict=True):
            ours = generate()
    except FallbackError as error:
        return [f"models would run on stock, since {str(error).partition(': ')[2]}"]
    if not torch.equal(ours, generate()):
        return ["a tiny model's tokens differ from stock's; run graphswitch verify"]
    return []


def _limits(isa: str, gpus: dict[str, str | None]) -> Iterator[str]:
    """What will be slower than it could be here."""
    from graphswitch.eager import cpu
    from graphswitch.graphs.inductor import missing_compiler

    if isa != cpu.INSTRUCTION_SETS[0]:
        yield f"{cpu.ISA_VARIABLE} has chosen slower kernels than this CPU's {cpu.INSTRUCTION_SETS[0]}"
    if cpu.OPENMP_RUNTIME is None:
        yield "this torch has no OpenMP, so the kernels have one thread"
    if (problem := missing_compiler()) is not None:
        yield f"the mode graph will run as replay, since {problem}"
    for gpu, problem in gpus.items():
        if problem:
            yield f"{gpu} will not be used, since {problem}"


def _gpus() -> dict[str, str | None]:
    """Each one's problem, if it has any."""
    import torch

    from graphswitch.eager.cuda.probe import problem_with

    return {f"cuda:{index}": problem_with(torch.device("cuda", index)) for index in range(torch.cuda.device_count())}


def _devices(isa: str, gpus: dict[str, str | None]) -> str:
    from graphswitch.eager import cpu

    threads = "1 thread" if cpu.thread_count() == 1 else f"{cpu.thread_count()} threads"
    usable = [gpu for gpu, problem in gpus.items() if not problem]
    return " and ".join([*usable, f"the CPU with {threads} of {isa}"])
