"""The rows behind an evaluation's figures, as its report shows them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxdrop.evaluation.scoring import Scored
from onnxdrop.fits.fit import Ints, Labels, Raw
from onnxdrop.tasks.common.estimate import Floats

MOST_LISTED = 20


@dataclass(frozen=True, kw_only=True)
class ChartData:
    """What the charts draw.

    Attributes:
        scored: by method.
        spread: by row, the mutual information or the standard deviation of the samples.
        convergence: the uncalibrated log loss or RMSE, by the number of samples.
        doubtful: a table of the most uncertain rows, with the header first.
        over: what `scored` and `spread` have an entry for.
    """

    classes: bool
    scored: Mapping[str, Scored]
    spread: Floats
    convergence: Mapping[int, float]
    doubtful: list[list[str]]
    risk: float | None
    over: str


def list_doubtful(
    raw: Raw,
    scored: Scored,
    labels: Labels,
    positions: Ints,
    captions: Mapping[int, str],
    class_names: Sequence[str] | None,
) -> list[list[str]]:
    """The rows that calibrated MC is least sure of. Its spread breaks ties."""
    classes = scored.classes
    header = ["label", "predicted", "confidence", "set size"] if classes else ["label", "predicted", "std", "width"]
    lines = [["row", *(["input"] if captions else []), *header, "covered"]]
    assert scored.size is not None
    assert scored.covered is not None
    for row in np.lexsort((-raw.spread.mean(axis=1), -scored.uncertainty))[:MOST_LISTED].tolist():
        if classes:
            cells = [class_names[each] if class_names else str(each) for each in (labels[row], scored.predicted[row])]
            cells += [f"{1 - scored.uncertainty[row]:.3f}", str(scored.size[row])]
        else:
            cells = [_few(labels[row]), _few(raw.center[row])]
            cells += [f"{np.sqrt(scored.uncertainty[row]):.4g}", f"{scored.size[row]:.4g}"]
        position = int(positions[row])
        lines.append(
            [str(position), *([captions[position]] if captions else []), *cells, "yes" if scored.covered[row] else "no"]
        )
    return lines


def _few(values: Floats) -> str:
    return ", ".join(f"{value:.4g}" for value in values[:4]) + (", ..." if len(values) > 4 else "")
