"""The true masks of a segmentation, read one at a time: from a folder, an array file, or arrays in memory."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import numpy as np

from onnxdrop import limits
from onnxdrop.atomic import note_read
from onnxdrop.cells import listing
from onnxdrop.data import arrays, formats, images
from onnxdrop.data.feed import Context, reading
from onnxdrop.data.labels import pick_array
from onnxdrop.errors import InputError
from onnxdrop.extras import require
from onnxdrop.notices import Notices
from onnxdrop.options.reading import ReadOptions
from onnxdrop.signature import Array

# What data sets add to the name that an image and its mask share.
_MASK_WORDS: Final = "masks?|labels?|seg|segmentation|gt|annotation|gtfine_label(train)?ids"
_MASK_MARK: Final = re.compile(rf"^({_MASK_WORDS})[ _.-]|[ _.-]({_MASK_WORDS}|png|jpe?g|tiff?)$")
_IMAGE_MARK: Final = re.compile(r"^(image|img)[ _.-]|[ _.-](image|img|leftimg8bit)$")
_EXACT_FORMATS: Final = ("PNG", "BMP", "GIF", "TIFF", "PPM")


@dataclass(frozen=True)
class Masks:
    """By row: the values as they are stored, and the mask's name for a message."""

    read: Callable[[int], Array]
    name: Callable[[int], str]


def open_masks(given: Any, ids: Mapping[int, str], rows: int, notices: Notices) -> Masks:
    """`given` is a folder, an array file, or a sequence of arrays or of files. `ids` has the rows' paths or names."""
    if isinstance(given, str | os.PathLike):
        if os.path.isdir(given):
            return _in_files(_paired(Path(given), ids, rows, notices))
        stored = _stored(os.fspath(given))
        _check_count(stored.shape[0] if stored.shape else 1, rows, stored.where)
        if stored.dtype.kind not in "biuf" or len(stored.shape) < 3:
            raise InputError(
                f"{stored.where} holds {stored.dtype} {list(stored.shape)}, but the model gives a class for each "
                "pixel. Give class numbers, shaped [rows, height, width]."
            )
        return streamed(lambda: stored.slices(0, 1), stored.where)
    cells = given if isinstance(given, Sequence) else np.atleast_1d(given)
    _check_count(len(cells), rows, "the labels")
    if all(isinstance(cell, str | os.PathLike) for cell in cells):
        return _in_files(list(map(Path, cells)))

    def read(row: int) -> Array:
        with reading(f"mask {row} (counting from 0)", "an array"):
            return np.asarray(cells[row])

    return Masks(read, lambda row: f"mask {row} (counting from 0)")


def streamed(start: Callable[[], Iterator[Array]], where: str) -> Masks:
    """From a stream of runs of rows. It starts again for a row that has gone by."""
    stream, held, first = start(), np.empty(0), 0

    def read(row: int) -> Array:
        nonlocal stream, held, first
        if row < first:
            stream, held, first = start(), np.empty(0), 0
        while row >= first + len(held):
            first, held = first + len(held), next(stream)
        return np.asarray(held[row - first])

    return Masks(read, lambda row: f"mask {row} (counting from 0) of {where}")


def _stored(text: str) -> arrays.Stored:
    path, key = formats.split_key(text)
    if path.suffix.lower() not in (".npy", ".npz"):
        raise InputError(
            f"the model gives a class for each pixel, so the labels must be masks, but {text} is no folder, column, "
            ".npy or .npz file. Give the folder that holds a mask for each image."
        )
    return pick_array(path, key, Context(ReadOptions()))


def _check_count(count: int, rows: int, where: str) -> None:
    if count != rows:
        raise InputError(f"there are {rows} input rows, but {count} masks in {where}. Give one each, in their order.")


def _in_files(paths: Sequence[Path]) -> Masks:
    note_read(*paths)
    return Masks(lambda row: _read(paths[row]), lambda row: str(paths[row]))


def _paired(folder: Path, ids: Mapping[int, str], rows: int, notices: Notices) -> list[Path]:
    """Each row's mask, by its name. Among namesakes, it is the one whose folders are named most like the image's."""
    if len(ids) != rows:
        raise InputError(
            f"the masks in {folder} are paired with the rows by name, but the rows have none. Give the images as "
            "files, name the rows with --id-column, or give the masks as one .npy file in the rows' order."
        )
    files = _mask_files(folder)
    exact, marked = defaultdict[str, list[Path]](list), defaultdict[str, list[Path]](list)
    for path in files:
        exact[path.stem.casefold()].append(path)
        marked[_MASK_MARK.sub("", path.stem.casefold())].append(path)
    paired: list[Path] = []
    taken: dict[Path, Path] = {}
    inputs = {os.path.realpath(name) for name in ids.values()}
    for image in (Path(ids[row]) for row in range(rows)):
        stem = (image.stem if formats.is_image(image) else image.name).casefold()
        namesakes = (exact[stem], marked[stem], marked[_IMAGE_MARK.sub("", stem)])
        usable = ([path for path in each if os.path.realpath(path) not in inputs] for each in namesakes)
        if not (found := next(filter(None, usable), [])):
            raise InputError(
                f"{image} has no mask in {folder}, which holds {listing([path.name for path in files], 3)}. Name it "
                f"{image.stem}.png or {image.stem}_mask.png, and keep the masks out of the images' folder."
            )
        likeness = [len(set(path.parent.parts) & set(image.parent.parts)) for path in found]
        best, *others = (path for path, like in zip(found, likeness, strict=True) if like == max(likeness))
        if others:
            raise InputError(f"both {best} and {others[0]} could be the mask of {image}. Leave one of them out.")
        if taken.setdefault(best, image) != image:
            raise InputError(f"{best} could be the mask of both {taken[best]} and {image}. Give each its own name.")
        paired.append(best)
    if spare := [path.name for path in files if path not in taken and os.path.realpath(path) not in inputs]:
        notices.add("skipped-files", f"{folder}: skipped the masks that belong to no image: {listing(spare, 3)}.")
    return paired


def _mask_files(folder: Path) -> list[Path]:
    with reading(folder, "a folder"):
        found = sorted(
            Path(parent, name)
            for parent, _, names in os.walk(folder)
            for name in names
            if Path(name).suffix.lower() in {*images.SUFFIXES, ".npy"}
        )
    shown = [p for p in found if not any(part.startswith((".", "__MACOSX")) for part in p.relative_to(folder).parts)]
    if not shown:
        raise InputError(f"the folder {folder} holds no masks. Give PNG or .npy files, named as the images are.")
    return shown


def _read(path: Path) -> Array:
    """A palette's indices or the grey values, upright. Nothing is scaled or converted: the values are classes."""
    if path.suffix.lower() == ".npy":
        return arrays.open_npy(path).whole()
    require("PIL.Image", "image", "reading masks")
    from PIL import Image, ImageOps

    if path.suffix.lower() in (".jpg", ".jpeg", ".jfif", ".webp", ".avif"):
        raise InputError(f"{path} is in a lossy format, which changes the classes along edges. Give the masks as PNG.")
    with reading(path, "a mask"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with Image.open(path, formats=_EXACT_FORMATS) as opened:
            if opened.width * opened.height > limits.IMAGE_PIXELS:
                raise InputError(f"{path} is over the limit of {limits.IMAGE_PIXELS:,} pixels. Scale it down first.")
            if getattr(opened, "is_animated", False):
                raise InputError(f"{path} has several frames, but a mask has one. Save the right one by itself.")
            image = ImageOps.exif_transpose(opened)
        assert image is not None
        values = np.asarray(image)
    if values.ndim == 2:
        # Pillow stores True as 255, which a view as numbers would show.
        return np.asarray(values.view(np.uint8) != 0) if values.dtype == bool else values
    bands = np.array(image.getbands())
    if (values[..., bands != "A"] != values[..., :1]).any():
        raise InputError(
            f"{path} is in colour, and nothing says which colour is which class. Save the masks with the class number "
            "as the grey value, or as palette PNGs whose index is the class."
        )
    if (values[..., bands == "A"] != 255).any():
        raise InputError(
            f"{path} is partly transparent, which is no class. Save the masks with the class number as the grey "
            "value, and 255 for what should not count."
        )
    return values[..., 0]
