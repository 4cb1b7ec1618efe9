"""COCO's annotations, and the ids that they give images and categories."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import msgspec
import numpy as np

from onnxdrop.cells import listing
from onnxdrop.data.annotations.truth import Annotations, Namesakes, TrueObjects
from onnxdrop.data.decoding import load_json, open_text
from onnxdrop.data.feed import Context
from onnxdrop.errors import InputError
from onnxdrop.options.reading import ReadOptions

Id = int | str
# COCO's own 80 categories have the ids from 1 to 90, without these.
_UNUSED_IDS: Final = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
_LANDMARKS: Final = {0: "person", 11: "stop sign", 41: "cup", 79: "toothbrush"}


class _Image(msgspec.Struct):
    id: Id
    file_name: str = ""
    width: float | None = None
    height: float | None = None


class _Object(msgspec.Struct):
    image_id: Id
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool | int | None = 0


class _Category(msgspec.Struct):
    id: int
    name: str | int = ""


class _Document(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Object] = []


class Coco:
    """A file of annotations, or what `json.load` made of one."""

    def __init__(self, given: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        self.where = "the annotations" if isinstance(given, Mapping) else os.fspath(given)
        if self.where.lower().endswith((".yaml", ".yml")):
            raise InputError(f"{self.where} only says where a data set lies. Give its folder `labels` as --labels.")
        loaded = given if isinstance(given, Mapping) else load_json(open_text(Path(given), Context(ReadOptions())))
        try:
            self._document = document = msgspec.convert(loaded, _Document, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(
                f"{self.where} holds no COCO annotations: {error}. They are an object with images, categories and "
                "annotations, each of which has an image_id, a category_id and a bbox."
            ) from None
        self._objects = defaultdict[Id, list[_Object]](list)
        for each in document.annotations:
            self._objects[each.image_id].append(each)
        self._used = {each.category_id for each in document.annotations}
        for what, entries, used in (
            ("image", document.images, self._objects.keys()),
            ("category", document.categories, self._used),
        ):
            if len(ids := {each.id for each in entries}) < len(entries):
                raise InputError(f"{self.where} gives one id to more than one {what}. Give each its own.")
            for stray in used - ids:
                raise InputError(f"{self.where} has an object of the {what} {stray!r}, which it does not list. Add it.")
        self._names = Namesakes([each.file_name for each in document.images], self.where)

    def image_ids(self, paths: Sequence[str] | None, rows: int) -> list[Id]:
        """Of each row, by the name of its file. Rows that have none are the file's images, in their order."""
        return [each.id for each in self._images(paths, rows)]

    def category_ids(self, names: Sequence[str] | None, classes: int | None) -> tuple[int | None, ...]:
        """For each of the model's classes: by its name, or else by its number."""
        categories = sorted(self._document.categories, key=lambda each: each.id)
        if names:
            by_name = {_plain(str(each.name)): each.id for each in categories if each.id not in self._used}
            by_name |= {_plain(str(each.name)): each.id for each in categories if each.id in self._used}
            found = tuple(by_name.get(_plain(name)) for name in names)
            unknown = [each.name for each in categories if each.id in self._used and each.id not in found]
            if unknown or set(found) == {None}:
                raise InputError(
                    f"{self.where} has the categories {listing(unknown or [each.name for each in categories], 5)}, "
                    f"but the model's classes are {listing(list(names), 5)}. Give --class-names with the categories' "
                    "names in the model's order, or leave out the objects that it cannot know."
                )
            return found
        ids = [each.id for each in categories]
        # Some tools put a category first that only names the whole set.
        ids = ids[1:] if classes == len(ids) - 1 and ids[0] not in self._used else ids
        if len(ids) == classes or (ids and not classes and ids == list(range(len(ids)))):
            return tuple(ids)
        if classes and ids and ids[0] >= 0 and ids[-1] == classes - 1:
            return tuple(at if at in set(ids) else None for at in range(classes))
        raise InputError(
            f"nothing says which of the {len(categories)} categories of {self.where} each of the model's "
            f"{f'{classes} ' if classes else ''}classes is. Give --class-names, with their names in the model's order."
        )

    def annotations(
        self,
        paths: Sequence[str] | None,
        sizes: Sequence[tuple[int, int]],
        names: Sequence[str] | None,
        classes: int | None,
    ) -> Annotations:
        """`sizes` holds each row's height and width."""
        images, ids = self._images(paths, len(sizes)), self.category_ids(names, classes)
        class_of = {category: at for at, category in reversed(list(enumerate(ids)))}
        found = []
        for row, (image, (height, width)) in enumerate(zip(images, sizes, strict=True)):
            if (image.height or height, image.width or width) != (height, width):
                raise InputError(
                    f"{paths[row] if paths else f'row {row}'} is {width} by {height} pixels, but {image.width:g} by "
                    f"{image.height:g} in {self.where}. Give the images that were annotated, turned as they were then."
                )
            objects = self._objects.get(image.id, [])
            boxes = np.array([each.bbox for each in objects], np.float64).reshape(-1, 4)
            if not (np.isfinite(boxes).all() and (boxes[:, 2:] >= 0).all()):
                raise InputError(
                    f"a bbox of the image {image.id!r} in {self.where} has no size. It must be x, y, width, height."
                )
            boxes[:, 2:] += boxes[:, :2]
            labels = np.array([class_of[each.category_id] for each in objects], np.int64)
            found.append(TrueObjects(boxes, labels, np.array([bool(each.iscrowd) for each in objects], bool)))
        titles: dict[int | None, str] = {each.id: str(each.name) for each in self._document.categories}
        order = sorted(range(len(images)), key=lambda row: (isinstance(images[row].id, str), images[row].id))
        return Annotations(
            images=found,
            ranks=np.argsort(order),
            is_annotated=np.array([each is not None for each in ids]),
            category_ids=ids,
            names=tuple(titles[each] for each in ids) if all(map(titles.get, ids)) else None,
        )

    def _images(self, paths: Sequence[str] | None, rows: int) -> list[_Image]:
        images = self._document.images
        if paths is None:
            if rows != len(images):
                raise InputError(
                    f"there are {rows} input rows with no file names, but {len(images)} images in {self.where}. Give "
                    "the images as files, or one row for each, in their order."
                )
            return images
        places = self._names.places(paths)
        if missing := [Path(path).name for path, place in zip(paths, places, strict=True) if place is None]:
            raise InputError(
                f"{self.where} does not list {listing(missing, 3)}, so nothing says what is in there. List each image "
                "under `images`, also one with no objects, or leave it out."
            )
        return [images[place] for place in places if place is not None]


def usual_category_ids(names: Sequence[str] | None) -> tuple[int, ...] | None:
    """COCO's own, if these are the names of its 80 categories."""
    if not names or len(names) != 80 or any(_plain(names[at]) != name for at, name in _LANDMARKS.items()):
        return None
    return tuple(each for each in range(1, 91) if each not in _UNUSED_IDS)


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())
