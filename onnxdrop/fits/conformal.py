"""Split-conformal thresholds: order statistics of the scores of held-out rows."""

import math
import sys
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Self

import numpy as np
from msgspec import Meta

from onnxdrop.errors import InputError
from onnxdrop.options.decision import check_coverage
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats

MOST_SCORES = 1000
# Many rows can tie at a limit, as saturated probabilities do. Rounding elsewhere must not push them all past it.
ROUNDING = 1e-6
# The limits hold for what is read from a file.
Count = Annotated[int, Meta(ge=1, le=2**62)]
Amount = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


def rows_needed(coverage: float) -> int:
    """The fewest held-out rows that give a finite threshold."""
    share = _decimal(coverage)
    return math.ceil(share / (1 - share))


def _decimal(coverage: float) -> Fraction:
    # In binary, 0.55 * 100 is a little over 55, and its ceiling is the wrong rank.
    return Fraction(repr(check_coverage(coverage)))


@dataclass(frozen=True)
class Conformal:
    """The scores of `rows` held-out rows, in rising order.

    Past MOST_SCORES rows, only the thresholds for the coverages 0.001, 0.002, ... and the largest score are kept.
    A coverage between two of those gets the higher threshold.

    Attributes:
        places: the number of pixels or tokens that those rows gave. The scores are then always those thresholds.
    """

    rows: Count
    scores: tuple[Finite, ...]
    places: Count | None = None

    def __post_init__(self) -> None:
        if len(self.scores) != (count := MOST_SCORES if self.places else min(self.rows, MOST_SCORES)):
            raise ValueError(f"scores should hold {count} numbers, but holds {len(self.scores)}")
        if list(self.scores) != sorted(self.scores):
            raise ValueError("scores is not in rising order")

    @classmethod
    def fit(cls, scores: Floats, owner: Array | None = None) -> Self:
        """`owner` gives the row of each score, where a row has several."""
        if owner is not None:
            return cls._fit_places(scores, owner)
        ordered = np.sort(scores)
        if len(ordered) > MOST_SCORES:
            ranks = -(-np.arange(1, MOST_SCORES + 1) * (len(ordered) + 1) // MOST_SCORES)
            ordered = ordered[np.minimum(ranks, len(ordered)) - 1]
        return cls(len(scores), tuple(ordered.tolist()))

    @classmethod
    def _fit_places(cls, scores: Floats, owner: Array) -> Self:
        """Conformal risk control, with the share of a row's places that a threshold misses as the row's loss.

        The n rows' covered shares must add up to coverage * (n + 1), as if one more row were missed altogether.
        """
        _, owner, sizes = np.unique(owner, return_inverse=True, return_counts=True)
        order = np.argsort(scores)
        covered = np.cumsum(1 / sizes[owner[order]])
        wanted = np.arange(1, MOST_SCORES + 1) * (len(sizes) + 1) / MOST_SCORES
        ranks = np.minimum(np.searchsorted(covered, wanted * (1 - 1e-10)), len(scores) - 1)
        return cls(len(sizes), tuple(scores[order[ranks]].tolist()), len(scores))

    def threshold(self, coverage: float) -> float:
        """The score that a new, exchangeable row stays at or under with probability `coverage` or more."""
        needed = rows_needed(coverage)
        if self.rows < needed:
            reach = math.floor(self.rows / (self.rows + 1) * 1e4) / 1e4
            raise InputError(
                f"a coverage of {coverage} needs {needed} held-out rows, but the calibration has {self.rows}. "
                f"Ask for {reach} or less, or calibrate on at least {2 * needed} rows."
            )
        steps = self.rows + 1 if self.rows <= MOST_SCORES and not self.places else MOST_SCORES
        return self.scores[math.ceil(_decimal(coverage) * steps) - 1]
