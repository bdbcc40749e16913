"""Files that a release wrote still open, whole."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from quantised_files import coded_weights
from released import formats
from released.formats import generate, json_lines, lost_fields

import graphswitch as gs
from graphswitch.ops.quantised import matrices_of


@pytest.fixture(params=formats.RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    """A copy of its files, and a model with other weights, so that a result which is made again would differ."""
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    formats.save_model(seed=1)


def afresh(prompts, *options):
    generate(prompts, "fresh.jsonl", *options)
    return json_lines("fresh.jsonl")


def test_resume_cannot_tell_whose_results_have_no_fingerprint_and_changes_nothing(release):
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    assert "there is no telling" in generate("prompts.jsonl", "results.jsonl", "--resume", status=2).output
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_resume_keeps_what_only_a_stored_journal_has(release):
    _, *entries = json_lines("killed.jsonl.partial")
    stored = {index: result for index, _, result in entries}
    assert sorted(stored) == [0, 2, 3] and len(json_lines("killed.jsonl")) == 1
    generate("killed-prompts.jsonl", "killed.jsonl", "--resume")
    fresh = afresh("killed-prompts.jsonl")
    assert json_lines("killed.jsonl") == [stored[0], fresh[1], stored[2], stored[3]]
    assert all(result != fresh[index] for index, result in stored.items())
    assert not Path("killed.jsonl.partial").exists()


def test_a_stored_journal_still_refuses_changed_settings_and_prompts(release):
    refusal = generate("killed-prompts.jsonl", "killed.jsonl", "--resume", "--temperature", "0.5", status=2)
    assert "temperature" in refusal.output
    refusal = generate("prompts.jsonl", "killed.jsonl", "--resume", "--schema", "{}", status=2)
    assert "began with json_schema None" in refusal.output
    Path("changed.jsonl").write_text(Path("killed-prompts.jsonl").read_text().replace("second", "other"))
    assert "line 3" in generate("changed.jsonl", "killed.jsonl", "--resume", status=2).output


def test_results_and_logits_are_written_as_they_were(release):
    def layouts(folder):
        tensors = {path.name: torch.load(path) for path in Path(folder).iterdir()}
        return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}

    fresh = afresh("prompts.jsonl", "--save-logits", "fresh")
    for stored, today in zip(json_lines("results.jsonl"), fresh, strict=True):
        for result in (stored, today):  # its keys are token ids, which depend on the weights
            result["top_logprobs"] = [list(place.values()) for place in result.get("top_logprobs", ())]
        assert lost_fields(stored, today) == []
    assert layouts("fresh") == layouts("logits")


def test_compare_logits_reads_every_stored_step(release):
    assert gs.compare_logits("logits", "logits").modes["actual"].verdict == "identical bits"
    for step in range(3):
        formats.spoil_logits("logits", f"spoilt{step}", step)
        actual = gs.compare_logits("logits", f"spoilt{step}").modes["actual"]
        assert [(flip.step, flip.row) for flip in actual.flips] == [(step, row) for row in range(3)]


@pytest.mark.parametrize(
    ("name", "verify"), [("verify-model.json", formats.verify_model), ("verify-logits.json", formats.verify_logits)]
)
def test_verify_prints_every_stored_field_under_the_same_format_number(release, name, verify):
    stored, today = json.loads(Path(name).read_text()), json.loads(verify())
    assert lost_fields(stored, today) == []
    assert (today["format"], today["ok"]) == (stored["format"], stored["ok"])


def test_a_lost_or_retyped_field_is_caught_and_a_new_one_is_accepted():
    stored = {"flips": [{"row": 0}]}
    assert lost_fields(stored, {"flips": [{"line": 0}]}) == ["$.flips[0].row is gone"]
    assert lost_fields(stored, {"flips": [{"row": "0"}]}) == ["$.flips[0].row was int, and is str"]
    assert lost_fields(stored, {"flips": [{"row": 4, "new": 1}], "new": 1}) == []


def test_a_folder_in_the_first_form_that_quantize_wrote_opens_with_the_same_weights():
    folder = Path(__file__).with_name("quantized-1")
    with gs.Engine(folder, strict=True) as engine:
        values = torch.cat([matrices_of(weight).flatten() for weight in coded_weights(engine)])
        assert hashlib.sha256(values.numpy().tobytes()).hexdigest() == (folder / "weights.sha256").read_text().strip()
        assert engine.generate("a", gs.SamplingParams(2))[0].finish_reason == "length"
