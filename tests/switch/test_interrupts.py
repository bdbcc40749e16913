"""Ctrl-C at every point where Python could deliver it: as a function begins, and as a C function returns."""

import asyncio
import gc
import sys
import threading
from contextlib import suppress
from itertools import count

import cores
import pytest
import tiny
import torch
from transformers import GenerationMixin, LlamaForCausalLM, LlamaModel, PreTrainedModel

import graphswitch as gs
from graphswitch.switch import patches


def interrupted(function, point, is_watched):
    """The interruption, or None if the function has fewer points. It keeps its frames alive, as a REPL's does."""
    points = count()

    def profile(frame, event, arg):
        if event in ("call", "c_return") and is_watched(frame.f_globals.get("__name__", "")) and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        function()
    except KeyboardInterrupt as interruption:
        return interruption
    finally:
        sys.setprofile(None)
    return next(points) > point or None


def block():
    with gs.mode("replay"), gs.mode(), gs.swap("tiny"):
        pass


def enabled():
    try:
        gs.enable("eager"), gs.enable("replay"), gs.disable()
    except KeyboardInterrupt:
        if gs.current_mode() is not None:  # it is wholly on, so the user turns it off
            gs.disable()
        raise


@gs.inference
def generator():
    yield


@gs.inference
async def coroutine():
    await asyncio.sleep(0)


def drive(body):
    with suppress(StopIteration):
        try:
            while True:
                body.send(None)
        finally:
            body.close()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine .* never awaited")
@pytest.mark.parametrize(
    "function",
    [block, enabled, gs.inference(lambda: None), lambda: drive(generator()), lambda: drive(coroutine())],
    ids=["block", "enable", "function", "generator", "coroutine"],
)
def test_while_a_scope_opens_or_closes_it_leaves_the_classes_as_they_were_and_no_mode(function, monkeypatch):
    owners = GenerationMixin, PreTrainedModel, LlamaModel, LlamaForCausalLM
    monkeypatch.setattr(patches, "_model_classes", lambda: owners[1:])  # each further class only repeats their points
    before = [dict(vars(owner)) for owner in owners]
    for point in count():
        if not (_ := interrupted(function, point, lambda name: name.startswith(("graphswitch", "contextlib")))):
            break
        assert [dict(vars(owner)) for owner in owners] == before, point
        assert gs.current_mode() is None, point
    assert point > 50


def in_the_middle(name):
    return name.startswith(
        ("graphswitch.engine", "graphswitch.adapter", "graphswitch.switch", "graphswitch.graphs.idle")
    )


def resumed(model):
    inputs = tiny.prompts(35)
    cache = model(inputs["input_ids"][:, :33], use_cache=True).past_key_values
    return model.generate(**inputs, past_key_values=cache, max_new_tokens=2)


CALLS = {
    "plain": lambda model: model.generate(**tiny.prompts(40, 40), max_new_tokens=3),
    "processed": lambda model: model.generate(
        **tiny.prompts(33),
        max_new_tokens=2,
        logits_processor=[lambda ids, scores: scores],
        return_dict_in_generate=True,
    ),
    "drafts": lambda model: model.generate(torch.tensor([[5, 6] * 4]), max_new_tokens=4, assistant_model=model),
    "direct": lambda model: model(**tiny.prompts(33, 4)),
    "resumed": resumed,
}


@pytest.mark.parametrize("name", CALLS)
def test_within_a_call_it_ends_that_call_alone_and_gives_back_what_it_took(name, share, monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)  # pytest's would keep the frames, and so the cache

    def neighbour():
        def wait(ids, scores):
            has_begun.set()
            return torch.tensor([is_over.is_set()])

        while not is_over.is_set():
            answers.append(
                tiny.generate(model, tiny.prompts(40), "replay", max_new_tokens=40, stopping_criteria=[wait])
            )

    model, answers, has_begun, is_over = tiny.llama(num_hidden_layers=1), [], threading.Event(), threading.Event()
    call = gs.inference(mode="replay", strict=True)(torch.no_grad()(lambda: CALLS[name](model)))
    expected = tiny.generate(model, tiny.prompts(40), max_new_tokens=40)
    call(), call()
    (thread := threading.Thread(target=neighbour)).start()
    try:
        assert has_begun.wait(60)
        for point in count(0, 1 if share(5) == 5 else 7):
            if not interrupted(call, point, in_the_middle):
                break
            assert gs.current_mode() is None
    finally:
        is_over.set()
        thread.join(60)
    assert point > 200 and not thread.is_alive()
    assert answers and all(torch.equal(answer, expected[:, : answer.shape[1]]) for answer in answers)
    gc.collect()
    shared = cores.shared(model)
    assert (shared.cache.pool.in_use, shared.scheduler.requests, shared.clients) == (0, {}, {})
    assert torch.equal(tiny.generate(model, tiny.prompts(40), max_new_tokens=40), expected)
