"""Turning the labels of rows that can have any number of them into 0 or 1 for each label."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from onnxdrop.calibration import labels as label_forms
from onnxdrop.calibration.tokens import LIST_ITEM
from onnxdrop.errors import InputError
from onnxdrop.fits.fit import Ints
from onnxdrop.notices import Notices

_YES, _NO = ("true", "yes", "y", "x"), ("false", "no", "n")
_NO_LABEL: Final = ("", "-", "none")
_BRACKETS: Final = ("[]", "()", "{}")


def encode(labels: NDArray[Any], rows: int, columns: int, names: Sequence[str] | None, notices: Notices) -> Ints:
    """[rows, columns], from a table with a column for each label, or from a list of names or indices for each row."""
    table = label_forms.as_table(labels, rows)
    label_forms.check_count(names, columns)
    if table.shape[1] == columns > 1 and not _holds_names(table, names):
        return _from_marks(table)
    known = {name.casefold() for name in names or ()}
    lists = [[item for cell in row for item in _items(str(cell), known)] for row in table.tolist()]
    if all(len(each) == columns for each in lists) and not _holds_names(np.array(lists), names):
        return _from_marks(np.array(lists))
    owner = np.repeat(np.arange(rows), list(map(len, lists)))
    items = np.array([item for each in lists for item in each], str)
    if table.shape[1] > 1 and np.isin(label_forms.as_numbers(items), (0, 1)).all():
        raise InputError(
            f"the model has {columns} labels, but a row has {table.shape[1]} marks. Give 0 or 1 for each label and no "
            "other column, or one column that lists each row's labels, such as cat|dog."
        )
    found = np.zeros((rows, columns), np.int64)
    if len(items):
        place = "a label of row {} (counting from 0)".format
        found[owner, label_forms.as_classes(items, columns, names, notices, lambda at: place(owner[at]))] = 1
    return found


def _holds_names(table: NDArray[Any], names: Sequence[str] | None) -> bool:
    """Names that could be marks, such as 0 and 1, are taken for those."""
    known = {name.casefold() for name in names or ()} - {"0", "1", *_YES, *_NO}
    return table.dtype.kind == "U" and any(cell.casefold() in known for cell in np.unique(table).tolist())


def _from_marks(table: NDArray[Any]) -> Ints:
    """An empty cell says no, unless other cells say that outright: it may then be a label that is missing."""
    values = label_forms.as_numbers(table)
    if table.dtype.kind == "U":
        words = np.char.lower(table)
        values[np.isin(words, _YES)], values[np.isin(words, _NO)] = 1, 0
        if not (values == 0).any():
            values[words == ""] = 0
    for row, column in np.argwhere(~np.isin(values, (0, 1)))[:1]:
        raise InputError(
            f"label {column} of row {row} (both counting from 0) is {table[row, column].item()!r:.60}, but must be 0 "
            "or 1, or false or true. Correct it, or leave out the row."
        )
    return values.astype(np.int64)


def _items(cell: str, known: set[str]) -> list[str]:
    """The labels in a list as JSON or Python spells it, or with a bar, semicolon, comma or space between them."""
    text = cell.strip()
    if text.casefold() in known:
        return [text]
    if text.casefold() in _NO_LABEL:
        return []
    if text[0] + text[-1] in _BRACKETS:
        with contextlib.suppress(ValueError, RecursionError):
            return [str(item).strip() for item in json.loads(text)]
        if "'" in text or '"' in text:
            return ["".join(item) for item in LIST_ITEM.findall(text[1:-1])]
        text = text[1:-1]
    mark = next((each for each in "|;\t," if each in text), None)
    return list(filter(None, map(str.strip, text.split(mark))))
