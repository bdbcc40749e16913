"""The CUDA back end: emulated, and on a GPU where there is one."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import cores
import pytest
import tiny
import torch
from emulation import streams
from sweeps import mostly_long
from torch.utils._pytree import tree_map_only

import graphswitch as gs
from graphswitch import ops
from graphswitch.core.request import Request, Settings
from graphswitch.models import read_model


def rows(cuda, seed, count=3):
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(seed)).to(cuda.device)


def layer(cuda):
    weight = torch.linspace(0.5, 1.5, 8, device=cuda.device)
    return lambda x: ops.activation(ops.rms_norm(x, weight, 1e-6), "silu") * 2  # a graph can hold torch's calls too


def eagerly(function, *args):
    with gs.mode("eager"):
        return function(*args)


def decode(cuda, mode, lengths, make=tiny.llama, new_tokens=5):
    decoder = tree_map_only(torch.Tensor, lambda weight: weight.detach().to(cuda.device), read_model(make()))
    settings = Settings(max_new_tokens=new_tokens, temperature=0.8, top_p=0.9, repetition_penalty=1.2)
    requests = [Request(row, settings, seed) for seed, row in enumerate(tiny.rows_of(tiny.prompts(*lengths)))]
    with gs.mode(mode, strict=True) as scope:
        logits = cores.run(decoder, requests)
    return [request.output for request in requests], torch.stack(logits), scope.report


@pytest.mark.parametrize("make", mostly_long([tiny.llama, tiny.gpt2], tiny.llama))
@pytest.mark.parametrize("lengths", [pytest.param((5,), marks=pytest.mark.long), (5, 1, 30)])
def test_a_decode_step_with_its_sampler_is_one_graph(cuda, make, lengths):
    tokens, logits, report = decode(cuda, "replay", lengths, make=make)
    expected_tokens, expected_logits, expected_report = decode(cuda, "eager", lengths, make=make)
    assert tokens == expected_tokens
    assert torch.equal(logits, expected_logits)
    assert report.kernels == expected_report.kernels
    assert [graph.replays for graph in cuda.graphs] == [0, 3]  # the prefill's; after the warm-up


@pytest.mark.long
def test_a_processor_runs_between_replays_and_all_graphs_share_a_pool(cuda):
    def run(mode, *lengths):
        inputs = {name: tensor.to(cuda.device) for name, tensor in tiny.prompts(*lengths).items()}
        return tiny.generate(
            model, inputs, mode, logits_processor=[lambda ids, scores: scores.roll(1, 1)], max_new_tokens=4
        )

    model = tiny.llama().to(cuda.device)
    assert torch.equal(run("replay", 5, 3, 4), run("eager", 5, 3, 4))
    run("replay", 2)
    assert sum(graph.replays for graph in cuda.graphs) >= 4
    assert {graph.pool for graph in cuda.graphs} == {cuda.graphs[0].pool}


def test_graph_runs_the_decoder_as_replay_does(cuda):
    tokens, logits, report = decode(cuda, "graph", (5, 1, 30))
    expected_tokens, expected_logits, expected_report = decode(cuda, "eager", (5, 1, 30))
    assert tokens == expected_tokens and torch.equal(logits, expected_logits)
    assert (report.kernels, report.compiles) == (expected_report.kernels, 0)
    assert [graph.replays for graph in cuda.graphs] == [0, 3]


def test_buckets_are_captured_lazily_on_a_side_stream_and_keep_their_results(cuda):
    captured = gs.capture(function := layer(cuda))
    inputs = [rows(cuda, seed, 3 + seed % 2) for seed in range(10)]
    with gs.mode("replay") as scope:
        assert cuda.graphs == []
        results = [captured(x) for x in inputs]
    assert all(torch.equal(result, eagerly(function, x)) for result, x in zip(results, inputs, strict=True))
    assert (scope.report.captures, sum(graph.replays for graph in cuda.graphs)) == (2, 6)
    assert all(graph.stream != torch.cuda.current_stream() for graph in cuda.graphs)


def test_kernels_launch_on_torchs_current_stream_and_so_join_a_users_own_capture(cuda):
    x, starts = rows(cuda, 0), torch.tensor([0, 3], device=cuda.device)

    def function():
        return ops.activation(ops.last_tokens(x, starts), "relu")  # a CuPy kernel, then a Triton one

    graph = torch.cuda.CUDAGraph()
    with gs.mode("eager", strict=True), torch.cuda.stream(torch.cuda.Stream(cuda.device)):
        function()
        graph.capture_begin(pool=None, capture_error_mode="global")
        result = function()
        graph.capture_end()
        x.copy_(rows(cuda, 1))
        graph.replay()
        assert torch.equal(result, x[2:].relu())


def test_the_capture_itself_does_not_write_a_second_time(cuda):
    weight, residual = torch.ones(8, device=cuda.device), torch.zeros(3, 8, device=cuda.device)
    captured = gs.capture(lambda x: ops.rms_norm(x, weight, 1e-6, residual))
    with gs.mode("replay"):
        for _ in range(5):
            captured(torch.ones(3, 8, device=cuda.device))
    assert residual.unique().tolist() == [5]
    assert cuda.graphs[-1].replays == 3


def test_a_python_kernel_is_a_break_between_graphs(cuda):
    @gs.op
    def centre(x):
        return x - x.mean()

    centre.kernel(cuda.device.type, name="python")(lambda x: x - x.mean().item())
    half = layer(cuda)
    captured = gs.capture(function := lambda x: half(centre(half(x))))
    with gs.mode("replay"):
        for seed in range(5):
            assert torch.equal(captured(rows(cuda, seed)), eagerly(function, rows(cuda, seed)))
    assert [graph.replays for graph in cuda.graphs[-2:]] == [3, 3]


@torch.library.custom_op("tests::with_a_seed", mutates_args=())
def with_a_seed(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As torch's attention on CUDA does, it also returns a tensor on another device."""
    return x + 1, torch.empty((), device="meta")


def test_a_result_on_another_device_stops_a_capture_only_if_it_is_used(cuda):
    unused, used = gs.capture(lambda x: with_a_seed(x)[0]), gs.capture(lambda x: (x + 1, with_a_seed(x)[1] + 1)[0])
    with gs.mode("replay"):
        assert all(torch.equal(unused(rows(cuda, seed)), rows(cuda, seed) + 1) for seed in range(4))
        assert cuda.graphs[-1].replays
        with pytest.warns(gs.FallbackWarning, match="a tensor that is not on .*, in torch's add"):
            assert all(torch.equal(used(rows(cuda, seed)), rows(cuda, seed) + 1) for seed in range(4))


@pytest.mark.parametrize("function", [lambda x: x * x[0, 0].item(), lambda x: x[x > 0], lambda x: x.nonzero()])
def test_a_host_read_is_named_before_cuda_sees_it(cuda, function):
    captured = gs.capture(function)
    with gs.mode("replay"), pytest.warns(gs.FallbackWarning, match=r"on the host at .*test_cuda.py:\d+"):
        for seed in range(4):
            assert torch.equal(captured(rows(cuda, seed)), function(rows(cuda, seed)))
    assert cuda.graphs == []


def test_threads_on_their_own_streams_capture_and_replay_together(cuda):
    captured, start = gs.capture(function := layer(cuda)), threading.Barrier(4)

    @gs.inference(mode="replay")
    def work(seed):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream(cuda.device)):
            return [captured(rows(cuda, seed + i, 3 + seed % 2)).cpu() for i in range(20)]

    with ThreadPoolExecutor(4) as pool:
        for seed, results in enumerate(list(pool.map(work, range(4)))):
            expected = [eagerly(function, rows(cuda, seed + i, 3 + seed % 2)).cpu() for i in range(20)]
            assert all(map(torch.equal, results, expected))
    assert sum(graph.replays for graph in cuda.graphs) >= 4 * 20 - 2 * 8


def matmul(cuda):
    """In float32, so that it is cuBLAS's."""
    weights = [ops.Dense(rows(cuda, 99, 8))]
    return lambda x: ops.linear(x, weights)


def test_a_graph_outlives_the_others_and_inductors_clearing_of_the_workspaces(cuda):
    first, second = (gs.capture(function := matmul(cuda)) for _ in range(2))
    with gs.mode("replay", strict=True):
        for captured in (first, first, first, second, second, second):
            captured(rows(cuda, 0))
        del first, captured
        gc.collect()
        assert torch.equal(second(rows(cuda, 1)), eagerly(function, rows(cuda, 1)))
        if cuda.device.type == "cpu":
            streams.free_workspaces()
        else:
            torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        assert torch.equal(second(rows(cuda, 2)), eagerly(function, rows(cuda, 2)))
    assert cuda.graphs[-1].replays >= 3


def test_the_pool_outlives_every_recording(cuda):
    for _ in range(2):
        captured = gs.capture(matmul(cuda))
        with gs.mode("replay", strict=True):
            for seed in range(3):
                captured(rows(cuda, seed))
        del captured
        gc.collect()
    assert cuda.graphs[0].pool == cuda.graphs[-1].pool
    assert cuda.graphs[-1].replays


def short_of_memory(monkeypatch, times):
    """In the next captures' launches."""
    left, real = iter(range(times)), torch.mm

    def mm(*args, **kwargs):
        if torch.cuda.is_current_stream_capturing() and next(left, None) is not None:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(*args, **kwargs)

    monkeypatch.setattr(torch, "mm", mm)


def test_a_capture_that_is_short_of_memory_empties_the_cache_and_is_made_again(cuda, monkeypatch):
    short_of_memory(monkeypatch, 1)
    monkeypatch.setattr(torch.cuda, "empty_cache", emptied := Mock())
    tokens, _, report = decode(cuda, "replay", (3,), new_tokens=3)
    assert (emptied.call_count, report.captures, cuda.graphs[-1].replays) == (1, 2, 1)
    assert tokens == decode(cuda, "eager", (3,), new_tokens=3)[0]


def test_a_lasting_shortage_is_not_remembered_for_good(cuda, monkeypatch):
    model, inputs = tiny.llama(num_hidden_layers=1).to(cuda.device), torch.tensor([[5, 6]], device=cuda.device)
    short_of_memory(monkeypatch, 3)
    monkeypatch.setattr("graphswitch.graphs.cuda._RETRY_SECONDS", 0)
    with gs.mode("replay") as scope, pytest.warns(gs.FallbackWarning, match="no memory for it just now"):
        first = model.generate(inputs, max_new_tokens=1)
    with gs.mode("replay", strict=True) as later:
        assert torch.equal(model.generate(inputs, max_new_tokens=1), first)
    assert (scope.report.captures, later.report.captures) == (0, 1)
