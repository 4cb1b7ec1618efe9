"""The words on an overlay: its legend, and its boxes' captions. Each goes where it hides least."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from onnxdrop.signature import Array

Colour = tuple[int, ...]
# A legend that would cover more of a picture than this is left to the file's description.
_MOST_COVERED: Final = 1 / 4
_MOST_KEYS, _LEAST_HEIGHT = 12, 11
# An object is small if a caption would hide more than this share of it.
_SMALL: Final = 1 / 12


class Legend(NamedTuple):
    """
    Attributes:
        keys: a colour and its meaning for each line. None stands for what is left clear.
        ramp: uint8 [steps, 3], the colours of a scale that runs between the two `ends`.
    """

    title: str
    keys: Sequence[tuple[Colour | None, str]] = ()
    ramp: Array | None = None
    ends: tuple[str, str] = ("", "")

    def describe(self) -> str:
        keys = (f"{'#' + bytes(colour).hex() if colour else 'clear'} {text}" for colour, text in self.keys)
        return "; ".join([self.title, *keys, *[" to ".join(self.ends)] * (self.ramp is not None)])


def shortened(name: object) -> str:
    return " ".join(str(name).split())[:40]


class Pen:
    """Writes on a picture of Pillow's, in letters that suit its size.

    Attributes:
        unit: the width of a thin line.
    """

    def __init__(self, image: Any) -> None:
        from PIL import ImageDraw

        self._image, self.unit = image, max(round(max(image.size) / 400), 1)
        self._height = max(round(max(image.size) / 48), _LEAST_HEIGHT)
        self.draw, self._font = ImageDraw.Draw(image, "RGBA"), _font(self._height)
        self._taken = np.zeros((0, 4))

    def legend(self, legend: Legend, busy: Array) -> None:
        """`busy` is a coarse map over the picture, of how much there is to see."""
        gap, line = self._height // 2, round(1.3 * self._height)
        keys = list(legend.keys[: max(min(_MOST_KEYS, self._image.height // (2 * line) - 2), 2)])
        more = [f"and {len(legend.keys) - len(keys)} more"] * (len(keys) < len(legend.keys))
        titles = legend.title.splitlines()
        widths = [
            *map(self._width, (*titles, *more, "    ".join(legend.ends))),
            *(line + self._width(t) for _, t in keys),
        ]
        lines = len(titles) + len(keys) + len(more) + 2 * (legend.ramp is not None)
        size = np.array([max(widths) + 2 * gap, lines * line + gap * 3 // 2])
        if (size > self._image.size).any() or size.prod() > _MOST_COVERED * np.prod(self._image.size):
            return
        left, top = self._quietest_corner(size, busy)
        self._taken = np.vstack([self._taken, [left, top, left + size[0], top + size[1]]])
        self.draw.rectangle((left, top, left + size[0] - 1, top + size[1] - 1), (0, 0, 0, 200))
        x, tops = left + gap, itertools.count(top + gap, line)
        for title in titles:
            self.draw.text((x, next(tops)), title, "white", self._font)
        for (colour, text), y in zip(keys, tops, strict=False):
            side = self._height - 2
            self.draw.rectangle((x, y + 2, x + side, y + 2 + side), colour, None if colour else "white")
            self.draw.text((x + line, y), text, "white", self._font)
        for text in more:
            self.draw.text((x, next(tops)), text, "white", self._font)
        if legend.ramp is not None:
            y, width = next(tops), max(widths)
            for at, colour in enumerate(legend.ramp[np.arange(width) * len(legend.ramp) // width].tolist()):
                self.draw.line((x + at, y + 2, x + at, y + self._height), tuple(colour))
            self.draw.text((x, y + line), legend.ends[0], "white", self._font)
            self.draw.text((x + width, y + line), legend.ends[1], "white", self._font, "ra")

    def caption(self, texts: Sequence[str], colour: Colour, box: Array, boxes: Array) -> None:
        """The first of `texts` for which there is room at the box: over no other words, and no small one of `boxes`.

        A small box gets small letters. Only the last text may be far wider than it, since it could be another's.
        """
        height = round(np.clip((box[2:] - box[:2]).max() / 5, _LEAST_HEIGHT, self._height))
        font, areas = _font(height), np.prod(boxes[:, 2:] - boxes[:, :2], 1)
        for text in texts:
            size = np.array([int(font.getlength(text)) + 1 + 2 * self.unit, round(1.25 * height)])
            if size[0] > 2 * (box[2] - box[0]) and text != texts[-1]:
                continue
            places, small = self._places_at(box, size), boxes[size.prod() > _SMALL * areas]
            is_free = ~_shared_areas(places, np.vstack([self._taken, small])).any(1)
            for left, top, right, bottom in places[is_free][:1].tolist():
                self._taken = np.vstack([self._taken, [left, top, right, bottom]])
                self.draw.rectangle((left, top, right - 1, bottom - 1), colour)
                self.draw.text((left + self.unit, top), text, "black", font)
                return

    def _places_at(self, box: Array, size: Array) -> Array:
        """Rectangles of this size in the picture that touch a box, the best first: above, below, inside and beside."""
        (left, top, right, bottom), (width, height) = np.rint(box), size
        beside = ((x, y) for x in (right, left - width) for y in (top, bottom - height))
        along = ((x, y) for y in (top - height, bottom, top, bottom - height) for x in (left, right - width))
        corners = np.array([*along, *beside]).clip(0, np.maximum(np.array(self._image.size) - size, 0))
        return np.hstack([corners, corners + size])

    def _quietest_corner(self, size: Array, busy: Array) -> tuple[int, int]:
        room, cells = np.array(self._image.size) - size, np.array(busy.shape[::-1]) / self._image.size

        def hidden(corner: tuple[int, int]) -> float:
            left, top = np.floor(corner * cells).astype(np.int64)
            right, bottom = np.ceil((corner + size) * cells).astype(np.int64)
            return float(busy[top:bottom, left:right].mean())

        return min(((int(x), int(y)) for y in (room[1], 0) for x in (0, room[0])), key=hidden)

    def _width(self, text: str) -> int:
        return int(self.draw.textlength(text, self._font)) + 1


@functools.cache
def _font(height: int) -> Any:
    from PIL import ImageFont

    return ImageFont.load_default(height)


def _shared_areas(some: Array, others: Array) -> Array:
    """[some, others], of rectangles as left, top, right and bottom."""
    sides = np.minimum(some[:, None, 2:], others[:, 2:]) - np.maximum(some[:, None, :2], others[:, :2])
    return np.asarray(sides.clip(0).prod(-1))
