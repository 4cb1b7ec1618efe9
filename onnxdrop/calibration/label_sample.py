"""Outputs with a class or values for each pixel or token. "Pixels" below stands for both.

A seeded sample of each row's labelled pixels stands for the row, so a fit for rows serves, in bounded memory.
The pixels of one row are not independent. So rows are split, folded, resampled and counted, and pixels never are.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Final, NamedTuple, Self

import numpy as np

from onnxdrop.errors import InputError
from onnxdrop.fits.classifier import Cases
from onnxdrop.fits.fit import Ints, Labels, Raw
from onnxdrop.notices import Notices
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats
from onnxdrop.tasks.common.task import PIXELS

# The size of the sample over all rows. Every row still gives one place.
MOST_SAMPLED: Final = 1 << 17
MOST_VALUES: Final = 1 << 21
USUALLY_IGNORED: Final = 255


class Truth(ABC):
    """The labels of all the pixels of every row."""

    over: str
    has_classes = True

    @abstractmethod
    def labels(self, row: int) -> Array:
        """A map of the row's classes, with -1 for what does not count. Or one of [..., targets] values, with NaN."""

    @abstractmethod
    def cells(self, row: int, grid: tuple[int, ...]) -> tuple[Array, ...]:
        """For each axis of that map, where its entries lie along that axis of an output of the shape `grid`."""


class _Drawn(NamedTuple):
    """One row's part of a sample."""

    spots: Ints
    labels: Labels
    stands_for: Floats


def _draw(labels: Labels, groups: Sequence[Ints], most: int, generator: np.random.Generator) -> _Drawn:
    """Up to `most` of each group of spots."""
    parts = [np.sort(generator.choice(each, most, replace=False)) if len(each) > most else each for each in groups]
    shares = [len(group) / max(len(part), 1) for group, part in zip(groups, parts, strict=True)]
    spots = np.concatenate(parts)
    return _Drawn(spots, labels[spots], np.repeat(shares, list(map(len, parts))))


@dataclass(frozen=True)
class LabelSample:
    """The sample, in the order of the rows.

    Attributes:
        owner: each place's row.
        spots: where each lies in its row's map of classes, flattened.
        stands_for: how many of its row's pixels each was drawn from among.
        strata: a second sample, with equally many of each class in a row. The first can miss a small object.
    """

    truth: Truth
    owner: Ints
    spots: Ints
    labels: Labels
    stands_for: Floats
    strata: "LabelSample | None" = None

    @classmethod
    def sample(cls, truth: Truth, rows: int, classes: int, seed: int, left_out: range, notices: Notices) -> Self:
        most = max(min(MOST_SAMPLED, MOST_VALUES // classes) // rows, 1)
        evenly, by_class = [], []
        for row in range(rows):
            found, generator = truth.labels(row), np.random.default_rng([seed % 2**64, row])
            found = found.ravel().astype(np.int64) if truth.has_classes else found.reshape(-1, classes)
            is_labelled = found >= 0 if truth.has_classes else np.isfinite(found).all(axis=1)
            spots = np.flatnonzero(is_labelled & (row not in left_out))
            evenly.append(_draw(found, [spots], most, generator))
            if truth.has_classes and len(spots) > most:
                counts = np.bincount(found[spots])
                groups = np.split(spots[np.argsort(found[spots], kind="stable")], counts[counts > 0].cumsum()[:-1])
                by_class.append(_draw(found, groups, max(most // len(groups), 1), generator))
            elif truth.has_classes:
                by_class.append(evenly[-1])
        sizes = np.array([len(each.spots) for each in evenly])
        if not sizes.any():
            raise InputError(f"all the labels of the {truth.over} are ignored. Check the labels and --ignore-index.")
        if len(empty := np.setdiff1d(np.flatnonzero(sizes == 0), left_out)):
            notices.add(
                "unlabelled-rows",
                f"{len(empty):,} of the {rows:,} rows have no labelled {truth.over}, and are left out; the first is "
                f"row {empty[0]}, counting from 0.",
            )
        return replace(cls._joined(truth, evenly), strata=cls._joined(truth, by_class) if by_class else None)

    @classmethod
    def _joined(cls, truth: Truth, drawn: Sequence[_Drawn]) -> Self:
        owner = np.repeat(np.arange(len(drawn)), [len(each.spots) for each in drawn])
        spots, labels, stands_for = map(np.concatenate, zip(*drawn, strict=True))
        return cls(truth, owner, spots, labels, stands_for)

    @property
    def labelled(self) -> int:
        """The number of pixels that were sampled from."""
        return round(float(self.stands_for.sum()))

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

    def cases(self, raw: Raw, rows: Ints) -> Cases:
        """Those of these rows, from the predictions for the whole sample."""
        chosen = self.of(rows)
        return Cases(raw.take(chosen), self.labels[chosen], self.owner[chosen], self.stands_for[chosen])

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
