from itertools import chain

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from graphswitch.engine.detokenizer import IncrementalDetokenizer


def streamed(tokenizer, tokens, stops=(), prompt=()):
    stream = IncrementalDetokenizer(tokenizer, stops, prompt)
    return [stream.add(token) for token in tokens if not stream.has_stopped] + [stream.end()]


def with_pieces(pieces, *special):
    """As Llama 2's: a marker for spaces, and bytes for what the vocabulary lacks."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, []))
    d = tokenizers.decoders
    backend.decoder = d.Sequence([d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1, 0)])
    backend.add_special_tokens(list(special))
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize(
    ("stops", "pieces"),
    [
        (["green bl"], ["red", " ", "", "", ""]),
        (["green?"], ["red", " ", "", "green blue", ""]),
        (["blues"], ["red", " gr", "een", " ", "blue"]),
        (["een", "green"], ["red", " ", "", ""]),
    ],
)
def test_no_part_of_a_stop_string_is_ever_streamed(stops, pieces):
    assert streamed(with_pieces(["red", "▁gr", "een", "▁blue"]), range(4), stops) == pieces


def test_characters_of_several_tokens_come_whole(smol):
    text = "你好, wörld 👩‍🚀!"
    pieces = streamed(smol[1], smol[1](text)["input_ids"])
    assert "".join(pieces) == text
    assert "" in pieces[:-1]


def test_any_tokens_join_to_the_one_shot_decoding(smol):
    @given(st.lists(st.integers(0, 300) | st.integers(0, 49151)))
    def check(tokens):
        assert "".join(streamed(smol[1], tokens)) == smol[1].decode(tokens, skip_special_tokens=True)

    check()


@given(st.lists(st.sampled_from([(0,), (1,), (2, 3, 4), (2,), (3,)])))
def test_stray_bytes_lose_no_other_text(characters):
    tokenizer = with_pieces(["a", "▁b", "<0xE4>", "<0xBD>", "<0xA0>"])
    tokens = [token for character in characters for token in character]
    text, whole = "".join(streamed(tokenizer, tokens)), tokenizer.decode(tokens)
    assert text == whole or "\ufffd" in whole
    assert [c for c in text if c in "ab"] == [c for c in whole if c in "ab"]


CHARACTERS = st.lists(st.sampled_from([(0,), (1,), (2, 3, 4), (5,), (6,)]).map(list), max_size=12)


@given(CHARACTERS, CHARACTERS)
def test_the_prompt_and_the_text_join_to_the_whole_decoding(before, after):
    tokenizer = with_pieces(["a", "▁b", "<0xE4>", "<0xBD>", "<0xA0>", "▁"], "<s>")
    prompt, tokens = [0, *chain(*before)], list(chain(*after))
    text = tokenizer.decode(prompt, skip_special_tokens=True) + "".join(streamed(tokenizer, tokens, prompt=prompt))
    assert text == tokenizer.decode(prompt + tokens, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("stop", "text"),
    [("<|turn|>", "ab"), ("b<|turn|><|x|>c", "a"), ("<|x|>d", "abcd"), ("bc", "a"), ("turn", "abcd")],
)
def test_a_stop_string_may_name_special_tokens(stop, text):
    assert "".join(streamed(with_pieces("abcd", "<|turn|>", "<|x|>"), [0, 1, 4, 5, 2, 3], [stop])) == text


@pytest.mark.parametrize("unit", [["<|im_end|>"], ["Ģ"], ["ä", "\xb8"], ["ä", "<|im_end|>"], ["ï¿½"]], ids="".join)
def test_tokens_that_never_finish_a_character_are_each_decoded_a_bounded_number_of_times(smol, unit):
    class Counting:
        def decode(self, ids, **options):
            lengths.append(len(ids))
            return smol[1].decode(ids, **options)

    tokens, lengths = smol[1].convert_tokens_to_ids(["a", *unit * 500, "b"]), []
    assert "".join(streamed(Counting(), tokens)) == smol[1].decode(tokens, skip_special_tokens=True)
    assert max(lengths) <= 24 and len(lengths) <= 2 * len(tokens) + 2
