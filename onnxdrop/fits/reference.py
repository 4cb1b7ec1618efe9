"""What the held-out rows looked like, without their labels, so that `drift` can compare new rows with them."""

from collections.abc import Mapping
from typing import Final

import numpy as np

from onnxdrop.fits.classifier import ClassifierFit, scores
from onnxdrop.fits.fit import Fit, Raw
from onnxdrop.fits.novelty import POOLED_ROWS
from onnxdrop.signature import Array

MOST_ROWS: Final = 2000
SIGNAL: Final = np.dtype("<f4")


def signals(fit: Fit, raw: Raw, novelty: Array | None) -> dict[str, Array]:
    """Some numbers for each row. Of several targets, the prediction is their mean."""
    prediction = scores(raw).argmin(axis=1) if isinstance(fit, ClassifierFit) else raw.center.mean(axis=1)
    found = {"doubt": fit.doubt(raw), "prediction": prediction} | ({} if novelty is None else {"novelty": novelty})
    return {name: np.clip(values, -1e38, 1e38).astype(SIGNAL) for name, values in found.items()}


def pack(found: Mapping[str, Array], *, blur: bool) -> dict[str, bytes]:
    """The rows come in a random order, so the first are a fair sample.

    Sorted apart, the lists describe no row, unless a row is one number. They then need `blur`.
    """
    ordered = {name: np.sort(values[:MOST_ROWS]) for name, values in found.items()}
    return {name: (_blurred(values) if blur else values).tobytes() for name, values in ordered.items()}


def _blurred(ordered: Array) -> Array:
    """Nearly the same distribution, from the means of neighbours. A value that many rows share stays as it is."""
    groups = np.array_split(np.arange(len(ordered)), max(len(ordered) // POOLED_ROWS, 1))
    centres, means = [group.mean() for group in groups], [ordered[group].mean(dtype=float) for group in groups]
    _, kinds, counts = np.unique(ordered, return_inverse=True, return_counts=True)
    smooth = np.interp(np.arange(len(ordered)), centres, means)
    return np.sort(np.where(counts[kinds] >= POOLED_ROWS, ordered, smooth)).astype(SIGNAL)
