"""Blending the statistics of overlapping tiles into one map, of which only a band is held at a time.

Statistics are blended, and not samples: the mean of two tiles' samples would vary less than either, and show as a seam.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Final, NamedTuple

import numpy as np

from onnxdrop.graph.geometry import Size
from onnxdrop.origins import window_of
from onnxdrop.predict.tiles.grid import weights_along
from onnxdrop.signature import Array
from onnxdrop.tasks import task_named
from onnxdrop.tasks.common.estimate import Estimate, axes_in_field, statistics_of

# Their squares are blended, so that they stay the roots of what they were.
_ROOTS: Final = ("std", "stderr", "probs_stderr")


class Cells(NamedTuple):
    """Where the tiles lie along one side of a map."""

    starts: Sequence[int]
    lengths: Sequence[int]

    @property
    def total(self) -> int:
        return self.starts[-1] + self.lengths[-1]


class Blender:
    """Takes one field of each tile, row by row, and gives back the part that no later tile reaches."""

    def __init__(self, down: Cells, across: Cells) -> None:
        self._down, self._across = down, across
        self._weights = weights_along(*down), weights_along(*across)
        # What earlier tiles add to the next one on the right, and to the next one below in each column.
        self._pending: dict[tuple[str, int | None], Array] = {}

    def add(self, row: int, column: int, field: str, values: Array, axes: Size) -> Array:
        values = values[window_of(axes, slice(self._down.lengths[row]), slice(self._across.lengths[column]))]
        values = self._along(values, axes[1], self._across.starts, column, self._weights[1][column], (field, None))
        return self._along(values, axes[0], self._down.starts, row, self._weights[0][row], (field, column))

    def _along(
        self, values: Array, axis: int, starts: Sequence[int], at: int, weights: Array, key: tuple[str, int | None]
    ) -> Array:
        if len(starts) == 1:
            return values
        # Where a tile counts for nothing, its infinities must not either.
        blended, moved = np.zeros_like(values), np.moveaxis(values, axis, -1)
        part = np.multiply(moved, weights, out=np.moveaxis(blended, axis, -1), where=weights > 0)
        if at:
            earlier = self._pending.pop(key)
            part[..., : earlier.shape[-1]] += earlier
        if at + 1 < len(starts):
            part, rest = np.split(part, [starts[at + 1] - starts[at]], -1)
            self._pending[key] = rest.copy("K")
        return np.moveaxis(part, -1, axis)


def blend(
    blender: Blender, row: int, column: int, tile: Estimate, axes: Size, is_wanted: Callable[[str], bool]
) -> Estimate:
    """The estimate of the part of the map that this tile completes. A field that is not wanted is NaN."""
    found: dict[str, Any] = {}
    places = {name: own for name in statistics_of(tile) if (own := axes_in_field(tile, name, axes))}
    for name in (name for name in places if is_wanted(name) and name != "entropy"):
        values = getattr(tile, name)
        values = blender.add(row, column, name, values**2 if name in _ROOTS else values, places[name])
        found[name], size = np.sqrt(values) if name in _ROOTS else values, [values.shape[at] for at in places[name]]
    if is_wanted("entropy") and "entropy" in places:
        found["entropy"] = _entropy(found["probs"], tile.class_axis if task_named(tile.task).exclusive else None)
    for name in (name for name in places if name not in found):
        shape = np.array(getattr(tile, name).shape)
        shape[list(places[name])] = size
        found[name] = np.broadcast_to(np.nan, tuple(shape))
    return replace(tile, **found, taps=())


def _entropy(probs: Array, axis: int | None) -> Array:
    """That of the blended probabilities, which is higher than the tiles' own where they disagree."""

    def surprise(chances: Array) -> Array:
        return np.asarray(-chances * np.log(np.maximum(chances, np.finfo(np.float64).tiny)))

    if axis is not None and probs.shape[axis] > 1:
        return np.asarray(np.abs(surprise(probs).sum(axis)))
    binary = np.abs(surprise(probs) + surprise(np.maximum(1 - probs, 0)))
    return np.asarray(binary if axis is None else binary.squeeze(axis))
