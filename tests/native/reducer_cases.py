"""Samples for each reading, and the reducer's operators as functions of arrays."""

import numpy as np
from onnx import helper
from scipy import special

from onnxdrop import schema
from onnxdrop.reference import reducer as reference
from onnxdrop.schema import Reading
from tests.native.backends import make_model, run_session

NO_SUMS = np.zeros((0, 0, 0))
FIELDS = schema.STATISTICS_FIELDS


def make_samples(reading, shape, dtype=np.float32, seed=0):
    samples, *rest = shape
    rng = np.random.default_rng(seed)
    x = 3 * rng.standard_normal(rest) + rng.standard_normal((samples, *rest))
    if reading == Reading.PROBABILITIES and x.size:
        x = special.softmax(x, axis=2)
    elif reading == Reading.INDEPENDENT_PROBABILITIES:
        x = special.expit(x)
    elif reading == Reading.INDEPENDENT_LOG_PROBABILITIES:
        x = special.log_expit(x)
    return x.astype(dtype)


class Reducer:
    def __init__(self, backend, reading, dtype=np.float32, squares=1, checked=0, threads=1):
        self.reading, self.squares, self.checked = reading, squares, checked
        common = {"domain": schema.MC_DOMAIN, "reading": int(reading), "squares": squares}
        adding = helper.make_node(schema.ACCUMULATE, ["x", "sums"], ["new"], checked=checked, **common)
        finishing = helper.make_node(schema.STATISTICS, ["sums"], FIELDS, **common)
        self.adding = backend.session(make_model([adding], {"x": dtype, "sums": float}, {"new": float}), threads)
        self.finishing = backend.session(
            make_model([finishing], {"sums": float}, dict.fromkeys(FIELDS, float)), threads
        )

    def accumulate(self, x, sums=NO_SUMS):
        return run_session(self.adding, {"x": x, "sums": sums})[0]

    def statistics(self, sums):
        return dict(zip(FIELDS, run_session(self.finishing, {"sums": sums}), strict=True))

    def __call__(self, x):
        return self.statistics(self.accumulate(x))

    def tolerance(self, x):
        """Relative, of one probability."""
        may_be_single = self.reading in (Reading.LOGITS, Reading.PROBABILITIES) and x.shape[3] > 1 and x.itemsize <= 4
        return 5e-6 if may_be_single else 1e-12

    def assert_as_defined(self, x):
        """Each operator alone, with the samples in two calls."""
        sums = self.accumulate(x[len(x) // 2 :], self.accumulate(x[: len(x) // 2]))
        expected = reference.accumulate(x, NO_SUMS, self.reading, self.squares, self.checked)
        assert sums.shape == expected.shape
        moments, tolerance = 1 + 3 * x.shape[2], self.tolerance(x)
        np.testing.assert_allclose(sums[:, :moments], expected[:, :moments], rtol=1e-13)
        if x.shape[2]:
            np.testing.assert_allclose(sums[:, moments:], expected[:, moments:], tolerance, tolerance * len(x) / 10)

        wanted = reference.statistics(sums, self.reading, self.squares)
        for (name, actual), value in zip(self.statistics(sums).items(), wanted, strict=True):
            # The root and the arc cosine magnify a last bit.
            slack = 3e-8 if name in ("probs_stderr", "angular_spread") else 1e-13
            np.testing.assert_allclose(actual, value, rtol=1e-12, atol=slack, err_msg=name, strict=True)
            if name in ("entropy", "mutual_information"):
                assert not np.signbit(actual[~np.isnan(actual)]).any()
