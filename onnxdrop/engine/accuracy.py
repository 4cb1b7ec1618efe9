"""A reduced precision checks itself: on the first rows, against float32 under the same masks."""

from collections.abc import Mapping
from typing import Final

import numpy as np

from onnxdrop.engine.detecting import beside
from onnxdrop.engine.estimate import Detections, Estimate, Floats, rows_first

CHECKED_ROWS: Final = 4


class Drift:
    """How far the means have moved, over the different rows that were checked so far."""

    def __init__(self, precision: str) -> None:
        self._precision = precision
        self.seen: set[int] = set()
        self._squares: dict[str, Floats] = {}

    def add(self, reduced: Mapping[str, Estimate], exact: Mapping[str, Estimate]) -> None:
        """`reduced` may hold further rows."""
        for name, estimate in exact.items():
            wanted = rows_first(estimate)
            found, usable = beside(reduced[name], estimate)["mean"], np.isfinite(wanted["mean"])
            if isinstance(estimate, Detections):
                # Rounding alone decides whether a rare object passes the least score.
                usable &= np.isfinite(found)
            moved = np.nan_to_num(found[usable] - wanted["mean"][usable], nan=np.inf)
            self._squares.setdefault(name, np.zeros(2))[:] += (
                np.square(moved).sum(),
                np.nansum(np.square(wanted["stderr"][usable])),
            )

    def notices(self) -> list[str]:
        return [
            f"in {self._precision}, the means of {name!r} move by {np.sqrt(moved / error):.2g} times their sampling "
            "error, on the first rows. Use --precision exact, or calibrate with this precision."
            for name, (moved, error) in self._squares.items()
            if moved > error > 0
        ]
