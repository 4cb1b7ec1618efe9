"""Objects: the detections of many samples, matched by their overlap and not by their place in a list."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Final, NamedTuple

import numpy as np

from onnxdrop.cells import objects
from onnxdrop.origins import Frame
from onnxdrop.signature import Array, InputSpec
from onnxdrop.tasks.findings import Found, as_records, entropy, misfit, with_rest
from onnxdrop.tasks.values import Regression

# Two boxes show one object from this intersection over union on.
SAME: Final = 0.5
EXPECTED: Final = (
    "boxes [batch, count, 4] with scores or logits, a list [count, 6] of boxes, scores and classes, or YOLO's raw head "
    "[batch, 4 + classes, candidates] or [batch, candidates, 5 + classes]"
)


class Boxes(Regression):
    name, listing, is_reduced = "boxes", "objects", False

    @classmethod
    def pick(cls, outputs: Sequence[InputSpec]) -> list[str]:
        """Feature maps and masks have four axes. What the others hold shows only in a run."""
        lists = [each for each in outputs if len(each.shape or ()) < 4 or (each.shape or ())[1] == 1]
        if not any(each.shape is None or len(each.shape) > 1 for each in lists):
            raise misfit(cls.name, EXPECTED, outputs)
        return [each.name for each in lists]

    @classmethod
    def decode(cls, fields: Mapping[str, Array], axis: int | None, names: Sequence[str] | None) -> dict[str, Array]:
        probs = fields["probs"]
        return {"prediction": np.where(np.isnan(probs[..., 0]), -1, probs.argmax(-1)), "confidence": probs.max(-1)}


class Detected(NamedTuple):
    """What one pass finds: x1, y1, x2, y2 in the input's pixels, and [count, classes] scores."""

    boxes: Array
    scores: Array


def overlaps(boxes: Array, others: Array) -> Array:
    """The intersection over union of each pair."""
    sides = (
        np.minimum(boxes[:, None, at + 2], others[:, at + 2]) - np.maximum(boxes[:, None, at], others[:, at])
        for at in (0, 1)
    )
    shared = np.multiply(*(np.maximum(side, 0) for side in sides))
    areas, other_areas = ((each[:, 2] - each[:, 0]) * (each[:, 3] - each[:, 1]) for each in (boxes, others))
    return np.asarray(shared / (areas[:, None] + other_areas - shared))


def partners(found: Detected, known: Detected) -> Array:
    """For each of `found`, its place in `known`, or -1. The pairs that overlap most come first.

    An overlap within one class counts double, since a thin object's box soon moves by half of its width. And a known
    object counts by its scores, so that a stray box does not take the matches of an object that is well established.
    """
    overlap = overlaps(found.boxes, known.boxes) * (1 + (found.scores.argmax(1)[:, None] == known.scores.argmax(1)))
    ones, others = np.nonzero(overlap >= SAME)
    order = np.argsort(-overlap[ones, others] * np.sqrt(known.scores.sum(1))[others], kind="stable")
    places, taken = [-1] * len(found.boxes), set()
    for one, other in zip(ones[order].tolist(), others[order].tolist(), strict=True):
        if places[one] < 0 and other not in taken:
            places[one] = other
            taken.add(other)
    return np.array(places, np.int64)


def gather(samples: Iterable[Detected]) -> dict[str, Array]:
    """The statistics of each object in one image, the likeliest first. Each sample is matched with the means so far."""
    # By object: the first box, and sums of the boxes less that, of their squares, of the scores and of their entropy.
    sums = {name: np.zeros((0, width)) for name, width in (("first", 4), ("shift", 4), ("squares", 4), ("scores", 1))}
    sums |= {"count": np.zeros((0, 1)), "entropy": np.zeros((0, 1)), "shares": np.zeros((0, 1))}
    total = 0
    for total, (boxes, scores) in enumerate(samples, 1):  # noqa: B007
        width = max(scores.shape[1], sums["scores"].shape[1])
        scores, sums["scores"], sums["shares"] = (
            _widened(each, width) for each in (scores, sums["scores"], sums["shares"])
        )
        at = partners(Detected(boxes, scores), Detected(sums["first"] + sums["shift"] / sums["count"], sums["scores"]))
        if (new := at < 0).any():
            at[new] = len(sums["first"]) + np.arange(new.sum())
            sums = {name: np.concatenate([each, np.zeros((new.sum(), each.shape[1]))]) for name, each in sums.items()}
            sums["first"][at[new]] = boxes[new]
        shift, shares = boxes - sums["first"][at], with_rest(scores)
        added = {"shift": shift, "squares": shift**2, "scores": scores, "shares": shares[:, :-1]}
        for name, values in (added | {"count": np.ones(1), "entropy": entropy(shares)[:, None]}).items():
            sums[name][at] += values
    count = sums["count"]
    variance = np.maximum(sums["squares"] - sums["shift"] ** 2 / count, 0) / np.where(count > 1, count - 1, np.nan)
    # The outcomes are the classes and "nothing", of which a sample that missed the object is certain.
    doubt = entropy(with_rest(sums["shares"] / total))
    fields = {
        "mean": sums["first"] + sums["shift"] / count,
        "variance": variance,
        "std": np.sqrt(variance),
        "stderr": np.sqrt(variance / count),
        "probs": sums["scores"] / count,
        "share": count[:, 0] / total,
        "entropy": doubt,
        "mutual_information": np.maximum(doubt - sums["entropy"][:, 0] / total, 0),
    }
    order = np.argsort(-sums["scores"].max(1), kind="stable")
    return {name: values[order] for name, values in fields.items()}


def find_objects(fields: Mapping[str, Array], frame: Frame | None, names: Sequence[str] | None) -> Found:
    """From one image's statistics, which may end in padding."""
    fields = {name: values[fields["share"] > 0] for name, values in fields.items() if values.ndim}
    decided = Boxes.decode(fields, None, None)
    records = as_records(
        box=frame.boxes(fields["mean"]) if frame else fields["mean"],
        box_std=fields["std"] * (frame.scale if frame else 1),
        prediction=decided["prediction"],
        **{"label": objects([names[at] for at in decided["prediction"]])} if names else {},
        confidence=decided["confidence"],
        **{name: fields[name] for name in ("share", "mutual_information", "probs")},
    )
    return Found(records, {name: fields[name].max(initial=0) for name in ("entropy", "mutual_information")})


def _widened(scores: Array, width: int) -> Array:
    """A list that names only the best class tells of as many classes as it happens to find."""
    return scores if scores.shape[1] == width else np.pad(scores, ((0, 0), (0, width - scores.shape[1])))
