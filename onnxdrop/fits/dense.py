"""Applying a fit to each pixel or token of an output."""

from collections.abc import Mapping, Sequence
from typing import Final

import numpy as np

from onnxdrop.errors import OptionError
from onnxdrop.fits.fit import Fit, Raw
from onnxdrop.graph.flow import Tape
from onnxdrop.signature import Array
from onnxdrop.tasks import task_named
from onnxdrop.tasks.common.estimate import Estimate, class_axis_of, rows_first
from onnxdrop.tasks.common.task import CLASSES, VALUES

# A calibration's graph holds some twenty tables of this many doubles.
_CHUNK_VALUES: Final = 1 << 16
# The calibrated fields that are shaped as the output, and those that have one value for each pixel or token.
_BY_COLUMN: Final = ("probs", "predictive_std", "lower", "upper")
_BY_PLACE: Final = ("entropy", "prediction", "confidence", "abstain")
# A longer axis of a map of values is one of space.
_MOST_TARGETS: Final = 4


def no_risk(over: str) -> OptionError:
    return OptionError(
        f"--risk bounds the error among answered rows, which needs one answer a row, but this model has one for each "
        f"of a row's {over}. Leave it out, and set --coverage."
    )


def classes_last(values: Array, axis: int | None) -> Array:
    return values[..., None] if axis is None else np.moveaxis(values, axis, -1)


def column_axis(estimate: Estimate) -> int | None:
    """With the rows first: the axis of the classes, or that of the channels of a map of values."""
    if task_named(estimate.task).calibrator != VALUES:
        return class_axis_of(estimate)
    return target_axis(rows_first(estimate)["mean"].shape)


def target_axis(shape: tuple[int, ...]) -> int | None:
    """For maps of values with the rows first: a short axis at either end of a row."""
    short = (axis for axis in (1, len(shape) - 1) if len(shape) > 3 and shape[axis] <= _MOST_TARGETS)
    return min(short, key=shape.__getitem__, default=None)


def grid_of(estimate: Estimate) -> tuple[int, ...]:
    """The shape of a row's pixels or tokens. It is empty for a list of labels or of values."""
    shape, calibrator = rows_first(estimate)["mean"].shape, task_named(estimate.task).calibrator
    is_map = calibrator == VALUES and sum(size != 1 for size in shape[1:]) > 1
    without = (0, column_axis(estimate))
    return (
        tuple(size for axis, size in enumerate(shape) if axis not in without) if is_map or calibrator == CLASSES else ()
    )


def apply(fit: Fit, estimate: Estimate, coverage: float, axis: int | None) -> dict[str, Array]:
    """The calibrated fields, with the rows first. `prediction_set` has its classes last."""
    fields = rows_first(estimate)
    moved = classes_last(fields[fit.reads[0]], axis)
    center, step = moved.reshape(-1, moved.shape[-1]), _CHUNK_VALUES // moved.shape[-1] + 1
    spread = classes_last(fields[fit.reads[1]], axis).reshape(center.shape) if fit.calibrator == VALUES else center
    found: dict[str, Array] = {}
    for start in range(0, max(len(center), 1), step):
        part = fit.apply(Raw(center[start : start + step], spread[start : start + step]), coverage)
        for name in filter(part.__contains__, (*_BY_COLUMN, *_BY_PLACE, "prediction_set")):
            if name not in found:
                found[name] = np.empty((len(center), *part[name].shape[1:]), part[name].dtype)
            found[name][start : start + step] = part[name]
    found = {name: values.reshape(*moved.shape[:-1], *values.shape[1:]) for name, values in found.items()}
    for name in filter(found.__contains__, _BY_COLUMN):
        found[name] = found[name][..., 0] if axis is None else np.moveaxis(found[name], -1, axis)
    return found


def write(
    tape: Tape, fit: Fit, coverage: float, fields: Mapping[str, str], shape: Sequence[int | None], axis: int | None,
    columns: int,
) -> dict[str, str]:  # fmt: skip
    """`apply` for an export. `shape` is that of a row of the output."""
    op, rank = tape.op, len(shape) + 1
    single = axis is None or shape[axis - 1] == 1
    read = dict(zip(("center", "spread"), fit.reads if fit.calibrator == VALUES else fit.reads[:1], strict=False))
    moved = {name: tape.moveaxis(fields[field], rank, axis or rank - 1, rank - 1) for name, field in read.items()}
    given = {name: tape.constant(value, np.float64) for name, value in fit.goal(coverage, None).items()}
    given |= {name: tape.reshape(tensor, -1, 1 if single else columns) for name, tensor in moved.items()}
    found, whole = fit.decide(tape, given, single), op("Shape", moved["center"])
    grid = op("Gather", whole, tape.constant(np.arange(rank - (axis is not None))))
    written: dict[str, str] = {
        name: tape.moveaxis(op("Reshape", found[name], whole), rank, rank - 1, axis or rank - 1)
        for name in _BY_COLUMN
        if name in found
    }
    if "prediction_set" in found:
        written["prediction_set"] = tape.reshape(found["prediction_set"], grid, columns)
    return written | {name: op("Reshape", found[name], grid) for name in _BY_PLACE if name in found}
