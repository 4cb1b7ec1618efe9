"""The statistics of `statistics.py`, as ONNX nodes of opset 11 and up."""

from typing import Any, Final

from onnx import TensorProto, helper

from onnxdrop.graph.flow import Tape
from onnxdrop.mc.tasks import LOG_PROBABILITIES, PROBABILITIES, VALUES, Head

_HUGE: Final = 1e30
_TINY: Final = 1e-30


class StatisticsWriter:
    """Writes the nodes for one tensor of samples, shaped [samples, ...], of the type `dtype`."""

    def __init__(self, tape: Tape, opset: int, dtype: int, samples: int) -> None:
        self._tape, self._opset, self._dtype, self._samples = tape, opset, dtype, samples

    def write(self, x: str, head: Head, axis: int | None, single: bool) -> dict[str, tuple[str, bool]]:
        """The tensor of each field, and whether it lacks the class axis.

        `axis` is that of the classes in one sample, and `single` says that it has the size 1.
        """
        op = self._tape.op
        # Around the first sample, equal samples have a variance of exactly 0.
        first = op("Gather", x, self._tape.constant(0))
        moved = op("Sub", x, first)
        offset = self._mean(moved)
        variance = self._scaled(self._reduce("ReduceSumSquare", op("Sub", moved, offset), 0), 1 / (self._samples - 1))
        std = op("Sqrt", variance)
        fields = {
            "mean": (op("Add", first, offset), False),
            "variance": (variance, False),
            "std": (std, False),
            "stderr": (self._scaled(std, self._samples**-0.5), False),
        }
        if head.kind != VALUES:
            independent = head.task == "multilabel" or axis is None or single
            summed = None if head.task == "multilabel" else axis
            each = self._probabilities(x, head.kind, None if independent or axis is None else axis + 1)
            probs = self._mean(each)
            entropy = self._entropy(probs, summed, independent)
            expected = self._mean(self._entropy(each, None if summed is None else summed + 1, independent))
            information = op("Max", op("Sub", entropy, expected), self._number(0))
            fields |= {
                "probs": (probs, False),
                "entropy": (entropy, summed is not None),
                "mutual_information": (information, summed is not None),
            }
        elif head.task == "embedding" and axis is not None:
            fields["angular_spread"] = self._angular_spread(x, axis + 1), True
        return fields

    def _probabilities(self, x: str, kind: str, axis: int | None) -> str:
        op = self._tape.op
        if kind == PROBABILITIES:
            return self._clipped(x, 0, 1)
        if axis is None:
            return self._clipped(op("Exp" if kind == LOG_PROBABILITIES else "Sigmoid", x), 0, 1)
        # Spelled out, because Softmax had another meaning before opset 13.
        x = self._clipped(x, -_HUGE, _HUGE)
        powers = op("Exp", op("Sub", x, self._reduce("ReduceMax", x, axis, keep=True)))
        return op("Div", powers, self._reduce("ReduceSum", powers, axis, keep=True))

    def _entropy(self, probs: str, axis: int | None, independent: bool) -> str:
        op = self._tape.op

        def term(p: str) -> str:
            return op("Mul", p, op("Log", op("Max", p, self._number(_TINY))))

        terms = op("Add", term(probs), term(op("Sub", self._number(1), probs))) if independent else term(probs)
        return op("Abs", terms if axis is None else self._reduce("ReduceSum", terms, axis))

    def _angular_spread(self, x: str, axis: int) -> str:
        """The arccosine of the mean unit vector's length, as the arcsine of the scatter, which is exact near 0."""
        op = self._tape.op
        norm = op("Sqrt", self._reduce("ReduceSumSquare", x, axis, keep=True))
        unit, directed = op("Div", x, op("Max", norm, self._number(_TINY))), op("Sign", norm)
        count = op("Max", self._reduce("ReduceSum", directed, 0), self._number(1))
        centre = op("Div", self._reduce("ReduceSum", unit, 0), count)
        squares = self._reduce("ReduceSumSquare", op("Mul", op("Sub", unit, centre), directed), 0)
        scatter = op("Sqrt", self._reduce("ReduceSum", op("Div", squares, count), axis - 1))
        # onnxruntime has Asin for float32 alone.
        angle = op("Asin", op("Cast", self._clipped(scatter, 0, 1), to=TensorProto.FLOAT))
        return op("Cast", angle, to=self._dtype)

    def _mean(self, x: str) -> str:
        return self._tape.op("Div", self._reduce("ReduceSum", x, 0), self._number(self._samples))

    def _reduce(self, op_type: str, x: str, axis: int, keep: bool = False) -> str:
        if self._opset >= (13 if op_type == "ReduceSum" else 18):
            return self._tape.op(op_type, x, self._tape.constant([axis]), keepdims=int(keep))
        return self._tape.op(op_type, x, axes=[axis], keepdims=int(keep))

    def _clipped(self, x: str, low: float, high: float) -> str:
        return self._tape.op("Min", self._tape.op("Max", x, self._number(low)), self._number(high))

    def _scaled(self, x: str, factor: float) -> str:
        return self._tape.op("Mul", x, self._number(factor))

    def _number(self, value: Any) -> str:
        return self._tape.constant(value, helper.tensor_dtype_to_np_dtype(self._dtype))
