"""The work that is timed, and transformers and graphswitch as contenders for it. Each has a process of its own.

torch and graphswitch are imported inside the contenders, since a peer's process may lack them.
"""

import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from timing import Clock


@dataclass(frozen=True)
class Work:
    prompt: list[int]
    new_tokens: int
    sampling: bool = False  # top-p 0.95 over the whole vocabulary, with a repetition penalty
    rows: int = 1

    @property
    def prompts(self) -> list[list[int]]:
        """Rotated, so that no two rows share a prefix."""
        return [self.prompt[row:] + self.prompt[:row] for row in range(self.rows)]

    def decode_rate(self, times: list[float]) -> float:
        """Tokens a second, from the first token to the return."""
        return self.rows * (self.new_tokens - 1) / (times[-1] - times[0])

    def prefill_rate(self, times: list[float]) -> float:
        """Prompt tokens a second, up to the first new token, or up to the return if that is the only one."""
        seconds = times[0] if self.new_tokens > 1 else times[-1]
        return self.rows * len(self.prompt) / seconds


class Question(NamedTuple):
    """Unlike `Work`, it is answered only up to the model's end token. Sampling takes the best 50 tokens."""

    prompt: list[int]
    max_new_tokens: int
    temperature: float
    seed: int


class Decoded(NamedTuple):
    """What came after the first token."""

    tokens: int
    seconds: float


class Contender(Protocol):
    def run(self, work: Work) -> list[float]:
        """The seconds from the call to each new token, and then to the return."""

    def likeliest(self, prompt: list[int]) -> int:
        """The next token, to show that all contenders run the same model."""


def compile_decode_step(generation_config: Any, **options: Any) -> None:
    """With a static cache, transformers compiles its decode step by itself. Its prefill stays uncompiled."""
    from transformers import CompileConfig

    generation_config.cache_implementation = "static"
    generation_config.compile_config = CompileConfig(fullgraph=True, **options)
    generation_config.compile_config._compile_all_devices = True  # otherwise it does so only on a GPU


class Transformers:
    """`model.generate`, plain or under the decorator."""

    def __init__(self, name: str, threads: int, mode: str | None, compile_cache: Path, **lossy: Any) -> None:
        compile_cache.mkdir(exist_ok=True)
        # Inductor keeps its precompiled headers in the temporary folder, wherever the rest of its cache is.
        os.environ["TMPDIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.tempdir = str(compile_cache)

        import torch
        from transformers import AutoModelForCausalLM
        from transformers.utils import logging

        logging.disable_progress_bar()
        torch.set_num_threads(threads)
        self._torch = torch
        self._quantize = lossy.get("quantize")
        self._model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        if mode is not None:
            import graphswitch as gs

            decorator = gs.inference(mode=mode, strict=True, prefix_cache=False, **lossy)
            self._generate = decorator(self._generate)  # type: ignore[method-assign]

    def _generate(self, prompts: list[list[int]], **options: Any) -> Any:
        ids = self._torch.tensor(prompts)
        return self._model.generate(ids, attention_mask=self._torch.ones_like(ids), **options)

    def run(self, work: Work) -> list[float]:
        options = {"do_sample": True, "top_p": 0.95, "top_k": 0, "repetition_penalty": 1.1} if work.sampling else {}
        clock = Clock()
        self._generate(work.prompts, max_new_tokens=work.new_tokens, eos_token_id=None, streamer=clock, **options)
        clock.put()
        return clock.times[1:]  # a streamer is given the prompt first

    def logits(self, prompt: list[int]) -> Any:
        result = self._generate([prompt], max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
        return result.logits[0][0].numpy()

    def likeliest(self, prompt: list[int]) -> int:
        return int(self.logits(prompt).argmax())

    def all_logits(self, tokens: list[int]) -> Any:
        """Token by token through `generate`, whose logits are float32, unlike a direct call's."""

        def force_next_token(ids: Any, scores: Any) -> Any:
            forced = self._torch.zeros_like(scores)
            forced[:, tokens[ids.shape[1] % len(tokens)]] = 1
            return forced

        options = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
        result = self._generate(
            [tokens[:1]], max_new_tokens=len(tokens), logits_processor=[force_next_token], **options
        )
        return self._torch.cat(result.logits).numpy()

    def linear_layers_alone(self) -> float:
        """Tokens a second."""
        from linear_layers import seconds_per_step

        return 1 / seconds_per_step(self._model, steps=12)

    def weight_bytes(self) -> int:
        from graphswitch.models import read_model
        from graphswitch.models.quantised.quantising import quantised
        from graphswitch.ops.runtime.trees import tensors_in

        decoder = quantised(read_model(self._model), self._quantize)
        sizes = {weight.data_ptr(): weight.nbytes for weight in tensors_in(decoder)}  # tied weights count once
        return sum(sizes.values())


class Decorated(Transformers):
    """Under the decorator, with no options."""

    def __init__(self, name: str, threads: int, compile_cache: Path) -> None:
        import graphswitch as gs

        super().__init__(name, threads, None, compile_cache)
        self._generate = gs.inference(self._generate)  # type: ignore[method-assign]

    def answer(self, question: Question) -> Decoded:
        import graphswitch as gs

        options = {"do_sample": True, "temperature": question.temperature} if question.temperature else {}
        self._torch.manual_seed(question.seed)
        start = time.perf_counter()
        with gs.mode() as scope:  # for its report
            output = self._generate([question.prompt], max_new_tokens=question.max_new_tokens, **options)
        seconds = time.perf_counter() - start - (scope.report.time_to_first_token or 0)
        return Decoded(output.shape[1] - len(question.prompt) - 1, seconds)


class OnEngine:
    """`gs.Engine` in `replay`, for a checkpoint that only it opens."""

    def __init__(self, name: str, threads: int, **options: Any) -> None:
        import torch

        import graphswitch as gs

        torch.set_num_threads(threads)
        self._gs = gs
        self._engine = gs.Engine(name, mode="replay", strict=True, prefix_cache=False, **options)

    def run(self, work: Work) -> list[float]:
        clock = Clock()
        for _ in self._engine.stream(work.prompt, self._gs.SamplingParams(work.new_tokens, ignore_eos=True)):
            clock.put()
        return clock.times

    def all_logits(self, tokens: list[int]) -> Any:
        from graphswitch.calibration.divergence import all_logits

        return all_logits(self._engine, tokens).numpy()

    def logits(self, prompt: list[int]) -> Any:
        return self.all_logits(prompt)[-1]

    def likeliest(self, prompt: list[int]) -> int:
        return int(self.logits(prompt).argmax())

    def weight_bytes(self) -> int:
        return self._engine._open().read().target.weight_bytes


def in_cgroup(folder: Path, make: Callable[[], Contender]) -> Contender:
    """The process joins the control group first, since a quota is read at import."""
    (folder / "cgroup.procs").write_text(str(os.getpid()))
    return make()


class CompiledTransformers(Transformers):
    def __init__(self, name: str, threads: int, compile_cache: Path) -> None:
        super().__init__(name, threads, None, compile_cache)
        compile_decode_step(self._model.generation_config, mode="default")

    def run(self, work: Work) -> list[float]:
        from torch._dynamo.utils import counters

        times = super().run(work)
        if not counters["stats"]["unique_graphs"]:
            raise RuntimeError("transformers compiled nothing")
        return times
