"""Reading one pass of a detector as boxes and scores. Detectors agree on no format, so the shapes and values decide."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np

from onnxdrop.errors import InputError, ModelError, NotANumberError
from onnxdrop.notices import Notices
from onnxdrop.signature import Array
from onnxdrop.tasks.common.findings import misfit
from onnxdrop.tasks.detection.matching import SAME, Detected, overlaps
from onnxdrop.tasks.detection.roles import are_scores, roles_of
from onnxdrop.tasks.detection.yolo import Head, grid_of, head_of

NAME: Final = "boxes"
EXPECTED: Final = (
    "boxes [batch, count, 4] with scores or logits, a list [count, 6] of boxes, scores and classes, or YOLO's raw head "
    "[batch, 4 + classes, candidates] or [batch, candidates, 5 + classes]"
)
CORNERS, SWAPPED, CENTRES = BOX_FORMATS = ("xyxy", "yxyx", "cxcywh")
_USUAL_SCORE, _DETR_SCORE = 0.25, 0.5
_MOST_CANDIDATES, _MOST_CLASSES = 1000, 1 << 16
# Coordinates up to this are shares of the image's sides. A box may reach somewhat past them.
_RELATIVE: Final = 2.0
_TINY: Final = 1e-30
_CENTRED: Final = "centred"
_TO_CORNERS: Final[dict[str, Any]] = {
    CORNERS: np.eye(4),
    SWAPPED: np.eye(4)[[1, 0, 3, 2]],
    CENTRES: [[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]],
}
# The columns of a list: where its box starts, its score, and its class. With seven, the first numbers the image.
_LISTS: Final[dict[int, list[tuple[int, int, int | None]]]] = {
    5: [(0, 4, None)],
    6: [(0, 4, 5), (2, 1, 0), (0, 5, 4)],
    7: [(1, 6, 5), (3, 2, 1), (1, 5, 6)],
}
_TENSORFLOW: Final = re.compile("detection_boxes|TFLite")


@dataclass(frozen=True)
class Hints:
    """What the graph, the caller and the data say of a detector.

    Attributes:
        suppresses: it holds a NonMaxSuppression.
        verdicts: what `majority` found on a survey of the images. None while they are being surveyed.
    """

    suppresses: bool = False
    box_format: str | None = None
    min_score: float | None = None
    classes: int | None = None
    verdicts: Mapping[str, bool] | None = None


class Detector:
    """Reads the passes of one image, which the model got at `size`. What its first detections show holds for all.

    Attributes:
        notices: how the outputs were read.
        verdicts: the answers to what only the values tell.
        inverted: of how many boxes, how many would end before they start if they were corners.
    """

    def __init__(self, hints: Hints, size: tuple[int, int]) -> None:
        self._hints, self._size = hints, size
        self.verdicts = dict(hints.verdicts or {})
        self.inverted = self.boxes = 0
        self._outputs: Mapping[str, Array] = {}
        self._head: Head | None = None
        self._to_corners: Array | None = None
        self.notices = Notices()

    def read(self, outputs: Mapping[str, Array]) -> Detected:
        self._outputs = outputs
        for name, values in outputs.items():
            if values.dtype.kind == "f" and not values.max(initial=0) < np.inf:
                raise NotANumberError(f"the output {name!r} is NaN or infinite, so it has no boxes. Check the input.")
        if self._head and len(outputs) == 1:
            return self._raw(repr(name), _table(values))
        if (roles := roles_of(outputs)) is None:
            raise self._misfit()
        labels = outputs[roles.labels].ravel() if roles.labels else None
        count = int(outputs[roles.valid].item()) if roles.valid else None
        table, name = _table(outputs[roles.table]), repr(roles.table)
        if roles.scores:
            name += f" with {' and '.join(map(repr, filter(None, roles[1:])))}"
            chosen = outputs[roles.indices].reshape(-1, 3) if roles.indices else None
            return self._apart(name, table.reshape(-1, 4), outputs[roles.scores], labels, chosen, count)
        if table.ndim != 2:
            raise self._misfit()
        if self._hints.suppresses:
            # Masks and poses follow a box, its score and its class.
            return self._packed(name, table[:, :6] if table.shape[1] > 7 else table, labels, count)
        is_head = any(len(grid_of(self._size, size)) for size in table.shape) or len(table) - 4 == self._hints.classes
        return self._raw(name, table) if is_head else self._packed(name, table, labels, count)

    def _apart(
        self, name: str, boxes: Array, scores: Array, labels: Array | None, chosen: Array | None, count: int | None
    ) -> Detected:
        if not len(boxes):
            return Detected(boxes, np.zeros((0, self._hints.classes or 1)))
        if labels is not None and scores.size == len(boxes):
            return self._listed(name, boxes, scores.ravel(), labels, count)
        scores = _table(scores) if scores.size > len(boxes) else scores.reshape(-1, 1)
        if scores.ndim != 2:
            raise self._misfit()
        by_column = scores.shape[1] == len(boxes) and (len(scores) != len(boxes) or chosen is not None)
        scores = (scores.T if by_column else scores).astype(np.float64)
        if chosen is not None:
            labels, places = chosen[(chosen >= 0).all(1), 1:].T
            return self._listed(name, boxes[places], scores[places, labels], labels, None)
        if self._verdict("logits", not are_scores(scores)):
            return self._queries(name, boxes, scores)
        what, width, is_list = "boxes with a score for each class", scores.shape[1], self._hints.suppresses
        # What a softmax leaves over must go to a background. A finished list has none, unless the names say so.
        spare = self._hints.classes == width - 1
        if self._verdict(
            "background", width > 1 and (spare or not is_list) and np.allclose(scores.sum(1), 1, atol=1e-2)
        ):
            at = 0 if self._verdict("first", scores[:, 0].sum() >= scores[:, -1].sum()) else width - 1
            scores[:, at], what = 0, f"{what}, of which number {at} is the background"
            scores = np.delete(scores, at, 1) if spare else scores
        if is_list:
            return self._kept(name, what, *_distinct(boxes[:count], scores[:count]), 0)
        return self._kept(name, what, boxes[:count], scores[:count], _USUAL_SCORE, suppress=labels is None)

    def _queries(self, name: str, boxes: Array, logits: Array) -> Detected:
        """DETR ends in a class for "no object", which wins in many queries. Its successors score each class alone."""
        classes, width = self._hints.classes, logits.shape[1]
        weights = np.exp(logits - logits.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        # Among a few classes that are scored alone, the last can lead too, but with a low logit.
        idle = (weights[:, -1] > 0.5) & ((logits[:, -1] > -1) | (width > 8))
        if self._verdict("nothing", classes == width - 1 if classes else bool(width > 1 and idle.mean() > 0.25)):
            scores, how = weights[:, :-1], "a softmax whose last class is no object"
        else:
            scores, how = np.exp(-np.logaddexp(0, -logits)), "a sigmoid for each class"
        form = CENTRES if self._verdict("queries relative", np.abs(boxes).max() <= _RELATIVE) else ""
        return self._kept(name, f"DETR's queries, with {how}", boxes, scores, _DETR_SCORE, form)

    def _packed(self, name: str, table: Array, labels: Array | None, count: int | None) -> Detected:
        def fits(columns: tuple[int, int, int | None]) -> bool:
            real = table[table[:, columns[1]] > 0]
            classes = np.zeros(1) if columns[2] is None else real[:, columns[2]]
            known = self._hints.suppresses or classes.max(initial=0) < (self._hints.classes or np.inf)
            return are_scores(real[:, columns[1]]) and not (classes % 1).any() and bool(known)

        fitting = list(filter(fits, _LISTS.get(table.shape[1], ())))
        if not fitting and self._hints.suppresses:
            raise self._misfit("No column of it holds scores from 0 to 1 beside one of whole classes.")
        if not fitting:
            return self._raw(name, table)
        # A column of classes that are all 0 or 1 could pass for scores.
        box, score, label = max(fitting, key=lambda columns: (np.maximum(table[:, columns[1]], 0) % 1).any())
        labels = labels if label is None else table[:, label]
        if labels is None and not self._hints.suppresses:
            return self._raw(name, table)
        labels = np.zeros(len(table)) if labels is None else labels
        return self._listed(name, table[:, box : box + 4], table[:, score], labels, count)

    def _listed(self, name: str, boxes: Array, scores: Array, labels: Array, count: int | None) -> Detected:
        """A list may be padded: past a count, with scores of 0, with a class of -1, or by repeating a line."""
        lines = np.hstack(_distinct(boxes[:count], np.column_stack([scores, labels])[:count])).astype(np.float64)
        lines = lines[(lines[:, 4] > 0) & (lines[:, 5] >= 0)]
        found = int(lines[:, 5].max(initial=0)) + 1
        if not are_scores(lines[:, 4]) or found > _MOST_CLASSES:
            raise self._misfit("Its scores do not lie from 0 to 1, or its classes are no small numbers.")
        table = np.zeros((len(lines), max(found, self._hints.classes or 0)))
        table[np.arange(len(lines)), lines[:, 5].astype(np.int64)] = lines[:, 4]
        least = 0 if self._hints.suppresses else _USUAL_SCORE
        return self._kept(name, "a list of detections", lines[:, :4], table, least)

    def _raw(self, name: str, table: Array) -> Detected:
        self._head = self._head or head_of(name, table, self._size, self._hints.classes)
        if self._head is None:
            raise self._misfit("No table of it holds a box and then scores from 0 to 1.")
        least = _USUAL_SCORE if self._hints.min_score is None else self._hints.min_score
        return self._kept(name, self._head.describe(), *self._head.candidates(table, least), least, CENTRES, True)

    def _kept(
        self, name: str, what: str, boxes: Array, scores: Array, least: float, form: str = "", suppress: bool = False
    ) -> Detected:
        """The likely ones, as corners in pixels. `least` and `form` hold unless the caller gave others."""
        if (classes := self._hints.classes) and scores.shape[1] != classes:
            raise InputError(f"--class-names gives {classes} names, but the detector has {scores.shape[1]} classes.")
        least = least if self._hints.min_score is None else self._hints.min_score
        self.notices.add("detector", f"{name} is read as {what}, from a score of {least:g} (--min-score).")
        best = scores.max(1)
        likely = (-best).argsort(kind="stable")[: min(np.count_nonzero(best >= (least or _TINY)), _MOST_CANDIDATES)]
        if not len(likely):
            return Detected(np.zeros((0, 4)), scores[:0])
        if self._to_corners is None:
            self._to_corners = self._geometry(name, boxes, likely, form)
        boxes = boxes[likely] @ self._to_corners
        sides = boxes[:, 2:] - boxes[:, :2]
        (kept,) = (np.minimum(sides[:, 0], sides[:, 1]) > 0).nonzero()
        found = Detected(boxes[kept], scores[likely[kept]])
        return _suppressed(*found) if suppress and len(kept) > 1 else found

    def _geometry(self, name: str, boxes: Array, likely: Array, form: str) -> Array:
        """The matrix that takes the model's four numbers to corners in pixels."""
        form = self._hints.box_format or form or self._form(name, boxes)
        relative = self._verdict("relative", np.abs(boxes[likely]).max() <= _RELATIVE)
        unit = "shares of the image" if relative else "pixels"
        self.notices.add(
            "box-format", f"the model's boxes are taken as {form}, in {unit}. --box-format gives another order."
        )
        return np.array(_TO_CORNERS[form], np.float64) * (np.tile(self._size[::-1], 2) if relative else 1)

    def _form(self, name: str, boxes: Array) -> str:
        if "pred_boxes" in name:
            return CENTRES
        self.inverted, self.boxes = int((boxes[:, 2:] < boxes[:, :2]).any(1).sum()), len(boxes)
        if self.verdicts.get(_CENTRED):
            return CENTRES
        if self._hints.verdicts is not None and 2 * self.inverted > self.boxes:
            raise ModelError(
                f"the boxes in {name} were taken as corners, but in this image most would end before they start. "
                f"If they are a centre and a size, give --box-format {CENTRES}, and otherwise {CORNERS}."
            )
        return SWAPPED if _TENSORFLOW.search(name) else CORNERS

    def _verdict(self, question: str, answer: object) -> bool:
        return self.verdicts.setdefault(question, bool(answer))

    def _misfit(self, why: str = "") -> ModelError:
        return misfit(NAME, EXPECTED, self._outputs, why)


def majority(readers: Sequence[Detector]) -> dict[str, bool]:
    """One verdict on each question that some of these images could answer."""
    votes: dict[str, list[bool]] = {}
    for reader in readers:
        for question, answer in reader.verdicts.items():
            votes.setdefault(question, []).append(answer)
    verdicts = {question: 2 * sum(answers) > len(answers) for question, answers in votes.items()}
    # A large object near the top left corner looks like corners in any format, so a few boxes that do not are enough.
    if boxes := sum(reader.boxes for reader in readers):
        verdicts[_CENTRED] = sum(reader.inverted for reader in readers) > 0.1 * boxes
    return verdicts


def _table(values: Array) -> Array:
    """Without the leading axes of size 1 that a batch adds."""
    while values.ndim > 2 and len(values) == 1:
        values = values[0]
    return values


def _distinct(boxes: Array, scores: Array) -> tuple[Array, Array]:
    firsts = np.sort(np.unique(np.hstack([boxes, scores]), axis=0, return_index=True)[1])
    return boxes[firsts], scores[firsts]


def _suppressed(boxes: Array, scores: Array) -> Detected:
    """Of boxes of one class that overlap, the first. They come with the best first."""
    labels, kept = scores.argmax(1), []
    covers = (overlaps(boxes, boxes) >= SAME) & (labels[:, None] == labels)
    covered = np.zeros(len(boxes), bool)
    for at in range(len(boxes)):
        if not covered[at]:
            kept.append(at)
            covered |= covers[at]
    return Detected(boxes[kept], scores[kept])
