"""A detector's labelled images, and what it finds in them."""

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

import numpy as np

from onnxdrop.calibration.examples import Examples
from onnxdrop.cells import listing, objects
from onnxdrop.data.annotations.coco import Coco
from onnxdrop.data.annotations.truth import Annotations, TrueObjects
from onnxdrop.data.annotations.yolo import read_yolo
from onnxdrop.engine.engine import Estimates, Feeds
from onnxdrop.errors import InputError
from onnxdrop.fits.detector import BOX, LABEL, SCORE, tables_of
from onnxdrop.fits.fit import Labels, Raw
from onnxdrop.fits.hits import match
from onnxdrop.predict.loop import Loop
from onnxdrop.predict.predictor import Predictor, Request
from onnxdrop.progress import Progress
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats, rows_first

# A detector must find this share of the objects. Of those that it clearly locates, it must name half, if they are many.
_FEWEST_FOUND, _CLEAR, _SEVERAL = 0.05, 0.5, 10
_FEW: Final = 3
_FORMS: Final = "COCO's annotations, a folder of YOLO's text files, or for each image rows of x1, y1, x2, y2, class"


def read_annotations(predictor: Predictor, examples: Examples, labels: Any) -> Annotations:
    assert predictor.whole_task is not None
    names, rows = predictor.card.class_names, range(examples.count)
    classes = predictor.calibration.columns if predictor.calibration else predictor.whole_task.scoring().classes
    paths = list(map(os.fspath, examples.source.opened.context.images)) or None
    sizes = [examples.frames[row].size for row in rows]
    if isinstance(labels, str | os.PathLike) and os.path.isdir(labels):
        has_poses = bool(predictor.card.detector and predictor.card.detector.has_poses)
        found = read_yolo(Path(labels), paths, sizes, classes, has_poses=has_poses)
    elif isinstance(labels, str | os.PathLike | Mapping):
        found = Coco(labels).annotations(paths, sizes, names, classes)
    else:
        found = Annotations.of_classes(_from_arrays(labels, examples.count, classes), classes)
    if not any((~each.is_crowd).any() for each in found.images):
        raise InputError("the labels hold no object in any of these images. Give images that have some.")
    return replace(found, names=tuple(names)) if names else found


def _from_arrays(labels: Any, rows: int, classes: int | None) -> list[TrueObjects]:
    try:
        tables = [np.array(each, np.float64).reshape(len(each), 5) for each in labels]
    except (TypeError, ValueError):
        raise InputError(f"a detector's labels must be {_FORMS}.") from None
    if len(tables) != rows:
        raise InputError(f"there are {rows} input rows, but labels for {len(tables)}. Give one table each, in order.")
    for row, table in enumerate(tables):
        has_classes = ((table[:, 4] >= 0) & (table[:, 4] < (classes or 1 << 16)) & (table[:, 4] % 1 == 0)).all()
        if not (has_classes and np.isfinite(table).all() and (table[:, 2:4] >= table[:, :2]).all()):
            raise InputError(
                f"the labels of row {row} (counting from 0) must each hold x1, y1, x2, y2 and the number of one of the "
                "model's classes."
            )
    return [TrueObjects(each[:, :4], each[:, 4].astype(np.int64), np.zeros(len(each), bool)) for each in tables]


def observe_objects(
    predictor: Predictor, examples: Examples, is_wanted: Array, is_annotated: Array, progress: Progress, plain_too: bool
) -> tuple[Raw, Raw, Floats]:
    """What the samples and a plain pass find in the wanted images, faint objects too, and the seconds of each."""
    assert predictor.whole_task is not None
    engine, task, seconds = predictor.engine, predictor.whole_task.scoring().faint, np.zeros(2)

    def both(feeds: Feeds, ids: Array, _: bool) -> Estimates:
        start = time.perf_counter()
        (sampled,) = engine.estimate(feeds, ids, task).values()
        middle, plain = time.perf_counter(), sampled
        if plain_too and not engine.settings.one_pass:
            (plain,) = engine.estimate_plain(feeds, ids, task).values()
        seconds[:] += middle - start, middle - start if plain is sampled else time.perf_counter() - middle
        return {"sampled": sampled, "plain": plain}

    loop = Loop(predictor, Request(lists=False, estimator=both), lambda rows: progress(rows / examples.count))
    found: dict[str, dict[int, tuple[Floats, Floats]]] = {"sampled": {}, "plain": {}}
    for outcome in loop.outcomes(examples.source, lambda batch: is_wanted[batch.rows]):
        for method, estimate in outcome.estimates.items():
            fields = rows_first(estimate)
            for at, row in enumerate(outcome.batch.rows.tolist()):
                center, spread = tables_of({name: values[at] for name, values in fields.items()}, examples.frames[row])
                is_judged = np.isin(center[:, LABEL], np.flatnonzero(is_annotated))
                found[method][row] = center[is_judged], spread[is_judged]
    rows = np.flatnonzero(is_wanted).tolist()
    sampled, plain = (Raw(*(objects([each[row][at] for row in rows]) for at in (0, 1))) for each in found.values())
    return sampled, plain, seconds


def check_objects(plain: Raw, labels: Labels) -> None:
    """Refuse labels that are missing, that belong to other images, or whose classes are in another order."""
    _check_files(plain, labels)
    there = found = located = named = 0
    for table, truth in zip(plain.center, labels, strict=True):
        there += int(np.count_nonzero(~truth.is_crowd))
        boxes, classes, scores = table[:, BOX], table[:, LABEL], table[:, SCORE]
        found += int(np.count_nonzero(match(boxes, classes, scores, truth) >= 0))
        clear = scores >= _CLEAR
        partners = match(boxes[clear], 0 * classes[clear], scores[clear], truth._replace(classes=0 * truth.classes))[0]
        located += int(np.count_nonzero(partners >= 0))
        named += int(np.count_nonzero(classes[clear][partners >= 0] == truth.classes[partners[partners >= 0]]))
    if located >= _SEVERAL and 2 * named < located:
        raise InputError(
            f"the detector clearly locates {located:,} of the labelled objects, but gives only {named:,} their class. "
            "Check that the labels' classes are in the model's order: --class-names gives that."
        )
    if found < _FEWEST_FOUND * there:
        raise InputError(
            f"the detector finds only {found:,} of the {there:,} labelled objects. Check that the labels belong to "
            "these images, and that the images are scaled and padded as in its training."
        )


def _check_files(plain: Raw, labels: Labels) -> None:
    """An image without a file of labels counts as empty, which would teach that right boxes are wrong."""
    lacking = [(truth.lacks, table) for table, truth in zip(plain.center, labels, strict=True) if truth.lacks]
    full = [name for name, table in lacking if (table[:, SCORE] >= _CLEAR).any()]
    if len(full) >= _FEW and 2 * len(full) > len(lacking):
        raise InputError(
            f"{len(lacking):,} images have no file of labels, but the detector clearly finds objects in {len(full):,} "
            f"of them. Add {listing(full, 3)}, or leave those images out. For an image with no object, add an empty "
            "file."
        )
