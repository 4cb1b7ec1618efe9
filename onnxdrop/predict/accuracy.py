"""How far a reduced precision moves the means, beside float32 under the same masks."""

from typing import Final

import numpy as np

from onnxdrop.notices import Notice
from onnxdrop.tasks.common.estimate import Estimate, Floats, rows_first
from onnxdrop.tasks.common.task import Task

CHECKED_ROWS: Final = 4


class Rounding:
    def __init__(self, precision: str) -> None:
        self._precision = precision
        self._squares: dict[str, Floats] = {}

    def add(self, output: str, task: Task, reduced: Estimate, exact: Estimate) -> None:
        wanted, found = rows_first(exact), task.aligned(reduced, exact)["mean"]
        usable = np.isfinite(wanted["mean"])
        if not task.is_reduced:
            # Rounding alone decides whether a rare entry of a list is there.
            usable &= np.isfinite(found)
        moved = np.nan_to_num(found[usable] - wanted["mean"][usable], nan=np.inf)
        squares = np.square(moved).sum(), np.nansum(np.square(wanted["stderr"][usable]))
        self._squares[output] = self._squares.get(output, np.zeros(2)) + squares

    def notices(self) -> list[Notice]:
        return [
            Notice(
                "precision",
                f"in {self._precision}, the means of {name!r} move by {np.sqrt(moved / error):.2g} times their "
                "sampling error. Use --precision exact, or calibrate with this precision.",
            )
            for name, (moved, error) in self._squares.items()
            if moved > error > 0
        ]
