"""Metrics of weighted rows. A row of `counts`, int [resamples, rows], says how often one resample drew each row.

Each function sorts or bins once and returns a function of `counts`, so a bootstrap resample costs O(rows).
"""

from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxdrop.fits.fit import Ints
from onnxdrop.tasks.common.estimate import Floats

Metric = Callable[[Ints], Floats]

BINS = 15
LEVELS = np.arange(1, 10) / 10


def mean(values: NDArray[Any]) -> Metric:
    return lambda counts: counts @ values.astype(np.float64) / counts.sum(axis=1)


def mean_where(values: NDArray[Any], chosen: NDArray[np.bool_]) -> Metric:
    """NaN if no row is chosen."""
    return ratio(values * chosen, chosen)


def mean_of_known(values: NDArray[Any]) -> Metric:
    """Of those that are not NaN."""
    return mean_where(np.nan_to_num(values), ~np.isnan(values))


def ratio(parts: NDArray[Any], wholes: NDArray[Any]) -> Metric:
    """Of their sums over the rows."""
    return lambda counts: shares(counts @ parts.astype(np.float64), counts @ wholes.astype(np.float64))


def shares(parts: NDArray[Any], wholes: NDArray[Any]) -> Floats:
    """NaN where the whole is 0."""
    return np.asarray(parts / np.where(wholes, wholes, np.nan))


def passing(scores: Floats, positive: NDArray[np.bool_], share: float) -> Metric:
    """The part of the positive rows under the limit that lets `share` of the others through, with ties in part."""
    ties = _Ties(scores)

    def measure(counts: Ints) -> Floats:
        sizes, positives = ties.sums(counts, positive)
        negatives = sizes - positives
        left = share * negatives.sum(axis=1, keepdims=True) - (negatives.cumsum(axis=1) - negatives)
        passed = np.where(negatives > 0, np.clip(left / np.maximum(negatives, 1), 0, 1), left > 0)
        result: Floats = (positives * passed).sum(axis=1) / positives.sum(axis=1)
        return result

    return measure


def root_mean(values: Floats) -> Metric:
    return lambda counts: np.sqrt(mean(values)(counts))


def confidence_bins(confidence: Floats) -> Ints:
    """Which of BINS equal intervals (low, high] holds each confidence."""
    return np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], confidence).astype(np.int64)


def calibration_error(confidence: Floats, wrong: NDArray[np.bool_]) -> Metric:
    """The gap between confidence and accuracy in each bin, weighted by the bin's share of the rows."""
    ties = _Ties(confidence_bins(confidence))
    gap = confidence - ~wrong
    return lambda counts: np.abs(ties.sums(counts, gap)[1]).sum(axis=1) / counts.sum(axis=1)


def normal_reach(level: float) -> float:
    """The half-width, in standard deviations, of the central interval that holds `level` of a normal law."""
    return NormalDist().inv_cdf(0.5 + level / 2)


def within_levels(standardised: Floats) -> Floats:
    """[rows, LEVELS]: the share of a row's errors that lie inside each central normal interval."""
    return np.stack([(np.abs(standardised) <= normal_reach(level)).mean(axis=1) for level in LEVELS], axis=1)


def interval_calibration_error(within: Floats) -> Metric:
    """The mean gap between what the normal intervals at LEVELS claim and what they cover."""
    return lambda counts: np.abs(counts @ within / counts.sum(axis=1, keepdims=True) - LEVELS).mean(axis=1)


def auroc(scores: Floats, positive: NDArray[np.bool_]) -> Metric:
    """The chance that a positive row outscores a negative one, with ties as halves. NaN if either kind is missing."""
    ties = _Ties(scores)

    def measure(counts: Ints) -> Floats:
        sizes, positives = ties.sums(counts, positive)
        negatives = sizes - positives
        wins = (positives * (negatives.cumsum(axis=1) - negatives / 2)).sum(axis=1)
        pairs = positives.sum(axis=1) * negatives.sum(axis=1)
        result: Floats = np.where(pairs > 0, wins, np.nan) / np.maximum(pairs, 1)
        return result

    return measure


def aurc(uncertainty: Floats, risk: Floats) -> Metric:
    """The mean over k of the risk on the k most certain rows. Tied rows count as if in random order."""
    ties = _Ties(uncertainty)

    def measure(counts: Ints) -> Floats:
        sizes, sums = ties.sums(counts, risk)
        ends = sizes.cumsum(axis=1)
        starts, before = ends - sizes, sums.cumsum(axis=1) - sums
        # The sum over j = 1..size of (before + j * sum / size) / (start + j), through the harmonic numbers.
        harmonic = np.append(0, np.cumsum(1 / np.arange(1, ends.max() + 1)))
        areas = sums + (before - starts * sums / np.maximum(sizes, 1)) * (harmonic[ends] - harmonic[starts])
        result: Floats = areas.sum(axis=1) / ends[:, -1]
        return result

    return measure


def risk_curve(uncertainty: Floats, risk: Floats) -> Floats:
    """The risk on the k most certain rows, for k from 1. Its mean is `aurc`."""
    ties = _Ties(uncertainty)
    (sizes,), (sums,) = ties.sums(np.ones((1, len(risk)), np.int64), risk)
    result: Floats = np.repeat(sums / sizes, sizes).cumsum() / np.arange(1, len(risk) + 1)
    return result


class _Ties:
    """Rows grouped by equal keys, in rising order."""

    def __init__(self, keys: NDArray[Any]) -> None:
        self.order = np.argsort(keys, kind="stable")
        ordered = keys[self.order]
        self.starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))

    def sums(self, counts: Ints, values: NDArray[Any]) -> list[NDArray[Any]]:
        """For each resample and group: how many rows were drawn, and the sum of their values."""
        ordered = counts.take(self.order, axis=1)
        both = [ordered, ordered * values[self.order]]
        return both if len(self.starts) == len(self.order) else [np.add.reduceat(v, self.starts, axis=1) for v in both]
