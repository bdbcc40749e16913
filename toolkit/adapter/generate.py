"""Runs a `generate` call on our loop, and gives back what stock transformers would."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList
from transformers.generation.utils import GenerateDecoderOnlyOutput

from graphswitch.engine.loop import Loop
from graphswitch.engine.request import Request, Settings
from graphswitch.ops.scope import Observer

from .call import Call
from .paged_cache import PagedCache
from .translate import translate_processors, with_stopping


def generate_rows(call: Call, observer: Observer | None) -> Any:
    settings, processors = translate_processors(call)
    speculator = None if observer else call.speculator  # `gs.verify` follows one token a step
    # Unless Python code or the result can see them, finished rows need not be computed.
    is_observed = processors or observer or speculator or call.config.return_dict_in_generate
    unobserved = None if is_observed else with_stopping(settings, call)
    rows = len(call.input_ids)
    # One draw from torch's CPU generator for each row, so that torch.manual_seed decides the output on any device.
    seeds = torch.randint(2**62, (rows,), device="cpu").tolist() if call.config.do_sample else [0] * rows
    requests = [
        Request(ids[mask].tolist(), unobserved or settings, seed)
        for ids, mask, seed in zip(call.input_ids.cpu(), call.mask.cpu(), seeds, strict=True)
    ]
    watcher = observer and observer.generating(call, requests, not processors and settings == Settings())
    with closing(Loop(call.decoder, *call.resources, speculator=speculator)) as loop:
        for request in requests:
            loop.submit(request)
        result = (
            _run_alone(call, loop, requests) if unobserved else _run_observed(call, loop, requests, processors, watcher)
        )
    if call.streamer is not None:
        call.streamer.end()
    return result


def _run_alone(call: Call, loop: Loop, requests: Sequence[Request]) -> Tensor:
    """The ops' stop flags end each row, and it leaves the batch."""
    columns = []
    while running := set(loop.running):
        loop.advance()
        columns.append([_newest_token(request) if request in running else call.pad_id for request in requests])
        if call.streamer is not None:
            call.streamer.put(torch.tensor(columns[-1], device="cpu"))
    sequences = torch.cat([call.input_ids, torch.tensor(columns, device=call.input_ids.device).T], dim=1)
    call.criteria(sequences[:, :-1], None)  # only for stock's warning about passing the model's context
    return sequences


def _run_observed(
    call: Call, loop: Loop, requests: Sequence[Request], processors: LogitsProcessorList, watcher: Any
) -> Any:
    """The caller's own criteria end the rows. As in stock, a finished row stays, and is fed padding."""
    config = call.config
    sequences: Any = call.input_ids
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    pads_finished_rows = any(hasattr(criterion, "eos_token_id") for criterion in call.criteria)
    finished = torch.zeros(len(requests), dtype=torch.bool, device=sequences.device)
    inference_mode = torch.is_inference_mode_enabled()
    first = requests[0]  # only a call of one row has drafts
    while not finished.all():
        length, width = len(first.tokens), sequences.shape[1]
        loop.advance(partial(_process, processors, sequences, first, inference_mode) if processors else None)
        if watcher is not None:
            watcher.stepped(loop, finished.tolist())
        for request, is_finished in zip(requests, finished.tolist(), strict=True):
            if is_finished and pads_finished_rows:
                loop.replace_last_token(request, call.pad_id)
        for place, back in enumerate(range(length - len(first.tokens), 0)):
            if scores is not None or logits is not None:
                emitted = loop.emitted(slice(place, place + len(requests)))
                scores = None if scores is None else (*scores, emitted.scores)
                logits = None if logits is None else (*logits, emitted.logits)
            tokens = torch.tensor([_newest_token(request, back) for request in requests], device="cpu")
            sequences = torch.cat([sequences, tokens[:, None].to(sequences.device)], dim=1)
            finished |= call.criteria(sequences, scores).bool()
            if back < -1 and finished.all():
                loop.rewrite(first, length + place, [first.tokens[back]])
                break
        if call.streamer is not None:
            call.streamer.put(tokens if call.speculator is None else sequences[:, width:].cpu())
    if watcher is not None:
        watcher.ended()
    if not config.return_dict_in_generate:
        return sequences
    cache: dict[str, Any] = (
        {call.cache_name: PagedCache(call.resources.kv_cache, requests, call.mask)} if call.cache_name else {}
    )
    return GenerateDecoderOnlyOutput(sequences=sequences, scores=scores, logits=logits, **cache)


def _process(processors: Any, sequences: Tensor, first: Request, inference_mode: bool, logits: Tensor) -> Tensor:
    with torch.inference_mode(inference_mode), torch.no_grad():  # as the caller had it
        if not first.drafts:
            processed: Tensor = processors(sequences, logits)
        else:
            drafted = torch.cat([sequences, sequences.new_tensor([first.drafts])], dim=1)
            places = enumerate(logits[:, None], sequences.shape[1])
            processed = torch.cat([processors(drafted[:, :width], row) for width, row in places])
    return processed.float()


def _newest_token(request: Request, back: int = -1) -> int:
    if request.tokens[back] < 0:
        raise RuntimeError(
            "cannot sample: the scores hold inf or nan, or every token is ruled out; "
            "check the weights, the temperature and the logits processors"
        )
    return request.tokens[back]
