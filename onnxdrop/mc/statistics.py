"""Streaming statistics of one output, in float64. Their memory does not grow with the number of samples."""

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from onnxdrop.errors import ModelError
from onnxdrop.mc.estimate import Estimate, Floats
from onnxdrop.mc.tasks import LOG_PROBABILITIES, LOGITS, PROBABILITIES, VALUES, Head
from onnxdrop.signature import Array

Rows = slice | NDArray[np.int64]

# NumPy is slow to reduce along a short last axis, so up to this many classes go outermost in memory.
_FEW_CLASSES: Final = 32
_HUGE: Final = 1e300
_TINY: Final = 1e-300
# How far a probability may stray from [0, 1], or their sum from 1, by rounding in half precision or in 8 bits.
_SLACK: Final = 0.05


class Statistics:
    """Takes samples shaped [samples, rows, ...], in any order, and any rows at a time."""

    def __init__(
        self, name: str, head: Head, first: Array, row_axis: int | None, rows: int, keep: int, errors: bool
    ) -> None:
        """`first` shows the shape and dtype of the samples. `keep` is room for them; `errors` allows `worst_error`."""
        self._name, self._head, self._row_axis, self._errors = name, head, row_axis, errors
        self._shape = first.shape[2:]
        # An output with no row axis comes as one row.
        rank = len(self._shape) + (row_axis is not None)
        axis = self._class_axis = head.class_axis(rank, row_axis)
        self._axis = None if axis is None else axis - rank + (row_axis is not None and row_axis > axis)
        self._independent = head.task == "multilabel" or self._axis is None or self._shape[self._axis] == 1
        self._count = np.zeros(rows, np.int64)
        self._sums: dict[str, Floats] = {}
        # Sums are taken around each row's first sample, which keeps the variance exact beside a large mean.
        self._shift = np.zeros((rows, *self._shape))
        self._kept = np.full((keep, rows, *self._shape), np.nan, first.dtype) if keep else None

    @np.errstate(all="ignore")
    def add(self, rows: Rows, start: int, values: Array) -> None:
        """Take samples `start`, `start + 1`... of some rows."""
        if values.shape[2:] != self._shape:
            raise ModelError(
                f"a row of the output {self._name!r} has the shape {list(self._shape)} in one sample and "
                f"{list(values.shape[2:])} in another, so it has no mean. Choose outputs of a fixed shape."
            )
        if self._kept is not None:
            self._kept[start : start + len(values), rows] = values
        if self._axis == -1 and self._shape[-1] <= _FEW_CLASSES:
            x = np.moveaxis(np.moveaxis(values, -1, 0).astype(np.float64, order="C"), 0, -1)
        else:
            x = values.astype(np.float64)
        if start == 0:
            self._shift[rows] = x[0]
        shift = np.empty_like(x[0])
        shift[...] = self._shift[rows]
        moved = x - shift
        total = moved.sum(axis=0)
        finite = bool(np.isfinite(total).all())
        if not finite:
            moved[x == shift] = 0
            total = moved.sum(axis=0)
        self._count[rows] += len(values)
        self._add("first", rows, total)
        self._add("second", rows, _squares(moved))
        if self._head.kind != VALUES:
            probs, entropy = self._distribution(x if finite else self._tamed(x), moved)
            self._add("probs", rows, probs.sum(axis=0))
            self._add("entropy", rows, entropy.sum(axis=0))
            if self._errors:
                self._add("probs squared", rows, _squares(probs))
        elif self._head.task == "embedding" and self._axis is not None:
            norm = np.sqrt(np.einsum("...i,...i->...", x, x))[..., None]
            self._add("direction", rows, (x / np.maximum(norm, _TINY)).sum(axis=0))
            self._add("directed", rows, (norm[..., 0] != 0).sum(axis=0))

    @np.errstate(all="ignore")
    def worst_error(self, rows: Rows) -> Floats:
        """The largest standard error in each row: of the probabilities if there are any, or else of the mean."""
        sums = ("first", "second") if self._head.kind == VALUES else ("probs", "probs squared")
        count = self._counts()[rows]
        errors = np.sqrt(_variance(self._sums[sums[0]][rows], self._sums[sums[1]][rows], count) / count)
        return errors.reshape(len(errors), -1).max(axis=1, initial=0)  # type: ignore[no-any-return]

    @np.errstate(all="ignore")
    def estimate(self, rows: int) -> Estimate:
        sums, count = self._sums, self._counts()
        variance = _variance(sums["first"], sums["second"], count)
        std = np.sqrt(variance)
        mean = np.where(np.isinf(self._shift), self._shift, self._shift + sums["first"] / count)
        fields = {"mean": mean, "variance": variance, "std": std, "stderr": std / np.sqrt(count)}
        if "probs" in sums:
            probs = fields["probs"] = np.minimum(sums["probs"] / count, 1)
            entropy = _binary_entropy(probs) if self._independent else self._entropy(probs)
            information = np.clip(entropy - sums["entropy"] / count, 0, entropy)
            for name, value in (("entropy", entropy), ("mutual_information", information)):
                whole = self._axis is None or self._head.task == "multilabel"
                fields[name] = value if whole else value.squeeze(self._axis)
            if self._errors:
                fields["probs_stderr"] = np.sqrt(_variance(sums["probs"], sums["probs squared"], count) / count)
        if "direction" in sums:
            length = np.linalg.norm(sums["direction"], axis=-1) / sums["directed"]
            fields["angular_spread"] = np.where(sums["directed"] == 0, 0, np.arccos(np.minimum(length, 1)))
        arrays: dict[str, Any] = {name: self._placed(value) for name, value in fields.items()}
        if self._kept is not None:
            kept = self._kept
            arrays["samples"] = kept[:, 0] if self._row_axis is None else np.moveaxis(kept, 1, self._row_axis + 1)
        return Estimate(
            task=self._head.task,
            row_axis=self._row_axis,
            class_axis=self._class_axis if self._head.kind != VALUES else None,
            samples_used=np.resize(self._count, rows),
            **arrays,
        )

    def _placed(self, value: Floats) -> Floats:
        """[rows, ...] -> the output's own order of axes."""
        if self._row_axis is None:
            return value[0, ...]
        reduced = value.ndim <= len(self._shape) and (self._class_axis or 0) < self._row_axis
        return np.moveaxis(value, 0, self._row_axis - reduced) if self._row_axis else value

    def _add(self, name: str, rows: Rows, value: Array) -> None:
        if name not in self._sums:
            self._sums[name] = np.zeros((len(self._count), *value.shape[1:]))
        self._sums[name][rows] += value

    def _counts(self) -> Floats:
        return self._count.reshape(-1, *[1] * len(self._shape)).astype(np.float64)

    def _distribution(self, x: Floats, spare: Floats) -> tuple[Floats, Floats]:
        """Each sample's probabilities, and its entropy with the class axis kept. Both arguments are overwritten."""
        kind, axis = self._head.kind, self._axis
        if kind == PROBABILITIES or (kind == LOG_PROBABILITIES and self._independent):
            probs = np.clip(self._checked(x) if kind == PROBABILITIES else np.exp(x), 0, 1, out=spare)
            return probs, _binary_entropy(probs) if self._independent else self._entropy(probs)
        if self._independent:
            assert kind == LOGITS
            size = np.abs(x)
            odds = np.exp(-size)
            return np.where(x < 0, odds, 1) / (1 + odds), np.log1p(odds) + size * odds / (1 + odds)
        x -= x.max(axis=axis, keepdims=True)
        probs = np.exp(x, out=spare)
        total = probs.sum(axis=axis, keepdims=True)
        probs *= 1 / total
        x *= probs
        return probs, np.log(total) - x.sum(axis=axis, keepdims=True)

    def _entropy(self, probs: Floats) -> Floats:
        return np.abs(_surprise(probs).sum(axis=self._axis, keepdims=True))  # type: ignore[no-any-return]

    def _checked(self, x: Floats) -> Floats:
        if x.size == 0 or self._head.normalised:
            return x
        unsummed = not self._independent and np.abs(x.sum(axis=self._axis) - 1).max() > _SLACK
        if unsummed or x.min() < -_SLACK or x.max() > 1 + _SLACK:
            raise ModelError(
                f"the output {self._name!r} is to hold probabilities, but its values run from {x.min():.3g} to "
                f"{x.max():.3g}{', and do not sum to 1' * bool(unsummed)}. For logits, give --task classification."
            )
        return x

    def _tamed(self, x: Floats) -> Floats:
        """An infinite logit is a class that is ruled out, or certain. NaN has no such reading."""
        if np.isnan(x).any():
            raise ModelError(
                f"the output {self._name!r} holds NaN, so it has no class probabilities. Check the input for NaN and "
                "for values far from those that the model was trained on."
            )
        return np.clip(x, -_HUGE, _HUGE, out=x)


def _squares(values: Floats) -> Floats:
    return np.einsum("s...,s...->...", values, values)  # type: ignore[no-any-return]


def _variance(first: Floats, second: Floats, count: Floats) -> Floats:
    return np.maximum(second - first * first / count, 0) / (count - 1)


def _surprise(probs: Floats) -> Floats:
    return -probs * np.log(np.maximum(probs, _TINY))


def _binary_entropy(probs: Floats) -> Floats:
    return np.abs(_surprise(probs) + _surprise(1 - probs))
