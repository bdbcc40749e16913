"""The ways to read weights, and the choice between them."""

import json

import pytest
import torch
from typer.testing import CliRunner

from graphswitch.cli import app
from graphswitch.eager import cpu
from graphswitch.eager.cpu import tuning
from graphswitch.ops import Dense, quantise


@pytest.fixture(params=cpu.INSTRUCTION_SETS)
def kernels(request, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(cpu.ISA_VARIABLE, request.param)
    monkeypatch.setattr(cpu, "_tunings", {})
    monkeypatch.setattr(tuning, "_MATRICES", 2)
    monkeypatch.setattr(tuning, "_ROUNDS", 3)
    yield cpu._MODULES[cpu.select_instruction_set()]
    cpu._MODULES[request.param].tune(*tuning.Tuning())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("inputs", "widths"), [(75, (1, 47, 130, 4300)), (2048, (9,)), (4133, (5, 530))])
def test_every_way_gives_some_tokens_the_bits_that_they_have_among_many(kernels, dtype, inputs, widths):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(131, inputs, generator=generator).to(dtype)
    shapes = [(outputs, inputs) for outputs in widths]
    dense = [Dense(*(torch.randn(size, generator=generator).to(dtype) for size in (s, s[0]))) for s in shapes]
    exact = torch.cat([x.double() @ matrix.double().T + bias for matrix, bias in dense], 1)
    torch.testing.assert_close(kernels.linear(x, dense, True).double(), exact, rtol=0, atol=1e-5 * inputs**0.5)
    for matmul, weights in [(kernels.linear, dense)] + [
        (kernels.quantised_linear, [quantise(weight, bits) for weight in dense]) for bits in (4, 8)
    ]:
        whole = matmul(x, weights, True)
        for place in range(max(map(len, tuning.CHOICES))):
            kernels.tune(*tuning.tuning_of([place % len(ways) for ways in tuning.CHOICES]))
            for tokens in (1, 2, 3, 5, 7, 9, 13, 29, 50) if place < 3 else (1, 3, 6):
                assert torch.equal(matmul(x[:tokens], weights, True), whole[:tokens]), (place, tokens)


def test_the_choice_is_timed_once_and_doctor_shows_it(kernels, monkeypatch):
    chosen = cpu.tune()
    assert chosen[:3] in tuning.DENSE and chosen[3:6] in tuning.QUANTISED
    monkeypatch.delattr(tuning, "_timed")
    assert tuning.best_tuning(kernels) == chosen
    assert (
        f"reading weights: {chosen} (timed once; delete {cpu.tuning_file()}" in CliRunner().invoke(app, "doctor").output
    )


@pytest.mark.parametrize("text", ["", "[9, 0, 0, 0]", "[0, 0]", '{"a": 1}', "[1.5, 0, 0, 0]", "\0"])
def test_a_damaged_file_is_timed_again(kernels, text):
    (file := cpu.tuning_file()).parent.mkdir()
    file.write_text(text)
    chosen = cpu.tune()
    assert tuning.tuning_of(json.loads(file.read_text())) == chosen


def test_with_nowhere_to_write_it_still_chooses(kernels, tmp_path):
    (tmp_path / "graphswitch").touch()
    assert cpu.tune()[:3] in tuning.DENSE


@pytest.mark.parametrize(("gain", "winner"), [(1.01, 0), (1.1, 2)])
def test_only_a_clear_gain_beats_the_default(monkeypatch, gain, winner):
    class Kernels:
        def tune(self, streams, *_):
            self.seconds = 1 / gain if streams == 2 else 1

    fake, clock = Kernels(), [0.0]
    monkeypatch.setattr(tuning.time, "perf_counter", lambda: clock[0])
    tunings = [tuning.Tuning(streams) for streams in range(4)]
    assert tuning._fastest(fake, tunings, lambda: [clock.append(clock.pop() + fake.seconds)]) == winner
