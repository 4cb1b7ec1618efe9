"""Making an array fit a model's input, where only one reading of it is possible."""

import math
from typing import Any

import numpy as np

from onnxdrop import limits
from onnxdrop.cells import shorten
from onnxdrop.errors import InputError, RowError
from onnxdrop.origins import spatial_axes
from onnxdrop.signature import Array, InputSpec, Pattern, Shape, cast, convertible, matches


def row_pattern(spec: InputSpec) -> Pattern | None:
    """The declared shape of one row."""
    if spec.shape is None:
        return None
    return [size for axis, size in enumerate(spec.shape) if axis != spec.row_axis]


def width(spec: InputSpec) -> int | None:
    """The number of values in a row, if it is fixed."""
    pattern = row_pattern(spec)
    sizes = [size for size in pattern or () if isinstance(size, int)]
    return math.prod(sizes) if pattern is not None and len(sizes) == len(pattern) else None


def fit_row(shape: Shape, pattern: Pattern | None) -> Shape | None:
    """The shape that one row takes in the model, which may add or drop axes of size 1. None if it does not fit."""
    if pattern is None or matches(shape, pattern):
        return shape
    wanted = [size for size in pattern if size != 1]
    for sizes in (shape, tuple(size for size in shape if size != 1)):
        if len(shape) != len(pattern) and matches(sizes, wanted):
            rest = iter(sizes)
            return tuple(1 if size == 1 else next(rest) for size in pattern)
    return None


def fit_cells(width: int, pattern: Pattern | None) -> Shape | None:
    """The shape that `width` cells of a table fill in reading order."""
    if pattern is None:
        return (width,)
    known = math.prod(size for size in pattern if isinstance(size, int))
    free = sum(not isinstance(size, int) for size in pattern)
    if free > 1 or known == 0 or (width % known if free else width != known):
        return None
    return tuple(size if isinstance(size, int) else width // known for size in pattern)


def fit_array(spec: InputSpec, shape: Shape, dtype: np.dtype[Any], where: str) -> tuple[int | None, Shape]:
    """The axis of an array that runs over rows (None if it is one row), and the shape of a row in the model."""
    pattern, axis = row_pattern(spec), spec.row_axis
    many = one = None
    if axis is not None and axis < len(shape):
        many = fit_row(shape[:axis] + shape[axis + 1 :], pattern)
    if axis is None or spec.shape is None or len(shape) < len(spec.shape):
        one = fit_row(shape, pattern)
    if many is not None and one is not None and spec.shape is not None and shape[axis or 0] != 1:
        many = one = None
    row = many if many is not None else one
    if row is None:
        raise InputError(f"{_mismatch(spec, dtype, shape, where)}. {_way_out(spec, shape)}")
    if math.prod(row) * max(dtype.itemsize, spec.dtype.itemsize) > limits.ROW_BYTES:
        raise InputError(f"a row of {where} has shape {list(row)}, over the limit of {limits.ROW_BYTES >> 30} GiB.")
    _check_dtype(spec, dtype, shape, where)
    return (None if many is None else axis), row


def convert(values: Array, spec: InputSpec, where: str, first_row: int = 0) -> Array:
    """`values`, rows first, in the input's dtype. Rounding to a float is the only loss allowed."""
    _check_dtype(spec, values.dtype, values.shape, where)
    converted, lost = cast(values, spec)
    if lost is not None:
        raise RowError(
            f"input {spec.name!r} expects {spec.describe()}, but row {first_row + lost[0] + 1} of {where} holds the "
            f"{values.dtype} value {shorten(values.item(lost))}, which {spec.dtype} cannot hold. Correct the data."
        )
    return converted


def _check_dtype(spec: InputSpec, dtype: np.dtype[Any], shape: Shape, where: str) -> None:
    if not convertible(dtype, spec):
        cure = "That is text: write every number without quotes" if dtype.kind in "US" else f"Save it as {spec.dtype}"
        raise InputError(f"{_mismatch(spec, dtype, shape, where)}. {cure}.")


def _mismatch(spec: InputSpec, dtype: np.dtype[Any], shape: Shape, where: str) -> str:
    return f"input {spec.name!r} expects {spec.describe()}, but {where} holds {dtype} {list(shape)}"


def _way_out(spec: InputSpec, shape: Shape) -> str:
    pattern = row_pattern(spec) or ()
    if len(shape) in (3, 4) and spec.row_axis == 0:
        lead = tuple(range(len(shape) - 3))
        for place, order in (("last", (2, 0, 1)), ("first", (1, 2, 0))):
            axes = tuple(len(lead) + axis for axis in order)
            if matches(tuple(shape[axis] for axis in axes), pattern):
                return f"The channels seem to be {place}: transpose with {lead + axes}."
    if len(pattern) == 3 <= len(shape) and isinstance(side := pattern[1], int):
        axes = spatial_axes(pattern)
        if matches(shape[-3:], [None if at - 3 in axes else size for at, size in enumerate(pattern)]):
            return f"Resize it, or give --tile {side} to run masks, maps or boxes in tiles."
    if len(shape) == 2 and matches(shape[:1], pattern):
        return "The rows seem to be on the other axis: transpose it."
    return "Reshape it, or check that it is the right file."
