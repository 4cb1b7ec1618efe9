"""Numbers that only a run knows, with which Python's and NumPy's arithmetic writes nodes."""

from typing import Any, Final

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from onnx import TensorProto

from onnxdrop.graph.flow import Tape

_OPERATORS: Final[dict[object, str]] = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.negative: "Neg",
    np.absolute: "Abs",
    np.minimum: "Min",
    np.maximum: "Max",
    np.floor: "Floor",
    np.rint: "Round",
    np.sin: "Sin",
    np.less: "Less",
    np.greater: "Greater",
    np.where: "Where",
}


class Number(NDArrayOperatorsMixin):
    """A float64 tensor, or the booleans of a comparison. A single number is shaped [1]."""

    def __init__(self, tape: Tape, name: str) -> None:
        self.tape, self.name = tape, name

    @classmethod
    def of(cls, tape: Tape, value: Any) -> "Number":
        """For a Number, a constant, or the name of a tensor of any type."""
        if isinstance(value, str):
            return cls(tape, tape.op("Cast", value, to=TensorProto.DOUBLE))
        return value if isinstance(value, Number) else cls(tape, tape.constant(np.atleast_1d(value), np.float64))

    def cast(self, to: int = TensorProto.INT64) -> str:
        """An integer type cuts the fraction off."""
        return self.tape.op("Cast", self.name, to=to)

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **_: Any) -> Any:
        if function is np.floor_divide:
            return np.floor(operands[0] / operands[1])
        if function is np.remainder:
            return operands[0] - operands[0] // operands[1] * operands[1]
        return self._node(function, operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, keywords: Any) -> "Number":
        return self._node(function, operands)

    def __floor__(self) -> "Number":
        return self._node(np.floor, [self])

    def __round__(self) -> "Number":
        """As in Python, a half goes to the even side."""
        return self._node(np.rint, [self])

    def __bool__(self) -> bool:
        raise TypeError("only a run knows this value: use np.where, np.minimum or np.maximum.")

    def _node(self, function: object, operands: Any) -> "Number":
        names = (Number.of(self.tape, each).name for each in operands)
        return Number(self.tape, self.tape.op(_OPERATORS[function], *names))
