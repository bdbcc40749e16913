"""The callers' side of an engine: it makes requests in their threads, and hands them to a backend that runs them."""

import itertools
import os
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from graphswitch.choices import Speculate
from graphswitch.core.grammar_matcher import MaskBudget
from graphswitch.core.request import Request
from graphswitch.eager.cpu import select_instruction_set
from graphswitch.ops.runtime.report import Report
from graphswitch.ops.runtime.scope import Scope, active_scope
from graphswitch.switch import scopes
from graphswitch.switch.ways import way_in_engine

from . import options
from .chat.prompt import chat_prompt
from .client import EngineClient, Models
from .config import EngineConfig, ModeConfig
from .delivery.job import Job
from .delivery.output_queue import Producer
from .engine_thread import EngineThread
from .loader import ModelLoader
from .parallel.ranks import Ranks
from .parallel.replica import Replica
from .parallel.router import Router
from .parallel.worker import Worker
from .params import ReplyParams, SamplingParams
from .processed import ids_in, media_in
from .prompts import PrivateTokenizer, as_list, encode, is_conversation, is_processor_output
from .request_state import RequestState
from .requests import checked_params, context_of, new_request

_MAX_AHEAD = 256  # rows, for which an engine on a GPU captures at its start


class ModeChoice(NamedTuple):
    """The engine's own options. What they leave open follows the caller's scope."""

    mode: str | None
    strict: bool
    invariant: bool

    def for_caller(self) -> ModeConfig:
        select_instruction_set()
        scope = active_scope()
        strict = self.strict or (scope is not None and scope.strict)
        invariant = self.invariant or (scope is not None and scope.invariant)
        return ModeConfig(scopes.mode_within(scope, self.mode), strict, invariant)


class _TurnIds(array):  # type: ignore[type-arg]
    """The token ids of a conversation, which remember that they are one."""

    turn_end_ids: tuple[int, ...]


class CheckedRequest(NamedTuple):
    request: Request
    params: SamplingParams

    def prompt_ids(self) -> Sequence[int]:
        """As a prompt, they make the same request."""
        if not isinstance(self.params, ReplyParams):
            return array("i", self.request.tokens)
        ids = _TurnIds("i", self.request.tokens)
        ids.turn_end_ids = self.params.turn_end_ids
        return ids


class Frontend:
    """It has the models, the backend and the ranks, until it is closed."""

    backend: EngineThread | Router | Worker

    def __init__(
        self,
        loader: ModelLoader,
        config: EngineConfig,
        choice: ModeChoice,
        report: Report,
        ranks: Ranks | None,
        producer: Producer | None,
    ) -> None:
        self.config, self.choice, self.ranks = config, choice, ranks
        self._loader: ModelLoader | None = loader
        self._report, self._producer = report, producer
        self._ids = itertools.count()
        self._start_backend(loader)

    @property
    def is_closed(self) -> bool:
        return self._loader is None

    def loader(self) -> ModelLoader:
        """Raises if the engine is closed. In the child of a fork, it first starts a backend of the child's own."""
        if (loader := self._loader) is None:
            raise RuntimeError("this engine is closed; make a new one")
        if self._process != os.getpid():  # the child of a fork has neither the engine's thread nor its locks
            if self.ranks is not None:
                raise RuntimeError("an engine with tensor_parallel cannot be used in a forked process")
            loader.encoder = PrivateTokenizer(loader.tokenizer)
            self._start_backend(loader)
        return loader

    def request_backend(self) -> EngineThread | Router:
        """Raises on a rank that takes no requests."""
        if isinstance(self.backend, Worker):
            assert self.ranks is not None
            raise RuntimeError(
                f"this is rank {self.ranks.rank}, but only rank 0 takes requests; "
                "make them under `if engine.rank == 0:`"
            )
        return self.backend

    def follow_caller(self) -> None:
        """Take the mode of the next step from the caller's scope, as far as the engine's options leave it open."""
        mode = self.backend.mode_config = self.choice.for_caller()
        self._report._mode = mode.mode

    def check(self, prompt: Any, params: Any, models: Models, poll: Callable[[], None] | None = None) -> CheckedRequest:
        """Raises unless the request can run. `poll` is called now and then while images are read."""
        params = checked_params(params)
        if params.logits_processors and self.ranks is not None:
            raise ValueError("logits_processors cannot be sent to other ranks; use an engine without tensor_parallel")
        loader, spec = self.loader(), models.target.spec
        if is_conversation(prompt):
            chat = chat_prompt(loader.encoder, prompt, context_of(spec), loader.processor)
            prompt, params = chat.inputs, ReplyParams.of(params, chat.template.end_ids(spec.vocab))
        elif isinstance(prompt, _TurnIds) and not isinstance(params, ReplyParams):
            params = ReplyParams.of(params, prompt.turn_end_ids)
        ids = encode(ids_in(prompt) if is_processor_output(prompt) else prompt, loader.encoder, context_of(spec))
        request = new_request(ids, params, loader, spec, self.config)
        if is_processor_output(prompt):
            towers = loader.towers if self.ranks is None else None
            with scopes.mode(self.choice.for_caller().mode):
                request.media = media_in(prompt, ids, towers, models.target, poll)
        return CheckedRequest(request, params)

    def check_each(self, prompts: Sequence[Any], params: Sequence[Any], models: Models) -> list[CheckedRequest]:
        """Each prompt has its own `params`. Among several, an error names the prompt's index."""
        requests = []
        for index, (prompt, its) in enumerate(zip(prompts, params, strict=True)):
            try:
                requests.append(self.check(prompt, its, models))
            except (TypeError, ValueError) as error:
                if len(prompts) == 1:
                    raise error from None
                raise type(error)(f"prompts[{index}]: {error}") from None
        return requests

    def new_states(self, checked: Sequence[CheckedRequest]) -> list[RequestState]:
        """Give each request a job, a seed and the caller's reports. Nothing has started yet."""
        scope, loader, states = active_scope(), self.loader(), []
        options.check_scope(scope, loader.quantisation)
        for request, params in checked:
            if params.seed is None and params.temperature:
                request.seed = int(torch.randint(2**62, (), device="cpu"))
            if scope is not None and scope.prefix_cache is False:
                request.options.salt = None
            request.options.speculate = self._speculate(scope)
            job = Job(next(self._ids), self.request_backend().cancel)
            states.append(RequestState(job, request, params, loader.tokenizer, _callers_reports()))
        return states

    def start(self, states: Sequence[RequestState], models: Models) -> None:
        self.follow_caller()
        models = models._replace(target=self.loader().adapters.with_pool(models.target))  # it may have grown
        marks = models.target.marks()
        for state in states:
            state.marks = marks
        way, reasons = way_in_engine(models.target, self.choice.for_caller().invariant)
        self.request_backend().submit(states, models)
        for report in (self._report, *_callers_reports()):
            report.accelerated += 1
            report._note_way(way, reasons)

    def start_group(self, prompts: Any, params: Sequence[SamplingParams], poll: Callable[[], None] | None) -> list[Job]:
        """Each prompt with each of the settings, as one caller's. A prompt is tokenised, and its images read, once."""
        models, requests = self.loader().read(), []
        for prompt in as_list(prompts):
            first = self.check(prompt, params[0], models, poll)
            others = [self.check(first.prompt_ids(), each, models) for each in params[1:]]
            for other in others:
                other.request.media = first.request.media
            requests += [first, *others]
        states, budget = self.new_states(requests), MaskBudget()
        for request, _ in requests:
            request.options.caller = 1 + states[0].job.id
            if request.matcher is not None and self.ranks is None:  # ranks' clocks would not agree
                request.matcher.budget = budget
        self.start(states, models)
        return [state.job for state in states]

    def capture_ahead(self, models: Models) -> None:
        """Warm up for every length that fits the context and the cache, so that no request waits for a capture."""
        config = self.config
        rows = min(config.scheduler.max_batch_size, _MAX_AHEAD)
        length = min(context_of(models.target.spec), config.num_blocks * config.block_size) - 1
        try:
            self.request_backend().warm_up(models, rows, length, Report(self.backend.mode_config.mode))
        except BaseException:
            self.close(wait=False, has_ended=False)
            raise

    def close(self, wait: bool, has_ended: bool) -> None:
        """`has_ended` is False if the engine's owner has raised."""
        if self.is_closed:
            return
        self.loader()  # so that the child of a fork closes a backend of its own
        if isinstance(self.backend, Worker) and not has_ended:
            self.backend.abandon()
        else:
            self.backend.close(wait)
        if isinstance(self.backend, EngineThread):
            self.backend.client.free()
        self._loader = None
        if self._producer is not None:
            self._producer.close(has_ended)

    def _speculate(self, scope: Scope | None) -> Speculate:
        """A scope may turn the engine's drafts off, or ask for some if the engine has left that open."""
        own, asked = self.config.speculate, None if scope is None else scope.speculate
        if own is None or asked is False:
            return asked
        return None if own == "model" else own

    def _start_backend(self, loader: ModelLoader) -> None:
        send, mode = None if self._producer is None else self._producer.send, self.choice.for_caller()
        self._process = os.getpid()
        if self.ranks is None:
            self.backend = EngineThread(
                EngineClient(self.config, self._report, loader.grammars, send, loader.read), mode
            )
            return
        client = EngineClient(self.config, self._report, loader.grammars)
        replica = Replica(self.ranks, client, loader.read(), loader.tokenizer, mode)
        if self.ranks.rank == 0:
            self.backend = Router(replica, self.config.scheduler.max_batch_size, send)
        else:
            self.backend = Worker(replica)


def _callers_reports() -> tuple[Report, ...]:
    scope = active_scope()
    return () if scope is None else scope.reports
