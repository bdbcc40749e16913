"""Every causal architecture of transformers that shrinks and runs on stock."""

import json

import census
import pytest

pytestmark = pytest.mark.long


def test_none_is_wrong_nearly_all_are_swapped_and_most_are_captured():
    surveys = [found for found in map(census.survey, census.MODEL_TYPES) if found]
    assert {each["class"]: each["errors"] for each in surveys if not max(each["errors"].values()) < 1e-4} == {}
    ways = census.summary(surveys)
    assert len(ways) >= 170
    assert sum(eager != "stock" for eager, _, _ in ways.values()) >= 0.95 * len(ways)
    assert sum(replay in ("decoder", "traced") for _, replay, _ in ways.values()) >= 0.8 * len(ways)
    assert ways == json.loads(census.FILE.read_text()), "run tests/census.py, and then docs/generated.py"
