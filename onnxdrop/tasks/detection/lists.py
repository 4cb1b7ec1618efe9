"""Reading one pass of a detector that lists its detections. A list may be empty, so real images decide its layout."""

from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

import numpy as np

from onnxdrop.errors import ModelError, NotANumberError
from onnxdrop.signature import Array
from onnxdrop.tasks.detection.formats import CENTRES, CORNERS, Geometry, find_geometry, sound_share
from onnxdrop.tasks.detection.hints import MOST_OBJECTS, ROTATED, USUAL_SCORE, Hints, Size, unreadable
from onnxdrop.tasks.detection.matching import Detected
from onnxdrop.tasks.detection.roles import are_scores, background_of, roles_of, table_of

_MOST_CLASSES: Final = 1 << 16
_ANY_SCORE: Final = 1e-30


class Columns(NamedTuple):
    """Those of a list: where its box starts, its score, and its class."""

    box: int
    score: int
    label: int | None


_USUAL: Final = Columns(0, 4, 5)
# By the number of columns. With seven, the first numbers the image. With more, masks or poses follow the usual six.
_LAYOUTS: Final = {
    5: [Columns(0, 4, None)],
    6: [_USUAL, Columns(2, 1, 0), Columns(0, 5, 4)],
    7: [Columns(1, 6, 5), Columns(3, 2, 1), Columns(1, 5, 6)],
}


class Lines(NamedTuple):
    """A list without its padding: the model's four numbers, and [count, classes] scores. `name` says where from."""

    name: str
    boxes: Array
    scores: Array


def list_columns(table: Array, hints: Hints) -> Columns | None:
    """The layout under which a table holds scores from 0 to 1 beside whole classes, if there is one."""
    is_list, width = hints.suppresses or hints.is_list, table.shape[1]

    def fits(columns: Columns) -> bool:
        real = table[table[:, columns.score] > 0]
        classes = np.zeros(1) if columns.label is None else real[:, columns.label]
        is_known = is_list or classes.max(initial=0) < (hints.classes or np.inf)
        is_numbered = width != 7 or columns == _USUAL or not (real[:, 0] % 1).any()
        return are_scores(real[:, columns.score]) and not (classes % 1).any() and bool(is_known) and is_numbered

    if width > 7:
        return _USUAL if fits(_USUAL) and (is_list or not are_scores(table[:, 6:])) else None
    fitting = list(filter(fits, [_USUAL] if hints.is_list and width == 6 else _LAYOUTS.get(width, ())))
    if width == 7 and not fitting and fits(_USUAL) and (is_list or not are_scores(table[:, 5:])):
        raise ModelError(ROTATED)
    # A column of classes that are all 0 or 1 could pass for scores.
    return max(fitting, key=lambda columns: bool((np.maximum(table[:, columns.score], 0) % 1).any()), default=None)


def read_lines(outputs: Mapping[str, Array], hints: Hints) -> Lines:
    for name, values in outputs.items():
        if values.dtype.kind == "f" and not values.max(initial=0) < np.inf:
            raise NotANumberError(f"the output {name!r} is NaN or infinite, so it has no boxes. Check the input.")
    if (roles := roles_of(outputs)) is None:
        raise unreadable(outputs)
    labels = outputs[roles.labels].ravel() if roles.labels else None
    count = int(outputs[roles.valid].item()) if roles.valid else None
    table, name = table_of(outputs[roles.table]), repr(roles.table)
    if roles.scores is None:
        if table.ndim != 2 or (columns := list_columns(table, hints)) is None:
            raise unreadable(outputs, "No column of it holds scores from 0 to 1 beside one of whole classes.")
        if columns.label is not None:
            labels = table[:, columns.label]
        boxes, scores = table[:, columns.box : columns.box + 4], table[:, columns.score]
        labels = np.zeros(len(table)) if labels is None else labels
    else:
        boxes, scores = table.reshape(-1, 4), outputs[roles.scores]
        if not len(boxes):
            return Lines(name, boxes, np.zeros((0, hints.classes or 1)))
        if labels is None or scores.size != len(boxes):
            scores = _by_class(outputs, scores, len(boxes), prefers_columns=roles.indices is not None)
            if not (hints.suppresses or hints.is_list or roles.labels or roles.valid or roles.indices):
                raise unreadable(outputs, "They are candidates, but the model does not run on a made-up image.")
            if roles.indices is None:
                return Lines(name, *_distinct(boxes[:count], _without_background(scores, hints)[:count]))
            chosen = outputs[roles.indices].reshape(-1, 3)
            labels, places = chosen[(chosen >= 0).all(axis=1), 1:].T
            boxes, scores, count = boxes[places], scores[places, labels], None
    # A list may be padded: past a count, with scores of 0, with a class of -1, or by repeating a line.
    boxes, rest = _distinct(boxes[:count], np.column_stack([scores.ravel(), labels])[:count].astype(np.float64))
    is_real = (rest[:, 0] > 0) & (rest[:, 1] >= 0)
    scores, labels = rest[is_real].T
    if not are_scores(scores) or (found := int(labels.max(initial=0)) + 1) > _MOST_CLASSES:
        raise unreadable(outputs, "Its scores do not lie from 0 to 1, or its classes are no small numbers.")
    by_class = np.zeros((len(scores), max(found, hints.classes or 0)))
    by_class[np.arange(len(scores)), labels.astype(np.int64)] = scores
    return Lines(name, boxes[is_real], by_class)


def geometry_of(images: Iterable[tuple[Lines, Size]], hints: Hints) -> Geometry | None:
    """The one that the lists of all these images allow. None if they are empty."""
    found = list(images)
    if not found:
        return None
    boxes = np.concatenate([lines.boxes for lines, _ in found])
    sides = np.concatenate([np.tile(size[::-1], (len(lines.boxes), 1)) for lines, size in found])
    # NonMaxSuppression takes corners, unless it is told otherwise.
    usual = CORNERS if hints.suppresses or hints.is_list else None
    return find_geometry(found[0][0].name, boxes, sides, hints, usual)


def least_score(hints: Hints) -> float:
    """A graph that suppresses has applied its own."""
    return hints.least(0 if hints.suppresses else USUAL_SCORE)


def detected(lines: Lines, size: Size, geometry: Geometry, hints: Hints) -> Detected:
    """Those of the lines that reach the least score, as corners in pixels."""
    hints.check_classes(lines.scores.shape[1])
    best = lines.scores.max(axis=1)
    likely = (-best).argsort(kind="stable")[
        : min(np.count_nonzero(best >= (least_score(hints) or _ANY_SCORE)), MOST_OBJECTS)
    ]
    boxes = geometry.corners(lines.boxes[likely].astype(np.float64), size)
    kept = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
    return Detected(boxes[kept], lines.scores[likely[kept]])


def check_geometry(passes: Iterable[Lines], size: Size, geometry: Geometry) -> None:
    """Refuse an image whose passes contradict what the surveyed ones showed."""
    found = list(passes)
    boxes = np.concatenate([lines.boxes[lines.scores.max(axis=1) >= USUAL_SCORE] for lines in found])
    if len(boxes) and sound_share(geometry.corners(boxes, size)) < 0.5:
        raise ModelError(
            f"the boxes in {found[0].name} were taken as {geometry.box_format}, but in this image most would end "
            f"before they start. If they are a centre and a size, give --box-format {CENTRES}, and otherwise {CORNERS}."
        )


def _by_class(outputs: Mapping[str, Array], scores: Array, count: int, *, prefers_columns: bool) -> Array:
    """[count, classes]"""
    scores = table_of(scores) if scores.size > count else scores.reshape(-1, 1)
    if scores.ndim != 2 or not are_scores(scores):
        raise unreadable(outputs, "Its scores do not lie from 0 to 1.")
    by_column = scores.shape[1] == count and (len(scores) != count or prefers_columns)
    return np.array(scores.T if by_column else scores, np.float64)


def _without_background(scores: Array, hints: Hints) -> Array:
    """A finished list has none, unless the names say so."""
    is_spare = hints.classes == scores.shape[1] - 1 and background_of(scores) is not None
    # It comes first, as in the two-stage detectors that give such lists.
    return scores[:, 1:] if is_spare else scores


def _distinct(boxes: Array, scores: Array) -> tuple[Array, Array]:
    firsts = np.sort(np.unique(np.hstack([boxes, scores]), axis=0, return_index=True)[1])
    return boxes[firsts], scores[firsts]
