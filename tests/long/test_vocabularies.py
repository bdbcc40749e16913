"""A GGUF file's tokenizer, beside llama.cpp's, on the vocabularies in its source package."""

import ctypes
import random
from pathlib import Path

import gguf
import llama_cpp
import pytest

from graphswitch.checkpoints.gguf.splitting import SPLITTINGS
from graphswitch.checkpoints.gguf.tokenizer import load_gguf_tokenizer, token_ids_of

pytestmark = pytest.mark.long

MODELS = Path(__file__).parents[2] / "build/llama_cpp/source/models"
REFUSED = {"bert-bge", "nomic-bert-moe", "deepseek-llm"}
NAMES = sorted(path.stem.removeprefix("ggml-vocab-") for path in MODELS.glob("ggml-vocab-*.gguf"))
PIECES = [
    *" \n\t\r.,'!<>/|$-_0123",
    "  ",
    "     ",
    "\n\n",
    "the",
    "Hello",
    "WORLD",
    "camelCase",
    "'s",
    "'LL",
    "1234567",
]
PIECES += [
    "é",
    "e\u0301",
    "Éa",
    "ß",
    "привет",
    "日本語",
    "한국",
    "हिन्दी",
    "🦙",
    "\u00a0",
    "½",
    "\u2581",
    "</s>",
    "def f(x):",
]


def texts_for(tokenizer, path, count):
    rng, pieces = random.Random(0), PIECES + list(tokenizer.get_added_vocab())[:12]
    if "phi-3" in path.name:  # after a special token, llama.cpp strips only ASCII spaces, and `tokenizers` all
        pieces.remove("\u00a0")
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 12))) for _ in range(count)]
    if (given := path.with_name(f"{path.name}.inp")).exists():
        texts += given.read_text().split("\n__ggml_vocab_test__\n")
    return texts


def check(path, count):
    ours, settings = load_gguf_tokenizer(path), llama_cpp.llama_model_default_params()
    settings.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), settings)
    vocabulary, room = llama_cpp.llama_model_get_vocab(model), (ctypes.c_int32 * 4096)()
    assert len(ours) == llama_cpp.llama_vocab_n_tokens(vocabulary)
    ends = {id_ for id_ in range(len(ours)) if llama_cpp.llama_vocab_is_eog(vocabulary, id_)}
    assert set(token_ids_of(path, ours)["eos_token_id"]) == ends
    for text in texts_for(ours, path, count):
        size = llama_cpp.llama_tokenize(vocabulary, text.encode(), len(text.encode()), room, len(room), True, True)
        assert ours(text)["input_ids"] == room[:size], text
    llama_cpp.llama_model_free(model)


@pytest.mark.parametrize("name", NAMES)
def test_each_vocabulary_gives_llama_cpps_ids_or_is_refused(name):
    if name not in REFUSED:
        return check(MODELS / f"ggml-vocab-{name}.gguf", 3000)
    with pytest.raises(ValueError, match="is not supported"):
        load_gguf_tokenizer(MODELS / f"ggml-vocab-{name}.gguf")


@pytest.fixture(scope="module")
def fields():
    reader = gguf.GGUFReader(MODELS / "ggml-vocab-starcoder.gguf")
    return {name: (field.contents(), field.types) for name, field in reader.fields.items() if "GGUF." not in name}


@pytest.mark.parametrize("splitting", SPLITTINGS)
def test_each_way_to_split_gives_llama_cpps_ids(fields, tmp_path, splitting):
    writer = gguf.GGUFWriter(tmp_path / "vocab.gguf", fields["general.architecture"][0])
    for name, (value, types) in (fields | {"tokenizer.ggml.pre": (splitting, [gguf.GGUFValueType.STRING])}).items():
        if name != "general.architecture":
            writer.add_key_value(name, value, types[0], types[1] if types[1:] else None)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.close()
    check(tmp_path / "vocab.gguf", 500)
