"""Which detections are right, by COCO's rules."""

from collections.abc import Sequence
from typing import Final

import numpy as np

from onnxdrop.data.annotations.truth import TrueObjects
from onnxdrop.signature import Array
from onnxdrop.tasks.detection.matching import areas, intersections

# A detection finds an object of its class from this intersection over union on.
FINDS: Final = 0.5
# What a detection gets in place of an object: it is wrong, or lies in a crowd and does not count.
WRONG, IGNORED = -1, -2


def match(boxes: Array, classes: Array, scores: Array, truth: TrueObjects, levels: Sequence[float] = (FINDS,)) -> Array:
    """[levels, detections]: the place of each one's true object, or WRONG or IGNORED.

    The surest goes first, and takes the free object that it overlaps most. So a detection's partner does not depend
    on weaker ones, and leaving those out changes no other.
    """
    found = np.full((len(levels), len(boxes)), WRONG, np.int32)
    shared, own = intersections(boxes[:, None], truth.boxes), areas(boxes)[:, None]
    # Of a crowd, only how much of the detection lies in it counts.
    union = np.where(truth.is_crowd, own, own + areas(truth.boxes) - shared)
    overlaps = np.where(classes[:, None] == truth.classes, shared / np.where(union > 0, union, 1), 0)
    least, each_level = np.array(levels), np.arange(len(levels))
    is_free = np.tile(~truth.is_crowd, (len(levels), 1))
    order = np.argsort(-scores, kind="stable")
    for at in order[overlaps.max(axis=1, initial=0)[order] >= least.min()].tolist():
        open_to = overlaps[at] * is_free
        # Of equals, the last.
        best = len(truth.boxes) - 1 - open_to[:, ::-1].argmax(axis=1)
        is_hit = open_to[each_level, best] >= least
        is_free[is_hit, best[is_hit]] = False
        in_a_crowd = overlaps[at, truth.is_crowd].max(initial=0) >= least
        found[:, at] = np.where(is_hit, best, np.where(in_a_crowd, IGNORED, WRONG))
    return found
