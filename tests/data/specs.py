"""Model signatures and shorthands for the tests of readers."""

import numpy as np

from onnxdrop.data import ReadOptions, Source
from onnxdrop.signature import InputSpec

ROWS = [[1.5, 2, 3], [4, 5.25, -6], [1200.5, 0.125, 9]]
BODY = "1.5,2,3\n4,5.25,-6\n1200.5,0.125,9\n"


def spec(*shape, name="x", dtype="float32", row_axis=0, optional=False):
    return InputSpec(name, np.dtype(dtype), shape, row_axis, optional)


THREE = [spec("batch", 3)]


def put(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def open_source(paths, specs=THREE, **options):
    return Source(paths, specs, ReadOptions(**options))


def values(source, name="x"):
    """One input's rows, in order, as lists."""
    rows = {row: array for batch in source for row, array in zip(batch.rows, batch.inputs[name], strict=True)}
    assert sorted(rows) == list(range(len(rows)))
    return [np.asarray(rows[row]).tolist() for row in sorted(rows)]
