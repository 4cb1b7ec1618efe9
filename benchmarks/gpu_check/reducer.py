"""The checks of the domain `ai.onnxdrop.mc`."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from onnxdrop import schema
from onnxdrop.reference import reducer as reference
from onnxdrop.schema import Reading

from .compare import Case, require_equal
from .device import Device, Node
from .dropout import FLOAT_TYPES

# Samples, groups, classes and places: a classifier with more samples than a block takes at once, and a map.
SHAPES = ((35, 2, 70, 1), (6, 2, 5, 150))
NO_SUMS = np.zeros((0, 0, 0))


def node(op_type: str, reading: Reading, **attributes: int) -> Node:
    return Node(op_type, {"reading": int(reading), **attributes}, schema.MC_DOMAIN)


def _samples(rng: np.random.Generator, reading: Reading, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    x = rng.standard_normal(shape)
    if reading in (Reading.PROBABILITIES, Reading.INDEPENDENT_PROBABILITIES):
        x = np.exp(x) / np.exp(x).sum(axis=2, keepdims=True)
    elif reading == Reading.INDEPENDENT_LOG_PROBABILITIES:
        x = -np.abs(x)
    return x.astype(dtype)


def cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        for reading, dtype in (
            *zip(Reading, itertools.cycle(FLOAT_TYPES)),
            *((Reading.LOGITS, t) for t in FLOAT_TYPES),
        ):
            adding, sums = node(schema.ACCUMULATE, reading, squares=1, checked=1), NO_SUMS
            for _ in range(2):
                x = _samples(rng, reading, shape, dtype)
                old, sums = sums, reference.accumulate(x, sums, reading, squares=1, checked=1)
                # The offset also gives the empty sums an address.
                yield Case(adding, [x, old], [sums], (1, 0), 1e-7 if shape[3] > 1 and x.itemsize < 8 else 1e-13)
            statistics = reference.statistics(sums, reading, squares=1)
            yield Case(node(schema.STATISTICS, reading, squares=1), [sums], statistics, tolerance=1e-12)


def check_replay(device: Device) -> None:
    """A replayed graph follows its samples, and adds to its sums in place."""
    rng = np.random.default_rng(1)
    for shape in SHAPES:
        batches = [_samples(rng, Reading.LOGITS, shape, np.float64) for _ in range(2)]
        expected = reference.accumulate(batches[0][:0], NO_SUMS, Reading.LOGITS)
        x, sums = device.upload(batches[0]), device.upload(expected)
        run = device.bind(node(schema.ACCUMULATE, Reading.LOGITS), [x, sums], [sums], graph=True)
        # onnxruntime warms up inside its first run, which therefore adds its samples three times.
        run()
        device.write(sums, expected)
        for batch in batches:
            device.write(x, batch)
            run()
            expected = reference.accumulate(batch, expected, Reading.LOGITS)
            require_equal(device.read(sums), expected, 1e-13)
