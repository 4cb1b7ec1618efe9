"""What is fitted: a temperature or a variance model on the tuning rows, then conformal scores on the others."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxdrop.calibration.conformal import Conformal, rows_needed
from onnxdrop.calibration.outputs import Raw, log_softmax
from onnxdrop.errors import InputError
from onnxdrop.mc.estimate import Floats

Ints = NDArray[np.int64]
# Class indices [rows], or target values [rows, targets].
Labels = NDArray[Any]

COLDEST, HOTTEST = 0.01, 100.0
FEWEST_TUNING_ROWS = 10
# A classifier's temperature and log loss rest on its wrong answers.
FEW_ERRORS = 10
LEAST_VARIANCE = 1e-30
# A regressor abstains where its interval is wider than this share of the held-out rows' intervals.
USUAL_SHARE = 0.95
# Many rows can tie at a limit, as saturated probabilities do. Rounding elsewhere must not push them all past it.
ROUNDING = 1e-6


@dataclass(frozen=True)
class ClassifierFit:
    """Probabilities are softmax(log(p) / temperature). A class's conformal score is minus its log-probability."""

    temperature: float
    conformal: Conformal

    def log_probs(self, raw: Raw) -> Floats:
        return log_softmax(raw.center / self.temperature)

    def score_limit(self, coverage: float) -> float:
        """The classes that score under this are in the set. It is positive even where the threshold is 0."""
        return self.conformal.threshold(coverage) * (1 + ROUNDING) + 1e-300

    def sets(self, log_probs: Floats, coverage: float) -> NDArray[np.bool_]:
        return -log_probs < self.score_limit(coverage)

    def abstains(self, sets: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.asarray(sets.sum(axis=1) != 1)


@dataclass(frozen=True)
class RegressorFit:
    """A target's variance is scale * sampled variance + noise. A row's conformal score is its largest |error| / std.

    Attributes:
        usual_std: by target, the std above which a row abstains.
    """

    scale: tuple[float, ...]
    noise: tuple[float, ...]
    usual_std: tuple[float, ...]
    conformal: Conformal

    def std(self, raw: Raw) -> Floats:
        std: Floats = np.sqrt(np.array(self.scale) * raw.spread + np.array(self.noise))
        return std

    def std_limits(self) -> Floats:
        return np.array([std * (1 + ROUNDING) for std in self.usual_std])

    def abstains(self, std: Floats) -> NDArray[np.bool_]:
        # Written so that a NaN abstains.
        return np.asarray(~np.all(std < self.std_limits(), axis=1))


Fit = ClassifierFit | RegressorFit


def fewest_rows(coverage: float) -> int:
    """The fewest rows that `split` leaves enough of on both sides."""
    return 2 * max(FEWEST_TUNING_ROWS, rows_needed(coverage))


def check_rows(rows: int, needed: int, coverage: float) -> None:
    if rows < needed:
        advice = " or ask for a lower --coverage" if rows_needed(coverage) > FEWEST_TUNING_ROWS else ""
        raise InputError(
            f"{rows} labelled rows are too few: a coverage of {coverage} needs at least {needed}, since the rows that "
            f"tune the fit cannot also set its threshold. Give more rows{advice}; a few hundred give steady results."
        )


def split(rows: Ints, seed: int) -> tuple[Ints, Ints]:
    """Random, disjoint halves: the tuning rows and the held-out rows."""
    shuffled = np.random.default_rng(seed % 2**64).permutation(rows)
    return shuffled[: len(rows) // 2], shuffled[len(rows) // 2 :]


def fit(task: str, raw: Raw, labels: Labels, tuning: Ints, held_out: Ints, rival: Raw | None = None) -> Fit:
    """`rival` is the method that `raw` is compared with.

    A method with no wrong tuning row has no temperature of its own, and takes its rival's if that is under 1. Left at
    1 beside a sharpened rival, it would lose the comparison for being right.
    """
    held = raw.take(held_out)
    if task == "classification":
        temperature = fit_temperature(raw.center[tuning], labels[tuning])
        if rival is not None and all_right(raw.center[tuning], labels[tuning]):
            temperature = min(temperature, fit_temperature(rival.center[tuning], labels[tuning]))
        return ClassifierFit(
            temperature, Conformal.fit(class_losses(log_softmax(held.center / temperature), labels[held_out]))
        )
    scale, noise = fit_variance(labels[tuning] - raw.center[tuning], raw.spread[tuning])
    std = np.sqrt(scale * held.spread + noise)
    scores = (np.abs(labels[held_out] - held.center) / std).max(axis=1)
    # One limit for the row: with one for each target, nearly every row of many targets would pass some limit.
    typical = np.median(std, axis=0)
    usual = typical * np.quantile((std / typical).max(axis=1), USUAL_SHARE, method="higher")
    return RegressorFit(tuple(scale.tolist()), tuple(noise.tolist()), tuple(usual.tolist()), Conformal.fit(scores))


def tuned_losses(task: str, raw: Raw, labels: Labels) -> Floats:
    """Each row's log loss, under the temperature or variance model that suits these same rows best."""
    if task == "classification":
        if all_right(raw.center, labels):
            return np.zeros(len(labels))
        return class_losses(log_softmax(raw.center / fit_temperature(raw.center, labels)), labels)
    scale, noise = fit_variance(labels - raw.center, raw.spread)
    return gaussian_losses(labels - raw.center, np.sqrt(scale * raw.spread + noise))


def class_losses(log_probs: Floats, labels: Labels) -> Floats:
    losses: Floats = -log_probs[np.arange(len(labels)), labels]
    return losses


def gaussian_losses(errors: Floats, std: Floats) -> Floats:
    """By row, the mean over targets of minus the normal log-density."""
    losses: Floats = (0.5 * (errors / std) ** 2 + np.log(std) + 0.5 * math.log(2 * math.pi)).mean(axis=1)
    return losses


def all_right(logits: Floats, labels: Labels) -> bool:
    return bool((logits[np.arange(len(labels)), labels] == logits.max(axis=1)).all())


def fit_temperature(logits: Floats, labels: Labels) -> float:
    """The temperature of least log loss, or 1 when no row is wrong: the loss would then fall all the way to 0."""
    if all_right(logits, labels):
        return 1.0
    gaps = logits - logits.max(axis=1, keepdims=True)
    true_gap = gaps[np.arange(len(labels)), labels].mean()
    # The loss is convex in the inverse temperature: Newton's method, with bisection when a step leaves the bracket.
    low, high, inverse = 1 / HOTTEST, 1 / COLDEST, 1.0
    for _ in range(100):
        probs = np.exp(gaps * inverse)
        probs /= probs.sum(axis=1, keepdims=True)
        expected = (probs * gaps).sum(axis=1)
        slope = float(expected.mean() - true_gap)
        curvature = float(((probs * gaps**2).sum(axis=1) - expected**2).mean())
        low, high = (low, inverse) if slope > 0 else (inverse, high)
        step = inverse - slope / curvature if curvature > 0 else 0.0
        previous, inverse = inverse, step if low <= step <= high else math.sqrt(low * high)
        if abs(inverse - previous) <= 1e-10 * inverse:
            break
    return 1 / inverse


def fit_variance(errors: Floats, spread: Floats) -> tuple[Floats, Floats]:
    """By target, the scale and noise under which the errors are likeliest as normal draws.

    With variance = size * (share * spread / mean spread + 1 - share), the best size has a closed form. The loss can
    have several minima in the share, so that is searched on a grid, which stops short of 1 to keep the noise positive.
    """
    typical = spread.mean(axis=0)
    varies = typical > LEAST_VARIANCE
    typical = np.where(varies, typical, 1)
    relative = np.where(varies, spread / typical, 1)
    shares = np.append(np.linspace(0, 0.99, 100), [0.995, 0.999])
    sizes, losses = [], []
    for share in shares:
        shape = 1 + share * (relative - 1)
        sizes.append(np.maximum((errors**2 / shape).mean(axis=0), LEAST_VARIANCE))
        losses.append(np.log(sizes[-1]) + np.log(shape).mean(axis=0))
    best = np.argmin(losses, axis=0)
    size = np.array(sizes)[best, np.arange(len(best))]
    return size * shares[best] / typical, size * (1 - shares[best])
