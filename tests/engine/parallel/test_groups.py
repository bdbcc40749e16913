"""An engine's requests on several groups of ranks, and what becomes of them when a rank is lost."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import torch
from engine.parallel.launching import engine, on_ranks, saved, telechat
from sweeps import mostly_long

import graphswitch as gs
from graphswitch.core.core import EngineCore
from graphswitch.eager.cpu import INSTRUCTION_SETS

PROMPTS = [[5, 6, 7] * 3 + prompt for prompt in tiny.ids(*range(1, 13))]
LONG = gs.SamplingParams(2000)


def params_of(index):
    stop = tuple("abcdefghij") if index % 3 else ()
    return gs.SamplingParams(8 + index, temperature=index % 2, seed=index if index % 4 == 1 else None, stop=stop)


def texts(results):
    return [(result.token_ids, result.text, result.finish_reason) for result in results]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tiny.llama(), tmp_path_factory.mktemp("llama"))


def serve_everything(folder, degree, scratch):
    rank = int(os.environ.get("RANK", 0)) if degree else 0
    torch.manual_seed(rank)
    found, logits = {}, Path(scratch, f"logits{rank}")
    options = {"block_size": 4, "num_blocks": 14, "max_batch_size": 3, "max_prefill_tokens": 8, "speculate": "ngram"}
    with gs.OutputQueue() as queue, engine(folder, tensor_parallel=degree, deliver_to=queue, **options) as ours:
        if ours.rank:
            with pytest.raises(RuntimeError, match=f"this is rank {rank}, but only rank 0 takes requests"):
                ours.generate(PROMPTS, save_logits=logits)
        else:
            torch.manual_seed(0)
            found["batch"] = ours.generate(PROMPTS, list(map(params_of, range(12))), save_logits=logits)

            def ask(index):
                ours.mode = ("eager", "replay", "reference")[index % 3]
                dropped = ours.submit(PROMPTS[index], gs.SamplingParams(20))
                pieces = list(ours.stream(PROMPTS[index], gs.SamplingParams(5 + index)))
                ours.submit(PROMPTS[0], gs.SamplingParams(20)).cancel()
                dropped.cancel()
                return "".join(pieces), dropped.result().finish_reason in ("cancelled", "length")

            with ThreadPoolExecutor(4) as threads:
                found["streams"] = list(threads.map(ask, range(12)))
            last = ours.submit(PROMPTS[0], gs.SamplingParams(9))
            ours.close(wait=True)
            found |= {"last": last.result(), "queued": [p.request_id for p in queue if p.finish_reason]}
    return found, ours.stats, sorted(ours.report.kernels.get("linear", ()))


@pytest.mark.parametrize(("world", "degree"), mostly_long([(2, 1), (2, 2), (4, 2)], (2, 1), (4, 2)))
def test_groups_give_one_ranks_results_in_order_whatever_the_threads_do(world, degree, tmp_path):
    folder = saved(telechat(experts=True), tmp_path / "model")
    expected, _, _ = serve_everything(folder, None, tmp_path / "one")
    ranks = on_ranks(world, serve_everything, folder, degree, tmp_path / "many")
    found, stats, _ = ranks[0]
    assert texts([*found["batch"], found["last"]]) == texts([*expected["batch"], expected["last"]])
    assert {result.finish_reason for result in found["batch"]} == {"stop", "length"}
    assert found["streams"] == expected["streams"]
    assert sorted(found["queued"]) == list(range(12 + 3 * 12 + 1))
    assert (stats.running, stats.waiting, stats.blocks_in_use, stats.num_blocks) == (0, 0, 0, 14 * world // degree)
    assert stats.preemptions > 0 < stats.reused_tokens
    assert all(own.steps > 20 and len(kernels) == 2 for _, own, kernels in ranks)  # each saw the mode change
    assert os.listdir(tmp_path / "many") == ["logits0"]  # noqa: PTH208
    files = sorted(path.name for path in (tmp_path / "one/logits0").iterdir())
    assert files == sorted(path.name for path in (tmp_path / "many/logits0").iterdir()) != []
    for name in files:
        one, many = (torch.load(tmp_path / each / "logits0" / name) for each in ("one", "many"))
        torch.testing.assert_close(many, one, atol=0 if degree == 1 else 1e-4, rtol=0)


def lose_a_rank(folder, degree, victim, fault, timeout):
    """The victim goes wrong in its first step with a long request."""
    rank, step = int(os.environ["RANK"]), EngineCore.step

    def faulty(core):
        if any(request.settings.max_new_tokens > 100 for request in core.scheduler.requests):
            if fault == "raises":
                raise MemoryError("no room")
            if fault == "drifts":
                progress = step(core)
                core.scheduler.running[0].tokens[-1] ^= 1
                return progress
            time.sleep(1e4) if fault == "hangs" else os.kill(os.getpid(), getattr(signal, fault))
        return step(core)

    EngineCore.step = faulty if rank == victim else step
    ours = engine(folder, tensor_parallel=degree, rank_timeout=timeout)
    if rank:
        with pytest.raises(ConnectionError) as caught:
            ours.close()
        return str(caught.value)
    if fault == "hangs":
        time.sleep(1.5 * timeout)  # an idle engine is not a silent one
    finished = ours.submit(PROMPTS[0], gs.SamplingParams(4))
    finished.result()
    with pytest.raises(ConnectionError) as caught:
        while True:
            ours.generate(PROMPTS[:2], LONG)
    with pytest.raises(ConnectionError, match=str(caught.value)[:10]):
        ours.submit(PROMPTS[0])
    ours.close()
    assert len(finished.result().token_ids) == 4
    return str(caught.value)


@pytest.mark.parametrize(
    ("world", "degree", "victim", "fault", "timeout", "message"),
    [
        (4, 2, 3, "SIGKILL", 300, "rank 3 has died"),
        pytest.param(2, 1, 1, "SIGKILL", 300, "rank 1 has died", marks=pytest.mark.long),
        (4, 2, 0, "SIGKILL", 300, "has died"),
        (4, 2, 2, "raises", 300, "has"),
        (2, 2, 1, "SIGSTOP", 6, "rank 1 has not answered within rank_timeout"),
        pytest.param(2, 1, 1, "hangs", 6, "rank 1 has not answered within rank_timeout", marks=pytest.mark.long),
        (2, 2, 1, "drifts", 300, "rank 1 has"),
    ],
)
def test_when_a_rank_is_lost_the_others_end_with_an_error(folder, world, degree, victim, fault, timeout, message):
    lost = [victim] if fault not in ("raises", "drifts") else []
    errors = on_ranks(world, lose_a_rank, folder, degree, victim, fault, timeout, lost=lost)
    assert all(message in error for rank, error in enumerate(errors) if rank not in lost)
    if fault == "raises":
        assert errors[0] == errors[2] == "rank 2 has failed (MemoryError: no room)"
    if fault == "drifts":
        assert "other tokens than its leader's" in errors[1]


def fail_in_a_step(folder):
    step, failures = EngineCore.step, [MemoryError("no room")] * int(os.environ["RANK"])

    def faulty(core):
        if failures:
            raise failures.pop()
        return step(core)

    EngineCore.step = faulty
    params = gs.SamplingParams(4, hidden_states=True)
    with engine(folder, tensor_parallel=1) as ours:
        if ours.rank == 0:
            with pytest.raises(MemoryError, match="no room"):
                ours.generate(PROMPTS[:2], params)
            first, second = ours.generate([PROMPTS[0]] * 2, params)
            assert first == second and torch.equal(first.hidden_states, second.hidden_states)
    os.environ["CXX"] = "no-such-compiler"
    with (
        pytest.raises(ConnectionError) as caught,
        engine(folder, tensor_parallel=2, mode="graph", strict=False) as ours,
    ):
        ours.close() if ours.rank else ours.generate(PROMPTS[0])
    return str(caught.value)


def test_a_step_that_raises_costs_a_lone_rank_its_requests_but_ends_a_group(folder):
    for error in on_ranks(2, fail_in_a_step, folder):
        assert "there is no C++ compiler" in error and "cannot fall back, so use replay" in error


def start_badly(folder):
    rank, errors = int(os.environ["RANK"]), []
    for model, options in [
        (folder, {"tensor_parallel": 3}),
        (folder, {"tensor_parallel": 1 + rank}),
        (folder, {"tensor_parallel": 2, "max_batch_size": 4 + rank}),
        (Path(folder).parent if rank else folder, {"tensor_parallel": 2}),
        (tiny.llama(), {"tensor_parallel": 2, "device": None}),
    ]:
        with pytest.raises(ValueError) as caught:
            engine(model, **options)
        errors.append(str(caught.value))
    os.environ["GRAPHSWITCH_CPU_ISA"] = INSTRUCTION_SETS[-rank]
    if len(INSTRUCTION_SETS) > 1:
        with pytest.raises(ValueError, match="set GRAPHSWITCH_CPU_ISA alike"):
            engine(folder, tensor_parallel=2)
    with engine(folder, tensor_parallel=1, max_batch_size=1) as ours:
        jobs = [] if rank else [ours.submit(prompt, LONG) for prompt in PROMPTS]
    return errors, {job.result().finish_reason for job in jobs}


def test_a_bad_start_is_refused_on_every_rank_and_a_good_one_still_works(folder):
    ranks = on_ranks(2, start_badly, folder)
    for errors, _ in ranks:
        assert errors[0] == "tensor_parallel=3 does not divide the 2 ranks; use one of 1, 2"
        assert errors[1].startswith("rank 1 has tensor_parallel 2, but rank 0 has 1")
        assert errors[2].startswith("rank 1 has max_batch_size 5, but rank 0 has 4")
        assert "cannot load the model" in errors[3]
        assert "give models by name or folder" in errors[4]
    assert ranks[0][0][3].startswith("on rank 1, ")
    assert ranks[0][1] == {"cancelled"}


def test_without_torchrun_there_is_one_rank(folder):
    with pytest.raises(ValueError, match=r"tensor_parallel=2 needs 2 processes.*torchrun"):
        engine(folder, tensor_parallel=2)
    with pytest.raises(ValueError, match="tensor_parallel must be at least 1, but is 0"):
        engine(folder, tensor_parallel=0)
    with pytest.raises(ValueError, match="rank_timeout must be from 1"):
        engine(folder, tensor_parallel=1, rank_timeout=0)
    with engine(folder, tensor_parallel=1) as ours:
        assert (ours.rank, len(ours.generate(PROMPTS[0], gs.SamplingParams(3))[0].token_ids)) == (0, 3)


def warm_up_then_serve(folder, degree):
    with engine(folder, tensor_parallel=degree, mode="replay", max_batch_size=2) as ours:
        if ours.rank == 0:
            warm_up = ours.warm_up(max_length=100)
            ours.generate(PROMPTS, gs.SamplingParams(6))
            with pytest.raises(ValueError, match="logits_processors cannot be sent to other ranks"):
                ours.submit([5], gs.SamplingParams(logits_processors=[print]))
            assert warm_up.captures == 2
    return ours.report.captures, ours.stats.steps > 0


@pytest.mark.parametrize("degree", [1, 2])
def test_a_warm_up_reaches_every_rank(folder, degree):
    assert on_ranks(2, warm_up_then_serve, folder, degree) == [(2, True)] * 2
