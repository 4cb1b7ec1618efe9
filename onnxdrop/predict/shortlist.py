"""Keeping a few rows of a stream to show: the first, or the most uncertain."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxdrop.cells import listing
from onnxdrop.errors import OptionError
from onnxdrop.predict.block import column
from onnxdrop.signature import Array
from onnxdrop.writers.text import records

# What ranks rows unless the user chooses: the first of these that the first output has.
_UNCERTAINTIES = (
    *("entropy", "mean_entropy", "angular_spread", "mean_angular_spread"),
    *("predictive_std", "mean_predictive_std", "std", "mean_std"),
)


@dataclass(frozen=True)
class _Entry:
    score: tuple[bool, float]
    row: int
    record: dict[str, Any]

    def __lt__(self, other: "_Entry") -> bool:
        return (self.score, -self.row) < (other.score, -other.row)


class Shortlist:
    """The `size` rows with the highest score, and of equal ones the earliest. Unranked, all scores are equal.

    Rows that were not sampled rank after all others, and skipped rows after those.

    Attributes:
        column: the one that ranks the rows, once any have been added.
    """

    def __init__(self, size: int, outputs: list[str], *, ranked: bool, by: str | None = None) -> None:
        self.column: str | None = None
        self._size = size
        self._ranked = ranked
        wanted = [by] if by else _UNCERTAINTIES
        self._candidates = [*([by] if by else []), *(column(output, name) for output in outputs for name in wanted)]
        self._used = column(outputs[0], "samples_used")
        self._heap: list[_Entry] = []

    @property
    def is_complete(self) -> bool:
        """No later row can enter."""
        return not self._ranked and len(self._heap) >= self._size

    def add(self, scores: Mapping[str, Array], shown: Mapping[str, Array]) -> Array:
        """The positions of the rows that enter. `scores` has the column that ranks them, and `shown` those kept."""
        rows = shown["row"]
        values = self._scores(scores) if self._ranked else np.zeros(len(rows))
        sampled = scores[self._used] > 0
        sampled |= not self._ranked
        values = np.where(scores["error"] != "", -np.inf, values) if self._ranked else values
        best = np.lexsort((-values, ~sampled))[: self._size]
        if len(self._heap) == self._size and self._heap:
            best = best[[(sampled[at], values[at]) > self._heap[0].score for at in best]]
        if not len(best):
            return best
        for at, record in zip(best, records({name: each[best] for name, each in shown.items()}), strict=True):
            push = heapq.heappush if len(self._heap) < self._size else heapq.heappushpop
            push(self._heap, _Entry((sampled[at], values[at]), rows[at], record))
        return best

    def rows(self) -> list[dict[str, Any]]:
        return [entry.record for entry in sorted(self._heap, reverse=True)]

    def _scores(self, columns: Mapping[str, Array]) -> Array:
        numeric = [name for name, values in columns.items() if values.dtype.kind in "fiub"]
        self.column = self.column or next((name for name in self._candidates if name in numeric), None)
        if self.column is None:
            raise OptionError(f"--top-by must be one of {listing(numeric[1:], 12)}, but is {self._candidates[0]!r}.")
        values = columns[self.column].astype(np.float64)
        # A low confidence is the uncertain end, and a row of NaN needs a look most of all.
        return np.nan_to_num(-values if self.column.endswith(("confidence", "probability")) else values, nan=np.inf)
