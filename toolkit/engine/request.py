"""One sequence being generated."""

from dataclasses import dataclass, field

from graphswitch.ops import Finish, Reasoning

FOREVER = 2**62


@dataclass(frozen=True)
class Settings:
    """How a request picks its tokens and when it ends. The ops' docstrings give each one's meaning."""

    max_new_tokens: int = FOREVER
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    bans: tuple[tuple[int, int], ...] = ()  # a token id, and the output length below which it is banned
    end_ids: tuple[int, ...] = ()
    stops: tuple[tuple[int, ...], ...] = ()
    reasoning_ids: tuple[int, int] = (-1, -1)  # end-of-thinking and newline
    ids_after_reasoning: tuple[int, ...] = ()  # if any, the only ones allowed in `Reasoning.ENDED`


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, then the output
    settings: Settings
    seed: int = 0
    prompt_len: int = field(init=False)
    computed: int = 0  # how many of the tokens are in the cache
    blocks: list[int] = field(default_factory=list)
    finish: Finish = Finish.RUNNING
    reasoning: Reasoning = Reasoning.THINKING
    drafts: list[int] = field(default_factory=list)  # for the coming step to check
    is_paused: bool = False  # it keeps its blocks, and is left out of steps
    takes_prefix: bool = True  # False if every position must be computed
    block_keys: list[bytes] = field(default_factory=list)  # of its full blocks, in the prefix cache

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_decoding(self) -> bool:
        return self.prompt_len <= self.computed == len(self.tokens) - 1

    @property
    def is_reasoning(self) -> bool:
        return self.settings.reasoning_ids[0] >= 0 and self.reasoning != Reasoning.ANSWERING

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_len :]
