"""A model's output as a table with one prediction a row, which is the form that can be calibrated."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxdrop.errors import InputError, ModelError
from onnxdrop.mc.estimate import Estimate, Floats

TASKS = ("classification", "regression")

# Keeps a probability of exactly 0 from costing an infinite loss.
PROBABILITY_FLOOR = 1e-30
# A one-logit head's other class is 1 - p, which is mere rounding below this. Both classes and both methods share it.
ONE_LOGIT_FLOOR = 1e-12


class Raw(NamedTuple):
    """Uncalibrated predictions, as [rows, classes or targets].

    Attributes:
        center: a classifier's log-probabilities, or a regressor's means.
        spread: a classifier's mutual information, [rows, 1], or a regressor's variances. Zero for one plain pass.
    """

    center: Floats
    spread: Floats

    def take(self, rows: NDArray[Any]) -> "Raw":
        return Raw(self.center[rows], self.spread[rows])


def check_task(task: str, output: str) -> str:
    """Classification or regression; any other task is refused."""
    if task == "probabilities":
        return "classification"
    if task not in TASKS:
        raise ModelError(
            f"the task of output {output!r} is {task}, but only classification and regression, with one label a row, "
            "can be calibrated or evaluated. If the task is wrong, set it with --task."
        )
    return task


def as_table(array: NDArray[Any], row_axis: int | None, output: str) -> Floats:
    """[rows, columns], from an output with at most one other axis that is longer than 1."""
    if row_axis is None:
        raise ModelError(f"output {output!r} has no axis that runs over the input rows, so it cannot be calibrated.")
    rows_first = np.moveaxis(np.asarray(array, np.float64), row_axis, 0)
    if sum(size != 1 for size in rows_first.shape[1:]) > 1:
        raise ModelError(
            f"output {output!r} holds {list(rows_first.shape[1:])} values for each row, but calibration needs one "
            "list of classes or targets a row. Outputs by token or by pixel are not supported."
        )
    return rows_first.reshape(len(rows_first), math.prod(rows_first.shape[1:]))


def like_output(table: Floats, estimate: Estimate) -> Floats:
    """The inverse of `as_table`."""
    assert estimate.row_axis is not None
    return np.moveaxis(table.reshape(np.moveaxis(estimate.mean, estimate.row_axis, 0).shape), 0, estimate.row_axis)


def from_estimate(estimate: Estimate, output: str) -> Raw:
    if check_task(estimate.task, output) == "regression":
        return Raw(*(as_table(field, estimate.row_axis, output) for field in (estimate.mean, estimate.variance)))
    assert estimate.probs is not None
    assert estimate.mutual_information is not None
    center = log_probabilities(as_table(estimate.probs, estimate.row_axis, output), "probabilities")
    if estimate.mutual_information.size != len(center):
        raise ModelError(f"output {output!r} holds several predictions for each row, but calibration needs one a row.")
    return Raw(center, estimate.mutual_information.reshape(-1, 1))


def from_pass(table: Floats, task: str, kind: str) -> Raw:
    """One pass of the model. `kind` is what MonteCarlo.output_kind says of the output."""
    if task == "regression":
        return Raw(table, np.zeros_like(table))
    return Raw(log_probabilities(table, kind), np.zeros((len(table), 1)))


def log_probabilities(values: Floats, kind: str) -> Floats:
    """Floored log-probabilities along the last axis. A single column is the second of two classes."""
    single = values.shape[-1] == 1
    floor = ONE_LOGIT_FLOOR if single else PROBABILITY_FLOOR
    if kind == "log_probabilities":
        values, kind = np.exp(values), "probabilities"
    if kind == "probabilities":
        values = np.concatenate([1 - values, values], axis=-1) if single else values
        return np.log(np.maximum(values, floor))
    values = np.concatenate([np.zeros_like(values), values], axis=-1) if single else values
    return np.maximum(log_softmax(values), math.log(floor))


def log_softmax(logits: Floats) -> Floats:
    """Exact for the winning class too, so that confident rows do not all tie at a probability of 1."""
    best = logits.argmax(axis=-1, keepdims=True)
    shifted = logits - np.take_along_axis(logits, best, axis=-1)
    others = np.exp(shifted)
    np.put_along_axis(others, best, 0, axis=-1)
    result: Floats = shifted - np.log1p(others.sum(axis=-1, keepdims=True))
    return result


def check_finite(raw: Raw, rows: NDArray[Any], output: str) -> None:
    bad = rows[~(np.isfinite(raw.center).all(axis=1) & np.isfinite(raw.spread).all(axis=1))]
    if len(bad):
        raise InputError(
            f"output {output!r} is NaN or infinite on {len(bad)} of {len(raw.center)} rows, first on row {bad.min()} "
            "(counting from 0). Check the inputs of those rows, or leave them out."
        )
