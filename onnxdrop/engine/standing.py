"""Whether the model's answers survive its dropout: the first rows' samples beside a plain pass, with no labels."""

import bisect
import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Final

import numpy as np

from onnxdrop.engine.detecting import beside
from onnxdrop.engine.estimate import Detections, Estimate, rows_first
from onnxdrop.engine.layout import Layout
from onnxdrop.engine.program import classes_after_rows
from onnxdrop.errors import ModelError
from onnxdrop.passes.conversion import EnabledSite
from onnxdrop.signature import MASK, Array

FIRST_ROWS: Final = 16
RATES: Final = (0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)
# Large rows hold many answers each, so fewer of them are enough.
_MOST_VALUES: Final = 1 << 20
# An answer counts if the plain pass is this sure of it. A single lost one proves something only if it was certain.
_CLEAR, _CERTAIN, _KEPT = 0.6, 0.9, 0.85
# How far plain values may move, as a share of their spread, and how many values have one.
_MOVED, _ENOUGH = 0.5, 8
_CANDIDATES: Final = 100


def rows_wanted(layout: Layout, feeds: Mapping[str, Array], count: int) -> int:
    """How many rows to look at, of which `feeds` holds `count`."""
    given = (math.prod(value.shape) // count for value in feeds.values())
    made = (math.prod(size or 1 for size in place.shape) for place in layout.outputs.values())
    return min(max(_MOST_VALUES // max(1, *given, *made), 2), FIRST_ROWS)


class Comparison:
    """Gathers rows. For each output it keeps three numbers of each answer or value."""

    def __init__(self) -> None:
        self._tables: dict[tuple[str, Callable[[Array], str | None]], list[Array]] = {}

    def add(self, plain: Mapping[str, Estimate], sampled: Mapping[str, Estimate], feeds: Mapping[str, Array]) -> None:
        """`sampled` may hold further rows."""
        for name, estimate in plain.items():
            before, after = rows_first(estimate), beside(sampled[name], estimate)
            if before["mean"].shape != after["mean"].shape:
                continue
            if isinstance(estimate, Detections):
                best, sure = before["probs"].argmax(-1), before["probs"].max(-1)
                kept = (after["probs"].argmax(-1) == best) & (after["probs"].max(-1) * after["share"] >= sure / 2)
                self._keep(name, _lost_objects, np.stack([best, sure, kept], -1), {})
                continue
            if estimate.probs is not None:
                table = _answers(before["probs"], after["probs"], _exclusive_axis(estimate, before))
                self._keep(name, _lost if table[0].size == 3 else _lost_of_many, table, feeds)
                continue
            if (scores := _scores(before["mean"])) is not None:
                self._keep(name, _lost_of_many, _answers(before["mean"][scores], after["mean"][scores], None), {})
            self._keep(name, _moved, np.stack([before["mean"], after["mean"], after["stderr"]], -1), feeds)

    def _keep(self, name: str, judge: Callable[[Array], str | None], table: Array, feeds: Mapping[str, Array]) -> None:
        if MASK in feeds and table.ndim > 2 and (mask := np.asarray(feeds[MASK])).shape == table.shape[:2]:
            table = table[mask != 0]
        table = table.reshape(-1, 3)
        self._tables.setdefault((name, judge), []).append(table[np.isfinite(table).all(axis=1)])

    def damage(self) -> str | None:
        """What dropout does to the first output that it wrecks."""
        found = ((name, judge(np.concatenate(tables))) for (name, judge), tables in self._tables.items())
        return next((f"in {name!r}, {text}" for name, text in found if text), None)


def remedy(sites: Sequence[EnabledSite], damage: Callable[..., str | None]) -> tuple[float | None, str]:
    """The largest of RATES under those of `sites` that leaves the answers standing, if any does, and what to do.

    `damage` takes changed settings. Less dropout is taken to do less harm.
    """
    rates = [rate for rate in RATES if any(site.rate is None or rate < site.rate for site in sites)]
    if (at := bisect.bisect_left(rates, True, key=lambda rate: not damage(rate=rate))) < len(rates):
        return rates[at], f"They stand with --rate {rates[at]:g}, which --rate auto finds."
    for fewer in ("head", "auto,last=1"):
        with contextlib.suppress(ModelError):
            if not damage(sites=fewer, rate=None):
                return None, f"No usual rate saves them, but they stand with --sites {fewer}."
    return None, "No usual rate saves them. Choose fewer --sites; `onnxdrop inspect` lists them."


def _scores(values: Array) -> Array | None:
    """Which values are scores, if these are a detector's candidates: [rows, many, few], with the last two either way.

    Its scores lie from 0 to 1, so the boxes beside them would hide any change.
    """
    if values.ndim != 3 or max(values.shape[1:]) < _CANDIDATES:
        return None
    many = 0, 1 + int(values.shape[2] > values.shape[1])
    bounded = (values.min(many, keepdims=True) >= 0) & (values.max(many, keepdims=True) <= 1)
    return np.broadcast_to(bounded, values.shape) if 0 < bounded.sum() < bounded.size else None


def _exclusive_axis(estimate: Estimate, fields: Mapping[str, Array]) -> int | None:
    axis, probs = classes_after_rows(estimate.class_axis, estimate.row_axis), fields["probs"]
    return axis if axis and fields["entropy"].ndim < probs.ndim and probs.shape[axis] > 1 else None


def _answers(plain: Array, sampled: Array, axis: int | None) -> Array:
    """For each answer of the plain pass: its class, its probability, and whether the samples keep it."""
    if axis is None:
        plain, sampled, axis = np.stack([1 - plain, plain], -1), np.stack([1 - sampled, sampled], -1), -1
    best, sure = plain.argmax(axis), plain.max(axis)
    return np.stack([best, sure, (sampled.argmax(axis) == best) & (sampled.max(axis) >= sure / 2)], -1)


def _lost(table: Array, what: str = "clear answers") -> str | None:
    _, sure, kept = table[table[:, 1] >= _CLEAR].T
    lost = int(len(kept) - kept.sum())
    if lost and kept.mean() < _KEPT and (lost > 1 or sure.min() >= _CERTAIN > kept.max()):
        return f"the samples keep {int(kept.sum()):,} of the plain pass's {len(kept):,} {what}"
    return None


def _lost_objects(table: Array) -> str | None:
    """A detector is seldom certain, so it is enough that none of its clear objects is left."""
    clear = table[table[:, 1] >= _CLEAR]
    clear[:, 1] = 1
    return _lost(clear, "clear objects")


def _lost_of_many(table: Array) -> str | None:
    """Most pixels, tokens or labels are background, which a model that finds nothing still gets right."""
    background = np.bincount(table[:, 0].astype(np.int64), minlength=1).argmax()
    return _lost(table[table[:, 0] != background], "clear answers outside the commonest class") or _lost(table)


def _moved(table: Array) -> str | None:
    if not len(table):
        return None
    plain, mean, error = table.T
    shift, size, noise = (np.sqrt(np.mean(np.square(each))) for each in (mean - plain, plain, error))
    what, scale = ("spread", plain.std()) if len(plain) >= _ENOUGH else ("size", size)
    if scale > 0 and shift > max(_MOVED * scale, 3 * noise * (len(plain) < _ENOUGH), 0.05 * size):
        return f"the means move from the plain pass's values by {shift / scale:.2g} times their {what}"
    return None
