"""The raw head of YOLO: one table, with a box and scores for every candidate."""

import functools
from typing import Final, NamedTuple

import numpy as np

from onnxdrop.errors import ModelError
from onnxdrop.signature import Array
from onnxdrop.tasks.detection.roles import are_scores

_STRIDES: Final = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))


class Head(NamedTuple):
    """How one is laid out.

    Attributes:
        by_column: each candidate is a column, and not a line.
        width: how many of a candidate's values are its box and its scores. Those of masks or poses may follow.
        grid: YOLOX leaves it to the caller to add each cell's place, and to raise e to the sizes. These are the cells.
    """

    by_column: bool
    has_objectness: bool
    width: int
    grid: Array | None

    def describe(self) -> str:
        return f"YOLO{'X' * (self.grid is not None)}'s raw head, with{'out' * (not self.has_objectness)} an objectness"

    def candidates(self, table: Array, least: float) -> tuple[Array, Array]:
        """The centres and sizes of those that can reach the score `least`, and their scores by class."""
        table = (table.T if self.by_column else table)[:, : self.width]
        (likely,) = ((table[:, 4] if self.has_objectness else table[:, 4:].max(1)) >= least).nonzero()
        lines = table[likely].astype(np.float64)
        boxes, scores = lines[:, :4], lines[:, 4:5] * lines[:, 5:] if self.has_objectness else lines[:, 4:]
        if self.grid is not None:
            cells = self.grid[likely]
            boxes = np.hstack([boxes[:, :2] + cells[:, :2], np.exp(boxes[:, 2:])]) * cells[:, 2:]
        return boxes, scores


def head_of(name: str, table: Array, size: tuple[int, int], classes: int | None) -> Head | None:
    """For an image of this size. None if the table is no such head."""
    # The candidates lie across an axis that fits the classes, or else along one as long as a grid, or the longer.
    marks = [
        (width - (classes or width) in (4, 5), len(grid_of(size, count)) > 0, count)
        for count, width in (table.shape, table.shape[::-1])
    ]
    by_column = marks[1] >= marks[0]
    table = table.T if by_column else table
    (count, width), grid = table.shape, grid_of(size, len(table))
    if count < 2 or width < 5:
        return None
    offsets = len(grid) == count and bool(table[:, :4].min() < 0 and table[:, :4].max() < 16)
    # YOLOv8 has a column for each cell, and never an objectness: one more value is an angle, or an unnamed class.
    if by_column and len(grid) == count and not offsets:
        has_objectness = False
    elif classes and width - classes in (4, 5):
        has_objectness = width - classes == 5
    elif by_column or offsets or 3 * len(grid) == count or width == 5:
        has_objectness = width > 5 and (offsets or 3 * len(grid) == count)
    elif not are_scores(table[:, 4:]):
        return None
    else:
        raise ModelError(
            f"{name} has {width} values for each candidate: a box and {width - 4} classes, or a box, an objectness "
            f"and {width - 5}. Give --class-names, whose number decides that."
        )
    if classes and width > classes + 5 and not are_scores(table[:, 4 + has_objectness + classes :]):
        width = 4 + has_objectness + classes
    return Head(by_column, has_objectness, width, grid if offsets else None) if are_scores(table[:, 4:width]) else None


@functools.lru_cache(16)
def grid_of(size: tuple[int, int], candidates: int) -> Array:
    """The x, y and stride of each cell of the feature maps, if they have so many cells, or a third as many."""
    for strides in _STRIDES:
        shapes = [(-(-size[0] // stride), -(-size[1] // stride)) for stride in strides]
        if candidates / sum(rows * columns for rows, columns in shapes) in (1, 3):
            maps = (
                [*np.indices(shape)[::-1], np.full(shape, each)] for shape, each in zip(shapes, strides, strict=True)
            )
            return np.concatenate([np.stack(each, -1).reshape(-1, 3) for each in maps])
    return np.zeros((0, 3))
