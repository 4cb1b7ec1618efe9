"""Rows that are run in tiles. A batch holds one tile in place of each, so that no large image is converted whole."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxdrop.cells import objects
from onnxdrop.data import fit
from onnxdrop.data.feed import Chunk, Context, Role
from onnxdrop.errors import InputError, OptionError
from onnxdrop.origins import Frame, ReadWindow, Scene, frame_of, spatial_axes, window_of
from onnxdrop.signature import Array, InputSpec


class Tiled:
    """An image input whose rows come in tiles of a side.

    Attributes:
        spec: the input as a file may fill it, with any height and width.
    """

    def __init__(self, spec: InputSpec, side: int, context: Context) -> None:
        if context.options.remembered and context.options.remembered.resized:
            raise InputError(
                "the calibration was made on resized images, and does not hold for tiles, which are not. Calibrate "
                f"again with --tile {side}, or leave that option out."
            )
        context.used.add("tile")
        pattern = fit.row_pattern(spec)
        if pattern is None or len(pattern) not in (2, 3):
            raise OptionError(f"--tile is for images, but input {spec.name!r} is {spec.describe()}. Leave it out.")
        self.axes, shape = spatial_axes(pattern), list(spec.shape or ())
        height, width = (size if isinstance(size := pattern[axis], int) else None for axis in self.axes)
        if height and width and side not in (height, width):
            raise OptionError(
                f"input {spec.name!r} takes exactly {height} x {width} pixels, so tiles have that size. Give --tile "
                f"{height}, not {side}."
            )
        self._tile, self._is_fixed = (height or side, width or side), (bool(height), bool(width))
        shape[self.axes[0]], shape[self.axes[1]] = "height", "width"
        self.spec = replace(spec, shape=tuple(shape))

    def chunk(self, size: tuple[int, int], opener: Callable[[], ReadWindow]) -> Chunk:
        """Of one image. The tile at its centre stands for it."""
        scene = Scene(size, self._tile, self._is_fixed, self.axes, opener)
        top, left = (max(side - tile, 0) // 2 for side, tile in zip(size, self._tile, strict=True))
        return {self.spec.name: scene.tile_at(opener(), top, left)[None], Role.SCENE: objects([scene])}

    def array_chunk(self, row: Callable[[], Array], convert: Callable[[Array], Array]) -> Chunk:
        """Of the image that `row` gives as it is stored. `convert` makes rows of that into the model's input."""
        height, width = (row().shape[axis] for axis in self.axes)

        def read(top: int, left: int, bottom: int, right: int) -> Array:
            part = np.array(row()[window_of(self.axes, slice(top, bottom), slice(left, right))])
            return np.asarray(convert(part[None])[0])

        def picture() -> Array:
            return frame_of(row()[None] if row().ndim == 2 else row()).picture()

        frame = Frame((height, width), (height, width), (0, 0, width, height), picture)
        return self.chunk((height, width), lambda: read) | {Role.ORIGIN: objects([frame])}
