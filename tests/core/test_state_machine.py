"""The scheduler, the pools and the prefix cache, with no model. A slot holds a note of what was computed into it."""

from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from graphswitch.core.kv.block_outputs import BlockOutputs
from graphswitch.core.kv.block_pool import BlockPool
from graphswitch.core.kv.kv_cache import KVCache, Query
from graphswitch.core.kv.state_pool import StatePool
from graphswitch.core.kv.window_pool import WindowPool
from graphswitch.core.request import PromptHidden, Request, RequestOptions, Settings
from graphswitch.core.scheduler import Scheduler, SchedulerConfig
from graphswitch.models.protocol import ModelSpec
from graphswitch.switch.scopes import new_scope

BLOCK, BLOCKS, WINDOW, PLACES, CHUNK = 2, 16, 3, 3, 6
OPENINGS = [[1] * 14, [1] * 6 + [2] * 8, [3] * 14]  # so that prompts often begin alike


def no_storage(*_):
    pass


class Cache:
    block_size, device = BLOCK, torch.device("cpu")
    locked = nullcontext
    prepare, forget_prefixes = KVCache.prepare, KVCache.forget_prefixes

    def __init__(self, kind):
        self.windows = WindowPool(no_storage, 1, BLOCKS, no_storage, WINDOW, BLOCK) if kind == "windows" else None
        self.states = StatePool(no_storage) if kind == "states" else None
        self.pool = self.windows or BlockPool(no_storage, 1, BLOCKS)
        self.pool.soft_limit = BLOCKS
        self.hidden, self.logprobs, self.logits = BlockOutputs(), BlockOutputs(), BlockOutputs()
        self.hidden.limit = 10 * BLOCK * torch.int64.itemsize  # fewer blocks than the pool has


class Weights:
    structure, weight_bytes, spec = b"", 0, ModelSpec(torch.device("cpu"), torch.float32, vocab=4, layers=())
    version = 0

    def values(self):
        return bytes([self.version])

    marks = values


class Machine(RuleBasedStateMachine):
    def __init__(self, kind, seen):
        super().__init__()
        self.cache, self.weights, self.scope, self.seen = Cache(kind), Weights(), new_scope("eager", True, False), seen
        self.scheduler = Scheduler(self.cache, SchedulerConfig(PLACES, CHUNK))
        self.slots, self.window_slots, self.state_slots = {}, {}, {}

    def note(self, request, length):
        return self.weights.version, request.options.salt, request.tokens[:length]

    @rule(
        opening=st.sampled_from(OPENINGS),
        length=st.integers(1, 14),
        new_tokens=st.integers(1, 10),
        salt=st.sampled_from(["", "", "other", None]),
        caller=st.integers(0, 2),
        is_scored=st.booleans(),
    )
    def add(self, opening, length, new_tokens, salt, caller, is_scored):
        request = Request(opening[:length], Settings(new_tokens), options=RequestOptions(salt=salt, caller=caller))
        request.collected.prompt_hidden = PromptHidden(length) if is_scored else None
        self.scheduler.prefixes.enrol([request.bind(self.weights, self.scope)], None)
        self.scheduler.add(request)

    @precondition(lambda self: self.scheduler.requests)
    @rule(count=st.integers(1, 4))
    def steps(self, count):
        for _ in range(count):
            self.step()

    def step(self):
        plan = self.scheduler.schedule()
        assert bool(plan) == bool(self.scheduler.requests)
        assert sum(count for request, count in plan.items() if not request.is_decoding) <= CHUNK
        self.cache.prepare([Query(request.kv, count) for request, count in plan.items()])
        for request, count in plan.items():
            self.compute(request, count)
        for request in plan:
            self.scheduler.prefixes.publish(request)
            if len(request.output) == request.settings.max_new_tokens:
                self.scheduler.remove(request)

    def compute(self, request, count):
        """Read what a real step would, which must be this request's own, and write what it would."""
        start, end, windows = request.kv.computed, request.kv.computed + count, self.cache.windows
        assert 0 < count <= request.pending
        for at in range(end):
            block, note = request.kv.blocks[at // BLOCK], self.note(request, at + 1)
            places = [(self.slots, block)]
            if windows is not None and at > start - WINDOW:
                places.append((self.window_slots, windows.window_of(block)))
            for slots, index in places:
                if at >= start:
                    slots[index, at % BLOCK] = note
                assert index >= 0 and slots[index, at % BLOCK] == note
        if self.cache.states is not None:
            assert start == 0 or self.state_slots[request.kv.states[start].index] == self.note(request, start)
            self.state_slots[request.kv.states[end].index] = self.note(request, end)
        if request.is_scoring_prompt:
            hidden = torch.tensor([[hash(repr(self.note(request, at + 1)))] for at in range(end)])
            request.collected.prompt_hidden.write(start, hidden[start:])
            assert torch.equal(request.collected.prompt_hidden.states[:end], hidden[: request.prompt_len])
        request.kv.computed = end
        if not request.pending:
            request.tokens.append(1)

    @precondition(lambda self: self.scheduler.requests)
    @rule(choice=st.integers(0, 9))
    def cancel(self, choice):
        requests = list(self.scheduler.requests)
        self.scheduler.remove(requests[choice % len(requests)])

    @precondition(lambda self: not self.scheduler.requests)
    @rule()
    def change_weights(self):
        self.weights.version += 1

    @rule()
    def repair(self):
        self.scheduler.repair()

    @rule(capacity=st.integers(0, BLOCKS))
    def shrink(self, capacity):
        def copier(slots):
            def copy(pairs):
                slots.update({(to, at): slots.get((source, at)) for source, to in pairs for at in range(BLOCK)})

            return copy

        self.cache.pool.shrink_to(capacity, copier(self.slots))
        if self.cache.windows is not None:
            self.cache.windows.shrink_windows_to(capacity, copier(self.window_slots))
        if self.cache.states is not None:
            states = self.state_slots
            self.cache.states.shrink_to(capacity, lambda pairs: states.update({to: states[at] for at, to in pairs}))

    @invariant()
    def every_request_is_in_one_queue_and_every_block_is_counted(self):
        scheduler = self.scheduler
        assert Counter([*scheduler.running, *scheduler.waiting]) == Counter(list(scheduler.requests))
        assert len(scheduler.running) <= PLACES and not any(request.kv.blocks for request in scheduler.waiting)
        assert self.cache.pool.in_use == len({block for request in scheduler.running for block in request.kv.blocks})

    def teardown(self):
        for _ in range(1000):
            if self.scheduler.requests:
                self.step()
        assert (self.scheduler.requests, self.cache.pool.in_use) == ({}, 0)
        self.seen.update(self.scheduler.counts)


@pytest.mark.parametrize("kind", ["plain", "windows", "states"])
def test_every_request_ends_having_read_only_its_own_tokens(kind, share):
    seen = Counter()
    run_state_machine_as_test(lambda: Machine(kind, seen), settings=settings(max_examples=share(500)))
    assert seen["preemptions"] > 0 and seen["reused_tokens"] > 0
