"""Pairing rows with their labels by the ids, the indexes or the images' names that both have."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Final

import numpy as np

from onnxdrop.cells import listing, shorten
from onnxdrop.data import images
from onnxdrop.data.tables.ids import MOSTLY, Ids
from onnxdrop.data.tables.table import fold
from onnxdrop.errors import InputError
from onnxdrop.notices import Notices
from onnxdrop.signature import Array

# Gives all that could name the rows. It reads them, so it is called only if the labels have ids too.
RowIds = Callable[[], Sequence[Ids]]

_WHOLE: Final = re.compile(r"0*([0-9]+?)(\.0*)?")
_SUFFIX: Final = re.compile(f"(?i)({'|'.join(map(re.escape, images.SUFFIXES))})$")


@dataclass(frozen=True)
class Join:
    """One way to name the rows, and one to name the labels."""

    rows: Ids
    labels: Ids

    @cached_property
    def entries(self) -> list[Sequence[int]]:
        """For each row, the positions of the labels that have its id."""
        if self.rows.cells == self.labels.cells:
            return [(at,) for at in range(len(self.rows.cells))]
        best: list[Sequence[int]] = []
        for spell in (_as_path, _as_stem) if self.rows.are_files else (_as_written, _as_number):
            found = _matches(self.rows, self.labels, spell)
            best = max(best, found, key=lambda each: (sum(map(bool, each)), len(each)))
            if all(best):
                break
        is_in_order = len(best) == len(self.labels.cells) and all(at in own for at, own in enumerate(best))
        return [(at,) for at in range(len(best))] if is_in_order else best

    @cached_property
    def share(self) -> float:
        """Of the rows, those that find a label."""
        return sum(map(bool, self.entries)) / len(self.entries)

    @property
    def has_one_name(self) -> bool:
        if self.rows.are_files:
            return any(map(_SUFFIX.search, self.labels.cells[:2]))
        return bool(self.rows.name and self.labels.name) and fold(str(self.rows.name)) == fold(str(self.labels.name))

    def holds(self) -> bool:
        """Whether both sides name the same things."""
        rows, labels = self.rows, self.labels
        are_indexes = rows.is_index and labels.is_index
        if not rows.is_marked:
            return self.has_one_name and min(labels.variety, self.share) > MOSTLY
        if self.has_one_name:
            return True
        # An index that only counts may have been made afresh, as that of a new frame or series is.
        if rows.is_index and rows.counts:
            return are_indexes and len(rows.cells) == len(labels.cells) and self.share == 1
        if labels.is_index and labels.counts:
            return are_indexes and self.share == 1
        least_share = 1 if rows.counts or labels.counts else 0.5
        return are_indexes or (min(rows.variety, labels.variety) > 0.5 and self.share >= least_share)

    def order(self, where: str, notices: Notices) -> Array:
        """For each row, the position of its label."""
        rows, entries = self.rows, self.entries
        if lost := [cell for cell, own in zip(rows.cells, entries, strict=True) if not own]:
            raise InputError(
                f"{len(lost):,} of the {len(entries):,} rows {'has' if len(lost) == 1 else 'have'} no label in "
                f"{where}: {listing(lost, 3)}. They are looked for in {self.labels.title}, which holds "
                f"{listing(self.labels.cells, 2)}. Label them or leave them out. To pair rows and labels by position, "
                "give the labels without their ids."
            )
        order = np.array([own[0] for own in entries])
        owners: dict[int, str] = {}
        for at, path in zip(order.tolist(), rows.cells, strict=True) if rows.are_files else ():
            if owners.setdefault(at, path) != path:
                raise InputError(
                    f"{shorten(self.labels.cells[at])} in {where} could be both {owners[at]} and {path}. "
                    "Give each image with its folder."
                )
        if spare := len(self.labels.cells) - len(self.used):
            notices.add("spare-labels", f"{where}: left out {spare:,} of the labels, whose ids no row has.")
        is_afresh = any(each.is_index and each.counts for each in (rows, self.labels))
        if is_afresh and not spare and (order != np.arange(len(order))).any():
            notices.add(
                "joined-by-index",
                f"rows and {where} have one index in two orders, and are joined by it. To pair them by position, give "
                "the labels without their index, as .to_numpy() does.",
            )
        return order

    def ordered(self, labels: Array, where: str, notices: Notices) -> Array:
        """Those of the rows, in their order. An id may come again, if its label does too."""
        order = self.order(where, notices)
        for first, *others in (own for own in self._distinct() if len(own) > 1):
            for other in (other for other in others if not np.array_equal(labels[other], labels[first])):
                raise InputError(
                    f"{where} has two labels for the id {shorten(self.labels.cells[first])}, in its rows {first + 1} "
                    f"and {other + 1}. Keep one, or put the labels in the rows' order."
                )
        return labels[order]

    @cached_property
    def used(self) -> set[int]:
        """The positions of the labels that belong to a row."""
        return {at for own in self._distinct() for at in own}

    def _distinct(self) -> Iterator[Sequence[int]]:
        return iter({own[0]: own for own in self.entries if own}.values())


def find_join(rows: Sequence[Ids], labels: Sequence[Ids]) -> Join | None:
    """The surest of those that hold. With none, rows and labels are paired by position."""

    def sureness(join: Join) -> tuple[bool, bool, bool, float, float]:
        only_count = join.rows.counts and join.labels.counts
        return join.has_one_name, not only_count, join.rows.is_marked, join.share, join.rows.variety

    joins = [Join(each, other) for each in rows for other in labels]
    named = [join for join in joins if join.has_one_name and join.holds()]
    return max(named or filter(Join.holds, joins), key=sureness, default=None)


def _matches(rows: Ids, labels: Ids, spell: Callable[[str], tuple[str, ...]]) -> list[Sequence[int]]:
    """An id has several parts if it is a path. The labels that share the most of its last parts are its own."""
    by_ending: dict[tuple[str, ...], list[int]] = {}
    for at, parts in enumerate(map(spell, labels.cells)):
        for start in range(len(parts)):
            by_ending.setdefault(parts[start:], []).append(at)
    cells = map(os.path.abspath, rows.cells) if rows.are_files else rows.cells
    return [
        next(filter(None, (by_ending.get(parts[start:]) for start in range(len(parts)))), ())
        for parts in map(spell, cells)
    ]


def _as_written(cell: str) -> tuple[str, ...]:
    return (cell,) if cell else ()


def _as_number(cell: str) -> tuple[str, ...]:
    """A spreadsheet drops leading zeros, and a table library makes floats of whole numbers."""
    whole = _WHOLE.fullmatch(cell)
    return _as_written(whole[1] if whole else " ".join(unicodedata.normalize("NFC", cell).split()))


def _as_path(cell: str) -> tuple[str, ...]:
    return tuple(filter(None, re.split(r"[\\/]", unicodedata.normalize("NFC", cell))))


def _as_stem(cell: str) -> tuple[str, ...]:
    *folders, name = _as_path(_SUFFIX.sub("", cell).casefold()) or ("",)
    return (*folders, *_as_number(name))
