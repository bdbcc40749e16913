"""A budget for a model's reasoning."""

import torch
from torch import Tensor

from graphswitch.engine.prompts import PrivateTokenizer

from .reply_format import Reasoning


class ReasoningLimit:
    """A logits processor. If the model still reasons after `budget` tokens, it writes the closing mark next.

    It keeps no state, so one serves several requests.
    """

    def __init__(
        self, encoder: PrivateTokenizer, marks: Reasoning, is_open: bool, prompt_len: int, budget: int
    ) -> None:
        self._encoder, self._marks, self._is_open = encoder, marks, is_open
        self._start, self._end = prompt_len, prompt_len + budget
        with encoder.borrowed(marks.close) as tokenizer:
            self._closing_ids: list[int] = tokenizer.encode(marks.close.rstrip(), add_special_tokens=False)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        place = input_ids.shape[1] - self._end
        if not 0 <= place < len(self._closing_ids) or not self._is_reasoning(input_ids[0, self._start : self._end]):
            return scores
        forced = torch.full_like(scores, -torch.inf)
        forced[:, self._closing_ids[place]] = 0
        return forced

    def _is_reasoning(self, output: Tensor) -> bool:
        text: str = self._encoder.shared.decode(output, skip_special_tokens=False)
        has_begun = self._is_open or text.lstrip().startswith(self._marks.open.strip())
        return has_begun and self._marks.close.strip() not in text
