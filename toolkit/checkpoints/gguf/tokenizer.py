"""The tokenizer, the chat template and the end tokens in a GGUF file."""

from pathlib import Path
from typing import Any

from tokenizers import pre_tokenizers
from transformers import TokenizersBackend

from graphswitch.models import internals

from .file import read_header

_SPLIT_DIGITS = "smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"
_SPLIT_AS_GPT2 = "default", "gpt-2", "phi-2", "mpt", "olmo", "granite-docling"
# llama.cpp ends an answer at these, whether or not the file names them.
_END_TOKENS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
    "<|endoftext|>",
    "<|end_of_text|>",
)


def load_gguf_tokenizer(path: Path) -> Any:
    """None if the file has none. transformers builds the tokenizer, but takes an unknown pre-tokenizer for GPT-2's."""
    metadata = read_header(path).metadata
    kind, pre_tokenizer = metadata.get("tokenizer.ggml.model", "none"), metadata.get("tokenizer.ggml.pre", "default")
    if kind in ("none", "no_vocab"):
        return None
    if kind == "gpt2" and pre_tokenizer not in (*internals.GGUF_PRE_TOKENIZER_SPLITS, *_SPLIT_DIGITS, *_SPLIT_AS_GPT2):
        raise ValueError(
            f"its pre-tokenizer {pre_tokenizer!r} is not supported; give the engine the original's tokenizer"
        )
    tokenizer: Any = TokenizersBackend(gguf_file=path.name, name_or_path=str(path.parent))
    if kind == "gpt2" and pre_tokenizer in _SPLIT_DIGITS:
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def end_ids_of(path: Path, tokenizer: Any) -> list[int]:
    metadata = read_header(path).metadata
    ids = [metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    if tokenizer is not None:
        ids += map(tokenizer.get_added_vocab().get, _END_TOKENS)
    return [id_ for id_ in dict.fromkeys(ids) if id_ is not None]
