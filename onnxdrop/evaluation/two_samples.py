"""Tests of whether two samples come from one source. No p-value here is lower than it should be, at any size."""

import functools
import math
from typing import Final

import numpy as np

from onnxdrop.signature import Array

# Values this close count as equal, since rows that tie on one machine may differ in their rounding on another.
SLACK: Final = 1e-4
# Values far from 0, such as years, can all be that close. Their slack is a share of their range, and a few roundings.
_SLACK_OF_RANGE, _ROUNDING = 1e-3, 1e-6
# Shuffling stops once so many shuffles differ as much as the samples do.
_ENOUGH_HITS: Final = 20
_FEWEST_SHUFFLES, _MOST_SHUFFLES, _SHUFFLES_AT_ONCE = 10_000, 200_000, 500


def smirnov(one: Array, other: Array, *, rise: bool = False) -> float:
    """A bound on the p-value of the two-sample Kolmogorov-Smirnov test. With `rise`, only a higher `other` counts."""
    one, other = np.sort(one).astype(np.float64), np.sort(other).astype(np.float64)
    extent = np.ptp(np.quantile(one, [0.05, 0.95]))

    def lead(first: Array, second: Array) -> float:
        slack = np.minimum(SLACK * np.abs(first), _SLACK_OF_RANGE * extent + _ROUNDING * np.abs(first))
        reached = np.searchsorted(second, first + slack, "right") / len(second)
        return float((np.arange(1, len(first) + 1) / len(first) - reached).max())

    return _of_gap(max(lead(one, other), 0 if rise else lead(other, one), 0), len(one), len(other))


def fisher(old: int, old_rows: int, new: int, new_rows: int) -> float:
    """The chance that so few of all the flagged rows, or fewer, would be among the old ones."""
    first, chances = _hypergeometric(old + new, old_rows, new_rows)
    return min(1.0, float(chances[: old - first + 1].sum()))


def any_share(old: Array, old_rows: int, new: Array, new_rows: int) -> float:
    """Whether any of these counts rose or fell, by Fisher's test of each and Bonferroni's correction."""
    tails = []
    for before, now in zip(old.tolist(), new.tolist(), strict=True):
        if before or now:
            first, chances = _hypergeometric(before + now, old_rows, new_rows)
            tails += [chances[: before - first + 1].sum(), chances[before - first :].sum()]
    return min(1.0, float(len(tails) * min(tails))) if tails else 1.0


def mix(old: Array, new: Array, level: float) -> float:
    """Whether the rows fall into the categories alike, by Pearson's statistic among shuffles of the rows.

    The chi-squared law would not hold for rare categories. There are enough shuffles for a p-value under `level`.
    """
    both, rows = (old + new)[old + new > 0], int(old.sum())
    expected = both * rows / both.sum()

    def statistic(counts: Array) -> Array:
        return np.asarray((np.square(counts - expected) / expected).sum(axis=-1))

    observed, generator = statistic(old[old + new > 0]) * (1 - 1e-9), np.random.default_rng(0)
    most, hits = min(max(_FEWEST_SHUFFLES, math.ceil(2 / level)), _MOST_SHUFFLES), 0
    for done in range(0, most, _SHUFFLES_AT_ONCE):
        drawn = generator.multivariate_hypergeometric(both, rows, min(_SHUFFLES_AT_ONCE, most - done))
        found = np.flatnonzero(statistic(drawn) >= observed)
        if hits + len(found) >= _ENOUGH_HITS:
            # Besag and Clifford's sequential p-value.
            return _ENOUGH_HITS / (done + int(found[_ENOUGH_HITS - hits - 1]) + 1)
        hits += len(found)
    return (hits + 1) / (most + 1)


def binned(old: Array, new: Array) -> float:
    """For counts in the same bins: the values may have shifted, or one bin may have filled or emptied."""
    old_rows, new_rows = int(old.sum()), int(new.sum())
    gap = float(np.abs(old.cumsum() / old_rows - new.cumsum() / new_rows).max())
    return min(1.0, 2 * min(_of_gap(gap, old_rows, new_rows), any_share(old, old_rows, new, new_rows)))


def _of_gap(gap: float, rows: int, other_rows: int) -> float:
    """For the largest gap between two distribution functions."""
    return min(1.0, 2 * math.exp(-2 * gap**2 * rows * other_rows / (rows + other_rows)))


@functools.lru_cache(256)
def _hypergeometric(flagged: int, old_rows: int, new_rows: int) -> tuple[int, Array]:
    """The fewest of the flagged rows that can be among the old ones, and the chance of each number from there on."""
    first = max(0, flagged - new_rows)
    counts = np.arange(first, min(flagged, old_rows), dtype=np.float64)
    ratios = (old_rows - counts) * (flagged - counts) / ((counts + 1) * (new_rows - flagged + counts + 1))
    logs = np.append(0, np.log(ratios).cumsum())
    chances = np.exp(logs - logs.max())
    return first, chances / chances.sum()
