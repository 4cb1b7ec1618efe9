"""Calibrating a classifier: scaled probabilities, and sets of classes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, NamedTuple, Self

import numpy as np
from msgspec import Meta
from numpy.typing import ArrayLike
from onnx import TensorProto, helper

from onnxdrop.errors import InputError
from onnxdrop.fits.conformal import ROUNDING, UNSET, Amount, ClassConformal, Conformal, Finite, rows_needed
from onnxdrop.fits.fit import Fit, Ints, Labels, Raw, count_true
from onnxdrop.fits.scaling import (
    COLDEST,
    FEW_ERRORS,
    HOTTEST,
    ONE_LOGIT_FLOOR,
    PROBABILITY_FLOOR,
    Scaling,
    all_right,
    choose_scaling,
    fit_temperature,
    of_labels,
    write_scores,
)
from onnxdrop.graph.flow import Tape
from onnxdrop.notices import Notice
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats
from onnxdrop.tasks.common.task import CLASSES

# Added to a limit, so that it is positive even where the threshold is 0.
_TINY = 1e-300


class Cases(NamedTuple):
    """Held-out predictions with their labels, and for pixels or tokens the row of each and how many it stands for."""

    raw: Raw
    labels: Labels
    owner: Ints | None = None
    weights: Floats | None = None


class TrueScores(NamedTuple):
    """The conformal score of each true class, with that class, and its row if a row can have several."""

    scores: Floats
    classes: Ints
    owner: Ints | None


@dataclass(frozen=True)
class ClassifierFit(Fit):
    """The first fields are a `Scaling`. A class's conformal score is minus its log-probability.

    Attributes:
        sets: with "aps", the score is the probability of all likelier classes.
        by_class: the scores of each class, if the coverage is to hold in each.
        recall_limits: by class, the score up to which it is found, so that the share `recall` of it is.
    """

    calibrator = CLASSES
    reads = ("probs", "mutual_information")
    temperature: Annotated[float, Meta(ge=COLDEST, le=HOTTEST)]
    bias: tuple[Finite, ...] | None = None
    offset: Annotated[float, Meta(gt=0, le=1)] | None = None
    blend: Annotated[float, Meta(gt=0, lt=1)] | None = None
    sets: Annotated[str, Meta(pattern="^aps$")] | None = None
    by_class: ClassConformal | None = None
    recall: Annotated[float, Meta(gt=0, lt=1)] | None = None
    recall_limits: tuple[Amount, ...] | None = None

    def __post_init__(self) -> None:
        if (self.offset is None) != (self.blend is None) or (self.recall is None) != (self.recall_limits is None):
            raise ValueError("offset should come with blend, and recall with recall_limits")

    @property
    def scaling(self) -> Scaling:
        return Scaling(self.temperature, self.bias, self.offset, self.blend)

    @classmethod
    def unfitted(cls) -> Self:
        """It leaves the probabilities as they are."""
        return cls(UNSET, 1.0)

    @classmethod
    def fit(
        cls, raw: Raw, labels: Labels, tuning: Ints, held_out: Ints, rival: Raw | None = None, owner: Ints | None = None
    ) -> Self:
        """With one threshold for all classes.

        A method with no wrong tuning row has no fit of its own, and takes its rival's temperature if that is under 1.
        Left at 1 beside a sharpened rival, it would lose the comparison for being right.
        """
        probs, truth = cls._by_head(raw.take(tuning)), labels[tuning].reshape(len(tuning), -1)
        rows = tuning if owner is None else owner[tuning]
        scaling = choose_scaling(probs, truth, rows)
        if rival is not None and all_right(probs, truth):
            theirs = choose_scaling(cls._by_head(rival.take(tuning)), truth, rows)
            scaling = Scaling(min(theirs.temperature, 1.0))
        cases = Cases(raw.take(held_out), labels[held_out], None if owner is None else owner[held_out])
        return cls._scaled(scaling).with_sets(cases)

    def with_sets(self, cases: Cases, *, adaptive: bool = False) -> Self:
        fit = replace(self, sets="aps" if adaptive else None)
        true = fit.true_scores(cases)
        return replace(fit, conformal=Conformal.fit(true.scores, true.owner))

    def with_class_sets(self, cases: Cases) -> Self:
        return replace(self, by_class=self._of_classes(cases))

    def with_recall(self, recall: float, cases: Cases, *, by_class: bool) -> Self:
        """The share of a row's objects that is found is `recall` on average, and perhaps that of each class too."""
        plain = replace(self, sets=None)
        true, is_object = plain.true_scores(cases), self._objects(cases.raw)
        chosen = is_object[true.classes]
        assert true.owner is not None
        if (rows := len(np.unique(true.owner[chosen]))) < (needed := rows_needed(recall)):
            raise InputError(
                f"a recall of {recall:g} needs {needed} held-out rows that hold something to find, but there are "
                f"{rows}. Give at least {2 * needed} such rows, or ask for a lower --recall."
            )
        overall = Conformal.fit(
            true.scores[chosen], true.owner[chosen], None if cases.weights is None else cases.weights[chosen]
        )
        limits = np.full(len(is_object), overall.threshold(recall))
        if by_class:
            limits = np.maximum(limits, plain._of_classes(cases).thresholds(recall, overall))
        return replace(self, recall=recall, recall_limits=tuple((widened(limits) * is_object).tolist()))

    def true_scores(self, cases: Cases) -> TrueScores:
        """An adaptive score also gets a random part of the true class's own probability.

        A set holds every class that some such part would let in, so it needs no random number.
        """
        table = self.scores(cases.raw)
        if self.sets is None:
            return TrueScores(of_labels(table, cases.labels), cases.labels, cases.owner)
        probs = np.exp(-table)
        own = of_labels(probs, cases.labels)
        parts = 1 - np.random.RandomState(0).uniform(size=len(own))
        return TrueScores(probs.sum(axis=1, where=probs > own[:, None]) + parts * own, cases.labels, cases.owner)

    def scores(self, raw: Raw) -> Floats:
        """Minus the log-probabilities, with the classes last."""
        return self.run(raw, self._scaling_parameters() | {"limit": 0})["scores"]

    def predicted(self, raw: Raw) -> Labels:
        found = self.run(raw, self._scaling_parameters() | self._recall_parameters() | {"limit": 0})
        return np.asarray(found["prediction"] if "prediction" in found else found["scores"].argmin(axis=1), np.int64)

    def losses(self, raw: Raw, labels: Labels) -> Floats:
        """Each row's log loss."""
        return np.asarray(of_labels(self.scores(raw), labels).reshape(len(labels), -1).mean(axis=1))

    def wrong(self, raw: Raw, labels: Labels, max_error: float | None) -> Array:
        return np.asarray((self.predicted(raw) != labels).reshape(len(labels), -1).any(axis=1))

    @classmethod
    def tuned_losses(cls, raw: Raw, labels: Labels) -> Floats:
        """Under a temperature alone, which is quick to fit and hard to overfit."""
        if all_right(logits := -cls.unfitted().scores(raw), labels):
            return np.zeros(len(labels))
        return cls(UNSET, fit_temperature(logits, labels)).losses(raw, labels)

    def describe(self) -> str:
        return self.scaling.describe()

    def notices(self, raw: Raw, labels: Labels, tuning: Ints, *, sampled: bool) -> list[Notice]:
        if (errors := int(self.unfitted().wrong(raw.take(tuning), labels[tuning], None).sum())) >= FEW_ERRORS:
            return []
        effect = "its probabilities stay as they are" if self.scaling == Scaling() else "the fit is rough"
        return [Notice("few-errors", f"the model is wrong on {errors} of the {len(tuning)} tuning rows, so {effect}.")]

    def parameters(self, coverage: float) -> dict[str, ArrayLike]:
        """The classes that score under the limit are in the set, and so is the likeliest if it is `never_empty`."""
        overall = self.conformal.threshold(coverage)
        limit = widened(self.by_class.thresholds(coverage, self.conformal) if self.by_class else overall)
        found = self._scaling_parameters() | self._recall_parameters() | {"mass" if self.sets else "limit": limit}
        return found if self.lenient else found | {"never_empty": _TINY}

    @classmethod
    def write(cls, tape: Tape, given: Mapping[str, str], single: bool) -> dict[str, str]:
        op, number, mean = tape.op, partial(tape.constant, dtype=np.float64), given["center"]
        if single:
            mean = op("Concat", op("Sub", number(1), mean), mean, axis=1)
        found = write_scores(tape, op("Max", mean, number(ONE_LOGIT_FLOOR if single else PROBABILITY_FLOOR)), given, 1)
        probs = op("Exp", op("Neg", found))
        least = op("Neg", tape.reduce("ReduceMax", op("Neg", found), 1, keep=True))
        sets = op("Less", _ahead(tape, probs), given["mass"]) if "mass" in given else op("Less", found, given["limit"])
        if "never_empty" in given:
            sets = op("Or", sets, op("Less", op("Sub", found, least), given["never_empty"]))
        decided = {"doubt": tape.reshape(least, -1)}
        if "recall_limits" in given:
            objects = op("Less", found, given["recall_limits"])
            sets, decided = op("Or", sets, objects), _before_background(tape, found, probs, objects)
        return decided | {
            "scores": found,
            "probs": op("Gather", probs, tape.constant([1]), axis=1) if single else probs,
            "entropy": tape.reduce("ReduceSum", op("Mul", probs, found), 1),
            "prediction_set": sets,
            "abstain": op("Not", op("Equal", count_true(tape, sets), tape.constant(1))),
        }

    @classmethod
    def _scaled(cls, scaling: Scaling) -> Self:
        return cls(UNSET, *scaling)

    @classmethod
    def _by_head(cls, raw: Raw) -> Floats:
        """As a `Scaling` takes the probabilities."""
        table = cls.unfitted().scores(raw)
        return np.exp(-table).reshape(len(table), -1, table.shape[-1])

    @staticmethod
    def _objects(raw: Raw) -> Array:
        """By class, whether it is something to find. Class 0 is the background."""
        return np.arange(max(raw.center.shape[1], 2)) > 0

    def _of_classes(self, cases: Cases) -> ClassConformal:
        true = self.true_scores(cases)
        return ClassConformal.fit(true.scores, true.classes, len(self._objects(cases.raw)), cases.owner)

    def _scaling_parameters(self) -> dict[str, ArrayLike]:
        return self.scaling.parameters()

    def _recall_parameters(self) -> dict[str, ArrayLike]:
        return {} if self.recall_limits is None else {"recall_limits": self.recall_limits}


def widened(threshold: Floats | float) -> Floats:
    """The limit that a score stays under if it is at most the threshold, give or take its rounding."""
    return np.asarray(np.multiply(threshold, 1 + ROUNDING) + _TINY)


def scores(raw: Raw) -> Floats:
    """[rows, classes]: minus the uncalibrated log-probabilities."""
    return ClassifierFit.unfitted().scores(raw)


def _ahead(tape: Tape, probs: str) -> str:
    """For each class, the probability of all that are likelier. Classes that tie get the same."""
    op, classes, one = tape.op, tape.size(probs, 1), tape.constant(1)
    ranked, order = tape.name("ranked"), tape.name("order")
    tape.nodes.append(helper.make_node("TopK", [probs, classes], [ranked, order], axis=1))
    before, first = op("CumSum", ranked, one, exclusive=1), op("Gather", ranked, tape.constant([0]), axis=1)
    earlier = op("Slice", op("Concat", first, ranked, axis=1), tape.constant([0]), classes, tape.constant([1]))
    # Runs of ties are numbered from 0. The first of each run writes its sum there, and the others write past the end.
    falls = op("Cast", op("Less", ranked, earlier), to=TensorProto.INT64)
    run = op("CumSum", falls, one)
    place = op("Add", op("Mul", falls, op("Sub", run, classes)), classes)
    by_run = op("ScatterElements", op("Concat", before, first, axis=1), place, before, axis=1)
    return op("ScatterElements", before, order, op("GatherElements", by_run, run, axis=1), axis=1)


def _before_background(tape: Tape, scores: str, probs: str, objects: str) -> dict[str, str]:
    """The likeliest class, but where that is the background, the likeliest of the `objects` if there is one."""
    op = tape.op
    is_background = op("Equal", op("ArgMax", probs, axis=1, keepdims=1), tape.constant(0))
    favoured = op("Cast", op("And", objects, is_background), to=TensorProto.DOUBLE)
    best = op("ArgMax", op("Add", op("Add", probs, favoured), favoured), axis=1, keepdims=1)
    return {
        "prediction": tape.reshape(best, -1),
        "confidence": tape.reshape(op("GatherElements", probs, best, axis=1), -1),
        "doubt": tape.reshape(op("GatherElements", scores, best, axis=1), -1),
    }
