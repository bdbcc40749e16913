import pytest
import tiny
import torch

import graphswitch as gs


@pytest.fixture
def compare(tmp_path):
    def run(expected, actual, **options):
        for name, logits in {"expected": expected, "actual": actual}.items():
            (tmp_path / name).mkdir()
            (tmp_path / name / ".DS_Store").write_text("")
            for step, tensor in enumerate(logits):
                torch.save(tensor.clone(), tmp_path / name / f"logits_{step}.pth")
        return gs.compare_logits(tmp_path / "expected", str(tmp_path / "actual"), **options).modes["actual"]

    return run


def steps(mode="eager", dtype=torch.float32):
    return tiny.logits(tiny.llama(dtype), tiny.prompts(5, 7), mode, max_new_tokens=12).transpose(0, 1)


@pytest.mark.parametrize(("mode", "verdict"), [("replay", "identical bits"), ("stock", "within rounding")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sound_runs_agree(compare, mode, verdict, dtype):
    assert compare(steps(dtype=dtype), steps(mode, dtype), dtype=dtype).verdict == verdict


@pytest.mark.parametrize("error", [0.1, torch.nan])
def test_the_first_step_that_is_off_is_named(compare, error):
    actual = steps()
    actual[10:, 1, 5] -= error
    result = compare(steps(), actual)
    assert (result.verdict, result.fault.step, result.fault.detail[:5]) == ("diverged", 10, "row 1")


def test_a_row_is_not_followed_past_a_near_tie(compare):
    expected = torch.tensor([[[2.0, 2.0001, 0.0]], [[1.0, 0.0, 0.0]]])
    result = compare(expected, torch.tensor([[[2.0001, 2.0, 0.0]], [[0.0, 0.0, 9.0]]]))
    assert result.verdict == "within rounding"
    assert [(flip.step, flip.picked, flip.near_tie) for flip in result.flips] == [(0, 0, True)]


@pytest.mark.parametrize(("cut", "detail"), [(slice(3), "no file for this step"), ((..., slice(9)), "shapes")])
def test_a_missing_step_or_another_shape_diverges(compare, cut, detail):
    assert detail in compare(steps(), steps()[cut]).fault.detail


def test_what_is_not_saved_logits_is_refused(tmp_path):
    with pytest.raises(ValueError, match="is not a folder"):
        gs.compare_logits(tmp_path / "none", tmp_path / "none")
    with pytest.raises(ValueError, match="no files named like"):
        gs.compare_logits(tmp_path, tmp_path)
    (tmp_path / "logits_0.pth").write_text("text")
    with pytest.raises(ValueError, match="cannot read"):
        gs.compare_logits(tmp_path, tmp_path)
    torch.save({"logits": torch.ones(3)}, tmp_path / "logits_0.pth")
    with pytest.raises(ValueError, match="must hold a floating tensor"):
        gs.compare_logits(tmp_path, tmp_path)
