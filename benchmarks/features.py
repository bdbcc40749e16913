"""The finished features, each with a small and a large input, and what each interface is told for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from contenders import Work
from inputs import SMALL_MODEL

_IDS = [1000 + index * 7919 % 20_000 for index in range(16_000)]
_SMALL, _LARGE = Work(_IDS[:41], 19), Work(_IDS[:333], 27, rows=5)
_SAMPLING = {"temperature": 0.8, "top_p": 0.9}
_SAMPLING_IN_STOCK = _SAMPLING | {"do_sample": True, "top_k": 0}


@dataclass(frozen=True)
class Feature:
    """An interface whose options are None cannot do it.

    Attributes:
        engine: the options of `gs.Engine`, which are flags of the commands too.
        generate, params, fields: those of `model.generate`, of `gs.SamplingParams` and of a request to the server.
    """

    name: str
    model: str = SMALL_MODEL
    works: tuple[Work, ...] = (_SMALL, _LARGE)
    engine: Mapping[str, Any] = field(default_factory=dict)
    generate: Mapping[str, Any] | None = field(default_factory=dict)
    params: Mapping[str, Any] | None = field(default_factory=dict)
    fields: Mapping[str, Any] | None = field(default_factory=dict)
    has_adapter: bool = False
    has_image: bool = False

    @property
    def scores_prompts(self) -> bool:
        return "prompt_logprobs" in (self.params or {})

    @property
    def beams(self) -> int:
        return int((self.generate or {}).get("num_beams", 1))


FEATURES = (
    Feature("greedy"),
    Feature("64 rows", works=(Work(_IDS[:23], 21, rows=64),)),
    Feature("16,000 tokens", "random-long", (Work(_IDS, 21),)),
    Feature(
        "sampling, large vocabulary", "random-wide", generate=_SAMPLING_IN_STOCK, params=_SAMPLING, fields=_SAMPLING
    ),
    Feature(
        "log-probabilities, large vocabulary",
        "random-wide",
        generate={"output_scores": True, "return_dict_in_generate": True},
        params={"logprobs": 5},
        fields={"logprobs": 5},
    ),
    Feature(
        "scoring, large vocabulary",
        "random-wide",
        (Work(_IDS[:41], 1), Work(_IDS[:333], 1, rows=5)),
        generate=None,
        params={"prompt_logprobs": 1},
        fields={"echo": True, "logprobs": 1},
    ),
    Feature("4 beams", generate={"num_beams": 4}, params=None, fields=None),
    Feature("a mixture", "ibm-granite/granite-3.1-1b-a400m-instruct"),
    Feature("convolutions", "random-lfm2-350m"),
    Feature("the delta rule", "random-qwen3.5-0.8b"),
    Feature("float32", engine={"dtype": "float32"}),
    Feature("float16", engine={"dtype": "float16"}),
    Feature("int8", engine={"quantize": "int8"}),
    Feature("int4", engine={"quantize": "int4"}),
    Feature("an 8-bit cache", engine={"quantize_cache": "int8"}),
    Feature("LoRA", fields=None, has_adapter=True),
    Feature("an image", "HuggingFaceTB/SmolVLM-256M-Instruct", (_SMALL,), params=None, fields=None, has_image=True),
)
