"""Doubt, classes and boxes, drawn over an image at its own size."""

import colorsys
from pathlib import Path
from typing import Any

import numpy as np

from onnxdrop.atomic import replacing
from onnxdrop.extras import require
from onnxdrop.origins import Frame
from onnxdrop.signature import Array

# Purple, red, yellow: brighter at each step, so the order survives colour blindness and grey print.
_RAMP = np.array([(70, 0, 130), (230, 50, 40), (255, 240, 80)], np.float32)
_MOST_OPAQUE, _CLASS_OPACITY = 0.85, 0.55
# The band around a box reaches this many standard deviations to each side.
_DEVIATIONS = 2


def write_heat(path: Path, heat: Array, frame: Frame, picture: Array) -> None:
    """`heat` covers the model's input, and runs from 0 to 1. `picture` is the frame's."""
    pil = _pil()
    heat = np.clip(np.nan_to_num(heat), 0, 1).astype(np.float32)
    (left, top, right, bottom), (height, width) = frame.seen, frame.size
    across, down = heat.shape[1] / (right - left), heat.shape[0] / (bottom - top)
    image = (-left * across, -top * down, (width - left) * across, (height - top) * down)
    heat = np.asarray(
        pil.fromarray(heat).transform((width, height), pil.Transform.EXTENT, image, pil.Resampling.BILINEAR)
    )
    levels = np.linspace(0, 1, 1024)
    colours = np.stack([np.interp(levels, np.linspace(0, 1, len(_RAMP)), channel) for channel in _RAMP.T], -1)
    _save(
        path,
        _painted(picture, np.rint(heat * (len(levels) - 1)).astype(np.int16), colours, _MOST_OPAQUE * np.sqrt(levels)),
    )


def write_classes(path: Path, classes: Array, frame: Frame, picture: Array) -> None:
    """Class 0 is usually the background, and is left clear."""
    rows, columns = frame.cells(classes.shape)
    shown = np.pad(classes, ((0, 1), (0, 1)))[np.ix_(rows, columns)]
    numbers = np.arange(shown.max() + 1)
    _save(path, _painted(picture, shown, np.array([_colour(each) for each in numbers]), _CLASS_OPACITY * (numbers > 0)))


def write_boxes(path: Path, objects: Array, picture: Array) -> None:
    """Each box with a band for its spread, the fainter the fewer samples found it. Most get a caption."""
    image = _pil().fromarray(picture)
    from PIL import ImageDraw, ImageFont

    unit = max(round(max(image.size) / 400), 1)
    draw, font = ImageDraw.Draw(image, "RGBA"), ImageFont.load_default(5 + 5 * unit)

    for each in objects[::-1]:
        for reach, alpha in (
            (_DEVIATIONS * np.nan_to_num(each["box_std"]), 80 * each["share"]),
            (unit / 2, 64 + 191 * each["share"]),
        ):
            for side in _sides(np.rint(each["box"]), reach, image.size):
                draw.rectangle(side, (*_colour(each["prediction"]), round(alpha)))
    for each in objects[objects["share"] >= 0.25][::-1]:
        name = each["label"] if "label" in (objects.dtype.names or ()) else each["prediction"]
        caption = f"{' '.join(str(name).split())[:40]} {each['confidence']:.2f}, found {each['share']:.0%}"
        width, height = draw.textbbox((0, 0), caption, font)[2:]
        x, y = np.clip(each["box"][:2], 0, np.maximum(np.array(image.size) - (width + 2 * unit, height + unit), 0))
        draw.rectangle((x, y, x + width + 2 * unit, y + height + unit), _colour(each["prediction"]))
        draw.text((x + unit, y), caption, "black", font)
    _save(path, np.asarray(image))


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


def _painted(picture: Array, indices: Array, colours: Array, opacities: Array) -> Array:
    """The picture in dim grey, under each pixel's entry of the two tables."""
    grey = np.asarray(_pil().fromarray(picture).convert("L"))[..., None]
    under, over = ((1 - opacities) * 200 / 255).astype(np.float32), (opacities[:, None] * colours).astype(np.float32)
    return np.asarray(np.rint(over[indices] + under[indices, None] * grey), np.uint8)


def _save(path: Path, pixels: Array) -> None:
    with replacing(path) as temporary:
        _pil().fromarray(pixels).save(temporary, "PNG", compress_level=1)


def _pil() -> Any:
    return require("PIL.Image", "image", "drawing overlays")
