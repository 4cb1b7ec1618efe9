"""What a detector's calibration makes of its objects, live and in an export."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxdrop.errors import InputError
from onnxdrop.fits.detector import DetectorFit
from onnxdrop.fits.fit import run_live
from onnxdrop.graph.flow import Tape
from onnxdrop.tasks.common.estimate import Estimate, Floats, rows_first
from onnxdrop.tasks.detection.detections import Detections, by_row


@dataclass(frozen=True, kw_only=True)
class CalibratedDetections(Detections):
    """Those that the calibration lists. `confidence` and `score` are the chance that each is right.

    Attributes:
        margin: shaped as `mean`. If the object is right, its true box lies within so much of that, at the `coverage`.
    """

    coverage: float
    margin: Floats


def apply(fit: DetectorFit, estimate: Estimate, coverage: float) -> CalibratedDetections:
    if not isinstance(estimate, Detections):
        raise InputError(f"the calibration is for a detector's objects, but the estimate is for {estimate.task}.")
    row, place = np.nonzero(~np.isnan(estimate.score))
    fields = {name: values[row, place] for name, values in rows_first(estimate).items() if values.ndim > 1}
    given = {name: fields[name] for name in ("mean", "score", "probs")}
    given |= {"row": row, "prediction": fields["probs"].argmax(axis=1), "std": np.nan_to_num(fields["std"])}
    found = run_live(_write_chosen, {**given, **fit.parameters(coverage)})
    chosen = found.pop("chosen")
    fields = {name: values[chosen] for name, values in fields.items()} | found
    padded: dict[str, Any] = by_row(fields, row[chosen], len(estimate.score))
    return CalibratedDetections(**vars(estimate) | padded, coverage=coverage)


def write(tape: Tape, fit: DetectorFit, coverage: float, fields: Mapping[str, str]) -> dict[str, str]:
    """`apply` for an export, on fields that run over the objects of all rows."""
    given = {name: tape.op("Cast", fields[name], to=TensorProto.DOUBLE) for name in ("row", "prediction")}
    given |= {name: tape.constant(value, np.float64) for name, value in fit.parameters(coverage).items()}
    found = _write_chosen(tape, {**fields, **given})
    chosen = found.pop("chosen")
    kept = {name: tape.op("Gather", tensor, chosen) for name, tensor in fields.items()}
    return kept | found


def _write_chosen(tape: Tape, given: Mapping[str, str]) -> dict[str, str]:
    """The places of the listed objects, with each row's likeliest first, and their calibrated fields."""
    op = tape.op
    start, end = (op("Gather", given["mean"], tape.constant(columns), axis=1) for columns in ([0, 1], [2, 3]))
    found = DetectorFit.write(tape, {**given, "size": op("Sub", end, start), "label": given["prediction"]}, False)
    listed = tape.reshape(op("NonZero", found["is_listed"]), -1)
    rank = op("Sub", found["confidence"], op("Mul", given["row"], tape.constant(2, np.float64)))
    order = tape.name("order")
    tape.op("TopK", op("Gather", rank, listed), op("Shape", listed))
    tape.nodes[-1].output.append(order)
    chosen = op("Gather", listed, order)
    probs = op("Mul", given["probs"], tape.reshape(op("Div", found["confidence"], given["score"]), -1, 1))
    calibrated = {"score": found["confidence"], "margin": found["margin"], "probs": probs}
    return {"chosen": chosen} | {name: op("Gather", tensor, chosen) for name, tensor in calibrated.items()}
