"""One digest of a calibration's whole input, by which later commands know that they are given it again."""

import hashlib
from dataclasses import dataclass
from typing import Annotated, Final, Self

import numpy as np
from msgspec import Meta

from onnxdrop.fits.conformal import Count
from onnxdrop.notices import Notice
from onnxdrop.signature import Array

_MOST_TRIED: Final = 16
_Hex = Annotated[str, Meta(pattern="^[0-9a-f]{16}$")]


@dataclass(frozen=True)
class InputDigest:
    """No row can be read from it, or tested against it.

    Attributes:
        total: the sum of the rows' hashes, which is the same in any order.
        ordered: a hash of them in their order. A calibration before version 3 has none.
    """

    rows: Count
    total: _Hex
    ordered: _Hex | None = None

    @classmethod
    def of(cls, hashes: Array) -> Self:
        """From a uint64 for each row."""
        return cls(len(hashes), f"{int(hashes.sum()):016x}", _ordered(hashes))

    def find(self, hashes: Array) -> range:
        """Where the whole input lies among these rows, if it does.

        Equal features alone do not make two rows the same. So rows that often repeat must also be in the same order.
        """
        sums = np.concatenate([np.zeros(1, np.uint64), hashes.cumsum()])
        if len(hashes) >= self.rows:
            starts = np.flatnonzero(sums[self.rows :] - sums[: -self.rows] == np.uint64(int(self.total, 16)))
            for start in starts[:_MOST_TRIED].tolist():
                found = hashes[start : start + self.rows]
                if _ordered(found) == self.ordered or 2 * len(np.unique(found)) > len(found):
                    return range(start, start + self.rows)
        return range(0)


def left_out_notice(seen: range) -> Notice:
    """For rows that `InputDigest.find` found."""
    return Notice(
        "seen-rows", f"left out {len(seen):,} rows from row {seen.start} on: the calibration was made on them."
    )


def _ordered(hashes: Array) -> str:
    return hashlib.blake2b(hashes.astype("<u8").tobytes(), digest_size=8).hexdigest()
