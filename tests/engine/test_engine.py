import asyncio
import gc
import itertools
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
import transformers as hf

import graphswitch as gs
from graphswitch import SamplingParams as Params
from graphswitch.core.model_runner import ModelRunner

SAMPLED = Params(14, 0.9, top_p=0.95, seed=3, repetition_penalty=1.2, frequency_penalty=0.2, logprobs=True)
ENDLESS = Params(2000)


def test_greedy_tokens_are_stock_s_in_every_mode(model, mode):
    rows = tiny.ids(3, 40, 9)
    with gs.Engine(model, mode=mode, max_batch_size=2, max_prefill_tokens=16, strict=True) as engine:
        results = engine.generate(rows, [Params(n) for n in (8, 5, 7)])
    for row, result, count in zip(rows, results, (8, 5, 7), strict=True):
        assert (
            row + result.token_ids
            == tiny.generate(model, tiny.padded([row]), "stock", max_new_tokens=count)[0].tolist()
        )
        assert (result.finish_reason, result.text, result.prompt_token_ids) == ("length", "", row)
    assert (engine.report.captures > 0) == (mode in ("graph", "replay"))
    assert ("definition" in engine.report.kernels["linear"]) == (mode == "reference")
    assert ("inductor" in engine.report.kernels["rms_norm"]) == (mode == "graph")


def test_the_mode_follows_the_caller_unless_it_is_named_and_counts_in_the_caller_s_report(model, monkeypatch):
    engine = gs.Engine(model)
    with gs.mode("replay") as scope:
        engine.generate([[5]], Params(3))
    assert (engine.mode, scope.report.accelerated, scope.report.captures) == ("replay", 1, 1)
    monkeypatch.setenv("DYNAMIC_INFERENCE_MODE", "reference")
    engine.generate([[5]], Params(3))
    assert "definition" in engine.report.kernels["linear"]
    engine.mode = "eager"
    with gs.mode("reference") as scope:
        engine.generate([[5]], Params(3))
    assert "definition" not in scope.report.kernels["linear"]


def test_the_mode_can_change_in_flight(model):
    engine = gs.Engine(model, mode="eager", strict=True)
    stream = engine.stream([5, 6], ENDLESS)
    tokens = next(stream).token_ids
    engine.mode = "replay"
    tokens += [token for piece in stream for token in piece.token_ids]
    assert engine.report.captures > 0
    assert tokens == tiny.alone(model, [5, 6], ENDLESS).token_ids


def test_text_messages_and_ids_from_a_folder(model, tmp_path):
    tokenizer = tiny.tokenizer()
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no tokenizer"):
        gs.Engine(tmp_path).generate("hi")
    tokenizer.save_pretrained(tmp_path)
    prompts = ["<s>user:hi<s>", [{"role": "user", "content": "hi"}], tokenizer("<s>user:hi<s>")["input_ids"]]
    with gs.Engine(str(tmp_path)) as engine:
        text, chat, ids = engine.generate(prompts, Params(9))
        assert [engine.generate(prompt, Params(9)) for prompt in prompts] == [[text]] * 3
        assert engine.generate(torch.tensor(prompts[2:]), Params(9)) == [text]
        assert engine.generate([]) == []
    assert text == chat == ids
    assert text.text == tokenizer.decode(text.token_ids, skip_special_tokens=True) != ""
    assert gs.Engine(type(model).from_pretrained(tmp_path)).generate("<s>user:hi<s>", Params(9)) == [text]


def test_each_request_has_its_own_ends_and_bans(model):
    prompt, tokenizer = [5, 6, 7], tiny.tokenizer()
    plain = tiny.alone(model, prompt, Params(8)).token_ids
    model.generation_config.eos_token_id = [plain[4]]
    each = [
        Params(8),
        Params(8, ignore_eos=True),
        Params(8, stop_token_ids=[plain[1]]),
        Params(8, stop_sequences=[plain[1:3]]),
        Params(8, stop=tokenizer.decode(plain[2:4])),
        Params(8, min_new_tokens=8),
        Params(8, banned_token_ids=plain),
    ]
    *stopped, longer, banned = gs.Engine(model, tokenizer).generate([prompt] * 7, each)
    assert [r.token_ids for r in stopped] == [plain[:n] for n in (5, 8, 2, 3, 4)]
    assert [r.finish_reason for r in stopped] == ["stop", "length", "stop", "stop", "stop"]
    assert stopped[4].text == tokenizer.decode(plain[:2])
    assert (longer.token_ids[:4], len(longer.token_ids), plain[4] in longer.token_ids) == (plain[:4], 8, False)
    assert not set(banned.token_ids) & set(plain)


def test_log_probabilities_hidden_states_and_saved_logits_are_stock_s(model, mode, tmp_path):
    rows = tiny.ids(11, 7, 11)
    each = [replace(SAMPLED, max_new_tokens=n, logprobs=3, hidden_states=True) for n in (9, 3, 9)]
    engine = gs.Engine(model, mode=mode, block_size=4, num_blocks=8, max_prefill_tokens=5)
    results = engine.generate(rows, each, save_logits=tmp_path)
    assert engine.stats.preemptions > 0
    for index, (row, result) in enumerate(zip(rows, results, strict=True)):
        with torch.no_grad():
            stock = model(torch.tensor([row + result.token_ids[:-1]]), output_hidden_states=True)
        logits = stock.logits[0, len(row) - 1 :]
        torch.testing.assert_close(result.hidden_states, stock.hidden_states[-1][0], atol=1e-4, rtol=0)
        assert result.logprobs == pytest.approx(logits.log_softmax(1)[range(len(logits)), result.token_ids], abs=1e-4)
        assert [list(top) for top in result.top_logprobs] == logits.topk(3).indices.tolist()
        saved = [torch.load(tmp_path / f"logits_{i}.pth")[index if i < 3 else index // 2] for i in range(len(logits))]
        torch.testing.assert_close(torch.stack(saved), logits, atol=1e-4, rtol=0)
    assert len(list(tmp_path.iterdir())) == 9
    assert gs.compare_logits(tmp_path, tmp_path).ok
    with pytest.raises(ValueError, match="holds saved logits already"):
        engine.generate(rows, each, save_logits=tmp_path)


def test_one_seed_gives_the_same_tokens_on_a_fresh_engine_a_used_one_and_beside_others(model):
    engine, (prompt, *others) = gs.Engine(model, tiny.tokenizer(), block_size=4), tiny.ids(9, 5, 30)
    expected = engine.generate([prompt], SAMPLED)
    assert engine.generate([prompt], SAMPLED) == expected == engine.generate([*others, prompt], SAMPLED)[2:]
    assert engine.generate([prompt], replace(SAMPLED, seed=2**64 - 1)) != expected

    def unseeded():
        torch.manual_seed(1)
        return engine.generate([prompt] * 2, replace(SAMPLED, seed=None))

    assert unseeded() == (pair := unseeded())
    assert pair[0] != pair[1]


def test_prompts_at_the_edge_of_the_context_finish_by_length_or_are_refused(mode):
    model = tiny.gpt2(n_positions=32)
    engine, (fits, full, over, short) = gs.Engine(model, mode=mode, block_size=8), tiny.ids(31, 32, 33, 4)
    (result,) = engine.generate([fits], Params(4))
    assert (len(result.token_ids), result.finish_reason) == (1, "length")
    for prompt in (full, over):
        with pytest.raises(ValueError, match=f"has {len(prompt)} tokens but the model's context is 32"):
            engine.submit(prompt, Params(4))
    assert engine.generate([short], Params(4))[0].token_ids == tiny.alone(model, short, Params(4)).token_ids


@pytest.mark.parametrize("together", [False, True])
def test_cached_prefixes_change_nothing(model, together):
    rows = [tiny.ids(8)[0][:length] for length in (3, 4, 5, 8)] * 2
    engine = gs.Engine(model, tiny.tokenizer(), block_size=4, max_prefill_tokens=8)
    results = engine.generate(rows, SAMPLED) if together else [engine.generate([row], SAMPLED)[0] for row in rows]
    assert results == [tiny.alone(model, row, SAMPLED) for row in rows]
    assert engine.stats.reused_tokens >= 12


def test_no_prefix_outlives_a_change_of_weights_dtype_or_arithmetic(model):
    engine, (prompt,) = gs.Engine(model, tiny.tokenizer(), mode="replay", block_size=4), tiny.ids(20)
    engine.generate([prompt], SAMPLED)
    for change in (lambda: model.model.layers[0].mlp.up_proj.weight.data[3, 5].add_(1), model.half):
        change()
        assert engine.generate([prompt], SAMPLED) == [tiny.alone(model, prompt, SAMPLED)]
    engine.mode = "reference"
    assert engine.generate([prompt], SAMPLED) == [tiny.alone(model, prompt, SAMPLED, "reference")]
    assert engine.stats.reused_tokens == 0


@pytest.mark.parametrize("prefix_cache", [False, True])
@pytest.mark.parametrize("mode", ["eager", "replay"])
def test_preemption_changes_nothing_and_leaks_no_block(model, mode, prefix_cache):
    rows = tiny.ids(6, 6, 6, 6)
    engine = gs.Engine(model, tiny.tokenizer(), mode=mode, block_size=4, num_blocks=8, prefix_cache=prefix_cache)
    assert engine.generate(rows, SAMPLED) == [tiny.alone(model, row, SAMPLED) for row in rows]
    assert engine.stats.preemptions > 0
    assert engine.stats[:4] == (0, 0, 0, 8)


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([5] * 30, Params(4), "needs 9 blocks of 4, but the cache has 8"),
        ([], None, "empty"),
        ("", None, "empty"),
        ("\udce9", None, "not valid Unicode"),
        ("a" * 10**7, None, "10,000,000 characters"),
        ([5, 97], None, "token id 97, but the model's ids are 0 to 96"),
        ([5, -1], None, "at least 0"),
        ([5, 1.5], None, "must be an integer"),
        (None, None, "a prompt is a string"),
        ([{"role": "user"}], None, "has no content"),
        ([5], {"temperature": 1}, "must be a gs.SamplingParams"),
        ([5], Params(4, banned_token_ids=range(97)), "leave no token"),
        ([5], Params(4, stop_token_ids=[200]), "stop_token_ids has the token id 200"),
    ],
    ids=lambda value: str(value)[:12].encode("ascii", "replace").decode(),
)
def test_a_bad_request_is_refused_at_once_and_harms_no_other(model, prompt, params, message):
    engine = gs.Engine(model, tiny.tokenizer(), block_size=4, num_blocks=8)
    job = engine.submit([5, 6], SAMPLED)
    with pytest.raises((ValueError, TypeError), match=rf"prompts\[1\]: .*{message}"):
        engine.generate([[5], prompt], [Params(1), params])
    assert job.result() == tiny.alone(model, [5, 6], SAMPLED)
    assert engine.report.accelerated == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, value) for name in ("temperature", "top_p") for value in (float("nan"), -0.1, float("inf"), "1")),
        *[("max_new_tokens", 0), ("max_new_tokens", 2.5), ("min_new_tokens", 257), ("top_k", -1), ("min_p", 2)],
        *[("seed", 2**64), ("seed", True), ("stop", ""), ("stop", [5]), ("stop", ["a"] * 65), ("logprobs", -1)],
        *[("repetition_penalty", 0), ("stop_sequences", [5]), ("banned_token_ids", "5"), ("after_think_ids", [5])],
    ],
)
def test_a_bad_setting_is_refused_by_name(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        Params(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("mode", "fast"), ("max_batch_size", 0), ("max_prefill_tokens", -1), ("block_size", 0), ("speculate", 3)],
        *[("num_blocks", 2**24), ("draft_tokens", 16), ("verify_rule", "best"), ("dtype", "float32"), ("tokenizer", 3)],
    ],
)
def test_a_bad_option_is_refused_by_name(model, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        gs.Engine(model, **{"block_size": 4096, name: value})


def test_a_model_that_cannot_run_is_refused_with_the_reason(model):
    engine = gs.Engine(model)
    model.model.norm.register_forward_hook(print)
    with pytest.raises(ValueError, match="has a forward hook"):
        engine.generate([[5]])


def test_extreme_settings_pick_the_best_token():
    model = tiny.llama(torch.float16)
    each = [
        Params(5, top_k=None, top_p=None, stop=None),
        Params(5, 1e-8),
        Params(5, 1e-300),
        Params(5, 1, top_p=1e-9),
        Params(5, 1e-8, top_k=10**6),
    ]
    first, *others = gs.Engine(model).generate([[5, 6]] * 5, each)
    assert others == [first] * 4


def test_threads_and_tasks_share_steps_and_get_their_own_answers(model):
    rows, params = tiny.ids(*range(1, 9)), replace(SAMPLED, max_new_tokens=300)
    expected = [tiny.alone(model, row, params) for row in rows]
    engine = gs.Engine(model, tiny.tokenizer(), mode="replay")
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda row: engine.generate([row], params)[0], rows)) == expected
    assert engine.stats.steps < 8 * 300

    async def read(row):
        return "".join([piece async for piece in engine.stream(row, params)]), await engine.submit(row, params)

    async def main():
        return await asyncio.gather(*map(read, rows))

    assert asyncio.run(main()) == [(result.text, result) for result in expected]


def test_a_request_is_cancelled_by_its_job_its_stream_its_task_or_the_engine(model):
    engine = gs.Engine(model, max_batch_size=1)
    running, waiting = engine.stream([5], ENDLESS), engine.submit([6], ENDLESS)
    first = next(running)
    waiting.cancel()
    assert (waiting.result().token_ids, waiting.result().finish_reason) == ([], "cancelled")
    with pytest.raises(TimeoutError):
        running.job.result(0)
    running.close()
    assert running.job.result().token_ids[:1] == first.token_ids
    assert (list(running), engine.stats[:3]) == ([], (0, 0, 0))
    dropped = engine.stream([5], ENDLESS).job

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(job := engine.submit([5], ENDLESS), 0.01)
        async with engine.stream([5], ENDLESS) as stream:
            await anext(stream)
        return job, stream.job

    jobs = [running.job, dropped, *asyncio.run(main()), engine.submit([5], ENDLESS)]
    engine.close()
    assert [job.result(0).finish_reason for job in jobs] == ["cancelled"] * 5
    with pytest.raises(RuntimeError, match="closed"):
        engine.submit([5])


def test_closing_can_wait_and_frees_the_model():
    engine = gs.Engine(model := tiny.llama())
    job, model = engine.submit([5], Params(200)), weakref.ref(model)
    engine.close(wait=True)
    gc.collect()
    assert (job.result(0).finish_reason, model()) == ("length", None)


def test_a_step_that_raises_reaches_its_readers_and_the_next_request_works(model, monkeypatch):
    def failing(*args):
        if next(steps) == 3:
            raise MemoryError("no room")
        return execute(*args)

    engine, execute, steps = (
        gs.Engine(model, tiny.tokenizer(), max_batch_size=1),
        ModelRunner.execute,
        itertools.count(),
    )
    monkeypatch.setattr(ModelRunner, "execute", failing)
    stream = engine.stream([5], SAMPLED)
    waiting, pieces = engine.submit([6], SAMPLED), []
    with pytest.raises(MemoryError, match="no room"):
        pieces.extend(stream)
    result = waiting.result()
    assert (len(pieces), engine.stats.blocks_in_use, result) == (3, 0, tiny.alone(model, [6], SAMPLED))


def test_a_tokenizer_written_in_python_streams_and_its_error_is_one_request_s(model):
    class Slow:
        chat_template, __call__ = None, None

        def decode(self, ids, skip_special_tokens):
            return "".join(f"{10 // (id_ - broken)} " for id_ in ids)

    good, bad = (tiny.alone(model, [id_], Params(3)).token_ids for id_ in (5, 6))
    broken = next(id_ for id_ in bad if id_ not in good)
    engine = gs.Engine(model, Slow())
    failing, stream = engine.submit([6], Params(3)), engine.stream([5], Params(3))
    assert list(stream) == [f"{10 // (id_ - broken)} " for id_ in good]
    with pytest.raises(ZeroDivisionError):
        failing.result()


def test_logits_that_are_not_numbers_fail_only_their_own_request(model):
    model.model.embed_tokens.weight.data[96] = torch.nan
    engine, params = gs.Engine(model, tiny.tokenizer()), replace(SAMPLED, banned_token_ids=[96])
    good, bad = engine.submit([5], params), engine.submit([96], params)
    with pytest.raises(RuntimeError, match="inf or nan"):
        bad.result()
    assert good.result() == tiny.alone(model, [5], params)


def test_a_used_engine_works_in_a_forked_child_and_python_can_end_in_mid_request(python):
    script = """
        import os, tiny, graphswitch as gs
        engine = gs.Engine(tiny.llama(hidden_size=256), mode="replay")
        expected = engine.generate([[5]], gs.SamplingParams(9))
        jobs = [engine.submit([5], gs.SamplingParams(2000)) for _ in range(50)]
        if (child := os.fork()) == 0:
            os._exit(engine.generate([[5]], gs.SamplingParams(9)) != expected)
        print(os.waitpid(child, 0)[1])
    """
    assert python(script) == "0\n"


@pytest.mark.parametrize("speculate", [None, "ngram"])
def test_logits_processors_act_as_in_transformers_and_on_their_own_request_alone(model, mode, speculate):
    processors = [lambda ids, scores: scores.roll(int(ids[0, -1]) % 3, 1), hf.SuppressTokensLogitsProcessor([7, 8])]
    prompt, params = [5, 6, 9] * 4, Params(40, repetition_penalty=0.8, hidden_states=True, logprobs=True)
    with gs.Engine(model, tiny.tokenizer(), mode=mode, speculate=speculate, max_prefill_tokens=5) as engine:
        processed, plain = engine.generate([prompt] * 2, [replace(params, logits_processors=processors), params])
    options = {"max_new_tokens": 40, "repetition_penalty": 0.8, "logits_processor": processors}
    expected = tiny.generate(model, tiny.padded([prompt]), "stock", **options)
    assert processed.token_ids == expected[0, 12:].tolist() != plain.token_ids
    assert plain.token_ids == tiny.alone(model, prompt, params).token_ids
    stock = model(expected[:, :-1], output_hidden_states=True)
    torch.testing.assert_close(processed.hidden_states, stock.hidden_states[-1][0], atol=1e-4, rtol=0)
    logprobs = stock.logits[0, 11:].log_softmax(1)[range(40), processed.token_ids].tolist()
    assert processed.logprobs == pytest.approx(logprobs, abs=1e-4)
    assert (engine.report.accepted > 0) == bool(speculate)


@pytest.mark.parametrize(
    ("processor", "error"), [(lambda ids, scores: 1 / 0, ZeroDivisionError), (lambda ids, scores: None, ValueError)]
)
def test_a_bad_logits_processor_fails_its_own_request(model, processor, error):
    with gs.Engine(model, tiny.tokenizer()) as engine:
        good, bad = engine.submit([5], SAMPLED), engine.submit([6], Params(logits_processors=[processor]))
        with pytest.raises(error):
            bad.result()
        assert (good.result(), engine.stats.blocks_in_use) == (tiny.alone(model, [5], SAMPLED), 0)
    with pytest.raises(TypeError, match="logits_processors must be a list"):
        Params(logits_processors=processor)


def test_what_a_processor_does_to_the_model_acts_from_its_request_s_next_token():
    def changing(model):
        def process(ids, scores):
            model.model.norm.weight = torch.nn.Parameter(model.model.norm.weight.roll(int(ids.shape[1] == 4)))
            return scores

        return [process]

    ours, theirs = tiny.llama(), tiny.llama()
    (result,) = gs.Engine(ours, mode="replay").generate([[5, 6]], Params(8, logits_processors=changing(ours)))
    expected = tiny.generate(theirs, tiny.padded([[5, 6]]), "stock", logits_processor=changing(theirs))[0, 2:].tolist()
    assert result.token_ids == expected != tiny.alone(tiny.llama(), [5, 6], Params(8)).token_ids


@pytest.mark.parametrize(("mode", "speculate"), [("replay", None), ("graph", None), ("replay", tiny.llama())])
def test_after_a_warm_up_no_request_compiles_or_captures(mode, speculate):
    with gs.Engine(tiny.llama(), mode=mode, max_batch_size=5, speculate=speculate, draft_tokens=3) as engine:
        report = engine.warm_up(max_length=300)
        assert report.captures == engine.report.captures > 0
        with gs.mode() as scope:
            engine.generate(tiny.ids(3, 120, 250, 9, 1, 30, 7), [Params(5 + 6 * i) for i in range(7)])
        assert (scope.report.compiles, scope.report.captures) == (0, 0)
        with pytest.raises(ValueError, match="max_length must be an integer"):
            engine.warm_up(max_length=0)


def test_the_members_that_a_server_needs(model):
    engine, logits, ended = gs.Engine(model, tiny.tokenizer()), [], []
    job = engine.submit(engine.prepare("ab"), Params(3), on_logits=logits.append)
    assert job.exception() is None and [int(row.argmax()) for row in logits] == job.result().token_ids
    job.add_done_callback(ended.append)
    streams = engine.stream_group(["ab", "c"], [Params(3), SAMPLED])
    assert [stream.job.result() for stream in streams] == [
        tiny.alone(model, p, each) for p in ("ab", "c") for each in (Params(3), SAMPLED)
    ]
    assert (ended, engine.context_length, engine.token_offsets("ab")) == ([job], 2048, [0, 1])
    assert (engine.problem, engine.lossy_rule) == (None, None)
    with pytest.raises(ValueError, match="context is 2,048"):
        engine.prepare("a" * 2048)
    engine.close()
    assert engine.problem == "the engine is closed"


def test_the_server_and_the_commands_use_no_private_member_of_another_object():
    paths = [
        path for folder in ("cli", "server") for path in (Path(__file__).parents[2] / "toolkit" / folder).rglob("*.py")
    ]
    uses = {use for path in paths for use in re.findall(r"(?<!\bself)(?<=[\w)\]])\._[a-z]\w*", path.read_text())}
    assert uses == {"._replace", "._shutdown"}  # of a named tuple, and of threading
