"""Whether our kernels can run on a GPU at all. If they cannot, the whole model stays on stock, for one reason."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec

import torch

from .shortage import is_shortage, summary, with_room

LIBRARIES = ("triton", "cupy")
_MIN_CAPABILITY = 8, 0  # Triton's, and the first with matmuls in bfloat16


def problem_with(device: torch.device) -> str | None:
    """Why the kernels cannot run on the device, with the remedy if there is one; or None if they can."""
    if missing := [name for name in LIBRARIES if find_spec(name) is None]:
        return f"the CUDA kernels need {' and '.join(missing)}; install graphswitch[cuda]"
    if device == torch.device("cuda"):
        device = torch.device("cuda", torch.cuda.current_device())
    return _probe(device)


@cache
def _probe(device: torch.device) -> str | None:
    if torch.version.hip:
        return "this torch is built for ROCm, and the GPU kernels are for NVIDIA's CUDA only"
    if (capability := torch.cuda.get_device_capability(device)) < _MIN_CAPABILITY:
        name, number = torch.cuda.get_device_name(device), ".".join(map(str, capability))
        return f"the CUDA kernels need compute capability 8.0 or more, and this {name} has {number}"
    major = str(torch.version.cuda).partition(".")[0]
    wheel = f"install cupy-cuda{major}x in place of any other CuPy"
    trials: list[tuple[str, Callable[[torch.Tensor], None], str]] = [
        ("Triton", _launch_triton, "it needs a C compiler and Python's headers, such as gcc and python3-dev"),
        ("CuPy", partial(_launch_cupy, major), wheel),
    ]
    for library, launch, remedy in trials:
        try:
            with torch.cuda.device(device):
                with_room(partial(launch, torch.arange(-16.0, 16, dtype=torch.float32, device=device).view(2, 16)))
        except Exception as error:
            if is_shortage(error):
                raise
            return f"{library} cannot run a kernel on {device} ({summary(error)}); {remedy}"
    return None


def _launch_triton(x: torch.Tensor) -> None:
    _expect(import_module("graphswitch.eager.triton.activations").activation(x, "relu"), x.relu())
    # The checksum is no op, so this is its one self-test. The tensors fill a program each, and then part of another.
    ones = x.new_ones(3, 2**15 + 4)
    ones[2, 5] = 2
    first, same, other = import_module("graphswitch.eager.triton.checksum").checksums(list(ones))
    if not first == same != other:
        raise RuntimeError("its checksum is wrong")


def _launch_cupy(major: str, x: torch.Tensor) -> None:
    cupy_major = str(import_module("cupy").cuda.runtime.runtimeGetVersion() // 1000)
    if cupy_major != major:
        raise RuntimeError(f"it is built for CUDA {cupy_major}, and torch for CUDA {major}")
    starts = torch.tensor([0, 2], device=x.device)
    _expect(import_module("graphswitch.eager.cupy.packing").last_tokens(x, starts), x[1:])


def _expect(actual: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(actual, expected):
        raise RuntimeError("its result is wrong")
