"""`gs.quantize` and `graphswitch quantize`, and their folders in the engine, transformers and the decorator."""

import errno
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers as hf
from quantised_files import coded_weights, decoder_of, distance, values_of
from sweeps import mostly_long
from typer.testing import CliRunner

import graphswitch as gs
from graphswitch.calibration import folder as folder_module
from graphswitch.calibration import text
from graphswitch.calibration.divergence import all_logits
from graphswitch.calibration.gptq import Hessian, quantise_matrix
from graphswitch.cli import app

[IDS] = tiny.ids(24)
TEXT = (Path(__file__).parents[2] / "LICENSE").read_text()[:3000]


@pytest.fixture(autouse=True)
def little_text(monkeypatch):
    monkeypatch.setattr(text, "LENGTH", 24)


def saved(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def original(tmp_path):
    return saved(tiny.llama(torch.bfloat16, tie_word_embeddings=True), tmp_path / "original")


@pytest.fixture
def made(original, tmp_path):
    return gs.quantize(original, tmp_path / "made", progress=False)


def test_feedback_cuts_the_error_of_a_layers_outputs_and_its_scales_are_exact_in_16_bits():
    generator = torch.Generator().manual_seed(0)
    matrix, mixing = torch.randn(40, 160, generator=generator) * 1e-3, torch.randn(160, 160, generator=generator)
    seen, unseen = (torch.randn(2, 20_000, 160, generator=generator) * torch.logspace(0, -2, 160)) @ mixing
    nearest, fed = quantise_matrix(matrix, 4), quantise_matrix(matrix, 4, Hessian.of(seen))
    errors = [(unseen @ (each.values() - matrix).T).square().mean() for each in (nearest, fed)]
    assert errors[1] < 0.3 * errors[0]
    assert torch.equal(fed.scales.half().bfloat16(), fed.scales)
    assert (fed.codes.min(), fed.codes.max()) == (-8, 7)
    assert not quantise_matrix(matrix * 0, 4, Hessian.of(seen * 0)).values().any()
    amended, exact = quantise_matrix(matrix, 4, Hessian.of(seen * 0.9, seen)), unseen @ matrix.T
    assert (0.9 * unseen @ amended.values().T - exact).norm() < 0.8 * (0.9 * unseen @ fed.values().T - exact).norm()


_WHOLE_GROUPS = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
NAMES = ["Llama", "Qwen2", "Phi3", "Gemma3", "Gemma4", "Mixtral", "Qwen3Moe", "DeepseekV3", "Qwen3_5", "Lfm2Moe"]


@pytest.mark.parametrize("name", mostly_long(NAMES, "Llama", "Gemma4", "Qwen3Moe"))
@pytest.mark.parametrize("bits", [4, 8])
def test_transformers_the_engine_and_the_decorator_all_open_the_folder_and_agree(tmp_path, name, bits):
    model = tiny.model(name, **{k: size for k, size in _WHOLE_GROUPS.items() if k in tiny.ARCHITECTURES.get(name, {})})
    result = gs.quantize(saved(model, tmp_path / "original"), tmp_path / "made", bits=bits, progress=False)
    has_experts = any("expert" in key for key in model.state_dict())
    assert result.size < result.original_size / 2
    assert result.divergence < (0.3 if bits == 4 or has_experts else 0.01)  # a near tie between experts may turn
    loaded, found = hf.AutoModelForCausalLM.from_pretrained(result.path, output_loading_info=True)
    assert not any(found.values())
    with gs.Engine(result.path, mode="replay", strict=True) as engine, torch.no_grad():
        assert engine.tokenizer.chat_template == tiny.tokenizer().chat_template
        assert {weight.is_affine for weight in coded_weights(engine)} == {False}
        logits = all_logits(engine, IDS)
        with gs.mode("replay", strict=True) as scope:
            decorated = loaded(torch.tensor([IDS])).logits[0]
        assert (scope.report.ways, "quantised_linear" in scope.report.kernels) == ({"decoder": 1}, True)
        # transformers widens experts as it loads them.
        assert distance(decorated, logits) < 0.05 if has_experts else torch.equal(decorated, logits)
        assert distance(logits, loaded(torch.tensor([IDS])).logits[0]) < 0.05


def test_the_engine_holds_transformers_very_values_and_one_table(made):
    loaded = hf.AutoModelForCausalLM.from_pretrained(made.path, dtype=torch.float32)
    loaded(torch.tensor([IDS]))  # which widens its weights
    matrices = [module.weight for module in loaded.modules() if hasattr(module, "weight_scale")]
    with gs.Engine(made.path) as engine:
        for weight, expected in zip(coded_weights(engine), matrices, strict=True):
            assert torch.equal(values_of(weight, expected.shape[1])[0], expected)
        decoder = decoder_of(engine)
        assert decoder.embedding.table.codes.data_ptr() == decoder.head.linear.weights[0].codes.data_ptr()


def test_the_printed_divergence_is_of_other_text_and_beats_plain_rounding(original, tmp_path, monkeypatch):
    halves, split = [], text.split
    monkeypatch.setattr(text, "split", lambda rows: halves.extend(split(rows)) or halves)
    result = gs.quantize(original, tmp_path / "made", progress=False)
    assert not {*map(tuple, halves[0].tolist())} & {*map(tuple, halves[1].tolist())}

    def log_probabilities(name, **options):
        engine = gs.Engine(name, **options)
        return torch.cat([all_logits(engine, ids[:-1]) for ids in halves[1].tolist()]).log_softmax(1)

    truth, others = (
        log_probabilities(original),
        (log_probabilities(result.path), log_probabilities(original, quantize="int4")),
    )
    ours, plain = (float((truth.exp() * (truth - each)).sum(1).mean()) for each in others)
    assert (result.divergence, result.tokens) == (pytest.approx(ours), len(truth))
    assert ours < plain


def test_under_the_decorator_a_changed_weight_is_heard_and_a_widened_model_says_so(made):
    model, inputs = hf.AutoModelForCausalLM.from_pretrained(made.path), tiny.prompts(5)
    generate = gs.inference(mode="replay", strict=True)(lambda: model.generate(**inputs, max_new_tokens=8))
    before = generate()
    assert (
        before[0, 5:].tolist() == gs.Engine(made.path).generate(tiny.rows_of(inputs), gs.SamplingParams(8))[0].token_ids
    )
    model.model.layers[0].mlp.down_proj.weight_scale.data.mul_(-4)
    assert not torch.equal(generate(), before)
    with pytest.raises(ValueError, match="cannot judge a quantised model"):
        gs.verify(generate)
    expected = model.generate(**inputs, max_new_tokens=1)
    with gs.mode("eager") as scope:
        assert torch.equal(model.generate(**inputs, max_new_tokens=1), expected)
    assert "widened by compressed-tensors" in " ".join(scope.report.reasons)


def test_the_command_takes_a_file_and_overwrites_only_when_asked(original, tmp_path):
    def run(*more):
        return CliRunner().invoke(app, ["quantize", "--model", str(original), "--output", str(output), *more])

    output, file = tmp_path / "a/b", tmp_path / "text.txt"
    file.write_text(TEXT, "utf-16")
    done = run("--calibration", str(file))
    assert (done.exit_code, "Rounding" in done.stderr, "KL divergence from the original: 0." in done.stdout) == (
        0,
        True,
        True,
    )
    before = (output / "model.safetensors").read_bytes()
    assert f"{len(before) / 1e6:.1f} MB" in done.stdout
    assert "add --overwrite" in run("--bits", "8").stderr
    assert (output / "model.safetensors").read_bytes() == before
    assert run("--bits", "8", "--overwrite").exit_code == 0
    assert (output / "model.safetensors").stat().st_size > len(before)
    assert [path.name for path in output.parent.iterdir()] == ["b"]
    file.write_text("Too short.")
    assert "has 10 tokens, and needs 512" in run("--calibration", str(file), "--overwrite").stderr
    assert "cannot read the calibration text in" in run("--calibration", str(tmp_path / "none.txt")).stderr
    assert "must be 4 or 8" in run("--bits", "3").stderr


def test_what_is_not_a_model_of_its_making_is_never_overwritten(original, made, tmp_path):
    (notes := tmp_path / "notes").mkdir()
    (notes / "diary.txt").write_text("mine")
    (notes / "config.json").write_text('{"port": 8080}')
    for output, message in [
        (notes, "holds no model that graphswitch quantised"),
        (saved(tiny.llama(seed=1), tmp_path / "tuned"), "holds no model that graphswitch quantised"),
        (original, "holds the original"),
        (notes / "diary.txt", "is a file"),
    ]:
        with pytest.raises(ValueError, match=message):
            gs.quantize(original, output, overwrite=True)
    assert (notes / "diary.txt").read_text() == "mine"
    for model, message in [
        (made.path, "quantised already"),
        (saved(tiny.gpt2(n_embd=64), tmp_path / "gpt2"), "no Linear layers"),
        (saved(tiny.model("GraniteMoe"), tmp_path / "granite"), "experts that are stored as one tensor"),
        (saved(tiny.model("StableLm"), tmp_path / "stable"), "is not a built-in architecture"),
    ]:
        with pytest.raises(ValueError, match=message):
            gs.quantize(model, tmp_path / "never")
    assert not [path for path in tmp_path.iterdir() if "never" in path.name]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_full_disk_or_ctrl_c_leaves_the_old_folder_and_nothing_else(original, made, monkeypatch, error):
    def save_file(tensors, path, metadata):
        path.write_bytes(b"the first bytes")
        raise error

    before = {path: path.read_bytes() for path in made.path.iterdir()}
    monkeypatch.setattr(folder_module, "save_file", save_file)
    with pytest.raises(type(error)):
        gs.quantize(original, made.path, calibration=TEXT, overwrite=True, progress=False)
    assert {path: path.read_bytes() for path in made.path.iterdir()} == before
    assert sorted(path.name for path in made.path.parent.iterdir()) == ["made", "original"]


def test_a_run_that_is_killed_as_it_writes_leaves_no_folder_that_opens(original, tmp_path, monkeypatch):
    def save_file(*args):
        real(*args)
        shutil.copytree(tmp_path / "out", tmp_path / "as it was left")

    real = folder_module.save_file
    monkeypatch.setattr(folder_module, "save_file", save_file)
    gs.quantize(original, tmp_path / "out/made", calibration=TEXT, progress=False)
    [left] = (tmp_path / "as it was left").iterdir()
    assert left.name.endswith(".partial")
    with pytest.raises(ValueError, match="no config"):
        gs.Engine(left)


def test_overwriting_replaces_the_old_models_files_and_keeps_all_others_and_their_privacy(original, tmp_path):
    output = shutil.copytree(Path(__file__).parents[1] / "released/quantized-1", tmp_path / "old")
    for name in ("README.md", ".git/HEAD", "results/config.json"):
        (output / name).parent.mkdir(exist_ok=True)
        (output / name).write_text("mine")
    output.chmod(0o700), (output / "model.safetensors").chmod(0o600)
    (original / "chat_template.jinja").unlink()
    fresh = gs.quantize(original, tmp_path / "fresh", calibration=TEXT, progress=False).path
    gs.quantize(original, output, calibration=TEXT, overwrite=True, progress=False)
    assert all((output / name).read_text() == "mine" for name in ("README.md", ".git/HEAD", "results/config.json"))
    assert all((output / path.name).read_bytes() == path.read_bytes() for path in fresh.iterdir())
    assert not (output / "chat_template.jinja").exists() and not list(output.glob(".*.partial"))
    assert [path.stat().st_mode & 0o777 for path in (output, output / "model.safetensors")] == [0o700, 0o600]


def test_an_empty_folder_stays_private_and_files_that_come_meanwhile_are_kept(original, tmp_path, monkeypatch):
    def save_file(*args):
        real(*args)
        (taken / "config.json").write_text("mine")

    empty, taken, real = tmp_path / "empty", tmp_path / "taken", folder_module.save_file
    empty.mkdir(0o700), taken.mkdir()
    gs.quantize(original, empty, calibration=TEXT, progress=False)
    assert empty.stat().st_mode & 0o777 == 0o700 and gs.Engine(empty).tokenizer is not None
    monkeypatch.setattr(folder_module, "save_file", save_file)
    with pytest.raises(ValueError, match="is not empty"):
        gs.quantize(original, taken, calibration=TEXT, overwrite=True, progress=False)
    assert [path.read_text() for path in taken.iterdir()] == ["mine"]
