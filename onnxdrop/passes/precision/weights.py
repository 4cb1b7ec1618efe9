"""A matrix of weights in 8 bits, with a step for each column."""

from concurrent.futures import ThreadPoolExecutor
from typing import Final

import numpy as np
from numpy.typing import NDArray

from onnxdrop.reference.int8 import GROUP_BOUND, GROUPS, LEAST_REACH, PARTS, Floats, mix
from onnxdrop.runtime.runner import cores

# Mixing twice multiplies by PARTS, so this undoes what happens to the rows of the other factor.
_UNMIX: Final = mix(np.eye(PARTS, dtype=np.float32)) / np.float32(PARTS)
# Rounding may add half a step to each weight of a group.
_TOP_SUM: Final = np.float32(GROUP_BOUND - GROUPS[0].sum() / 2)
# The columns that are worked on at a time. The copies then stay in the cache, and BLAS starts no threads.
_WIDTH: Final = 128
# More would mostly wait for the interpreter.
_MOST_THREADS: Final = 4


def quantize_weights(values: Floats) -> tuple[NDArray[np.int8], Floats] | None:
    """The levels of the mixed columns and each column's step, or None if a weight is not finite.

    A step is as small as the bound on the column's groups allows, so no processor's sums can saturate.
    """
    depth, columns = values.shape
    padded = depth + -depth % PARTS
    levels, steps = np.empty((padded, columns), np.int8), np.empty(columns, np.float32)

    def fill(first: int) -> bool:
        chosen = slice(first, min(first + _WIDTH, columns))
        width = chosen.stop - first
        piece, mixed = np.zeros((2, padded, width), np.float32)
        piece[:depth] = values[:, chosen]
        with np.errstate(invalid="ignore", over="ignore"):
            before, after = (each.reshape(PARTS, -1, width).swapaxes(0, 1) for each in (piece, mixed))
            np.matmul(_UNMIX, before, out=after)
            groups = mixed.reshape(-1, GROUPS.shape[1], width)
            # The larger of a group's positive and negative sums.
            sides = (GROUPS @ np.abs(groups) + np.abs(GROUPS @ groups)) / 2
            # One weight fits a byte if it takes at most half of the bound.
            reach = np.maximum(sides.max(axis=(0, 1), initial=LEAST_REACH), 2 * np.abs(mixed).max(axis=0))
        if not np.isfinite(reach).all():
            return False
        mixed *= _TOP_SUM / reach
        levels[:, chosen], steps[chosen] = np.rint(mixed, out=mixed), reach / _TOP_SUM
        return True

    with ThreadPoolExecutor(min(cores(), _MOST_THREADS)) as pool:
        return (levels, steps) if all(pool.map(fill, range(0, columns, _WIDTH))) else None
