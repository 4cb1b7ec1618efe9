"""Recognising a row by what the model reads of it, whatever file, position or padding it comes in."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Final

import numpy as np

from onnxdrop.signature import Array, InputSpec, token_mask_of

_BYTES: Final = 6


def row_hashes(inputs: Mapping[str, Array], specs: Sequence[InputSpec]) -> Array:
    """A uint64 for each row's values, in the model's types. A calibration's digest rests on them."""
    arrays = {
        spec.name: np.moveaxis(_canonical(inputs[spec.name], spec.dtype), spec.row_axis, 0)
        for spec in specs
        if spec.row_axis is not None and spec.name in inputs
    }
    arrays = arrays or {
        spec.name: _canonical(inputs[spec.name], spec.dtype)[None] for spec in specs if spec.name in inputs
    }
    mask, hashes = token_mask_of(inputs, specs), []
    for row in range(len(next(iter(arrays.values())))):
        digest = hashlib.blake2b(digest_size=_BYTES)
        for array in arrays.values():
            values = (
                array[row][mask[row]] if mask is not None and array.shape[:2] == mask.shape else array[row : row + 1]
            )
            digest.update(repr(values.ravel().tolist()).encode() if values.dtype.kind == "U" else values.tobytes())
        hashes.append(int.from_bytes(digest.digest(), "little"))
    return np.array(hashes, np.uint64)


def _canonical(array: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "OSU":
        return array.astype(str)
    typed = array.astype(dtype, copy=False)
    # Adding zero turns -0.0 into 0.0.
    return typed + dtype.type(0) if dtype.kind == "f" else typed
