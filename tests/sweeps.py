"""Splits a broad parametrisation between `make test` and `make test-long`."""

import pytest


def mostly_long(cases, *kept):
    """The cases as parameters. All but those `kept` are marked long."""
    assert all(case in cases for case in kept)
    return [
        pytest.param(*case if type(case) is tuple else [case], marks=() if case in kept else pytest.mark.long)
        for case in cases
    ]
