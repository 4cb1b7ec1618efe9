"""The operators' speed on large tensors, beside the device's own copy and PyTorch's dropout."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks.timing import print_table, race
from onnxdrop import schema
from onnxdrop.reference.reducer import accumulate, statistics
from onnxdrop.schema import Reading

from . import reducer
from .device import Device, Node, Run
from .dropout import FLOAT_TYPES, ON, random_keys

TARGET = 0.9
RATIO = 0.1

# The shape of one part, and its tensor's shared axes.
WORKLOADS = {
    "hidden states": ((128, 768), ()),
    "attention, odd width": ((3, 197, 197), ()),
    "channels": ((256, 14, 14), (2, 3)),
}
OPERATORS = (schema.DROPOUT, schema.DROPOUT_GRAD, schema.DROPOUT_APPLY)

SAMPLES = 30
# The reading, and the classes and places of one group.
REDUCTIONS = {
    "logits of 1000 classes": (Reading.LOGITS, 1000, 1),
    "logits of a 21-class map": (Reading.LOGITS, 21, 128 * 128),
    "independent logits": (Reading.INDEPENDENT_LOGITS, 1000, 1),
    "values": (Reading.VALUES, 1000, 1),
}


class Timing(NamedTuple):
    workload: str
    dtype: str
    nbytes: int
    seconds: dict[str, float]


def measure(device: Device, nbytes: int, torch: Any = None) -> Iterator[Timing]:
    """`nbytes` should be many times the size of the GPU's cache. Every figure includes one wait for the device."""
    rng = np.random.default_rng(0)
    source = device.send(np.resize(rng.integers(0, 256, 1 << 20, np.uint8), nbytes))
    target = device.allocate(nbytes)
    rate, active = device.upload(np.array(RATIO, np.float32)), device.upload(ON)
    for workload, (part, shared_axes) in WORKLOADS.items():
        for dtype in map(np.dtype, FLOAT_TYPES):
            parts, row_bytes = nbytes // (math.prod(part) * dtype.itemsize), -(-math.prod(part) // 8)
            x, y = source.view(dtype, (parts, *part)), target.view(dtype, (parts, *part))
            keys = device.upload(random_keys(rng, parts))
            mask = device.allocate(parts * row_bytes).view(np.uint8, (parts, row_bytes))
            runs = {"copy": device.copier(x, y)}
            for op_type, given, output in (
                (schema.DROPOUT_MASK, keys, mask),
                (schema.DROPOUT, keys, y),
                (schema.DROPOUT_GRAD, keys, y),
                (schema.DROPOUT_APPLY, mask, y),
            ):
                node = Node(op_type, {"shared_axes": shared_axes})
                runs[op_type] = device.bind(node, [x, rate, given, active], [output], graph=True)
                runs[op_type]()
            if torch:
                runs["PyTorch"] = _torch_dropout(torch, x.shape, dtype.name, channels=bool(shared_axes))
            yield Timing(workload, dtype.name, x.nbytes, race(runs))


def _torch_dropout(torch: Any, shape: tuple[int, ...], dtype: str, *, channels: bool) -> Run:
    on_gpu = torch.cuda.is_available()
    x = torch.randn(shape, dtype=getattr(torch, dtype), device="cuda" if on_gpu else "cpu")
    dropout = torch.nn.functional.dropout2d if channels else torch.nn.functional.dropout

    def run() -> None:
        dropout(x, RATIO, training=True)
        if on_gpu:
            torch.cuda.synchronize()

    return run


def report(timings: list[Timing]) -> None:
    print("Each operator's speed as a share of the copy's:\n")
    print_table(
        ["Tensor", "Type", "Copy, GB/s", *OPERATORS, "DropoutMask, ms", "Dropout over PyTorch's"],
        (
            [
                workload,
                dtype,
                f"{2 * nbytes / seconds['copy'] / 1e9:.0f}",
                *(f"{seconds['copy'] / seconds[op_type]:.0%}" for op_type in OPERATORS),
                f"{seconds[schema.DROPOUT_MASK] * 1e3:.3f}",
                f"{seconds['PyTorch'] / seconds[schema.DROPOUT]:.2f}x" if "PyTorch" in seconds else "not measured",
            ]
            for workload, dtype, nbytes, seconds in timings
        ),
    )
    shares = [timing.seconds["copy"] / timing.seconds[op_type] for timing in timings for op_type in OPERATORS]
    print(f"{sum(share >= TARGET for share in shares)} of {len(shares)} reach the target of {TARGET:.0%}.")


def measure_reducer(device: Device, nbytes: int) -> Iterator[Timing]:
    """The samples take `nbytes`, or a little less."""
    count = nbytes // 4
    source = device.upload(np.resize(np.random.default_rng(0).standard_normal(1 << 20, np.float32), count))
    target = device.allocate(nbytes)
    for workload, (reading, classes, most_places) in REDUCTIONS.items():
        places = min(most_places, count // (SAMPLES * classes))
        groups = count // (SAMPLES * classes * places)
        x = source.view(np.float32, (SAMPLES, groups, classes, places))
        one_place = accumulate(np.zeros((0, 1, classes, 1)), reducer.NO_SUMS, reading)
        sums, *outputs = (
            # One element more, so that an empty output has an address.
            device.upload(np.zeros((groups, array.shape[1], places)), skipped_elements=int(array.size == 0))
            for array in (one_place, *statistics(one_place, reading))
        )
        runs = {
            "copy": device.copier(x, target.view(x.dtype, x.shape)),
            schema.ACCUMULATE: device.bind(reducer.node(schema.ACCUMULATE, reading), [x, sums], [sums], graph=True),
            schema.STATISTICS: device.bind(reducer.node(schema.STATISTICS, reading), [sums], outputs, graph=True),
        }
        for run in runs.values():
            run()
        yield Timing(workload, x.dtype.name, x.nbytes, race(runs))


def report_reducer(timings: list[Timing]) -> None:
    print(f"\nThe reducer on {SAMPLES} samples, beside a copy of them:\n")
    columns = ("copy", schema.ACCUMULATE, schema.STATISTICS)
    print_table(
        ["Samples", "Type", "MB", *(f"{column.capitalize()}, ms" for column in columns)],
        (
            [workload, dtype, f"{nbytes / 2**20:.0f}", *(f"{seconds[column] * 1e3:.3f}" for column in columns)]
            for workload, dtype, nbytes, seconds in timings
        ),
    )
