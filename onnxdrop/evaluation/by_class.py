"""How a method fares in each class or label, and which it takes for which."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from onnxdrop.evaluation import metrics
from onnxdrop.evaluation.scoring import Scored
from onnxdrop.fits.fit import Ints, Labels
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats

# A confusion matrix has at most so many classes, and joins the others.
MOST_CONFUSED: Final = 30


@dataclass(frozen=True)
class ClassFigures:
    """Over the `rows` that hold the class, and None if there are none. `precision` is over its predictions.

    For pixels or tokens, the others are means over those rows of a share of the class's own.
    """

    rows: int
    recall: float | None
    precision: float | None
    coverage: float | None
    set_size: float | None
    answered: float | None


@dataclass(frozen=True)
class Judged:
    """Predictions beside their labels, of `count` classes. Each has its row, and stands for `weights` pixels."""

    scored: Scored
    labels: Labels
    count: int
    owner: Ints
    weights: Floats

    def metrics(self) -> dict[str, metrics.Metric]:
        """Of what there is to find: labels, or pixels of any class but 0. The recall is a mean over rows."""
        rows = np.unique(self.owner, return_inverse=True)[1]
        true, predicted = (each.reshape(len(rows), -1) > 0 for each in (self.labels, self.scored.predicted))
        right, there, called = (
            np.bincount(rows, self.weights * each.sum(axis=1)) for each in (true & predicted, true, predicted)
        )
        return {
            "recall": metrics.mean_of_known(metrics.shares(right, there)),
            "precision": metrics.ratio(right, called),
        }

    def figures(self, names: Sequence[str] | None) -> dict[str, ClassFigures]:
        """For a calibrated method."""
        scored = self.scored
        assert scored.covered is not None
        assert scored.size is not None
        assert scored.abstain is not None
        (entries, classes), (guesses, guessed) = _cases(self.labels), _cases(scored.predicted)
        if scored.sets is None:
            right, covered = scored.predicted == classes, scored.covered
        else:
            right, covered = scored.predicted[entries, classes], scored.sets[entries, classes]
        pairs, pair_of, sizes = np.unique(
            self.owner[entries] * self.count + classes, return_inverse=True, return_counts=True
        )
        rows = np.bincount(pairs % self.count, minlength=self.count)

        def mean(values: Array) -> Floats:
            return metrics.shares(np.bincount(classes, values / sizes[pair_of], self.count), rows)

        hits = np.bincount(classes, right * self.weights[entries], self.count)
        precision = metrics.shares(hits, np.bincount(guessed, self.weights[guesses], self.count))
        table = np.stack(
            [mean(right), precision, *map(mean, (covered, scored.size[entries], ~scored.abstain[entries]))], 1
        )
        return {
            key: ClassFigures(count, *(None if np.isnan(value) else value for value in line))
            for key, count, line in zip(keys_for(names, self.count), rows.tolist(), table.tolist(), strict=True)
        }

    def confusion(self, names: Sequence[str] | None) -> list[list[str]]:
        """As text, with the header first. Of many classes, those in the most errors have their own line."""
        keys, predicted = keys_for(names, self.count), self.scored.predicted
        if self.labels.ndim > 1:
            counts = np.stack(
                [((self.labels == true) & (predicted == said)).sum(axis=0) for true in (1, 0) for said in (1, 0)], 1
            )
            shown = np.sort(np.argsort(-counts[:, 1:3].sum(axis=1), kind="stable")[:MOST_CONFUSED])
            lines = []
            for at in shown.tolist():
                lines += [[keys[at], *map(str, counts[at, :2])], [f"not {keys[at]}", *map(str, counts[at, 2:])]]
            return [["", "predicted", "not predicted"], *lines]
        errors = self.weights * (predicted != self.labels)
        involved = np.bincount(self.labels, errors, self.count) + np.bincount(predicted, errors, self.count)
        shown = np.sort(np.argsort(-involved, kind="stable")[:MOST_CONFUSED])
        titles = [keys[at] for at in shown] + ["(others)"] * (len(shown) < self.count)
        place = np.full(self.count, len(shown))
        place[shown] = np.arange(len(shown))
        cells = np.bincount(place[self.labels] * len(titles) + place[predicted], self.weights, len(titles) ** 2)
        counts = np.rint(cells).astype(np.int64).reshape(len(titles), -1)
        return [["", *titles], *([title, *map(str, line)] for title, line in zip(titles, counts, strict=True))]


def keys_for(names: Sequence[str] | None, count: int) -> Sequence[str]:
    """The classes' names if those tell them apart, and else their numbers."""
    return names if names and len(set(names)) == len(names) else list(map(str, range(count)))


def _cases(answers: Labels) -> tuple[Array, Array]:
    """Each entry with its class, or with each of its labels."""
    if answers.ndim == 1:
        return np.arange(len(answers)), answers
    entries, labels = np.nonzero(answers)
    return entries, labels
