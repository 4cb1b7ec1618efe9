"""Numbers that follow from a model's constants and scalar inputs, such as a rate or a training flag that is fed.

They are worked out for four trial settings of those inputs: two values of each number, with the flags on and off.
"""

from functools import cached_property
from typing import Final

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from onnxdrop.graph.constants import Constants
from onnxdrop.graph.types import Types
from onnxdrop.graph.view import Value, View

Numbers = NDArray[np.float64]

FLAGS: Final = np.array([True, True, False, False])
_RATES: Final = np.array([0.3, 0.6, 0.3, 0.6])
# Each hands on the numbers of its first input.
_SPREADING: Final = ("CastLike", "Expand", "Identity", "Reshape", "Tile", "Transpose")
_MOST_STEPS: Final = 16


class Trials:
    def __init__(self, view: View, constants: Constants, types: Types) -> None:
        self._view, self.constants, self.types = view, constants, types

    def fill(self, value: Value | None) -> Numbers | None:
        """The one number that fills a tensor in each trial."""
        for _ in range(_MOST_STEPS):
            if value is None:
                break
            if (number := self.constants.fill(value)) is not None:
                return np.full(len(FLAGS), number)
            node = value.producer
            if node is None or not node.is_standard(*_SPREADING):
                numbers = [each.number(value) for each in self._settings]
                return np.array(numbers) if numbers and None not in numbers else None
            value = node.input(0)
        return None

    @cached_property
    def _settings(self) -> list[Constants]:
        settings: list[dict[Value, NDArray[np.generic]]] = [{} for _ in FLAGS]
        for value in self._view.main.inputs:
            element, shape = self.types.element(value), self.types.shape(value) or []
            if element and shape in ([], [1]):
                dtype = helper.tensor_dtype_to_np_dtype(element)
                # Two inputs differ, so that a cut at one is not taken to match a scale by the other.
                numbers = _RATES * 0.9 ** len(settings[0]) if dtype.kind == "f" else FLAGS
                for setting, number in zip(settings, numbers, strict=True):
                    setting[value] = np.full([1] * len(shape), number, dtype)
        return [self.constants.assuming(each) for each in settings if each]
