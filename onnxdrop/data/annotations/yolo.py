"""YOLO's labels: a text file for each image, with a line for each object."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np

from onnxdrop.cells import shorten
from onnxdrop.data.annotations.truth import Annotations, Namesakes, TrueObjects
from onnxdrop.data.decoding import open_text
from onnxdrop.data.feed import Context, reading
from onnxdrop.errors import InputError
from onnxdrop.options.reading import ReadOptions

# How far a share of the image's side may pass 0 or 1.
_SLACK: Final = 0.05
_MOST_CLASSES: Final = 1 << 16
# The share of its box, in both directions, over which a pose's keypoints spread at least.
_LEAST_FILLED: Final = 0.4


class _Line(NamedTuple):
    label: int
    values: list[float]
    quoted: str


def read_yolo(
    folder: Path, paths: Sequence[str] | None, sizes: Sequence[tuple[int, int]], classes: int | None, *, has_poses: bool
) -> Annotations:
    """An image without a file has no objects. `sizes` holds each image's height and width."""
    if paths is None:
        raise InputError(
            f"the labels in {folder} are paired with the images by name, but the rows have none. Give the images as "
            "files, or the labels as COCO's annotations in the rows' order."
        )
    with reading(folder, "a folder"):
        found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
        files = sorted(path for path in found if path.suffix.lower() == ".txt" and not path.name.startswith("."))
    names = Namesakes([str(path.absolute().with_suffix("")) for path in files], str(folder))
    places = names.places([os.path.splitext(os.path.abspath(path))[0] for path in paths])
    if all(place is None for place in places):
        raise InputError(
            f"{folder} holds no labels for these images, such as {Path(paths[0]).stem}.txt. Give the folder of YOLO's "
            "text files, or COCO's annotations."
        )
    lines = [[] if place is None else _lines(files[place], classes) for place in places]
    has_poses = has_poses or _are_poses([line.values for each in lines for line in each if len(line.values) > 4])
    images = []
    for path, place, own, size in zip(paths, places, lines, sizes, strict=True):
        boxes = np.reshape([_corners(line, has_poses) for line in own], (-1, 4)) * np.tile(size[::-1], 2)
        labels = np.array([line.label for line in own], np.int64)
        lacks = f"{Path(path).stem}.txt" if place is None else None
        images.append(TrueObjects(boxes, labels, np.zeros(len(own), bool), lacks))
    return Annotations.of_classes(images, classes)


def _lines(path: Path, classes: int | None) -> list[_Line]:
    found = []
    for number, line in enumerate(open_text(path, Context(ReadOptions())).lines(), 1):
        if not line.strip():
            continue
        place = f"line {number} of {path}"
        try:
            label, *values = map(float, line.split())
        except ValueError:
            values = []
        if len(values) < 4:
            raise InputError(
                f"{place} is {shorten(line.strip())}, but must hold a class's number, and then a box's centre, width "
                "and height, with blanks between."
            )
        if not (0 <= label < (classes or _MOST_CLASSES) and label.is_integer()):
            last = f" to {classes - 1}" if classes else ""
            raise InputError(f"{place} has the class {label:g}, but the model's are whole numbers from 0{last}.")
        found.append(_Line(int(label), values, f"{place} is {shorten(line.strip())}"))
    return found


def _are_poses(lines: Sequence[list[float]]) -> bool:
    """Keypoints without a mark look like a polygon. But all objects have as many, and they fill the box before them."""
    if len({len(values) for values in lines}) != 1 or len(lines[0]) % 2:
        return False
    pairs = np.reshape(lines, (len(lines), -1, 2))
    centres, sizes, points = pairs[:, :1], pairs[:, 1:2], pairs[:, 2:]
    # One that is not seen is written as 0, 0.
    offsets = np.where(points.any(-1, keepdims=True), points - centres, 0) / np.maximum(sizes, 1e-6)
    fills = (np.abs(offsets).max((1, 2)) < 0.5 + 2 * _SLACK) & (np.ptp(offsets, axis=1).min(1) > _LEAST_FILLED)
    return bool(fills.mean() > 0.5)


def _corners(line: _Line, has_poses: bool) -> list[float]:
    """As shares of the image's sides."""
    values = line.values
    # Only the mark of a visible keypoint lies above 1.
    if len(values) > 4 and len(values) % 2 == 0 and not has_poses and 2 not in values:
        shares, corners = values, [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    else:
        x, y, width, height = shares = values[:4]
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    if not all(-_SLACK <= share <= 1 + _SLACK for share in shares) or corners[:2] > corners[2:]:
        raise InputError(
            f"{line.quoted}, but a box must be in shares of the image's sides, from 0 to 1. Divide pixels by its width "
            "and height."
        )
    return corners
