"""Regressors that tell of their own noise: by a variance for each target, or by quantiles of one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from msgspec import Meta
from numpy.typing import ArrayLike

from onnxdrop.errors import ModelError
from onnxdrop.fits.conformal import UNSET, Amount
from onnxdrop.fits.fit import Ints, Labels, Raw, run_live
from onnxdrop.fits.regressor import RegressorFit, fit_variance, gaussian_losses
from onnxdrop.graph.flow import Tape
from onnxdrop.notices import Notice
from onnxdrop.tasks.common.estimate import Floats

# What a head's columns may hold. Each is the name of a parameter, so that the graph has only the nodes that it needs.
_LINKS = ("variance", "std", "log_variance", "log_std")
_LARGEST_EXPONENT = 80.0


@dataclass(frozen=True)
class MeanVarianceFit(RegressorFit):
    """The output holds the targets' means, then their noise. A variance also has the term weight * the head's own.

    Attributes:
        link: what the second half of the columns holds. It is the reading that explains the errors best.
    """

    head = "mean-variance"
    resized = ("predictive_std", "lower", "upper")
    weight: tuple[Amount, ...]
    link: Annotated[str, Meta(pattern=f"^({'|'.join(_LINKS)})$")]

    @classmethod
    def read(cls, center: Floats, spread: Floats) -> Raw:
        return Raw(**run_live(cls.write_read, {"center": center, "spread": spread}, center.shape[1]))

    @staticmethod
    def write_read(tape: Tape, given: Mapping[str, str], columns: int) -> dict[str, str]:
        if columns % 2:
            raise ModelError(
                f"--head mean-variance needs an output that holds the means and then their variances, but a row has "
                f"{columns} values. Join the two in one output, or leave out --head."
            )
        center, spread = given["center"], given["spread"]
        means, rest = (tape.constant(each) for each in np.split(np.arange(columns), 2))
        parts = {"center": (center, means), "spread": (spread, means), "head": (center, rest)}
        return {name: tape.op("Gather", *each, axis=1) for name, each in parts.items()}

    @classmethod
    def links(cls, raw: Raw) -> tuple[str, ...]:
        return _LINKS if raw.head is not None and raw.head.min() >= 0 else _LINKS[2:]

    @classmethod
    def tune(cls, raw: Raw, labels: Labels) -> Self:
        """First the head's own term and the noise, then the share that the sampled spread adds to those."""
        errors, fits = labels - raw.center, []
        zeros, ones = ((value,) * errors.shape[1] for value in (0.0, 1.0))
        for link in cls.links(raw):
            own = cls(UNSET, zeros, zeros, ones, ones, link).std(raw) ** 2
            weight, noise = fit_variance(errors, own)
            base = weight * own + noise
            scale, rest = fit_variance(errors / np.sqrt(base), raw.spread / base)
            scales, noises, weights = (tuple(each.tolist()) for each in (scale, rest * noise, rest * weight))
            fits.append(cls(UNSET, scales, noises, ones, weights, link))
        return min(fits, key=lambda fit: gaussian_losses(errors, fit.std(raw)).mean())

    def describe(self) -> str:
        return f"a variance model for a head of {self.head}"

    def notices(self, raw: Raw, labels: Labels, tuning: Ints, *, sampled: bool) -> list[Notice]:
        read = f"the head's noise explains the errors best as a {self.link.replace('_', ' ')}, and is read so."
        if not any(self.weight):
            return [
                Notice(
                    "head",
                    "the head's own noise does not predict the errors. Check that --head fits the model's columns.",
                )
            ]
        return [Notice("head", read)] * (self.head == MeanVarianceFit.head and self.link != _LINKS[0])

    def parameters(self, coverage: float) -> dict[str, ArrayLike]:
        return super().parameters(coverage) | {self.link: self.weight}

    @staticmethod
    def write_noise(tape: Tape, given: Mapping[str, str]) -> str:
        op, head = tape.op, given["head"]
        link = next(each for each in _LINKS if each in given)
        if link.startswith("log_"):
            head = op("Exp", op("Min", head, tape.constant(_LARGEST_EXPONENT, np.float64)))
        own = op("Mul", head, head) if link.endswith("std") else op("Abs", head)
        return op("Add", op("Mul", own, given[link]), given["noise"])


@dataclass(frozen=True)
class QuantileFit(MeanVarianceFit):
    """Conformalised quantile regression: the outer quantiles of one target, each moved outwards by the threshold.

    The answer is the middle quantile, or the mean of the middle two. Half the outer ones' distance serves as a std.
    """

    head = "quantiles"

    @staticmethod
    def write_read(tape: Tape, given: Mapping[str, str], columns: int) -> dict[str, str]:
        if columns < 2:
            raise ModelError(
                "--head quantiles needs an output with a low and a high quantile in each row, but a row has one "
                "value. Join them in one output, or leave out --head."
            )
        center, spread = given["center"], given["spread"]
        op, middle = tape.op, tape.constant([(columns - 1) // 2, columns // 2])
        center_of, spread_of = (
            tape.reduce("ReduceMean", op("Gather", each, middle, axis=1), 1, keep=True) for each in (center, spread)
        )
        # By value, so that quantiles which cross still bound an interval.
        low, high = (tape.reduce(each, center, 1, keep=True) for each in ("ReduceMin", "ReduceMax"))
        return {"center": center_of, "spread": spread_of, "head": op("Concat", low, high, axis=1)}

    @classmethod
    def links(cls, raw: Raw) -> tuple[str, ...]:
        return ("std",)

    def scores(self, raw: Raw, labels: Labels) -> Floats:
        assert raw.head is not None
        return np.asarray(np.maximum(raw.head[:, 0] - labels[:, 0], labels[:, 0] - raw.head[:, 1]))

    @staticmethod
    def write_noise(tape: Tape, given: Mapping[str, str]) -> str:
        half = tape.op("MatMul", given["head"], tape.constant([[-0.5], [0.5]], np.float64))
        return MeanVarianceFit.write_noise(tape, {**given, "head": half})

    @staticmethod
    def write_interval(tape: Tape, given: Mapping[str, str], std: str) -> tuple[str, str]:
        """A negative threshold narrows an interval, but never past the answer."""
        op, center = tape.op, given["center"]
        low, high = (op("Gather", given["head"], tape.constant([at]), axis=1) for at in (0, 1))
        return op("Min", op("Sub", low, given["reach"]), center), op("Max", op("Add", high, given["reach"]), center)
