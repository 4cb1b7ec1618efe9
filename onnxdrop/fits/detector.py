"""Calibrating a detector: the chance that each object is right, margins for its box, and a least chance for a recall.

A row is an image. In a `Raw`, it holds the two tables of `tables_of`, and its label is its `TrueObjects`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Final, NamedTuple, Self

import numpy as np
from msgspec import Meta
from numpy.typing import ArrayLike
from onnx import TensorProto

from onnxdrop.cells import listing
from onnxdrop.errors import InputError
from onnxdrop.fits.conformal import ROUNDING, UNSET, Amount, ClassConformal, Conformal, Finite, rows_needed
from onnxdrop.fits.descent import minimise
from onnxdrop.fits.fit import Fit, Ints, Labels, Raw, run_live
from onnxdrop.fits.hits import FINDS, IGNORED, match
from onnxdrop.graph.flow import Tape
from onnxdrop.notices import Notice
from onnxdrop.origins import Frame
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats
from onnxdrop.tasks.common.task import OBJECTS
from onnxdrop.tasks.detection.hints import FAINT_SCORE

# The columns of `center`. The size is that of the whole box, of which the padding may have cut some off.
SIZE, SCORE, LABEL, BOX = slice(0, 2), 2, 3, slice(4, 8)
# Those of `spread`.
STD, INFORMATION = slice(0, 4), 4

_Share = Annotated[float, Meta(ge=0, le=1)]
_SUREST: Final = 1 - 1e-6
# A box that moves by this share of its size or less counts as still.
_STILL: Final = 0.01
_BLENDS: Final = (0, 3, 10, 30, 100)
# The conformal score of an object that no detection finds. Those of others are minus a chance.
_MISSED: Final = 1.0


def tables_of(image: Mapping[str, Array], frame: Frame | None) -> tuple[Floats, Floats]:
    """`center` and `spread` from one image's fields, in the pixels of the frame's image if there is one."""
    boxes, scale = (frame.objects(image["mean"]), frame.scale) if frame else (image["mean"], np.ones(4))
    sizes = (image["mean"][:, 2:] - image["mean"][:, :2]) * scale[:2]
    center = np.column_stack([sizes, image["score"], image["probs"].argmax(axis=1), boxes])
    spread = np.column_stack([np.nan_to_num(image["std"]) * scale, image["mutual_information"]])
    is_real = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return center[is_real], spread[is_real]


class Judged(NamedTuple):
    """The detections of some images, one image after another, beside the truth.

    Attributes:
        found: what the fit says of each: `confidence`, `margin` and `is_listed`.
        partners: [levels, detections], as `match` gives them.
        errors: how far each edge lies from the true one, or NaN. It and `is_right` go by the first level.
        missed: the image and the class of each object that none of them finds.
    """

    raw: Raw
    owner: Ints
    found: dict[str, Array]
    partners: Array
    errors: Floats
    missed: Array

    @property
    def classes(self) -> Ints:
        return self.raw.center[:, LABEL].astype(np.int64)

    @property
    def is_right(self) -> Array:
        return np.asarray(self.partners[0] >= 0)

    @property
    def counts(self) -> Array:
        """Whether it is right or wrong at all."""
        return np.asarray(self.partners[0] != IGNORED)

    def losses(self, images: int) -> Floats:
        """Each image's sum of log losses. A missed object counts as found at the faintest score."""
        chances = np.clip(self.found["confidence"], FAINT_SCORE, 1 - FAINT_SCORE)
        losses = -np.log(np.where(self.is_right, chances, 1 - chances)) * self.counts
        missed = np.bincount(self.missed[:, 0], minlength=images)
        return np.asarray(np.bincount(self.owner, losses, images) - math.log(FAINT_SCORE) * missed)


def judge(raw: Raw, labels: Labels, found: Mapping[str, Array], levels: Sequence[float] = (FINDS,)) -> Judged:
    """`found` runs over the detections of all the images."""
    partners, errors, missed, start = [], [], [], 0
    for image, (table, truth) in enumerate(zip(raw.center, labels, strict=True)):
        confidence, start = found["confidence"][start : start + len(table)], start + len(table)
        partners.append(match(table[:, BOX], table[:, LABEL], confidence, truth, levels))
        first = partners[-1][0]
        errors.append(np.full((len(table), 4), np.nan))
        errors[-1][first >= 0] = np.abs(truth.boxes[first[first >= 0]] - table[first >= 0, BOX])
        is_missed = ~truth.is_crowd
        is_missed[first[first >= 0]] = False
        missed += [(image, each) for each in truth.classes[is_missed].tolist()]
    owner = np.repeat(np.arange(len(labels)), list(map(len, raw.center)))
    lost = np.array(missed, np.int64).reshape(-1, 2)
    return Judged(flat(raw), owner, dict(found), np.hstack(partners), np.vstack(errors), lost)


def flat(raw: Raw) -> Raw:
    """With a line for each detection."""
    return Raw(np.vstack(list(raw.center)), np.vstack(list(raw.spread)))


@dataclass(frozen=True)
class DetectorFit(Fit):
    """An object's conformal score is the largest error of its four edges, each in units of its `scale`.

    Attributes:
        rise: with `fall`, `wobble` and `offset`, the log-odds that an object is right. They weigh the log of its score,
            minus the log of what that lacks to 1, and the log of how far its box moves for its size.
        blend: an edge's scale is the hypotenuse of the box's size and so many of that edge's standard deviations.
        least: by class, the chance from which an object is listed.
        by_class: thresholds for each class, in place of one.
    """

    calibrator = OBJECTS
    reads = ("mean", "std")

    rise: Finite = 1.0
    fall: Finite = 1.0
    wobble: Finite = 0.0
    offset: Finite = 0.0
    blend: Amount = 0.0
    least: tuple[_Share, ...] = (0.0,)
    recall: _Share | None = None
    by_class: ClassConformal | None = None

    @classmethod
    def fit(
        cls, raw: Raw, labels: Labels, tuning: Ints, held_out: Ints, rival: Raw | None = None, owner: Ints | None = None
    ) -> Self:
        """Only the chances. What is listed, and its margins, depend on the goal."""
        judged = cls(UNSET).judged(raw.take(tuning), labels[tuning])
        terms, is_right = judged.found["terms"][judged.counts], judged.is_right[judged.counts]
        weights = _logistic(terms, is_right, np.array([1.0, 1, 0, 0]))
        # A higher score never makes an object less likely.
        for at in (at for at in (0, 1) if weights[at] < 0):
            terms[:, at] = 0
            weights = _logistic(terms, is_right, np.array([1.0, 1, 0, 0]) * terms.any(axis=0))
        return cls(UNSET, *np.maximum(weights, [0, 0, -np.inf, -np.inf]).tolist())

    @classmethod
    def tuned_losses(cls, raw: Raw, labels: Labels) -> Floats:
        """Scaled so that their mean is the loss for each true object."""
        every = np.arange(len(labels))
        losses = cls.fit(raw, labels, every, every).judged(raw, labels).losses(len(labels))
        return losses * len(labels) / max(sum(np.count_nonzero(~truth.is_crowd) for truth in labels), 1)

    def judged(self, raw: Raw, labels: Labels) -> Judged:
        """With margins of one scale."""
        return judge(raw, labels, self.run(flat(raw), self._own_parameters() | {"limits": np.ones(len(self.least))}))

    def with_recall(self, recall: float, held_out: Judged, names: Sequence[str] | None, *, by_class: bool) -> Self:
        """The share of an image's objects that is found is `recall` on average, and perhaps that of each class too."""
        right = held_out.is_right
        scores = np.append(-held_out.found["confidence"][right], np.full(len(held_out.missed), _MISSED))
        owner = np.append(held_out.owner[right], held_out.missed[:, 0])
        _check_images(owner, recall, "recall", "hold an object")
        overall = Conformal.fit(scores, owner)
        if (limit := overall.threshold(recall)) == _MISSED:
            raise InputError(
                f"a recall of {recall:g} is out of reach: with every detection listed, these images show only "
                f"{_reach(overall):g}. Ask for a lower --recall, or give more images or a lower --min-score."
            )
        limits = np.full(len(self.least), limit)
        if by_class:
            classes = np.append(held_out.classes[right], held_out.missed[:, 1])
            each = ClassConformal.fit(scores, classes, len(self.least), owner)
            limits = np.maximum(limits, each.thresholds(recall, overall))
            own = {at: found for at, found in enumerate(each.classes) if found and at not in each.sharing(recall)}
            if lost := [at for at in own if limits[at] == _MISSED]:
                raise InputError(
                    f"a recall of {recall:g} is out of reach for {listing([names[at] if names else at for at in lost])}"
                    f": with every detection listed, these images show only {min(_reach(own[at]) for at in lost):g}. "
                    "Ask for a lower --recall, or give --cover rows for a recall over all classes together."
                )
        least = np.minimum(self.least, np.maximum(-limits, 0) * (1 - ROUNDING))
        return replace(self, recall=recall, least=tuple(least.tolist()))

    def with_blend(self, tuning: Judged, coverage: float) -> Self:
        """The one that gives the narrowest margins."""
        chosen = tuning.is_right & tuning.found["is_listed"]
        found = tuning.raw.take(chosen)

        def width(blend: float) -> float:
            scales = self.run(found, replace(self, blend=blend)._own_parameters() | {"limits": [1]})["margin"]
            limit = np.quantile((tuning.errors[chosen] / scales).max(axis=1), coverage)
            return float(limit * np.mean(scales / np.tile(found.center[:, SIZE], 2)))

        return replace(self, blend=float(min(_BLENDS, key=width))) if found.spread[:, STD].any() else self

    def with_margins(self, held_out: Judged, coverage: float, *, by_class: bool) -> Self:
        chosen = held_out.is_right & held_out.found["is_listed"]
        scores, owner = (held_out.errors / held_out.found["margin"])[chosen].max(axis=1), held_out.owner[chosen]
        _check_images(owner, coverage, "coverage", "have an object that is found")
        each = ClassConformal.fit(scores, held_out.classes[chosen], len(self.least), owner) if by_class else None
        return replace(self, conformal=Conformal.fit(scores, owner), by_class=each)

    def wrong(self, raw: Raw, labels: Labels, max_error: float | None) -> None:
        return None

    def notices(self, raw: Raw, labels: Labels, tuning: Ints, *, sampled: bool) -> list[Notice]:
        return []

    def describe(self) -> str:
        spread = " and how far its box moves" * bool(self.wobble)
        return f"an object's chance from its score{spread}, and margins from its size{' and spread' * bool(self.blend)}"

    def parameters(self, coverage: float) -> dict[str, ArrayLike]:
        limit = self.conformal.threshold(coverage)
        limits = (
            self.by_class.thresholds(coverage, self.conformal) if self.by_class else np.full(len(self.least), limit)
        )
        return self._own_parameters() | {"limits": limits * (1 + ROUNDING)}

    @classmethod
    def run(cls, raw: Raw, parameters: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """For a `flat` one."""
        given = {"size": raw.center[:, SIZE], "score": raw.center[:, SCORE], "label": raw.center[:, LABEL]}
        return run_live(cls.write, {**given, "std": raw.spread[:, STD], **parameters}, False)

    @classmethod
    def write(cls, tape: Tape, given: Mapping[str, str], single: bool) -> dict[str, str]:
        """From each object's `size`, `score`, `label` and `std`, and the parameters."""
        op, number = tape.op, partial(tape.constant, dtype=np.float64)
        size, label = op("Concat", given["size"], given["size"], axis=1), given["label"]
        score = tape.reshape(op("Max", op("Min", given["score"], number(_SUREST)), number(1 - _SUREST)), -1, 1)
        moves = op("Div", given["std"], size)
        wobble = op("Add", op("MatMul", moves, number(np.full((4, 1), 0.25 / _STILL))), number(1))
        ones = op("Expand", number(1), op("Shape", score))
        terms = op("Log", score), op("Neg", op("Log", op("Sub", ones, score))), op("Log", wobble), ones
        table = op("Concat", *terms, axis=1)
        odds = op("Exp", op("Neg", op("MatMul", table, tape.reshape(given["weights"], 4, 1))))
        confidence = tape.reshape(op("Div", ones, op("Add", odds, ones)), -1)

        def of_class(values: str) -> str:
            """A list may name a class that the calibration never saw."""
            last = op("Cast", op("Sub", op("Size", values), tape.constant(1)), to=TensorProto.DOUBLE)
            return op("Gather", values, op("Cast", op("Min", label, last), to=TensorProto.INT64))

        blended = op("Mul", moves, given["blend"])
        scale = op("Mul", size, op("Sqrt", op("Add", op("Mul", blended, blended), number(1))))
        return {
            "terms": table,
            "confidence": confidence,
            "margin": op("Mul", scale, tape.reshape(of_class(given["limits"]), -1, 1)),
            "is_listed": op("Not", op("Less", confidence, of_class(given["least"]))),
        }

    def _own_parameters(self) -> dict[str, ArrayLike]:
        return {"weights": [self.rise, self.fall, self.wobble, self.offset], "blend": self.blend, "least": self.least}


def _logistic(terms: Floats, is_right: Array, usual: Floats) -> Floats:
    """A logistic regression, whose weights few objects cannot move far from the usual ones."""

    def loss(weights: Floats) -> tuple[float, Floats]:
        odds, moved = terms @ weights, weights - usual
        total = np.logaddexp(0, np.where(is_right, -odds, odds)).sum() + moved @ moved / 2
        return float(total + 1), (np.exp(-np.logaddexp(0, -odds)) - is_right) @ terms + moved

    return minimise(loss, usual)


def _check_images(owner: Array, level: float, goal: str, what: str) -> None:
    if (images := len(np.unique(owner))) < (needed := rows_needed(level)):
        raise InputError(
            f"a {goal} of {level:g} needs {needed} held-out images that {what}, but there are {images}. Give over "
            f"{2 * needed} such images, or ask for a lower --{goal}."
        )


def _reach(recalls: Conformal) -> float:
    """The highest recall that has a threshold."""
    return math.floor(100 * float(np.mean(np.array(recalls.scores) < _MISSED)) + 1e-9) / 100
