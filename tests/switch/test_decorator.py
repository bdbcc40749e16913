import asyncio
import functools
import gc
import inspect
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import graphswitch as gs


def echo(mode, log):
    @gs.inference(mode=mode)
    def body():
        try:
            received = yield gs.current_mode()
            try:
                yield received, gs.current_mode()
            except KeyError:
                yield "caught", gs.current_mode()
        finally:
            log.append(gs.current_mode())

    return body()


def test_functions_and_methods_keep_their_identity():
    class Bot:
        @gs.inference
        def method(self, prompt: str = "hi"):
            """Says."""
            return prompt, gs.current_mode()

        @gs.inference(mode="reference")
        @staticmethod
        def static():
            return gs.current_mode()

    assert Bot().method() == ("hi", "auto")
    assert Bot().static() == "reference"
    assert (Bot.method.__name__, Bot.method.__doc__) == ("method", "Says.")
    assert list(inspect.signature(Bot.method).parameters) == ["self", "prompt"]


def test_the_variable_is_read_at_each_call(monkeypatch):
    function = gs.inference(gs.current_mode)
    assert function() == "auto"
    monkeypatch.setenv("DYNAMIC_INFERENCE_MODE", "reference")
    assert function() == "reference"


def test_interleaved_generators_each_see_their_own_mode():
    log = []
    a, b = echo("eager", log), echo("reference", log)
    assert (next(a), next(b), gs.current_mode()) == ("eager", "reference", None)
    assert (b.send(1), a.send(2)) == ((1, "reference"), (2, "eager"))
    assert a.throw(KeyError()) == ("caught", "eager")
    assert gs.current_mode() is None
    b.close()
    assert next(a, "done") == "done"
    assert log == ["reference", "eager"]


def test_a_generator_may_be_finished_by_another_thread_or_abandoned():
    log = []
    moved, abandoned = echo("eager", log), echo("reference", log)
    next(moved), next(abandoned)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(list, moved).result() == [(None, "eager")]
        assert pool.submit(gs.current_mode).result() is None
    del abandoned
    gc.collect()
    assert log == ["eager", "reference"]


def test_a_with_block_inside_a_generator_pauses_with_it():
    @gs.inference(mode="eager")
    def body():
        with gs.mode("reference"):
            yield gs.current_mode()
            yield gs.current_mode()
        return gs.current_mode()

    assert inspect.isgeneratorfunction(body)
    running = body()
    assert [next(running), gs.current_mode(), next(running)] == ["reference", None, "reference"]
    with pytest.raises(StopIteration, match="eager"):
        next(running)


def test_a_generator_behind_another_decorator_still_runs_in_the_scope():
    def body():
        yield gs.current_mode()

    wrapped = gs.inference(mode="reference")(functools.wraps(body)(lambda: body()))
    assert list(wrapped()) == ["reference"]


def test_interleaved_coroutines_each_see_their_own_mode_even_when_cancelled():
    log = []

    async def body(pause):
        try:
            first = gs.current_mode()
            await asyncio.sleep(pause)
            return first, gs.current_mode()
        finally:
            log.append(gs.current_mode())

    eager, reference = gs.inference(mode="eager")(body), gs.inference(mode="reference")(body)
    assert inspect.iscoroutinefunction(eager)

    async def main():
        stuck = asyncio.create_task(reference(60))
        assert await asyncio.gather(eager(0), reference(0)) == [("eager", "eager"), ("reference", "reference")]
        assert gs.current_mode() is None
        stuck.cancel()
        await asyncio.wait([stuck])

    asyncio.run(main())
    assert log == ["eager", "reference", "reference"]


def test_coroutines_driven_by_hand_do_not_leak_their_mode():
    @gs.inference(mode="reference")
    async def body():
        await asyncio.sleep(0)

    running = body()
    running.send(None)
    assert gs.current_mode() is None
    running.close()


def test_interleaved_coroutines_see_their_own_mode_through_send_throw_and_close():
    log = []

    @types.coroutine
    def pause(value):
        return (yield value)

    async def body():
        try:
            received = await pause(gs.current_mode())
            try:
                await pause((received, gs.current_mode()))
            except KeyError:
                await pause(("caught", gs.current_mode()))
        finally:
            log.append(gs.current_mode())

    a, b = gs.inference(mode="eager")(body)(), gs.inference(mode="graph")(body)()
    assert (a.send(None), b.send(None), gs.current_mode()) == ("eager", "graph", None)
    assert (b.send(1), a.send(2), gs.current_mode()) == ((1, "graph"), (2, "eager"), None)
    assert (a.throw(KeyError()), gs.current_mode()) == (("caught", "eager"), None)
    b.close(), a.close()
    assert log == ["graph", "eager"]


def test_async_generators_see_their_mode_through_asend_athrow_and_shutdown():
    log, kept = [], []

    @gs.inference(mode="reference")
    async def body():
        try:
            received = yield gs.current_mode()
            await asyncio.sleep(0)
            try:
                yield received
            except KeyError:
                yield gs.current_mode()
        finally:
            await asyncio.sleep(0)
            log.append(gs.current_mode())

    async def main():
        running = body()
        assert [await anext(running), gs.current_mode(), await running.asend(5)] == ["reference", None, 5]
        assert await running.athrow(KeyError()) == "reference"
        await running.aclose()
        assert [item async for item in body()] == ["reference", None]
        kept.append(body())
        await anext(kept[0])

    assert inspect.isasyncgenfunction(body)
    asyncio.run(main())
    assert log == ["reference"] * 3


def test_a_task_that_outlives_its_scope_leaves_it():
    async def later():
        first = gs.current_mode()
        await asyncio.sleep(0)
        return first, gs.current_mode()

    async def main():
        with gs.mode():
            task = asyncio.create_task(later())
            await asyncio.sleep(0)
        return await task

    assert asyncio.run(main()) == ("auto", None)
