"""The rows behind an evaluation's figures, as its report shows them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxdrop.evaluation.scoring import Scored
from onnxdrop.fits.fit import Ints, Labels, Raw
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats

MOST_LISTED = 20


class Listed(NamedTuple):
    """A table with the header first, and the position in the input of each line's row."""

    lines: list[list[str]]
    rows: list[int]


@dataclass(frozen=True, kw_only=True)
class ChartData:
    """What the charts draw.

    Attributes:
        scored: by method.
        spread: by row, the mutual information or the standard deviation of the samples.
        convergence: the uncalibrated log loss or RMSE, by the number of samples.
        doubtful: a table of the most uncertain rows, with the header first.
        thumbnails: a small picture of each of those, if they are images.
        confusion: a table of how often each class is taken for each, if there are classes or labels.
        over: what `scored` and `spread` have an entry for.
    """

    classes: bool
    scored: Mapping[str, Scored]
    spread: Floats
    convergence: Mapping[int, float]
    doubtful: list[list[str]]
    thumbnails: list[Array]
    confusion: list[list[str]]
    risk: float | None
    over: str


def list_doubtful(
    raw: Raw,
    scored: Scored,
    labels: Labels,
    positions: Ints,
    captions: Mapping[int, str],
    class_names: Sequence[str] | None,
) -> Listed:
    """The rows that calibrated MC is least sure of. Its spread breaks ties."""
    classes = scored.classes
    header = ["label", "predicted", "confidence", "set size"] if classes else ["label", "predicted", "std", "width"]
    lines = [["row", *(["input"] if captions else []), *header, "covered"]]
    assert scored.size is not None
    assert scored.covered is not None
    rows = np.lexsort((-raw.spread.mean(axis=1), -scored.uncertainty))[:MOST_LISTED]
    for row in rows.tolist():
        if classes:
            cells = [_named(each, class_names) for each in (labels[row], scored.predicted[row])]
            cells += [f"{1 - scored.uncertainty[row]:.3f}", str(scored.size[row])]
        else:
            cells = [_few(labels[row]), _few(raw.center[row])]
            cells += [f"{np.sqrt(scored.uncertainty[row]):.4g}", f"{scored.size[row]:.4g}"]
        position = int(positions[row])
        lines.append(
            [
                str(position),
                *([captions[position]] if captions else []),
                *cells,
                "no" if scored.covered[row] < 1 else "yes",
            ]
        )
    return Listed(lines, positions[rows].tolist())


def _named(answer: Array, class_names: Sequence[str] | None) -> str:
    """A class, or the labels that apply."""
    chosen = np.flatnonzero(answer).tolist() if answer.ndim else [int(answer)]
    return ", ".join(class_names[each] if class_names else str(each) for each in chosen)


def _few(values: Floats) -> str:
    return ", ".join(f"{value:.4g}" for value in values[:4]) + (", ..." if len(values) > 4 else "")
