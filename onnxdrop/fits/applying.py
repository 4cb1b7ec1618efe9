"""What a calibration makes of an estimate, live and in an export."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxdrop.engine.export import Amendment
from onnxdrop.engine.program import Output
from onnxdrop.errors import InputError
from onnxdrop.fits import dense, listed
from onnxdrop.fits.detector import DetectorFit
from onnxdrop.fits.fit import Fit
from onnxdrop.fits.stored import Record
from onnxdrop.fits.tables import check_row_axis, fit_for, from_estimate
from onnxdrop.graph.flow import Tape
from onnxdrop.signature import Array
from onnxdrop.tasks import task_named
from onnxdrop.tasks.common.choosing import plainest_task
from onnxdrop.tasks.common.estimate import BY_ROW, Estimate, Floats, class_axis_of, placed, rows_first
from onnxdrop.tasks.common.task import PIXELS, VALUES

# The sampled field whose shape each calibrated one has.
_LIKE = dict.fromkeys(("probs", "predictive_std", "lower", "upper"), "mean") | dict.fromkeys(
    ("entropy", "prediction", "confidence"), "entropy"
)


@dataclass(frozen=True, kw_only=True)
class CalibratedEstimate(Estimate):
    """An estimate whose `probs` and `entropy` are calibrated. Its other inherited fields stay as they were sampled.

    Attributes:
        coverage: the share of rows whose set or interval should hold the truth. For pixels or tokens, it is the share
            of a row's, on average over rows.
        prediction_set: for classifiers, bool [rows, classes]; [rows, 2] for a one-logit head. It holds the
            prediction. For pixels or tokens it is [rows, *grid, classes], and `abstain` is [rows, *grid].
        predictive_std: for regressors, the calibrated standard deviation of the truth around `mean`.
        lower: with `upper`, the conformal interval, shaped as `mean`. It holds for all of a row's targets at once.
        abstain: bool [rows]. The row is novel, its set holds more than the prediction, or its interval is unusually
            wide. With a `risk`: the row is novel, or too doubtful for that risk.
        novelty: [rows], how unlike the calibration's rows each is. `novel` says whether that is unusual. Both are None
            without novelty, and for an estimate of any sampler but the calibration's own.
    """

    coverage: float
    prediction_set: NDArray[np.bool_] | None = None
    predictive_std: Floats | None = None
    lower: Floats | None = None
    upper: Floats | None = None
    abstain: NDArray[np.bool_]
    risk: float | None = None
    novelty: Floats | None = None
    novel: NDArray[np.bool_] | None = None


@dataclass(frozen=True, kw_only=True)
class DecidedEstimate(CalibratedEstimate):
    """One whose calibration gives the answers too, since under a recall they are not always the likeliest."""

    prediction: NDArray[Any] | None = None
    confidence: Floats | None = None

    def fields(self) -> dict[str, NDArray[Any]]:
        answers = {"prediction": self.prediction, "confidence": self.confidence}
        return super().fields() | {name: values for name, values in answers.items() if values is not None}


Calibrated = CalibratedEstimate | listed.CalibratedDetections


def check_model(record: Record[Fit], model_hash: str) -> None:
    if model_hash != record.model_hash:
        raise InputError(
            f"the calibration was made for another model: it expects the hash {record.model_hash[:16]}, "
            f"but this model has {model_hash[:16]}. Run `onnxdrop calibrate` on this model."
        )


def check_goal(record: Record[Fit], coverage: float, risk: float | None) -> None:
    """Refuse a coverage or a risk that the held-out rows cannot support."""
    record.monte_carlo.conformal.threshold(coverage)
    if risk is None:
        return
    if record.over:
        raise dense.no_risk(record.over)
    if (table := record.monte_carlo.risk) is None:
        flag = " with --max-error" * (record.monte_carlo.calibrator == VALUES)
        raise InputError(f"the calibration holds nothing to bound a risk with. Run `onnxdrop calibrate`{flag} again.")
    table.check(risk)


def apply(record: Record[Fit], estimate: Estimate, coverage: float, risk: float | None) -> Calibrated:
    """For a goal that `check_goal` has passed."""
    fit, novelty = record.monte_carlo, record.novelty
    if isinstance(fit, DetectorFit):
        _check_samples(record, estimate)
        return listed.apply(fit, estimate, coverage)
    if record.over:
        axis = record.target_axis or class_axis_of(estimate)
        _check_places(record, estimate, axis)
        _check_samples(record, estimate)
        return _calibrated(estimate, dense.apply(fit, estimate, coverage, axis), coverage, None)
    raw = from_estimate(estimate, record.output, record.head)
    columns = task_named(estimate.task).class_count(raw.center.shape[1]) or raw.center.shape[1]
    if (fit_for(estimate.task, record.output).calibrator, columns) != (fit.calibrator, record.columns):
        raise InputError(
            f"the calibration is for {plainest_task(fit.calibrator)} with {record.columns} values a row, but the "
            f"estimate is for {estimate.task} with {columns}. Give the estimate of output {record.output!r}."
        )
    _check_samples(record, estimate)
    measured = novelty.measure(estimate.taps) if novelty and estimate.taps else {}
    if novelty and risk and not measured:
        raise InputError(
            "under a risk, novel rows abstain, but this estimate does not carry the features that tell. "
            "Sample with `calibration.monte_carlo(model)`."
        )
    shapes = {name: values.shape for name, values in rows_first(estimate).items()}
    if fit.head:
        shapes["mean"] = (shapes["mean"][0], *_resized(shapes["mean"][1:]))
    found = {
        name: table if name in BY_ROW else table.reshape(shapes[_LIKE[name]])
        for name, table in (fit.apply(raw, coverage, risk, measured.get("novel")) | measured).items()
        if name in (*_LIKE, *BY_ROW)
    }
    return _calibrated(estimate, found, coverage, risk)


def amendment(record: Record[Fit], coverage: float, risk: float | None) -> Amendment:
    """`apply`, for an export."""
    fit, novelty = record.monte_carlo, record.novelty

    def amend(tape: Tape, fields: Mapping[str, str], taps: Sequence[str], output: Output) -> dict[str, str]:
        shape = output.place.shape
        if isinstance(fit, DetectorFit):
            return listed.write(tape, fit, coverage, fields)
        if record.over:
            return dense.write(tape, fit, coverage, fields, shape, record.target_axis or output.axis, record.columns)
        single, columns = set(shape) <= {1}, math.prod(filter(None, shape)) if fit.head else record.columns
        # 0 keeps the number of rows, so that a row of any other length is an error.
        center = tape.reshape(fields[fit.reads[0]], 0, 1 if single else columns)
        spread = tape.reshape(fields[fit.reads[1]], 0, -1)
        given = fit.write_read(tape, {"center": center, "spread": spread}, columns)
        given |= {name: tape.constant(value, np.float64) for name, value in fit.goal(coverage, risk).items()}
        measured = novelty.write(tape, taps) if novelty else {}
        given |= {"novel": measured["novel"]} if measured and fit.heeds_novelty(risk) else {}
        found = {name: table for name, table in fit.decide(tape, given, single).items() if name in (*_LIKE, *BY_ROW)}
        for name in filter(_LIKE.__contains__, found):
            like = tape.op("Shape", fields[_LIKE[name]])
            found[name] = (
                tape.reshape(found[name], 0, *_resized(shape)) if fit.head else tape.op("Reshape", found[name], like)
            )
        return found | measured

    def places(output: Output) -> int:
        return len(output.place.shape) - bool(record.target_axis or output.axis) if record.over else 0

    return Amendment(amend, fit.resized, places)


def _check_places(record: Record[Fit], estimate: Estimate, axis: int | None) -> None:
    task, shape, calibrator = (
        task_named(estimate.task),
        rows_first(estimate)["mean"].shape,
        record.monte_carlo.calibrator,
    )
    rank, size = len(shape) - 1 - bool(axis), math.prod(shape[axis:][:1]) if axis else 1
    is_alike = task.calibrator == calibrator and (task.class_count(size) or size) == record.columns
    if not is_alike or min(rank, 2) != 1 + (record.over == PIXELS):
        raise InputError(
            f"the calibration is for {record.over} of {record.columns} {calibrator}, but the estimate is for "
            f"{estimate.task}, with the shape {list(estimate.mean.shape)}. Give the estimate of output "
            f"{record.output!r}."
        )
    check_row_axis(estimate, record.output)


def _check_samples(record: Record[Fit], estimate: Estimate) -> None:
    """The number of samples is the one setting that an estimate shows."""
    fixed, used = record.sampling, estimate.samples_used
    samples = fixed["samples"]
    if fixed.get("sure") is not None:
        used = used[used != 0]
    for count in used[used != samples if fixed.get("tolerance") is None else used > samples][:1]:
        raise InputError(
            f"the calibration holds for {samples} samples, but the estimate has a row of {count}. "
            "Sample with `calibration.monte_carlo(model)`, which has the calibrated settings."
        )


def _calibrated(
    estimate: Estimate, found: Mapping[str, Array], coverage: float, risk: float | None
) -> CalibratedEstimate:
    """The fields in `found` have their rows first."""
    fields: dict[str, Any] = {**vars(estimate), "probs_stderr": None, "coverage": coverage, "risk": risk, **found}
    return placed((DecidedEstimate if "prediction" in found else CalibratedEstimate)(**fields), found)


def _resized(shape: Sequence[int | None]) -> list[int]:
    """A row's shape, for another number of values."""
    return [1 if size == 1 else -1 for size in shape]
