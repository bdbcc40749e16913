"""What an engine was made with, and how its steps run."""

from typing import Literal, NamedTuple

from graphswitch.choices import MODES, ModeTraits, Speculate
from graphswitch.core.scheduler import SchedulerConfig
from graphswitch.core.speculation import AcceptanceRule


class EngineConfig(NamedTuple):
    scheduler: SchedulerConfig
    prefix_cache: bool
    block_size: int
    num_blocks: int
    reserves_all: bool  # or else the cache grows as it is needed
    speculate: Speculate | Literal["model"]
    draft_tokens: int
    rule: AcceptanceRule
    # The ranks of a group must schedule alike, and their own shards would each give other figures for these.
    draft_cost: float | None = None
    group_idle_blocks: int | None = None  # None outside a tensor-parallel group


class ModeConfig(NamedTuple):
    mode: str
    strict: bool = False
    invariant: bool = False

    @property
    def traits(self) -> ModeTraits:
        return MODES[self.mode]
