"""How one method fares on a detector's images. An image is the unit that is resampled, since its objects are alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxdrop.calibration.problem import Problem
from onnxdrop.evaluation import metrics
from onnxdrop.evaluation.average_precision import LEVELS, AveragePrecision
from onnxdrop.evaluation.by_class import keys_for
from onnxdrop.evaluation.evidence import MOST_LISTED, Listed
from onnxdrop.evaluation.scoring import Scored
from onnxdrop.fits.detector import INFORMATION, SCORE, SIZE, flat, judge
from onnxdrop.fits.fit import Fit, Ints, Raw
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats


@dataclass(frozen=True)
class ObjectFigures:
    """Of one class, over the `rows` that hold it. A figure is None if it has nothing to go by.

    `recall` and `coverage` are means over images of a share of the class's objects, as the guarantees are.
    """

    rows: int
    average_precision: float | None
    recall: float | None
    precision: float | None
    coverage: float | None


class JudgedObjects:
    """The detections in each fold of the images under that fold's fit, or with None as they are."""

    def __init__(
        self, problem: Problem, raw: Raw, folds: Sequence[Ints], fits: Sequence[Fit | None], coverage: float
    ) -> None:
        assert problem.annotations is not None
        self._images, self._columns = len(problem.labels), problem.columns
        owner, every = np.repeat(np.arange(self._images), list(map(len, raw.center))), flat(raw)
        scores = every.center[:, SCORE]
        found: dict[str, Array] = {"confidence": scores.copy(), "is_listed": scores >= problem.least_listed}
        for fold, fit in zip(folds, fits, strict=True):
            if fit is not None:
                own = np.isin(owner, fold)
                calibrated = fit.run(every.take(own), fit.parameters(coverage))
                found.setdefault("margin", np.zeros((len(scores), 4)))
                for name, values in found.items():
                    values[own] = calibrated[name]
        self._judged = judged = judge(raw, problem.labels, found, LEVELS)
        self._listed = found["is_listed"] & judged.counts
        self._found = self._listed & judged.is_right
        self._covered = self._found & (judged.errors <= found["margin"]).all(axis=1) if "margin" in found else None
        self._there = np.array([np.bincount(t.classes[~t.is_crowd], minlength=self._columns) for t in problem.labels])
        ranks = problem.annotations.ranks[problem.positions]
        self._precision = AveragePrecision(judged, found["is_listed"], self._there, ranks)
        self._precision_of_all = AveragePrecision(judged, np.ones(len(scores), bool), self._there, ranks)

    def metrics(self) -> dict[str, metrics.Metric]:
        judged, there = self._judged, self._there.sum(axis=1)
        found, listed = self._by_image(self._found), self._by_image(self._listed)
        gaps = np.zeros((self._images, metrics.BINS))
        chances = judged.found["confidence"][self._listed]
        cells = judged.owner[self._listed], metrics.confidence_bins(chances)
        np.add.at(gaps, cells, chances - judged.is_right[self._listed])
        measures = {
            "average_precision": self._precision.mean,
            "average_precision_50": self._precision.at_half,
            "average_precision_all": self._precision_of_all.mean,
            "recall": metrics.mean_of_known(metrics.shares(found, there)),
            "precision": metrics.ratio(found, listed),
            "log_loss": metrics.ratio(judged.losses(self._images), there),
            "calibration_error": lambda counts: metrics.shares(np.abs(counts @ gaps).sum(axis=1), counts @ listed),
        }
        if self._covered is not None:
            widths = (judged.found["margin"] / np.tile(judged.raw.center[:, SIZE], 2)).mean(axis=1)
            measures["coverage"] = metrics.mean_of_known(metrics.shares(self._by_image(self._covered), found))
            measures["margin"] = metrics.ratio(self._by_image(widths * self._found), found)
        return measures

    def scored(self) -> Scored:
        """With an entry for each listed detection."""
        chances, is_right = self._judged.found["confidence"][self._shown], self._judged.is_right[self._shown]
        return Scored(
            predicted=self._judged.classes[self._shown],
            risk=1.0 - is_right,
            uncertainty=1 - chances,
            ranking=1 - chances,
            brier=(chances - is_right) ** 2,
        )

    def spread(self) -> Floats:
        """The mutual information of each of those."""
        return np.asarray(self._judged.raw.spread[self._shown, INFORMATION])

    def figures(self, names: Sequence[str] | None) -> dict[str, ObjectFigures]:
        """For a calibrated method, and the classes that are there or are listed."""
        assert self._covered is not None
        found, listed, covered = map(self._by_image_and_class, (self._found, self._listed, self._covered))

        def mean_share(parts: Array, wholes: Array) -> Floats:
            return metrics.shares(np.nansum(metrics.shares(parts, wholes), axis=0), np.count_nonzero(wholes, axis=0))

        precision = self._precision.by_class(np.ones((1, self._images), np.int64))[0].mean(axis=1)
        right = metrics.shares(found.sum(axis=0), listed.sum(axis=0))
        table = np.stack([precision, mean_share(found, self._there), right, mean_share(covered, found)], axis=1)
        keys, rows = keys_for(names, self._columns), np.count_nonzero(self._there, axis=0)
        return {
            keys[at]: ObjectFigures(int(rows[at]), *(None if np.isnan(each) else each for each in table[at].tolist()))
            for at in np.flatnonzero(rows + listed.sum(axis=0)).tolist()
        }

    def confusion(self, names: Sequence[str] | None) -> list[list[str]]:
        return []

    def doubtful(self, positions: Ints, captions: Mapping[int, str]) -> Listed:
        """The images whose objects are, together, least certain to be right or wrong."""
        chances = self._judged.found["confidence"]
        rows = np.argsort(-self._by_image(chances * (1 - chances)), kind="stable")[:MOST_LISTED]
        counts = np.stack([self._there.sum(axis=1), *map(self._by_image, (self._listed, self._found))], axis=1)
        lines = [["row", *(["input"] if captions else []), "objects", "listed", "found"]]
        for row, position in zip(rows.tolist(), positions[rows].tolist(), strict=True):
            lines.append(
                [str(position), *([captions[position]] if captions else []), *map("{:.0f}".format, counts[row])]
            )
        return Listed(lines, positions[rows].tolist())

    @property
    def _shown(self) -> Array:
        return self._listed if self._listed.any() else self._judged.counts

    def _by_image(self, values: Array) -> Floats:
        return np.bincount(self._judged.owner, values, self._images).astype(np.float64)

    def _by_image_and_class(self, values: Array) -> Array:
        cells = self._judged.owner * self._columns + self._judged.classes
        return np.bincount(cells, values, self._there.size).reshape(self._there.shape)
