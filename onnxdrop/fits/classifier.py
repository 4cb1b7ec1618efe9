"""Calibrating a classifier: a temperature, and sets of classes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Self

import numpy as np
from msgspec import Meta
from numpy.typing import ArrayLike
from onnx import helper

from onnxdrop.fits.conformal import ROUNDING, Conformal
from onnxdrop.fits.fit import Fit, Ints, Labels, Raw, count_true
from onnxdrop.graph.flow import Tape
from onnxdrop.notices import Notice, Notices
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats
from onnxdrop.tasks.common.task import CLASSES

COLDEST, HOTTEST = 0.01, 100.0
# A classifier's temperature and log loss rest on its wrong answers.
FEW_ERRORS = 10
FEW_EMPTY = 0.02
# Keeps a probability of exactly 0 from costing an infinite loss.
PROBABILITY_FLOOR = 1e-30
# A one-logit head's other class is 1 - p, which is mere rounding below this. Both classes and both methods share it.
ONE_LOGIT_FLOOR = 1e-12


@dataclass(frozen=True)
class ClassifierFit(Fit):
    """Probabilities are softmax(log(p) / temperature). A class's conformal score is minus its log-probability.

    Attributes:
        sets: with "aps", the score is the probability of all likelier classes.
    """

    calibrator = CLASSES
    reads = ("probs", "mutual_information")
    temperature: Annotated[float, Meta(ge=COLDEST, le=HOTTEST)]
    sets: Annotated[str, Meta(pattern="^aps$")] | None = None

    @classmethod
    def fit(cls, raw: Raw, labels: Labels, tuning: Ints, held_out: Ints, rival: Raw | None = None) -> Self:
        """A method with no wrong tuning row has no temperature of its own, and takes its rival's if that is under 1.

        Left at 1 beside a sharpened rival, it would lose the comparison for being right.
        """
        logits, truth = -scores(raw.take(tuning)), labels[tuning]
        temperature = fit_temperature(logits, truth)
        if rival is not None and all_right(logits, truth):
            temperature = min(temperature, fit_temperature(-scores(rival.take(tuning)), truth))
        return cls(Conformal.fit(of_labels(scores(raw.take(held_out), temperature), labels[held_out])), temperature)

    def with_sets_by_row(self, raw: Raw, labels: Labels, owner: Ints) -> Self:
        """From held-out pixels or tokens, each with its row."""
        return replace(self, conformal=Conformal.fit(of_labels(scores(raw, self.temperature), labels), owner))

    def with_adaptive_sets(self, raw: Raw, labels: Labels, owner: Ints | None = None) -> Self:
        """From held-out rows, whose scores also get a random part of the true class's own probability.

        A set holds every class that some such part would let in, so it needs no random number and is never empty.
        """
        probs = np.exp(-scores(raw, self.temperature))
        own = of_labels(probs, labels)
        ahead = probs.sum(axis=1, where=probs > own[:, None])
        parts = 1 - np.random.RandomState(0).uniform(size=len(own))
        return replace(self, conformal=Conformal.fit(ahead + parts * own, owner), sets="aps")

    def wrong(self, raw: Raw, labels: Labels, max_error: float | None) -> Array:
        return np.asarray(scores(raw).argmin(axis=1) != labels)

    @classmethod
    def tuned_losses(cls, raw: Raw, labels: Labels) -> Floats:
        if all_right(logits := -scores(raw), labels):
            return np.zeros(len(labels))
        return of_labels(scores(raw, fit_temperature(logits, labels)), labels)

    def notices(
        self, raw: Raw, labels: Labels, tuning: Ints, coverage: float, *, risk: float | None, sampled: bool
    ) -> list[Notice]:
        found, notices = self.apply(raw, coverage), Notices()
        if (errors := int((found["scores"].argmin(axis=1) != labels)[tuning].sum())) < FEW_ERRORS:
            effect = "stays at 1" if self.temperature == 1 else "is rough"
            notices.add(
                "few-errors",
                f"the model is wrong on {errors} of the {len(tuning)} tuning rows, so the temperature {effect}.",
            )
        # An empty set for a row that the model is nearly sure of looks like a fault, unless it is announced.
        if risk is None and (empty := float(np.mean(~found["prediction_set"].any(axis=1)))) >= FEW_EMPTY:
            notices.add(
                "empty-sets",
                f"at a coverage of {coverage:g}, {empty:.0%} of the rows get an empty set, and abstain. "
                "The coverage is that of the sets: to bound the error among answered rows, give --risk.",
            )
        return notices

    def parameters(self, coverage: float) -> dict[str, ArrayLike]:
        """The classes that score under the limit are in the set. It is positive even where the threshold is 0."""
        limit = self.conformal.threshold(coverage) * (1 + ROUNDING) + 1e-300
        return {"temperature": self.temperature, "mass" if self.sets else "limit": limit}

    @classmethod
    def write(cls, tape: Tape, given: Mapping[str, str], single: bool) -> dict[str, str]:
        op, number, mean = tape.op, partial(tape.constant, dtype=np.float64), given["center"]
        if single:
            mean = op("Concat", op("Sub", number(1), mean), mean, axis=1)
        floored = op("Max", mean, number(ONE_LOGIT_FLOOR if single else PROBABILITY_FLOOR))
        logits = op("Div", op("Log", floored), given["temperature"])
        # Exact for the winning class too: sure rows must not all tie, and a threshold can be as small as 1e-20.
        gaps = op("Sub", tape.reduce("ReduceMax", logits, 1, keep=True), logits)
        losers = op("Sign", gaps)
        ties = op("Sub", tape.reduce("ReduceSum", op("Sub", number(1), losers), 1, keep=True), number(1))
        others = op("Add", tape.reduce("ReduceSum", op("Mul", op("Exp", op("Neg", gaps)), losers), 1, keep=True), ties)
        # log(1 + others), with the rounding of that sum taken back out.
        total = op("Add", others, number(1))
        lost = op("Div", op("Sub", others, op("Sub", total, number(1))), total)
        found = op("Add", gaps, op("Add", op("Log", total), lost))
        probs = op("Exp", op("Neg", found))
        sets = _adaptive_sets(tape, probs, given["mass"]) if "mass" in given else op("Less", found, given["limit"])
        return {
            "scores": found,
            "doubt": op("Neg", tape.reduce("ReduceMax", op("Neg", found), 1)),
            "probs": op("Gather", probs, tape.constant([1]), axis=1) if single else probs,
            "entropy": tape.reduce("ReduceSum", op("Mul", probs, found), 1),
            "prediction_set": sets,
            "abstain": op("Not", op("Equal", count_true(tape, sets), tape.constant(1))),
        }


def _adaptive_sets(tape: Tape, probs: str, mass: str) -> str:
    op = tape.op
    ranked, order = tape.name("ranked"), tape.name("order")
    tape.nodes.append(helper.make_node("TopK", [probs, tape.size(probs, 1)], [ranked, order], axis=1))
    within = op("Less", op("CumSum", ranked, tape.constant(1), exclusive=1), mass)
    last = tape.reshape(op("Sub", count_true(tape, within), tape.constant(1)), -1, 1)
    return op("Not", op("Less", probs, op("GatherElements", ranked, last, axis=1)))


def scores(raw: Raw, temperature: float = 1) -> Floats:
    """[rows, classes]: minus the log-probabilities."""
    return ClassifierFit.run(raw, {"temperature": temperature, "limit": 0})["scores"]


def of_labels(table: Floats, labels: Labels) -> Floats:
    return table[np.arange(len(labels)), labels]


def all_right(logits: Floats, labels: Labels) -> bool:
    return bool((of_labels(logits, labels) == logits.max(axis=1)).all())


def fit_temperature(logits: Floats, labels: Labels) -> float:
    """The temperature of least log loss, or 1 when no row is wrong: the loss would then fall all the way to 0."""
    if all_right(logits, labels):
        return 1.0
    gaps = logits - logits.max(axis=1, keepdims=True)
    true_gap = of_labels(gaps, labels).mean()
    # The loss is convex in the inverse temperature: Newton's method, with bisection when a step leaves the bracket.
    low, high, inverse = 1 / HOTTEST, 1 / COLDEST, 1.0
    for _ in range(100):
        probs = np.exp(gaps * inverse)
        probs /= probs.sum(axis=1, keepdims=True)
        expected = (probs * gaps).sum(axis=1)
        slope = float(expected.mean() - true_gap)
        curvature = float(((probs * gaps**2).sum(axis=1) - expected**2).mean())
        low, high = (low, inverse) if slope > 0 else (inverse, high)
        step = inverse - slope / curvature if curvature > 0 else 0.0
        previous, inverse = inverse, step if low <= step <= high else math.sqrt(low * high)
        if abs(inverse - previous) <= 1e-10 * inverse:
            break
    return 1 / inverse
