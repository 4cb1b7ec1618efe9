"""The statistics of `statistics.py`, as ONNX nodes of opset 11 and up."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from onnx import TensorProto, helper

from onnxdrop.graph.flow import Tape
from onnxdrop.mc.tasks import LOG_PROBABILITIES, PROBABILITIES, VALUES, Head

_HUGE: Final = 1e30
_TINY: Final = 1e-30
# A logit whose exponential float32 still holds.
_SUREST: Final = 80


class Layout(NamedTuple):
    """One sample of an output.

    Attributes:
        single: it has one score a row, where a classifier would have its classes.
        squeezed: the model leaves out the row axis for a single row. `shape` has it all the same.
    """

    shape: Sequence[int | str | None]
    row_axis: int
    class_axis: int | None
    single: bool
    squeezed: bool


class Field(NamedTuple):
    """A tensor that becomes an output of the model. A flag is boolean."""

    tensor: str
    shape: Sequence[int | str | None]
    flag: bool = False


class StatisticsWriter:
    """Writes the nodes for one tensor of samples, shaped [samples, ...], of the type `dtype`."""

    def __init__(self, tape: Tape, opset: int, dtype: int, samples: int) -> None:
        self.tape, self._opset, self._dtype, self._samples = tape, opset, dtype, samples

    def write(self, x: str, head: Head, layout: Layout) -> dict[str, Field]:
        op, whole, axis = self.tape.op, layout.shape, layout.class_axis
        classless = [size for at, size in enumerate(whole) if at != axis]
        # Around the first sample, equal samples have a variance of exactly 0.
        first = op("Gather", x, self.tape.constant(0))
        moved = op("Sub", x, first)
        offset = self._mean(moved)
        variance = self._scaled(self.reduce("ReduceSumSquare", op("Sub", moved, offset), 0), 1 / (self._samples - 1))
        std = op("Sqrt", variance)
        fields = {
            "mean": Field(op("Add", first, offset), whole),
            "variance": Field(variance, whole),
            "std": Field(std, whole),
            "stderr": Field(self._scaled(std, self._samples**-0.5), whole),
        }
        if head.kind != VALUES:
            independent = head.task == "multilabel" or layout.single
            summed = None if head.task == "multilabel" else axis
            each = self._probabilities(x, head.kind, None if independent or axis is None else axis + 1)
            probs = self._mean(each)
            entropy = self._entropy(probs, summed, independent)
            expected = self._mean(self._entropy(each, None if summed is None else summed + 1, independent))
            information = op("Max", op("Sub", entropy, expected), self.number(0))
            fields |= {
                "probs": Field(probs, whole),
                "entropy": Field(entropy, whole if summed is None else classless),
                "mutual_information": Field(information, whole if summed is None else classless),
            }
        elif head.task == "embedding" and axis is not None:
            fields["angular_spread"] = Field(self._angular_spread(x, axis + 1), classless)
        return fields

    def _probabilities(self, x: str, kind: str, axis: int | None) -> str:
        op = self.tape.op
        if kind == PROBABILITIES:
            return self._clipped(x, 0, 1)
        if axis is None and kind == LOG_PROBABILITIES:
            return self._clipped(op("Exp", x), 0, 1)
        if axis is None:
            # Spelled out, because onnxruntime's Sigmoid rounds small probabilities to 0.
            odds_against = op("Exp", self._clipped(op("Neg", x), -_SUREST, _SUREST))
            return op("Div", self.number(1), op("Add", self.number(1), odds_against))
        # Spelled out, because Softmax had another meaning before opset 13.
        x = self._clipped(x, -_HUGE, _HUGE)
        powers = op("Exp", op("Sub", x, self.reduce("ReduceMax", x, axis, keep=True)))
        return op("Div", powers, self.reduce("ReduceSum", powers, axis, keep=True))

    def _entropy(self, probs: str, axis: int | None, independent: bool) -> str:
        op = self.tape.op

        def term(p: str) -> str:
            return op("Mul", p, op("Log", op("Max", p, self.number(_TINY))))

        terms = op("Add", term(probs), term(op("Sub", self.number(1), probs))) if independent else term(probs)
        return op("Abs", terms if axis is None else self.reduce("ReduceSum", terms, axis))

    def _angular_spread(self, x: str, axis: int) -> str:
        """The arccosine of the mean unit vector's length, as the arcsine of the scatter, which is exact near 0."""
        op = self.tape.op
        norm = op("Sqrt", self.reduce("ReduceSumSquare", x, axis, keep=True))
        unit, directed = op("Div", x, op("Max", norm, self.number(_TINY))), op("Sign", norm)
        count = op("Max", self.reduce("ReduceSum", directed, 0), self.number(1))
        centre = op("Div", self.reduce("ReduceSum", unit, 0), count)
        squares = self.reduce("ReduceSumSquare", op("Mul", op("Sub", unit, centre), directed), 0)
        scatter = op("Sqrt", self.reduce("ReduceSum", op("Div", squares, count), axis - 1))
        # onnxruntime has Asin for float32 alone.
        angle = op("Asin", op("Cast", self._clipped(scatter, 0, 1), to=TensorProto.FLOAT))
        return op("Cast", angle, to=self._dtype)

    def _mean(self, x: str) -> str:
        return self.tape.op("Div", self.reduce("ReduceSum", x, 0), self.number(self._samples))

    def reduce(self, op_type: str, x: str, axis: int, keep: bool = False) -> str:
        if self._opset >= (13 if op_type == "ReduceSum" else 18):
            return self.tape.op(op_type, x, self.tape.constant([axis]), keepdims=int(keep))
        return self.tape.op(op_type, x, axes=[axis], keepdims=int(keep))

    def _clipped(self, x: str, low: float, high: float) -> str:
        return self.tape.op("Min", self.tape.op("Max", x, self.number(low)), self.number(high))

    def _scaled(self, x: str, factor: float) -> str:
        return self.tape.op("Mul", x, self.number(factor))

    def number(self, value: Any) -> str:
        return self.tape.constant(value, helper.tensor_dtype_to_np_dtype(self._dtype))
