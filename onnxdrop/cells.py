"""Vectors whose cells are objects, and cells as messages show them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxdrop.signature import Array


def objects(items: Sequence[object]) -> Array:
    """A vector of the items themselves, which `np.array` would unpack."""
    return np.fromiter(items, object, len(items))


def is_ragged(values: Array) -> bool:
    return values.dtype == object and values.ndim == 1 and len(values) > 0 and isinstance(values[0], np.ndarray)


def split(items: Any, most: int) -> list[Any]:
    """As few slices as hold at most `most` items each, all of about one length."""
    size = -(-len(items) // -(-len(items) // most))
    return [items[start : start + size] for start in range(0, len(items), size)]


def listing(items: Sequence[object], most: int = 8) -> str:
    """The first items, for a message."""
    shown = ", ".join(map(shorten, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def shorten(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
