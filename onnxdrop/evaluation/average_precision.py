"""COCO's average precision, for images that a resample weighs."""

from typing import Final

import numpy as np

from onnxdrop.evaluation.metrics import shares
from onnxdrop.fits.detector import Judged
from onnxdrop.fits.fit import Ints
from onnxdrop.fits.hits import IGNORED
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats

# The intersections over union that it averages over, and the recalls at which it reads the precision.
LEVELS: Final = tuple(np.linspace(0.5, 0.95, 10).tolist())
_RECALLS: Final = np.linspace(0, 1, 101)
# Only so many of an image's detections count in each class.
_MOST_DETECTIONS: Final = 100


class AveragePrecision:
    """Of the `chosen` detections, which were matched at LEVELS.

    Args:
        there: [images, classes], the number of true objects.
        ranks: of the images. Of equal scores, that of the lower rank comes first.
    """

    def __init__(self, judged: Judged, chosen: Array, there: Array, ranks: Array) -> None:
        self._there = there.astype(np.float64)
        self._last: tuple[Ints, Floats] | None = None
        owner, classes, scores = (each[chosen] for each in (judged.owner, judged.classes, judged.found["confidence"]))
        order = np.lexsort((-scores, owner, classes))
        groups = (classes * len(there) + owner)[order]
        order = order[np.arange(len(order)) - np.searchsorted(groups, groups) < _MOST_DETECTIONS]
        order = order[np.lexsort((ranks[owner[order]], -scores[order], classes[order]))]
        partners, starts = judged.partners[:, chosen], np.searchsorted(classes[order], np.arange(there.shape[1] + 1))
        self._classes = {}
        for at in np.flatnonzero(there.any(axis=0)).tolist():
            own = order[starts[at] : starts[at + 1]]
            # The precision matters only at a detection that is right at some level. An ignored one moves it too.
            (special,) = (partners[:, own] != -1).any(axis=0).nonzero()
            self._classes[at] = owner[own], special, partners[:, own[special]]

    def by_class(self, counts: Ints) -> Floats:
        """[resamples, classes, levels], and NaN for a class that a resample has no object of."""
        if self._last and self._last[0] is counts:
            return self._last[1]
        found, totals = np.full((len(counts), self._there.shape[1], len(LEVELS)), np.nan), counts @ self._there
        for at, (owner, special, partners) in self._classes.items():
            weights = counts[:, owner]
            own, listed = weights[:, None, special], weights.cumsum(axis=1)[:, None, special]
            right = (own * (partners >= 0)).cumsum(axis=2)
            precision = right / np.maximum(listed - (own * (partners == IGNORED)).cumsum(axis=2), 1)
            best_onwards = np.maximum.accumulate(precision[..., ::-1], axis=2)[..., ::-1]
            # Each recall is read at the first detection that reaches it.
            reached = np.searchsorted(_RECALLS, right / np.maximum(totals[:, at, None, None], 1), side="right")
            means = (np.diff(reached, axis=2, prepend=0) * best_onwards).sum(axis=2) / len(_RECALLS)
            found[:, at] = np.where(totals[:, at, None] > 0, means, np.nan)
        self._last = counts, found
        return found

    def mean(self, counts: Ints) -> Floats:
        return _over_classes(self.by_class(counts).mean(axis=2))

    def at_half(self, counts: Ints) -> Floats:
        return _over_classes(self.by_class(counts)[..., 0])


def _over_classes(table: Floats) -> Floats:
    return shares(np.nansum(table, axis=1), np.isfinite(table).sum(axis=1))
