"""Images of any size: padded at the bottom and the right to what the net takes, with its maps cut back to them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Final, TypeVar

import numpy as np

from onnxdrop.errors import InputError
from onnxdrop.graph.geometry import Geometry, Size
from onnxdrop.runtime.memory import lack_of
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Estimate, axes_in_field, statistics_of

# Nobody needs to be told that a smaller image does not fit.
_LARGE_PIXELS: Final = 1 << 20
# Measured: the runtime holds about so many times the tensors that are in use, and a value of an output takes so many
# bytes as samples, sums and statistics.
_HELD_TENSORS, _BYTES_A_VALUE = 1.5, 96

_E = TypeVar("_E", bound=Estimate)


class Padding:
    """For one call's inputs.

    Attributes:
        feeds: what the model gets. Padding repeats the last row and column, and so adds no edge and no object.
    """

    def __init__(self, geometry: Geometry | None, feeds: dict[str, Array], *, is_tile: bool) -> None:
        self.feeds, self._geometry, self._added = feeds, geometry, (0, 0)
        image = feeds.get(geometry.image.name) if geometry else None
        if geometry is None or image is None or image.ndim != len(geometry.image.shape or ()):
            return
        size = geometry.size_of(image.shape)
        padded = geometry.padded(size)
        if math.prod(padded) > _LARGE_PIXELS:
            _check_memory(geometry, size, padded, is_tile=is_tile)
        if padded == size or 0 in size:
            return
        self._added = padded[0] - size[0], padded[1] - size[1]
        self.feeds = dict(feeds)
        for name in (name for name in geometry.alike if geometry.size_of(feeds[name].shape) == size):
            widths = np.zeros((feeds[name].ndim, 2), np.int64)
            widths[list(geometry.axes), 1] = self._added
            self.feeds[name] = np.pad(np.asarray(feeds[name]), widths, "edge")

    def outputs(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        maps = self._maps(outputs)
        return {name: self._cut(name, v, maps[name]) if name in maps else v for name, v in outputs.items()}

    def estimates(self, estimates: Mapping[str, _E]) -> dict[str, _E]:
        found = dict(estimates)
        for name, axes in self._maps(estimates).items():
            cut: dict[str, Any] = {
                field: self._cut(name, values, own)
                for field, values in statistics_of(found[name]).items()
                if (own := axes_in_field(found[name], field, axes))
            }
            found[name] = replace(found[name], **cut)
        return found

    def _maps(self, outputs: Mapping[str, object]) -> dict[str, Size]:
        maps = self._geometry.maps if self._geometry and any(self._added) else {}
        return {name: each.axes for name, each in maps.items() if name in outputs}

    def _cut(self, name: str, values: Array, axes: Size) -> Array:
        """A cell stays if any of it lies over the image."""
        assert self._geometry is not None
        kept = [slice(None)] * values.ndim
        for axis, added, scale in zip(axes, self._added, self._geometry.maps[name].scale, strict=True):
            kept[axis] = slice(max(values.shape[axis] - math.floor(added * scale), 0))
        return values[tuple(kept)]


def _check_memory(geometry: Geometry, size: Size, padded: Size, *, is_tile: bool) -> None:
    tensors, values = geometry.bytes_at(padded)
    if lack := lack_of(_HELD_TENSORS * tensors + _BYTES_A_VALUE * values):
        way_out = "Give --tile 512 to run masks, maps or boxes in tiles, or shrink it with --image-size"
        raise InputError(
            f"{'a tile' if is_tile else 'an image'} of {size[0]:,} x {size[1]:,} pixels needs {lack}. "
            f"{'Give a smaller --tile' if is_tile else way_out}."
        )
