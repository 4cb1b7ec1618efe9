"""Outputs with a class for each pixel or token, which are both called places.

A seeded sample of each row's labelled places stands for the row, so a classifier's fit serves, in bounded memory.
The places of one row are not independent. So rows are split, folded, resampled and counted, and places never are.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Final, Self

import numpy as np

from onnxdrop.calibration.classifier import FEW_EMPTY, of_labels
from onnxdrop.calibration.fits import Fit, Ints, Raw
from onnxdrop.engine.estimate import Estimate, Floats, rows_first
from onnxdrop.engine.program import classes_after_rows
from onnxdrop.errors import InputError, OptionError
from onnxdrop.graph.flow import Tape
from onnxdrop.signature import Array

ROWS, PIXELS, TOKENS, WORDS = "rows", "pixels", "tokens", "words"
# The size of the sample over all rows. Every row still gives one place.
MOST_PLACES: Final = 1 << 17
MOST_VALUES: Final = 1 << 21
USUALLY_IGNORED: Final = 255
# A calibration's graph holds some twenty tables of this many doubles.
_CHUNK_VALUES: Final = 1 << 16
# A class with so many places draws a notice if its own coverage is this far under the one asked for.
_FEWEST_OF_A_CLASS, _SHORTFALL = 30, 0.15


class Truth(ABC):
    """The labels of all the places of every row."""

    over: str

    @abstractmethod
    def classes(self, row: int) -> Array:
        """A map of the row's classes, with -1 for what does not count."""

    @abstractmethod
    def cells(self, row: int, grid: tuple[int, ...]) -> tuple[Array, ...]:
        """For each axis of that map, where its entries lie along that axis of an output of the shape `grid`."""


@dataclass(frozen=True)
class Places:
    """The sample, in the order of the rows.

    Attributes:
        owner: each place's row.
        spots: where each lies in its row's map of classes, flattened.
        labelled: the number of places that were sampled from.
    """

    truth: Truth
    owner: Ints
    spots: Ints
    labels: Ints
    labelled: int

    @classmethod
    def sample(cls, truth: Truth, rows: int, classes: int, seed: int, notices: list[str]) -> Self:
        most = max(min(MOST_PLACES, MOST_VALUES // classes) // rows, 1)
        spots, labels, labelled = [], [], 0
        for row in range(rows):
            found = truth.classes(row).ravel()
            chosen = np.flatnonzero(found >= 0)
            labelled += len(chosen)
            if len(chosen) > most:
                chosen = np.sort(np.random.default_rng([seed % 2**64, row]).choice(chosen, most, replace=False))
            spots.append(chosen)
            labels.append(found[chosen].astype(np.int64))
        sizes = np.array(list(map(len, spots)))
        if not labelled:
            raise InputError(f"all the labels of the {truth.over} are ignored. Check the labels and --ignore-index.")
        if len(empty := np.flatnonzero(sizes == 0)):
            notices.append(
                f"{len(empty):,} of the {rows:,} rows have no labelled {truth.over}, and are left out; the first is "
                f"row {empty[0]}, counting from 0."
            )
        return cls(truth, np.repeat(np.arange(rows), sizes), np.concatenate(spots), np.concatenate(labels), labelled)

    @cached_property
    def rows(self) -> Ints:
        """Those that have any."""
        return np.unique(self.owner)

    @cached_property
    def weights(self) -> Floats:
        """Each row's places add up to 1."""
        return np.asarray(1 / np.bincount(self.owner)[self.owner])

    def of(self, rows: Ints) -> Ints:
        """The places of these rows."""
        return np.flatnonzero(np.isin(self.owner, rows))

    def by_row(self, values: Array, places: Ints | slice = slice(None)) -> Floats:
        """The mean over each row's places, for the rows that own `places`, in their order."""
        _, owner = np.unique(self.owner[places], return_inverse=True)
        return np.asarray(np.bincount(owner, values * self.weights[places]))

    def notices(
        self, fit: Fit, raw: Raw, held_out: Ints, coverage: float, class_names: Sequence[str] | None
    ) -> list[str]:
        """A large, easy background can meet the coverage by itself, and leave a small class with next to none."""
        chosen, over, found = self.of(held_out), self.truth.over, []
        sets, labels = fit.apply(raw.take(chosen), coverage)["prediction_set"], self.labels[chosen]
        if (empty := float(self.by_row(sets.sum(axis=1) == 0, chosen).mean())) >= FEW_EMPTY:
            found.append(
                f"at a coverage of {coverage:g}, {empty:.0%} of the {over} get an empty set, and abstain. Ask for a "
                "coverage above the model's accuracy, or give --sets aps."
            )
        sizes = np.bincount(labels)
        shares = np.where(sizes >= _FEWEST_OF_A_CLASS, np.bincount(labels, of_labels(sets, labels)) / sizes.clip(1), 1)
        if shares[worst := int(shares.argmin())] < coverage - _SHORTFALL:
            found.append(
                f"the coverage holds over all classes together: of the held-out {over} of class "
                f"{class_names[worst] if class_names else worst}, only {shares[worst]:.0%} are covered."
            )
        return found

    def located(self, row: int, grid: tuple[int, ...]) -> tuple[slice, tuple[Array, ...]]:
        """A row's part of the sample, and an index of those places in an output of the shape `grid`."""
        part, cells = slice(*np.searchsorted(self.owner, [row, row + 1])), self.truth.cells(row, grid)
        spots = np.unravel_index(self.spots[part], tuple(map(len, cells)))
        return part, tuple(along[at] for along, at in zip(cells, spots, strict=True))


def check_ignore_index(index: object) -> int | None:
    if index is None:
        return None
    if isinstance(index, bool) or not isinstance(index, Integral) or abs(int(index)) >= 2**53:
        raise OptionError(f"ignore_index must be a whole number, such as 255, but is {index!r:.60}.")
    return int(index)


def ignored(index: int | None, classes: int) -> int:
    """The label that does not count, beside the negative ones."""
    return index if index is not None else USUALLY_IGNORED if classes <= USUALLY_IGNORED else -1


def guarantee(over: str, coverage: float) -> str:
    """What a coverage promises, as a sentence."""
    share = f"{100 * coverage:g}%"
    if over == ROWS:
        return f"a new row's set or interval holds the truth with a chance of at least {share}, on average over rows."
    row = "image" if over == PIXELS else "text"
    return (
        f"on average over new {row}s, at least {share} of the labelled {over} of one have the truth in their set. "
        f"One {row} or one class can get less, since the {over} of one {row} are not independent."
    )


def no_risk(over: str) -> OptionError:
    return OptionError(
        f"--risk bounds the error among answered rows, which needs one answer a row, but this model has one for each "
        f"of a row's {over}. Leave it out, and set --coverage."
    )


def class_axis_of(estimate: Estimate) -> int | None:
    """With the rows first."""
    return classes_after_rows(estimate.class_axis, estimate.row_axis)


def classes_last(values: Array, axis: int | None) -> Array:
    return values[..., None] if axis is None else np.moveaxis(values, axis, -1)


def grid_of(estimate: Estimate) -> tuple[int, ...]:
    """The shape of a row's places. It is empty for anything but a classifier."""
    return rows_first(estimate)["entropy"].shape[1:] if estimate.entropy is not None else ()


def apply(fit: Fit, estimate: Estimate, coverage: float) -> dict[str, Array]:
    """The calibrated fields, with the rows first. `prediction_set` has its classes last."""
    axis, probs = class_axis_of(estimate), rows_first(estimate)["probs"]
    moved = classes_last(probs, axis)
    table, step = moved.reshape(-1, moved.shape[-1]), _CHUNK_VALUES // moved.shape[-1] + 1
    found: dict[str, Array] = {}
    for start in range(0, max(len(table), 1), step):
        center = table[start : start + step]
        part = fit.apply(Raw(center, np.zeros((len(center), 1))), coverage)
        for name in ("probs", "entropy", "prediction_set", "abstain"):
            if name not in found:
                found[name] = np.empty((len(table), *part[name].shape[1:]), part[name].dtype)
            found[name][start : start + step] = part[name]
    found = {name: values.reshape(*moved.shape[:-1], *values.shape[1:]) for name, values in found.items()}
    return found | {"probs": found["probs"][..., 0] if axis is None else np.moveaxis(found["probs"], -1, axis)}


def write(
    tape: Tape, fit: Fit, coverage: float, fields: Mapping[str, str], shape: Sequence[int | None], axis: int | None,
    columns: int,
) -> dict[str, str]:  # fmt: skip
    """`apply` for an export. `shape` is that of a row of the output."""
    op, rank = tape.op, len(shape) + 1
    single = axis is None or shape[axis - 1] == 1
    moved = fields["probs"] if axis is None else tape.moveaxis(fields["probs"], rank, axis, rank - 1)
    given = {name: tape.constant(value, np.float64) for name, value in fit.goal(coverage, None).items()}
    found = fit.decide(tape, given | {"center": tape.reshape(moved, -1, 1 if single else columns)}, single)
    grid, probs = op("Shape", fields["entropy"]), op("Reshape", found["probs"], op("Shape", moved))
    return {
        "probs": probs if axis is None else tape.moveaxis(probs, rank, rank - 1, axis),
        "entropy": op("Reshape", found["entropy"], grid),
        "prediction_set": tape.reshape(found["prediction_set"], grid, columns),
        "abstain": op("Reshape", found["abstain"], grid),
    }


class Tally:
    """Exact counts over all labelled places, as [groups, 3, classes]: the right ones, the true and the predicted.

    A group is a row, until there are too many of those. Tokens are counted as one class.
    """

    MOST_GROUPS: Final = 1024

    def __init__(self, places: Places, classes: int) -> None:
        self._places, self._classes = places, classes if places.truth.over == PIXELS else 1
        self.counts = np.zeros((min(len(places.rows), self.MOST_GROUPS), 3, self._classes), np.int64)

    def add(self, row: int, truth: Array, predicted: Array) -> None:
        """`truth` is the row's map of classes, and `predicted` is shaped as the output's places."""
        if not (counted := truth >= 0).any():
            return
        actual, guessed = truth[counted], predicted[np.ix_(*self._places.truth.cells(row, predicted.shape))][counted]
        group = self.counts[np.searchsorted(self._places.rows, row) % len(self.counts)]
        for counts, values in zip(group, (actual[actual == guessed], actual, guessed), strict=True):
            counts += np.bincount(values, minlength=self._classes) if self._classes > 1 else len(values)
