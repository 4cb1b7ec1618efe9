"""The detections of many samples, matched by their overlap and not by their place in a list."""

from collections.abc import Iterable
from typing import Final, NamedTuple

import numpy as np

from onnxdrop.signature import Array
from onnxdrop.tasks.common.findings import entropy, with_rest

# Two boxes show one object from this intersection over union on.
SAME: Final = 0.5


class Detected(NamedTuple):
    """What one pass finds: x1, y1, x2, y2 in the input's pixels, and [count, classes] scores."""

    boxes: Array
    scores: Array


def overlaps(boxes: Array, others: Array) -> Array:
    """The intersection over union of each pair."""
    sides = np.maximum(np.minimum(boxes[:, None, 2:], others[:, 2:]) - np.maximum(boxes[:, None, :2], others[:, :2]), 0)
    shared = sides[..., 0] * sides[..., 1]
    return np.asarray(shared / (_areas(boxes)[:, None] + _areas(others) - shared))


def partners(found: Detected, known: Detected) -> Array:
    """For each of `found`, its place in `known`, or -1. The pairs that overlap most come first.

    An overlap within one class counts double, since a thin object's box soon moves by half of its width. And a known
    object counts by its scores, so that a stray box does not take the matches of an object that is well established.
    """
    overlap = overlaps(found.boxes, known.boxes) * (1 + (found.scores.argmax(1)[:, None] == known.scores.argmax(1)))
    ones, others = (overlap >= SAME).nonzero()
    order = (-overlap[ones, others] * np.sqrt(known.scores.sum(1))[others]).argsort(kind="stable")
    places, taken = [-1] * len(found.boxes), set()
    for one, other in zip(ones[order].tolist(), others[order].tolist(), strict=True):
        if places[one] < 0 and other not in taken:
            places[one] = other
            taken.add(other)
    return np.array(places, np.int64)


def gather(samples: Iterable[Detected]) -> dict[str, Array]:
    """The statistics of each object in one image, the likeliest first. Each sample is matched with the means so far."""
    boxes, scores, count = np.zeros((0, 4)), np.zeros((0, 1)), np.zeros((0, 1))
    seen: list[tuple[Array, Detected]] = []
    for found in samples:
        if found.scores.shape[1] > scores.shape[1]:
            scores = _widened(scores, found.scores.shape[1])
        at = partners(found, Detected(boxes / count, scores))
        if new := np.count_nonzero(at < 0):
            at[at < 0] = range(len(boxes), len(boxes) + new)
            boxes, scores, count = (np.concatenate([v, np.zeros((new, v.shape[1]))]) for v in (boxes, scores, count))
        boxes[at] += found.boxes
        scores[at, : found.scores.shape[1]] += found.scores
        count[at] += 1
        seen.append((at, found))
    owners = np.concatenate([at for at, _ in seen])

    def summed(values: Array) -> Array:
        sums = np.zeros((len(count), *values.shape[1:]))
        np.add.at(sums, owners, values)
        return sums

    # From each object's first box, so that equal boxes have a spread of exactly 0.
    every = np.concatenate([found.boxes for _, found in seen])
    first = every[np.unique(owners, return_index=True)[1]]
    shift = summed(every - first[owners]) / count
    variance = summed((every - first[owners] - shift[owners]) ** 2) / np.where(count > 1, count - 1, np.nan)
    shares = with_rest(np.concatenate([_widened(found.scores, scores.shape[1]) for _, found in seen]))
    # The outcomes are the classes and "nothing", of which a sample that missed the object is certain.
    doubt = entropy(with_rest(summed(shares[:, :-1]) / len(seen)))
    fields = {
        "mean": first + shift,
        "variance": variance,
        "std": np.sqrt(variance),
        "stderr": np.sqrt(variance / count),
        "probs": scores / count,
        "share": count[:, 0] / len(seen),
        "entropy": doubt,
        "mutual_information": np.maximum(doubt - summed(entropy(shares)) / len(seen), 0),
    }
    order = np.argsort(-scores.max(1), kind="stable")
    return {name: values[order] for name, values in fields.items()}


def _areas(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]))


def _widened(scores: Array, width: int) -> Array:
    """A list that names only the best class tells of as many classes as it happens to find."""
    return scores if scores.shape[1] == width else np.pad(scores, ((0, 0), (0, width - scores.shape[1])))
