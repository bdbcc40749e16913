"""What a step costs on a GPU, in launches, transfers and waits. The launches are counted, and not run."""

import math
from itertools import pairwise

import cores
import pytest
import tiny
import torch
import transformers as hf
from emulation import dry_run

import graphswitch as gs
from graphswitch import ops
from graphswitch.core.model_runner import ModelRunner
from graphswitch.eager.cuda.plans import Launchable
from graphswitch.models.inspection import registry

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is set to compile for the GPU")

HIDDEN, MLP, KEYS, VOCAB = 2048, 8192, 512, 128_256


@pytest.fixture
def gpu(monkeypatch):
    return dry_run.install(monkeypatch)


def llama_1b():
    """Its weights are never written, so they take no memory."""
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
    config = hf.LlamaConfig(vocab_size=VOCAB, hidden_size=HIDDEN, intermediate_size=MLP, num_hidden_layers=16, **heads)
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model


def steps_in(events):
    """The events between each two waits."""
    waits = [index for index, event in enumerate(events) if event == "sync"]
    return [events[start + 1 : end] for start, end in pairwise(waits)]


def launches_in(events):
    return [event for event in events if isinstance(event, tuple)]


@pytest.mark.parametrize("mode", ["auto", "replay", "graph"])
def test_a_decode_step_of_a_1b_llama_is_a_replay_of_at_most_143_launches_with_one_upload_and_one_wait(gpu, mode):
    options = {"max_new_tokens": 45, "do_sample": True, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
    with gs.mode(mode, strict=True, prefix_cache=False) as scope:
        tokens = llama_1b().generate(**tiny.prompts(20), **options)
    assert tokens[0, 20:].tolist() == [dry_run.TOKEN] * 45
    _, first, *steady, last = steps_in(["sync", *gpu.events])
    assert (len(steady), last) == (42, [])  # so each step was launched before the host waited for the one before it
    assert [name for name, _ in launches_in(first)].count("update_state") == 2
    assert max(len(launches_in(step)) for step in steady) <= 143
    assert sum(graph.replays for graph in gpu.graphs) >= 40 and scope.report.compiles == 0
    assert [step.count("upload") for step in steady].count(1) == 1  # for its second block
    assert all(step.count("upload") <= 1 for step in steady)
    whole_rows = [name for name, grid in launches_in(steady[0]) if grid and math.prod(grid) < 32]
    assert not {"divide_logits", "gather_candidates", "truncate_scores", "_matmul", "_gated_matmul"} & {*whole_rows}


def test_in_eager_no_launcher_runs_after_the_first_steps(gpu, monkeypatch):
    model, launched, launch = llama_1b(), [], Launchable.__getitem__
    tiny.generate(model, tiny.prompts(20), "eager", max_new_tokens=4)
    tiny.generate(model, tiny.prompts(20), "eager", max_new_tokens=4)
    monkeypatch.setattr(Launchable, "__getitem__", lambda *args: (launched.append(1), launch(*args))[1])
    tiny.generate(model, tiny.prompts(20), "eager", max_new_tokens=4)
    assert len(launched) <= 3 * 16  # in each layer of the prompt, three launchers also call torch


def test_a_later_prompt_in_auto_is_one_replay_and_does_not_read_the_model_again(gpu, monkeypatch):
    model = llama_1b()
    for _ in range(4):
        tiny.generate(model, tiny.prompts(512), "auto", max_new_tokens=1)
    monkeypatch.setattr(registry, "described", lambda *_: pytest.fail("the model was read again"))
    gpu.events.clear()
    tiny.generate(model, tiny.prompts(512), "auto", max_new_tokens=1)
    assert sum(graph.replays for graph in gpu.graphs) == 1
    assert len(launches_in(gpu.events)) <= 256


def test_the_checksums_of_a_model_are_one_launch(gpu):
    from graphswitch.eager.triton.checksum import checksums

    assert len(checksums(list(llama_1b().parameters()))) == 146
    assert len(launches_in(gpu.events)) == 1


@pytest.mark.parametrize("tokens", [1, 16, 512])
def test_a_quantised_matmul_rounds_its_input_once(gpu, tokens):
    with gs.mode("eager", strict=True):
        ops.quantised_linear(empty(tokens, HIDDEN), [quantised(outputs, HIDDEN, 4) for outputs in (HIDDEN, KEYS, KEYS)])
    assert [name for name, _ in gpu.events].count("_round_groups") == 1
    assert len(gpu.events) <= 3


def test_a_busy_batch_has_one_upload_a_step(gpu):
    with gs.Engine(tiny.llama(torch.bfloat16), mode="eager", strict=True) as engine:
        engine.generate(tiny.ids(*range(3, 67)), [gs.SamplingParams(40 + row % 2) for row in range(64)])
    assert max(step.count("upload") for step in steps_in(gpu.events)) == 1


@pytest.mark.parametrize("mode", ["eager", "replay"])
def test_a_prompt_of_8192_tokens_is_one_step(gpu, mode):
    model = tiny.llama(torch.bfloat16, max_position_embeddings=16_384)
    tiny.generate(model, tiny.prompts(8192), mode, max_new_tokens=1)
    assert cores.shared(model).scheduler.counts["steps"] == 1


def test_an_engine_captures_at_its_start_and_then_replays_every_step_of_a_mixed_load(gpu, monkeypatch):
    model = tiny.llama(torch.bfloat16, num_hidden_layers=1, max_position_embeddings=20_000)
    with gs.Engine(model, mode="replay", strict=True, num_blocks=4096) as engine:
        monkeypatch.setattr(ModelRunner, "run", lambda *_: pytest.fail("a step ran op by op"))
        captured, lengths = len(gpu.graphs), [17_000, *range(1, 3000, 41), 9000]
        each = [gs.SamplingParams(2 + row % 19, temperature=row % 2, top_k=row % 3) for row in range(len(lengths))]
        results = engine.generate(tiny.ids(*lengths), each)
        assert [result.token_ids for result in results] == [[dry_run.TOKEN] * its.max_new_tokens for its in each]
        assert (engine.report.captures, len(gpu.graphs)) == (captured, captured)
        assert sum(graph.replays for graph in gpu.graphs) >= engine.stats.steps > 20


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def quantised(outputs, inputs, bits):
    tiles = outputs // 16, inputs // 32
    return ops.Quantised(empty(*tiles, bits, 64, dtype=torch.uint8), empty(*tiles, 16, dtype=torch.half), outputs)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("inputs", "widths"),
    [(HIDDEN, [KEYS]), (HIDDEN, [HIDDEN, KEYS, KEYS]), (HIDDEN, [HIDDEN]), (HIDDEN, [MLP, MLP]), (MLP, [HIDDEN])],
)
def test_a_product_of_one_token_has_128_programs_or_more(gpu, bits, inputs, widths):
    for invariant in (False, True):
        with gs.mode("eager", strict=True, invariant=invariant):
            ops.quantised_linear(empty(1, inputs), [quantised(outputs, inputs, bits) for outputs in widths])
            ops.linear(empty(1, inputs), [ops.Dense(empty(outputs, inputs)) for outputs in widths])
    programs = [math.prod(grid) for name, grid in gpu.events if name not in ("_round_groups", "_add_parts")]
    assert (len(programs), [name for name, _ in gpu.events].count("_by_quads")) == (4, 2)
    assert min(programs) >= 128


def test_attentions_scratch_does_not_grow_with_the_table(gpu):
    cache, where = (empty(1, 8, 64, 32), empty(1, 8, 32, 64)), (torch.arange(65), torch.ones(64, dtype=torch.int64))
    for width in (128, 4096):
        with gs.mode("eager", strict=True):
            ops.paged_attention(empty(64, 32, 64), *cache, torch.zeros(64, width, dtype=torch.int64), *where, 1.0)
    assert [grid for name, grid in gpu.events if name == "_by_spans"] == [(64, 8, 32)] * 2  # each has a place in it
