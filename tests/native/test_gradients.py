"""DropoutGrad is the derivative of Dropout. tests/real/test_torch_dropout.py compares it with PyTorch's autograd."""

import numpy as np
import pytest

from onnxdrop import ops, schema
from tests.native.dropout_cases import random_keys, random_tensor, run_dropout


@pytest.mark.parametrize("active", [True, False])
@pytest.mark.parametrize("where", [{}, {"shared_axes": [2]}, {"batch_axis": 1, "shared_axes": [0]}], ids=str)
@pytest.mark.parametrize("variant", schema.VARIANTS)
def test_finite_differences(backend, variant, where, active):
    x = np.resize(np.float64([0, 2, -3, -4, 0]), (4, 6, 5))
    dy, step = random_tensor(x.shape, np.float64), 1e-5

    def run(values, build=ops.dropout):
        return run_dropout(backend, values, 0.3, random_keys(2), active, build, variant=variant, site=9, **where)

    # The operators act on each element alone, so one pair of runs gives the whole diagonal.
    slope = (run(x + step) - run(x - step)) / (2 * step)
    assert (slope == 0).any() == active
    assert (slope[x == 0] != 0).any()
    np.testing.assert_allclose(run(dy, ops.dropout_grad), slope * dy, rtol=1e-8)
    second = (run(dy + step, ops.dropout_grad) - run(dy - step, ops.dropout_grad)) / (2 * step)
    np.testing.assert_allclose(second, slope, rtol=1e-8)
