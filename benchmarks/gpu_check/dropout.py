"""The checks of the domain `ai.onnxdrop`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from onnxdrop import schema
from onnxdrop.reference import dropout as reference
from onnxdrop.reference.philox import seed_value

from .compare import Case, MismatchError, require_equal
from .device import Device, Node

FLOAT_TYPES = (np.float32, np.float16, ml_dtypes.bfloat16, np.float64)
ON, OFF = np.array(True), np.array(False)

# Shape, parts, batch axis and shared axes. All but the smallest span several tiles.
LAYOUTS = (
    ((), 1, 0, ()),
    ((20011,), 1, 0, ()),
    ((4, 8, 768), 4, 0, ()),
    ((2, 2, 27, 197), 2, 0, ()),
    ((6, 67, 7, 7), 3, 0, ()),
    ((6, 67, 7, 7), 6, 0, (2, 3)),
    ((3, 5, 40, 33), 3, 0, (1, 2, 3)),
    ((9, 5, 401), 5, 1, (0,)),
    ((700, 27), 9, 1, ()),
    ((2, 3001, 3), 3001, 1, ()),  # more keys than a tile caches
    ((2, 3, 2, 3, 4, 3, 2, 21), 2, 4, (1, 3)),
)


def random_keys(rng: np.random.Generator, parts: int) -> NDArray[np.int64]:
    return rng.integers(-(2**63), 2**63, (parts, 4), np.int64)


def _values(rng: np.random.Generator, dtype: DTypeLike, shape: Sequence[int]) -> NDArray[Any]:
    """Random bits, so subnormals, infinities and NaNs are among them."""
    size = np.dtype(dtype).itemsize
    return rng.integers(0, 256**size, shape, np.dtype(f"u{size}")).view(dtype)


def _four_operators(
    x: NDArray[Any], ratio: float, keys: NDArray[np.int64], active: Any, offsets: tuple[int, int], **attributes: Any
) -> Iterator[Case]:
    rate = np.array(ratio, np.float32)
    mask = reference.dropout_mask(x, ratio, keys, True, **attributes)
    definitions: list[tuple[str, Any, NDArray[Any]]] = [
        (schema.DROPOUT, reference.dropout, keys),
        (schema.DROPOUT_GRAD, reference.dropout_grad, keys),
        (schema.DROPOUT_MASK, reference.dropout_mask, keys),
        (schema.DROPOUT_APPLY, reference.dropout_apply, mask),
    ]
    for op_type, definition, source in definitions:
        expected = definition(x, ratio, source, active, **attributes)
        yield Case(Node(op_type, attributes), [x, rate, source, active], [expected], offsets)


def cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    for dtype in FLOAT_TYPES:
        for (shape, parts, axis, shared), variant in zip(LAYOUTS, itertools.cycle(range(3))):
            x, keys = _values(rng, dtype, shape), random_keys(rng, parts)
            where = {"site": int(rng.integers(-(2**63), 2**63)), "batch_axis": axis, "shared_axes": shared}
            yield from _four_operators(x, rng.uniform(0.1, 0.9), keys, ON, (0, 0), variant=variant, **where)

        x, keys = _values(rng, dtype, (3, 3001)), random_keys(rng, 3)
        for variant in range(3):
            yield from _four_operators(x, 0.3, keys, OFF, (0, 0), variant=variant)
        for ratio in (0.0, 1 - 2**-24):
            yield from _four_operators(x, ratio, keys, ON, (0, 0))
        for offsets in ((1, 0), (0, 1), (3, 3)):
            yield from _four_operators(x, 0.3, keys, ON, offsets, variant=reference.ALPHA)

        # The host cannot see a bad ratio without waiting for the device.
        for ratio, active in ((1.0, ON), (-0.1, OFF), (np.nan, ON)):
            for good in _four_operators(x, 0.3, keys, active, (0, 0)):
                spoilt = np.full_like(good.expected[0], 0 if good.node.op_type == schema.DROPOUT_MASK else np.nan)
                yield Case(good.node, [x, np.array(ratio, np.float32), *good.inputs[2:]], [spoilt])


def check_replay(device: Device) -> None:
    """A replayed graph follows its inputs: nothing that they hold was frozen into it."""
    rng = np.random.default_rng(1)
    steps = [
        list(_four_operators(_values(rng, np.float32, (4, 2500)), ratio, random_keys(rng, 4), active, (0, 0)))
        for ratio, active in ((0.1, ON), (0.5, ON), (0.5, OFF), (0.8, ON))
    ]
    for history in zip(*steps, strict=True):
        inputs = [device.upload(array) for array in history[0].inputs]
        output = device.upload(np.zeros_like(history[0].expected[0]))
        run = device.bind(history[0].node, inputs, [output], graph=True)
        for case in history:
            for tensor, array in zip(inputs, case.inputs, strict=True):
                device.write(tensor, array)
            run()
            require_equal(device.read(output), case.expected[0])


def check_seed(device: Device) -> None:
    """Seed gives its sequence from the start, and goes on with it under replay."""

    def draw(seed: int, graph: bool) -> list[int]:
        output = device.upload(np.array(0, np.int64))
        run = device.bind(Node(schema.SEED, {"seed": seed}), [], [output], graph=graph)
        values = []
        for _ in range(4):
            run()
            values.append(int(device.read(output)))
        return values

    sequence = [int(seed_value(7, run)) for run in range(12)]
    require_equal(np.array(draw(7, graph=False)), np.array(sequence[:4]))
    replayed = draw(7, graph=True)
    if not any(replayed == sequence[start : start + 4] for start in range(8)):
        raise MismatchError(f"replays gave {replayed}, which is no stretch of the seed's sequence")
    if len({*draw(-1, graph=False), *draw(-1, graph=True)}) != 8:
        raise MismatchError("a Seed node with no seed repeated a value")


def check_long_tensor(device: Device, parts: int = 4200) -> None:
    """Past 2^32 elements, in place. Parts are independent, so a few of them stand for all."""
    rng = np.random.default_rng(2)
    part, keys = _values(rng, np.float16, (1, 1023, 1001)), random_keys(rng, parts)
    row_bytes = -(-part.size // 8)
    x = device.allocate(parts * part.nbytes).view(part.dtype, (parts, *part.shape[1:]))
    mask = device.allocate(parts * row_bytes).view(np.uint8, (parts, row_bytes))
    views = {index: x.view(part.dtype, part.shape, index * part.nbytes) for index in (0, parts // 2, parts - 1)}
    rate, drawn, active = (device.upload(array) for array in (np.array(0.3, np.float32), keys, ON))

    device.bind(Node(schema.DROPOUT_MASK), [x, rate, drawn, active], [mask])()
    for op_type, source in ((schema.DROPOUT, drawn), (schema.DROPOUT_APPLY, mask)):
        for view in views.values():
            device.write(view, part)
        device.bind(Node(op_type), [x, rate, source, active], [x])()
        for index, view in views.items():
            require_equal(device.read(view), reference.dropout(part, 0.3, keys[index : index + 1], True))
