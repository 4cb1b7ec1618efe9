"""Random problems for the WindowSparse operators, and the nodes that solve them."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from onnxdrop import ops
from onnxdrop.reference import window

DTYPES = (np.float32, np.float64, np.float16)
PATTERNS = ("scattered", "edges", "few", "mixed", "same")


@dataclass
class Case:
    x: np.ndarray
    dy: np.ndarray
    w: np.ndarray
    b: np.ndarray
    a: np.ndarray
    c: np.ndarray
    scale: np.ndarray

    def nodes(self, *, bias=True, output_start=True):
        """All three operators, to the tensors y, dx, new_w and, with a bias, new_b."""
        common = {"output_start": "c" if output_start else None, "dtype": self.w.dtype}
        b, new_b = ("b", "new_b") if bias else (None, None)
        fragments = [
            ops.window_sparse("x", "w", "a", "y", output_window=self.dy.shape[1], bias=b, **common),
            ops.window_sparse_grad("dy", "w", "a", "dx", input_window=self.x.shape[1], **common),
            ops.window_sparse_accumulate(
                "w", "x", "dy", "a", "scale", "new_w", after="dx", bias=b, new_bias=new_b, **common
            ),
        ]
        return [node for fragment in fragments for node in fragment.nodes]

    def run(self, backend, *, bias=True, output_start=True, threads=1):
        outputs = dict.fromkeys(["y", "dx", "new_w", "new_b"][: 3 + bias], self.w.dtype)
        return backend.run(self.nodes(bias=bias, output_start=output_start), vars(self), outputs, threads=threads)

    def expected(self):
        return [
            window.window_sparse(self.x, self.w, self.a, self.c, self.b, output_window=self.dy.shape[1]),
            window.window_sparse_grad(self.dy, self.w, self.a, self.c, input_window=self.x.shape[1]),
            *window.window_sparse_accumulate(self.w, self.b, self.x, self.dy, self.a, self.c, self.scale, self.dy),
        ]

    def covered(self):
        """True for each weight that lies in a window."""
        mask = np.zeros(self.w.shape, bool)
        for a, c in zip(self.a, self.c, strict=True):
            mask[c : c + self.dy.shape[1], a : a + self.x.shape[1]] = True
        return mask

    def take(self, rows):
        return Case(self.x[rows], self.dy[rows], self.w, self.b, self.a[rows], self.c[rows], self.scale)


def make_case(batch, matrix, window, dtype=np.float32, pattern="scattered", seed=0, whole=False):
    """`matrix` and `window` are (rows, columns). With `whole`, values are small integers, whose sums are exact."""
    rng = np.random.default_rng(seed)

    def values(*shape):
        return (rng.integers(-4, 5, shape) if whole else rng.standard_normal(shape)).astype(dtype)

    highest = np.subtract(matrix, window)
    corners = rng.integers(0, highest + 1, (batch, 2))
    if pattern == "edges":
        corners = rng.integers(0, 2, (batch, 2)) * highest
    elif pattern != "scattered" and batch:
        shared = corners[rng.integers(0, 1 if pattern == "same" else min(3, batch), batch)]
        corners = np.where(rng.random((batch, 1)) < (0.5 if pattern == "mixed" else 0), corners, shared)
    c, a = np.ascontiguousarray(corners.T, np.int64)
    x, dy = values(batch, window[1]), values(batch, window[0])
    return Case(x, dy, values(*matrix), values(matrix[0]), a, c, np.array(-0.5, dtype))


@st.composite
def cases(draw, dtypes=DTYPES, whole=False, largest=40, least_window=1):
    window = [draw(st.integers(least_window, largest)) for _ in range(2)]
    matrix = [side + draw(st.integers(0, largest)) for side in window]
    batch, seed = draw(st.integers(0, 12)), draw(st.integers(0, 2**32))
    dtype, pattern = draw(st.sampled_from(dtypes)), draw(st.sampled_from(PATTERNS))
    case = make_case(batch, matrix, window, dtype, pattern, seed, whole)
    case.a, case.c = (starts.astype(draw(st.sampled_from([np.int64, np.int32]))) for starts in (case.a, case.c))
    case.scale = case.scale.astype(draw(st.sampled_from([dtype, np.float32])))
    return case


def assert_equal(results, expected):
    for name, result, wanted in zip(("y", "dx", "new_w", "new_b"), results, expected, strict=False):
        np.testing.assert_array_equal(result, wanted, err_msg=name, strict=True)


def assert_close(results, expected):
    """Within a few roundings of a sum's largest value; for float16, of float32's, and then one of its own."""
    for name, result, wanted in zip(("y", "dx", "new_w", "new_b"), results, expected, strict=False):
        assert result.shape == wanted.shape
        unit = np.finfo(np.promote_types(result.dtype, np.float32)).eps
        size = max(1, float(np.nanmax(np.abs(wanted), initial=0)))
        rounding = float(np.finfo(result.dtype).eps)
        np.testing.assert_allclose(result.astype(np.float64), wanted, rounding, 16 * unit * size, err_msg=name)
