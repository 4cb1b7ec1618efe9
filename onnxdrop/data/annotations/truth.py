"""What every form of annotations is read as."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from onnxdrop.errors import InputError
from onnxdrop.signature import Array


class TrueObjects(NamedTuple):
    """Those of one image. `boxes` holds x1, y1, x2, y2 in its pixels. A crowd is a region of many that are not told.

    `lacks` is the name of its file of labels, if it has no objects only because there is none.
    """

    boxes: Array
    classes: Array
    is_crowd: Array
    lacks: str | None = None


@dataclass(frozen=True)
class Annotations:
    """
    Attributes:
        images: by row. `ranks` orders the rows, for ties between scores.
        is_annotated: by class. The detections of any other class are neither right nor wrong.
        category_ids: COCO's for each class, or None where it has none. `names` are the classes', if known.
    """

    images: Sequence[TrueObjects]
    ranks: Array
    is_annotated: Array
    category_ids: tuple[int | None, ...] | None = None
    names: tuple[str, ...] | None = None

    @classmethod
    def of_classes(cls, images: Sequence[TrueObjects], classes: int | None) -> "Annotations":
        """Without a number of `classes`, they end at the highest that an image holds."""
        count = classes or max(int(each.classes.max(initial=0)) for each in images) + 1
        return cls(images, np.arange(len(images)), np.ones(count, bool))


class Namesakes:
    """Finds a file among listed paths by its name, and among several by the folders above it."""

    def __init__(self, paths: Sequence[str], where: str) -> None:
        self._parts, self._where = list(map(_parts, paths)), where
        self._by_name = defaultdict[str, list[int]](list)
        for at, parts in enumerate(self._parts):
            self._by_name[parts[0].casefold() if parts else ""].append(at)

    def places(self, paths: Sequence[str]) -> list[int | None]:
        """The entry of each path. One that several paths find is that of the most alike."""
        found = list(map(self._find, paths))
        owners: dict[int, str] = {}
        claims = [(self._likeness(path, at), path, at) for path, at in zip(paths, found, strict=True) if at is not None]
        for likeness, path, at in sorted(claims, reverse=True):
            if owners.setdefault(at, path) != path and likeness == self._likeness(owners[at], at):
                raise InputError(
                    f"{path} and {owners[at]} would share one entry of {self._where}. Give each its own name."
                )
        return [at if at is not None and owners[at] == path else None for path, at in zip(paths, found, strict=True)]

    def _find(self, path: str) -> int | None:
        likeness = partial(self._likeness, path)
        found = sorted(self._by_name.get(_parts(path)[0].casefold(), ()), key=likeness, reverse=True)
        if len(found) > 1 and likeness(found[0]) == likeness(found[1]):
            raise InputError(f"{self._where} has several entries that could be {path}. Give each its own name.")
        return found[0] if found else None

    def _likeness(self, path: str, at: int) -> int:
        """The `images` of a path and the `labels` of another need not agree. Nor need a name's case, as on Windows."""
        return sum(ours == theirs for ours, theirs in zip(_parts(path), self._parts[at], strict=False))


def _parts(path: str) -> tuple[str, ...]:
    """From the name upwards. macOS spells a letter's accent apart."""
    return PurePosixPath(unicodedata.normalize("NFC", path).strip().replace("\\", "/")).parts[::-1]
