"""Splits a broad parametrisation between `make test` and `make test-long`."""

import pytest
import tiny


def mostly_long(cases, *kept):
    """The cases as parameters. All but those `kept` are marked long."""
    assert all(case in cases for case in kept)
    return [
        pytest.param(*case if type(case) is tuple else [case], marks=() if case in kept else pytest.mark.long)
        for case in cases
    ]


graph_is_long = pytest.mark.parametrize("mode", mostly_long(tiny.SWITCHED, "eager", "replay", "reference"))
"""Every mode, for a test that would compile shapes of its own for a feature that another test already compiles."""
