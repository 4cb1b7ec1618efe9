"""Image files and folders as input."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxdrop import limits
from onnxdrop.atomic import note_read
from onnxdrop.cells import listing, objects
from onnxdrop.data import fit
from onnxdrop.data.feed import FOLDER, Chunk, Context, Feed, Part, Role, Unchanged, reading
from onnxdrop.data.image_input import ImageInput, description, image_input
from onnxdrop.data.scenes import Tiled
from onnxdrop.errors import InputError, RowError
from onnxdrop.extras import require
from onnxdrop.origins import Frame, ReadWindow
from onnxdrop.runtime.memory import lack_of
from onnxdrop.signature import Array, InputSpec, matches

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".pbm"}
)
# A run holds an input at least so many times.
_LEAST_COPIES = 4
_WHITES = (2**8 - 1, 2**12 - 1, 2**16 - 1)
# Pillow goes by a file's content, and would hand PostScript to another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")


def list_images(folder: Path, context: Context) -> list[Path]:
    """The images in and below a folder, in the order of a file manager: 2.jpg before 10.jpg."""
    found: list[Path] = []

    def stop(error: OSError) -> None:
        raise error

    seen = set()
    with reading(folder, "a folder"):
        for parent, folders, names in os.walk(folder, onerror=stop, followlinks=True):
            real = os.path.realpath(parent)
            folders[:] = sorted(name for name in folders if real not in seen and not name.startswith((".", "__MACOSX")))
            found += [Path(parent, name) for name in names if real not in seen and not name.startswith(".")]
            seen.add(real)
    found.sort(key=lambda path: ([re.sub(r"\d+", lambda n: n[0].zfill(20), part) for part in path.parts], path))
    images = [path for path in found if path.suffix.lower() in SUFFIXES]
    if not images:
        raise InputError(f"the folder {folder} holds no images. For other formats, name the files themselves.")
    if others := [path.name for path in found if path.suffix.lower() not in SUFFIXES]:
        context.notices.add("skipped-files", f"{folder}: skipped what is not an image: {listing(others, 3)}.")
    return images


class _Files:
    """Reads image files as a model's input. RowError: one cannot be read."""

    def __init__(self, taken: ImageInput, context: Context) -> None:
        self._taken, self._context = taken, context
        self._tiled = Tiled(taken.spec, side, context) if (side := context.options.tile) else None
        self._latest: dict[Path, Any] = {}

    def load(self, path: Path, file: Unchanged, _: slice) -> Chunk:
        taken, recipe, picture = self._taken, self._taken.recipe, partial(_picture, path, self._context)
        if self._tiled:
            width, height = self._kept(path, file).size
            chunk = self._tiled.chunk((height, width), partial(self._reader, path, file))
            frame = Frame((height, width), (height, width), (0, 0, width, height), picture)
            given = tuple(chunk[taken.spec.name].shape[axis] for axis in self._tiled.axes)
        else:
            with reading(path, "an image", RowError):
                image = self._decoded(path, file)
                size, pixels = (image.height, image.width), recipe.pixels(image)
            del image
            if lack := lack_of(_LEAST_COPIES * pixels.size * taken.spec.dtype.itemsize):
                raise InputError(f"reading {path} whole needs {lack}. Give --tile 512, or shrink it with --image-size.")
            self._context.resized |= recipe.resized(*size) != size
            chunk, given = {taken.spec.name: self._as_input(path, pixels)}, pixels.shape[:2]
            frame = Frame(size, (given[0], given[1]), recipe.seen(*size), picture, is_padded=bool(recipe.pad))
        described: Chunk = {each.name: description(each, (given[0], given[1])) for each in taken.described}
        return described | chunk | {Role.ORIGIN: objects([frame])}

    def _decoded(self, path: Path, file: Unchanged) -> Any:
        try:
            with reading(path, "an image", RowError):
                return _decode(path, "L" if self._taken.channels == 1 else "RGB", self._context)
        finally:
            file.check()

    def _kept(self, path: Path, file: Unchanged) -> Any:
        """A run in tiles asks for one image several times in a row."""
        if (image := self._latest.get(path)) is None:
            self._latest.clear()
            image = self._latest[path] = self._decoded(path, file)
        return image

    def _reader(self, path: Path, file: Unchanged) -> ReadWindow:
        image = self._kept(path, file)

        def read(top: int, left: int, bottom: int, right: int) -> Array:
            pixels = self._taken.recipe.as_array(image.crop((left, top, right, bottom)))
            return np.asarray(self._as_input(path, pixels)[0])

        return read

    def _as_input(self, path: Path, pixels: Array) -> Array:
        taken, spec, layout = self._taken, self._taken.spec, self._taken.layout
        planes = taken.recipe.normalise(pixels) if taken.is_scaled else pixels.transpose(2, 0, 1)
        values = planes[0] if layout == "hw" else planes.transpose(1, 2, 0) if layout == "hwc" else planes
        if not self._tiled and not matches(values.shape, taken.pattern):
            raise InputError(
                f"input {spec.name!r} expects {spec.describe()}, but preprocessing makes {path} "
                f"{list(values.shape)}. Check --preprocessor, or give --image-size."
            )
        return fit.convert(values[None], spec, str(path))


def image_feed(paths: Sequence[Path], specs: Sequence[InputSpec], unfed: Sequence[InputSpec], context: Context) -> Feed:
    """It also fills those of the `unfed` inputs that only describe the image."""
    require("PIL.Image", "image", "reading images")
    taken = image_input(specs, unfed, context)
    load = _Files(taken, context).load
    context.images += paths
    labelled = context.options.label_column == FOLDER
    if labelled:
        context.used.add("label_column")

    def keys(path: Path) -> Chunk:
        chunk: Chunk = {Role.ID: objects([os.fsencode(path).decode(errors="replace")])}
        return chunk | ({Role.LABEL: np.array([path.absolute().parent.name])} if labelled else {})

    def parts(with_inputs: bool) -> Iterator[Part]:
        for path, file in zip(paths, files, strict=True):
            yield Part(1, partial(load, path, file) if with_inputs else lambda _: {}, partial(keys, path))

    note_read(*paths)
    files = list(map(Unchanged, paths))
    return Feed(str(paths[0]), len(paths), tuple(each.name for each in (taken.spec, *taken.described)), parts)


def brightest(paths: Iterable[Path]) -> int:
    """The highest value in those of these images that have over 8 bits, as far as it takes to tell their white."""
    highest = 0
    for path in paths:
        # A file that cannot be read is reported when its turn comes.
        with contextlib.suppress(InputError), reading(path, "an image"), _opened(path) as image:
            if image.mode.startswith("I") and not (found := int(np.asarray(image).max())) >> 16:
                highest = max(highest, found)
        if highest > _WHITES[-2]:
            break
    return highest


def white_for(highest: int) -> int:
    """A file does not say how many of its bits are in use."""
    return next(white for white in _WHITES if highest <= white)


def _white(path: Path, highest: int, context: Context) -> int:
    """One level for all the images of a run, so that a value means the same in each."""
    if context.options.image_white:
        return context.options.image_white
    if before := context.options.remembered:
        if before.assumes_scale:
            # Calibrations 1 and 2 were fitted to images that each had their own.
            return white_for(highest)
        raise InputError(
            f"{path} has over 8 bits, but the calibration's images had not. Say which value is white with "
            "--image-white, such as 4095 or 65535."
        )
    if "image_white" not in context.decided:
        white = context.decided["image_white"] = white_for(brightest(context.images))
        if white < _WHITES[-1]:
            context.notices.add(
                "white", f"no image has a value above {white:,}, so that is white. --image-white sets another."
            )
    return int(context.decided["image_white"])


def _picture(path: Path, context: Context) -> Array:
    with reading(path, "an image"):
        return np.asarray(_decode(path, "RGB", context))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """With only its header read."""
    from PIL import Image

    too_large = RowError(f"{path} is over the limit of {limits.IMAGE_PIXELS:,} pixels. Scale it down first.")
    Image.init()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            opened = Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN])
        except Image.DecompressionBombError:
            raise too_large from None
        with opened:
            if opened.width * opened.height > limits.IMAGE_PIXELS:
                raise too_large
            yield opened


def _decode(path: Path, mode: str, context: Context) -> Any:
    """The image as a viewer shows it: upright, in 8 bits, and on white where it is transparent."""
    from PIL import Image, ImageOps

    with _opened(path) as opened:
        if opened.format != "MPO" and getattr(opened, "is_animated", False):
            context.notices.add("frames", f"{path} has several frames, and only the first is used.", about="")
        ImageOps.exif_transpose(image := opened, in_place=True)
    if image.mode == "F":
        raise RowError(f"{path} holds floating-point pixels, whose range is unknown. Save it as .npy.")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips at 255.
        values = np.asarray(image)
        if values.min() < 0 or values.max() >> 16:
            raise RowError(f"{path} holds values outside 0 to 65,535, whose range is unknown. Save it as .npy.")
        if values.max() > (white := _white(path, int(values.max()), context)):
            raise RowError(
                f"{path} holds the value {values.max():,}, but white is {white:,}, by --image-white or a calibration. "
                "Give a higher --image-white, and calibrate again with it."
            )
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
