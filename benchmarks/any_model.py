"""Models with no built-in support, beside transformers and transformers under torch.compile."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers as hf
from tables import print_table, ratio
from turns import SMALL, TEXT, alternating, in_turn, run_parts, seconds_of

import graphswitch as gs
from graphswitch.eager.cpu import with_team
from graphswitch.models.inspection.shallow_copy import shallow_copy

MODES = ("eager", "replay")
TOKENS = 48
Generate = Callable[..., object]


def timed(generate: Generate, mode: str, **options: Any) -> tuple[float, float]:
    """The seconds to the first token's scores, and for each token after that."""
    times = [time.perf_counter()]

    def clock(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    with gs.mode(mode, strict=True):
        generate(max_new_tokens=TOKENS, min_new_tokens=TOKENS, logits_processor=[clock], **options)
    return times[-TOKENS] - times[0], (times[-1] - times[-TOKENS]) / (TOKENS - 1)


def compare(
    name: str, model: Any, inputs: dict[str, Any], rounds: int, compiles: bool = True, **more: Callable[[], Any]
) -> None:
    runs = {mode: partial(timed, partial(model.generate, **inputs), mode) for mode in ("stock", *MODES)} | more
    if compiles:
        twin = shallow_copy(model)
        twin.forward = _with_compiled_decode(twin.forward)
        runs["compiled"] = partial(timed, partial(twin.generate, **inputs), "stock", cache_implementation="static")
    waits = {label: seconds_of(run) for label, run in runs.items()}
    results = alternating(runs, rounds)
    rows = [[name, "tokens/s", "decode over stock", "first token over stock", "first call's extra wait, s"]]
    first, step = ({label: [each[i] for each in result] for label, result in results.items()} for i in range(2))
    for label in runs:
        usual = median(first[label]) + median(step[label]) * (TOKENS - 1)
        ratios = ratio(step["stock"], step[label]), "" if label in more else ratio(first["stock"], first[label])
        rows.append([label, f"{1 / median(step[label]):.1f}", *ratios, f"{max(waits[label] - usual, 0):.1f}"])
    rows += [[f"replay over {label}", "", ratio(step[label], step["replay"]), "", ""] for label in list(runs)[3:]]
    print_table(rows)


def _with_compiled_decode(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The prompt is not compiled, as in transformers' own recipe."""
    compiled = torch.compile(forward)

    def either(*args: Any, **kwargs: Any) -> Any:
        ids = kwargs.get("decoder_input_ids", kwargs.get("input_ids"))
        return (compiled if ids is not None and ids.shape[1] == 1 else forward)(*args, **kwargs)

    either.__wrapped__ = forward  # type: ignore[attr-defined]
    return either


def linear_layers_alone(model: Any, steps: int = TOKENS) -> tuple[float, float]:
    """As a recording of our `linear` on each weight in turn, which no decode step can beat."""
    weights = [gs.ops.Dense(m.weight, m.bias) for m in model.modules() if isinstance(m, torch.nn.Linear)]
    inputs = {size: torch.ones(1, size, dtype=model.dtype) for size in {each.matrix.shape[1] for each in weights}}

    @gs.capture
    def step() -> None:
        for weight in weights:
            gs.ops.linear(inputs[weight.matrix.shape[1]], (weight,))

    with gs.mode("replay", strict=True), torch.no_grad():
        times = with_team(lambda: in_turn({"step": step}, steps))["step"]
    return 0, float(np.mean(times[3:]))


def stablelm(rounds: int, dtype: torch.dtype = torch.bfloat16) -> None:
    """Random weights in the shape of SmolLM2-135M, and a prompt of 128 tokens."""
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    shape = {name: getattr(hf.AutoConfig.from_pretrained(SMALL), name) for name in names.split()}
    model = hf.AutoModelForCausalLM.from_config(hf.StableLmConfig(**shape), dtype=dtype).eval()
    inputs = {"input_ids": torch.arange(128)[None] + 100, "attention_mask": torch.ones(1, 128, dtype=torch.int64)}
    alone = partial(linear_layers_alone, model)
    compare(f"StableLM 135M, {dtype}", model, inputs, rounds, dtype != torch.float32, **{"linear layers alone": alone})


def stablelm_float32(rounds: int) -> None:
    stablelm(rounds, torch.float32)


def t5(rounds: int) -> None:
    name = "google/flan-t5-small"
    inputs = hf.AutoTokenizer.from_pretrained(name)(f"Summarize: {TEXT[:500]}", return_tensors="pt")
    compare(f"{name}, 4 beams", hf.AutoModelForSeq2SeqLM.from_pretrained(name), {**inputs, "num_beams": 4}, rounds)


def whisper(rounds: int) -> None:
    name, sound = "openai/whisper-tiny", np.sin(np.arange(160_000) / 9) / 9
    inputs = hf.AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16_000, return_tensors="pt")
    compare(name, hf.AutoModelForSpeechSeq2Seq.from_pretrained(name), {**inputs, "language": "en"}, rounds)


def smolvlm(rounds: int) -> None:
    """One image of 512 by 512 pixels, which is 64 tokens."""
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = hf.AutoModelForImageTextToText.from_pretrained(name)
    ids = torch.tensor([[1, *[model.config.image_token_id] * 64, *range(100, 116)]])
    pixels = torch.rand(1, 1, 3, 512, 512, generator=torch.Generator().manual_seed(0)).to(model.dtype)
    compare(name, model, {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pixel_values": pixels}, rounds)


def minilm(rounds: int) -> None:
    from sentence_transformers import SentenceTransformer

    name, sentences = "sentence-transformers/all-MiniLM-L6-v2", TEXT.split(". ")
    model, compiled = SentenceTransformer(name), SentenceTransformer(name)
    compiled[0].auto_model.compile(dynamic=True)
    rows = [[f"{name}, over stock", "eager", "compiled"]]
    for work, batches in {
        "one at a time": [[each[:80]] for each in sentences],
        "32 together": [sentences[:32]],
    }.items():

        def encode(encoder: Any, batches: list[list[str]] = batches) -> None:
            for batch in batches:
                encoder.encode(batch)

        runs = {mode: gs.inference(mode=mode, strict=True)(partial(encode, model)) for mode in ("stock", "eager")}
        times = in_turn(runs | {"compiled": partial(encode, compiled)}, rounds + 1)
        rows.append([work, *(ratio(times["stock"][1:], times[label][1:]) for label in ("eager", "compiled"))])
    print_table(rows)


if __name__ == "__main__":
    run_parts(__doc__, stablelm, stablelm_float32, t5, whisper, smolvlm, minilm)
