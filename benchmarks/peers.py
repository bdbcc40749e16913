"""The other runtimes, each driven through its own fastest interface. They are contenders like our own."""

import atexit
import ctypes
import http.client
import json
import math
import os
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from contenders import Decoded, Question, Work
from hosting import listening
from timing import Clock


class _BareDecode(ABC):
    """A peer's own decode call and an argmax, with no sampling or text handling."""

    def __init__(self) -> None:
        self._contexts: dict[tuple[int, int], Any] = {}

    @abstractmethod
    def _new_context(self, rows: int, length: int) -> Any: ...

    @abstractmethod
    def _clear(self) -> None: ...

    @abstractmethod
    def _decode(self, rows: list[list[int]]) -> Any:
        """Appends the tokens, and gives the logits after each row's last."""

    def _begin(self, rows: int, length: int) -> None:
        """An empty context of the right size."""
        key = rows, math.ceil(length / 256) * 256
        if key not in self._contexts:
            self._contexts[key] = self._new_context(*key)
        self._context, self._position = self._contexts[key], 0
        self._clear()

    def run(self, work: Work) -> list[float]:
        self._begin(work.rows, len(work.prompt) + work.new_tokens)
        clock, rows = Clock(), work.prompts
        for _ in range(work.new_tokens):
            rows = self._decode(rows).argmax(1)[:, None].tolist()
            clock.put()
        clock.put()
        return clock.times

    def likeliest(self, prompt: list[int]) -> int:
        self._begin(1, len(prompt))
        return int(self._decode([prompt])[0].argmax())


class LlamaCpp(_BareDecode):
    """Through llama-cpp-python's bindings to the C API."""

    def __init__(self, path: str, threads: int, flash_attention: bool) -> None:
        import llama_cpp
        from llama_cpp import _logger

        super().__init__()
        _logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        self._api = llama_cpp
        self._model: Any = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
        self._threads, self._flash_attention = threads, flash_attention
        self._vocab = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._batch = llama_cpp.llama_batch_init(8192, 0, 1)

    def _new_context(self, rows: int, length: int) -> Any:
        settings = self._api.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.n_batch, settings.n_ubatch = rows * length, rows, 8192, 512
        settings.n_threads = settings.n_threads_batch = self._threads
        settings.flash_attn_type = int(self._flash_attention)
        return self._api.llama_init_from_model(self._model, settings)

    def _clear(self) -> None:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)

    def _decode(self, rows: list[list[int]], keeps_all: bool = False) -> Any:
        batch, width = self._batch, len(rows[0])
        batch.n_tokens = len(rows) * width
        for row, tokens in enumerate(rows):
            for offset, token in enumerate(tokens):
                at = row * width + offset
                batch.token[at], batch.pos[at] = token, self._position + offset
                batch.logits[at] = keeps_all or offset == width - 1
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
        self._position += width
        if status := self._api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}")
        outputs = width if keeps_all else len(rows)
        return np.ctypeslib.as_array(self._api.llama_get_logits(self._context), (outputs, self._vocab))

    def all_logits(self, tokens: list[int]) -> Any:
        self._begin(1, len(tokens))
        return self._decode([tokens], keeps_all=True).copy()


class IkLlamaCpp(_BareDecode):
    """Through ik_llama_shim.cpp. `repack` is its `-rtr`, which interleaves a matrix's rows as it is loaded."""

    def __init__(self, shim: Path, path: str, threads: int, flash_attention: bool, repack: bool) -> None:
        super().__init__()
        os.dup2(2, 1)  # ik_llama.cpp prints some of its log, which would land among the tables
        self._api = api = ctypes.CDLL(str(shim))
        api.load_model.restype = api.new_context.restype = ctypes.c_void_p
        api.decode_rows.restype = ctypes.POINTER(ctypes.c_float)
        self._model = ctypes.c_void_p(api.load_model(path.encode(), flash_attention, repack))
        if not self._model:
            raise RuntimeError(f"ik_llama.cpp could not load {path}")
        self._threads, self._flash_attention, self._vocab = threads, flash_attention, api.llama_n_vocab(self._model)

    def _new_context(self, rows: int, length: int) -> Any:
        if not (context := self._api.new_context(self._model, rows, length, self._threads, self._flash_attention)):
            raise RuntimeError(f"ik_llama.cpp could not make a context for {rows} rows of {length:,} tokens")
        return ctypes.c_void_p(context)

    def _clear(self) -> None:
        self._api.llama_kv_cache_clear(self._context)

    def _decode(self, rows: list[list[int]]) -> Any:
        tokens = np.array(rows, np.int32)
        if not (logits := self._api.decode_rows(self._context, tokens.ctypes, *tokens.shape, self._position)):
            raise RuntimeError("ik_llama.cpp's llama_decode failed")
        self._position += tokens.shape[1]
        return np.ctypeslib.as_array(logits, (len(rows), self._vocab))


class LlamaServer:
    """The server of llama.cpp or of ik_llama.cpp, which is where their speculation is. The times are its own."""

    def __init__(self, *command: object) -> None:
        stack = ExitStack()
        self._port, _ = stack.enter_context(listening(*command))
        atexit.register(stack.close)

    def answer(self, question: Question) -> Decoded:
        body = {"prompt": question.prompt, "n_predict": question.max_new_tokens, "seed": question.seed}
        sampling = {"temperature": question.temperature, "top_k": 50, "top_p": 1, "min_p": 0}
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("POST", "/completion", json.dumps(body | sampling))
            timings = json.load(connection.getresponse())["timings"]
        return Decoded(timings["predicted_n"] - 1, timings["predicted_ms"] / 1000)


class OpenVino:
    """OpenVINO GenAI's pipeline on token ids, with its defaults, which include an 8-bit KV cache."""

    def __init__(self, folder: str, threads: int, paged: bool) -> None:
        import openvino
        import openvino_genai as genai

        self._tensor, self._api = openvino.Tensor, genai
        options: dict[str, Any] = {"ATTENTION_BACKEND": "SDPA"}
        if paged:  # as the pipeline sets it up by itself, less the prefix cache
            scheduler = genai.SchedulerConfig()
            scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = 2**62, False
            options = {"scheduler_config": scheduler}
        self._pipeline = genai.LLMPipeline(folder, "CPU", INFERENCE_NUM_THREADS=threads, **options)

    def _generate(self, prompts: list[list[int]], count: int) -> Any:
        ids = np.array(prompts, np.int64)
        inputs = self._api.TokenizedInputs(self._tensor(ids), self._tensor(np.ones_like(ids)))
        return self._pipeline.generate(inputs, max_new_tokens=count, ignore_eos=True)

    def run(self, work: Work) -> list[float]:
        """OpenVINO cannot stream a batch, so the tokens' times are its own, counted back from the return."""
        start = time.perf_counter()
        result = self._generate(work.prompts, work.new_tokens)
        whole = time.perf_counter() - start
        times = result.perf_metrics.raw_metrics.m_new_token_times
        if {len(times), *map(len, result.tokens)} != {work.new_tokens}:
            raise RuntimeError(f"OpenVINO took {len(times)} steps, which is not the work that was asked for")
        return [whole - (times[-1] - each) / 1000 for each in times] + [whole]

    def likeliest(self, prompt: list[int]) -> int:
        return int(self._generate([prompt], 1).tokens[0][0])


class DraftingOpenVino:
    """With a draft model, or else with prompt lookup."""

    def __init__(self, folder: str, threads: int, drafts: int, draft_folder: str | None) -> None:
        import openvino
        import openvino_genai as genai

        self._tensor, self._api = openvino.Tensor, genai
        self._drafting = {"num_assistant_tokens": drafts}
        if draft_folder is None:
            self._drafting["max_ngram_size"] = 3
        self._folder, self._draft_folder, self._threads = folder, draft_folder, threads
        self._pipeline = self._new_pipeline()

    def _new_pipeline(self) -> Any:
        threads = {"INFERENCE_NUM_THREADS": self._threads}
        if self._draft_folder is None:
            return self._api.LLMPipeline(self._folder, "CPU", prompt_lookup=True, **threads)
        draft_model = self._api.draft_model(self._draft_folder, "CPU", **threads)
        return self._api.LLMPipeline(self._folder, "CPU", draft_model=draft_model, **threads)

    def answer(self, question: Question) -> Decoded:
        ids, config = np.array([question.prompt], np.int64), self._pipeline.get_generation_config()
        config.update_generation_config(max_new_tokens=question.max_new_tokens, **self._drafting)
        if question.temperature:
            config.update_generation_config(do_sample=True, temperature=question.temperature, top_k=50)
            config.rng_seed = question.seed
        inputs = self._api.TokenizedInputs(self._tensor(ids), self._tensor(np.ones_like(ids)))
        start = time.perf_counter()
        try:
            result = self._pipeline.generate(inputs, config)
        except RuntimeError as error:  # its speculation fails one of its own checks on some questions
            print(f"A question is left out of OpenVINO's figure: {str(error)[:80]}")
            self._pipeline = self._new_pipeline()
            return Decoded(0, 0.0)
        seconds = time.perf_counter() - start - result.perf_metrics.get_ttft().mean / 1000
        return Decoded(len(result.tokens[0]) - 1, seconds)
