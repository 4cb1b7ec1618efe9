"""One list of objects from those of overlapping tiles, at several scales.

A box that reaches an inner edge of its tile is a piece. A piece gives way to a box that shows all of its object, and
otherwise pieces are put together. Of the boxes that show one object, one is kept as it is, with its own statistics.
"""

from collections.abc import Iterator, Sequence
from typing import Final

import numpy as np

from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import rows_first
from onnxdrop.tasks.common.task import TilePart
from onnxdrop.tasks.detection.matching import SAME, areas, intersections

# A box reaches an edge from this share of the tile's side, and from so many pixels in any case.
_NEAR, _NEAR_PIXELS = 0.01, 2
# Two boxes of different classes show one object from this overlap on.
_SAME_ACROSS_CLASSES: Final = 0.7
# A tile sees only a piece of a box of which it holds less than this.
_ALL: Final = 0.9
# A box from a shrunk image is less exact, so it must score this much more for each halving.
_FOR_A_HALVING: Final = 0.05
# The fields with a value for each side of a box, and the power of the scale by which they grow.
_BY_SIDE: Final = {"mean": 1, "std": 1, "stderr": 1, "variance": 2}
_OUTWARDS: Final = np.array([-1, -1, 1, 1])

Objects = dict[str, Array]


def joined(parts: Sequence[TilePart], size: tuple[int, int], least: float) -> Objects:
    """The fields of the objects of an image of this size, the likeliest first. `least` is the score of a clear one."""
    found = [_placed(part, number, size) for number, part in enumerate(parts)]
    classes = max(each["probs"].shape[1] for each in found)
    for each in found:
        each["probs"] = np.pad(each["probs"], ((0, 0), (0, classes - each["probs"].shape[1])))
    objects = {name: np.concatenate([each[name] for each in found]) for name in found[0]}
    objects |= {"class": objects["probs"].argmax(1), "is_clear": objects["score"] >= least}
    # One blur may be all that speaks for that of the next scale.
    while (are_blurs := _are_blurs(objects)).any():
        objects = _taken(objects, ~are_blurs)
    objects = _taken(objects, ~_are_explained(objects))
    objects = _put_together(objects)
    objects = _taken(objects, ~_are_pieces(objects))
    # Within a scale, the score does not choose: the best of several noisy scores is too high.
    room = (objects["window"] - objects["mean"]) * _OUTWARDS
    objects = _without_doubles(objects, room.min(1), across_scales=False)
    objects = _without_doubles(
        objects, objects["score"] - _FOR_A_HALVING * np.log2(objects["shrink"]), across_scales=True
    )
    fields = (name for name, values in rows_first(parts[0].estimate).items() if values.ndim > 1)
    return _taken({name: objects[name] for name in fields}, np.argsort(-objects["score"], kind="stable"))


def _placed(part: TilePart, number: int, size: tuple[int, int]) -> Objects:
    """A tile's objects in the image's pixels, with where they were seen."""
    objects = {name: values[0] for name, values in rows_first(part.estimate).items() if values.ndim > 1}
    objects |= {name: objects[name] * part.shrink**power for name, power in _BY_SIDE.items()}
    window, image = np.array(part.window, np.float64), np.array([0, 0, size[1], size[0]])
    boxes = objects["mean"] = (objects["mean"] + np.tile(window[:2], 2)).clip(0, np.tile(image[2:], 2))
    near = max(_NEAR * (window[2:] - window[:2]).max(), _NEAR_PIXELS * part.shrink)
    objects["is_cut"] = ((window - boxes) * _OUTWARDS < near) & (window != image)
    seen = {"tile": np.array(number), "window": window, "shrink": np.array(part.shrink)}
    objects |= {name: np.broadcast_to(value, (len(boxes), *value.shape)) for name, value in seen.items()}
    sides = boxes[:, 2:] - boxes[:, :2]
    return _taken(objects, (sides.min(1) > 0) & (sides.max(1) >= part.smallest))


def _are_pieces(objects: Objects) -> Array:
    return np.asarray(objects["is_cut"].any(1))


def _are_blurs(objects: Objects) -> Array:
    """Which boxes of a shrunk image take small objects for a large one.

    A closer look finds a likelier object of that class within the box, and nothing that is like the box itself.
    """
    boxes, (one, other) = objects["mean"], _touching(objects)
    is_closer = (objects["shrink"][other] < objects["shrink"][one]) & objects["is_clear"][other]
    one, other = one[is_closer], other[is_closer]
    is_like = _are_alike(objects, one, other, _within(boxes[one], objects["window"][other]), boxes[other])
    is_held = intersections(boxes[one], boxes[other]) > SAME * areas(boxes[other])
    is_held &= (objects["class"][one] == objects["class"][other]) & ~_are_pieces(objects)[other]
    is_held &= objects["score"][other] > objects["score"][one] + _FOR_A_HALVING
    return np.isin(np.arange(len(boxes)), np.setdiff1d(one[is_held], one[is_like]))


def _are_explained(objects: Objects) -> Array:
    """Which boxes show a part of an object that another tile sees whole, whether or not they reach an edge."""
    boxes, is_piece = objects["mean"], _are_pieces(objects)
    one, other = _touching(objects)
    visible = _within(boxes[other], objects["window"][one])
    is_alike = _are_alike(objects, one, other, boxes[one], visible) & (areas(visible) < _ALL * areas(boxes[other]))
    lies_within = intersections(boxes[one], boxes[other]) > SAME * areas(boxes[one])
    is_part = is_alike | (is_piece[one] & lies_within & (objects["class"][one] == objects["class"][other]))
    is_credible = ~is_piece[other] & (objects["is_clear"][other] | ~objects["is_clear"][one])
    return np.isin(np.arange(len(boxes)), one[is_part & is_credible])


def _put_together(objects: Objects) -> Objects:
    """Pieces that agree where their tiles overlap become one box. Each side is that of the outermost."""
    boxes, windows, is_piece = objects["mean"], objects["window"], _are_pieces(objects)
    one, other = _touching(objects)
    shared = _within(windows[one], windows[other])
    agree = _are_alike(objects, one, other, _within(boxes[one], shared), _within(boxes[other], shared))
    agree &= is_piece[one] & is_piece[other] & (objects["shrink"][one] == objects["shrink"][other])
    agree &= objects["is_clear"][one] == objects["is_clear"][other]
    one, other, groups = one[agree], other[agree], np.arange(len(boxes))
    while (groups[one] != groups[other]).any():
        np.minimum.at(groups, one, groups[other])
    objects, is_kept = {name: values.copy() for name, values in objects.items()}, np.ones(len(boxes), bool)
    for group in np.unique(groups[one]):
        members = np.flatnonzero(groups == group)
        largest, outermost = members[areas(boxes[members]).argmax()], members[(boxes[members] * _OUTWARDS).argmax(0)]
        for name in (*_BY_SIDE, "is_cut", "window"):
            objects[name][largest] = objects[name][outermost, range(4)]
        # It was seen by no single tile, and so can be the double of any box.
        is_kept[members], objects["tile"][largest] = members == largest, -1 - group
    return _taken(objects, is_kept)


def _without_doubles(objects: Objects, merit: Array, *, across_scales: bool) -> Objects:
    """Clear boxes come first, and then those of the higher merit."""
    boxes, (one, other) = objects["mean"], _touching(objects)
    ranks = np.argsort(np.lexsort((-merit, ~objects["is_clear"])))
    is_rival = _are_alike(objects, one, other, boxes[one], boxes[other]) & (ranks[one] < ranks[other])
    is_rival &= across_scales | (objects["shrink"][one] == objects["shrink"][other])
    is_kept = np.ones(len(boxes), bool)
    for better, worse in np.column_stack([one, other])[is_rival][np.argsort(ranks[one[is_rival]])].tolist():
        is_kept[worse] &= not is_kept[better]
    return _taken(objects, is_kept)


def _touching(objects: Objects) -> tuple[Array, Array]:
    """The pairs of boxes from different tiles that overlap, in both orders."""
    boxes, tiles = objects["mean"], objects["tile"]

    def pairs() -> Iterator[Array]:
        yield np.zeros((2, 0), np.int64)
        for tile in np.unique(tiles):
            own = np.flatnonzero(tiles == tile)
            bounds = np.concatenate([boxes[own, :2].min(0), boxes[own, 2:].max(0)])
            near = np.flatnonzero((intersections(boxes, bounds) > 0) & (tiles != tile))
            ours, theirs = np.nonzero(intersections(boxes[own, None], boxes[near]))
            yield np.stack([own[ours], near[theirs]])

    one, other = np.concatenate(list(pairs()), axis=1)
    return one, other


def _are_alike(objects: Objects, one: Array, other: Array, boxes: Array, others: Array) -> Array:
    """For some pairs of objects, whether these parts of their boxes show the same thing."""
    shared = intersections(boxes, others)
    least = np.where(objects["class"][one] == objects["class"][other], SAME, _SAME_ACROSS_CLASSES)
    return np.asarray((shared > 0) & (shared >= least * (areas(boxes) + areas(others) - shared)))


def _within(boxes: Array, windows: Array) -> Array:
    return np.asarray(boxes.clip(np.tile(windows[:, :2], 2), np.tile(windows[:, 2:], 2)))


def _taken(objects: Objects, chosen: Array) -> Objects:
    return {name: values[chosen] for name, values in objects.items()}
