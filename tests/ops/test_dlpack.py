import numpy as np
import pytest
import torch

import graphswitch as gs
from graphswitch import ops

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def test_arrays_go_in_and_come_out_with_no_copy(mode):
    residual, weight = np.ones((3, 4), np.float32), np.ones(4, np.float32)
    with gs.mode(mode, strict=True) as scope:
        normed = ops.rms_norm(X, weight, 1e-6, residual)
        mixed = ops.linear(torch.from_numpy(X), [ops.Dense(X)])
    assert isinstance(normed, np.ndarray) and not normed.flags.owndata
    np.testing.assert_array_equal(residual, X + 1)
    np.testing.assert_allclose(normed, ops.rms_norm(torch.from_numpy(X + 1), torch.ones(4), 1e-6), rtol=1e-6)
    np.testing.assert_array_equal(mixed, X @ X.T)
    assert ("definition" in scope.report.kernels["linear"]) == (mode == "reference")


def test_a_read_only_array_is_read_and_never_written(mode):
    frozen = X.copy()
    frozen.flags.writeable = False
    with gs.mode(mode, strict=True):
        np.testing.assert_array_equal(ops.activation(frozen, "relu"), X)
        with pytest.raises(ValueError, match="residual is written in place, but the array is read-only"):
            ops.rms_norm(X, X[0], 1e-6, frozen)
        with pytest.raises(ValueError, match="x has a negative stride"):
            ops.activation(X[::-1], "relu")
    np.testing.assert_array_equal(frozen, X)
