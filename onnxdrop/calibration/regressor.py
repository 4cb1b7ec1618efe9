"""Calibrating a regressor: a variance model, and intervals."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from msgspec import Meta
from numpy.typing import ArrayLike

from onnxdrop.calibration.conformal import Amount, Conformal
from onnxdrop.calibration.fits import ROUNDING, Fit, Ints, Labels, Raw, count_true
from onnxdrop.engine.estimate import Floats
from onnxdrop.graph.flow import Tape
from onnxdrop.tasks.values import Regression

LEAST_VARIANCE = 1e-30
# A regressor abstains where its interval is wider than this share of the held-out rows' intervals.
USUAL_SHARE = 0.95


@dataclass(frozen=True)
class RegressorFit(Fit):
    """A target's variance is scale * sampled variance + noise. A row's conformal score is its largest |error| / std.

    Attributes:
        usual_std: by target, the std above which a row abstains.
    """

    task = Regression.name
    reads = ("mean", "variance")
    scale: tuple[Amount, ...]
    noise: tuple[Annotated[float, Meta(gt=0, le=sys.float_info.max)], ...]
    usual_std: tuple[Amount, ...]

    @classmethod
    def fit(cls, raw: Raw, labels: Labels, tuning: Ints, held_out: Ints, rival: Raw | None = None) -> Self:
        scale, noise = fit_variance(labels[tuning] - raw.center[tuning], raw.spread[tuning])
        std = predictive_std(raw.take(held_out), scale, noise)
        conformal = Conformal.fit((np.abs(labels - raw.center)[held_out] / std).max(axis=1))
        # One limit for the row: with one for each target, nearly every row of many targets would pass some limit.
        typical = np.median(std, axis=0)
        usual = typical * np.quantile((std / typical).max(axis=1), USUAL_SHARE, method="higher")
        return cls(conformal, tuple(scale.tolist()), tuple(noise.tolist()), tuple(usual.tolist()))

    @classmethod
    def tuned_losses(cls, raw: Raw, labels: Labels) -> Floats:
        errors = labels - raw.center
        return gaussian_losses(errors, predictive_std(raw, *fit_variance(errors, raw.spread)))

    @classmethod
    def against_chance(cls, raw: Raw, labels: Labels) -> str | None:
        worse = np.mean((labels - raw.center) ** 2) > labels.var(axis=0).mean()
        return "predicts the labels worse than their mean does" if worse else None

    def notices(self, raw: Raw, labels: Labels, tuning: Ints, coverage: float) -> list[str]:
        constant = "the samples' spread does not predict the errors, so all rows get intervals of one width."
        return [] if any(self.scale) else [constant]

    def parameters(self, coverage: float) -> dict[str, ArrayLike]:
        limit = np.multiply(self.usual_std, 1 + ROUNDING)
        return {"scale": self.scale, "noise": self.noise, "reach": self.conformal.threshold(coverage), "limit": limit}

    @staticmethod
    def write(tape: Tape, given: Mapping[str, str], single: bool) -> dict[str, str]:
        op = tape.op
        std = op("Sqrt", op("Add", op("Mul", given["spread"], given["scale"]), given["noise"]))
        reach = op("Mul", std, given["reach"])
        # Written so that a NaN abstains.
        unusual = count_true(tape, op("Not", op("Less", std, given["limit"])))
        return {
            "predictive_std": std,
            "lower": op("Sub", given["center"], reach),
            "upper": op("Add", given["center"], reach),
            "abstain": op("Greater", unusual, tape.constant(0)),
        }


def predictive_std(raw: Raw, scale: ArrayLike, noise: ArrayLike) -> Floats:
    return RegressorFit.run(raw, {"scale": scale, "noise": noise, "reach": 0, "limit": 0})["predictive_std"]


def gaussian_losses(errors: Floats, std: Floats) -> Floats:
    """By row, the mean over targets of minus the normal log-density."""
    losses: Floats = (0.5 * (errors / std) ** 2 + np.log(std) + 0.5 * math.log(2 * math.pi)).mean(axis=1)
    return losses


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
