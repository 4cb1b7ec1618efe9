"""Vectors whose direction matters."""

from onnxdrop.schema import Reading
from onnxdrop.tasks.values import Task


class Embedding(Task):
    name = "embedding"

    def reading(self, classes: int | None) -> Reading:
        return Reading.VALUES if classes == 0 else Reading.DIRECTIONS
