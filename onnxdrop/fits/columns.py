"""How the columns of the calibration's table were distributed, so that `drift` can name those that moved."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Final, Self

import numpy as np
from msgspec import Meta

from onnxdrop.batch import Batch
from onnxdrop.fits.conformal import Finite
from onnxdrop.fits.pooling import POOLED_ROWS, clipped, group_means
from onnxdrop.signature import Array, InputSpec

MOST_COLUMNS: Final = 1024
# The last bin is for values that are missing.
BINS: Final = 24
_MOST_DIVISOR: Final = 256
_Counts = Annotated[tuple[Annotated[int, Meta(ge=0, le=2**27)], ...], Meta(min_length=BINS, max_length=BINS)]


@dataclass(frozen=True)
class Histogram:
    """The held-out rows of one column, counted in bins.

    Attributes:
        edges: each is the mean of at least POOLED_ROWS tuning rows. Texts have none, and go to a bin by their hash.
        mean: see `usual_value`.
        divisor: of a text's hash, chosen so that the common texts share bins as little as they can.
    """

    counts: _Counts
    edges: Annotated[tuple[Finite, ...], Meta(max_length=BINS - 2)] | None = None
    mean: Finite | None = None
    divisor: Annotated[int, Meta(ge=1, le=_MOST_DIVISOR)] | None = None

    @classmethod
    def fit(cls, tuning: Array, held_out: Array) -> Self:
        if tuning.dtype == object:
            divisor = _best_divisor(tuning)
            return cls(tuple(bin_counts(held_out, None, divisor).tolist()), divisor=divisor)
        known = clipped(np.sort(tuning[np.isfinite(tuning)]))
        edges = tuple(np.unique(group_means(known, BINS - 2)[1]).tolist()) if len(known) >= POOLED_ROWS else ()
        return cls(tuple(bin_counts(held_out, edges).tolist()), edges, usual_value(held_out))


def usual_value(values: Array) -> float | None:
    """The mean of the finite values, with the outermost drawn in. Too few have none."""
    finite = values[np.isfinite(values)]
    return float(clipped(finite).mean()) if len(finite) >= POOLED_ROWS else None


def bin_counts(values: Array, edges: Sequence[float] | None, divisor: int | None = None) -> Array:
    if edges is None:
        bins = _hashes(values) // (divisor or 1) % BINS
    else:
        bins = np.where(np.isnan(values), BINS - 1, np.searchsorted(edges, values))
    return np.bincount(bins, minlength=BINS)


def _hashes(texts: Array) -> Array:
    return np.array([zlib.crc32(ascii(cell).encode()) for cell in texts.tolist()], np.int64)


def _best_divisor(texts: Array) -> int:
    """Rows that move between two texts of one bin would not be seen. Only texts of POOLED_ROWS rows have a say."""
    hashes, counts = np.unique(_hashes(texts), return_counts=True)
    hashes, counts = hashes[counts >= POOLED_ROWS], counts[counts >= POOLED_ROWS]
    return min(range(1, _MOST_DIVISOR + 1), key=lambda by: np.square(np.bincount(hashes // by % BINS, counts)).sum())


def columns_of(batch: Batch, specs: Sequence[InputSpec], names: Mapping[str, Sequence[str]]) -> dict[str, Array]:
    """The inputs' columns, as doubles or as texts. There are none for images, tokens, or over MOST_COLUMNS.

    `names` holds each input's columns, if a header gave them. Others are called as they are indexed: x[3].
    """
    found: dict[str, Array] = {}
    if batch.token_mask is not None or batch.origins is not None:
        return found
    for spec in specs:
        if spec.name not in batch.inputs or spec.row_axis is None:
            continue
        values, titles = np.moveaxis(batch.inputs[spec.name], spec.row_axis, 0), names.get(spec.name, ())
        table = values.reshape(len(values), -1)
        if len(titles) != table.shape[1] or len(set(titles)) < len(titles) or not all(titles):
            is_fixed = all(isinstance(size, int) for at, size in enumerate(spec.shape or ()) if at != spec.row_axis)
            titles = [f"{spec.name}[{at}]" for at in range(table.shape[1])] if is_fixed and values.ndim <= 2 else ()
        if len(found) + len(titles) > MOST_COLUMNS:
            return {}
        found |= zip(titles, table.T.astype(np.float64 if table.dtype.kind in "biuf" else object), strict=False)
    return found
