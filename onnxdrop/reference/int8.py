"""The operators of a product in 8 bits, in NumPy, and the form of its weights.

`X @ W + bias` is `rescale((levels - 64) @ weight_levels, steps, column_steps, bias)`. Before rounding, each row of X
and each column of W goes through the same Hadamard transform. That leaves the product as it is, and spreads an outlier
over 64 places, so that it no longer sets a step under which the other values vanish.
"""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

PARTS: Final = 64
# Levels leave their eighth bit to the weights: a level's error averages out over samples, and a weight's stays.
ZERO_LEVEL: Final = 64
TOP_LEVEL: Final = np.float32(63)
# Keeps the inverse of a step finite.
LEAST_REACH: Final = np.float32(1e-30)

PANEL_COLUMNS: Final = 16
DEPTH_RUN: Final = 4
# Of 16 rows of weights, x86 without VNNI can add the products of a column's rows 0, 1, 4, 5, 8, 9, 12 and 13 in one
# 16-bit sum, and those of the others in another. Each of the two rows here marks such a group.
GROUPS: Final = np.array([[1, 1, 0, 0] * 4, [0, 0, 1, 1] * 4], np.float32)
# The most that a group's positive weights may add up to, and its negative ones: 127 * 256 fits 16 bits.
GROUP_BOUND: Final = 256


def mix(x: Floats) -> Floats:
    """Pad the last axis with zeros to 64 equal parts, and replace halves by their sum and difference six times."""
    x = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % PARTS)])
    shape = x.shape
    for pieces in (2, 4, 8, 16, 32, PARTS):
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


def as_panels(weights: NDArray[np.int8]) -> NDArray[np.int8]:
    """[depth, columns] as [panels, depth / 4, 16, 4], with columns of zeros to fill the last panel."""
    padded = np.pad(weights, [(0, 0), (0, -weights.shape[1] % PANEL_COLUMNS)])
    runs = padded.reshape(len(weights) // DEPTH_RUN, DEPTH_RUN, -1, PANEL_COLUMNS)
    return np.ascontiguousarray(runs.transpose(2, 0, 3, 1))


def multiply_levels(
    levels: NDArray[np.uint8],
    panels: NDArray[np.int8],
    column_sums: NDArray[np.int32],
    row_steps: Floats,
    column_steps: Floats,
    bias: Floats,
) -> NDArray[Any]:
    """MatMulInteger and `rescale` in one. The result is defined only for weights within `GROUP_BOUND`."""
    weights = panels.transpose(1, 3, 0, 2).reshape(levels.shape[-1], -1)[:, : len(column_sums)]
    sums = levels.astype(np.int32) @ weights.astype(np.int32) - ZERO_LEVEL * column_sums
    return rescale(sums, row_steps, column_steps, bias)
