"""A detector's objects as a list of COCO's results."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import msgspec
import numpy as np

from onnxdrop.atomic import replacing
from onnxdrop.data.annotations.coco import Coco, Id, usual_category_ids
from onnxdrop.data.source import Source
from onnxdrop.errors import InputError, OptionError
from onnxdrop.notices import Notices
from onnxdrop.predict.predictor import Predictor
from onnxdrop.signature import Array
from onnxdrop.tasks.common.task import OBJECTS

SUFFIX: Final = ".coco.json"
# COCO's own files are called 000000000042.jpg, or COCO_val2014_000000000042.jpg.
_NUMBERED: Final = re.compile(r"(?:COCO_\w+_)?([0-9]{1,18})")
# What COCO's own keys are made of, and what comes beside them.
NEEDED: Final = ("box", "prediction", "score")
_MORE: Final = ("box_std", "margin", "share", "mutual_information")

Annotated = str | os.PathLike[str] | Mapping[str, Any]


class CocoResults:
    """It settles the ids before any work. `labels` holds the annotations that give them, if there are any."""

    def __init__(self, predictor: Predictor, source: Source, labels: Annotated | None, notices: Notices) -> None:
        task, record, names = predictor.whole_task, predictor.calibration, predictor.card.class_names
        if task is None or task.calibrator != OBJECTS:
            raise OptionError(f"a {SUFFIX} file holds a detector's objects. Give --task boxes, or another format.")
        self._listing = str(task.listing)
        paths = list(map(os.fspath, source.opened.context.images)) or None
        self._images: Sequence[Id] | None
        self._categories: Sequence[int | None] | None
        if labels is not None:
            coco = Coco(labels)
            self._images = coco.image_ids(paths, source.total)
            self._categories = coco.category_ids(names, task.scoring().classes)
            return
        self._images = paths and _ids_in_names(paths)
        self._categories = (record and record.category_ids) or usual_category_ids(names)
        images = "the number of its row" if paths is None else "its file's name"
        categories = "" if self._categories else ", and a category's the number of its class"
        notices.add("coco-ids", f"an image's id is {images}{categories}. --labels takes them from COCO's annotations.")

    def write(self, path: Path, steps: Iterable[Mapping[str, Array]]) -> None:
        separator = b"\n"
        with replacing(path) as temporary, temporary.open("wb") as file:
            file.write(b"[")
            for columns in steps:
                for row, records in zip(columns["row"].tolist(), columns[self._listing], strict=True):
                    if lines := list(map(msgspec.json.encode, self._entries(row, records))):
                        file.write(separator + b",\n".join(lines))
                        separator = b",\n"
            file.write(b"\n]\n")

    def _entries(self, row: int, records: Array) -> Iterable[dict[str, Any]]:
        """Without the objects of a class that the annotations have no category for."""
        image, categories = self._images[row] if self._images else row, self._categories
        boxes = np.hstack([records["box"][:, :2], records["box"][:, 2:] - records["box"][:, :2]]).tolist()
        more = {name: records[name].tolist() for name in _MORE if name in (records.dtype.names or ())}
        for at, (label, score) in enumerate(
            zip(records["prediction"].tolist(), records["score"].tolist(), strict=True)
        ):
            category = label if categories is None else categories[label] if label < len(categories) else None
            if category is not None:
                entry = {"image_id": image, "category_id": category, "bbox": boxes[at], "score": score}
                yield entry | {name: values[at] for name, values in more.items()}


def _ids_in_names(paths: Sequence[str]) -> list[Id]:
    """Numbers, if every name is one."""
    stems = [os.fsencode(Path(path).stem).decode(errors="replace") for path in paths]
    numbers = [int(found[1]) for found in map(_NUMBERED.fullmatch, stems) if found]
    ids: list[Id] = [*numbers] if len(numbers) == len(stems) else [*stems]
    for shared, count in Counter(ids).most_common(1):
        if count > 1:
            raise InputError(
                f"the names of {count} images give the id {shared!r}. Give --labels with COCO's annotations of them."
            )
    return ids
