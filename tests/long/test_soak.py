"""Threads generate, stream, cancel and switch modes at random. Answers stay right and nothing grows."""

import asyncio
import copy
import faulthandler
import gc
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import cores
import memory
import pytest
import tiny
import torch

import graphswitch as gs

ROUNDS, WARM_UP_ROUNDS = 20, 4
EXACT = ["eager", "replay"]
NEW_TOKENS = 12
# Room for the recordings of buckets that are rare enough to be first met after the warm-up.
MAX_MEGABYTES, MAX_OBJECTS = 16, 10_000


class Abandoned(Exception):
    pass


class Traffic:
    """Each public method is one thing that a user does. It checks its answer, and says what it did."""

    def __init__(self):
        self.model, self.tokenizer = tiny.llama(), tiny.tokenizer()
        rows = [tiny.ids(150, seed=seed)[0][:length] for seed in range(3) for length in (1, 7, 33, 70, 150)]
        self.batches = [tiny.padded(rows[start::step]) for start, step in ((0, 15), (3, 15), (1, 7), (2, 5), (4, 2))]
        self.logits = [tiny.logits(self.model, batch, max_new_tokens=NEW_TOKENS) for batch in self.batches]
        settings = [
            gs.SamplingParams(40, repetition_penalty=0.6, logprobs=True),  # it repeats itself, so drafts are accepted
            gs.SamplingParams(20, 0.9, top_k=20, seed=1, stop=["e", "Z"], logprobs=True),
        ]
        self.requests = [(row, each, tiny.alone(self.model, row, each)) for row in rows for each in settings]
        # The first is small enough to preempt. Its modes all give the same bits; the second's give the same tokens.
        self.exact = self._engine(self.model, "eager", block_size=8, num_blocks=32, speculate="ngram")
        self.mixed = self._engine(self.model, "graph", max_batch_size=4, max_prefill_tokens=48)
        gs.warm_up(self.model, "graph", max_batch_size=1, max_length=20)

    def generate(self, rng):
        """It asks for tokens alone, so threads in one mode share their steps."""
        (batch, logits), mode = self._batch(rng), rng.choice([*tiny.SWITCHED, "stock"])

        @gs.inference(mode=mode, strict=True)
        def answer():
            return self.model.generate(**batch, max_new_tokens=NEW_TOKENS)

        with gs.mode(rng.choice(tiny.SWITCHED)) as scope:
            assert torch.equal(answer()[:, -NEW_TOKENS:], logits.argmax(-1))
        assert scope.report.accelerated == (mode != "stock")
        return f"generate in {mode}"

    def generate_logits(self, rng):
        batch, logits = self._batch(rng)
        assert torch.equal(tiny.logits(self.model, batch, rng.choice(EXACT), max_new_tokens=NEW_TOKENS), logits)
        return "generate with logits"

    def abandon_generate(self, rng):
        (batch, _), steps = self._batch(rng), rng.randrange(1, NEW_TOKENS)

        def criterion(input_ids, scores):
            if input_ids.shape[1] == batch["input_ids"].shape[1] + steps:
                raise Abandoned
            return torch.zeros(len(input_ids), dtype=torch.bool)

        with pytest.raises(Abandoned):
            mode = rng.choice(tiny.SWITCHED)
            tiny.generate(self.model, batch, mode, max_new_tokens=NEW_TOKENS, stopping_criteria=[criterion])
        return "generate abandoned"

    def decode_by_hand(self, rng):
        """A decorated generator, which is dropped while it holds a cache."""
        row, _, _ = self.requests[0]

        @gs.inference(mode=rng.choice(tiny.SWITCHED), strict=True)
        @torch.no_grad()
        def tokens():
            output = self.model(torch.tensor([row]))
            while True:
                yield (token := output.logits[:, -1:].argmax(-1)).item()
                output = self.model(token, past_key_values=tiny.cache_of(output))

        expected = self.logits[0][0, : rng.randint(1, NEW_TOKENS)].argmax(-1).tolist()
        assert [token for _, token in zip(expected, tokens(), strict=False)] == expected
        return "direct calls"

    def submit(self, rng):
        engine, requests = self._either(rng), rng.choices(self.requests, k=rng.randint(1, 6))
        jobs = [engine.submit(row, params) for row, params, _ in requests]
        time.sleep(rng.random() * 0.01)
        for job in (cancelled := rng.sample(jobs, rng.randint(0, min(2, len(jobs))))):
            job.cancel()
        for job, (_, _, expected) in zip(jobs, requests, strict=True):
            self._check(engine, job.result(), expected, job in cancelled)
        return "submit, cancelled" if any(job.result().finish_reason == "cancelled" for job in jobs) else "submit"

    def stream(self, rng):
        engine, (row, params, expected) = self._either(rng), rng.choice(self.requests)
        ending, stream = rng.choice(["read", "closed", "dropped"]), engine.stream(row, params)
        job, text = stream.job, "".join(stream) if ending == "read" else next(stream)
        if ending == "closed":
            stream.close()
        del stream
        assert text == expected.text if ending == "read" else expected.text.startswith(text)
        self._check(engine, job.result(), expected, ending != "read")
        return f"stream {ending}"

    def await_with_a_timeout(self, rng):
        engine, (row, params, expected) = self._either(rng), rng.choice(self.requests)
        job = engine.submit(row, params)

        async def wait():
            try:
                await asyncio.wait_for(job, rng.random() ** 3)
            except TimeoutError:
                return "task timed out"
            return "task"

        outcome = asyncio.run(wait())
        self._check(engine, job.result(), expected, outcome != "task")
        return outcome

    def switch_engines(self, rng):
        self.exact.mode, self.mixed.mode = rng.choice(EXACT), rng.choice(tiny.SWITCHED)
        return "engine.mode"

    def use_a_passing_model(self, rng):
        """Its cache, its recordings and its engine's thread must all go with it."""
        model, (batch, logits), mode = copy.deepcopy(self.model), self._batch(rng), rng.choice([*EXACT, "graph"])
        assert torch.equal(tiny.generate(model, batch, mode, max_new_tokens=3)[:, -3:], logits.argmax(-1)[:, :3])
        (row, params, expected), (other, _, _) = rng.choices(self.requests, k=2)
        with self._engine(model, mode) as engine:
            unfinished = engine.submit(other, gs.SamplingParams(1000))
            self._check(engine, engine.submit(row, params).result(), expected, False)
        assert unfinished.done()
        return "passing model"

    def _engine(self, model, mode, **options):
        return gs.Engine(model, self.tokenizer, mode=mode, strict=True, **options)

    def _either(self, rng):
        return rng.choice([self.exact, self.mixed])

    def _batch(self, rng):
        index = rng.randrange(len(self.batches))
        return self.batches[index], self.logits[index]

    def _check(self, engine, result, expected, was_cancelled):
        if was_cancelled and result.finish_reason == "cancelled":
            count = len(result.token_ids)
        else:
            count = len(expected.token_ids)
            assert (result.text, result.finish_reason) == (expected.text, expected.finish_reason)
        assert result.token_ids == expected.token_ids[:count]
        assert result.logprobs == pytest.approx(
            expected.logprobs[:count], rel=0, abs=0 if engine is self.exact else 1e-4
        )


ACTIONS = [action for name, action in vars(Traffic).items() if not name.startswith("_")]


def run_round(traffic, seconds, seed, threads=6):
    """On new threads, so that whatever is kept for a thread must be freed with it."""
    end = time.monotonic() + seconds

    def work(thread):
        rng, done = random.Random(f"{seed} {thread}"), Counter()
        while time.monotonic() < end:
            done[rng.choice(ACTIONS)(traffic, rng)] += 1
            assert gs.current_mode() is None
        return done

    faulthandler.dump_traceback_later(seconds + 300, exit=True, file=sys.__stderr__)  # a deadlock shows its stacks
    try:
        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(work, range(threads)), Counter())
    finally:
        faulthandler.cancel_dump_traceback_later()


def test_answers_stay_right_no_block_leaks_and_memory_is_flat(pytestconfig):
    seconds, seed = (pytestconfig.getoption(name) for name in ("seconds", "seed"))
    memory.keep_no_slack()
    traffic, done, sizes = Traffic(), Counter(), []
    pool = cores.shared(traffic.model).cache.pool
    print("\nround  actions  resident MB  allocated MB  Python objects")
    for round_ in range(ROUNDS):
        done += run_round(traffic, seconds / ROUNDS, (seed, round_))
        gc.collect()
        assert (pool.in_use, traffic.exact.stats[:3], traffic.mixed.stats[:3]) == (0, (0, 0, 0), (0, 0, 0))
        sizes.append((memory.resident_megabytes(), memory.allocated_megabytes(), len(gc.get_objects())))
        print("{:5} {:8,} {:12.1f} {:13.1f} {:15,}".format(round_ + 1, done.total(), *sizes[-1]))

    resident, allocated, objects = (
        last - first for first, last in zip(sizes[WARM_UP_ROUNDS - 1], sizes[-1], strict=True)
    )
    print(f"since the warm-up: {resident:+.1f} MB resident, {allocated:+.1f} MB allocated, {objects:+,} objects")
    print(*(f"{count:7,} {name}" for name, count in sorted(done.items())), sep="\n")
    for engine in (traffic.exact, traffic.mixed):
        print(engine.stats, repr(engine.report))
    assert max(resident, allocated) <= MAX_MEGABYTES and objects <= MAX_OBJECTS
    assert done["submit, cancelled"] and traffic.exact.stats.preemptions and traffic.exact.stats.reused_tokens
    assert traffic.exact.report.accepted and traffic.exact.report.captures
    assert {"inductor", "definition", gs.ops.rms_norm.kernels[0].name} == set(traffic.mixed.report.kernels["rms_norm"])
