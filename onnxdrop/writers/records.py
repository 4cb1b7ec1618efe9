"""Columns whose cell is a list of records, such as a text's entities.

Such a column is a vector of objects. Each cell is a structured array of any length, and its dtype is the schema, so
that even an empty list has one. A field holds text (as `object`), a number, or a fixed count of numbers.
"""

import numpy as np

from onnxdrop.cells import is_ragged
from onnxdrop.signature import Array


def is_records(values: Array) -> bool:
    return is_ragged(values) and values[0].dtype.names is not None


def flatten(column: Array) -> tuple[Array, dict[str, Array]]:
    """The length of each list, and each field for all the records, one row after another."""
    joined = np.concatenate(list(column))
    return np.fromiter(map(len, column), np.int64), {name: joined[name] for name in joined.dtype.names or ()}
