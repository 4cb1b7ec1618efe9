"""How one method fares on each row, and the metrics that follow from that."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxdrop.calibration import metrics
from onnxdrop.calibration.fits import (
    LEAST_VARIANCE,
    ClassifierFit,
    Fit,
    Ints,
    Labels,
    RegressorFit,
    class_losses,
    gaussian_losses,
)
from onnxdrop.calibration.outputs import Raw, log_softmax
from onnxdrop.mc.estimate import Floats

# A regressor's answer counts as wrong when its error is among this share of the largest.
WORST_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class Scored:
    """Arrays with one entry a row. A field that the method or the task lacks is None.

    Attributes:
        risk: 1 for a wrong class and 0 for a right one, or the mean squared error.
        uncertainty: the probability of the other classes, or the mean variance.
        ranking: orders the rows as `uncertainty` does, and can be compared between fits.
        within: see `metrics.within_levels`.
        size: of the prediction set, or the mean width of the intervals.
    """

    risk: Floats
    uncertainty: Floats
    ranking: Floats
    loss: Floats | None = None
    brier: Floats | None = None
    within: Floats | None = None
    covered: NDArray[np.bool_] | None = None
    size: NDArray[Any] | None = None
    abstain: NDArray[np.bool_] | None = None

    def wrong(self, task: str) -> NDArray[np.bool_]:
        return self.risk > (0 if task == "classification" else np.quantile(self.risk, 1 - WORST_SHARE))


def score(task: str, raw: Raw, labels: Labels, fit: Fit | None, coverage: float, *, sampled: bool) -> Scored:
    """`fit` is None for an uncalibrated method, and `sampled` is False for one plain pass."""
    if task == "classification":
        assert not isinstance(fit, RegressorFit)
        return _score_classes(raw, labels, fit, coverage)
    assert not isinstance(fit, ClassifierFit)
    errors = labels - raw.center
    risk, doubt = (errors**2).mean(axis=1), uncertainty(task, raw, fit)
    if fit is None and not sampled:
        return Scored(risk=risk, uncertainty=doubt, ranking=doubt)
    std = fit.std(raw) if fit else np.sqrt(np.maximum(raw.spread, LEAST_VARIANCE))
    reach = std * (fit.conformal.threshold(coverage) if fit else metrics.normal_reach(coverage))
    return Scored(
        risk=risk,
        uncertainty=doubt,
        ranking=doubt,
        loss=gaussian_losses(errors, std),
        within=metrics.within_levels(errors / std),
        covered=np.all(np.abs(errors) <= reach, axis=1),
        size=2 * reach.mean(axis=1),
        abstain=fit.abstains(std) if fit else None,
    )


def uncertainty(task: str, raw: Raw, fit: Fit | None) -> Floats:
    if task == "classification":
        log_probs = fit.log_probs(raw) if isinstance(fit, ClassifierFit) else log_softmax(raw.center)
        others: Floats = -np.expm1(log_probs.max(axis=1))
        return others
    variance: Floats = (fit.std(raw) ** 2 if isinstance(fit, RegressorFit) else raw.spread).mean(axis=1)
    return variance


def _score_classes(raw: Raw, labels: Labels, fit: ClassifierFit | None, coverage: float) -> Scored:
    log_probs = fit.log_probs(raw) if fit else log_softmax(raw.center)
    losses, doubt = class_losses(log_probs, labels), uncertainty("classification", raw, fit)
    brier = np.exp(2 * log_probs).sum(axis=1) - 2 * np.exp(-losses) + 1
    scored = Scored(
        risk=(raw.center.argmax(axis=1) != labels).astype(np.float64),
        uncertainty=doubt,
        ranking=doubt,
        loss=losses,
        # By custom the score of two classes runs from 0 to 1, and that of more from 0 to 2.
        brier=brier / 2 if log_probs.shape[1] == 2 else brier,
    )
    if fit is None:
        return scored
    sets = fit.sets(log_probs, coverage)
    covered = sets[np.arange(len(labels)), labels]
    return dataclasses.replace(scored, covered=covered, size=sets.sum(axis=1), abstain=fit.abstains(sets))


def ranks(task: str, raw: Raw, fitted: Sequence[Fit | None], fit_of_row: Ints) -> Floats:
    """Each row's rank in uncertainty among all the rows, under its own fit.

    Uncertainties from different fits cannot be pooled: a fold with many errors leaves the others with few, and so gets
    the most confident fit. That would count against calibration, and would give a constant variance a ranking.
    """
    result = np.empty(len(fit_of_row))
    for index, fit in enumerate(fitted):
        doubt = uncertainty(task, raw, fit)
        ordered, own = np.sort(doubt), fit_of_row == index
        result[own] = (np.searchsorted(ordered, doubt[own], "left") + np.searchsorted(ordered, doubt[own], "right")) / 2
    return result


def gather(parts: Sequence[Scored], rows: Sequence[Ints]) -> Scored:
    """Put the scores of disjoint groups of rows back in the rows' order."""
    order = np.argsort(np.concatenate(rows))
    present = [field.name for field in dataclasses.fields(Scored) if getattr(parts[0], field.name) is not None]
    return Scored(**{name: np.concatenate([getattr(part, name) for part in parts])[order] for name in present})


def metrics_of(task: str, scored: Scored) -> dict[str, metrics.Metric]:
    """The metrics that apply, by name."""
    wrong = scored.wrong(task)
    found = {
        "error_auroc": metrics.auroc(scored.ranking, wrong),
        "aurc": metrics.aurc(scored.ranking, scored.risk),
    }
    if task == "classification":
        found["accuracy"] = metrics.mean(~wrong)
        found["calibration_error"] = metrics.calibration_error(1 - scored.uncertainty, wrong)
    else:
        found["rmse"] = metrics.root_mean(scored.risk)
    if scored.within is not None:
        found["calibration_error"] = metrics.interval_calibration_error(scored.within)
    means = {
        "log_loss": scored.loss,
        "brier": scored.brier,
        "coverage": scored.covered,
        "set_size" if task == "classification" else "width": scored.size,
        "abstain_rate": scored.abstain,
    }
    return found | {name: metrics.mean(values) for name, values in means.items() if values is not None}
