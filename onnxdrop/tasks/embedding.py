"""Vectors whose direction matters."""

from onnxdrop.schema import Reading
from onnxdrop.tasks.common.task import Task


class Embedding(Task):
    name = "embedding"
    has_axis = True

    def reading(self, classes: int | None) -> Reading:
        return Reading.VALUES if classes == 0 else Reading.DIRECTIONS


TASK = Embedding
