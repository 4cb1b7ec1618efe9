"""Outputs with a class for each pixel or token. "Pixels" below stands for both.

A seeded sample of each row's labelled pixels stands for the row, so a classifier's fit serves, in bounded memory.
The pixels of one row are not independent. So rows are split, folded, resampled and counted, and pixels never are.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Final, Self

import numpy as np

from onnxdrop.errors import InputError
from onnxdrop.fits.classifier import FEW_EMPTY, of_labels
from onnxdrop.fits.fit import Fit, Ints, Raw
from onnxdrop.notices import Notices
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats
from onnxdrop.tasks.common.task import PIXELS

# The size of the sample over all rows. Every row still gives one place.
MOST_SAMPLED: Final = 1 << 17
MOST_VALUES: Final = 1 << 21
USUALLY_IGNORED: Final = 255
# A class with so many pixels draws a notice if its own coverage is this far under the one asked for.
_FEWEST_OF_A_CLASS, _SHORTFALL = 30, 0.15


class Truth(ABC):
    """The labels of all the pixels of every row."""

    over: str

    @abstractmethod
    def classes(self, row: int) -> Array:
        """A map of the row's classes, with -1 for what does not count."""

    @abstractmethod
    def cells(self, row: int, grid: tuple[int, ...]) -> tuple[Array, ...]:
        """For each axis of that map, where its entries lie along that axis of an output of the shape `grid`."""


@dataclass(frozen=True)
class LabelSample:
    """The sample, in the order of the rows.

    Attributes:
        owner: each place's row.
        spots: where each lies in its row's map of classes, flattened.
        labelled: the number of pixels that were sampled from.
    """

    truth: Truth
    owner: Ints
    spots: Ints
    labels: Ints
    labelled: int

    @classmethod
    def sample(cls, truth: Truth, rows: int, classes: int, seed: int, left_out: range, notices: Notices) -> Self:
        most = max(min(MOST_SAMPLED, MOST_VALUES // classes) // rows, 1)
        spots, labels, labelled = [], [], 0
        for row in range(rows):
            found = truth.classes(row).ravel()
            chosen = np.flatnonzero((found >= 0) & (row not in left_out))
            labelled += len(chosen)
            if len(chosen) > most:
                chosen = np.sort(np.random.default_rng([seed % 2**64, row]).choice(chosen, most, replace=False))
            spots.append(chosen)
            labels.append(found[chosen].astype(np.int64))
        sizes = np.array(list(map(len, spots)))
        if not labelled:
            raise InputError(f"all the labels of the {truth.over} are ignored. Check the labels and --ignore-index.")
        if len(empty := np.setdiff1d(np.flatnonzero(sizes == 0), left_out)):
            notices.add(
                "unlabelled-rows",
                f"{len(empty):,} of the {rows:,} rows have no labelled {truth.over}, and are left out; the first is "
                f"row {empty[0]}, counting from 0.",
            )
        return cls(truth, np.repeat(np.arange(rows), sizes), np.concatenate(spots), np.concatenate(labels), labelled)

    @cached_property
    def rows(self) -> Ints:
        """Those that have any."""
        return np.unique(self.owner)

    @cached_property
    def weights(self) -> Floats:
        """Each row's pixels add up to 1."""
        return np.asarray(1 / np.bincount(self.owner)[self.owner])

    def of(self, rows: Ints) -> Ints:
        """The pixels of these rows."""
        return np.flatnonzero(np.isin(self.owner, rows))

    def by_row(self, values: Array, entries: Ints | slice = slice(None)) -> Floats:
        """The mean over each row's pixels, for the rows that own `entries`, in their order."""
        _, owner = np.unique(self.owner[entries], return_inverse=True)
        return np.asarray(np.bincount(owner, values * self.weights[entries]))

    def notices(
        self, fit: Fit, raw: Raw, held_out: Ints, coverage: float, class_names: Sequence[str] | None
    ) -> Notices:
        """A large, easy background can meet the coverage by itself, and leave a small class with next to none."""
        chosen, over, found = self.of(held_out), self.truth.over, Notices()
        sets, labels = fit.apply(raw.take(chosen), coverage)["prediction_set"], self.labels[chosen]
        if (empty := float(self.by_row(sets.sum(axis=1) == 0, chosen).mean())) >= FEW_EMPTY:
            found.add(
                "empty-sets",
                f"at a coverage of {coverage:g}, {empty:.0%} of the {over} get an empty set, and abstain. Ask for a "
                "coverage above the model's accuracy, or give --sets aps.",
            )
        sizes = np.bincount(labels)
        shares = np.where(sizes >= _FEWEST_OF_A_CLASS, np.bincount(labels, of_labels(sets, labels)) / sizes.clip(1), 1)
        if shares[worst := int(shares.argmin())] < coverage - _SHORTFALL:
            found.add(
                "class-coverage",
                f"the coverage holds over all classes together: of the held-out {over} of class "
                f"{class_names[worst] if class_names else worst}, only {shares[worst]:.0%} are covered.",
            )
        return found

    def located(self, row: int, grid: tuple[int, ...]) -> tuple[slice, tuple[Array, ...]]:
        """A row's part of the sample, and an index of those pixels in an output of the shape `grid`."""
        part, cells = slice(*np.searchsorted(self.owner, [row, row + 1])), self.truth.cells(row, grid)
        spots = np.unravel_index(self.spots[part], tuple(map(len, cells)))
        return part, tuple(along[at] for along, at in zip(cells, spots, strict=True))


def ignored(index: int | None, classes: int) -> int:
    """The label that does not count, beside the negative ones."""
    return index if index is not None else USUALLY_IGNORED if classes <= USUALLY_IGNORED else -1


class Tally:
    """Exact counts over all labelled pixels, as [groups, 3, classes]: the right ones, the true and the predicted.

    A group is a row, until there are too many of those. Tokens are counted as one class.
    """

    MOST_GROUPS: Final = 1024

    def __init__(self, label_sample: LabelSample, classes: int) -> None:
        self._label_sample, self._classes = label_sample, classes if label_sample.truth.over == PIXELS else 1
        self.counts = np.zeros((min(len(label_sample.rows), self.MOST_GROUPS), 3, self._classes), np.int64)

    def add(self, row: int, truth: Array, predicted: Array) -> None:
        """`truth` is the row's map of classes, and `predicted` is shaped as the output's pixels."""
        if not (counted := truth >= 0).any():
            return
        actual, guessed = (
            truth[counted],
            predicted[np.ix_(*self._label_sample.truth.cells(row, predicted.shape))][counted],
        )
        group = self.counts[np.searchsorted(self._label_sample.rows, row) % len(self.counts)]
        for counts, values in zip(group, (actual[actual == guessed], actual, guessed), strict=True):
            counts += np.bincount(values, minlength=self._classes) if self._classes > 1 else len(values)
