"""One prompt in, streamed text out. It goes through the engine, as a file's prompts do, if that can run the model."""

import time
from collections.abc import Sequence
from typing import Any

import torch
import typer
from torch import Tensor
from transformers import GenerationConfig

from graphswitch.checkpoints.chat_templates import find_chat_template, with_chat_template
from graphswitch.checkpoints.loading import read_config
from graphswitch.checkpoints.shard import is_read_by_us
from graphswitch.choices import MODES, checked_mode, mode_from_environment
from graphswitch.core.speculation import MAX_DRAFTS
from graphswitch.engine.detokenizer import IncrementalDetokenizer
from graphswitch.engine.engine import Engine
from graphswitch.engine.loader import NotForTheEngine
from graphswitch.engine.options import is_draft_model
from graphswitch.engine.params import SamplingParams
from graphswitch.engine.prompts import PrivateTokenizer
from graphswitch.switch import scopes
from graphswitch.switch.decoder.translate import refuse_nan

from .model import as_chat, context_of, encode, load, load_network
from .speed import print_speed
from .terminal import write

_TOKEN_SETTINGS = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    "forced_bos_token_id",
    "suppress_tokens",
)


def answer(
    prompt: str, params: SamplingParams, raw: bool, system: str | None, model: str, options: dict[str, Any]
) -> None:
    """`options` are arguments of `gs.Engine`."""
    has_format = params.json_schema is not None or bool(params.choices)
    needs_engine = "tensor_parallel" in options or has_format or is_read_by_us(read_config(model))
    if needs_engine or MODES[checked_mode(options["mode"] or mode_from_environment())].switches:
        try:
            engine = Engine(model, **options)
        except NotForTheEngine:
            if needs_engine:
                raise
        else:
            return _from_engine(engine, prompt, params, raw, system, model)
    _from_generate(prompt, params, raw, system, model, **options)


def _from_engine(
    engine: Engine, prompt: str, params: SamplingParams, raw: bool, system: str | None, model: str
) -> None:
    with engine:
        if engine.tokenizer is None:
            raise ValueError(f"{model} has no tokenizer; save one there")
        start, token_times, context = time.perf_counter(), [], engine.context_length
        with engine.stream(as_chat(engine.tokenizer, prompt, raw, system), params) as stream:
            for piece in stream:
                token_times += [time.perf_counter()] * len(piece.token_ids)
                write(piece)
        write("\n")
    prompt_tokens = len(stream.job.result().prompt_token_ids)
    print_speed(engine.mode, prompt_tokens, start, token_times, engine.report.acceptance_rate)
    _note_full_context(prompt_tokens + len(token_times), context)


def _from_generate(
    prompt: str,
    params: SamplingParams,
    raw: bool,
    system: str | None,
    model: str,
    mode: str | None,
    device: str | None,
    dtype: str | None,
    speculate: Any,
    quantize: str | None,
    quantize_cache: str | None,
    chat_template: str | None,
) -> None:
    in_scope = speculate if speculate in (False, "self") else None
    with scopes.mode(mode, quantize=quantize, quantize_cache=quantize_cache, speculate=in_scope) as scope:
        network, tokenizer = load(model, device, dtype)
        tokenizer = with_chat_template(tokenizer, find_chat_template(chat_template, tokenizer))
        network.generation_config = _only_special_tokens(network.generation_config)
        context = context_of(network)
        prompt_ids, turn_end_ids = encode(PrivateTokenizer(tokenizer), prompt, context, raw, system)
        ids, prompt_tokens = torch.tensor([prompt_ids], device=network.device), len(prompt_ids)
        options = _generate_options(params)
        if turn_end_ids:
            own_ends = network.generation_config.eos_token_id
            own_ends = [own_ends] if isinstance(own_ends, int) else own_ends or []
            options["eos_token_id"] = [*own_ends, *turn_end_ids]
        if speculate == "ngram":
            options["prompt_lookup_num_tokens"] = MAX_DRAFTS
        elif is_draft_model(speculate):
            options["assistant_model"] = load_network(speculate, device, dtype)
        continued_ids = [] if network.config.is_encoder_decoder or turn_end_ids is not None else prompt_ids
        printer = _Printer(tokenizer, params.stop, continued_ids, turn_end_ids or ())
        if params.stop:
            options["stopping_criteria"] = [lambda ids, scores: torch.tensor([printer.has_stopped], device=ids.device)]
        if params.seed is not None:
            torch.manual_seed(params.seed)
        options["max_new_tokens"] = min(params.max_new_tokens, context - prompt_tokens)
        network.generate(ids, attention_mask=torch.ones_like(ids), **options, streamer=printer)
    ran_in = scope.mode if scope.report.accelerated else "stock"
    print_speed(ran_in, prompt_tokens, printer.start, printer.token_times, scope.report.acceptance_rate)
    _note_full_context(prompt_tokens + len(printer.token_times), context)


def _only_special_tokens(config: GenerationConfig) -> GenerationConfig:
    """As in the engine, a checkpoint says which tokens are special, and the flags say how to decode."""
    settings = config.to_diff_dict()
    return GenerationConfig(**{name: settings[name] for name in _TOKEN_SETTINGS if name in settings})


def _note_full_context(tokens: int, context: int) -> None:
    if tokens == context:
        typer.echo(f"stopped at the model's context of {context:,} tokens", err=True)


def _generate_options(params: SamplingParams) -> dict[str, Any]:
    options: dict[str, Any] = {
        "do_sample": bool(params.temperature),
        "repetition_penalty": params.repetition_penalty,
        "logits_processor": [refuse_nan],
    }
    if params.temperature:
        options.update(temperature=params.temperature, top_k=params.top_k, top_p=params.top_p, min_p=params.min_p)
    return options


class _Printer:
    """A streamer that writes each token as soon as its text is certain, and notes when it came."""

    def __init__(self, tokenizer: Any, stops: Sequence[str], prompt: list[int], hidden: Sequence[int]) -> None:
        self._hidden = hidden
        self.token_times: list[float] = []
        self._text = IncrementalDetokenizer(tokenizer, stops, prompt)
        self.start = time.perf_counter()
        self._has_prompt = False

    @property
    def has_stopped(self) -> bool:
        return self._text.has_stopped

    def put(self, tokens: Tensor) -> None:
        if not self._has_prompt:  # `generate` first gives a streamer the prompt
            self._has_prompt = True
            return
        for token in tokens.flatten().tolist():
            if not self.has_stopped:
                self.token_times.append(time.perf_counter())
                write("" if token in self._hidden else self._text.add(token))

    def end(self) -> None:
        write(self._text.end(), "\n")
