"""The hashes of a calibration's rows, by which an evaluation knows that it meets them again."""

import numpy as np
from numpy.typing import NDArray

from onnxdrop.pipeline.prints import PRINT

MOST_KEPT = 4096


def pack(prints: NDArray[np.bytes_]) -> bytes:
    """The smallest distinct hashes: every row up to MOST_KEPT, and a uniform sample of the rows beyond."""
    return np.unique(prints)[:MOST_KEPT].tobytes()


def count_reused(prints: NDArray[np.bytes_], packed: bytes) -> tuple[int, bool]:
    """How many of these rows the calibration saw, and whether that is all of them or only a lower bound."""
    known = np.frombuffer(packed, PRINT)
    return int(np.isin(prints, known).sum()), len(known) < MOST_KEPT
