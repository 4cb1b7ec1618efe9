"""Tiles for a task that lists objects.

The image is also run at half its size, and so on until it fits one tile. So an object of any size lies whole in a tile.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Final

import numpy as np

from onnxdrop.origins import ReadWindow, Scene, window_of
from onnxdrop.predict.tiles.grid import starts_along
from onnxdrop.signature import Array, is_float

# The share of their side by which tiles overlap.
_OVERLAP: Final = 1 / 4


def levels(scene: Scene) -> Iterator[Scene]:
    """The image, and ever smaller copies."""
    yield scene
    while len(_corners(scene.size, scene.tile)) > 1:
        yield (scene := _halved(scene))


def tile_count(scene: Scene) -> int:
    """At all levels."""
    size, total = scene.size, 1
    while (count := len(_corners(size, scene.tile))) > 1:
        size, total = (-(-size[0] // 2), -(-size[1] // 2)), total + count
    return total


def tiles_of(scene: Scene) -> Iterator[tuple[Array, tuple[tuple[int, int, int, int], int, float]]]:
    """Each with its `window`, `shrink` and `smallest`, as a TilePart has them."""
    height, width = scene.size
    for halvings, level in enumerate(levels(scene)):
        shrink, read = 2**halvings, level.open()
        # The level before holds an object whole if it is no longer than its overlap, which is twice this.
        smallest = _OVERLAP * min(scene.tile) * shrink / 4 if halvings else 0
        for top, left in _corners(level.size, level.tile):
            right, bottom = min((left + level.tile[1]) * shrink, width), min((top + level.tile[0]) * shrink, height)
            yield level.tile_at(read, top, left), ((left * shrink, top * shrink, right, bottom), shrink, smallest)


def _corners(size: tuple[int, int], tile: tuple[int, int]) -> list[tuple[int, int]]:
    tops, lefts = (starts_along(length, side, int(_OVERLAP * side)) for length, side in zip(size, tile, strict=True))
    return list(itertools.product(tops, lefts))


def _halved(scene: Scene) -> Scene:
    """Each pixel is the mean of four. An odd side repeats its last."""
    axes, strips = scene.axes, []
    for _, strip in scene.strips(2):
        means = strip.astype(np.float32)
        for axis in axes:
            first = np.arange(0, means.shape[axis], 2)
            means = (means.take(first, axis) + means.take(first + 1, axis, mode="clip")) / 2
        strips.append((means if is_float(strip.dtype) else np.rint(means)).astype(strip.dtype))
    image = np.concatenate(strips, axes[0])

    def opened() -> ReadWindow:
        return lambda top, left, bottom, right: image[window_of(axes, slice(top, bottom), slice(left, right))]

    return replace(scene, size=(image.shape[axes[0]], image.shape[axes[1]]), open=opened)
