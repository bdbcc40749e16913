"""Models with no built-in support, beside transformers and transformers under torch.compile."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from command_line import run_parts
from inputs import SMALL_MODEL, TEXT
from linear_layers import seconds_per_step
from tables import print_table, ratio
from timing import Clock, interleave, seconds_of

import graphswitch as gs
from graphswitch.models.inspection.shallow_copy import shallow_copy

MODES = ("eager", "replay", "graph")
TOKENS = 48
LINEAR_LAYERS = "linear layers alone"
Generate = Callable[..., object]


class Latency(NamedTuple):
    """In seconds."""

    first_token: float
    per_token: float  # after the first


def latency(generate: Generate, mode: str, **options: Any) -> Latency:
    """A logits processor reads the clock, since beam search takes no streamer."""
    clock = Clock()

    def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        clock.put()
        return scores

    with gs.mode(mode, strict=True):
        generate(max_new_tokens=TOKENS, min_new_tokens=TOKENS, logits_processor=[note_time], **options)
    first, last = clock.times[-TOKENS], clock.times[-1]
    return Latency(first, (last - first) / (TOKENS - 1))


def compare(
    name: str, model: Any, inputs: dict[str, Any], rounds: int, *, compiled: bool = True, linear_layers: bool = False
) -> None:
    """Stock and our modes, and if asked for, the model under torch.compile and its linear layers alone."""
    runs: dict[str, Callable[[], Latency]] = {
        mode: partial(latency, partial(model.generate, **inputs), mode) for mode in ("stock", *MODES)
    }
    if linear_layers:
        runs[LINEAR_LAYERS] = lambda: Latency(0, seconds_per_step(model, TOKENS))
    if compiled:
        copy = shallow_copy(model)
        copy.forward = _with_compiled_decode(copy.forward)
        runs["compiled"] = partial(latency, partial(copy.generate, **inputs), "stock", cache_implementation="static")
    first_calls = {label: seconds_of(run) for label, run in runs.items()}
    results = interleave(runs, rounds)
    first_token = {label: [each.first_token for each in result] for label, result in results.items()}
    per_token = {label: [each.per_token for each in result] for label, result in results.items()}

    rows = [[name, "tokens/s", "decode over stock", "first token over stock", "first call's extra wait, s"]]
    for label in runs:
        usual_call = median(first_token[label]) + median(per_token[label]) * (TOKENS - 1)
        rows.append(
            [
                label,
                f"{1 / median(per_token[label]):.1f}",
                ratio(per_token["stock"], per_token[label]),
                "" if label == LINEAR_LAYERS else ratio(first_token["stock"], first_token[label]),
                f"{max(first_calls[label] - usual_call, 0):.1f}",
            ]
        )
    for label in (LINEAR_LAYERS, "compiled"):
        if label in runs:
            rows.append([f"replay over {label}", "", ratio(per_token[label], per_token["replay"]), "", ""])
    rows.append(["graph over replay", "", ratio(per_token["replay"], per_token["graph"]), "", ""])
    print_table(rows)


def _with_compiled_decode(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The prompt is not compiled, as in transformers' own recipe."""
    compiled = torch.compile(forward)

    def either(*args: Any, **kwargs: Any) -> Any:
        ids = kwargs.get("decoder_input_ids", kwargs.get("input_ids"))
        is_decode = ids is not None and ids.shape[1] == 1
        return compiled(*args, **kwargs) if is_decode else forward(*args, **kwargs)

    either.__wrapped__ = forward  # type: ignore[attr-defined]
    return either


def stablelm(rounds: int, dtype: torch.dtype = torch.bfloat16) -> None:
    """Random weights in the shape of SmolLM2-135M, and a prompt of 128 tokens."""
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    config = hf.AutoConfig.from_pretrained(SMALL_MODEL)
    shape = {name: getattr(config, name) for name in names.split()}
    model = hf.AutoModelForCausalLM.from_config(hf.StableLmConfig(**shape), dtype=dtype).eval()
    inputs = {"input_ids": torch.arange(128)[None] + 100, "attention_mask": torch.ones(1, 128, dtype=torch.int64)}
    compare(f"StableLM 135M, {dtype}", model, inputs, rounds, compiled=dtype != torch.float32, linear_layers=True)


def stablelm_float32(rounds: int) -> None:
    stablelm(rounds, torch.float32)


def t5(rounds: int) -> None:
    name = "google/flan-t5-small"
    inputs = hf.AutoTokenizer.from_pretrained(name)(f"Summarize: {TEXT[:500]}", return_tensors="pt")
    compare(f"{name}, 4 beams", hf.AutoModelForSeq2SeqLM.from_pretrained(name), {**inputs, "num_beams": 4}, rounds)


def whisper(rounds: int) -> None:
    name = "openai/whisper-tiny"
    sound = np.sin(np.arange(160_000) / 9) / 9
    inputs = hf.AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16_000, return_tensors="pt")
    compare(name, hf.AutoModelForSpeechSeq2Seq.from_pretrained(name), {**inputs, "language": "en"}, rounds)


def smolvlm(rounds: int) -> None:
    """One image of 512 by 512 pixels, which is 64 tokens."""
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = hf.AutoModelForImageTextToText.from_pretrained(name)
    ids = torch.tensor([[1, *[model.config.image_token_id] * 64, *range(100, 116)]])
    pixels = torch.rand(1, 1, 3, 512, 512, generator=torch.Generator().manual_seed(0)).to(model.dtype)
    compare(name, model, {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pixel_values": pixels}, rounds)


if __name__ == "__main__":
    run_parts(__doc__, stablelm, stablelm_float32, t5, whisper, smolvlm)
