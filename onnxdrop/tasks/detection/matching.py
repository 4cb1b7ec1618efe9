"""The detections of many samples, matched by their overlap and not by their place in a list."""

from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

import numpy as np

from onnxdrop.signature import Array
from onnxdrop.tasks.common.findings import entropy, with_rest

# Two boxes show one object from this intersection over union on.
SAME: Final = 0.5
# How many objects a sample is compared with: at least, and for each box of the longest list.
_FEWEST_OPEN, _OPEN_FOR_EACH = 64, 3


class Detected(NamedTuple):
    """What one pass finds: x1, y1, x2, y2 in the input's pixels, and [count, classes] scores."""

    boxes: Array
    scores: Array


def overlaps(boxes: Array, others: Array) -> Array:
    """The intersection over union of each pair."""
    return _overlap(boxes[:, None], others)


def intersections(boxes: Array, others: Array) -> Array:
    """The areas that they share. The two broadcast."""
    sides = np.maximum(np.minimum(boxes[..., 2:], others[..., 2:]) - np.maximum(boxes[..., :2], others[..., :2]), 0)
    return np.asarray(sides[..., 0] * sides[..., 1])


def areas(boxes: Array) -> Array:
    return np.asarray((boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1]))


def partners(found: Detected, known: Detected) -> Array:
    """For each of `found`, its place in `known`, or -1. The pairs that overlap most come first.

    An overlap within one class counts double, since a thin object's box soon moves by half of its width. And a known
    object counts by its scores, so that a stray box does not take the matches of an object that is well established.
    """
    ours, theirs = found.boxes.T[:, :, None], np.ascontiguousarray(known.boxes.T)
    touch = (ours[0] < theirs[2]) & (ours[2] > theirs[0]) & (ours[1] < theirs[3]) & (ours[3] > theirs[1])
    ones, others = np.divmod(np.flatnonzero(touch), max(len(known.boxes), 1))
    is_same_class = found.scores.argmax(1)[ones] == known.scores.argmax(1)[others]
    overlap = _overlap(found.boxes[ones], known.boxes[others]) * (1 + is_same_class)
    ones, others, overlap = (each[overlap >= SAME] for each in (ones, others, overlap))
    order = (-overlap * np.sqrt(known.scores.sum(1))[others]).argsort(kind="stable")
    places, taken = [-1] * len(found.boxes), set()
    for one, other in zip(ones[order].tolist(), others[order].tolist(), strict=True):
        if places[one] < 0 and other not in taken:
            places[one] = other
            taken.add(other)
    return np.array(places, np.int64)


def _owners(samples: Sequence[Detected], classes: int) -> Array:
    """The object of each box, one sample after another. Each sample is matched with the means so far.

    Only the objects with the highest sums of scores stay open to that, so that a sample costs no more than the last.
    """
    most = max(_FEWEST_OPEN, _OPEN_FOR_EACH * max(len(found.boxes) for found in samples))
    # For each open object: its number, how often it was found, and the sums of its boxes and of its scores.
    table, total, owners = np.zeros((0, 6 + classes)), 0, []
    for found in samples:
        at = partners(found, Detected(table[:, 2:6] / table[:, 1:2], table[:, 6:]))
        if count := int(np.count_nonzero(at < 0)):
            at[at < 0] = range(len(table), len(table) + count)
            new = np.zeros((count, table.shape[1]))
            new[:, 0] = range(total, total := total + count)
            table = np.concatenate([table, new])
        table[at, 1:] += np.column_stack([np.ones(len(at)), *found])
        owners.append(table[at, 0])
        if len(table) > most:
            table = table[np.sort(np.lexsort((table[:, 0], table[:, 6:].sum(1)))[-most:])]
    return np.concatenate(owners).astype(np.int64)


def gather(samples: Iterable[Detected]) -> dict[str, Array]:
    """The statistics of each object in one image, the likeliest first."""
    seen = list(samples)
    classes = max(found.scores.shape[1] for found in seen)
    seen = [Detected(found.boxes, _widened(found.scores, classes)) for found in seen]
    owners = _owners(seen, classes)
    count = np.bincount(owners)[:, None]

    def summed(values: Array) -> Array:
        sums = np.zeros((len(count), *values.shape[1:]))
        np.add.at(sums, owners, values)
        return sums

    # From each object's first box, so that equal boxes have a spread of exactly 0.
    every = np.concatenate([found.boxes for found in seen])
    first = every[np.unique(owners, return_index=True)[1]]
    shift = summed(every - first[owners]) / count
    variance = summed((every - first[owners] - shift[owners]) ** 2) / np.where(count > 1, count - 1, np.nan)
    every_score = np.concatenate([found.scores for found in seen])
    scores, shares = summed(every_score), with_rest(every_score)
    # The outcomes are the classes and "nothing", of which a sample that missed the object is certain.
    doubt = entropy(with_rest(summed(shares[:, :-1]) / len(seen)))
    fields = {
        "mean": first + shift,
        "variance": variance,
        "std": np.sqrt(variance),
        "stderr": np.sqrt(variance / count),
        "probs": scores / count,
        "score": scores.max(1) / len(seen),
        "share": count[:, 0] / len(seen),
        "entropy": doubt,
        "mutual_information": np.maximum(doubt - summed(entropy(shares)) / len(seen), 0),
    }
    order = np.argsort(-scores.max(1), kind="stable")
    return {name: values[order] for name, values in fields.items()}


def _overlap(boxes: Array, others: Array) -> Array:
    shared = intersections(boxes, others)
    return np.asarray(shared / (areas(boxes) + areas(others) - shared))


def _widened(scores: Array, width: int) -> Array:
    """A list that names only the best class tells of as many classes as it happens to find."""
    return scores if scores.shape[1] == width else np.pad(scores, ((0, 0), (0, width - scores.shape[1])))
