"""What a model expects as input: the meeting point of readers and samplers."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class InputSpec:
    """One input of a model.

    Attributes:
        shape: a size, a symbol or None for each axis; None itself when the rank is unknown.
        row_axis: the axis that runs over rows, or None for an input that all rows share. It takes any number of
            rows, even where `shape` fixes its size.
        optional: the model holds a default value.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None
    row_axis: int | None
    optional: bool = False

    def describe(self) -> str:
        """Such as `float32 [batch, 3, 224, 224]`."""
        if self.shape is None:
            return f"{self.dtype} of any shape"
        return f"{self.dtype} [{', '.join('?' if size is None else str(size) for size in self.shape)}]"
