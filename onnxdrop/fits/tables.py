"""An output as a table with one prediction a row, which is the form that can be calibrated."""

import functools
from collections.abc import Callable, Mapping
from typing import Final

import numpy as np
from onnx import TensorProto

from onnxdrop.engine.program import NO_SUMS, Reducer
from onnxdrop.engine.sessions import compiled
from onnxdrop.errors import ModelError
from onnxdrop.fits.classifier import ClassifierFit
from onnxdrop.fits.detector import DetectorFit
from onnxdrop.fits.fit import Fit, Raw
from onnxdrop.fits.heads import MeanVarianceFit, QuantileFit
from onnxdrop.fits.multilabel import MultilabelFit
from onnxdrop.fits.regressor import RegressorFit
from onnxdrop.graph.flow import Tape
from onnxdrop.schema import Reading
from onnxdrop.signature import Array
from onnxdrop.tasks import task_named
from onnxdrop.tasks.common.estimate import Estimate, Floats, rows_first
from onnxdrop.tasks.common.task import Task

FITS: Final[dict[str | None, type[Fit]]] = {
    fit.calibrator: fit for fit in (ClassifierFit, MultilabelFit, RegressorFit, DetectorFit)
}
HEADS: Final[dict[str | None, type[Fit]]] = {fit.head: fit for fit in (MeanVarianceFit, QuantileFit)}


def fit_for(task: str, output: str, head: str | None = None) -> type[Fit]:
    if (fit := FITS.get(task_named(task).calibrator)) is None:
        raise ModelError(
            f"the task of output {output!r} is {task}, but only classification, multilabel, regression and boxes "
            "can be calibrated or evaluated; segmentation and entities count as the first. If the task is wrong, set "
            "it with --task."
        )
    if head is not None and fit is not RegressorFit:
        raise ModelError(
            f"--head is for a regressor, but the task of output {output!r} is {task}. Give --task regression."
        )
    return fit if head is None else HEADS[head]


def from_estimate(estimate: Estimate, output: str, head: str | None = None) -> Raw:
    fit, fields = fit_for(estimate.task, output, head), rows_first(estimate)
    center, spread = (fields[name] for name in fit.reads)
    check_row_axis(estimate, output)
    if sum(size != 1 for size in center.shape[1:]) > 1 or (fit is ClassifierFit and spread.size != len(center)):
        raise ModelError(
            f"output {output!r} holds {list(center.shape[1:])} values for each row, but this calibration needs one "
            "list of classes or targets a row. By pixel, only classes and values with no --head can be calibrated."
        )
    return fit.read(center.reshape(len(center), -1), spread.reshape(len(center), -1))


def check_row_axis(estimate: Estimate, output: str) -> None:
    if estimate.row_axis is None and len(estimate.samples_used) > 1:
        raise ModelError(f"output {output!r} has no axis that runs over the input rows, so it cannot be calibrated.")


def centers(values: Array, task: Task) -> Floats:
    """What each single pass of [..., columns] predicts, read as the samples are."""
    passes = values.astype(np.float64).reshape(1, -1, values.shape[-1], 1)
    return _reader(task.reading(values.shape[-1]))({"passes": passes})["center"].reshape(values.shape)


@functools.cache
def _reader(reading: Reading) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
    def write(tape: Tape) -> dict[str, str]:
        reducer = Reducer(reading)
        fields = reducer.write_finish(tape, reducer.write_sums(tape, "passes", tape.constant(NO_SUMS, np.float64)))
        return {"center": fields.get("probs", fields["mean"])}

    return compiled(write, {"passes": TensorProto.DOUBLE})
