"""Which speculator a request gets, by its mode and its `speculate` option."""

from graphswitch.choices import Speculate
from graphswitch.core.core import EngineCore
from graphswitch.core.speculation import MAX_DRAFTS, AcceptanceRule, Speculator
from graphswitch.core.step_sizes import is_async_device
from graphswitch.eager.cpu import has_only_our_kernels
from graphswitch.models.protocol import Model
from graphswitch.ops.runtime.scope import Scope

from .auto import AutoSpeculator
from .fixed import FixedSpeculator
from .proposers import PromptLookup

SEEN_BY_A_PROCESSOR = "a logits processor would have seen the drafts"
MIN_WEIGHT_BYTES = 64 * 2**20  # a smaller model's step is mostly Python, and its weights may stay in the CPU's caches


def speculator_for(
    core: EngineCore, model: Model, scope: Scope, speculate: Speculate, max_drafts: int = MAX_DRAFTS
) -> Speculator | None:
    """If there is none though the mode or the option asks for one, the scope's report is told why."""
    if speculate is False or (speculate is None and not scope.traits.adapts):
        return None
    if speculate == "ngram":
        return FixedSpeculator(PromptLookup(), model.spec.device, max_drafts, core.rule.name)
    if (obstacle := self_drafting_obstacle(model)) is not None and speculate == "self":
        scope.fall_back(f"speculate='self' drafts nothing, because {obstacle}")
    if obstacle is None and speculate is None:
        obstacle = _reason_not_to(model, core.rule)
    if obstacle is not None:
        scope.note_no_drafts(obstacle)
        return None
    scope.note_no_drafts("too few tokens were decoded for drafts to pay")
    if core.auto_speculator is None:
        core.auto_speculator = AutoSpeculator(core.runner, max_drafts)
    return core.auto_speculator


def self_drafting_obstacle(model: Model) -> str | None:
    if not model.spec.is_built_in:
        return "the model runs its own code"
    if model.spec.is_sharded:
        return "the model is split over ranks"
    return "a model drafts for itself only on the CPU" if is_async_device(model.spec.device) else None


def _reason_not_to(model: Model, rule: AcceptanceRule) -> str | None:
    """Unasked, drafts must neither change a result nor cost time."""
    if model.weight_bytes < MIN_WEIGHT_BYTES:
        return "the model is too small for drafts to pay"
    if not has_only_our_kernels():
        return "a kernel of your own may give a draft's row other bits"
    if rule.name != "target" or rule.one_step_stop:
        return "the rule for checking drafts would change the answer"
    return None
