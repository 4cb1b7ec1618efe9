"""A large image's tiles, as rows for the model."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Final

import numpy as np

from onnxdrop.batch import Batch
from onnxdrop.cells import listing
from onnxdrop.data.image_input import DESCRIBING, PIXEL_MASK, description
from onnxdrop.data.source import spread_ranks
from onnxdrop.engine.engine import Engine, Estimates, Feeds
from onnxdrop.engine.plan import TILE_UNIT
from onnxdrop.errors import OptionError
from onnxdrop.graph.geometry import Geometry
from onnxdrop.origins import Scene
from onnxdrop.predict.tiles.grid import starts_along
from onnxdrop.predict.tiles.pyramid import levels
from onnxdrop.signature import Array, take_rows

# A survey takes tiles of so many pixels in all, each the busiest of a few, and at most a share of an image's.
_SURVEYED_PIXELS, _CANDIDATES, _SURVEYED_SHARE = 1 << 19, 8, 1 / 8
_FOR_WHAT: Final = "--tile is for a model that takes an image, and gives masks, maps of values or boxes"


# Gives the estimates of some tiles, from their inputs and their ids.
SampleTiles = Callable[[Feeds, Array], Estimates]


def geometry_of(engine: Engine) -> Geometry:
    if engine.geometry is None:
        raise not_for_tiles(f"it takes {', '.join(spec.describe() for spec in engine.inputs)}. Leave it out")
    if len(images := [name for name in engine.geometry.alike if name != PIXEL_MASK]) > 1:
        raise not_for_tiles(f"it takes several: {listing(images)}. Stack them into one input, or leave it out")
    return engine.geometry


def not_for_tiles(problem: str) -> OptionError:
    return OptionError(f"{_FOR_WHAT}, but {problem}.")


def with_tiles(engine: Engine, batch: Batch, tiles: Sequence[Array]) -> Batch:
    """A batch of one image, with these tiles of one shape as its rows."""
    geometry, same = geometry_of(engine), np.zeros(len(tiles), np.int64)
    image, size = geometry.image, geometry.size_of(tiles[0].shape)
    others = take_rows({name: v for name, v in batch.inputs.items() if name != image.name}, engine.inputs, same)
    for spec in (each for each in engine.inputs if each.name in others and each.name in DESCRIBING):
        others[spec.name] = description(spec, size)[0 if spec.row_axis is None else same]
    values = np.ascontiguousarray(tiles[0]) if image.row_axis is None else np.stack(tiles)
    inputs = {name: others.get(name, values) for name in batch.inputs}
    return Batch(inputs=inputs, rows=batch.rows[same])


def tile_ids(row_id: int, numbers: Sequence[int]) -> Array:
    """What keys the masks of an image's tiles. The first has the image's own id, as if it were all of it."""
    return np.asarray(row_id % TILE_UNIT + np.array(numbers, np.int64) * TILE_UNIT)


def surveyed_tiles(engine: Engine, batches: Sequence[Batch], fewest: int) -> Iterator[Batch]:
    """In place of each large image, a few of its tiles. Busy ones are taken, since blank ones hold no answers."""
    for batch in batches:
        if batch.scenes is None:
            yield batch
            continue
        scene: Scene = batch.scenes[0]
        starts = (starts_along(side, tile, 0) for side, tile in zip(scene.size, scene.tile, strict=True))
        corners = np.stack(np.meshgrid(*starts), -1).reshape(-1, 2)
        count = math.ceil(min(_SURVEYED_PIXELS / math.prod(scene.tile) / len(batches), _SURVEYED_SHARE * len(corners)))
        count, read = max(count, math.ceil(fewest / len(batches))), scene.open()
        corners = corners[np.argsort(spread_ranks(np.arange(len(corners))))[: _CANDIDATES * count]].tolist()
        corners.sort(key=lambda corner: -np.nan_to_num(scene.tile_at(read, *corner).std(scene.axes, np.float64).sum()))
        if engine.prepared.whole_task and len(smaller := list(levels(scene))) > 1:
            yield with_tiles(engine, batch, [smaller[-1].tile_at(smaller[-1].open(), 0, 0)])
        for corner in corners[:count]:
            yield with_tiles(engine, batch, [scene.tile_at(read, *corner)])
