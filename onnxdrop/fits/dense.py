"""Applying a classifier's fit to each pixel or token of an output."""

from collections.abc import Mapping, Sequence
from typing import Final

import numpy as np

from onnxdrop.errors import OptionError
from onnxdrop.fits.fit import Fit, Raw
from onnxdrop.graph.flow import Tape
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Estimate, class_axis_of, rows_first
from onnxdrop.tasks.common.task import PIXELS, ROWS

# A calibration's graph holds some twenty tables of this many doubles.
_CHUNK_VALUES: Final = 1 << 16


def guarantee(over: str, coverage: float) -> str:
    """What a coverage promises, as a sentence."""
    share = f"{100 * coverage:g}%"
    if over == ROWS:
        return f"a new row's set or interval holds the truth with a chance of at least {share}, on average over rows."
    row = "image" if over == PIXELS else "text"
    return (
        f"on average over new {row}s, at least {share} of the labelled {over} of one have the truth in their set. "
        f"One {row} or one class can get less, since the {over} of one {row} are not independent."
    )


def no_risk(over: str) -> OptionError:
    return OptionError(
        f"--risk bounds the error among answered rows, which needs one answer a row, but this model has one for each "
        f"of a row's {over}. Leave it out, and set --coverage."
    )


def classes_last(values: Array, axis: int | None) -> Array:
    return values[..., None] if axis is None else np.moveaxis(values, axis, -1)


def grid_of(estimate: Estimate) -> tuple[int, ...]:
    """The shape of a row's pixels or tokens. It is empty for anything but a classifier."""
    return rows_first(estimate)["entropy"].shape[1:] if estimate.entropy is not None else ()


def apply(fit: Fit, estimate: Estimate, coverage: float) -> dict[str, Array]:
    """The calibrated fields, with the rows first. `prediction_set` has its classes last."""
    axis, probs = class_axis_of(estimate), rows_first(estimate)["probs"]
    moved = classes_last(probs, axis)
    table, step = moved.reshape(-1, moved.shape[-1]), _CHUNK_VALUES // moved.shape[-1] + 1
    found: dict[str, Array] = {}
    for start in range(0, max(len(table), 1), step):
        center = table[start : start + step]
        part = fit.apply(Raw(center, np.zeros((len(center), 1))), coverage)
        for name in ("probs", "entropy", "prediction_set", "abstain"):
            if name not in found:
                found[name] = np.empty((len(table), *part[name].shape[1:]), part[name].dtype)
            found[name][start : start + step] = part[name]
    found = {name: values.reshape(*moved.shape[:-1], *values.shape[1:]) for name, values in found.items()}
    return found | {"probs": found["probs"][..., 0] if axis is None else np.moveaxis(found["probs"], -1, axis)}


def write(
    tape: Tape, fit: Fit, coverage: float, fields: Mapping[str, str], shape: Sequence[int | None], axis: int | None,
    columns: int,
) -> dict[str, str]:  # fmt: skip
    """`apply` for an export. `shape` is that of a row of the output."""
    op, rank = tape.op, len(shape) + 1
    single = axis is None or shape[axis - 1] == 1
    moved = fields["probs"] if axis is None else tape.moveaxis(fields["probs"], rank, axis, rank - 1)
    given = {name: tape.constant(value, np.float64) for name, value in fit.goal(coverage, None).items()}
    found = fit.decide(tape, given | {"center": tape.reshape(moved, -1, 1 if single else columns)}, single)
    grid, probs = op("Shape", fields["entropy"]), op("Reshape", found["probs"], op("Shape", moved))
    return {
        "probs": probs if axis is None else tape.moveaxis(probs, rank, rank - 1, axis),
        "entropy": op("Reshape", found["entropy"], grid),
        "prediction_set": tape.reshape(found["prediction_set"], grid, columns),
        "abstain": op("Reshape", found["abstain"], grid),
    }
