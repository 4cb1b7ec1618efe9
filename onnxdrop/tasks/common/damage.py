"""Whether a model's answers survive a change, such as dropout: they are compared with the plain ones."""

from collections.abc import Callable, Iterable, Mapping
from typing import Final, NamedTuple

import numpy as np

from onnxdrop.signature import Array

# An answer counts if the plain pass is this sure of it. A single lost one proves something only if it was certain.
CLEAR, _CERTAIN = 0.6, 0.9
# The share of the clear answers that must stand: of rows, and of pixels, tokens or labels, whose edges move sooner.
_ROWS_KEPT, _ENTRIES_KEPT = 0.9, 0.85
# A class with so many clear answers must keep most of them, however small a share of all rows it is.
_FEWEST_OF_A_CLASS: Final = 3
# How far plain values may move, as a share of their spread, and how many values have one.
_MOVED, _ENOUGH = 0.5, 8
# Fewer values than this may all lie near 0 by chance, so only a shift beyond their sampling error counts.
_SEVERAL: Final = 3
_CANDIDATES: Final = 100

Fields = Mapping[str, Array]
Judge = Callable[[Array], str | None]


class Evidence(NamedTuple):
    """Three numbers for each answer or value, and what describes the damage in such a table, if there is any."""

    judge: Judge
    table: Array


class Damage:
    """Gathers the evidence of some rows."""

    def __init__(self) -> None:
        self._tables: dict[tuple[str, Judge], list[Array]] = {}

    def add(self, output: str, evidence: Iterable[Evidence]) -> None:
        for judge, table in evidence:
            table = table.reshape(-1, 3)
            self._tables.setdefault((output, judge), []).append(table[np.isfinite(table).all(axis=1)])

    def describe(self) -> str | None:
        """What happens to the first output that is wrecked."""
        found = ((name, judge(np.concatenate(tables))) for (name, judge), tables in self._tables.items())
        return next((f"in {name!r}, {text}" for name, text in found if text), None)


def compare_values(plain: Fields, sampled: Fields, token_mask: Array | None) -> list[Evidence]:
    """The fields have their rows first."""
    before, after = plain["mean"], sampled["mean"]
    if before.shape != after.shape:
        return []
    evidence = []
    if (scores := _scores(before)) is not None:
        evidence.append(Evidence(_lost_of_many, _answers(before[scores], after[scores], None)))
    return [*evidence, Evidence(_moved, _unpadded(np.stack([before, after, sampled["stderr"]], -1), token_mask))]


def compare_classes(plain: Array, sampled: Array, axis: int | None, token_mask: Array | None) -> list[Evidence]:
    """Of probabilities with their rows first. Without an `axis`, each is that of a yes or no."""
    if plain.shape != sampled.shape:
        return []
    table = _answers(plain, sampled, axis)
    return [Evidence(_lost_of_rows if table[0].size == 3 else _lost_of_many, _unpadded(table, token_mask))]


def lost(table: Array, what: str, share: float = _ENTRIES_KEPT) -> str | None:
    """`table` holds each plain answer's class, its probability, and whether the samples keep it."""
    _, sure, kept = table[table[:, 1] >= CLEAR].T
    count = int(len(kept) - kept.sum())
    if count and kept.mean() < share and (count > 1 or sure.min() >= _CERTAIN > kept.max()):
        return f"the samples keep {int(kept.sum()):,} of the plain pass's {len(kept):,} {what}"
    return None


def _unpadded(table: Array, token_mask: Array | None) -> Array:
    by_token = token_mask is not None and table.ndim > 2 and token_mask.shape == table.shape[:2]
    return table[token_mask] if by_token else table


def _scores(values: Array) -> Array | None:
    """Which values are scores, if these are a detector's candidates: [rows, many, few], with the last two either way.

    Its scores lie from 0 to 1, so the boxes beside them would hide any change.
    """
    if values.ndim != 3 or max(values.shape[1:]) < _CANDIDATES:
        return None
    many = 0, 1 + int(values.shape[2] > values.shape[1])
    bounded = (values.min(many, keepdims=True) >= 0) & (values.max(many, keepdims=True) <= 1)
    return np.broadcast_to(bounded, values.shape) if 0 < bounded.sum() < bounded.size else None


def _answers(plain: Array, sampled: Array, axis: int | None) -> Array:
    if axis is None:
        plain, sampled, axis = np.stack([1 - plain, plain], -1), np.stack([1 - sampled, sampled], -1), -1
    best, sure = plain.argmax(axis), plain.max(axis)
    return np.stack([best, sure, (sampled.argmax(axis) == best) & (sampled.max(axis) >= sure / 2)], -1)


def _lost_of_rows(table: Array) -> str | None:
    if found := lost(table, "clear answers", _ROWS_KEPT):
        return found
    classes, counts = np.unique(table[table[:, 1] >= CLEAR, 0], return_counts=True)
    for number in classes[counts >= _FEWEST_OF_A_CLASS]:
        if found := lost(table[table[:, 0] == number], f"clear answers of class {number:.0f}", 0.5):
            return found
    return None


def _lost_of_many(table: Array) -> str | None:
    """Most pixels, tokens or labels are background, which a model that finds nothing still gets right."""
    background = np.bincount(table[:, 0].astype(np.int64), minlength=1).argmax()
    others = table[table[:, 0] != background]
    return lost(others, "clear answers outside the commonest class") or lost(table, "clear answers")


def _moved(table: Array) -> str | None:
    if not len(table):
        return None
    plain, mean, error = table.T
    shift, size, noise = (np.sqrt(np.mean(np.square(each))) for each in (mean - plain, plain, error))
    what, scale = ("spread", plain.std()) if len(plain) >= _ENOUGH else ("size", size)
    if scale > 0 and shift > max(_MOVED * scale, 3 * noise * (len(plain) < _SEVERAL), 0.05 * size):
        return f"the means move from the plain pass's values by {shift / scale:.2g} times their {what}"
    return None
