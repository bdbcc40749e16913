"""The tokenizer, the chat templates and the end tokens in a GGUF file, as llama.cpp reads them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import TokenizersBackend

from .file import read_header, read_vocabulary
from .splitting import SPLITTINGS

_SPACE = "\u2581"
_TEMPLATES = "tokenizer.chat_template"
# An answer ends at these, whether or not the file names them.
_END_TOKENS = """<|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|ifm|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|>
<end_of_turn> <turn|> <|tool_response> <|endoftext|> <|end_of_text|> </s> <eos> <EOT> _<EOT> [EOT] [EOS] [e~[
<end_of_utterance> <\uff5cend\u2581of\u2581sentence\uff5c> <|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]
<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame> <|file_sep|>"""
_NAMED_ENDS = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"


def load_gguf_tokenizer(path: Path) -> Any:
    """None if the file has none."""
    if (kind := read_header(path).metadata.get("tokenizer.ggml.model", "none")) in ("none", "no_vocab"):
        return None
    metadata = read_vocabulary(path)
    settings = {name.removeprefix("tokenizer.ggml."): value for name, value in metadata.items()}
    if kind not in _BUILDERS:
        raise ValueError(f"its tokenizer of the kind {kind!r} is not supported; give the engine the original's")
    if kind == "gpt2" and (name := settings.get("pre") or "default") not in SPLITTINGS:
        raise ValueError(f"its pre-tokenizer {name!r} is not supported; give the engine the original's tokenizer")
    tokens = [token or f"[EMPTY_{id_}]" for id_, token in enumerate(settings["tokens"])]
    vocabulary = {token: id_ for id_, token in enumerate(tokens)}
    if len(vocabulary) < len(tokens):
        raise ValueError("its vocabulary has a token twice")
    if kind == "llama":
        settings = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | settings
    named = {
        f"{ours}_token": tokens[id_]
        for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding"))
        if (id_ := settings.get(f"{theirs}_token_id")) is not None and id_ < len(tokens)
    }
    backend, adds_bos = _BUILDERS[kind](vocabulary, settings)
    backend.add_tokens(_added_tokens(tokens, vocabulary, settings))
    bos = named.get("bos_token") if adds_bos else None
    eos = named.get("eos_token") if settings.get("add_eos_token") else None
    backend.post_processor = _post_processor(vocabulary, bos, eos)
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    named = {name: token for name, token in named.items() if token in added or name in ("bos_token", "eos_token")}
    return TokenizersBackend(tokenizer_object=backend, chat_template=_templates(metadata), **named)


def _post_processor(vocabulary: Mapping[str, int], bos: str | None, eos: str | None) -> Any:
    """It puts these tokens before and after each text."""
    template = ["$A"]
    special_tokens: list[Any] = []
    if bos is not None:
        template.insert(0, "BOS")
        special_tokens.append({"id": "BOS", "ids": [vocabulary[bos]], "tokens": [bos]})
    if eos is not None:
        template.append("EOS")
        special_tokens.append({"id": "EOS", "ids": [vocabulary[eos]], "tokens": [eos]})
    return processors.TemplateProcessing(single=template, special_tokens=special_tokens)


def _byte_level(vocabulary: dict[str, int], settings: Mapping[str, Any]) -> tuple[Tokenizer, bool]:
    splitting = SPLITTINGS[settings.get("pre") or "default"]
    backend = Tokenizer(BPE(vocabulary, _merges(vocabulary, settings), ignore_merges=splitting.takes_whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    return backend, settings.get("add_bos_token", splitting.adds_bos)


def _gemma4(vocabulary: dict[str, int], settings: Mapping[str, Any]) -> tuple[Tokenizer, bool]:
    """It always has a BOS, though some files say that it has none."""
    backend = _with_spaces_spelt(BPE(vocabulary, _merges(vocabulary, settings), byte_fallback=True), has_prefix=False)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return backend, True


def _sentencepiece(vocabulary: dict[str, int], settings: Mapping[str, Any]) -> tuple[Tokenizer, bool]:
    """Any two tokens may join into a third, and the best score goes first. At a tie the leftmost does, and so grows."""
    scores = settings.get("scores") or [0] * len(vocabulary)
    ranked = [
        (-scores[id_], -cut, token[:cut], token[cut:])
        for token, id_ in vocabulary.items()
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    model = BPE(vocabulary, [(left, right) for *_, left, right in sorted(ranked)], byte_fallback=True)
    return _with_spaces_spelt(model, settings.get("add_space_prefix", True)), settings.get("add_bos_token", True)


_BUILDERS = {"gpt2": _byte_level, "gemma4": _gemma4, "llama": _sentencepiece}


def _with_spaces_spelt(model: BPE, has_prefix: bool) -> Tokenizer:
    backend = Tokenizer(model)
    prefix, unprefix = ([normalizers.Prepend(_SPACE)], [decoders.Strip(" ", 1)]) if has_prefix else ([], [])
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *unprefix]
    backend.decoder = decoders.Sequence(steps)
    return backend


def _merges(vocabulary: Mapping[str, int], settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """A token may itself begin with a space, so the two are parted at the first one after that."""
    pairs = ((merge[: (cut := merge.find(" ", 1))], merge[cut + 1 :]) for merge in settings["merges"])
    return [(a, b) for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]


def _added_tokens(tokens: Sequence[str], vocabulary: Mapping[str, int], settings: Mapping[str, Any]) -> list[Any]:
    """Those that are matched in text before it is split. Phi-3's take the white space after them."""
    kinds = dict(enumerate(settings.get("token_type", ())))
    kinds |= {vocabulary[token]: TokenType.CONTROL for token in _ends_among(vocabulary)}
    is_phi3 = any(name in str(settings.get("general.name", "")).lower() for name in ("phi-3", "phi3"))
    return [
        AddedToken(
            tokens[id_],
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and tokens[id_] not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for id_, kind in sorted(kinds.items())
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED) and id_ < len(tokens)
    ]


def _templates(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    named = {name.removeprefix(f"{_TEMPLATES}."): text for name, text in metadata.items() if f"{_TEMPLATES}." in name}
    default: str | None = metadata.get(_TEMPLATES)
    if not named:
        return default
    return named if default is None else {"default": default} | named


def _ends_among(vocabulary: Mapping[str, int]) -> list[str]:
    """In gpt-oss's and Solar's formats, <|end|> only parts the messages of a turn. In Gemma 4, </s> is HTML."""
    found = [token for token in _END_TOKENS.split() if token in vocabulary]
    has_messages = not {"<|call|>", "<|calls|>"}.isdisjoint(found) and not {"<|return|>", "<|flush|>"}.isdisjoint(found)
    spared = {"<|end|>": has_messages, "</s>": "<|tool_response>" in found}
    return [token for token in found if not spared.get(token)]


def token_ids_of(path: Path, tokenizer: Any) -> dict[str, tuple[int, ...]]:
    """What a generation config would say."""
    metadata = read_header(path).metadata
    ids = [metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in _NAMED_ENDS]
    if tokenizer is not None:
        added = tokenizer.get_added_vocab()
        ids += map(added.get, _ends_among(added))
    return {
        "eos_token_id": tuple(id_ for id_ in dict.fromkeys(ids) if id_ is not None),
        "suppress_tokens": tuple(metadata.get("tokenizer.ggml.suppress_tokens", ())),
    }
