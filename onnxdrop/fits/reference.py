"""What the held-out rows looked like, without their labels, so that `drift` can compare new rows with them."""

from collections.abc import Mapping
from typing import Final

import numpy as np

from onnxdrop.fits.classifier import ClassifierFit
from onnxdrop.fits.fit import Fit, Raw
from onnxdrop.fits.pooling import POOLED_ROWS, group_means
from onnxdrop.signature import Array

MOST_ROWS: Final = 2000
SIGNAL: Final = np.dtype("<f4")


def signals(fit: Fit, raw: Raw, novelty: Array | None) -> dict[str, Array]:
    """Some numbers for each row. Of several targets, the prediction is their mean. Of labels, it is 0 or 1 for each."""
    prediction = fit.predicted(raw) if isinstance(fit, ClassifierFit) else raw.center.mean(axis=1)
    found = {"doubt": fit.doubt(raw), "prediction": prediction} | ({} if novelty is None else {"novelty": novelty})
    return {name: np.clip(values, -1e38, 1e38).astype(SIGNAL) for name, values in found.items()}


def pack(found: Mapping[str, Array], *, has_classes: bool, blur: bool) -> dict[str, bytes]:
    """The rows come in a random order, so the first are a fair sample. Labels are counted, and the rest is sorted.

    Sorted apart, the lists describe no row, unless a row is one number. They then need `blur`.
    """
    packed = {}
    for name, values in found.items():
        kept = values[:MOST_ROWS]
        if name == "prediction" and has_classes:
            packed[name] = (kept.sum(axis=0) if kept.ndim > 1 else np.sort(kept)).astype(SIGNAL).tobytes()
        else:
            packed[name] = (_blurred(np.sort(kept)) if blur else np.sort(kept)).tobytes()
    return packed


def _blurred(ordered: Array) -> Array:
    """Nearly the same distribution, from the means of neighbours. A value that many rows share stays as it is."""
    _, kinds, counts = np.unique(ordered, return_inverse=True, return_counts=True)
    smooth = np.interp(np.arange(len(ordered)), *group_means(ordered))
    return np.sort(np.where(counts[kinds] >= POOLED_ROWS, ordered, smooth)).astype(SIGNAL)
