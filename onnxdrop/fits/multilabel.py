"""Calibrating labels that each apply or not. Each is a classifier of two classes, and they share a temperature."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto

from onnxdrop.errors import InputError
from onnxdrop.fits.classifier import Cases, ClassifierFit, TrueScores
from onnxdrop.fits.fit import Raw, count_true
from onnxdrop.fits.scaling import ONE_LOGIT_FLOOR, Scaling, write_scores
from onnxdrop.graph.flow import Tape
from onnxdrop.signature import Array
from onnxdrop.tasks.common.task import LABELS


@dataclass(frozen=True)
class MultilabelFit(ClassifierFit):
    """A label's conformal score is minus the log of its chance, and only those of true labels count.

    A row's set holds the labels that may apply. It abstains if the set holds more than the predicted ones. `bias` is
    added to each label's log-odds.
    """

    calibrator = LABELS

    def true_scores(self, cases: Cases) -> TrueScores:
        rows, labels = np.nonzero(cases.labels)
        if not len(rows):
            raise InputError("no label applies to any of the held-out rows. Give more rows that have labels.")
        return TrueScores(self.scores(cases.raw)[rows, labels, 1], labels, rows)

    @classmethod
    def write(cls, tape: Tape, given: Mapping[str, str], single: bool) -> dict[str, str]:
        op, number, chances = tape.op, partial(tape.constant, dtype=np.float64), tape.reshape(given["center"], 0, 0, 1)
        both = op("Max", op("Concat", op("Sub", number(1), chances), chances, axis=2), number(ONE_LOGIT_FLOOR))
        found = write_scores(tape, both, given, 2)
        absent, present = (op("Gather", found, tape.constant(at), axis=2) for at in (0, 1))
        predicted = op("Less", present, absent)
        if "recall_limits" in given:
            predicted = op("Or", predicted, op("Less", present, given["recall_limits"]))
        # Written so that a NaN abstains.
        sets = op("Or", predicted, op("Not", op("Greater", present, given["limit"])))
        is_on, is_off = (op("Cast", each, to=TensorProto.DOUBLE) for each in (predicted, op("Not", predicted)))
        return {
            "scores": found,
            # Minus the log of the chance that every label is right.
            "doubt": tape.reduce("ReduceSum", op("Add", op("Mul", is_on, present), op("Mul", is_off, absent)), 1),
            "probs": op("Exp", op("Neg", present)),
            "entropy": tape.reduce("ReduceSum", op("Mul", op("Exp", op("Neg", found)), found), 2),
            "prediction": predicted,
            "prediction_set": sets,
            "abstain": op("Greater", count_true(tape, op("Xor", sets, predicted)), tape.constant(0)),
        }

    @classmethod
    def _scaled(cls, scaling: Scaling) -> Self:
        fit = super()._scaled(scaling)
        return (
            fit if fit.bias is None else replace(fit, bias=tuple(np.subtract(fit.bias[1::2], fit.bias[::2]).tolist()))
        )

    @staticmethod
    def _objects(raw: Raw) -> Array:
        return np.ones(raw.center.shape[1], bool)

    def _scaling_parameters(self) -> dict[str, ArrayLike]:
        return self.scaling.parameters() | ({} if self.bias is None else {"bias": np.outer(self.bias, [0, 1])})
