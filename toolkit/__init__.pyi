# The public names. Type checkers read this file, and so does __init__.py, to import each name when it is first used.

from . import models as models
from . import ops as ops
from . import testing as testing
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

__all__: list[str]
__version__: str
