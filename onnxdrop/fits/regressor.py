"""Calibrating a regressor: a variance model, and intervals."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
from msgspec import Meta
from numpy.typing import ArrayLike

from onnxdrop.fits.conformal import ROUNDING, UNSET, Amount, Conformal
from onnxdrop.fits.fit import Fit, Ints, Labels, Raw, count_true
from onnxdrop.graph.flow import Tape
from onnxdrop.notices import Notice
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats
from onnxdrop.tasks.common.task import VALUES

LEAST_VARIANCE = 1e-30
# A regressor abstains where its interval is wider than this share of the held-out rows' intervals.
USUAL_SHARE = 0.95


@dataclass(frozen=True)
class RegressorFit(Fit):
    """A target's variance is scale * sampled variance + noise. A row's conformal score is its largest |error| / std.

    Attributes:
        usual_std: by target, the std above which a row abstains.
    """

    calibrator = VALUES
    reads = ("mean", "variance")
    scale: tuple[Amount, ...]
    noise: tuple[Annotated[float, Meta(gt=0, le=sys.float_info.max)], ...]
    usual_std: tuple[Amount, ...]

    @property
    def ignores_mc_variance(self) -> bool:
        return not any(self.scale)

    @classmethod
    def fit(
        cls, raw: Raw, labels: Labels, tuning: Ints, held_out: Ints, rival: Raw | None = None, owner: Ints | None = None
    ) -> Self:
        tuned, raw = cls.tune(raw.take(tuning), labels[tuning]), raw.take(held_out)
        std = tuned.std(raw)
        # One limit for the row: with one for each target, nearly every row of many targets would pass some limit.
        typical = np.median(std, axis=0)
        usual = typical * np.quantile((std / typical).max(axis=1), USUAL_SHARE, method="higher")
        conformal = Conformal.fit(tuned.scores(raw, labels[held_out]), None if owner is None else owner[held_out])
        return replace(tuned, conformal=conformal, usual_std=tuple(usual.tolist()))

    @classmethod
    def tune(cls, raw: Raw, labels: Labels) -> Self:
        """The variance model alone."""
        scale, noise = (tuple(each.tolist()) for each in fit_variance(labels - raw.center, raw.spread))
        return cls(UNSET, scale, noise, noise)

    def std(self, raw: Raw) -> Floats:
        return self.apply(raw, 0.5)["predictive_std"]

    def scores(self, raw: Raw, labels: Labels) -> Floats:
        return np.asarray((np.abs(labels - raw.center) / self.std(raw)).max(axis=1))

    def wrong(self, raw: Raw, labels: Labels, max_error: float | None) -> Array | None:
        return None if max_error is None else np.asarray((np.abs(labels - raw.center) > max_error).any(axis=1))

    @classmethod
    def tuned_losses(cls, raw: Raw, labels: Labels) -> Floats:
        return gaussian_losses(labels - raw.center, cls.tune(raw, labels).std(raw))

    def describe(self) -> str:
        if len(self.scale) > 1:
            return f"a variance scale and a noise term for each of {len(self.scale)} targets"
        return f"variance = {self.scale[0]:.4g} x sampled variance + {self.noise[0]:.4g}"

    def notices(self, raw: Raw, labels: Labels, tuning: Ints, *, sampled: bool) -> list[Notice]:
        constant = "the samples' spread does not predict the errors, so all rows get intervals of one width."
        return [Notice("constant-width", constant)] if sampled and self.ignores_mc_variance else []

    def parameters(self, coverage: float) -> dict[str, ArrayLike]:
        limit = np.multiply(self.usual_std, 1 + ROUNDING)
        return {"scale": self.scale, "noise": self.noise, "reach": self.conformal.threshold(coverage), "limit": limit}

    @classmethod
    def write(cls, tape: Tape, given: Mapping[str, str], single: bool) -> dict[str, str]:
        op = tape.op
        variance = op("Add", op("Mul", given["spread"], given["scale"]), cls.write_noise(tape, given))
        std = op("Sqrt", variance)
        lower, upper = cls.write_interval(tape, given, std)
        # Written so that a NaN abstains.
        unusual = count_true(tape, op("Not", op("Less", std, given["limit"])))
        nan = op("Mul", tape.reduce("ReduceSum", op("Add", std, given["center"]), 1), tape.constant(0, np.float64))
        return {
            "predictive_std": std,
            "lower": lower,
            "upper": upper,
            "abstain": op("Greater", unusual, tape.constant(0)),
            "doubt": op("Add", tape.reduce("ReduceMax", std, 1), nan),
        }

    @staticmethod
    def write_noise(tape: Tape, given: Mapping[str, str]) -> str:
        return given["noise"]

    @staticmethod
    def write_interval(tape: Tape, given: Mapping[str, str], std: str) -> tuple[str, str]:
        reach = tape.op("Mul", std, given["reach"])
        return tape.op("Sub", given["center"], reach), tape.op("Add", given["center"], reach)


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
