"""What a detector's four numbers mean, as far as their values tell."""

import re
from typing import Final, NamedTuple

import numpy as np

from onnxdrop.errors import ModelError
from onnxdrop.signature import Array
from onnxdrop.tasks.detection.hints import Hints, Size

CORNERS, SWAPPED, CENTRES = BOX_FORMATS = ("xyxy", "yxyx", "cxcywh")
TO_CORNERS: Final[dict[str, Array]] = {
    CORNERS: np.eye(4),
    SWAPPED: np.eye(4)[[1, 0, 3, 2]],
    CENTRES: np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]]),
}
# Coordinates up to this are shares of the image's sides. A box may reach somewhat past them, and a few far.
_RELATIVE, _TINY = 2.0, 1e-4
# The share of the boxes that must be sound in a format that is guessed, and in one that is given.
_NEARLY_ALL, _MOST = 0.9, 0.5
# So many boxes outweigh a convention, and so many candidates lie all over an image.
_SEVERAL, _MANY = 20, 100
# As shares of the image's sides: how far a box may reach past it, and what lies in its top left corner.
_SLACK, _CORNER = 0.05, 0.2
_TENSORFLOW: Final = re.compile("detection_boxes|TFLite")


class Geometry(NamedTuple):
    """`is_relative`: the numbers are shares of the image's sides, and not pixels."""

    box_format: str
    is_relative: bool

    def corners(self, boxes: Array, size: Size) -> Array:
        """In pixels."""
        return np.asarray(boxes @ TO_CORNERS[self.box_format] * (np.tile(size[::-1], 2) if self.is_relative else 1))

    def describe(self) -> str:
        return f"{self.box_format} in {'shares of the image' if self.is_relative else 'pixels'}"


def find_geometry(name: str, boxes: Array, sides: Array, hints: Hints, usual: str | None) -> Geometry | None:
    """The one reading that these boxes allow. None if they are only padding.

    Args:
        sides: the width and height of the image, or of each box's.
        usual: the convention for such an output, which holds unless the values speak against it.
    """
    # Padding repeats one value, which is 0 or -1.
    is_real = (np.ptp(boxes, axis=1) > _TINY) | (boxes[:, 0] > _TINY)
    if not is_real.any():
        return None
    boxes, sides = boxes[is_real].astype(np.float64), np.broadcast_to(sides, (len(boxes), 2))[is_real]
    reach = np.abs(boxes).max(axis=1)
    is_relative = bool(np.median(reach) <= _RELATIVE and reach.max() <= max(_RELATIVE, sides.min() / 8))
    shares = boxes if is_relative else boxes / np.tile(sides, 2)
    if given := hints.box_format:
        if not hints.has_boxes and sound_share(shares @ TO_CORNERS[given]) < _MOST:
            raise _no_boxes(name, f"as {given}, most would end before they start")
        return Geometry(given, is_relative)
    if hints.has_boxes and usual == CENTRES and sound_share(shares) < _NEARLY_ALL:
        return Geometry(CENTRES, is_relative)
    box_format = _format(name, shares, usual)
    return Geometry(SWAPPED if box_format == CORNERS and _TENSORFLOW.search(name) else box_format, is_relative)


def sound_share(corners: Array) -> float:
    """Of the boxes, those that end after they start, and after the image does."""
    return float((corners[:, 2:] >= np.maximum(corners[:, :2], 0)).all(axis=1).mean())


def _format(name: str, shares: Array, usual: str | None) -> str:
    centred, count = shares @ TO_CORNERS[CENTRES], len(np.unique(shares[:_MANY], axis=0))
    may_be_corners, may_be_centres = sound_share(shares) >= _NEARLY_ALL, sound_share(centred) >= _NEARLY_ALL
    if not (may_be_corners or may_be_centres):
        raise _no_boxes(name, "as corners or as a centre and a size, many would end before they start")
    if not may_be_corners:
        if usual is None and count >= _MANY and (np.median(shares[:, :2], axis=0) < _CORNER).all():
            raise _no_boxes(name, "they are no corners, and as centres nearly all lie at the image's top left")
        return CENTRES
    # Corners are always sound as a centre and a size, but those of most objects would then reach past the image.
    stay_inside = may_be_centres and centred.min() >= -_SLACK and centred.max() <= 1 + _SLACK
    if usual and may_be_centres and (stay_inside or count < _SEVERAL):
        return usual
    if stay_inside:
        raise ModelError(
            f"the boxes in {name} fit the image both as corners and as a centre and a size, and nothing says which "
            f"they are. Give --box-format {CORNERS} or --box-format {CENTRES}."
        )
    return CORNERS


def _no_boxes(name: str, why: str) -> ModelError:
    return ModelError(
        f"{name} holds no boxes: {why}. If they are offsets from anchors, export the detector with the nodes that "
        "decode them. If they are in another order, give --box-format."
    )
