"""A task's list for an image, from tiles."""

from collections import defaultdict

from onnxdrop.batch import Batch
from onnxdrop.engine.engine import Engine, Estimates
from onnxdrop.predict.tiles.cutting import SampleTiles, tile_ids, with_tiles
from onnxdrop.predict.tiles.pyramid import tile_count, tiles_of
from onnxdrop.progress import Progress
from onnxdrop.tasks.common.task import Task, TilePart


def listed_in_tiles(
    engine: Engine, batch: Batch, task: Task, sample: SampleTiles, row_id: int, progress: Progress
) -> Estimates:
    """For a batch of one image."""
    assert batch.scenes is not None
    (scene,), parts = batch.scenes, defaultdict[str, list[TilePart]](list)
    total = tile_count(scene)
    for number, (tile, place) in enumerate(tiles_of(scene)):
        for name, estimate in sample(with_tiles(engine, batch, [tile]).inputs, tile_ids(row_id, [number])).items():
            parts[name].append(TilePart(estimate, *place))
        progress(1 / total)
    return {name: task.joined(each, scene.size) for name, each in parts.items()}
