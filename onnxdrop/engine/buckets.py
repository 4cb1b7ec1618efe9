"""Padding texts to a few lengths, so that a GPU meets the same shapes again."""

from collections.abc import Sequence
from typing import Final

import numpy as np

from onnxdrop.signature import MASK, Array, InputSpec
from onnxdrop.tasks.common.estimate import Estimate

_SHORTEST: Final = 16
_TRIED: Final = 4
# As a share of the samples' spread: half precision rounds otherwise at another length.
_ROUNDING: Final = 0.03


def padded_texts(specs: Sequence[InputSpec], feeds: dict[str, Array]) -> dict[str, Array]:
    """Every input that is shaped as the mask, with masked zeros at its end. `feeds` itself if nothing is to be added.

    Arrays that are on the device already are left alone.
    """
    mask = feeds.get(MASK)
    if mask is None or mask.ndim != 2 or not all(isinstance(value, np.ndarray) for value in feeds.values()):
        return feeds
    # A row that is all padding attends to every position alike, and so to the new ones.
    if not mask.any(axis=1).all():
        return feeds
    texts = _texts(specs, feeds)
    unit = max(1 << max((mask.shape[1] - 1).bit_length() - 3, 0), _SHORTEST)
    extra = -mask.shape[1] % unit
    if not extra or any(spec.row_axis != 0 or (spec.shape and isinstance(spec.shape[1], int)) for spec in texts):
        return feeds
    return feeds | {spec.name: np.pad(feeds[spec.name], ((0, 0), (0, extra))) for spec in texts}


def trial_texts(specs: Sequence[InputSpec], padded: dict[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
    """A few real tokens of one row, and the same with so much padding that a model which reads it shows it."""
    tokens = np.resize(np.flatnonzero(padded[MASK][0]), _TRIED)
    short = {spec.name: padded[spec.name].take(tokens, 1) for spec in _texts(specs, padded)}
    extra = ((0, 0), (0, padded[MASK].shape[1] - _TRIED))
    return padded | short, padded | {name: np.pad(values, extra) for name, values in short.items()}


def alike(one: Estimate, other: Estimate) -> bool:
    if one.mean.shape != other.mean.shape or not (spread := one.std.max(initial=0)) > 0:
        return False
    return np.allclose((one.mean, one.std), (other.mean, other.std), 0, _ROUNDING * spread)


def _texts(specs: Sequence[InputSpec], feeds: dict[str, Array]) -> list[InputSpec]:
    return [spec for spec in specs if spec.name in feeds and feeds[spec.name].shape == feeds[MASK].shape]
