"""A head gives a box and scores for every candidate, such as YOLO's anchors or DETR's queries.

Detectors agree on no layout, so one run on a made-up image decides it: the same for any input, and for an export.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

import numpy as np

from onnxdrop.errors import ModelError
from onnxdrop.signature import Array
from onnxdrop.tasks.detection.formats import CENTRES, Geometry, find_geometry
from onnxdrop.tasks.detection.hints import USUAL_SCORE, Hints, NeedsNamesError, Size, unreadable
from onnxdrop.tasks.detection.lists import list_columns
from onnxdrop.tasks.detection.roles import are_scores, background_of, roles_of, table_of

SIGMOID, SOFTMAX = "Sigmoid", "Softmax"
_STRIDES: Final = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_QUERY_SCORE, _USUAL_OVERLAP, _YOLOX_OVERLAP = 0.5, 0.5, 0.45
# A net that is trained to give each object once has at most so many queries.
_MOST_QUERIES: Final = 1000


class Table(NamedTuple):
    """An output with `width` values for each candidate. `by_column`: a candidate is a column, and not a line."""

    output: str
    rank: int
    width: int
    by_column: bool = False


@dataclass(frozen=True, kw_only=True)
class Head:
    """
    Attributes:
        kind: what it is read as, in words.
        boxes: its first four values are the box.
        classes: the values of `scores` that stand for a class, and `objectness` one that multiplies them.
        activation: SIGMOID or SOFTMAX, if `scores` holds logits.
        background: the one of the classes that is no object, if it keeps its number.
        strides: YOLOX leaves it to the caller to add each cell's place, and to raise e to the sizes. These are those
            of its feature maps.
        least: the usual least score of an object.
        overlap: from which a box suppresses a weaker one of its class. None for a head that gives each object once.
    """

    kind: str
    boxes: Table
    scores: Table
    classes: range
    geometry: Geometry
    objectness: int | None = None
    activation: str | None = None
    background: int | None = None
    strides: tuple[int, ...] = ()
    least: float = USUAL_SCORE
    overlap: float | None = _USUAL_OVERLAP

    def describe(self) -> str:
        names = " with ".join(map(repr, dict.fromkeys((self.boxes.output, self.scores.output))))
        return f"{names} is read as {self.kind}" + ("" if self.strides else f", as {self.geometry.describe()}")


def find_head(outputs: Mapping[str, Array], size: Size, hints: Hints) -> Head | None:
    """From the outputs for one image of this size. None if they are a list of detections."""
    if (roles := roles_of(outputs)) is None:
        raise unreadable(outputs)
    table = table_of(outputs[roles.table])
    if roles.indices or roles.valid or (roles.labels and not roles.scores):
        return None
    if roles.scores:
        if roles.labels:
            return None
        head = _apart(outputs, roles.table, roles.scores, size, hints)
    elif table.ndim != 2:
        raise unreadable(outputs)
    else:
        has_grid = any(strides_of(size, count) for count in table.shape) or len(table) - 4 == hints.classes
        if not has_grid and table.shape[1] > 5 and list_columns(table, hints):
            return None
        head = _packed(outputs, roles.table, size, hints)
    hints.check_classes(len(head.classes))
    return replace(head, overlap=hints.overlap) if hints.overlap and head.overlap else head


def strides_of(size: Size, candidates: int) -> tuple[int, ...]:
    """Those of the feature maps, if they have so many cells, or a third as many."""
    return next((strides for strides in _STRIDES if candidates / _cells(size, strides) in (1, 3)), ())


def _cells(size: Size, strides: tuple[int, ...]) -> int:
    return sum(math.ceil(size[0] / stride) * math.ceil(size[1] / stride) for stride in strides)


def _geometry(name: str, boxes: Array, size: Size, hints: Hints, usual: str | None) -> Geometry:
    found = find_geometry(repr(name), boxes, np.array(size[::-1]), hints, usual)
    if found is None and not (hints.box_format or usual):
        raise ModelError(f"{name!r} holds no box for a made-up image, so nothing tells its format. Give --box-format.")
    return found or Geometry(str(hints.box_format or usual), is_relative=False)


def _apart(outputs: Mapping[str, Array], boxes_name: str, scores_name: str, size: Size, hints: Hints) -> Head:
    """Boxes in one output, and a score or a logit for each class in another."""
    boxes, scores = outputs[boxes_name].reshape(-1, 4), outputs[scores_name]
    scores = table_of(scores) if scores.size > len(boxes) else scores.reshape(-1, 1)
    if scores.ndim != 2:
        raise unreadable(outputs)
    by_column = len(scores) != len(boxes) or outputs[scores_name].shape[1:] == (1, len(boxes)) != (1, 1)
    scores = (scores if len(scores) == len(boxes) else scores.T).astype(np.float64)
    width, are_logits = scores.shape[1], not are_scores(scores)
    are_queries = are_logits and len(boxes) <= _MOST_QUERIES
    usual = CENTRES if "pred_boxes" in boxes_name or (are_queries and boxes.min() >= 0 and boxes.max() <= 1) else None
    head = Head(
        kind="boxes with a score for each class",
        boxes=Table(boxes_name, outputs[boxes_name].ndim, 4),
        scores=Table(scores_name, outputs[scores_name].ndim, width, by_column),
        classes=range(width),
        geometry=_geometry(boxes_name, boxes, size, hints, usual),
    )
    if are_queries:
        head = replace(head, kind="DETR's queries", least=_QUERY_SCORE, overlap=None)
    background = _idle_class(scores, hints.classes) if are_logits else background_of(scores)
    if are_logits:
        head = replace(head, activation=SIGMOID if background is None else SOFTMAX)
    if background is None:
        return head
    head = replace(head, kind=f"{head.kind}, with class {background} as the background")
    if hints.classes == width - 1 or (background and are_logits and not hints.classes):
        return replace(head, classes=range(width - 1) if background else range(1, width))
    return replace(head, background=background)


def _idle_class(logits: Array, classes: int | None) -> int | None:
    """DETR ends in a class for "no object", and SSD starts with one. It wins in most candidates.

    Their successors score each class alone. Among a few such classes one can lead too, but with a low logit.
    """
    width = logits.shape[1]
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    is_idle = (weights > 0.5) & ((logits > -1) | (width > 8))
    first, last = is_idle[:, 0].mean(), is_idle[:, -1].mean()
    if width > 1 and len(logits) > _MOST_QUERIES and first > 0.9:
        return 0
    is_spare = classes == width - 1 if classes else width > 1 and last > 0.25
    return width - 1 if is_spare else None


def _packed(outputs: Mapping[str, Array], name: str, size: Size, hints: Hints) -> Head:
    """The raw head of YOLO: one table, with a box and then scores. Those of masks or poses may follow."""
    table, classes = table_of(outputs[name]), hints.classes
    # The candidates lie across an axis that fits the classes, or else along one as long as a grid, or the longer.
    marks = [
        (width - (classes or width) in (4, 5), bool(strides_of(size, count)), count)
        for count, width in (table.shape, table.shape[::-1])
    ]
    by_column = marks[1] >= marks[0]
    table = table.T if by_column else table
    (count, width), strides = table.shape, strides_of(size, len(table))
    no_head = unreadable(
        outputs,
        "No table of it holds a box and then scores from 0 to 1. An angle is none, and masks or poses after the scores "
        "need --class-names, whose number says where they start.",
    )
    if count < 2 or width < 5:
        raise no_head
    no_head = no_head if classes else NeedsNamesError(str(no_head))
    anchors = count // _cells(size, strides) if strides else 0
    are_offsets = anchors == 1 and bool(table[:, :4].min() < 0 and table[:, :4].max() < 16)
    are_offsets &= not by_column or bool(table[:, :4].max() > 2)
    # YOLOv8 has a column for each cell, and never an objectness: one more value is an angle, or an unnamed class.
    if by_column and anchors == 1 and not are_offsets:
        has_objectness = False
    elif classes and width - classes in (4, 5):
        has_objectness = width - classes == 5
    elif by_column or are_offsets or anchors == 3 or width == 5:
        has_objectness = width > 5 and (are_offsets or anchors == 3)
    elif not are_scores(table[:, 4:]):
        raise no_head
    else:
        raise NeedsNamesError(
            f"{name!r} has {width} values for each candidate: a box and {width - 4} classes, or a box, an objectness "
            f"and {width - 5}. Give --class-names, whose number decides that."
        )
    first = 4 + has_objectness
    has_more = classes and width > classes + 5 and not are_scores(table[:, first + classes :])
    stop = first + classes if classes and has_more else width
    if not are_scores(table[:, 4:stop]):
        raise no_head
    whole = Table(name, outputs[name].ndim, width, by_column)
    return Head(
        kind=f"YOLO{'X' * are_offsets}'s raw head, with{'out' * (not has_objectness)} an objectness",
        boxes=whole,
        scores=whole,
        classes=range(first, stop),
        objectness=4 if has_objectness else None,
        geometry=Geometry(CENTRES, False) if are_offsets else _geometry(name, table[:, :4], size, hints, CENTRES),
        strides=strides if are_offsets else (),
        overlap=_YOLOX_OVERLAP if are_offsets else _USUAL_OVERLAP,
    )
