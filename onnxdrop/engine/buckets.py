"""Padding texts to a few lengths, so that a GPU meets the same shapes again."""

from collections.abc import Sequence
from typing import Final

import numpy as np

from onnxdrop.signature import Array, InputSpec

_MASK: Final = "attention_mask"
_SHORTEST: Final = 16
_TRIED: Final = 4
# Half precision rounds otherwise at another length.
_ROUNDING: Final = 5e-3


def padded_texts(specs: Sequence[InputSpec], feeds: dict[str, Array]) -> dict[str, Array]:
    """Every input that is shaped as the mask, with masked zeros at its end. `feeds` itself if nothing is to be added.

    Arrays that are on the device already are left alone.
    """
    mask = feeds.get(_MASK)
    if mask is None or mask.ndim != 2 or not all(isinstance(value, np.ndarray) for value in feeds.values()):
        return feeds
    texts = _texts(specs, feeds)
    unit = max(1 << max((mask.shape[1] - 1).bit_length() - 3, 0), _SHORTEST)
    extra = -mask.shape[1] % unit
    if not extra or any(spec.row_axis != 0 or (spec.shape and isinstance(spec.shape[1], int)) for spec in texts):
        return feeds
    return feeds | {spec.name: np.pad(feeds[spec.name], ((0, 0), (0, extra))) for spec in texts}


def trial_texts(specs: Sequence[InputSpec], padded: dict[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
    """A few tokens, and the same at the padded length: so much padding that a model which reads it shows it."""
    short = {spec.name: padded[spec.name][:, :_TRIED].copy() for spec in _texts(specs, padded)}
    extra = ((0, 0), (0, padded[_MASK].shape[1] - _TRIED))
    return padded | short, padded | {name: np.pad(values, extra) for name, values in short.items()}


def alike(one: Array, other: Array) -> bool:
    return one.shape == other.shape and np.allclose(one, other, 0, _ROUNDING * np.abs(one).max(initial=0))


def _texts(specs: Sequence[InputSpec], feeds: dict[str, Array]) -> list[InputSpec]:
    return [spec for spec in specs if spec.name in feeds and feeds[spec.name].shape == feeds[_MASK].shape]
