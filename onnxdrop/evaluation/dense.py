"""The figures of pixels and tokens. A resample draws whole rows, since those of one are not independent."""

from collections.abc import Mapping, Sequence
from typing import Final

import numpy as np

from onnxdrop.calibration.label_sample import LabelSample
from onnxdrop.evaluation import metrics
from onnxdrop.evaluation.by_class import Judged, keys_for
from onnxdrop.evaluation.evidence import MOST_LISTED, Listed
from onnxdrop.evaluation.scoring import Scored, metrics_of
from onnxdrop.fits.fit import Ints
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Floats
from onnxdrop.tasks.common.task import PIXELS

# A resample costs as much as the sample has pixels or tokens, so there are as few as for the largest tables.
RESAMPLES: Final = 200


def sample_metrics(scored: Scored, label_sample: LabelSample, tally: Array | None) -> dict[str, metrics.Metric]:
    """They take counts of the rows that have labels. In what the coverage governs, each row weighs the same."""
    _, owner, sizes = np.unique(label_sample.owner, return_inverse=True, return_counts=True)

    def of_rows(metric: metrics.Metric) -> metrics.Metric:
        return lambda counts: np.concatenate([metric(each[None, owner]) for each in counts])

    def summed(counts: Ints) -> Array:
        assert tally is not None
        # Where a group holds several rows, the first rows' counts serve as the weights of a Poisson bootstrap.
        return np.tensordot(counts[:, : len(tally)].astype(np.float64), tally, 1)

    def accuracy(counts: Ints) -> Floats:
        right, true, _ = summed(counts).sum(axis=2).T
        return np.asarray(right / true)

    found = {name: of_rows(metric) for name, metric in metrics_of(scored).items()}
    means = {"log_loss": scored.loss, "brier": scored.brier}
    found |= {
        name: metrics.ratio(np.bincount(owner, values), sizes) for name, values in means.items() if values is not None
    }
    shares = {"coverage": scored.covered, "abstain_rate": scored.abstain}
    shares["set_size" if scored.classes else "width"] = scored.size
    found |= {name: metrics.mean(label_sample.by_row(values)) for name, values in shares.items() if values is not None}
    if tally is not None:
        found["accuracy"] = accuracy
    if tally is not None and label_sample.truth.over == PIXELS:
        found["mean_iou"] = lambda counts: np.nanmean(_iou(summed(counts)), axis=-1)
    return found


def moved_tally(tally: Array, judged: Judged, before: Ints) -> Array:
    """The exact counts from `before` a fit that changes predictions, plus the changes that a sample shows."""
    moved, groups = tally.astype(np.float64), np.unique(judged.owner, return_inverse=True)[1] % len(tally)
    for predicted, sign in ((judged.scored.predicted, 1), (before, -1)):
        cells, weights = (groups, predicted * (tally.shape[2] > 1)), sign * judged.weights
        np.add.at(moved[:, 0], cells, weights * (predicted == judged.labels))
        np.add.at(moved[:, 2], cells, weights)
    return moved


def class_iou(tallies: Mapping[str, Array], names: Sequence[str] | None) -> dict[str, dict[str, float | None]]:
    """By method, then by class. It is None for a class that is neither in the masks nor predicted."""
    found = {}
    for method, tally in tallies.items():
        values = _iou(tally.sum(axis=0)).tolist()
        keys = keys_for(names, len(values))
        found[method] = {key: None if np.isnan(value) else value for key, value in zip(keys, values, strict=True)}
    return found


def basis(label_sample: LabelSample) -> str:
    """What the figures are measured on."""
    over, sample, labelled = label_sample.truth.over, len(label_sample.owner), label_sample.labelled
    part = "all" if sample == labelled else f"a random {sample:,} of the"
    counted = f"the figures count {part} {labelled:,} labelled {over}"
    if sample < labelled and label_sample.truth.has_classes:
        exact = "accuracy and mean IoU count" if over == PIXELS else "accuracy counts"
        counted += f"; {exact} them all, but for the predictions that a fit changes"
    return f"{counted}. Coverage, size and abstain rate are means over rows, and the intervals resample rows."


def list_doubtful(scored: Scored, label_sample: LabelSample, captions: Mapping[int, str]) -> Listed:
    """The rows whose pixels or tokens calibrated MC is least sure of, on average."""
    assert scored.size is not None
    assert scored.covered is not None
    doubt, risk, size, covered = map(
        label_sample.by_row, (scored.uncertainty, scored.risk, scored.size, scored.covered)
    )
    if scored.classes:
        columns = {"confidence": 1 - doubt, "accuracy": 1 - risk, "set size": size, "coverage": covered}
    else:
        columns = {"std": np.sqrt(doubt), "RMSE": np.sqrt(risk), "width": size, "coverage": covered}
    lines, chosen = (
        [["row", *(["input"] if captions else []), *columns]],
        np.argsort(-doubt, kind="stable")[:MOST_LISTED],
    )
    rows = label_sample.rows[chosen].tolist()
    for at, row in zip(chosen, rows, strict=True):
        lines.append(
            [str(row), *([captions[row]] if captions else []), *(f"{each[at]:.3f}" for each in columns.values())]
        )
    return Listed(lines, rows)


def _iou(counts: Array) -> Floats:
    """From [..., 3, classes], as a `Tally` counts."""
    right, true, predicted = np.moveaxis(counts, -2, 0)
    union = true + predicted - right
    return metrics.shares(right, union)
