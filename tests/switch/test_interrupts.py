"""Ctrl-C at every point where Python could deliver it: as a function begins, and as a C function returns."""

import asyncio
import gc
import signal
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
from graphswitch.graphs import compiler
from graphswitch.graphs.interrupts import holding_ctrl_c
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
    return name.startswith(("graphswitch.core", "graphswitch.switch", "graphswitch.graphs.idle"))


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
    "scored": lambda model: model(torch.tensor([[*range(3, 36), last] for last in (5, 6)])),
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


def torch_state():
    return (
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._is_torch_function_enabled(),
        str(torch._C._dispatch_tls_local_include_set()),
        str(torch._C._dispatch_tls_local_exclude_set()),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch._C._dynamo.eval_frame.get_eval_frame_callback(),
        torch.get_num_threads(),
        signal.getsignal(signal.SIGINT),
        gs.current_mode(),
    )


def signalled(function, tried):
    """Send a real SIGINT at a place where a block is entered or left, and which is not among those tried."""
    place = None

    def profile(frame, event, arg):
        nonlocal place
        frames = [frame, frame.f_back]
        if place or event not in ("call", "c_return") or not any(f.f_code.co_name in BLOCK_ENDS for f in frames):
            return
        owner = frame.f_back
        while owner.f_code.co_name in BLOCK_ENDS or owner.f_globals["__name__"] == "contextlib":
            owner = owner.f_back
        here = event, frame.f_code, frame.f_lineno, owner.f_code, owner.f_lineno
        if owner.f_globals["__name__"].startswith("graphswitch") and here not in tried:
            tried.add(place := here)
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(profile)
        function()
    except KeyboardInterrupt as interruption:
        return interruption, place
    finally:
        sys.setprofile(None)
    assert place is None, "the interruption was lost"
    return None, None


BLOCK_ENDS = "__enter__", "__exit__"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(("Olmo", mode) for mode in ("eager", "replay")),
        ("Llama", "replay"),
        ("captured", "replay"),
    ],
)
def test_torch_is_as_it_was_while_the_traceback_lives_and_after(name, mode):
    def call():
        gs.free_memory()  # so that it is traced and captured again
        with gs.mode(mode) as scope:
            if name == "captured":
                results = [normed(ones) for _ in range(3)]
            else:
                results = [model.generate(ids, max_new_tokens=3, do_sample=False)]
        assert scope.report.captures or mode == "eager"
        return results[-1]

    model, ids, ones = (
        tiny.model(name.replace("captured", "Llama"), num_hidden_layers=1),
        torch.tensor([[5, 6]]),
        torch.ones(1, 8),
    )
    normed = gs.capture(lambda x: gs.ops.rms_norm(x, ones[0], 1e-6))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        expected, before, tried = call(), torch_state(), set()
        while (found := signalled(call, tried))[0]:
            assert torch_state() == before, found[1]
            found = found[1]
            gc.collect(1)
            assert torch_state() == before, found
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert len(tried) > (2 if mode == "eager" else 10) and torch.equal(call(), expected)


def test_ctrl_c_waits_for_the_compiler_and_what_it_compiled_is_kept(monkeypatch):
    def backend(*args):
        signal.raise_signal(signal.SIGINT)
        compiled.append(args[1])
        return args[1].forward

    monkeypatch.setattr(compiler, "backend", backend)
    compiled, double = [], compiler.Compiled(lambda x: x * 2, "double")
    earlier, before = signal.signal(signal.SIGINT, signal.default_int_handler), torch_state()
    with pytest.raises(KeyboardInterrupt):
        double(torch.ones(2))
    assert torch_state() == before and double(torch.ones(2)).tolist() == [2, 2] and len(compiled) == 1
    signal.signal(signal.SIGINT, earlier)


def test_a_second_ctrl_c_is_not_held():
    earlier, reached = signal.signal(signal.SIGINT, signal.default_int_handler), []
    with pytest.raises(KeyboardInterrupt), holding_ctrl_c(), holding_ctrl_c():
        for press in range(3):
            signal.raise_signal(signal.SIGINT)
            reached.append(press)
    assert reached == [0] and signal.signal(signal.SIGINT, earlier) is signal.default_int_handler
