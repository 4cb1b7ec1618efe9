"""Recognising a row by what the model reads of it, whatever file, position or padding it comes in."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from onnxdrop.signature import InputSpec

FINGERPRINT_BYTES: Final = 6
PRINT: Final = np.dtype(f"S{FINGERPRINT_BYTES}")


def of_rows(inputs: Mapping[str, NDArray[Any]], specs: Sequence[InputSpec]) -> NDArray[np.bytes_]:
    """A hash of each row's values, in the model's types. It is part of the calibration file's format."""
    arrays = {
        spec.name: np.moveaxis(_canonical(inputs[spec.name], spec.dtype), spec.row_axis, 0)
        for spec in specs
        if spec.row_axis is not None and spec.name in inputs
    }
    arrays = arrays or {
        spec.name: _canonical(inputs[spec.name], spec.dtype)[None] for spec in specs if spec.name in inputs
    }
    mask = arrays.get("attention_mask")
    prints = []
    for row in range(len(next(iter(arrays.values())))):
        digest = hashlib.blake2b(digest_size=FINGERPRINT_BYTES)
        for array in arrays.values():
            padded = mask is not None and mask.ndim == 2 and array.shape[:2] == mask.shape
            values = array[row][mask[row] != 0] if padded and mask is not None else array[row : row + 1]
            digest.update(repr(values.ravel().tolist()).encode() if values.dtype.kind == "U" else values.tobytes())
        prints.append(digest.digest())
    return np.array(prints, PRINT)


def _canonical(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind in "OSU":
        return array.astype(str)
    typed = array.astype(dtype, copy=False)
    # Adding zero turns -0.0 into 0.0.
    return typed + dtype.type(0) if dtype.kind == "f" else typed
