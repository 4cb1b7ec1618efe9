"""Comparing the four methods on the same bootstrap resamples, and the verdict."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from onnxdrop.evaluation.metrics import Metric
from onnxdrop.fits.fit import Ints
from onnxdrop.options.decision import Decision
from onnxdrop.tasks.common.estimate import Floats

METHODS = {
    "one_pass": "one pass",
    "one_pass_calibrated": "one pass, calibrated",
    "monte_carlo": "MC",
    "monte_carlo_calibrated": "MC, calibrated",
}
BASELINE, CANDIDATE = "one_pass_calibrated", "monte_carlo_calibrated"

# In the table's order: the title, and the sign of an improvement, or 0 where neither way is one.
TITLES = {
    "accuracy": ("accuracy", 1),
    "mean_iou": ("mean IoU", 1),
    "average_precision": ("mAP", 1),
    "average_precision_50": ("mAP at 0.5", 1),
    "average_precision_all": ("mAP with faint objects", 1),
    "recall": ("recall", 0),
    "precision": ("precision", 1),
    "rmse": ("RMSE", -1),
    "log_loss": ("log loss", -1),
    "brier": ("Brier score", -1),
    "calibration_error": ("calibration error", -1),
    "error_auroc": ("error AUROC", 1),
    "aurc": ("risk-coverage area", -1),
    "ood_auroc": ("OOD AUROC", 1),
    "ood_auroc_mutual_information": ("OOD AUROC by MI", 1),
    "coverage": ("coverage", 0),
    "set_size": ("set size", 0),
    "width": ("interval width", 0),
    "margin": ("margin over size", 0),
    "abstain_rate": ("abstain rate", 0),
    "answered": ("share answered", 1),
    "answered_error": ("error if answered", 0),
    "ood_answered": ("OOD answered", 0),
}

CONFIDENCE = 0.95
MOST_RESAMPLES = 2000
# Paired rows can prove a difference that is too small for anyone to care about. In nats, or points of AUROC.
NEGLIGIBLE = 0.001
# The same for a share of rows or of labels. It also moves by about that much from one fit to the next.
NEGLIGIBLE_SHARE = 0.01


@dataclass(frozen=True)
class Figure:
    """A value, and its 95% bootstrap interval."""

    value: float
    low: float
    high: float

    def text(self, *, signed: bool = False) -> str:
        largest = max(abs(self.low), abs(self.high))
        decimals = 4 if 0 < largest < 0.01 else 3 if largest < 10 else 1 if largest < 1000 else 0
        style = ("+" if signed else "") + ("z.2e" if largest >= 1e6 or 0 < largest < 0.001 else f"z.{decimals}f")
        return f"{self.value:{style}} [{self.low:{style}}, {self.high:{style}}]"


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One metric by method, or None where it is undefined. `difference` is calibrated MC minus calibrated one pass."""

    one_pass: Figure | None
    one_pass_calibrated: Figure | None
    monte_carlo: Figure | None
    monte_carlo_calibrated: Figure | None
    difference: Figure | None


def compare(
    measures: Mapping[str, Mapping[str, Metric]], rows: int, ood_rows: int, seed: int, most: int = MOST_RESAMPLES
) -> dict[str, Comparison]:
    """`measures` holds each method's metrics. Those named `ood...` see the `ood_rows` after the labelled rows."""
    draws: dict[tuple[str, str], list[Floats]] = defaultdict(list)
    for counts in _resamples(rows, ood_rows, seed, most):
        for method, named in measures.items():
            for name, metric in named.items():
                draws[name, method].append(metric(counts if name.startswith("ood") else counts[:, :rows]))
    joined = {key: np.concatenate(parts) for key, parts in draws.items()}
    result = {}
    for name in TITLES:
        values = {method: joined.get((name, method)) for method in METHODS}
        baseline, candidate = values[BASELINE], values[CANDIDATE]
        if any(each is not None for each in values.values()):
            difference = None if baseline is None or candidate is None else candidate - baseline
            found = {method: _figure(each) for method, each in values.items()}
            result[name] = Comparison(**found, difference=_figure(difference))
    return result


def figures(measures: Mapping[str, Metric], rows: int, ood_rows: int, seed: int) -> dict[str, Figure | None]:
    """Of metrics that see all the rows, on the same resamples as `compare`."""
    draws = [[metric(counts) for metric in measures.values()] for counts in _resamples(rows, ood_rows, seed)]
    return {
        name: _figure(np.concatenate(parts)) for name, parts in zip(measures, zip(*draws, strict=True), strict=True)
    }


def _resamples(rows: int, ood_rows: int, seed: int, most: int = MOST_RESAMPLES) -> Iterator[Ints]:
    """Counts in chunks that stay in cache: first the rows as they are, then resamples, each group by itself."""
    total = rows + ood_rows
    yield np.ones((1, total), np.int64)
    generator = np.random.default_rng(seed % 2**64)
    resamples, chunk = min(max(10**7 // total, 200), most), max(2**15 // total, 1)
    for start in range(0, resamples, chunk):
        size = min(chunk, resamples - start)
        drawn = generator.integers(0, rows, (size, rows))
        if ood_rows:
            drawn = np.concatenate([drawn, generator.integers(rows, total, (size, ood_rows))], axis=1)
        flat = (drawn + total * np.arange(size)[:, None]).ravel()
        yield np.bincount(flat, minlength=size * total).reshape(size, total)


def _figure(values: Floats | None) -> Figure | None:
    """`values` holds the metric on the rows as they are, then on each resample."""
    if values is None or not np.isfinite(values[0]):
        return None
    # A resample can lack wrong answers, and then has no AUROC.
    low, high = np.nanquantile(values[1:], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Figure(float(values[0]), float(low), float(high))


def judge(name: str, comparison: Comparison | None) -> str:
    """Better, no different or worse, for calibrated MC against the calibrated one pass."""
    difference = comparison.difference if comparison else None
    least = NEGLIGIBLE_SHARE if name in ("answered", "precision") else NEGLIGIBLE
    if difference is None or difference.low <= 0 <= difference.high or abs(difference.value) < least:
        return "no different"
    return "better" if difference.value * TITLES[name][1] > 0 else "worse"


def verdict(classes: bool, comparisons: Mapping[str, Comparison], cost: float, asked: Decision) -> tuple[str, str]:
    """The word, and a line that explains it.

    One figure decides, since one test has the error rate that it claims, where the best of ten would not. It is what
    the caller's goal leaves to gain: the share answered at a risk, or the precision at a recall. With neither it is
    the log loss, which is a proper score, or a detector's average precision.
    """
    name, goal = "average_precision_all" if "average_precision_all" in comparisons else "log_loss", ""
    if asked.risk:
        name, goal = "answered", f" at a risk of {asked.risk:g}"
    elif asked.recall and comparisons["precision"].difference:
        name, goal = "precision", f" at a recall of {asked.recall:g} or more"
    word, difference = judge(name, comparisons[name]), comparisons[name].difference
    assert difference is not None
    rival = "scaled probabilities" if classes else "its head's noise" if asked.head else "a constant variance"
    line = (
        f"{word}. Against one pass with {rival}, calibrated MC changes the {TITLES[name][0]}{goal} by "
        f"{difference.text(signed=True)}, and takes {cost:.1f} times as long."
    )
    for other in ("log_loss", "error_auroc", "ood_auroc"):
        if (aside := judge(other, comparisons.get(other))) not in ("no different", word):
            line += f" Its {TITLES[other][0]} is {aside}."
    return word, line
