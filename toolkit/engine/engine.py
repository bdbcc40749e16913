"""`gs.Engine`: checks requests in the caller's thread, and hands them to its core."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait as wait_for
from contextlib import ExitStack, closing, nullcontext
from functools import lru_cache, partial
from typing import Any, Self

import torch
from torch import Tensor

from graphswitch.checkpoints.identity import refusing_changes
from graphswitch.checkpoints.revisions import resolved
from graphswitch.choices import checked_mode
from graphswitch.core.drafts.choice import self_drafting_obstacle
from graphswitch.core.kv.kv_cache import BLOCK_SIZE
from graphswitch.core.speculation import MAX_DRAFTS, AcceptanceRule
from graphswitch.models.quantised.quantising import checked_quantisation
from graphswitch.ops.runtime.report import Report
from graphswitch.switch.warm_up import MAX_ROWS, check_sizes
from graphswitch.switch.ways import way_in_engine

from . import checks, options
from .chat.tools import read_tools
from .chat.turn import ChatStream, ChatTurn, TurnOptions, prepare_chat
from .delivery.job import Job, Stream
from .delivery.logit_files import LogitFiles
from .delivery.output_queue import OutputQueue, Producer
from .delivery.results import Result, Stats
from .frontend import Frontend, ModeChoice
from .loader import ModelLoader
from .parallel.joining import agreed, join
from .parallel.ranks import RANK_TIMEOUT, rank_and_world_size
from .params import SamplingParams
from .prompts import Prompt, as_list
from .requests import checked_params, context_of


class Engine:
    """Continuous batching. Requests join and leave between steps, from any thread or asyncio task.

    Args:
        model: a loaded model, a Hugging Face name, a folder, or a `gs.models.ForeignModel`.
        tokenizer: by default the one saved beside the model. Without one, prompts are token ids.
        mode: by default, that of the scope or DYNAMIC_INFERENCE_MODE at the latest request.
        max_batch_size: the most requests in a step. The others wait.
        max_prefill_tokens: the most prompt tokens in a step; by default 512 on the CPU, and up to 8,192 on a GPU.
        block_size, num_blocks: the cache. By default it grows as needed, up to half of the memory. On a GPU, an engine
            that starts in `replay` or `graph` takes all of it at once, and captures its steps.
        prefix_cache: reuse the blocks of prompts that begin alike, unless a request's scope turns that off.
        speculate: "self" for a 4-bit copy of the model, "ngram" for prompt lookup, a smaller model with the same
            vocabulary, loaded or by name, or False for no drafts. By default `auto` drafts where that pays.
        draft_tokens: the most drafts for a request in a step.
        verify_rule, verify_window, verify_candidates, one_step_stop: as in `gs.ops.speculate_verify`.
        strict, invariant: as in `gs.mode`.
        quantize: "int8" or "int4", to run on a rounded snapshot of the model. It is lossy.
            "lossless" packs bfloat16 weights instead, for the same bits sooner.
        quantize_cache: "int8", to keep keys and values in 8 bits. It is lossy.
        device, dtype: for a model given by name; by default a usable GPU, and the checkpoint's dtype.
        revision, subfolder: for a model given by name: a branch, tag or commit, and a folder that holds the model.
        chat_template: in place of the model's: Jinja text, a file, the name of one that it has, or another model.
        adapters: LoRA adapters that requests may choose, as a name for each folder or Hugging Face name.
        deliver_to: a `gs.OutputQueue` or its address, which gets every request's pieces too.
        tensor_parallel: under torchrun, split the model over this many ranks; such groups share out the requests.
            Every rank makes the engine and closes it, and rank 0 alone makes requests.
        rank_timeout: the seconds of silence after which a rank counts as lost. It must cover the longest step.

    Attributes:
        report: what has run, as a scope's report says it.
        rank: this process's, with `tensor_parallel`; otherwise 0.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        mode: str | None = None,
        max_batch_size: int = 64,
        max_prefill_tokens: int | None = None,
        block_size: int = BLOCK_SIZE,
        num_blocks: int | None = None,
        prefix_cache: bool = True,
        speculate: Any = None,
        draft_tokens: int = MAX_DRAFTS,
        verify_rule: str | None = None,
        verify_window: int = 2,
        verify_candidates: int = 5,
        one_step_stop: bool | None = None,
        strict: bool = False,
        invariant: bool = False,
        quantize: str | None = None,
        quantize_cache: str | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        revision: str | None = None,
        subfolder: str | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
        deliver_to: OutputQueue | str | None = None,
        tensor_parallel: int | None = None,
        rank_timeout: float = RANK_TIMEOUT,
    ) -> None:
        self._name = str(model) if isinstance(model, str | os.PathLike) else type(model).__name__
        self.rank = 0 if tensor_parallel is None else rank_and_world_size()[0]
        # First, so that the reader learns of a failure to load.
        producer = None if deliver_to is None or self.rank else Producer(deliver_to)
        with ExitStack() as on_error:
            if producer is not None:
                on_error.callback(producer.close, has_ended=False)
            named_mode = None if mode is None else checked_mode(mode)
            choice = ModeChoice(named_mode, checks.flag("strict", strict), checks.flag("invariant", invariant))
            first_mode = choice.for_caller()
            config = options.checked_config(
                max_batch_size=max_batch_size,
                max_prefill_tokens=max_prefill_tokens,
                block_size=block_size,
                num_blocks=num_blocks,
                prefix_cache=prefix_cache,
                draft_tokens=draft_tokens,
                speculate=speculate,
                rule=options.acceptance_rule(verify_rule, verify_window, verify_candidates, one_step_stop),
            )
            quantisation = checked_quantisation(quantize, quantize_cache)
            if not config.speculate and verify_rule is not None:
                raise ValueError("verify_rule needs speculate; give it, or leave it out")
            if tensor_parallel is None and rank_timeout != RANK_TIMEOUT:
                raise ValueError("rank_timeout needs tensor_parallel; give it, or leave it out")

            place, ranks_on_machine = None, 1
            if (ranks := join(tensor_parallel, rank_timeout, device)) is not None:
                on_error.callback(ranks.close)
                device, place, ranks_on_machine = ranks.device, ranks.place, ranks.neighbours
            with nullcontext() if ranks is None else ranks.together(), refusing_changes(model):
                model = resolved(model, revision, subfolder)
                loader = ModelLoader(model, tokenizer, speculate, device, dtype, quantisation, place, chat_template)
                if adapters is not None:
                    loader.adapters.open(loader.read().target, adapters)
                models = loader.read()
                way_in_engine(models.target, first_mode.invariant)  # which raises if no request could run
                if config.speculate == "self" and (obstacle := self_drafting_obstacle(models.target)):
                    raise ValueError(f"speculate='self' cannot draft, because {obstacle}; leave it out")
                config = options.fitted_config(config, models.target, first_mode, ranks_on_machine)
            if ranks is not None:
                config = agreed(
                    ranks,
                    config,
                    models,
                    quantisation=quantisation,
                    tokenizer=loader.tokenizer is not None,
                    adapters=loader.adapters.names,
                )
            on_error.pop_all()
        self.report = Report(first_mode.mode)
        self._frontend = Frontend(loader, config, choice, self.report, ranks, producer)
        if self.rank == 0 and options.captures_at_start(models.target, first_mode):
            self._frontend.capture_ahead(models)

    def __repr__(self) -> str:
        if self._frontend.is_closed:
            return f"<closed Engine of {self._name}>"
        running, waiting, in_use, blocks, *_ = self.stats
        load = f"{running:,} running, {waiting:,} waiting, {in_use:,} of {blocks:,} blocks in use"
        return f"<Engine of {self._name} in {self.mode}: {load}>"

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """For IPython and notebooks."""
        printer.text(f"{self!r}\n{self.report}")

    @property
    def tokenizer(self) -> Any:
        return self._open().tokenizer

    @property
    def mode(self) -> str:
        """The mode of the next step. It may be set while requests are in flight, or to None to follow the caller."""
        return self._frontend.backend.mode_config.mode

    @mode.setter
    def mode(self, name: str | None) -> None:
        self._frontend.choice = self._frontend.choice._replace(mode=None if name is None else checked_mode(name))
        self._frontend.follow_caller()

    @property
    def stats(self) -> Stats:
        return self._frontend.backend.stats

    @property
    def context_length(self) -> int:
        """The most tokens in a request, prompt and output together."""
        return context_of(self._open().read().target.spec)

    @property
    def problem(self) -> str | None:
        """Why a request would get no answer now, if so."""
        return "the engine is closed" if self._frontend.is_closed else self._frontend.request_backend().problem

    @property
    def lossy_rule(self) -> AcceptanceRule | None:
        """The `verify_` options and `one_step_stop`, if they can make an output differ from plain decoding's."""
        rule, speculates = self._frontend.config.rule, bool(self._frontend.config.speculate)
        return rule if rule.one_step_stop or (speculates and rule.name != "target") else None

    @property
    def adapters(self) -> list[str]:
        """The names that `gs.SamplingParams(adapter=...)` takes."""
        return self._open().adapters.names

    def load_adapter(self, name: str, source: str | os.PathLike[str]) -> None:
        """Read a LoRA adapter from a folder or the Hub. It replaces any of that name, but for requests in flight."""
        if self._frontend.ranks is not None:
            raise ValueError("with tensor_parallel, each rank loads for itself; give gs.Engine its adapters")
        loader = self._open()
        loader.adapters.load(loader.read().target, name, source)

    def unload_adapter(self, name: str) -> None:
        """Requests in flight keep it, and its room is free once they have ended."""
        self._open().adapters.unload(name)

    def generate(
        self,
        prompts: Sequence[Prompt] | Prompt,
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        save_logits: str | os.PathLike[str] | None = None,
    ) -> list[Result]:
        """Run the prompts, and return their results in order. All are checked before any starts.

        Args:
            params: one for all, or one for each.
            save_logits: a folder for `logits_<step>.pth`, which has a row for each prompt that got that far.
        """
        self._frontend.request_backend()
        prompts = as_list(prompts)
        each = list(params) if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(f"there are {len(prompts):,} prompts but {len(each):,} params; give one, or one for each")
        models = self._open().read()
        requests = self._frontend.check_each(prompts, each, models)
        with ExitStack() as stack:
            files = None if save_logits is None else stack.enter_context(closing(LogitFiles(save_logits)))
            states = self._frontend.new_states(requests)
            for index, state in enumerate(states):
                state.send_logits_to(None if files is None else partial(files.add, index))
            jobs, has_started = [state.job for state in states], False
            try:
                self._frontend.start(states, models)
                has_started = True
                return [job.result() for job in jobs]
            finally:
                for job in jobs:
                    job.cancel()
                if has_started:
                    wait_for([job._future for job in jobs])

    def submit(
        self, prompt: Prompt, params: SamplingParams | None = None, *, on_logits: Callable[[Tensor], None] | None = None
    ) -> Job:
        """Start a request and return at once. One that can never run raises ValueError here.

        Args:
            on_logits: is called on the engine's thread with the logits [vocab] of each new token.
        """
        self._frontend.request_backend()
        models = self._open().read()
        [state] = self._frontend.new_states([self._frontend.check(prompt, params, models)])
        state.send_logits_to(on_logits)
        self._frontend.start([state], models)
        return state.job

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Stream:
        """Start a request, to be read piece by piece with `for` or `async for`."""
        return Stream(self.submit(prompt, params))

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        max_reasoning_tokens: int | None = None,
    ) -> ChatStream:
        """Start the next turn of a conversation, whose reasoning and tool calls come apart from its text.

        The messages, the tools and the choice are as in OpenAI's API. An image is a `data:` URL or one of Pillow's.

        Args:
            continue_final_message: the reply goes on from the last message, which is the assistant's.
            max_reasoning_tokens: after so many, the model is made to end its reasoning and answer.
        """
        turn = self.chat_turn(
            messages,
            params,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
            continue_final_message=continue_final_message,
            max_reasoning_tokens=max_reasoning_tokens,
        )
        return turn.read(self.stream(turn.prompt, turn.params))

    def chat_turn(
        self,
        messages: Sequence[Mapping[str, Any]],
        params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        max_reasoning_tokens: int | None = None,
    ) -> ChatTurn:
        """What `chat` would ask for, without starting it."""
        self._frontend.request_backend()
        if max_reasoning_tokens is not None:
            checks.integer("max_reasoning_tokens", max_reasoning_tokens, 1)
        checks.flag("continue_final_message", continue_final_message)
        loader, offered = self._open(), read_tools(tools, tool_choice, parallel_tool_calls)
        turn = TurnOptions(offered, chat_template_kwargs, continue_final_message, max_reasoning_tokens)
        return prepare_chat(loader, loader.read().target.spec, messages, checked_params(params), turn)

    def stream_group(
        self, prompts: Sequence[Prompt], params: Sequence[SamplingParams], *, check: Callable[[], None] | None = None
    ) -> list[Stream]:
        """Start one client's requests: each prompt with each of the settings. They do not hold up another group's.

        All are checked before any starts, and images are read once.

        Args:
            check: is called now and then while images are read, and raises if the requests are no longer wanted.
        """
        if not params:
            raise ValueError("params is empty; give at least one gs.SamplingParams")
        return [Stream(job) for job in self._frontend.start_group(prompts, params, check)]

    def prepare(self, prompt: Prompt, params: SamplingParams | None = None) -> Prompt:
        """Raise what `submit` would, without starting it. Returns the token ids, or a prompt with images as it is."""
        checked = self._frontend.check(prompt, params, self._open().read())
        return checked.prompt_ids() if checked.request.media is None else prompt

    def tokenize(self, text: str) -> list[int]:
        """The ids that this text becomes as a prompt, even if they are more than the context."""
        return self._open().encoder.ids_of(text)

    def token_offsets(self, text: str) -> list[int]:
        """Where each of the tokens that this prompt becomes begins in it."""
        return self._open().encoder.starts_of(text)

    def token_speller(self) -> Callable[[int], bytes]:
        """A function that gives a token's own bytes, which may be part of a character."""
        loader = self._open()
        vocabulary = loader.grammars.vocabulary(loader.read().target.spec.vocab, loader.end_ids)
        return lru_cache(maxsize=4096)(lambda id_: bytes(vocabulary.decode_bytes([id_])))

    def warm_up(self, *, max_batch_size: int | None = None, max_length: int = 2048) -> Report:
        """Compile and capture all that requests will need in its mode, and size the cache. Returns the report.

        Args:
            max_batch_size: the most requests in a step; by default the engine's, up to 64.
            max_length: the most tokens in a request, prompt and output together.
        """
        if max_batch_size is None:
            max_batch_size = min(self._frontend.config.scheduler.max_batch_size, MAX_ROWS)
        check_sizes(max_batch_size, max_length)
        backend, models = self._frontend.request_backend(), self._open().read()
        self._frontend.follow_caller()
        longest = min(max_length, models.target.spec.context or max_length)
        report = Report(self.mode)
        backend.warm_up(models, max_batch_size, longest, report)
        return report

    def close(self, wait: bool = False) -> None:
        """Cancel the requests in flight, or `wait` for them, and free the cache.

        On a rank other than 0, wait until rank 0 has done so. If a rank is lost first, raise ConnectionError.
        """
        self._frontend.close(wait, has_ended=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._frontend.close(wait=False, has_ended=kind is None)

    def _open(self) -> ModelLoader:
        return self._frontend.loader()
