"""The checks that `generate` and a direct call of the model both make."""

import torch

from graphswitch.core.media import Array
from graphswitch.models.parts import Decoder, DeltaNet, ShortConv
from graphswitch.models.unsupported import Unsupported
from graphswitch.ops.runtime.torch_internals import incompatibility, is_autocasting, is_traced_or_transformed


def check_plain_run() -> None:
    """Refuse gradients, tracing and transforms. torch applies them to its own ops, and ours would skip them."""
    if (reason := incompatibility()) is not None:
        raise Unsupported(reason)
    if torch.is_grad_enabled():
        raise Unsupported("the model was called with gradients enabled; call it under torch.no_grad()")
    if is_traced_or_transformed():
        raise Unsupported("the model is being traced or transformed; do that outside the scope")


def check_torch_state() -> None:
    check_plain_run()
    if is_autocasting():
        raise Unsupported("autocast is enabled; convert the model with model.to(dtype) instead")


def check_tokens(lowest: int, highest: int, vocab: int) -> None:
    if lowest < 0 or highest >= vocab:
        raise IndexError(
            f"token id {lowest if lowest < 0 else highest} is out of range: the model's ids are 0 to {vocab - 1:,}; "
            "check that the tokenizer is the model's own"
        )


def has_padding_after_a_token(mask: Array) -> bool:
    return bool((mask[:, :-1] > mask[:, 1:]).any())


def check_padding(decoder: Decoder, mask: Array, past: int) -> None:
    """Stock's recurrent layers take padding as zeros, which changes nothing only while the state is zeros too."""
    if mask.all():
        return
    mixers = [layer.attention for layer in decoder.layers if isinstance(layer.attention, ShortConv | DeltaNet)]
    if not mixers:
        return
    if has_padding_after_a_token(mask) or (mask.shape[1] == past + 1 and not mask[:, -1].all()):
        raise Unsupported("a row has padding after a token, which recurrent layers count; pad on the left")
    if any(weight.bias is not None for mixer in mixers for weight in mixer.into.weights):
        raise Unsupported("its recurrent layers have biases, and so count padding; give rows of one length")
