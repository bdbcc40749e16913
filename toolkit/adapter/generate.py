"""Runs a `generate` call on our loop, and gives back what stock transformers would."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList
from transformers.generation.utils import GenerateDecoderOnlyOutput

from graphswitch.engine.loop import Loop
from graphswitch.engine.pages import Pages
from graphswitch.engine.request import FOREVER, Request, Settings
from graphswitch.engine.sharing import Seat
from graphswitch.ops.scope import Scope

from .call import Call
from .paged_cache import attach, pages_in
from .translate import translate_processors, with_stopping


def generate_rows(call: Call, scope: Scope) -> Any:
    settings, processors = translate_processors(call)
    stopping, needs_python = with_stopping(settings, call)
    most = call.decoder.most_positions
    # Unless something can see a step as a whole, rows may finish apart, run ahead and share steps with other calls.
    is_shared = not (
        processors
        or scope.observer
        or call.speculator
        or call.config.return_dict_in_generate
        or call.returns_cache
        or (most is not None and call.input_ids.shape[1] + stopping.max_new_tokens - 1 > most)
    )
    rows = len(call.input_ids)
    # One draw from torch's CPU generator for each row, so that torch.manual_seed decides the output on any device.
    seeds = torch.randint(2**62, (rows,), device="cpu").tolist() if call.config.do_sample else [0] * rows
    requests = [
        Request(ids[mask].tolist(), stopping if is_shared else settings, seed)
        for ids, mask, seed in zip(call.input_ids.cpu(), call.mask.cpu(), seeds, strict=True)
    ]
    if is_shared:
        with closing(Seat(call.decoder, call.resources, scope, requests)) as seat:
            result = _run_shared(call, seat, needs_python)
    else:
        watcher = scope.observer and scope.observer.generating(
            call, requests, not processors and settings == Settings()
        )
        speculator = None if scope.observer else call.speculator  # `gs.verify` follows one token a step
        with closing(Loop(call.decoder, *call.resources, speculator=speculator)) as loop:
            for request in requests:
                loop.submit(request)
            _resume(call, requests)
            result = _run_alone(call, loop, requests, processors, watcher)
    if call.streamer is not None:
        call.streamer.end()
    return result


def _run_shared(call: Call, seat: Seat, needs_python: bool) -> Tensor:
    """The ops' stop flags end each row, and it leaves the batch. Other criteria are asked as the tokens come."""
    sequences: Any = call.input_ids
    columns: list[list[int]] = []
    finished = [False] * len(seat.requests)
    while not all(finished):
        seat.wait_for(len(columns) + 1 if needs_python or call.streamer is not None else FOREVER)
        rows = [(request, request.prompt_len + len(columns)) for request in seat.requests]
        padded = (done and call.pads_finished_rows for done in finished)
        columns.append([call.pad_id if pad else _token(*row) for row, pad in zip(rows, padded, strict=True)])
        if needs_python:
            sequences = torch.cat([sequences, torch.tensor(columns[-1:], device=sequences.device).T], dim=1)
            ended = call.criteria(sequences, None).bool().tolist()
        else:
            ended = [bool(request.finish) and len(request.tokens) == place + 1 for request, place in rows]
        finished = [before or now for before, now in zip(finished, ended, strict=True)]
        if call.streamer is not None:
            call.streamer.put(torch.tensor(columns[-1], device="cpu"))
    sequences = torch.cat([call.input_ids, torch.tensor(columns, device=sequences.device).T], dim=1)
    if not needs_python:
        call.criteria(sequences[:, :-1], None)  # only for stock's warning about passing the model's context
    result: Tensor = sequences
    return result


def _resume(call: Call, requests: Sequence[Request]) -> None:
    """Start each request after what the caller's cache holds."""
    if past := 0 if call.cache is None else call.cache.get_seq_length():
        pages = pages_in(call.cache, call.resources.kv_cache, call.mask[:, :past].cpu().numpy())
        for request, blocks, length in zip(requests, pages.writable([1] * len(requests)), pages.lengths, strict=True):
            request.blocks, request.computed = blocks, length


def _run_alone(
    call: Call, loop: Loop, requests: Sequence[Request], processors: LogitsProcessorList, watcher: Any
) -> Any:
    """On a loop of the call's own. Its criteria end the rows; as in stock, a finished row stays, and is fed padding."""
    config = call.config
    sequences: Any = call.input_ids
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    finished = torch.zeros(len(requests), dtype=torch.bool, device=sequences.device)
    inference_mode = torch.is_inference_mode_enabled()
    first = requests[0]  # only a call of one row has drafts
    while not finished.all():
        length, width = len(first.tokens), sequences.shape[1]
        loop.advance(partial(_process, processors, sequences, first, inference_mode) if processors else None)
        if watcher is not None:
            watcher.stepped(loop, finished.tolist())
        for request, is_finished in zip(requests, finished.tolist(), strict=True):
            if is_finished and call.pads_finished_rows:
                loop.replace_last_token(request, call.pad_id)
        # With drafts a step may give several tokens. `back` counts to each from the end of its row.
        for place, back in enumerate(range(length - len(first.tokens), 0)):
            if scores is not None or logits is not None:
                emitted = loop.emitted(slice(place, place + len(requests)))
                scores = None if scores is None else (*scores, emitted.scores)
                logits = None if logits is None else (*logits, emitted.logits)
            tokens = torch.tensor([_token(request, back) for request in requests], device="cpu")
            sequences = torch.cat([sequences, tokens[:, None].to(sequences.device)], dim=1)
            finished |= call.criteria(sequences, scores).bool()
            if back < -1 and finished.all():
                loop.rewrite(first, length + place, [first.tokens[back]])
                break
        if call.streamer is not None:
            call.streamer.put(tokens if call.speculator is None else sequences[:, width:].cpu())
    if watcher is not None:
        watcher.ended()
    if call.returns_cache:
        mask = np.pad(call.mask.cpu().numpy(), ((0, 0), (0, first.computed - first.prompt_len)), constant_values=True)
        pages = Pages(call.resources.kv_cache, mask, [request.blocks for request in requests])
        attach(call.cache, pages.marked([1] * len(requests)))
    if not config.return_dict_in_generate:
        return sequences
    cache: dict[str, Any] = {call.cache_name: call.cache} if call.cache_name else {}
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


def _token(request: Request, place: int) -> int:
    """The sampler gives a negative id where it had no token to pick."""
    if request.tokens[place] < 0:
        raise RuntimeError(
            "cannot sample: the scores hold inf or nan, or every token is ruled out; "
            "check the weights, the temperature and the logits processors"
        )
    return request.tokens[place]
