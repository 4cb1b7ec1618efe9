"""Every score side by side, on telling unknown rows from known ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

import numpy as np

from onnxdrop.evaluation import metrics
from onnxdrop.evaluation.comparison import Figure, figures
from onnxdrop.fits.classifier import ClassifierFit
from onnxdrop.fits.fit import Fit, Raw
from onnxdrop.tasks.common.estimate import Floats

KNOWN_ANSWERED: Final = 0.95


@dataclass(frozen=True)
class Detection:
    """`answered` is the share of unknown rows that pass the limit which answers 95% of the known ones."""

    auroc: Figure
    answered: Figure


def scores_of(kind: type[Fit], raw: Raw, method: str) -> dict[str, Floats]:
    """Uncalibrated, and higher for rows that seem less known."""
    found = {}
    if issubclass(kind, ClassifierFit):
        fields = kind.unfitted().apply(raw, 0.5)
        found = {"confidence": fields["doubt"], "entropy": fields["entropy"].reshape(len(raw.center), -1).sum(axis=1)}
    if method == "monte_carlo":
        found["mutual_information" if found else "std"] = raw.spread.mean(axis=1)
    return {f"{method}.{name}": values for name, values in found.items()}


def detections(found: Mapping[str, Floats], rows: int, ood_rows: int, seed: int) -> dict[str, Detection]:
    """Each score holds the known rows, then the unknown ones."""
    outside = np.arange(rows + ood_rows) >= rows
    measures = {f"auroc {name}": metrics.auroc(values, outside) for name, values in found.items()}
    measures |= {f"answered {name}": metrics.passing(values, outside, KNOWN_ANSWERED) for name, values in found.items()}
    drawn = {name: figure for name, figure in figures(measures, rows, ood_rows, seed).items() if figure}
    return {name: Detection(drawn[f"auroc {name}"], drawn[f"answered {name}"]) for name in found}
