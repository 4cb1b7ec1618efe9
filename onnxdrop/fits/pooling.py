"""Summaries of rows from which no row can be read: each of their numbers is a mean over at least POOLED_ROWS."""

from typing import Final

import numpy as np

from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats

POOLED_ROWS: Final = 10
_MOST_AXES, _MOST_VALUES = 64, 1 << 16
# The share by which a covariance is moved towards that of a sphere of the same size.
_SHRINKAGE: Final = 0.3


def clipped(table: Floats) -> Floats:
    """With each column's few outermost values drawn in to the next. A mean would give away a row that is far out."""
    ordered, few = np.sort(table, axis=0), min(len(table) // POOLED_ROWS, POOLED_ROWS)
    return np.asarray(np.clip(table, ordered[few], ordered[-1 - few])) if few else table


def main_axes(points: Floats) -> Floats:
    """Rows A such that |gap|^2 - |A gap|^2 is, up to a factor, a gap's squared Mahalanobis distance.

    A whole covariance can give rows away: it spans them, and a column that one row alone uses is that row. So there
    is one principal axis for each POOLED_ROWS rows at most, and none that fewer rows than that carry. Zeros take the
    place of the others, so that the size depends on the width alone.
    """
    rows, width = points.shape
    gaps, axes = points - points.mean(axis=0), np.zeros((min(width, _MOST_AXES, _MOST_VALUES // width), width))
    sums, vectors = np.linalg.eigh(gaps.T @ gaps if width <= rows else gaps @ gaps.T)
    top = np.flatnonzero(sums > 1e-12 * sums[-1])[::-1][: min(len(axes), rows // POOLED_ROWS)]
    directions = vectors[:, top] if width <= rows else gaps.T @ vectors[:, top] / np.sqrt(sums[top])
    # Each axis is a weighted mean of the rows. These are the rows' shares in it, which add up to 1.
    shares = np.square(gaps @ directions) / sums[top]
    is_pooled = np.square(shares).sum(axis=0) * POOLED_ROWS <= 1
    directions, kept, total = directions[:, is_pooled], sums[top][is_pooled], sums.clip(0).sum()
    rest = (total - kept.sum()) / max(width - len(kept), 1)
    least, along = ((1 - _SHRINKAGE) * each + _SHRINKAGE * total / width for each in (rest, kept))
    axes[: len(kept)] = (directions * np.sqrt(np.maximum(1 - least / along, 0))).T
    return axes


def group_means(ordered: Array, most: int | None = None) -> tuple[Floats, Floats]:
    """Sorted values in up to `most` runs of at least POOLED_ROWS: the middle place of each, and its mean."""
    count = min(max(len(ordered) // POOLED_ROWS, 1), most or len(ordered))
    groups = np.array_split(np.arange(len(ordered)), count)
    return np.array([each.mean() for each in groups]), np.array([ordered[each].mean(dtype=float) for each in groups])
