"""`graphswitch generate`: one prompt in, streamed text out."""

import sys
import time
from typing import Annotated, Any

import typer
from tokenizers.decoders import DecodeStream
from torch import Tensor

from graphswitch.switch import scopes

from .errors import refusing
from .loading import chosen_device, load

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate(
    prompt: Annotated[str, typer.Argument(help="A chat model takes it as the user's message; others continue it.")],
    model: Annotated[str, typer.Option(help="A Hugging Face name, or a folder.")] = DEFAULT_MODEL,
    mode: Annotated[str | None, typer.Option(help="By default, the one in DYNAMIC_INFERENCE_MODE, or eager.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 256,
    device: Annotated[str | None, typer.Option(help="cpu or cuda; by default the GPU, if it can be used.")] = None,
) -> None:
    """Stream a model's answer to standard output, and its speed to standard error."""
    with refusing(ValueError, IndexError), scopes.mode(mode) as scope:
        if not prompt.strip():
            raise ValueError("the prompt is empty; give some text")
        if any("\ud800" <= character <= "\udfff" for character in prompt):
            raise ValueError(f"the prompt is not valid {sys.getfilesystemencoding()}; convert it first")
        device = chosen_device(device)
        network, tokenizer = load(model)
        network, inputs = network.to(device), encode(tokenizer, prompt).to(device)
        length = inputs["input_ids"].shape[1]
        context = getattr(network.config, "max_position_embeddings", None) or length + max_new_tokens
        if length >= context:
            raise ValueError(f"the prompt has {length:,} tokens but the model's context is {context:,}; shorten it")
        printer = _Printer(tokenizer)
        network.generate(**inputs, max_new_tokens=min(max_new_tokens, context - length), streamer=printer)
    ran_in = scope.mode if scope.report.accelerated else "stock"
    typer.echo(f"{ran_in}: {printer.speed(length)}", err=True)
    if length + len(printer.arrivals) == context:
        typer.echo(f"stopped at the model's context of {context:,} tokens", err=True)


def encode(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt", return_token_type_ids=False, verbose=False)
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)


class _Printer:
    """A streamer that writes each token as soon as its characters are whole, and notes when it came."""

    def __init__(self, tokenizer: Any) -> None:
        self.arrivals: list[float] = []
        self._tokenizer = tokenizer.backend_tokenizer
        self._stream = DecodeStream(skip_special_tokens=True)
        self._start = time.perf_counter()

    def put(self, tokens: Tensor) -> None:
        if tokens.ndim == 1:  # the prompt comes first, as a matrix
            self.arrivals.append(time.perf_counter())
            write(self._stream.step(self._tokenizer, int(tokens[0])) or "")

    def end(self) -> None:
        write("\n")

    def speed(self, prompt_tokens: int) -> str:
        first, last, count = self.arrivals[0], self.arrivals[-1], len(self.arrivals)
        rate = f" at {(count - 1) / (last - first):.1f} tokens/s" if count > 1 else ""
        return f"{prompt_tokens:,} prompt tokens in {first - self._start:.2f} s, {count:,} new tokens{rate}"


def write(text: str, end: str = "") -> None:
    """To standard output, at once. A character that its encoding lacks is replaced."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end=end, flush=True)
