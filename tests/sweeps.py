"""Which tests run where: in `make test` or `make test-long`, and with which transformers."""

import pytest
import tiny
import transformers
from packaging.version import Version


def mostly_long(cases, *kept):
    """The cases as parameters. All but those `kept` are marked long."""
    assert all(case in cases for case in kept)
    return [
        pytest.param(*case if type(case) is tuple else [case], marks=() if case in kept else pytest.mark.long)
        for case in cases
    ]


def has_transformers(version):
    return Version(transformers.__version__) >= Version(version)


def since_transformers(version, reason):
    return pytest.mark.skipif(not has_transformers(version), reason=reason)


needs_images = since_transformers("5.18", "earlier transformers cannot encode images apart from a call")
graph_is_long = pytest.mark.parametrize("mode", mostly_long(tiny.SWITCHED, "eager", "replay", "reference"))
"""Every mode, for a test that would compile shapes of its own for a feature that another test already compiles."""
