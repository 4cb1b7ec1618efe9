"""A detector's statistics."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Estimate, Floats


@dataclass(frozen=True, kw_only=True)
class Detections(Estimate):
    """A detector's objects, each shaped [rows, objects, ...] with the likeliest first, and padded with NaN.

    `mean` is the box, as x1, y1, x2, y2 in the pixels of the model's input, and `std` the spread of each.

    Attributes:
        share: of the samples, those that found the object.
        score: what ranks the objects: the best class's mean score over all the samples. Where boxes are matched,
            `mean`, `std` and `probs` are only over those that found the object, and the others count here as 0.
    """

    share: Floats
    score: Floats


def by_row(fields: Mapping[str, Array], row: Array, rows: int) -> dict[str, Any]:
    """From fields that run over the objects of all rows, in the order of each object's `row`."""
    counts = np.bincount(row, minlength=rows)
    place = np.arange(len(row)) - (counts.cumsum() - counts)[row]
    padded = {name: np.full((rows, counts.max(initial=0), *v.shape[1:]), np.nan) for name, v in fields.items()}
    for name, values in fields.items():
        padded[name][row, place] = values
    return padded
