"""Masks or maps of values as the labels of an output's pixels, and where each pixel lies in the output."""

from dataclasses import replace

import numpy as np

from onnxdrop.calibration.examples import Examples
from onnxdrop.calibration.label_sample import USUALLY_IGNORED, Truth, ignored
from onnxdrop.calibration.labels import LARGEST_TARGET
from onnxdrop.data.masks import Masks
from onnxdrop.errors import InputError
from onnxdrop.notices import Notices
from onnxdrop.origins import Frame
from onnxdrop.schema import CENTRE, WHOLE_IMAGE
from onnxdrop.signature import Array
from onnxdrop.tasks.common.task import PIXELS


class MapTruth(Truth):
    """A mask lies over its image, so a pixel is judged by the cell of the output that covers its centre.

    `grid` is the shape of the output for the first rows. A volume has no frame, so its mask must have that shape.
    """

    over = PIXELS

    def __init__(
        self, masks: Masks, examples: Examples, grid: tuple[int, ...], covers: str | None, notices: Notices
    ) -> None:
        self._masks, self._grid, self._notices = masks, grid, notices
        self._frames = dict(examples.frames) if len(grid) == 2 else {}
        if covers == CENTRE and self._frames:
            # Unpadded convolutions take the same margin off an image of any size.
            margin = np.subtract(self._frames[0].given, grid)
            self._frames = {row: each.of_map(tuple(each.given - margin), covers) for row, each in self._frames.items()}
        self._covers = WHOLE_IMAGE if covers == CENTRE else covers
        self._shapes: dict[int, tuple[int, ...]] = {}

    def cells(self, row: int, grid: tuple[int, ...]) -> tuple[Array, ...]:
        if (frame := self._frames.get(row)) is None:
            if self._shapes[row] != grid:
                raise self._misfit(row, self._shapes[row], f"the model's output is {_size(grid)}")
            return tuple(map(np.arange, grid))
        return frame.of_map(grid, self._covers).cells(grid)

    def _unseen(self, row: int, shape: tuple[int, ...]) -> Array:
        """Which pixels of a row's mask, of this shape, the model does not see."""
        self._shapes[row] = shape
        if row not in self._frames:
            return np.zeros(shape, bool)
        self._frames[row] = frame = self._over(row, self._frames[row], shape)
        rows, columns = (along < 0 for along in frame.cells((1, 1)))
        if rows.any() or columns.any():
            self._notices.add(
                "masks-cropped", "the model sees only the centre of an image, so the rest of its mask is left out."
            )
        return np.asarray(rows[:, None] | columns)

    def _over(self, row: int, frame: Frame, shape: tuple[int, ...]) -> Frame:
        """The frame in the mask's own pixels. A mask may have been resized as a whole, just as its image is."""
        if shape == frame.size:
            return frame
        if not np.allclose(frame.seen, (0, 0, *frame.size[::-1])) or shape not in (frame.given, self._grid):
            raise self._misfit(row, shape, f"its image is {_size(frame.size)}")
        return replace(frame, size=(shape[0], shape[1]), seen=(0, 0, shape[1], shape[0]))

    def _misfit(self, row: int, shape: tuple[int, ...], wanted: str) -> InputError:
        return InputError(
            f"{self._masks.name(row)} is {_size(shape)} pixels, but {wanted} (height first). Check that it belongs "
            "to that row, and give it that size."
        )


class PixelTruth(MapTruth):
    """A class for each pixel."""

    def __init__(
        self, masks: Masks, examples: Examples, grid: tuple[int, ...], classes: int, ignore_index: int | None,
        covers: str | None, notices: Notices,
    ) -> None:  # fmt: skip
        super().__init__(masks, examples, grid, covers, notices)
        self._classes = classes
        self._ignored = ignored(ignore_index, classes)
        self._white = classes == 2 and ignore_index != USUALLY_IGNORED and self._is_black_and_white(examples.count)
        if self._white:
            notices.add(
                "label-reading",
                "the masks hold only 0 and 255, so 255 is read as class 1. --ignore-index 255 skips it.",
            )

    def labels(self, row: int) -> Array:
        values = self._read(row)
        if self._white:
            values = np.where(values == USUALLY_IGNORED, 1, values)
        skipped = (values < 0) | (values == self._ignored)
        known = (values < self._classes) & (values == np.floor(values) if values.dtype.kind == "f" else True)
        if not (known | skipped).all():
            raise InputError(
                f"{self._masks.name(row)} holds the value {values[~(known | skipped)][0]:g}, but the model's classes "
                f"are 0 to {self._classes - 1}. Give each pixel its class number, or skip a value with --ignore-index."
            )
        skipped |= self._unseen(row, values.shape)
        return np.where(skipped, np.int32(-1), np.where(skipped, 0, values).astype(np.int32))

    def _read(self, row: int) -> Array:
        values = self._masks.read(row)
        if values.dtype.kind not in "biuf":
            raise InputError(f"{self._masks.name(row)} holds {values.dtype}, but a mask holds class numbers.")
        if values.ndim == len(self._grid) + 1 and 1 in (values.shape[0], values.shape[-1]):
            values = values[0] if values.shape[0] == 1 else values[..., 0]
        if values.ndim != len(self._grid):
            raise InputError(
                f"{self._masks.name(row)} has the shape {list(values.shape)}, but the model gives a class for each of "
                f"{list(self._grid)} pixels. Give one class number for each pixel, with no axis of colours or classes."
            )
        return values.astype(np.int32) if values.dtype.kind in "biu" and values.itemsize < 4 else values

    def _is_black_and_white(self, rows: int) -> bool:
        """It takes all the masks to tell: in one that has no class 1, 255 may still mark what to skip."""
        white = False
        for values in map(self._read, range(rows)):
            if not ((values <= 0) | (values == USUALLY_IGNORED) | (values == self._ignored)).all():
                return False
            white |= bool((values == USUALLY_IGNORED).any())
        self._ignored = -1 if white and self._ignored == USUALLY_IGNORED else self._ignored
        return white


class ValueTruth(MapTruth):
    """Values for each pixel, such as its depth. `axis` is where a row of the output has its `targets`, if anywhere."""

    has_classes = False

    def __init__(
        self, masks: Masks, examples: Examples, grid: tuple[int, ...], targets: int, axis: int | None,
        ignore_index: int | None, covers: str | None, notices: Notices,
    ) -> None:  # fmt: skip
        super().__init__(masks, examples, grid, covers, notices)
        self._targets, self._axis, self._ignored = targets, axis, ignore_index

    def labels(self, row: int) -> Array:
        read, rank = self._masks.read(row), len(self._grid)
        values = read[..., None] if read.ndim == rank else read
        if read.ndim == rank + 1:
            # As in the output, or else at the other end, as an image's channels are.
            ends = (0, -1) if self._axis == 0 else (-1, 0)
            values = np.moveaxis(read, next((end for end in ends if read.shape[end] == self._targets), -1), -1)
        if read.dtype.kind not in "biuf" or values.shape[rank:] != (self._targets,):
            raise InputError(
                f"{self._masks.name(row)} holds {read.dtype} {list(read.shape)}, but the model gives {self._targets} "
                f"value{'s' * (self._targets > 1)} for each of {list(self._grid)} pixels. Give a number for each, or "
                "--task segmentation if they are class scores."
            )
        values = values.astype(np.float64)
        skipped = self._unseen(row, values.shape[:-1])[..., None] | ~(np.abs(values) < LARGEST_TARGET)
        return np.where(skipped if self._ignored is None else skipped | (values == self._ignored), np.nan, values)


def _size(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))
