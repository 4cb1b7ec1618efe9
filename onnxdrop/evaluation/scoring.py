"""How one method fares on each row, and the metrics that follow from that."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxdrop.evaluation import metrics
from onnxdrop.fits.classifier import ClassifierFit
from onnxdrop.fits.fit import Fit, Ints, Labels, Raw
from onnxdrop.fits.regressor import LEAST_VARIANCE, gaussian_losses
from onnxdrop.fits.scaling import of_labels
from onnxdrop.tasks.common.estimate import Floats
from onnxdrop.tasks.common.task import LABELS

# A regressor's answer counts as wrong when its error is among this share of the largest.
WORST_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class Scored:
    """Arrays with one entry a row. A field that the method or the task lacks is None.

    Attributes:
        predicted: the class, 0 or 1 for each label, or the targets.
        risk: 1 for a wrong class or any wrong label and else 0, or the mean squared error.
        uncertainty: the probability of any other answer, or the mean variance.
        ranking: orders the rows as `uncertainty` does, and can be compared between fits.
        within: see `metrics.within_levels`.
        covered: whether the set or interval holds the truth. Of labels, the share of the true ones, or NaN for none.
        sets: for labels, which of them each set holds.
        size: of the prediction set, or the mean width of the intervals.
        mistaken: wrong, in the sense of a risk.
    """

    predicted: NDArray[Any]
    risk: Floats
    uncertainty: Floats
    ranking: Floats
    loss: Floats | None = None
    brier: Floats | None = None
    within: Floats | None = None
    covered: NDArray[Any] | None = None
    sets: NDArray[np.bool_] | None = None
    size: NDArray[Any] | None = None
    abstain: NDArray[np.bool_] | None = None
    mistaken: NDArray[np.bool_] | None = None

    @property
    def classes(self) -> bool:
        return self.brier is not None

    def wrong(self) -> NDArray[np.bool_]:
        return self.risk > (0 if self.classes else np.quantile(self.risk, 1 - WORST_SHARE))


def score(
    kind: type[Fit], raw: Raw, labels: Labels, fit: Fit | None, coverage: float, *, sampled: bool,
    risk: float | None = None, novel: NDArray[np.bool_] | None = None,
) -> Scored:  # fmt: skip
    """`fit` is None for an uncalibrated method, and `sampled` is False for one plain pass."""
    found, doubt = fit.apply(raw, coverage, risk, novel) if fit else {}, uncertainty(kind, raw, fit, coverage)
    mistaken = fit.wrong(raw, labels, fit.risk.max_error) if fit and fit.risk else None
    if issubclass(kind, ClassifierFit):
        scaled = fit if isinstance(fit, ClassifierFit) else kind.unfitted()
        table, predicted, sets = scaled.scores(raw), scaled.predicted(raw), found.get("prediction_set")
        losses = of_labels(table, labels)
        brier = np.exp(-2 * table).sum(axis=-1) - 2 * np.exp(-losses) + 1
        return Scored(
            predicted=predicted,
            risk=np.asarray(_by_row(predicted != labels).any(axis=1), np.float64),
            uncertainty=doubt,
            ranking=doubt,
            loss=_by_row(losses).mean(axis=1),
            # By custom the score of two classes runs from 0 to 1, and that of more from 0 to 2.
            brier=_by_row(brier / 2 if table.shape[-1] == 2 else brier).mean(axis=1),
            covered=None if sets is None else _covered(sets, labels),
            sets=sets if kind.calibrator == LABELS else None,
            size=None if sets is None else sets.sum(axis=1),
            abstain=found.get("abstain"),
            mistaken=mistaken,
        )
    errors = labels - raw.center
    scored = Scored(predicted=raw.center, risk=(errors**2).mean(axis=1), uncertainty=doubt, ranking=doubt)
    if fit is None and not sampled:
        return scored
    std = found["predictive_std"] if fit else np.sqrt(np.maximum(raw.spread, LEAST_VARIANCE))
    reach = std * metrics.normal_reach(coverage)
    lower, upper = found.get("lower", raw.center - reach), found.get("upper", raw.center + reach)
    return dataclasses.replace(
        scored,
        loss=gaussian_losses(errors, std),
        within=metrics.within_levels(errors / std),
        covered=np.all((lower <= labels) & (labels <= upper), axis=1),
        size=(upper - lower).mean(axis=1),
        abstain=found.get("abstain"),
        mistaken=mistaken,
    )


def _by_row(values: NDArray[Any]) -> NDArray[Any]:
    return values.reshape(len(values), -1)


def _covered(sets: NDArray[Any], labels: Labels) -> NDArray[Any]:
    if labels.ndim == 1:
        return of_labels(sets, labels)
    return metrics.shares((sets * labels).sum(axis=1), labels.sum(axis=1))


def uncertainty(kind: type[Fit], raw: Raw, fit: Fit | None, coverage: float) -> Floats:
    if issubclass(kind, ClassifierFit):
        others: Floats = -np.expm1(-(fit or kind.unfitted()).doubt(raw))
        return others
    variance: Floats = (fit.apply(raw, coverage)["predictive_std"] ** 2 if fit else raw.spread).mean(axis=1)
    return variance


def ranks(kind: type[Fit], raw: Raw, fitted: Sequence[Fit | None], fit_of_row: Ints, coverage: float) -> Floats:
    """Each row's rank in uncertainty among all the rows, under its own fit.

    Uncertainties from different fits cannot be pooled: a fold with many errors leaves the others with few, and so gets
    the most confident fit. That would count against calibration, and would give a constant variance a ranking.
    """
    result = np.empty(len(fit_of_row))
    for index, fit in enumerate(fitted):
        doubt = uncertainty(kind, raw, fit, coverage)
        ordered, own = np.sort(doubt), fit_of_row == index
        result[own] = (np.searchsorted(ordered, doubt[own], "left") + np.searchsorted(ordered, doubt[own], "right")) / 2
    return result


def gather(parts: Sequence[Scored], rows: Sequence[Ints]) -> Scored:
    """Put the scores of disjoint groups of rows back in the rows' order."""
    order = np.argsort(np.concatenate(rows))
    present = [field.name for field in dataclasses.fields(Scored) if getattr(parts[0], field.name) is not None]
    return Scored(**{name: np.concatenate([getattr(part, name) for part in parts])[order] for name in present})


def metrics_of(scored: Scored) -> dict[str, metrics.Metric]:
    """The metrics that apply, by name."""
    wrong = scored.wrong()
    found = {
        "error_auroc": metrics.auroc(scored.ranking, wrong),
        "aurc": metrics.aurc(scored.ranking, scored.risk),
    }
    if scored.classes:
        found["accuracy"] = metrics.mean(~wrong)
        found["calibration_error"] = metrics.calibration_error(1 - scored.uncertainty, wrong)
    else:
        found["rmse"] = metrics.root_mean(scored.risk)
    if scored.within is not None:
        found["calibration_error"] = metrics.interval_calibration_error(scored.within)
    if scored.abstain is not None and scored.mistaken is not None:
        found["answered_error"] = metrics.mean_where(scored.mistaken, ~scored.abstain)
    if scored.covered is not None:
        found["coverage"] = metrics.mean_of_known(scored.covered)
    means = {
        "log_loss": scored.loss,
        "brier": scored.brier,
        "set_size" if scored.classes else "width": scored.size,
        "abstain_rate": scored.abstain,
    }
    return found | {name: metrics.mean(values) for name, values in means.items() if values is not None}
