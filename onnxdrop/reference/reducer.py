"""The reducer's two operators in NumPy: samples into running sums, and sums into statistics.

Samples are [samples, groups, classes, places]. Sums are float64 [groups, planes, places], in the order of `_widths`.
"""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from onnxdrop import schema
from onnxdrop.schema import Reading

Floats = NDArray[np.float64]

# An infinite logit counts as this: a class that is certain, or ruled out.
HUGE: Final = 1e300
TINY: Final = 1e-300
# How far a probability may stray from [0, 1], or their sum from 1, by rounding in half precision or in 8 bits.
SLACK: Final = 0.05


def _widths(reading: Reading, squares: int, classes: int) -> dict[str, int]:
    widths = {"count": 1, "shift": classes, "first": classes, "second": classes}
    if reading == Reading.DIRECTIONS:
        widths |= {"unit": classes, "directed": 1}
    elif reading != Reading.VALUES:
        widths |= {"probs": classes, "entropy": classes if reading.is_independent else 1}
        widths |= {"squares": classes} if squares else {}
    return widths


def _planes(sums: Floats, widths: dict[str, int]) -> dict[str, Floats]:
    """Views."""
    return dict(zip(widths, np.split(sums, np.cumsum(list(widths.values()))[:-1], axis=1), strict=True))


@np.errstate(all="ignore")
def accumulate(x: NDArray[Any], sums: Floats, reading: int = 0, squares: int = 0, checked: int = 0) -> Floats:
    """`sums` with the samples of `x` added, in their order. Sums of no groups stand for no samples yet."""
    reading = Reading(reading)
    _, groups, classes, places = x.shape
    widths = _widths(reading, squares, classes)
    shape = (groups, sum(widths.values()), places)
    if len(sums) and sums.shape != shape:
        raise ValueError(f"the samples change their shape: sums of {list(sums.shape)} cannot take {list(x.shape)}.")
    sums = sums.copy() if len(sums) else np.zeros(shape)
    plane = _planes(sums, widths)
    for sample in x.astype(np.float64):
        # Around the first sample, the variance stays exact beside a large mean.
        plane["shift"][...] = np.where(plane["count"] == 0, sample, plane["shift"])
        moved = np.where(sample == plane["shift"], 0, sample - plane["shift"])
        terms: dict[str, Any] = {"count": 1, "first": moved, "second": moved * moved}
        if reading == Reading.DIRECTIONS:
            norm = np.sqrt((sample * sample).sum(axis=1, keepdims=True))
            terms |= {"unit": sample / np.maximum(norm, TINY), "directed": norm != 0}
        elif reading != Reading.VALUES:
            probs, entropy = _distribution(sample, reading, checked)
            terms |= {"probs": probs, "entropy": entropy} | ({"squares": probs * probs} if squares else {})
        for name, term in terms.items():
            plane[name] += term
    return sums


@np.errstate(all="ignore")
def statistics(sums: Floats, reading: int = 0, squares: int = 0) -> tuple[Floats, ...]:
    """`schema.STATISTICS_FIELDS`, each [groups, classes or 1, places]. One that the reading lacks has 0 classes."""
    reading = Reading(reading)
    none, one = (sum(_widths(reading, squares, classes).values()) for classes in (0, 1))
    plane = _planes(sums, _widths(reading, squares, (sums.shape[1] - none) // (one - none)))
    count, shift = plane["count"], plane["shift"]
    variance = _variance(plane["first"], plane["second"], count)
    std = np.sqrt(variance)
    mean = np.where(np.isinf(shift), shift, shift + plane["first"] / count)
    fields = {"mean": mean, "variance": variance, "std": std, "stderr": std / np.sqrt(count)}
    if "probs" in plane:
        probs = np.minimum(plane["probs"] / count, 1)
        entropy = _entropy(probs, reading)
        information = np.minimum(np.maximum(entropy - plane["entropy"] / count, 0), entropy)
        spread = plane["second"] if reading.is_independent else plane["second"].sum(axis=1, keepdims=True)
        fields |= {"probs": probs, "entropy": entropy, "mutual_information": information * (spread != 0)}
    if "squares" in plane:
        fields["probs_stderr"] = np.sqrt(_variance(plane["probs"], plane["squares"], count) / count)
    if "unit" in plane:
        length = np.sqrt((plane["unit"] ** 2).sum(axis=1, keepdims=True)) / plane["directed"]
        fields["angular_spread"] = np.where(plane["directed"] == 0, 0, np.arccos(np.minimum(length, 1)))
    return tuple(fields.get(name, sums[:, :0]) for name in schema.STATISTICS_FIELDS)


def _distribution(x: Floats, reading: Reading, checked: int) -> tuple[Floats, Floats]:
    """One sample's probabilities and their entropy."""
    x = np.clip(x, -HUGE, HUGE)
    if reading == Reading.LOGITS:
        gaps = x - x.max(axis=1, keepdims=True, initial=-HUGE)
        powers = np.exp(gaps)
        total = powers.sum(axis=1, keepdims=True)
        probs = powers / total
        return probs, np.log(total) - (gaps * probs).sum(axis=1, keepdims=True)
    if reading == Reading.INDEPENDENT_LOGITS:
        size = np.abs(x)
        odds = np.exp(-size)
        return np.where(x < 0, odds, 1) / (1 + odds), np.log1p(odds) + size * odds / (1 + odds)
    if reading == Reading.INDEPENDENT_LOG_PROBABILITIES:
        x = np.exp(x)
    if checked:
        stray = np.maximum(-x, x - 1)
        if not reading.is_independent:
            unsummed = np.abs(x.sum(axis=1, keepdims=True) - 1)
            stray = np.maximum(stray.max(axis=1, keepdims=True, initial=0), unsummed)
        x = np.where(stray > SLACK, np.nan, x)
    probs = np.clip(x, 0, 1)
    return probs, _entropy(probs, reading)


def _entropy(probs: Floats, reading: Reading) -> Floats:
    def surprise(p: Floats) -> Floats:
        return -p * np.log(np.maximum(p, TINY))

    if reading.is_independent:
        return np.abs(surprise(probs) + surprise(1 - probs))
    total: Floats = np.abs(surprise(probs).sum(axis=1, keepdims=True))
    return total


def _variance(first: Floats, second: Floats, count: Floats) -> Floats:
    return np.maximum(second - first * first / count, 0) / (count - 1)
