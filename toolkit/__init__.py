"""One decorator runs an unchanged transformers generate function on fast, exact kernels.

The public interface is `__all__` here, and in `graphswitch.ops`, `.models` and `.testing`. Other modules
may change in any release.
"""

import typing as _typing
from importlib import import_module as _import_module

if _typing.TYPE_CHECKING:
    from . import models, ops
    from .calibrated.api import Quantized, quantize
    from .delivery.job import Job, Stream
    from .delivery.output_queue import OutputQueue
    from .delivery.results import Piece, Result, Stats
    from .equivalence.saved_logits import compare_logits
    from .equivalence.verification import Verification
    from .equivalence.verify import verify
    from .frontend.params import SamplingParams
    from .graphs.capture import capture
    from .graphs.idle import idle_memory, set_idle_limit
    from .ops.registry import op
    from .ops.report import Report
    from .ops.scope import FallbackError, FallbackWarning, Scope, current_mode
    from .serving.chat import ChatStream
    from .serving.engine import Engine
    from .serving.replies import Reply
    from .switch.decorator import inference
    from .switch.memory import free_memory
    from .switch.paddle import auto_dynamic_graph_pybind, dynamic_graph_pybind_context
    from .switch.scopes import disable, enable, mode
    from .switch.swaps import swap
    from .switch.warm_up import warm_up

    __version__: str

__all__ = [
    "ChatStream",
    "Engine",
    "FallbackError",
    "FallbackWarning",
    "Job",
    "OutputQueue",
    "Piece",
    "Quantized",
    "Reply",
    "Report",
    "Result",
    "SamplingParams",
    "Scope",
    "Stats",
    "Stream",
    "Verification",
    "auto_dynamic_graph_pybind",
    "capture",
    "compare_logits",
    "current_mode",
    "disable",
    "dynamic_graph_pybind_context",
    "enable",
    "free_memory",
    "idle_memory",
    "inference",
    "mode",
    "models",
    "op",
    "ops",
    "quantize",
    "set_idle_limit",
    "swap",
    "verify",
    "warm_up",
]
_HOMES = {
    ".calibrated.api": "Quantized quantize",
    ".delivery.job": "Job Stream",
    ".delivery.output_queue": "OutputQueue",
    ".delivery.results": "Piece Result Stats",
    ".equivalence.saved_logits": "compare_logits",
    ".equivalence.verification": "Verification",
    ".equivalence.verify": "verify",
    ".frontend.params": "SamplingParams",
    ".graphs.capture": "capture",
    ".graphs.idle": "idle_memory set_idle_limit",
    ".ops.registry": "op",
    ".ops.report": "Report",
    ".ops.scope": "FallbackError FallbackWarning Scope current_mode",
    ".serving.chat": "ChatStream",
    ".serving.engine": "Engine",
    ".serving.replies": "Reply",
    ".switch.decorator": "inference",
    ".switch.memory": "free_memory",
    ".switch.paddle": "auto_dynamic_graph_pybind dynamic_graph_pybind_context",
    ".switch.scopes": "disable enable mode",
    ".switch.swaps": "swap",
    ".switch.warm_up": "warm_up",
}


def __getattr__(name: str) -> _typing.Any:
    """All is imported when the first name is used, and not before, so that the command line can answer without torch.

    So the package's own modules never ask it for a name: they write `import graphswitch.ops as ops`.
    """
    if name == "__version__":
        return _import_module("importlib.metadata").version("graphswitch")
    for home, names in () if name.startswith("_") else _HOMES.items():
        module = _import_module(home, __name__)
        globals().update({each: getattr(module, each) for each in names.split()})
    if name == "testing":  # which needs Hypothesis
        _import_module(".testing", __name__)
    if name not in globals():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})
