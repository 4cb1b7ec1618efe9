"""`Calibration.apply` as ONNX nodes, for a model that `mc_export` writes."""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from onnxdrop.calibration.fits import ClassifierFit, RegressorFit
from onnxdrop.calibration.outputs import ONE_LOGIT_FLOOR, PROBABILITY_FLOOR
from onnxdrop.calibration.stored import Record
from onnxdrop.mc.export_statistics import Field, Layout, StatisticsWriter

# Under this, log(1 + x) has lost half its digits, and x itself is closer.
_SMALL = 1e-8


def calibrated_fields(
    record: Record, coverage: float, writer: StatisticsWriter, layout: Layout, fields: Mapping[str, Field]
) -> dict[str, Field]:
    """The fields that a calibration replaces or adds. `writer` computes in float64."""
    fit = record.monte_carlo
    if isinstance(fit, ClassifierFit):
        table = _Table(writer, layout, fields["mean"], 1 if layout.single else record.columns)
        return _classifier(writer, table, fit, coverage, fields)
    return _regressor(writer, _Table(writer, layout, fields["mean"], record.columns), fit, coverage, fields)


class _Table:
    """Between tensors shaped as the output and [rows, columns], as `outputs.as_table` and `like_output`."""

    def __init__(self, writer: StatisticsWriter, layout: Layout, mean: Field, columns: int) -> None:
        self._tape, self._mean, self.columns = writer.tape, mean, columns
        self._order = [layout.row_axis, *(axis for axis in range(len(mean.shape)) if axis != layout.row_axis)]
        self.rows = mean.shape[layout.row_axis]

    def read(self, field: Field) -> str:
        # 0 keeps the number of rows, so that a row of any other length is an error.
        return self._tape.op("Reshape", self._rows_first(field.tensor), self._tape.constant([0, self.columns]))

    def like_output(self, table: str) -> Field:
        op = self._tape.op
        shaped = op("Reshape", table, op("Shape", self._rows_first(self._mean.tensor)))
        if self._order[0]:
            shaped = op("Transpose", shaped, perm=np.argsort(self._order).tolist())
        return Field(shaped, self._mean.shape)

    def _rows_first(self, tensor: str) -> str:
        return self._tape.op("Transpose", tensor, perm=self._order) if self._order[0] else tensor


def _classifier(
    writer: StatisticsWriter, table: _Table, fit: ClassifierFit, coverage: float, fields: Mapping[str, Field]
) -> dict[str, Field]:
    tape, op, number = writer.tape, writer.tape.op, writer.number
    mean, single = table.read(fields["probs"]), table.columns == 1
    if single:
        mean = op("Concat", op("Sub", number(1), mean), mean, axis=1)
    floored = op("Max", mean, number(ONE_LOGIT_FLOOR if single else PROBABILITY_FLOOR))
    scores = _minus_log_softmax(writer, op("Div", op("Log", floored), number(fit.temperature)))
    probs = op("Exp", op("Neg", scores))
    entropy = writer.reduce("ReduceSum", op("Mul", probs, scores), 1)
    sets = op("Less", scores, number(fit.score_limit(coverage)))
    sizes = _count(writer, sets)
    abstain = op("Not", op("Equal", sizes, number(1)))
    return {
        "probs": table.like_output(op("Gather", probs, tape.constant([1]), axis=1) if single else probs),
        "entropy": Field(op("Reshape", entropy, op("Shape", fields["entropy"].tensor)), fields["entropy"].shape),
        "prediction_set": Field(sets, [table.rows, max(table.columns, 2)], flag=True),
        "abstain": Field(abstain, [table.rows], flag=True),
    }


def _minus_log_softmax(writer: StatisticsWriter, logits: str) -> str:
    """Exact for the winning class too, as `outputs.log_softmax` is: a threshold can be as small as 1e-20."""
    op, number = writer.tape.op, writer.number
    gaps = op("Sub", writer.reduce("ReduceMax", logits, 1, keep=True), logits)
    losers = op("Sign", gaps)
    ties = op("Sub", writer.reduce("ReduceSum", op("Sub", number(1), losers), 1, keep=True), number(1))
    others = op("Add", writer.reduce("ReduceSum", op("Mul", op("Exp", op("Neg", gaps)), losers), 1, keep=True), ties)
    log1p = op("Where", op("Less", others, number(_SMALL)), others, op("Log", op("Add", others, number(1))))
    return op("Add", gaps, log1p)


def _regressor(
    writer: StatisticsWriter, table: _Table, fit: RegressorFit, coverage: float, fields: Mapping[str, Field]
) -> dict[str, Field]:
    op, number = writer.tape.op, writer.number
    mean = table.read(fields["mean"])
    std = op("Sqrt", op("Add", op("Mul", table.read(fields["variance"]), number(fit.scale)), number(fit.noise)))
    reach = op("Mul", std, number(fit.conformal.threshold(coverage)))
    usual = _count(writer, op("Less", std, number(fit.std_limits())))
    return {
        "predictive_std": table.like_output(std),
        "lower": table.like_output(op("Sub", mean, reach)),
        "upper": table.like_output(op("Add", mean, reach)),
        "abstain": Field(op("Less", usual, number(table.columns)), [table.rows], flag=True),
    }


def _count(writer: StatisticsWriter, flags: str) -> str:
    return writer.reduce("ReduceSum", writer.tape.op("Cast", flags, to=TensorProto.DOUBLE), 1)
