"""The "Exact" promise: a request's bits depend on nothing but the request."""

import cores
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import graphswitch as gs
from graphswitch.core.core import EngineCore
from graphswitch.core.request import Request, Settings
from graphswitch.core.scheduler import SchedulerConfig
from graphswitch.eager.cpu import INSTRUCTION_SETS, forced_threads
from graphswitch.models import read_model
from graphswitch.models.forward import decoder

SAMPLED = Settings(max_new_tokens=4, temperature=0.8, top_p=0.9, repetition_penalty=1.2, frequency_penalty=0.1)


def run(model, rows, *, mode="eager", threads=1, block_size=32, chunk=512, poison=False):
    """The last row's tokens and logits."""
    decoder = read_model(model)
    cache = cores.cache_for(decoder, block_size)
    if poison:
        cache.pool.release(cache.pool.allocate(1000))
        with cache.locked() as layers:
            for keys, values in layers:
                keys.fill_(torch.nan), values.fill_(torch.nan)
    requests = [Request(list(row), SAMPLED, seed=7) for row in rows]
    with gs.mode(mode, strict=True) as scope, forced_threads(threads):
        logits = cores.run(decoder, requests, EngineCore(cache, SchedulerConfig(max_prefill_tokens=chunk)))[-1]
    assert cache.pool.in_use == 0
    assert (scope.report.captures > 0) == (mode == "replay")
    return requests[-1].tokens, logits


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("make", [tiny.llama, tiny.gpt2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_bits_do_not_depend_on_replay_batch_chunks_blocks_threads_or_stale_slots(isa, make, dtype, monkeypatch):
    monkeypatch.setenv("GRAPHSWITCH_CPU_ISA", isa)
    model = make(dtype)

    @settings(max_examples=16)
    @given(
        lengths=st.lists(st.sampled_from([1, 5, 8, 33, 126, 129, 290]), min_size=1, max_size=9),
        mode=st.sampled_from(["eager", "replay"]),
        threads=st.integers(1, 4),
        block_size=st.sampled_from([4, 7, 16, 48]),
        chunk=st.sampled_from([3, 17, 100, 2000]),
    )
    def check(lengths, **options):
        rows = tiny.rows_of(tiny.prompts(*lengths))
        (tokens, logits), (alone_tokens, alone_logits) = run(model, rows, poison=True, **options), run(model, rows[-1:])
        assert tokens == alone_tokens
        assert torch.equal(logits, alone_logits)

    check()
    assert gs.ops.linear.kernels[0].name == f"cpu/{isa}"


@pytest.mark.parametrize("make", [tiny.llama, tiny.gpt2])
def test_decoding_and_recomputing_give_the_same_bits(make):
    model = make(torch.bfloat16)
    tokens, logits = run(model, tiny.rows_of(tiny.prompts(127)))
    assert torch.equal(run(model, [tokens[:-1]])[1][0], logits[-1])


@pytest.mark.parametrize("name", ["Llama", "Mistral", "Gemma4", "Qwen3_5"])
def test_the_last_layer_runs_on_a_prompt_s_last_token_alone(name, monkeypatch):
    def run():
        rows.clear()
        return tiny.logits(model, tiny.prompts(50, 3), max_new_tokens=2), min(rows[: len(rows) // 2])

    changes = {"layer_types": ["linear_attention"] * 2 + ["full_attention"]} if name == "Qwen3_5" else {}
    model, rows, feed_forward = tiny.model(name, torch.bfloat16, **changes), [], decoder.feed_forward
    monkeypatch.setattr(decoder, "feed_forward", lambda x, *rest: rows.append(len(x)) or feed_forward(x, *rest))
    with gs.mode(prefix_cache=False):
        narrowed, fewest = run()
        monkeypatch.setattr(decoder.Forward, "_first_narrow_layer", lambda *_: None)
        whole, most = run()
    assert (fewest, most) == (2, 53)
    assert torch.equal(narrowed, whole)
