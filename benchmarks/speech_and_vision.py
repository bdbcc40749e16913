"""Speech, translation and vision models on their own code, as whole calls, beside transformers and CTranslate2."""

from collections.abc import Callable
from functools import partial

import ctranslate2
import numpy as np
import torch
import transformers as hf
from command_line import run_parts
from exports import for_ctranslate2
from inputs import passages
from tables import print_against
from timing import seconds_of, time_settled

import graphswitch as gs

PEER = "CTranslate2"
CALLS_TO_SETTLE = 4  # in which auto comes to trace a decode step


def compare(title: str, run: Callable[[], object], rounds: int, peer: Callable[[], object] | None = None) -> None:
    runs = {mode: gs.inference(mode=mode, strict=True)(torch.no_grad()(run)) for mode in ("auto", "stock")}
    if peer is None:
        return print_against(title, time_settled(runs, rounds), "auto")
    first_calls = [seconds_of(runs["auto"]) for _ in range(CALLS_TO_SETTLE)]
    print("auto's first calls, ms:", ", ".join(f"{seconds * 1000:,.0f}" for seconds in first_calls))
    print_against(title, time_settled(runs | {PEER: peer}, rounds), "auto")


def whisper(rounds: int) -> None:
    """Thirty seconds of sound. Neither side may end its text, so both decode the same number of tokens."""
    name, tokens = "openai/whisper-base", 60
    processor, model = hf.AutoProcessor.from_pretrained(name), hf.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    sound = np.sin(np.arange(480_000) / 9) / 9
    features = processor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    run = partial(model.generate, features, language="en", min_new_tokens=tokens, max_new_tokens=tokens)
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    peer = ctranslate2.models.Whisper(
        for_ctranslate2(name), compute_type="float32", intra_threads=torch.get_num_threads()
    )

    def on_peer() -> None:
        view, banned = ctranslate2.StorageView.from_array(features.numpy()), [-1, model.config.eos_token_id]
        # It decodes at most half of `max_length` tokens.
        (result,) = peer.generate(view, [start], beam_size=1, max_length=2 * tokens, suppress_tokens=banned)
        assert len(result.sequences_ids[0]) == tokens

    compare(f"{name}, {tokens} tokens", run, rounds, on_peer)


def t5(rounds: int) -> None:
    name, tokens = "google/flan-t5-small", 32
    tokenizer, model = hf.AutoTokenizer.from_pretrained(name), hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    texts = [f"Summarize: {text}" for text in passages(8, fewest=40)]
    peer = ctranslate2.Translator(for_ctranslate2(name), compute_type="float32", intra_threads=torch.get_num_threads())

    def run() -> object:
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        return model.generate(**inputs, num_beams=4, min_new_tokens=tokens, max_new_tokens=tokens)

    def on_peer() -> object:
        pieces = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(texts).input_ids]
        return peer.translate_batch(pieces, beam_size=4, min_decoding_length=tokens, max_decoding_length=tokens)

    compare(f"{name}, 8 passages, 4 beams, {tokens} tokens", run, rounds, on_peer)


def vision(name: str, rounds: int) -> None:
    model = hf.AutoModelForImageClassification.from_pretrained(name)
    pixels = torch.rand(4, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    compare(f"{name}, 4 pictures", partial(model, pixels), rounds)


def vit(rounds: int) -> None:
    vision("google/vit-base-patch16-224", rounds)


def resnet(rounds: int) -> None:
    vision("microsoft/resnet-50", rounds)


if __name__ == "__main__":
    run_parts(__doc__, whisper, t5, vit, resnet)
