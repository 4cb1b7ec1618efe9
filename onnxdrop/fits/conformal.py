"""Split-conformal thresholds: order statistics of the scores of held-out rows."""

import functools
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
# Each class of pixels or tokens keeps only so many thresholds.
FEW_SCORES = 200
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
        places: the number of pixels or tokens that those rows gave. The scores are then always those thresholds,
            or the ones for 0.005, 0.01, ...
    """

    rows: Count
    scores: tuple[Finite, ...]
    places: Count | None = None

    def __post_init__(self) -> None:
        count = MOST_SCORES if self.places else min(self.rows, MOST_SCORES)
        if len(self.scores) != count and not (self.places and len(self.scores) == FEW_SCORES):
            raise ValueError(f"scores should hold {count} numbers, but holds {len(self.scores)}")
        if list(self.scores) != sorted(self.scores):
            raise ValueError("scores is not in rising order")

    @classmethod
    def fit(
        cls, scores: Floats, owner: Array | None = None, weights: Floats | None = None, steps: int = MOST_SCORES
    ) -> Self:
        """`owner` gives the row of each score, where a row has several, and `weights` how many each stands for.

        `steps` thresholds are then kept.
        """
        if owner is not None:
            return cls._fit_places(scores, owner, np.ones(len(scores)) if weights is None else weights, steps)
        ordered = np.sort(scores)
        if len(ordered) > MOST_SCORES:
            ranks = -(-np.arange(1, MOST_SCORES + 1) * (len(ordered) + 1) // MOST_SCORES)
            ordered = ordered[np.minimum(ranks, len(ordered)) - 1]
        return cls(len(scores), tuple(ordered.tolist()))

    @classmethod
    def _fit_places(cls, scores: Floats, owner: Array, weights: Floats, steps: int) -> Self:
        """Conformal risk control, with the share of a row's places that a threshold misses as the row's loss.

        The n rows' covered shares must add up to coverage * (n + 1), as if one more row were missed altogether.
        """
        owner, order = np.unique(owner, return_inverse=True)[1], np.argsort(scores)
        sizes = np.bincount(owner, weights)
        covered = np.cumsum((weights / sizes[owner])[order])
        wanted = np.arange(1, steps + 1) * (len(sizes) + 1) / steps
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
        return self.scores[math.ceil(_decimal(coverage) * self._steps) - 1]

    def rows_at_scores(self) -> Floats:
        """How many of the rows each of the scores stands for."""
        reached = np.arange(len(self.scores) + 1) * (self.rows + 1) / self._steps
        return np.diff(np.minimum(reached, self.rows))

    @property
    def _steps(self) -> int:
        return self.rows + 1 if self.rows <= MOST_SCORES and not self.places else len(self.scores)


# That of a fit whose thresholds are still to come.
UNSET = Conformal(1, (0.0,))


@dataclass(frozen=True)
class ClassConformal:
    """The scores of each class's own held-out rows, or None for a class that has none."""

    classes: tuple[Conformal | None, ...]

    @classmethod
    def fit(cls, scores: Floats, labels: Array, count: int, owner: Array | None = None) -> Self:
        """`scores` are those of the `labels`, which are among `count` classes."""
        order = np.argsort(labels, kind="stable")
        found: list[Conformal | None] = []
        for own in np.split(order, np.bincount(labels, minlength=count).cumsum()[:-1]):
            rows = None if owner is None else owner[own]
            found.append(Conformal.fit(scores[own], rows, steps=FEW_SCORES) if len(own) else None)
        return cls(tuple(found))

    @property
    def rows(self) -> list[int]:
        return [each.rows if each else 0 for each in self.classes]

    def sharing(self, coverage: float) -> list[int]:
        """The classes with too few rows for a threshold of their own."""
        needed = rows_needed(coverage)
        return [at for at, rows in enumerate(self.rows) if rows < needed]

    def thresholds(self, coverage: float, overall: Conformal) -> Floats:
        """By class. `overall` holds the scores of all classes."""
        if coverage not in self._known:
            sharing = set(self.sharing(coverage))
            shared = _shared([self.classes[at] for at in sharing], coverage, overall)
            self._known[coverage] = np.array(
                [
                    each.threshold(coverage) if each and at not in sharing else shared
                    for at, each in enumerate(self.classes)
                ]
            )
        return self._known[coverage]

    @functools.cached_property
    def _known(self) -> dict[float, Floats]:
        return {}


def _shared(classes: list[Conformal | None], coverage: float, overall: Conformal) -> float:
    """The threshold of these classes' rows together.

    If even those are too few, it covers every one of them, and is no lower than the threshold of all rows.
    """
    present = [each for each in classes if each]
    rows = sum(each.rows for each in present)
    if rows < rows_needed(coverage):
        return max([overall.threshold(coverage), *(each.scores[-1] for each in present)])
    scores = np.concatenate([each.scores for each in present])
    order = np.argsort(scores)
    covered = np.concatenate([each.rows_at_scores() for each in present])[order].cumsum()
    return float(scores[order[min(int(np.searchsorted(covered, coverage * (rows + 1) * (1 - 1e-10))), len(order) - 1)]])
