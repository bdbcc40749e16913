"""What the decoder is given for one step, and what it gives back."""

from typing import NamedTuple

from torch import Tensor


class StepMedia(NamedTuple):
    """What images bring to a step. Such a step is neither compiled nor captured."""

    places: Tensor  # of the tokens whose embeddings are given
    vectors: Tensor  # [places, 1 + layers, hidden]: the embedding, and what is added after each of the first layers
    coordinates: Tensor | None = None  # [3, tokens], in place of the positions
    ahead: Tensor | None = None  # [tokens]: how many later tokens each sees


class Step(NamedTuple):
    """Packed tokens and their places in the cache. Prefill, a chunk and decode differ only in the lengths."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slot_mapping: Tensor  # [tokens]
    query_starts: Tensor  # [rows + 1]
    seq_lens: Tensor  # [rows]
    block_tables: Tensor  # [rows, width]
    prompt_lens: Tensor  # [rows]
    state_slots: Tensor | None = None  # [rows, 2], for recurrent layers
    window_slots: Tensor | None = None  # the slot mapping and the block tables of windowed layers
    window_tables: Tensor | None = None
    media: StepMedia | None = None
    adapters: Tensor | None = None  # [rows]: each one's choice among routed adapters, or -1


class Output(NamedTuple):
    hidden: Tensor  # [tokens, hidden], after the final norm
    logits: Tensor  # [rows, vocab], in float32, of each row's last token


LayerCache = tuple[Tensor, ...]
"""Keys and values, with their scales if they have 8 bits; or the one latent cache; or a recurrent layer's states."""
