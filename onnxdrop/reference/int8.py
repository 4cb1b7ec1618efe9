"""The two operators around a product in 8 bits, in NumPy.

`X @ W + bias` is `rescale((levels - 128) @ weight_levels, steps, column_steps, bias)`. Before rounding, each row of X
and each column of W goes through the same Hadamard transform. That leaves the product as it is, and spreads an outlier
over 16 places, so that it no longer sets a step under which the other values vanish.
"""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

PARTS: Final = 16
ZERO_LEVEL: Final = 128
TOP_LEVEL: Final = np.float32(127)
# Keeps the inverse of a step finite.
LEAST_REACH: Final = np.float32(1e-30)


def mix(x: Floats) -> Floats:
    """Pad the last axis with zeros to 16 equal parts, and replace halves by their sum and difference four times."""
    x = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % PARTS)])
    shape = x.shape
    for pieces in (2, 4, 8, PARTS):
        halves = x.reshape(-1, 2, shape[-1] // pieces)
        x = np.stack([halves[:, 0] + halves[:, 1], halves[:, 0] - halves[:, 1]], axis=1)
    return x.reshape(shape)


def quantize_rows(x: Floats) -> tuple[NDArray[np.uint8], Floats]:
    """The levels of the mixed rows, and each row's step. A row that is not finite has the step NaN."""
    with np.errstate(invalid="ignore", over="ignore"):
        mixed = mix(x)
        reach = np.maximum(np.abs(mixed).max(axis=-1, keepdims=True), LEAST_REACH)
        finite = np.isfinite(reach)
        levels = np.where(finite, np.rint(mixed * (TOP_LEVEL / reach)), 0) + ZERO_LEVEL
    return levels.astype(np.uint8), np.where(finite, reach / TOP_LEVEL, np.float32("nan"))


def rescale(sums: NDArray[np.int32], row_steps: Floats, column_steps: Floats, bias: Floats) -> NDArray[Any]:
    return sums.astype(np.float32) * column_steps * row_steps + bias
