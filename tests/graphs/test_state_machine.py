"""Modes, batches, lengths and models change at random, and the promises hold after every change."""

import cores
import tiny
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

MODELS = st.sampled_from(["llama", "other llama", "bf16 llama", "gpt2"])
LENGTHS = st.lists(st.sampled_from([1, 2, 7, 31, 124, 140]), min_size=1, max_size=7)
SAMPLING = st.fixed_dictionaries(
    {"do_sample": st.just(True)},
    optional={
        "temperature": st.sampled_from([0.3, 1.5]),
        "top_k": st.sampled_from([0, 5]),
        "top_p": st.just(0.8),
        "repetition_penalty": st.just(1.3),
        "no_repeat_ngram_size": st.just(2),  # a processor, which splits the step
        "eos_token_id": st.just(list(range(3, 20))),  # so that rows leave the batch
    },
)


class Switching(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.models = {
            "llama": tiny.llama(),
            "other llama": tiny.llama(seed=1),
            "bf16 llama": tiny.llama(torch.bfloat16),
            "gpt2": tiny.gpt2(),
        }

    @rule(name=MODELS, lengths=LENGTHS, options=SAMPLING | st.just({}), seed=st.integers(0, 9), whole=st.booleans())
    def replay_gives_eagers_bits(self, name, lengths, options, seed, whole):
        def run(mode):
            torch.manual_seed(seed)
            inputs = tiny.prompts(*lengths, seed=seed)
            return (tiny.logits if whole else tiny.generate)(self.models[name], inputs, mode, **options)

        assert torch.equal(run("replay"), run("eager"))

    @rule(name=MODELS, lengths=LENGTHS, seed=st.integers(0, 9))
    def graph_is_within_tolerance(self, name, lengths, seed):
        model, inputs = self.models[name], tiny.prompts(*lengths, seed=seed)
        eager = tiny.logits(model, inputs, "eager")
        graph = tiny.logits(model, inputs, "graph", **tiny.forcing(eager.argmax(-1)))
        # Sums in another order may move a rounded activation by a step, or float32 by a few.
        steps = 4 if model.dtype == torch.bfloat16 else 64
        assert (graph - eager).abs().max() <= steps * torch.finfo(model.dtype).eps * eager.abs().max()

    @rule(name=MODELS, index=st.integers(0, 20), in_place=st.booleans())
    def change_a_weight(self, name, index, in_place):
        weight = list(self.models[name].parameters())[index]
        weight.data = weight.data.neg_() if in_place else -weight.data

    @rule(name=MODELS)
    def grow_the_cache(self, name):
        pool = cores.shared(self.models[name]).cache.pool
        pool.release(pool.allocate(min(max(pool.capacity, 128) + 1, 2000)))


def test_the_promises_hold_after_every_change(share):
    run_state_machine_as_test(Switching, settings=settings(max_examples=share(15), stateful_step_count=25))
