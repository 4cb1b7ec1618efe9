"""Turning labels as people write them into class indices or target values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxdrop.card.labels import plain_name
from onnxdrop.cells import listing
from onnxdrop.errors import InputError
from onnxdrop.fits.fit import Ints, Labels
from onnxdrop.notices import Notices
from onnxdrop.tasks.common.estimate import Floats

LARGEST_TARGET = 1e100


def encode(
    labels: NDArray[Any], rows: int, classes: bool, columns: int, class_names: Sequence[str] | None, notices: Notices
) -> Labels:
    """Check the labels of `rows` rows against an output with `columns` `classes`, or else targets."""
    table = as_table(labels, rows)
    if not classes:
        if class_names is not None:
            notices.add("no-effect", "the class names have no effect on a regression.")
        return _targets(table, columns)
    check_count(class_names, columns)
    if table.shape[1] != 1:
        return _from_one_hot(table, columns)
    return as_classes(table[:, 0], columns, class_names, notices, "the label of row {} (counting from 0)".format)


def as_table(labels: NDArray[Any], rows: int) -> NDArray[Any]:
    """[rows, cells], of numbers or of text."""
    labels = np.atleast_1d(labels)
    if len(labels) != rows:
        # The ends show a title or a total that was taken for a label.
        ends = f", from {labels[:1].tolist()[0]!r:.40} to {labels[-1:].tolist()[0]!r:.40}" if len(labels) > 1 else ""
        raise InputError(
            f"there are {rows} input rows, but {len(labels)} labels{ends}. "
            "Give one label for each row, in the same order."
        )
    if labels.dtype.kind not in "biuf":
        labels = np.char.strip(
            np.char.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels.astype(str)
        )
    return labels.reshape(rows, -1)


def check_count(class_names: Sequence[str] | None, columns: int) -> None:
    if class_names is not None and len(class_names) != columns:
        raise InputError(
            f"the model has {columns} classes, but {len(class_names)} class names were given. Give one each."
        )


def folder_classes(folders: NDArray[Any], columns: int, class_names: Sequence[str] | None) -> list[str] | None:
    """The folders' names in the order that torchvision, Keras and Hugging Face's datasets number them.

    None if they are the classes' own indices or names.
    """
    found = np.unique(folders)
    if np.isin(as_numbers(found), np.arange(columns)).all() or (_by_name(found, class_names or ()) >= 0).any():
        return None
    if len(found) != columns:
        raise InputError(
            f"the model has {columns} classes, but the images lie in {len(found)} folders: "
            f"{listing(found.tolist(), 4)}. Give a folder for each class, or list the classes in the model's order "
            "with --class-names."
        )
    return list(found.tolist())


def as_numbers(cells: NDArray[Any]) -> Floats:
    """NaN where a cell is not a number."""
    if cells.dtype.kind != "U":
        return cells.astype(np.float64)
    distinct, inverse = np.unique(cells.ravel(), return_inverse=True)
    return np.array([_number(cell) for cell in distinct])[inverse].reshape(cells.shape)


def _number(cell: str) -> float:
    try:
        return np.nan if "_" in cell else float(cell)
    except ValueError:
        return np.nan


def _targets(table: NDArray[Any], columns: int) -> Floats:
    if table.shape[1] != columns:
        raise InputError(
            f"the model predicts {columns} values a row, but a row has {table.shape[1]} labels. "
            "Give one for each value and no other column, or --task classification if the values are class scores."
        )
    values = as_numbers(table)
    for row, column in np.argwhere(~(np.abs(values) < LARGEST_TARGET))[:1]:
        raise InputError(
            f"the label of row {row} (counting from 0) is {table[row, column].item()!r:.60}, but a regression needs a "
            "finite number. Correct it, or give --task classification if the labels are classes."
        )
    return values


def _from_one_hot(table: NDArray[Any], columns: int) -> Ints:
    values = as_numbers(table)
    if table.shape[1] != columns or not np.isin(values, (0, 1)).all() or (values.sum(axis=1) != 1).any():
        raise InputError(
            f"a row has {table.shape[1]} labels, but a classifier needs one class a row, or a one-hot row of "
            f"{columns}. Give the column of classes alone, or --task multilabel if several can apply."
        )
    return np.asarray(values.argmax(axis=1), np.int64)


def as_classes(
    cells: NDArray[Any],
    columns: int,
    class_names: Sequence[str] | None,
    notices: Notices,
    place: Callable[[int], str],
) -> Ints:
    """`place` names a cell, for a message."""
    numbers = as_numbers(cells)
    is_index = np.isin(numbers, np.arange(columns))
    named = _by_name(cells, class_names or ())
    if (named >= 0).all():
        if is_index.all() and (named != numbers).any():
            notices.add("label-reading", "the labels could be class names or class indices, and are read as names.")
        return named
    if is_index.all():
        if ((named >= 0) & (named != numbers)).any():
            notices.add(
                "label-reading", "not every label is a class name, so the labels are read as class indices, from 0."
            )
        return numbers.astype(np.int64)
    if columns == 2 and (truths := _by_name(cells, ("false", "true"))).min() >= 0:
        return truths
    # Blame the first row that does not fit the reading that most rows fit.
    as_names = (named >= 0).sum() >= is_index.sum()
    row = int(np.argmin(named >= 0 if as_names else is_index))
    shown = repr(cells[row].item())[:60] if np.isnan(numbers[row]) else f"{numbers[row]:g}"
    problem = f"{place(row)} is {shown}"
    if class_names is not None and as_names:
        listed = ", ".join(f"{name!r:.40}" for name in class_names[:12]) + (", ..." if columns > 12 else "")
        raise InputError(
            f"{problem}, which is an unknown class. The classes are {listed}. Correct the label or the names."
        )
    counted = " If the labels count from 1, subtract 1, or" if np.isin(numbers - 1, np.arange(columns)).all() else ""
    raise InputError(
        f"{problem}, which is an unknown class: the model's classes are 0 to {columns - 1}."
        f"{counted or ' Correct it, or'} list the classes in the model's order with --class-names."
    )


def _as_words(text: str) -> tuple[str, ...]:
    return tuple(plain_name(text).casefold().replace("_", " ").split())


def _by_name(cells: NDArray[Any], names: Sequence[str]) -> Ints:
    """Each cell's class, or -1. An exact match comes first, then one in another letter case, then an equal number.

    Last comes one with other spaces or underscores, as a folder's name has.
    """
    spellings: list[Callable[[str], object]] = [str.strip, lambda text: text.strip().casefold(), _number, _as_words]
    indexes: list[dict[object, list[int]]] = [{} for _ in spellings]
    for position, name in enumerate(names):
        for spell, index in zip(spellings, indexes, strict=True):
            index.setdefault(spell(name), []).append(position)

    def find(cell: str) -> int:
        for spell, index in zip(spellings, indexes, strict=True):
            key = spell(cell)
            if key == key and key in index:
                if len(index[key]) > 1:
                    raise InputError(
                        f"the label {cell!r:.60} names the classes {index[key]} alike. "
                        "Give the labels as class indices, or make the names differ."
                    )
                return index[key][0]
        return -1

    distinct, inverse = np.unique(cells, return_inverse=True)
    return np.array([find(str(cell)) for cell in distinct], np.int64)[inverse]
