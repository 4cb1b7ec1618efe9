"""Masks and maps of values, from tiles."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, Final

import numpy as np

from onnxdrop.batch import Batch
from onnxdrop.engine.context import Tile
from onnxdrop.engine.engine import Engine, Estimates, Feeds
from onnxdrop.engine.layout import INDEPENDENT
from onnxdrop.errors import InputError
from onnxdrop.graph.geometry import Map, Size
from onnxdrop.origins import Scene, frame_of, window_of
from onnxdrop.predict.fields import Decoded, Fields
from onnxdrop.predict.tiles.cutting import SampleTiles, geometry_of, not_for_tiles, tile_ids, with_tiles
from onnxdrop.predict.tiles.grid import shortest_tile, starts_along
from onnxdrop.predict.tiles.joining import Blender, Cells, blend
from onnxdrop.progress import Progress
from onnxdrop.runtime.memory import lack_of
from onnxdrop.schema import CENTRE
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import axes_in_field, statistics_of, take_estimate

# Tiles overlap by so many times the net's reach, within these shares of their side.
_REACHES: Final = 4
_LEAST_OVERLAP, _WITH_ATTENTION, _MOST_OVERLAP = 1 / 8, 1 / 4, 1 / 2
# A tile is widened to so many times the reach, up to this side.
_LEAST_REACHES, _MOST_WIDENED = 8, 512
# Small tiles run together, up to so many pixels.
_BATCH_PIXELS: Final = 1 << 16


class Tiling:
    """The tiles of a batch of one image. They start at multiples of the stride, so each layer sees them as it would
    see the whole image.

    Args:
        covers: the caller's word for what a map covers.

    Attributes:
        tile: the size of all but those at the bottom and the right, which end with the image.
        starts: the tiles' tops, and their lefts.
    """

    def __init__(self, engine: Engine, batch: Batch, covers: str | None) -> None:
        assert batch.scenes is not None
        self._engine, self._batch, self._geometry = engine, batch, geometry_of(engine)
        self._scene: Scene = batch.scenes[0]
        self._maps = {name: self._map(name, covers) for name in engine.outputs}
        (height, tops), (width, lefts) = map(self._along, (0, 1))
        self.tile, self.starts = (height, width), (tops, lefts)
        if max(self.tile) > max(self._scene.tile):
            engine.notices.add(
                "wider-tiles",
                f"the net looks too far for tiles of {max(self._scene.tile)} pixels, so they are {max(self.tile)}.",
            )
        self._cells = {name: (self._cells_along(name, 0), self._cells_along(name, 1)) for name in self._maps}

    def decoded(
        self,
        sample: SampleTiles,
        row_id: int,
        fields: Fields,
        read: Collection[str],
        decode: Callable[[Estimates], dict[str, Decoded]],
        progress: Progress,
    ) -> dict[str, Decoded]:
        """Each part is decoded as soon as it is blended, so only the results exist for the whole image.

        Args:
            read: the statistics that `decode` reads, besides the probabilities.
        """

        def is_blended(output: str, field: str) -> bool:
            if field == "mean" and not self._engine.tasks[output].is_classifier:
                return True
            return field in (*read, "probs") or fields.holds(output, field)

        canvases, answers = {name: _Canvas(*cells, is_narrow=True) for name, cells in self._cells.items()}, {}
        for place, parts in self._parts(sample, row_id, is_blended, progress):
            for name, (answer, found) in decode(parts).items():
                axes, shape = self._maps[name].axes, np.array(answer.shape)
                shape[list(axes)] = canvases[name].size
                answers[name] = answer._replace(shape=tuple(shape.tolist()))
                canvases[name].paste(*place, found, {field: _axes_of(field, v, axes) for field, v in found.items()})
        return {name: Decoded(answer, canvases[name].fields) for name, answer in answers.items()}

    def estimates(self, sample: SampleTiles, row_id: int, progress: Progress) -> Estimates:
        canvases = {name: _Canvas(*cells) for name, cells in self._cells.items()}
        for place, parts in self._parts(sample, row_id, lambda *_: True, progress):
            for name, part in parts.items():
                found = statistics_of(part)
                canvases[name].paste(*place, found, {f: axes_in_field(part, f, self._maps[name].axes) for f in found})
        whole: dict[str, dict[str, Any]] = {name: canvas.fields for name, canvas in canvases.items()}
        return {name: replace(part, **whole[name]) for name, part in parts.items()}

    def plain(self) -> dict[str, Array]:
        """The outputs with dropout off."""
        canvases = {name: _Canvas(*cells) for name, cells in self._cells.items()}
        blenders = {name: Blender(*cells) for name, cells in self._cells.items()}
        for [(row, column)], feeds in self._batches(1):
            outputs = self._engine.plain(feeds, 1)
            for name, (axes, *_) in self._maps.items():
                part = blenders[name].add(row, column, name, outputs[name].astype(np.float64), axes)
                canvases[name].paste(row, column, {name: part}, {name: axes})
        return {name: canvas.fields[name] for name, canvas in canvases.items()}

    def _parts(
        self, sample: SampleTiles, row_id: int, is_blended: Callable[[str, str], bool], progress: Progress
    ) -> Iterator[tuple[tuple[int, int], Estimates]]:
        """For each tile, its row and column, and the parts of the maps that it completes."""
        blenders, (rows, columns) = {n: Blender(*cells) for n, cells in self._cells.items()}, map(len, self.starts)
        can_batch = self._engine.layout(self._batch.inputs).rows == INDEPENDENT and self._geometry.image.row_axis == 0
        for places, feeds in self._batches(max(can_batch * _BATCH_PIXELS // math.prod(self.tile), 1)):
            estimates = sample(feeds, tile_ids(row_id, [row * columns + column for row, column in places]))
            for at, place in enumerate(places):
                parts = {}
                for name, (axes, *_) in self._maps.items():
                    tile = estimates.pop(name) if len(places) == 1 else take_estimate(estimates[name], np.array([at]))
                    parts[name] = blend(blenders[name], *place, tile, axes, partial(is_blended, name))
                del tile
                yield place, parts
            progress(len(places) / (rows * columns))

    def _batches(self, most: int) -> Iterator[tuple[list[tuple[int, int]], Feeds]]:
        """As `_tiles`, with what the model's global layers need of the whole image. That differs from tile to tile."""
        if not self._context:
            return self._tiles(most)
        return ((places, feeds | more) for (places, feeds), more in zip(self._tiles(1), self._context, strict=True))

    @cached_property
    def _context(self) -> list[Feeds]:
        def tiles() -> Iterator[Tile]:
            for [(row, column)], feeds in self._tiles(1):
                height, width = self._geometry.padded(self._size_at(row, column))
                yield feeds, (self._owned(0, row, height), self._owned(1, column, width))

        is_needed = self._engine.global_layers and max(map(len, self.starts)) > 1
        return self._engine.context(tiles) if is_needed else []

    def _owned(self, side: int, at: int, length: int) -> tuple[float, float]:
        """The part of a tile of this length up to the middles of its overlaps, in shares of it."""
        starts, tile, stride = self.starts[side], self.tile[side], self._geometry.stride
        middles = [(before + tile + after) // 2 // stride * stride for before, after in itertools.pairwise(starts)]
        edges = [0, *middles, starts[-1] + length]
        return (edges[at] - starts[at]) / length, (edges[at + 1] - starts[at]) / length

    def _tiles(self, most: int) -> Iterator[tuple[list[tuple[int, int]], Feeds]]:
        """Tiles of one shape in reading order, with the row and the column of each."""
        scene, read, (tops, lefts) = replace(self._scene, tile=self.tile), self._scene.open(), self.starts
        places = itertools.product(range(len(tops)), range(len(lefts)))
        for _, alike in itertools.groupby(places, lambda place: self._size_at(*place)):
            while chosen := list(itertools.islice(alike, most)):
                tiles = [scene.tile_at(read, tops[row], lefts[column]) for row, column in chosen]
                yield chosen, with_tiles(self._engine, self._batch, tiles).inputs

    def _size_at(self, row: int, column: int) -> Size:
        """As the model gets it."""
        fixed, size = self._geometry.fixed, self._scene.size
        height, width = (
            fixed[side] or min(self.tile[side], size[side] - self.starts[side][at])
            for side, at in enumerate((row, column))
        )
        return height, width

    def _map(self, name: str, covers: str | None) -> Map:
        geometry = self._geometry
        if (found := geometry.maps.get(name)) is None:
            others = [each for each in self._engine.outputs if each in geometry.maps]
            way_out = (
                f"Give --outputs {','.join(others)}" if others else "Give a detector --task boxes, or leave it out"
            )
            raise not_for_tiles(f"the output {name!r} has no height and width that follow the image's. {way_out}")
        if None in geometry.fixed:
            return found
        # One size does not show whether a smaller map is coarser, or lacks its margins.
        size, cells = self._scene.tile, geometry.map_size(name, self._scene.tile)
        frame_of(np.broadcast_to(np.uint8(0), (1, *size))).of_map(cells, covers)
        if covers == CENTRE:
            return Map(found.axes, (Fraction(1), Fraction(1)), (size[0] - cells[0], size[1] - cells[1]))
        if abs(size[0] * found.scale[0] - cells[0]) >= 1:
            raise not_for_tiles(
                f"the {cells[0]} rows of {name!r} are no whole share of a tile's {size[0]}. Leave it out"
            )
        return found

    def _along(self, side: int) -> tuple[int, list[int]]:
        """The tiles' length along the height or the width, and their starts."""
        geometry, length, tile = self._geometry, self._scene.size[side], self._scene.tile[side]
        stride, needed = geometry.stride, _REACHES * geometry.reach
        trim = math.ceil(max(each.trim[side] / each.scale[side] for each in self._maps.values()))
        if not geometry.fixed[side] and tile < length:
            least = max(min(_LEAST_REACHES * geometry.reach, _MOST_WIDENED), 2 * stride) + trim
            tile = max(tile // stride, math.ceil(least / stride)) * stride
        elif 2 * stride > tile - trim:
            stride = math.lcm(*(each.scale[side].denominator for each in self._maps.values()))
        needed = max(needed, geometry.attends * _WITH_ATTENTION * tile)
        overlap = trim + int(np.clip(needed, _LEAST_OVERLAP * (tile - trim), _MOST_OVERLAP * (tile - trim)))
        if not geometry.fixed[side] and not geometry.attends:
            tile = shortest_tile(length, tile, overlap, stride)
        return tile, starts_along(length, tile, overlap, stride)

    def _cells_along(self, name: str, side: int) -> Cells:
        found, starts = self._maps[name], self.starts[side]
        first, last = (self._geometry.map_size(name, self._size_at(at, at))[side] for at in (0, -1))
        if fixed := self._geometry.fixed[side]:
            last = max(last - math.floor((starts[-1] + fixed - self._scene.size[side]) * found.scale[side]), 0)
        return Cells([int(start * found.scale[side]) for start in starts], [*[first] * (len(starts) - 1), last])


class _Canvas:
    """The fields of one whole map. With `is_narrow`, numbers take float32 and classes int16, where they fit."""

    def __init__(self, down: Cells, across: Cells, *, is_narrow: bool = False) -> None:
        self._down, self._across = down, across
        self.size, self._is_narrow = (down.total, across.total), is_narrow
        self.fields: dict[str, Array] = {}

    def paste(self, row: int, column: int, part: Mapping[str, Array], axes: Mapping[str, Size | None]) -> None:
        """A field without `axes` is one for the whole image, and takes the highest of its parts."""
        corner = self._down.starts[row], self._across.starts[column]
        if not self.fields:
            self._allocate(part, axes)
        for name, values in part.items():
            if own := axes[name]:
                rows, columns = (slice(start, start + values.shape[at]) for start, at in zip(corner, own, strict=True))
                self.fields[name][window_of(own, rows, columns)] = values
            else:
                self.fields[name] = np.maximum(self.fields.get(name, values), values)

    def _allocate(self, part: Mapping[str, Array], axes: Mapping[str, Size | None]) -> None:
        wanted = {}
        for name, values in part.items():
            shape = np.array(values.shape)
            if own := axes[name]:
                shape[list(own)] = self.size
                narrow = {"f": np.float32, "i": np.int16}.get(values.dtype.kind, values.dtype)
                wanted[name] = tuple(shape.tolist()), np.dtype(narrow if self._is_narrow else values.dtype)
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in wanted.values()]
        # One more copy of a field is made on the way to a file.
        if lack := lack_of(sum(sizes) + max(sizes, default=0)):
            raise InputError(
                f"the fields of a map of {self.size[0]:,} x {self.size[1]:,} need {lack}. "
                + ("Keep fewer, as with --fields prediction,entropy." if self._is_narrow else "Cut the image up.")
            )
        self.fields = {name: np.empty(*wanted[name]) if name in wanted else values for name, values in part.items()}


def _axes_of(field: str, values: Array, axes: Size) -> Size | None:
    """Where a decoded field, which has its rows first, has the height and the width that the output has on `axes`."""
    if values.ndim < 3:
        return None
    return (-2, -1) if values.ndim == 3 else (-3, -2) if field == "prediction_set" else axes
