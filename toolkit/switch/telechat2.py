"""A TeleChat2 model that can be called. transformers has no code for it, so its `forward` is the built-in decoder."""

from typing import Any

import torch
from torch import Tensor

from graphswitch.checkpoints import telechat2
from graphswitch.graphs.interrupts import outside_inference_mode

from .decoder.forward import prepare_forward
from .scopes import mode


class TeleChat2ForCausalLM(telechat2.TeleChat2ForCausalLM):
    """It has its base class's name, because a model's description is found by that name."""

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> Any:
        """Outside a fast scope, the ops' definitions stand in for stock code."""
        with mode("reference"), outside_inference_mode(), torch.no_grad():
            arguments = input_ids, attention_mask, position_ids, cache, inputs_embeds, logits_to_keep
            return prepare_forward(self, arguments, kwargs)()
