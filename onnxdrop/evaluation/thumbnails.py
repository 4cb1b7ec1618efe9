"""Small pictures of some rows, for the report."""

from collections.abc import Sequence
from typing import Final

import numpy as np

from onnxdrop.calibration.examples import Examples
from onnxdrop.origins import images_in
from onnxdrop.signature import Array, InputSpec

_SIDE: Final = 96


def thumbnails(examples: Examples, specs: Sequence[InputSpec], rows: Sequence[int]) -> list[Array]:
    """uint8 [height, width, 3] for each of these positions, or none if the rows are no images."""
    if not all(row in examples.frames for row in rows):
        return []
    if examples.are_image_files:
        return [_shrunk(examples.frames[row].picture()) for row in rows]
    found = {}
    for batch in examples.source:
        if (images := images_in(batch.inputs, specs)) is not None:
            for at in np.flatnonzero(np.isin(batch.rows, rows)):
                found[int(batch.rows[at])] = _shrunk(_stretched(images[at], examples.frames[batch.rows[at]].size))
    return [found[row] for row in rows]


def _stretched(image: Array, size: tuple[int, int]) -> Array:
    """An input on any scale, from black to white. Three channels are colours, and others are averaged."""
    values = np.nan_to_num(image.astype(np.float32), posinf=0, neginf=0)
    values = values if values.shape[:2] == size and values.shape[2] <= 4 else np.moveaxis(values, 0, 2)
    values = values if values.shape[2] == 3 else values.mean(axis=2, keepdims=True).repeat(3, 2)
    return np.asarray((values - values.min()) * (255 / (np.ptp(values) or 1)))


def _shrunk(picture: Array) -> Array:
    """By the means of blocks of pixels."""
    step = -(-max(picture.shape[:2]) // _SIDE)
    for axis in (0, 1):
        starts = np.arange(0, picture.shape[axis], step)
        sizes = np.diff(starts, append=picture.shape[axis])
        picture = np.add.reduceat(picture, starts, axis, np.float32) / np.expand_dims(sizes, (1 - axis, 2))
    return np.asarray(np.rint(picture), np.uint8)
