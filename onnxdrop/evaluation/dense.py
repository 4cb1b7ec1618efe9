"""The figures of pixels and tokens. A resample draws whole rows, since those of one are not independent."""

from collections.abc import Mapping, Sequence
from typing import Final

import numpy as np

from onnxdrop.calibration.label_sample import LabelSample
from onnxdrop.evaluation import metrics
from onnxdrop.evaluation.evidence import MOST_LISTED
from onnxdrop.evaluation.scoring import Scored, metrics_of
from onnxdrop.fits.fit import Ints
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats
from onnxdrop.tasks.common.task import PIXELS

# A resample costs as much as the sample has pixels or tokens, so there are as few as for the largest tables.
RESAMPLES: Final = 200


def sample_metrics(scored: Scored, label_sample: LabelSample, tally: Array) -> dict[str, metrics.Metric]:
    """They take counts of the rows that have labels. In what the coverage governs, each row weighs the same."""
    _, owner, sizes = np.unique(label_sample.owner, return_inverse=True, return_counts=True)

    def of_rows(metric: metrics.Metric) -> metrics.Metric:
        return lambda counts: np.concatenate([metric(each[None, owner]) for each in counts])

    def pooled(values: Array) -> metrics.Metric:
        sums = np.bincount(owner, values)
        return lambda counts: counts @ sums / (counts @ sizes)

    def summed(counts: Ints) -> Array:
        # Where a group holds several rows, the first rows' counts serve as the weights of a Poisson bootstrap.
        return np.tensordot(counts[:, : len(tally)].astype(np.float64), tally, 1)

    def accuracy(counts: Ints) -> Floats:
        right, true, _ = summed(counts).sum(axis=2).T
        return np.asarray(right / true)

    found = {name: of_rows(metric) for name, metric in metrics_of(scored).items()} | {"accuracy": accuracy}
    means = {"log_loss": scored.loss, "brier": scored.brier}
    found |= {name: pooled(values) for name, values in means.items() if values is not None}
    shares = {"coverage": scored.covered, "set_size": scored.size, "abstain_rate": scored.abstain}
    found |= {name: metrics.mean(label_sample.by_row(values)) for name, values in shares.items() if values is not None}
    if label_sample.truth.over == PIXELS:
        found["mean_iou"] = lambda counts: np.nanmean(_iou(summed(counts)), axis=-1)
    return found


def class_iou(tallies: Mapping[str, Array], names: Sequence[str] | None) -> dict[str, dict[str, float | None]]:
    """By method, then by class. It is None for a class that is neither in the masks nor predicted."""
    found = {}
    for method, tally in tallies.items():
        values = _iou(tally.sum(axis=0)).tolist()
        keys = names if names and len(set(names)) == len(names) else list(map(str, range(len(values))))
        found[method] = {key: None if np.isnan(value) else value for key, value in zip(keys, values, strict=True)}
    return found


def basis(label_sample: LabelSample) -> str:
    """What the figures are measured on."""
    over, sample, labelled = label_sample.truth.over, len(label_sample.owner), label_sample.labelled
    exact = "accuracy and mean IoU count" if over == PIXELS else "accuracy counts"
    counted = (
        f"the figures count all {labelled:,} labelled {over}"
        if sample == labelled
        else f"{exact} all {labelled:,} labelled {over}, and the other figures a random {sample:,} of them"
    )
    return f"{counted}. Coverage, set size and abstain rate are means over rows, and the intervals resample rows."


def list_doubtful(scored: Scored, label_sample: LabelSample, captions: Mapping[int, str]) -> list[list[str]]:
    """The rows whose pixels or tokens calibrated MC is least sure of, on average."""
    assert scored.size is not None
    assert scored.covered is not None
    columns = [
        label_sample.by_row(each) for each in (1 - scored.uncertainty, 1 - scored.risk, scored.size, scored.covered)
    ]
    lines = [["row", *(["input"] if captions else []), "confidence", "accuracy", "set size", "coverage"]]
    for at in np.argsort(columns[0], kind="stable")[:MOST_LISTED]:
        row = int(label_sample.rows[at])
        lines.append([str(row), *([captions[row]] if captions else []), *(f"{each[at]:.3f}" for each in columns)])
    return lines


def _iou(counts: Array) -> Floats:
    """From [..., 3, classes], as a `Tally` counts."""
    right, true, predicted = np.moveaxis(counts, -2, 0)
    union = true + predicted - right
    return np.asarray(right / np.where(union > 0, union, np.nan))
