"""One decorator runs an unchanged transformers generate function on fast, exact kernels.

The public interface is `__all__` here, and in `graphswitch.ops`, `.models` and `.testing`. Other modules
may change in any release.
"""

import typing as _typing
from importlib import import_module as _import_module

if _typing.TYPE_CHECKING:
    from . import models as models
    from . import ops as ops
    from .calibration.api import Quantized as Quantized
    from .calibration.api import quantize as quantize
    from .engine.chat.replies import Reply as Reply
    from .engine.chat.turn import ChatStream as ChatStream
    from .engine.delivery.job import Job as Job
    from .engine.delivery.job import Stream as Stream
    from .engine.delivery.output_queue import OutputQueue as OutputQueue
    from .engine.delivery.results import Piece as Piece
    from .engine.delivery.results import Result as Result
    from .engine.delivery.results import Stats as Stats
    from .engine.engine import Engine as Engine
    from .engine.params import SamplingParams as SamplingParams
    from .equivalence.saved_logits import compare_logits as compare_logits
    from .equivalence.verification import Verification as Verification
    from .equivalence.verify import verify as verify
    from .graphs.capture import capture as capture
    from .graphs.idle import idle_memory as idle_memory
    from .graphs.idle import set_idle_limit as set_idle_limit
    from .ops.runtime.registry import op as op
    from .ops.runtime.report import Report as Report
    from .ops.runtime.scope import FallbackError as FallbackError
    from .ops.runtime.scope import FallbackWarning as FallbackWarning
    from .ops.runtime.scope import Scope as Scope
    from .ops.runtime.scope import current_mode as current_mode
    from .switch.decorator import inference as inference
    from .switch.memory import free_memory as free_memory
    from .switch.paddle import auto_dynamic_graph_pybind as auto_dynamic_graph_pybind
    from .switch.paddle import dynamic_graph_pybind_context as dynamic_graph_pybind_context
    from .switch.scopes import disable as disable
    from .switch.scopes import enable as enable
    from .switch.scopes import mode as mode
    from .switch.swaps import swap as swap
    from .switch.warm_up import warm_up as warm_up

    __version__: str

# These are imported together when any name is first used, which also gives the ops their kernels.
_CORE = {
    ".graphs.capture": "capture",
    ".graphs.idle": "idle_memory set_idle_limit",
    ".ops.runtime.registry": "op",
    ".ops.runtime.report": "Report",
    ".ops.runtime.scope": "FallbackError FallbackWarning Scope current_mode",
    ".switch.decorator": "inference",
    ".switch.memory": "free_memory",
    ".switch.paddle": "auto_dynamic_graph_pybind dynamic_graph_pybind_context",
    ".switch.scopes": "disable enable mode",
    ".switch.swaps": "swap",
    ".switch.warm_up": "warm_up",
}
# Each of these is imported only for its own names, so the decorator needs none of their parts of transformers.
_ON_DEMAND = {
    ".calibration.api": "Quantized quantize",
    ".engine.delivery.job": "Job Stream",
    ".engine.delivery.output_queue": "OutputQueue",
    ".engine.delivery.results": "Piece Result Stats",
    ".equivalence.saved_logits": "compare_logits",
    ".equivalence.verification": "Verification",
    ".equivalence.verify": "verify",
    ".engine.params": "SamplingParams",
    ".engine.chat.turn": "ChatStream",
    ".engine.engine": "Engine",
    ".engine.chat.replies": "Reply",
}
__all__ = sorted(["models", "ops", *" ".join((_CORE | _ON_DEMAND).values()).split()])


def __getattr__(name: str) -> _typing.Any:
    """Nothing is imported until a name is used, so that the command line can answer without torch.

    The package's own modules must therefore not ask it for a name: they write `import graphswitch.ops as ops`.
    """
    if name == "__version__":
        return _import_module("importlib.metadata").version("graphswitch")
    if not name.startswith("_"):
        asked = {home: names for home, names in _ON_DEMAND.items() if name in names.split()}
        for home, names in (_CORE | asked).items():
            module = _import_module(home, __name__)
            globals().update({each: getattr(module, each) for each in names.split()})
    if name == "testing":  # which needs Hypothesis
        _import_module(".testing", __name__)
    if name not in globals():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})
