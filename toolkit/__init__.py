"""One decorator runs an unchanged transformers generate function on fast, exact kernels.

The public interface is `__all__` here, and in `graphswitch.ops`, `.models` and `.testing`. Other modules
may change in any release.
"""

import importlib.metadata as _metadata
from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from . import models, ops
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
from .serving.engine import Engine
from .switch.decorator import inference
from .switch.memory import free_memory
from .switch.paddle import auto_dynamic_graph_pybind, dynamic_graph_pybind_context
from .switch.scopes import disable, enable, mode
from .switch.swaps import swap
from .switch.warm_up import warm_up

__version__ = _metadata.version("graphswitch")
__all__ = [
    "Engine",
    "FallbackError",
    "FallbackWarning",
    "Job",
    "OutputQueue",
    "Piece",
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
    "set_idle_limit",
    "swap",
    "verify",
    "warm_up",
]


def __getattr__(name: str) -> _ModuleType:
    if name == "testing":  # loaded on demand, since it needs Hypothesis
        return _import_module(".testing", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
