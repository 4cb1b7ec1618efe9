"""The checks of the domain `ai.onnxdrop.sparse`. Values are small integers, whose sums are exact in any order."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from onnxdrop import schema
from onnxdrop.reference import window as reference

from .compare import Case, require_equal
from .device import Device, Node

Array = NDArray[Any]

# Batch, matrix and window, the last two as (rows, columns).
SHAPES = ((70, (90, 130), (21, 67)), (40, (100, 50), (45, 5)), (33, (10, 64), (10, 64)))


def _three_operators(
    rng: np.random.Generator, dtype: DTypeLike, start_type: Any, shape: Any, spoil: bool = False
) -> list[Case]:
    batch, matrix, (height, width) = shape
    x, dy, w, b = (
        rng.integers(1, 4, size).astype(dtype) for size in ((batch, width), (batch, height), matrix, matrix[0])
    )
    c, a = (
        rng.integers(0, size - side + 1, batch, start_type) for size, side in zip(matrix, (height, width), strict=True)
    )
    scale, good = np.array(0.5, dtype), slice(4 if spoil else 0, None)
    if spoil:
        a[:2], c[2:4] = (-1, np.iinfo(start_type).max), (matrix[0] - height + 1, np.iinfo(start_type).min)
    y, dx = np.full_like(dy, np.nan), np.full_like(x, np.nan)
    y[good] = reference.window_sparse(x[good], w, a[good], c[good], b, output_window=height)
    dx[good] = reference.window_sparse_grad(dy[good], w, a[good], c[good], input_window=width)
    updated = reference.window_sparse_accumulate(w, b, x[good], dy[good], a[good], c[good], scale, dy)
    domain = schema.SPARSE_DOMAIN
    return [
        Case(Node(schema.WINDOW_SPARSE, {schema.OUTPUT_WINDOW: height}, domain), [x, w, a, c, b], [y]),
        Case(Node(schema.WINDOW_SPARSE_GRAD, {schema.INPUT_WINDOW: width}, domain), [dy, w, a, c], [dx]),
        Case(Node(schema.WINDOW_SPARSE_ACCUMULATE, {}, domain), [w, b, x, dy, a, c, scale, dy], updated),
    ]


def cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    start_types = itertools.cycle((np.int64, np.int32))
    for dtype in (np.float32, np.float16, np.float64):
        for shape in SHAPES:
            yield from _three_operators(rng, dtype, next(start_types), shape)
        # The host cannot see a bad start without waiting for the device.
        yield from _three_operators(rng, dtype, next(start_types), SHAPES[0], spoil=True)
        next(start_types)


def check_replay(device: Device) -> None:
    """A replayed graph follows its starts, and its update works in place."""
    rng = np.random.default_rng(1)
    steps = [_three_operators(rng, np.float32, np.int64, SHAPES[0], spoil) for spoil in (False, True, False)]
    for history in zip(*steps, strict=True):
        first = history[0]
        inputs = [device.upload(array) for array in first.inputs]
        in_place = first.node.op_type == schema.WINDOW_SPARSE_ACCUMULATE
        outputs = inputs[:2] if in_place else [device.upload(np.zeros_like(first.expected[0]))]
        run = device.bind(first.node, inputs, outputs, graph=True)
        # onnxruntime warms up inside its first run, which therefore applies an update three times.
        run()
        for case in history:
            for tensor, array in zip(inputs, case.inputs, strict=True):
                device.write(tensor, array)
            run()
            for output, expected in zip(outputs, case.expected, strict=True):
                require_equal(device.read(output), expected)
