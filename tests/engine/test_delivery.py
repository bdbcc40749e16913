import multiprocessing
import os
import queue
import signal
from pathlib import Path

import pytest
import tiny

import graphswitch as gs


def produce(target, prompt, then="close"):
    engine = gs.Engine(tiny.llama(), tiny.tokenizer(), deliver_to=target)
    engine.generate([[prompt], [prompt] * 2], gs.SamplingParams(20))
    if then == "die":
        if os.fork() == 0:  # a grandchild that outlives the producer must not hide its death
            os.read(RELEASE[0], 1)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    engine.close()


RELEASE = os.pipe()


def started(*args):
    process = multiprocessing.get_context("fork").Process(target=produce, args=args)
    process.start()
    return process


def test_two_engines_never_mix_and_each_reader_learns_of_the_end(model):
    with gs.OutputQueue() as first, gs.OutputQueue() as second:
        with pytest.raises(queue.Empty):
            first.get(timeout=0)
        for process in (started(first, 5), started(second.address, 6)):
            process.join()
        for reader, prompt in ((first, 5), (second, 6)):
            pieces = list(reader)
            for id_ in range(2):
                expected = tiny.alone(model, [prompt] * (id_ + 1), gs.SamplingParams(20))
                own = [piece for piece in pieces if piece.request_id == id_]
                assert ("".join(own), own[-1].finish_reason) == (expected.text, "length")
                assert [token for piece in own for token in piece.token_ids] == expected.token_ids
            with pytest.raises(EOFError):
                reader.get()
    assert not Path(first.address).parent.exists()


def test_a_reader_gets_what_came_and_then_learns_of_the_producer_s_death():
    pieces = []
    with gs.OutputQueue() as reader:
        process = started(reader, 5, "die")
        with pytest.raises(ConnectionError, match="died"):
            pieces.extend(reader)
    os.write(RELEASE[1], b"x")
    process.join()
    assert len(pieces) == 40


def test_a_queue_takes_one_engine_and_hears_of_a_failure_to_load(model):
    with gs.OutputQueue() as reader:
        with pytest.raises(ValueError, match="cannot load"):
            gs.Engine("./no/such/model", deliver_to=reader)
        with pytest.raises(ConnectionError):
            reader.get()
        with pytest.raises(ValueError, match="OutputQueue for each engine"):
            gs.Engine(model, deliver_to=reader)


def test_an_engine_outlives_its_reader(model):
    with gs.OutputQueue() as reader:
        engine = gs.Engine(model, deliver_to=reader)
        engine.generate([[5]], gs.SamplingParams(1))
        assert reader.get().finish_reason == "length"
    with pytest.warns(RuntimeWarning, match="reader has gone"):
        assert len(engine.generate([[5]], gs.SamplingParams(9))[0].token_ids) == 9
