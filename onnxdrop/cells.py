"""Vectors whose cells are objects, and cells as messages show them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxdrop.signature import Array

_PIECE_BYTES = 1 << 22


def objects(items: Sequence[object]) -> Array:
    """A vector of the items themselves, which `np.array` would unpack."""
    return np.fromiter(items, object, len(items))


def is_ragged(values: Array) -> bool:
    return values.dtype == object and values.ndim == 1 and len(values) > 0 and isinstance(values[0], np.ndarray)


def split(items: Any, most: int) -> list[Any]:
    """As few slices as hold at most `most` items each, all of about one length."""
    size = -(-len(items) // -(-len(items) // most))
    return [items[start : start + size] for start in range(0, len(items), size)]


def in_pieces(values: Array) -> Iterator[memoryview]:
    """The bytes of an array of numbers in C's order, a few megabytes at a time, so that it is never copied whole."""
    if values.nbytes <= _PIECE_BYTES or values.size == 1:
        yield np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        return
    for part in split(values, max(_PIECE_BYTES * len(values) // values.nbytes, 1)):
        yield from in_pieces(part[0] if len(part) == 1 and part.ndim > 1 else part)


def listing(items: Sequence[object], most: int = 8) -> str:
    """The first items, for a message."""
    shown = ", ".join(map(shorten, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def shorten(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
