"""Where the tiles lie along one side of an image, and how much each counts where they overlap."""

import math
from collections.abc import Sequence
from typing import Final

import numpy as np

from onnxdrop.signature import Array

# At each inner edge, this share of an overlap counts for nothing. The blend takes what is left between the two.
_BLIND: Final = 1 / 3


def starts_along(length: int, tile: int, overlap: int, multiple: int = 1) -> list[int]:
    """Of as few tiles as overlap by so much, spread evenly. The last may reach past the end by under `multiple`."""
    if length <= tile:
        return [0]
    last, most = math.ceil((length - tile) / multiple), max((tile - overlap) // multiple, 1)
    steps = math.ceil(last / most)
    return [last * at // steps * multiple for at in range(steps + 1)]


def shortest_tile(length: int, tile: int, overlap: int, multiple: int) -> int:
    """The shortest that takes no more tiles than this one. Any more overlap than is asked for would be work lost."""
    count = len(starts_along(length, tile, overlap, multiple))
    shared = math.ceil(overlap / multiple) * (count - 1)
    return tile if count == 1 else min(math.ceil((math.ceil(length / multiple) + shared) / count) * multiple, tile)


def weights_along(starts: Sequence[int], lengths: Sequence[int]) -> list[Array]:
    """For each tile's cells. At every place they add up to 1, and they change smoothly from one tile to the next."""
    weights = [np.ones(length) for length in lengths]
    for at in range(1, len(starts)):
        shared = starts[at - 1] + lengths[at - 1] - starts[at]
        rising = np.clip(((np.arange(shared) + 0.5) / max(shared, 1) - _BLIND) / (1 - 2 * _BLIND), 0, 1)
        rising = rising**2 * (3 - 2 * rising)
        # A later tile takes its share from all that came before.
        for start, earlier in zip(starts[:at], weights, strict=False):
            tail = earlier[starts[at] - start :]
            tail *= 1 - rising[: len(tail)]
        weights[at][:shared] = rising
    return weights
