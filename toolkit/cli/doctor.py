"""`graphswitch doctor`: what this installation will run on."""

import typer

from graphswitch.choices import mode_from_environment

from .terminal import refusing


def doctor() -> None:
    """Print the device, the instruction set, its tuning and the kernel for each op."""
    from importlib.metadata import version

    import torch
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from graphswitch.eager import cpu
    from graphswitch.eager.cpu.tuning import cpu_name
    from graphswitch.eager.cuda.probe import problem_with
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
    for gpu in (torch.device("cuda", index) for index in range(torch.cuda.device_count())):
        facts[str(gpu)] = f"{torch.cuda.get_device_name(gpu)} ({problem_with(gpu) or 'Triton and CuPy run on it'})"
    if not torch.cuda.device_count():
        facts["cuda"] = "no GPU"
    for name, value in facts.items():
        typer.echo(f"{name}: {value}")
    table = Table("op", "CPU kernel", "CUDA kernel", box=box.MARKDOWN, show_edge=False)
    for op in REGISTRY.values():
        kernels = (first_kernel(op, torch.device(device)) for device in ("cpu", "cuda"))
        table.add_row(op.name, *(kernel.name if kernel else DEFINITION for kernel in kernels))
    typer.echo()
    Console(markup=False).print(table)
