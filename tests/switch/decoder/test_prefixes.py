"""Under the decorator, what one call or row has computed serves the next."""

import cores
import pytest
import tiny
import torch
import transformers as hf

import graphswitch as gs
from graphswitch.core.kv import prefix_cache
from graphswitch.core.model_runner import ModelRunner
from graphswitch.models import weights


def run(model, rows, mode="eager", scope_options=(), **options):
    with gs.mode(**dict(scope_options)) as scope:
        return tiny.logits(model, tiny.padded(rows), mode, **options), scope.report.reused_tokens


def cold(model, rows, mode="eager", **options):
    logits, reused = run(model, rows, mode, {"prefix_cache": False}, **options)
    assert reused == 0
    return logits


@pytest.mark.parametrize("mode", ["eager", "replay", "graph"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_second_call_reuses_whole_blocks_and_has_a_cold_call_s_bits(mode, dtype):
    model, (document, first, second) = tiny.llama(dtype), tiny.ids(100, 9, 30)
    assert run(model, [document + first], mode)[1] == 0
    rows = [document + second, document[:64], second]
    logits, reused = run(model, rows, mode)
    assert reused == 96 + 32
    assert torch.equal(logits, cold(model, rows, mode))


@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 4}, {"no_repeat_ngram_size": 3}], ids=str)
def test_a_chat_s_next_turn_reuses_the_last_answer(model, options):
    streamer = hf.TextIteratorStreamer(tiny.tokenizer())
    turn = tiny.generate(model, tiny.prompts(40), max_new_tokens=60, streamer=streamer, **options)[0].tolist()
    logits, reused = run(model, [[*turn, 5, 6]])
    assert reused == 96
    assert torch.equal(logits, cold(model, [[*turn, 5, 6]]))


def test_the_option_holds_in_inner_scopes_and_is_checked(model):
    inputs = tiny.prompts(70)
    tiny.generate(model, inputs)
    with gs.mode() as scope:
        gs.inference(prefix_cache=False)(tiny.generate)(model, inputs)
    assert scope.report.reused_tokens == 0
    with pytest.raises(TypeError, match="prefix_cache must be True or False, but is 'no'"):
        gs.mode(prefix_cache="no")


def test_modes_with_other_bits_share_nothing_and_reference_reuses_only_if_asked(model):
    rows = tiny.ids(70)
    modes = "eager", "replay", "graph", "reference", "reference"
    assert [run(model, rows, mode)[1] for mode in modes] == [0, 64, 0, 0, 0]
    assert [run(model, rows, "reference", {"prefix_cache": True})[1] for _ in range(2)] == [0, 64]


def test_a_user_s_kernel_sees_every_token(model, monkeypatch):
    rows, op = tiny.ids(70), gs.ops.gated_activation
    before = run(model, rows)[0]
    monkeypatch.setattr(op, "kernels", op.kernels)
    op.kernel(name="negated")(lambda x, kind: -op.definition(x, kind))
    assert [run(model, rows)[1] for _ in range(2)] == [0, 0]
    monkeypatch.undo()
    assert torch.equal(run(model, rows)[0], before)


def test_a_caller_s_own_cache_is_never_taken_for_its_tokens(model):
    (rows, other), cache = (tiny.ids(70, seed=seed) for seed in range(2)), hf.DynamicCache()
    with torch.no_grad():
        model(torch.tensor(other)[:, :40], past_key_values=cache)
    tiny.generate(model, tiny.padded(rows), past_key_values=cache)
    assert run(model, rows)[1] == 0


def test_going_on_from_a_cropped_cache_leaves_the_prefix_whole(model):
    rows = tiny.ids(70)
    cache = tiny.cache_of(tiny.generate(model, tiny.padded(rows), return_dict_in_generate=True))
    cache.crop(40 - cache.get_seq_length())
    tiny.generate(model, tiny.padded([rows[0][:40] + [5] * 9]), past_key_values=cache)
    logits, reused = run(model, rows)
    assert reused == 64
    assert torch.equal(logits, cold(model, rows))


def test_a_large_model_s_checksum_is_taken_only_for_a_long_prompt_or_one_that_recurs(model, monkeypatch):
    taken, checksums = [], weights.checksums
    monkeypatch.setattr(weights, "checksums", lambda tensors: taken.append(None) or checksums(tensors))
    monkeypatch.setattr(prefix_cache, "_TINY_MODEL", 0)
    short, long, shortest = tiny.ids(70, 400, 20)
    calls = [shortest, shortest, short, short, short, long, long]
    assert [(run(model, [row])[1], len(taken)) for row in calls] == [
        *[(0, 0)] * 3,
        *[(0, 1), (64, 2)],
        *[(0, 3), (384, 4)],
    ]


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_several_returned_sequences_read_their_prompt_once(model, prefix_cache, monkeypatch):
    def sample():
        torch.manual_seed(0)
        return tiny.generate(model, tiny.prompts(1500, 600), do_sample=True, num_return_sequences=4, max_new_tokens=2)

    tokens, execute = [], ModelRunner.execute
    monkeypatch.setattr(ModelRunner, "execute", lambda *args: tokens.extend(args[1].values()) or execute(*args))
    with gs.mode(prefix_cache=prefix_cache) as scope:
        sampled = sample()
    assert sum(tokens) == 1500 + 600 + 3 * (28 + 24) + 8
    assert scope.report.reused_tokens == 3 * (1472 + 576)
    assert cores.shared(model).cache.pool.in_use == 0
    monkeypatch.setattr("graphswitch.core.scheduler.Scheduler._find_prefix", lambda self, request: True)
    assert torch.equal(sample(), sampled)


def test_beams_read_their_prompt_once(model, monkeypatch):
    rows, op = [], gs.ops.embedding
    monkeypatch.setattr(op, "kernels", op.kernels)
    op.kernel(name="spy")(lambda ids, *_: rows.append(len(ids)) or NotImplemented)
    tiny.generate(model, tiny.prompts(600), num_beams=4, max_new_tokens=2)
    assert rows == [512, 88, 4]


def test_the_report_times_the_first_token_and_the_rest(model, monkeypatch):
    clock, execute = [100.0], ModelRunner.execute

    def slow(runner, plan, *rest):
        clock[0] += 0.5 if max(plan.values()) == 1 else 3
        return execute(runner, plan, *rest)

    monkeypatch.setattr(ModelRunner, "execute", slow)
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    with gs.mode() as scope:
        assert (scope.report.time_to_first_token, scope.report.tokens_per_second) == (None, None)
        tiny.generate(model, tiny.prompts(5, 9))
    with gs.Engine(model) as engine:
        engine.generate(tiny.ids(5, 9), gs.SamplingParams(8))
    for report in (scope.report, engine.report):
        assert (report.time_to_first_token, report.tokens_per_second, report.new_tokens) == (3, 4, 16)
        assert "16 new tokens, 0 prompt tokens reused; the first token after 3.000 s, then 4.0 tokens/s" in str(report)
