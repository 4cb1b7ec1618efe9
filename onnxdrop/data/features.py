"""Cells as a model expects them: its own spelling of a category, and its own marker for a gap."""

import contextlib
import unicodedata
from collections.abc import Callable
from decimal import Decimal

import numpy as np

from onnxdrop.cells import listing, objects, shorten
from onnxdrop.data.decoding import other_readings
from onnxdrop.data.tables.numbers import is_gap, plain_number
from onnxdrop.data.tables.table import as_text
from onnxdrop.errors import InputError, RowError
from onnxdrop.notices import Notices
from onnxdrop.signature import Array, Feature, InputSpec, is_float, takes_text

# Names a cell by its row and its column in a block, for a message.
Place = Callable[[int, int], str]


class FeatureMatcher:
    """For one input that has `features`. `decimal` and `guessed_page` are those of its table.

    Attributes:
        takes_gaps: by column.
    """

    def __init__(
        self, spec: InputSpec, notices: Notices, decimal: str | None = None, guessed_page: str | None = None
    ) -> None:
        self._spec, self._notices, self._guessed_page = spec, notices, guessed_page
        self._told: set[int] = set()
        self.takes_gaps = np.array([each.missing is not None for each in spec.features])
        self._texts = [_Categories(each, decimal) for each in spec.features] if takes_text(spec) else []
        self._encoded = [at for at, each in enumerate(spec.features) if each.categories]

    def matched(self, block: Array, place: Place) -> Array:
        """[rows, columns], from any cells for an input of texts, and else from numbers with NaN for a gap."""
        return self._matched_texts(block, place) if self._texts else self._matched_numbers(block, place)

    def _matched_texts(self, block: Array, place: Place) -> Array:
        found = np.empty(block.shape, object)
        for at, categories in enumerate(self._texts):
            texts = categories.match(block[:, at].tolist())
            others = categories.others(texts)
            for text, row in others.items() if self._guessed_page else ():
                self._check_page(place(row, at), as_text(block[row, at]) if text is None else text, categories)
            if None in others:
                raise self._unknown(place(others[None], at), block[others[None], at], at)
            if others and at not in self._told:
                self._told.add(at)
                text, row = next(iter(others.items()))
                self._notices.add(
                    "other-category",
                    f"{place(row, at)} holds {shorten(text)}, which the model treats as any unknown category. It "
                    f"knows {listing(self._spec.features[at].categories)}.",
                )
            found[:, at] = objects(texts)
        return found

    def _check_page(self, place: str, text: str, categories: "_Categories") -> None:
        """A word or two do not tell their code page, but the model knows how they are spelled."""
        for reading, page in other_readings(text, str(self._guessed_page)).items():
            if reading != text and not categories.others(categories.match([reading])):
                raise InputError(
                    f"{place} is {shorten(text)} in {self._guessed_page}, but in {page} it is the model's category "
                    f"{shorten(reading)}. Give --encoding {page}, or save the file as UTF-8."
                )

    def _matched_numbers(self, block: Array, place: Place) -> Array:
        features, dtype = self._spec.features, self._spec.dtype
        gaps = np.isnan(block) & self.takes_gaps
        if gaps.any():
            block = np.where(gaps, np.array([each.missing or 0 for each in features], block.dtype), block)
        for at in self._encoded:
            known = [*features[at].categories, *([] if features[at].missing is None else [features[at].missing])]
            with np.errstate(all="ignore"):
                values = block[:, at].astype(dtype) if is_float(dtype) else block[:, at]
            is_unknown = ~np.isin(values, np.array(known)) & ~gaps[:, at]
            if not features[at].refuses_others:
                # The graph would cut a fraction off, and so take the value for a category of whole numbers.
                is_unknown &= isinstance(known[0], int) & np.isin(np.trunc(values), features[at].categories)
            for row in np.flatnonzero(is_unknown)[:1]:
                raise self._unknown(place(int(row), at), block[row, at].item(), at)
        return block

    def _unknown(self, place: str, cell: object, column: int) -> RowError:
        holds = f"holds {shorten(cell)}" if as_text(cell).strip() else "is empty"
        return RowError(
            f"{place} {holds}, which is none of the categories that input {self._spec.name!r} knows: "
            f"{listing(self._spec.features[column].categories)}. Correct it, or remove the row."
        )


class _Categories:
    """Those of a column of texts. A cell that is none of them exactly may be one but for its spaces or its type."""

    def __init__(self, feature: Feature, decimal: str | None) -> None:
        self._feature, self._marks = feature, decimal or ".,"
        self._missing = None if feature.missing is None else str(feature.missing)
        known = [*map(str, feature.categories), *([] if self._missing is None else [self._missing])]
        self._exact = {each: each for each in known}
        self._alike: dict[object, list[str]] = {}
        for each in self._exact:
            for key in _keys(each, "."):
                self._alike.setdefault(key, []).append(each)

    def match(self, cells: list[object]) -> list[str | None]:
        """None for a cell that the model cannot take."""
        texts = [cell if type(cell) is str else _text_or_gap(cell) for cell in cells]
        found = {text: self._one(text) for text in set(texts)}
        return list(map(found.__getitem__, texts))

    def others(self, texts: list[str | None]) -> dict[str | None, int]:
        """Those that `match` found to be no category and no gap, with the first row of each."""
        unknown = set(texts) - self._exact.keys() - {""} if self._feature.categories else set(texts) & {None}
        rows: dict[str | None, int] = {}
        for row, text in enumerate(texts) if unknown else ():
            if text in unknown:
                rows.setdefault(text, row)
        return rows

    def _one(self, text: str | None) -> str | None:
        if text is None:
            return self._missing if self._missing is not None or self._feature.refuses_others else ""
        if text in self._exact:
            return text
        for key in _keys(text, self._marks):
            if alike := self._alike.get(key):
                return alike[0] if len(alike) == 1 else None
        if self._missing is not None and is_gap(text):
            return self._missing
        return None if self._feature.refuses_others else as_text(text)


def _text_or_gap(cell: object) -> str | None:
    return None if cell is None or (isinstance(cell, float | np.floating) and cell != cell) else as_text(cell)


def _keys(text: str, marks: str) -> list[object]:
    """What a text has in common with its other spellings: its words, and its value as a number or a truth."""
    keys: list[object] = [" ".join(unicodedata.normalize("NFC", text).split())]
    with contextlib.suppress(ArithmeticError), np.errstate(all="ignore"):
        number = Decimal(plain_number(text, marks[0]) or plain_number(text, marks[-1]) or "")
        keys.append(number if number == number.to_integral_value() else float(np.float32(number)))
    return keys


def tells_spaces_apart(feature: Feature) -> bool:
    """Whether two of its categories differ only in their spaces."""
    return len({str(each).strip() for each in feature.categories}) < len(feature.categories)
