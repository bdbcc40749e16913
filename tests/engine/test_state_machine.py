"""Any order of submit, step, cancel and switch mode, over a pool that is too small."""

from collections import Counter
from functools import cache

import pytest
import tiny
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import graphswitch as gs
from graphswitch.engine.config import ModeConfig

MODEL, DRAFTER = tiny.llama(torch.bfloat16), tiny.llama(torch.float16)
STEMS = [(5, 6, 7) * 6, tuple(tiny.ids(18)[0])]
PARAMS = st.builds(
    gs.SamplingParams,
    max_new_tokens=st.sampled_from([14, 9, 1]),
    temperature=st.sampled_from([0, 0.3]),
    seed=st.integers(0, 1),
    repetition_penalty=st.sampled_from([1, 0.7]),
    stop=st.sampled_from([(), ("e", "Z")]),
    stop_token_ids=st.sampled_from([(), (10, 20, 30)]),
    logprobs=st.just(2),
    hidden_states=st.booleans(),
)
alone = cache(lambda prompt, params: tiny.alone(MODEL, list(prompt), params))


def stepped_by_hand(**options):
    engine = gs.Engine(MODEL, tiny.tokenizer(), block_size=4, num_blocks=9, **options)
    client = engine._frontend.backend.client
    engine._frontend.backend.submit = lambda states, models: client.add(
        states, models, engine._frontend.backend.mode_config
    )
    return engine, client


@pytest.mark.parametrize("modes", [("eager", "replay"), ("graph", "eager", "reference")])
def test_blocks_are_conserved_every_request_ends_and_each_gets_its_own_bits(modes):
    seen = Counter()

    class Machine(RuleBasedStateMachine):
        engine = None

        @initialize(
            max_batch_size=st.sampled_from([5, 2]),
            max_prefill_tokens=st.sampled_from([3, 64]),
            prefix_cache=st.booleans(),
            speculate=st.sampled_from([None, "ngram", DRAFTER]),
        )
        def start(self, **options):
            self.engine, self.client = stepped_by_hand(**options)
            self.jobs, self.mode, self.most = [], ModeConfig(modes[0], strict=True), options["max_batch_size"]

        @rule(stem=st.sampled_from(STEMS), length=st.integers(1, 18), params=PARAMS)
        def submit(self, stem, length, params):
            with gs.mode(self.mode.mode, strict=True):
                self.jobs.append((self.engine.submit(stem[:length], params), stem[:length], params))

        @rule(count=st.integers(1, 4))
        def step(self, count):
            for _ in range(count):
                if self.client.states:
                    self.client.step(self.mode)

        @rule(id_=st.integers(0, 12))
        def cancel(self, id_):
            self.client.cancel(id_)

        @rule(mode=st.sampled_from(modes))
        def switch(self, mode):
            self.mode = ModeConfig(mode, strict=True)

        @invariant()
        def blocks_are_conserved(self):
            held = {block for state in self.client.states.values() for block in state.request.kv.blocks}
            assert self.engine.stats.blocks_in_use == len(held)
            assert held <= set(range(9))
            assert self.engine.stats.running <= self.most

        def teardown(self):
            if self.engine is None:
                return
            self.step(25 * len(self.jobs))
            assert self.engine.stats[:3] == (0, 0, 0)
            seen.update(self.engine.stats._asdict(), accepted=self.engine.report.accepted)
            seen["captures"] += self.engine.report.captures
            for job, prompt, params in self.jobs:
                result, expected = job.result(0), alone(prompt, params)
                seen[result.finish_reason] += 1
                if "graph" in modes:
                    continue
                count = len(result.token_ids)
                assert result == expected or result.finish_reason == "cancelled"
                assert (result.token_ids, result.top_logprobs) == (
                    expected.token_ids[:count],
                    expected.top_logprobs[:count],
                )
                if result.hidden_states is not None:
                    assert torch.equal(result.hidden_states, expected.hidden_states[: len(result.hidden_states)])

    examples = 20 if "graph" in modes else 100
    run_state_machine_as_test(Machine, settings=settings(max_examples=examples, stateful_step_count=30))
    wanted = "preemptions", "reused_tokens", "accepted", "captures", "cancelled", "stop"
    assert [name for name in wanted if not seen[name]] == []


def test_a_prompt_cancelled_after_its_first_chunk_shares_no_unwritten_block():
    (engine, client), params = stepped_by_hand(max_prefill_tokens=6), gs.SamplingParams(4, logprobs=True)
    engine.submit(STEMS[1], params)
    client.step(ModeConfig("eager"))
    client.cancel(0)
    job = engine.submit(STEMS[1], params)
    while client.states:
        client.step(ModeConfig("eager"))
    assert (job.result(), engine.stats.reused_tokens) == (alone(STEMS[1], params), 4)
