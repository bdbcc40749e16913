"""In `auto`, a traced step must give the bits that the model's own code gives, so that tracing it changes no result."""

from math import prod

from graphswitch.graphs.traces.trace import Node, values_in
from graphswitch.graphs.traces.tracer import NotStatic

from .step import Sizes

# torch's kernels for these treat every element alike, wherever it lies and whichever thread takes it.
_UNIFORM = ("tanh", "exp", "log", "sin", "cos", "sqrt", "erf", "arange")
_MAX_SERIAL = 1 << 15  # elements, up to which torch does not divide its work between threads


def check_exact(bucket: Sizes, node: Node) -> None:
    """For a call that is left to torch. Its bits could depend on the padding of a length, or on the thread count."""
    name = node.target.overloadpacket.__name__
    floats = [value for value in values_in((node.args, node.kwargs, node.result)) if value.dtype.is_floating_point]
    if name in _UNIFORM or not floats:
        return
    if name == "bmm" and floats[0].shape[-1] == 1:  # it sums nothing; some versions make rotary angles so
        return
    is_padded = any({bucket.length, bucket.source} & set(value.shape) for value in floats)
    if is_padded or "mm" in name or "conv" in name or any(prod(value.shape) > _MAX_SERIAL for value in floats):
        raise NotStatic(f"a capture of torch's {name} might change the last bits, which only 'replay' may do")
