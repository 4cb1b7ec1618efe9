"""Doubt, classes and boxes, drawn over an image at its own size."""

import colorsys
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxdrop.atomic import replacing
from onnxdrop.cells import split
from onnxdrop.extras import require
from onnxdrop.origins import Frame
from onnxdrop.signature import Array
from onnxdrop.writers.legends import Legend, Pen, shortened

# Purple, red, yellow: brighter at each step, so the order survives colour blindness and grey print.
_RAMP = np.array([(70, 0, 130), (230, 50, 40), (255, 240, 80)], np.float32)
_LEVELS = np.linspace(0, 1, 1024)
_ABSTAINING = (255, 60, 200)
_MOST_OPAQUE, _CLASS_OPACITY = 0.85, 0.55
# The band around a box reaches this many standard deviations to each side.
_DEVIATIONS = 2
# A large image is painted so many pixels at a time, and a legend finds its place on a grid of so many cells a side.
_PAINTED_PIXELS, _GRID = 1 << 20, 64


def write_heat(path: Path, heat: Array, span: tuple[float, float], title: str, frame: Frame, picture: Array) -> None:
    """`heat` covers the model's input, and its colours run over `span`. `picture` is the frame's."""
    pil, (left, top, right, bottom), width = _pil(), frame.seen, frame.size[1]
    across, down = heat.shape[1] / (right - left), heat.shape[0] / (bottom - top)

    def levels(rows: range) -> Array:
        start, stop = (rows.start - top) * down, (rows.stop - top) * down
        first = min(max(math.floor(start) - 1, 0), len(heat) - 1)
        part = (heat[first : max(math.ceil(stop), first) + 1] - span[0]) / (span[1] - span[0] or 1)
        seen = (-left * across, start - first, (width - left) * across, stop - first)
        shares = pil.fromarray(np.clip(np.nan_to_num(part), 0, 1).astype(np.float32))
        shares = shares.transform((width, len(rows)), pil.Transform.EXTENT, seen, pil.Resampling.BILINEAR)
        return np.asarray(np.rint(np.asarray(shares) * (len(_LEVELS) - 1)), np.int16)

    colours = np.stack([np.interp(_LEVELS, np.linspace(0, 1, len(_RAMP)), channel) for channel in _RAMP.T], -1)
    opacities = _MOST_OPAQUE * np.sqrt(_LEVELS)
    ramp = np.asarray(opacities[:, None] * colours + (1 - opacities[:, None]) * 100, np.uint8)
    legend = Legend(title, ramp=ramp, ends=(f"{span[0]:.3g}", f"{span[1]:.3g}"))
    _paint(path, picture, levels, colours, opacities, legend)


def write_classes(path: Path, classes: Array, names: Sequence[str] | None, frame: Frame, picture: Array) -> None:
    """Class 0 is usually the background, and is left clear. The legend has the commonest classes first."""
    counts = np.zeros(classes.max() + 1, np.int64)
    for part in split(classes, _PAINTED_PIXELS // classes.shape[1] + 1):
        counts += np.bincount(part.ravel(), minlength=len(counts))
    keys = [
        (
            _colour(at) if at else None,
            f"{shortened(names[at]) if names else f'class {at}'}: {_share(counts[at] / classes.size)}",
        )
        for at in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
    ]
    colours, opacities = np.array(list(map(_colour, range(len(counts))))), _CLASS_OPACITY * (np.arange(len(counts)) > 0)
    _paint(path, picture, _nearest(classes, frame), colours, opacities, Legend("prediction", keys))


def write_abstentions(path: Path, abstain: Array, frame: Frame, picture: Array) -> None:
    share = np.count_nonzero(abstain) / abstain.size
    legend = Legend("abstain", [(_ABSTAINING, f"abstains: {_share(share)}"), (None, f"answers: {_share(1 - share)}")])
    _paint(path, picture, _nearest(abstain, frame), np.array([_ABSTAINING] * 2), np.array([0, _MOST_OPAQUE]), legend)


def write_boxes(path: Path, objects: Array, picture: Array) -> None:
    """Each box with a band for its spread, the fainter the fewer samples found it. Most get a caption."""
    image = _pil().fromarray(picture)
    pen, busy, names = Pen(image), np.zeros((_GRID, _GRID)), objects.dtype.names or ()
    for each in objects[::-1]:
        for reach, alpha in (
            (_DEVIATIONS * np.nan_to_num(each["box_std"]), 80 * each["share"]),
            (pen.unit / 2, 64 + 191 * each["share"]),
        ):
            for side in _sides(np.rint(each["box"]), reach, image.size):
                pen.draw.rectangle(side, (*_colour(each["prediction"]), round(alpha)))
        left, top, right, bottom = np.int64(each["box"] / np.tile(image.size, 2) * _GRID).clip(0, _GRID - 1)
        busy[top : bottom + 1, left : right + 1] += each["share"] / ((right + 1 - left) * (bottom + 1 - top))
    labels = [shortened(each["label"] if "label" in names else f"class {each['prediction']}") for each in objects]
    keys = dict.fromkeys(zip(map(_colour, objects["prediction"]), labels, strict=True))
    legend = Legend(
        f"band: {_DEVIATIONS} sd of each edge\nfaint: found less often" if keys else "no objects", list(keys)
    )
    pen.legend(legend, busy)
    for each, label in zip(objects, labels, strict=True):
        if each["share"] >= 0.25:
            brief = f"{label} {each['confidence']:.2f}"
            texts = f"{brief}, found {each['share']:.0%}", brief, f"{each['confidence']:.2f}"
            pen.caption(texts, _colour(each["prediction"]), each["box"], np.rint(objects["box"]))
    _save(path, image, legend)


def _share(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _nearest(cells: Array, frame: Frame) -> Callable[[range], Array]:
    """For some rows of the image, the cell of a map that lies over each pixel, and 0 where none does."""
    down, across = frame.cells(cells.shape)

    def of_rows(rows: range) -> Array:
        chosen = down[rows.start : rows.stop]
        return np.asarray(cells[chosen][:, across] * ((chosen >= 0)[:, None] & (across >= 0)), np.int32)

    return of_rows


def _sides(box: Array, reach: Array | float, size: tuple[int, int]) -> list[tuple[float, ...]]:
    """The rectangles, with their last pixels, of a band that reaches so far to both sides of each edge."""
    outwards = np.array([-1, -1, 1, 1]) * reach
    left, top, right, bottom = np.ceil(np.clip(box + outwards, -1, np.tile(size, 2)))
    (x1, y1), (x2, y2) = np.sort(np.ceil(np.clip((box - outwards).reshape(2, 2), (left, top), (right, bottom))), axis=0)
    sides = (left, top, right, y1), (left, y2, right, bottom), (left, y1, x1, y2), (x2, y1, right, y2)
    return [(x, y, x_end - 1, y_end - 1) for x, y, x_end, y_end in sides if x_end > x and y_end > y]


def _colour(number: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep the hues of neighbouring classes apart."""
    return tuple(round(255 * each) for each in colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.65, 1))


def _paint(
    path: Path, picture: Array, indices: Callable[[range], Array], colours: Array, opacities: Array, legend: Legend
) -> None:
    """The picture in dim grey, under each pixel's entry of the two tables. `indices` gives those for some rows."""
    pil, (height, width) = _pil(), picture.shape[:2]
    under, over = ((1 - opacities) * 200 / 255).astype(np.float32), (opacities[:, None] * colours).astype(np.float32)
    image, busy, step = pil.new("RGB", (width, height)), [], max(min(height, width) // _GRID, 1)
    for rows in split(range(height), _PAINTED_PIXELS // width + 1):
        grey, found = np.asarray(pil.fromarray(picture[rows.start : rows.stop]).convert("L")), indices(rows)
        image.paste(pil.fromarray(np.uint8(np.rint(over[found] + (under[found] * grey)[..., None]))), (0, rows.start))
        busy.append(opacities[found[-rows.start % step :: step, ::step]])
    Pen(image).legend(legend, np.vstack(busy))
    _save(path, image, legend)


def _save(path: Path, image: Any, legend: Legend) -> None:
    from PIL.PngImagePlugin import PngInfo

    (info := PngInfo()).add_itxt("Description", legend.describe().encode(errors="replace").decode())
    with replacing(path) as temporary:
        image.save(temporary, "PNG", compress_level=1, pnginfo=info)


def _pil() -> Any:
    return require("PIL.Image", "image", "drawing overlays")
