"""Runs one operator on a device, and holds what comes back against what should."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .device import Device, Node

_FENCE_BYTES = 256
_FENCE = 0xA5


class MismatchError(Exception):
    """The device gave a wrong result."""


@dataclass(frozen=True)
class Case:
    node: Node
    inputs: Sequence[NDArray[Any]]
    expected: Sequence[NDArray[Any]]
    # How many elements past an aligned address the inputs and the outputs start.
    offsets: tuple[int, int] = (0, 0)
    # Relative to the largest expected value. 0 asks for equal bits.
    tolerance: float = 0.0

    def __str__(self) -> str:
        inputs = ", ".join(f"{array.dtype}{list(array.shape)}" for array in self.inputs)
        return f"{self.node.op_type}({inputs}) {dict(self.node.attributes)} at offsets {self.offsets}"

    def check(self, device: Device) -> None:
        inputs = [device.upload(array, self.offsets[0]) for array in self.inputs]
        starts = [_FENCE_BYTES + self.offsets[1] * array.itemsize for array in self.expected]
        fenced = [
            (array, start, device.send(np.full(start + array.nbytes + _FENCE_BYTES, _FENCE, np.uint8)))
            for array, start in zip(self.expected, starts, strict=True)
        ]
        device.bind(self.node, inputs, [memory.view(a.dtype, a.shape, start) for a, start, memory in fenced])()
        for expected, start, memory in fenced:
            before, data, after = np.split(device.fetch(memory), [start, start + expected.nbytes])
            if (before != _FENCE).any() or (after != _FENCE).any():
                raise MismatchError("it wrote outside its output")
            require_equal(data.view(expected.dtype).reshape(expected.shape), expected, self.tolerance)


def require_equal(actual: NDArray[Any], expected: NDArray[Any], tolerance: float = 0.0) -> None:
    """Any NaN equals any other: a GPU does not carry their payloads through."""
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    bits = f"u{expected.itemsize}"
    with np.errstate(invalid="ignore"):
        same = (actual.view(bits) == expected.view(bits)) | (np.isnan(actual) & np.isnan(expected))
        if tolerance:
            wide = expected.astype(np.float64)
            largest = np.abs(wide[np.isfinite(wide)]).max(initial=0)
            same |= np.abs(actual.astype(np.float64) - wide) <= tolerance * largest
    if not same.all():
        first = int(same.argmin())
        raise MismatchError(
            f"{np.count_nonzero(~same)} of {same.size} elements differ; "
            f"element {first} is {actual[first]}, not {expected[first]}"
        )
