"""The programs being compared. Each runs in a process of its own, and times the same work from outside."""

import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np


@dataclass(frozen=True)
class Work:
    prompt: list[int]
    new_tokens: int
    sampling: bool = False  # top-p 0.95 over the whole vocabulary, with a repetition penalty


class Contender(Protocol):
    def run(self, work: Work) -> list[float]:
        """The seconds from the call to each new token, and then to the return."""

    def logits(self, prompt: list[int]) -> Any:
        """The next token's logits, to show that all contenders run the same model."""


class Clock:
    """A streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.times: list[float] = []

    def put(self, tokens: Any = None) -> None:
        self.times.append(time.perf_counter() - self.start)

    def end(self) -> None:
        pass


class Transformers:
    """`model.generate`, plain or under the decorator."""

    def __init__(self, name: str, threads: int, mode: str | None, compile_cache: Path) -> None:
        compile_cache.mkdir(exist_ok=True)
        # Inductor keeps its precompiled headers in the temporary folder, wherever the rest of its cache is.
        os.environ["TMPDIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.tempdir = str(compile_cache)

        import torch
        from transformers import AutoModelForCausalLM
        from transformers.utils import logging

        logging.disable_progress_bar()
        torch.set_num_threads(threads)
        self._torch = torch
        self._model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        if mode is not None:
            import graphswitch as gs

            self._generate = gs.inference(mode=mode, strict=True)(self._generate)  # type: ignore[method-assign]

    def _generate(self, prompt: list[int], **options: Any) -> Any:
        ids = self._torch.tensor([prompt])
        return self._model.generate(ids, attention_mask=self._torch.ones_like(ids), **options)

    def run(self, work: Work) -> list[float]:
        options = {"do_sample": True, "top_p": 0.95, "top_k": 0, "repetition_penalty": 1.1} if work.sampling else {}
        clock = Clock()
        self._generate(work.prompt, max_new_tokens=work.new_tokens, eos_token_id=None, streamer=clock, **options)
        clock.put()
        return clock.times[1:]  # a streamer is given the prompt first

    def logits(self, prompt: list[int]) -> Any:
        result = self._generate(prompt, max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
        return result.logits[0][0].numpy()


class CompiledTransformers(Transformers):
    """With a static cache, transformers compiles its decode step by itself. Its prefill stays uncompiled."""

    def __init__(self, name: str, threads: int, compile_cache: Path) -> None:
        super().__init__(name, threads, None, compile_cache)
        from transformers import CompileConfig

        config = self._model.generation_config
        config.cache_implementation, config.compile_config = "static", CompileConfig(fullgraph=True, mode="default")
        config.compile_config._compile_all_devices = True  # otherwise it does so only on a GPU

    def run(self, work: Work) -> list[float]:
        from torch._dynamo.utils import counters

        times = super().run(work)
        if not counters["stats"]["unique_graphs"]:
            raise RuntimeError("transformers compiled nothing")
        return times


class LlamaCpp:
    """llama.cpp's own decode call and an argmax, with none of llama-cpp-python's sampling or text handling."""

    def __init__(self, path: str, threads: int, flash_attention: bool) -> None:
        import llama_cpp
        from llama_cpp import _logger

        _logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        self._api = llama_cpp
        model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
        assert model is not None
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_ubatch = 1024, 512, 512
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash_attention)
        self._context: Any = llama_cpp.llama_init_from_model(model, settings)
        self._vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def _decode(self, tokens: list[int]) -> Any:
        array = (self._api.llama_token * len(tokens))(*tokens)
        if status := self._api.llama_decode(self._context, self._api.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError(f"llama_decode failed with status {status}")
        return np.ctypeslib.as_array(self._api.llama_get_logits_ith(self._context, -1), (self._vocab,))

    def _forget(self) -> None:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)

    def run(self, work: Work) -> list[float]:
        self._forget()
        clock, tokens = Clock(), work.prompt
        for _ in range(work.new_tokens):
            tokens = [int(self._decode(tokens).argmax())]
            clock.put()
        clock.put()
        return clock.times

    def logits(self, prompt: list[int]) -> Any:
        self._forget()
        return self._decode(prompt).copy()
