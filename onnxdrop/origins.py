"""What a row was before it became a model's input, so that an answer can be told in the user's terms."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxdrop.errors import ModelError
from onnxdrop.schema import CENTRE, EITHER, WHOLE_IMAGE
from onnxdrop.signature import Array, InputSpec, Pattern, takes_text

_LARGEST_STRIDE = 64
_MOST_CHANNELS = 16


@dataclass(frozen=True)
class Frame:
    """Where a model's input lies in an image. Sizes are height, then width.

    Attributes:
        size: of the upright image.
        given: of the model's input.
        seen: the left, top, right and bottom of what the model saw, in the image's pixels.
        picture: reads the image again, as uint8 [height, width, 3].
        is_padded: the image kept its shape, and `seen` reaches past it by the padding, if it needed any.
    """

    size: tuple[int, int]
    given: tuple[int, int]
    seen: tuple[float, float, float, float]
    picture: Callable[[], Array]
    is_padded: bool = False

    @property
    def scale(self) -> Array:
        """The image's pixels for one of the input's, for x1, y1, x2, y2."""
        left, top, right, bottom = self.seen
        return np.tile([(right - left) / self.given[1], (bottom - top) / self.given[0]], 2)

    def boxes(self, boxes: Array) -> Array:
        """From the input's pixels to the image's."""
        return np.asarray(boxes * self.scale + np.tile(self.seen[:2], 2))

    def objects(self, boxes: Array) -> Array:
        """As `boxes`, without what lies in the padding."""
        found = self.boxes(boxes)
        return np.asarray(found.clip(0, np.tile(self.size[::-1], 2))) if self.is_padded else found

    def of_map(self, shape: tuple[int, ...], covers: str | None) -> "Frame":
        """The frame of an output of this shape. `covers` is the caller's word for one that fits the input badly."""
        if covers == CENTRE:
            margins = np.subtract(self.given, shape)[::-1] / 2
            left, top, right, bottom = self.boxes(np.array([*margins, *(np.array(self.given[::-1]) - margins)]))
            return replace(self, given=(shape[0], shape[1]), seen=(left, top, right, bottom))
        is_unclear = shape != self.given if covers == EITHER else not all(map(_is_scaled, self.given, shape))
        if covers != WHOLE_IMAGE and shape != self.size and is_unclear:
            raise ModelError(
                f"the output is {shape[0]} x {shape[1]}, and may not cover the input's {self.given[0]} x "
                f"{self.given[1]}. If it covers only the centre, as with unpadded convolutions, give --output-covers "
                f"{CENTRE}. If it covers all of it, give --output-covers {WHOLE_IMAGE}."
            )
        return self

    def cells(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """For a map of `shape` over the input: its row at each row of the image, and its column at each column.

        They are -1 where the model did not see the image.
        """

        def along(pixels: int, start: float, stop: float, cells: int) -> Array:
            found = np.floor((np.arange(pixels) + 0.5 - start) * cells / (stop - start)).astype(np.int64)
            return np.where((found >= 0) & (found < cells), found, -1)

        left, top, right, bottom = self.seen
        return along(self.size[0], top, bottom, shape[0]), along(self.size[1], left, right, shape[1])


# Gives a part of an image as the model takes it, from its top, left, bottom and right.
ReadWindow = Callable[[int, int, int, int], Array]


@dataclass(frozen=True)
class Scene:
    """An image that is run in tiles, and read a part at a time. Sizes are height, then width.

    Attributes:
        is_fixed: the model takes only the tile's height, and only its width.
        axes: where a part has its height and width, counted from the end.
    """

    size: tuple[int, int]
    tile: tuple[int, int]
    is_fixed: tuple[bool, bool]
    axes: tuple[int, int]
    open: Callable[[], ReadWindow]

    def tile_at(self, read: ReadWindow, top: int, left: int) -> Array:
        """It ends with the image, unless the model's size is fixed: then the last row and column fill it up."""
        part = read(top, left, min(top + self.tile[0], self.size[0]), min(left + self.tile[1], self.size[1]))
        widths = np.zeros((part.ndim, 2), np.int64)
        for axis, side, is_fixed in zip(self.axes, self.tile, self.is_fixed, strict=True):
            widths[axis, 1] = is_fixed * (side - part.shape[axis])
        return np.pad(part, widths, "edge") if widths.any() else part

    def strips(self, multiple: int = 1) -> Iterator[tuple[int, Array]]:
        """All of it, about a megapixel at a time, each with its top. Their heights are multiples, but for the last."""
        (height, width), read = self.size, self.open()
        step = max((1 << 20) // width // multiple, 1) * multiple
        return ((top, read(top, 0, min(top + step, height), width)) for top in range(0, height, step))

    def runs(self) -> Iterator[tuple[int, Array]]:
        """All its values as vectors, each with the place at which it starts in the whole image."""
        for top, strip in self.strips():
            planes = strip.reshape(-1, strip.shape[self.axes[0]], math.prod(strip.shape[self.axes[1] :]))
            yield from (((at * self.size[0] + top) * each.shape[1], each.ravel()) for at, each in enumerate(planes))


def window_of(axes: tuple[int, int], rows: slice, columns: slice) -> tuple[Any, ...]:
    """An index for an array whose height and width lie on these neighbouring axes, counted from the end."""
    return (..., rows, columns, *[slice(None)] * (-1 - axes[1]))


@dataclass(frozen=True)
class Window:
    """Some of a text's tokens, as a model's inputs for one row.

    Attributes:
        tokens: those of the text that it holds.
        start: where they begin in the inputs, after padding, special tokens and a question.
        lead: where the first token that is no padding lies. A model points there when it has no answer.
    """

    inputs: dict[str, Array]
    tokens: range
    start: int
    lead: int


@dataclass(frozen=True)
class Passage:
    """A whole text, in overlapping windows.

    Attributes:
        firsts: the first token of each word, and then the number of tokens.
        spans: [words, 2], where each word starts and ends in `text`. A punctuation mark is a word.
        joined: for each word, whether the tokenizer takes it as a part of the one before.
    """

    text: str
    firsts: Array
    spans: Array
    joined: Array
    windows: list[Window]


def implied_sizes(given: tuple[int, int]) -> dict[str, tuple[int, int]]:
    """The inputs that tell a detector its image's size, with the values that leave its boxes in the input's pixels."""
    return {"orig_target_sizes": given[::-1], "im_shape": given, "image_shape": given, "scale_factor": (1, 1)}


def image_inputs(specs: Sequence[InputSpec]) -> list[InputSpec]:
    """The inputs that may be a model's image: those of the likeliest kind of shape that it has."""
    able = [spec for spec in specs if not takes_text(spec) and (len(specs) == 1 or not spec.optional)]
    return (
        [spec for spec in able if len(spec.shape or ()) == 4]
        or [spec for spec in able if spec.shape and len(spec.shape) == 3 and 3 in (spec.shape[0], spec.shape[2])]
        or [spec for spec in able if spec.shape is None]
        or [spec for spec in able if len(spec.shape or ()) == 3]
    )


def images_in(feeds: Mapping[str, Array], specs: Sequence[InputSpec]) -> Array | None:
    """The input that holds an image for each row, if one does, with the rows first."""
    given = [replace(spec, shape=feeds[spec.name].shape) for spec in specs if spec.name in feeds]
    for spec in image_inputs([spec for spec in given if spec.row_axis is not None] or given):
        values = feeds[spec.name]
        if values.ndim == 3 + (spec.row_axis is not None):
            return values[None] if spec.row_axis is None else np.moveaxis(values, spec.row_axis, 0)
    return None


def spatial_axes(shape: Pattern) -> tuple[int, int]:
    """Where one image has its height and width, counted from the end. Its channels are at the shorter end."""
    first, last = (size if isinstance(size, int) else math.inf for size in (shape[0], shape[-1]))
    is_last = len(shape) == 3 and last < first and (last <= _MOST_CHANNELS or first == shape[1])
    return (-3, -2) if is_last else (-2, -1)


def size_of_image(images: Array) -> tuple[int, int]:
    """The height and width of an input that holds one image or several."""
    down, across = spatial_axes(images.shape[-3:])
    return images.shape[down], images.shape[across]


def frame_of(image: Array) -> Frame:
    """For an input that came as an array with three axes, and so is its own image."""
    last = image.shape[2] <= 4 < image.shape[0]
    height, width = image.shape[:2] if last else image.shape[1:]

    def picture() -> Any:
        grey = np.nan_to_num(image.astype(np.float32).mean(axis=2 if last else 0), posinf=0, neginf=0)
        return np.repeat(((grey - grey.min()) * (255 / (np.ptp(grey) or 1))).astype(np.uint8)[..., None], 3, 2)

    return Frame((height, width), (height, width), (0, 0, width, height), picture)


def _is_scaled(given: int, cells: int) -> bool:
    """Some stride leads from one size to the other, give or take the rounding at the edge."""
    short, long = sorted((given, cells))
    return any(abs(long / stride - short) < 1 for stride in range(1, _LARGEST_STRIDE + 1))
