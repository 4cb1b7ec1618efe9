"""Reading one pass of a detector as boxes and scores. Detectors agree on no format, so the shapes and values decide."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

import numpy as np

from onnxdrop.errors import InputError, ModelError, NotANumberError
from onnxdrop.signature import Array, is_float
from onnxdrop.tasks.boxes import EXPECTED, SAME, Boxes, Detected, overlaps
from onnxdrop.tasks.findings import misfit

CORNERS, SWAPPED, CENTRES = BOX_FORMATS = ("xyxy", "yxyx", "cxcywh")
_USUAL_SCORE, _DETR_SCORE = 0.25, 0.5
_MOST_CANDIDATES, _MOST_CLASSES = 1000, 1 << 16
# Coordinates up to this are shares of the image's sides. A box may reach somewhat past them.
_RELATIVE: Final = 2.0
_STRIDES: Final = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
# The columns of a list: where its box starts, its score, and its class. With seven, the first numbers the image.
_LISTS: Final[dict[int, list[tuple[int, int, int | None]]]] = {
    5: [(0, 4, None)],
    6: [(0, 4, 5), (2, 1, 0), (0, 5, 4)],
    7: [(1, 6, 5), (3, 2, 1), (1, 5, 6)],
}
_COUNT, _LABEL = re.compile("num|count|valid", re.IGNORECASE), re.compile("label|class", re.IGNORECASE)


@dataclass(frozen=True)
class Hints:
    """What the graph and the caller say of a detector. `suppresses`: it holds a NonMaxSuppression."""

    suppresses: bool = False
    box_format: str | None = None
    min_score: float | None = None
    classes: int | None = None


class Detector:
    """Reads the passes of one image, which the model got at `size`. What its first detections settle holds for all.

    Attributes:
        told: how the outputs were read, once that is known.
    """

    def __init__(self, hints: Hints, size: tuple[int, int]) -> None:
        self._hints, self._size = hints, size
        self._settled: dict[str, object] = {}
        self._outputs: Mapping[str, Array] = {}
        self.told: str | None = None

    def read(self, outputs: Mapping[str, Array]) -> Detected:
        self._outputs = outputs
        for name, values in outputs.items():
            if is_float(values.dtype) and np.isnan(values.max(initial=0)):
                raise NotANumberError(f"the output {name!r} holds NaN, so it has no boxes. Check the input for NaN.")
        tables = {name: _table(values) for name, values in outputs.items()}
        floats = [name for name, each in tables.items() if each.ndim == 2 and is_float(each.dtype)]
        boxes = [name for name in floats if tables[name].shape[1] == 4]
        # With four classes, the scores have the shape of boxes.
        boxes = [name for name in boxes if "box" in name.lower()] or [
            n for n in boxes if not re.search("logit|score", n)
        ]
        if boxes and len(tables) > 1:
            return self._separate(boxes[0], tables)
        if len(floats) != 1:
            raise self._misfit()
        table = tables.pop(floats[0])
        if table.shape[1] in _LISTS and (self._hints.suppresses or not len(self._grid(len(table)))):
            return self._packed(floats[0], table, tables)
        return self._raw(floats[0], table)

    def _separate(self, name: str, tables: dict[str, Array]) -> Detected:
        boxes = tables.pop(name)
        floats = {key: each for key, each in tables.items() if is_float(each.dtype) and not _COUNT.search(key)}
        wide = [each for each in floats.values() if each.ndim == 2 and len(boxes) in each.shape and 1 not in each.shape]
        vectors = [each.ravel() for key, each in floats.items() if each.size == len(boxes) and not _is_label(key, each)]
        chosen = [each for each in tables.values() if each.dtype.kind == "i" and each.shape[1:] == (3,)]
        if wide and chosen:
            # NonMaxSuppression's own result: an image, a class and a box in each line.
            labels, places = chosen[0][(chosen[0] >= 0).all(1), 1:].T
            scores = wide[0] if wide[0].shape[1] == len(boxes) else wide[0].T
            return self._listed(name, boxes[places], scores[labels, places], labels, {})
        if vectors and not (wide and self._labels(tables, len(boxes)) is None):
            return self._listed(name, boxes, vectors[0], self._labels(tables, len(boxes)), tables)
        if not wide:
            raise self._misfit()
        scores = (wide[0] if len(wide[0]) == len(boxes) else wide[0].T).astype(np.float64)
        if self._settle("logits", not _are_scores(scores)):
            return self._queries(name, boxes, scores)
        if self._settle("background", bool(np.allclose(scores.sum(1), 1, atol=1e-2))):
            scores[:, scores.sum(0).argmax()] = 0
        return self._kept(name, "boxes with a score for each class", boxes, scores, _USUAL_SCORE, suppress=True)

    def _queries(self, name: str, boxes: Array, logits: Array) -> Detected:
        """DETR ends in a class for "no object", which wins in many queries. Its successors score each class alone."""
        classes, width = self._hints.classes, logits.shape[1]
        weights = np.exp(logits - logits.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        # Among a few classes that are scored alone, the last can lead too, but with a low logit.
        idle = (weights[:, -1] > 0.5) & ((logits[:, -1] > -1) | (width > 8))
        if self._settle("nothing", classes == width - 1 if classes else bool(idle.mean() > 0.25)):
            scores, how = weights[:, :-1], "a softmax whose last class is no object"
        else:
            scores, how = np.exp(-np.logaddexp(0, -logits)), "a sigmoid for each class"
        return self._kept(name, f"DETR's queries, with {how}", boxes, scores, _DETR_SCORE, CENTRES)

    def _packed(self, name: str, table: Array, others: Mapping[str, Array]) -> Detected:
        def fits(columns: tuple[int, int, int | None]) -> bool:
            real = table[table[:, columns[1]] > 0]
            return _are_scores(real[:, columns[1]]) and (columns[2] is None or not (real[:, columns[2]] % 1).any())

        fitting = list(filter(fits, _LISTS[table.shape[1]]))
        if not fitting and self._hints.suppresses:
            raise self._misfit("No column of it holds scores from 0 to 1 beside one of whole classes.")
        if not fitting:
            return self._raw(name, table)
        # A column of classes that are all 0 or 1 could pass for scores.
        box, score, label = max(fitting, key=lambda columns: (np.maximum(table[:, columns[1]], 0) % 1).any())
        labels = self._labels(others, len(table)) if label is None else table[:, label]
        return self._listed(name, table[:, box : box + 4], table[:, score], labels, others)

    def _listed(
        self, name: str, boxes: Array, scores: Array, labels: Array | None, rest: Mapping[str, Array]
    ) -> Detected:
        """A list may be padded: past a count, with scores of 0, with a class of -1, or by repeating a line."""
        counts = [each for key, each in rest.items() if each.size == 1 and (_COUNT.search(key) or len(boxes) != 1)]
        labels = np.zeros(len(boxes)) if labels is None else labels
        lines = np.column_stack([boxes, scores, labels]).astype(np.float64)[: int(counts[0].item()) if counts else None]
        lines = lines[(lines[:, 4] > 0) & (lines[:, 5] >= 0)]
        lines = lines[np.sort(np.unique(lines, axis=0, return_index=True)[1])]
        found = int(lines[:, 5].max(initial=0)) + 1
        if not _are_scores(lines[:, 4]) or found > _MOST_CLASSES:
            raise self._misfit("Its scores do not lie from 0 to 1, or its classes are no small numbers.")
        table = np.zeros((len(lines), max(found, self._hints.classes or 0)))
        table[np.arange(len(lines)), lines[:, 5].astype(np.int64)] = lines[:, 4]
        least = 0 if self._hints.suppresses else _USUAL_SCORE
        return self._kept(name, "a list of detections", lines[:, :4], table, least)

    def _raw(self, name: str, table: Array) -> Detected:
        """YOLO's head, with a line or a column for each candidate."""
        classes = self._hints.classes
        # The axis that has the length of a grid holds the candidates. Else the other one fits the classes, or is short.
        marks = [(len(self._grid(size)) > 0, size - (classes or size) not in (4, 5), size) for size in table.shape]
        by_column = marks[1] > marks[0]
        table = table.T if by_column else table
        if len(table) < 2 or table.shape[1] < 5:
            raise self._misfit()
        grid = self._grid(len(table))
        # YOLOX leaves it to the caller to add each cell's place, and to raise e to the sizes.
        offsets = (
            len(grid) == len(table) and (table[:, 2:4].min() < 0 or table[:, :2].min() < 0) and table[:, :4].max() < 16
        )
        offsets = bool(self._settle("offsets", bool(offsets)))
        if classes and table.shape[1] - classes in (4, 5):
            has_objectness = table.shape[1] - classes == 5
        elif by_column or offsets or 3 * len(grid) == len(table) or table.shape[1] == 5:
            has_objectness = table.shape[1] > 5 and (offsets or 3 * len(grid) == len(table))
        elif not _are_scores(table[:, 4:]):
            raise self._misfit("The values after each box are no scores from 0 to 1.")
        else:
            raise ModelError(
                f"{name!r} has {table.shape[1]} values for each candidate: a box and {table.shape[1] - 4} classes, or "
                f"a box, an objectness and {table.shape[1] - 5}. Give --class-names, whose number settles that."
            )
        scores = table[:, 4:]
        # A head for masks or poses adds values that are no scores.
        if classes and scores.shape[1] > classes + 1 and not _are_scores(scores[:, classes + has_objectness :]):
            scores = scores[:, : classes + has_objectness]
        if not _are_scores(scores):
            raise self._misfit("The values after each box are no scores from 0 to 1.")
        least = _USUAL_SCORE if self._hints.min_score is None else self._hints.min_score
        likely = np.flatnonzero((scores[:, 0] if has_objectness else scores.max(1)) >= least)
        boxes, scores = table[likely, :4].astype(np.float64), scores[likely].astype(np.float64)
        if offsets:
            boxes = np.hstack([boxes[:, :2] + grid[likely, :2], np.exp(boxes[:, 2:])]) * grid[likely, 2:]
        scores = scores[:, :1] * scores[:, 1:] if has_objectness else scores
        what = f"YOLO{'X' * offsets}'s raw head, with{'out' * (not has_objectness)} an objectness"
        return self._kept(name, what, boxes, scores, least, CENTRES, suppress=True)

    def _kept(
        self, name: str, what: str, boxes: Array, scores: Array, least: float, form: str = "", suppress: bool = False
    ) -> Detected:
        """The likely ones, as corners in pixels. `least` and `form` hold unless the caller gave others."""
        if (classes := self._hints.classes) and scores.shape[1] != classes:
            raise InputError(f"--class-names gives {classes} names, but the detector has {scores.shape[1]} classes.")
        least = least if self._hints.min_score is None else self._hints.min_score
        best = scores.max(1)
        likely = np.argsort(-best, kind="stable")[: min(int(((best >= least) & (best > 0)).sum()), _MOST_CANDIDATES)]
        if not len(likely):
            return Detected(np.zeros((0, 4)), scores[:0])
        inverted = (boxes[:, 2:] < boxes[:, :2]).any(1).mean() > 0.1
        guess = form or (CENTRES if inverted else SWAPPED if "detection_boxes" in name else CORNERS)
        form = str(self._settle("form", self._hints.box_format or guess))
        boxes, scores = boxes[likely].astype(np.float64), scores[likely]
        relative = self._settle("relative", bool(np.abs(boxes).max() <= _RELATIVE))
        if form == CENTRES:
            boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        boxes = (boxes[:, [1, 0, 3, 2]] if form == SWAPPED else boxes) * (
            np.tile(self._size[::-1], 2) if relative else 1
        )
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1) & np.isfinite(boxes).all(1)
        boxes, scores = boxes[kept], scores[kept]
        self.told = (
            f"{name!r} is read as {what}. Its boxes are {form}, in {'shares of the image' if relative else 'pixels'}, "
            f"and count from a score of {least:g}. --box-format and --min-score change that."
        )
        return _suppressed(boxes, scores) if suppress else Detected(boxes, scores)

    def _labels(self, tables: Mapping[str, Array], count: int) -> Array | None:
        found = (each for key, each in tables.items() if each.size == count and _is_label(key, each))
        return next((each.ravel() for each in found), None)

    def _grid(self, candidates: int) -> Array:
        """The x, y and stride of each cell of the feature maps, if they have so many cells, or a third as many."""
        for strides in _STRIDES:
            shapes = [(-(-self._size[0] // stride), -(-self._size[1] // stride), stride) for stride in strides]
            if candidates / sum(rows * columns for rows, columns, _ in shapes) in (1, 3):
                return _cells(tuple(shapes))
        return np.zeros((0, 3))

    def _settle(self, question: str, answer: object) -> object:
        return self._settled.setdefault(question, answer)

    def _misfit(self, why: str = "") -> ModelError:
        return misfit(Boxes.name, EXPECTED, self._outputs, why)


@functools.lru_cache(4)
def _cells(shapes: tuple[tuple[int, int, int], ...]) -> Array:
    maps = ([*np.indices((rows, columns))[::-1], np.full((rows, columns), stride)] for rows, columns, stride in shapes)
    return np.concatenate([np.stack(each, -1).reshape(-1, 3) for each in maps])


def _table(values: Array) -> Array:
    """Without the leading axes of size 1 that a batch adds."""
    while values.ndim > 2 and len(values) == 1:
        values = values[0]
    return values


def _is_label(name: str, values: Array) -> bool:
    named = bool(_LABEL.search(name)) and not re.search("score|prob|conf|logit", name, re.IGNORECASE)
    return not _COUNT.search(name) and (values.dtype.kind in "iu" or named)


def _are_scores(values: Array) -> bool:
    return bool(values.min(initial=0) >= -1e-6 and values.max(initial=0) <= 1 + 1e-6)


def _suppressed(boxes: Array, scores: Array) -> Detected:
    """Of boxes of one class that overlap, the first. They come with the best first."""
    labels, kept = scores.argmax(1), []
    waiting = np.arange(len(boxes))
    while len(waiting):
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        waiting = waiting[(overlaps(boxes[best, None], boxes[waiting])[0] < SAME) | (labels[waiting] != labels[best])]
    return Detected(boxes[kept], scores[kept])
