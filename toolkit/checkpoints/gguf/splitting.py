"""How llama.cpp splits text into words before BPE, by the name in a GGUF file's `tokenizer.ggml.pre`."""

from typing import NamedTuple

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SUFFIX = r"'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_PUNCTUATION = r"\p{P}$+<=>^~|"
_THREE_DIGITS = "[0-9]{3}"
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"  # llama.cpp tells only ASCII's cases apart


def _words(digits: str, letter: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letter}]+|\p{{N}}{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class Splitting(NamedTuple):
    """Each pattern splits the pieces that those before it have made.

    Attributes:
        takes_whole_words: a word that is in the vocabulary is one token, whatever the merges.
        adds_bos: unless the file says otherwise.
    """

    patterns: tuple[str, ...]
    takes_whole_words: bool = False
    adds_bos: bool = False


_BY_NAMES = {
    "default": Splitting((f"[{_PUNCTUATION}]+", _GPT2, r"\p{N}+", _THREE_DIGITS)),
    "falcon": Splitting((f"[{_PUNCTUATION}`]+", _GPT2, _THREE_DIGITS)),
    "gpt-2 phi-2 mpt olmo granite-docling gigachat exaone4 mellum": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitting((r"\p{N}", _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": Splitting((_words("{1,3}"),), True, True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_words("{1,3}"),)),
    "glm4 glm5": Splitting((_words("{1,3}"),), takes_whole_words=True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2": Splitting((_words(""),)),
    "qwen35": Splitting((_words("", r"\p{L}\p{M}"),)),
    "tekken pixtral": Splitting((_cased_words(""),), True, True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Splitting((_cased_words("{1,3}", f"(?:{_SUFFIX})?"),)),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}
