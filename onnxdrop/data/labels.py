"""Files of true answers, and the names of classes."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxdrop import limits
from onnxdrop.card.labels import in_index_order, plain_name
from onnxdrop.cells import is_ragged, listing, shorten
from onnxdrop.data import formats
from onnxdrop.data.arrays import Members, Stored
from onnxdrop.data.decoding import inner_suffix, load_json, open_text
from onnxdrop.data.feed import Context
from onnxdrop.data.hub import find_file, is_repository
from onnxdrop.data.joining import find_join
from onnxdrop.data.label_tables import Wanted, join_of, mapping_table, table_labels
from onnxdrop.data.tables.columns import holds_words
from onnxdrop.data.tables.feeding import label_list
from onnxdrop.data.tables.header import COUNTING_HEADER, FIRST_LINE
from onnxdrop.data.tables.ids import Ids
from onnxdrop.data.tables.numbers import is_number
from onnxdrop.data.tables.table import Table, as_text
from onnxdrop.errors import InputError, OptionError
from onnxdrop.notices import Notices
from onnxdrop.options.reading import ReadOptions
from onnxdrop.signature import Array


def read_labels(
    path: str | os.PathLike[str],
    notices: list[Any] | None = None,
    *,
    rows: int | None = None,
    classes: Sequence[str] = (),
) -> NDArray[Any]:
    """The labels in a file of any table or array format: float64 if every one is a number, else strings.

    A table gives [rows], or [rows, columns] if it has several besides an index. `FILE:NAME` picks a column or an array.
    What was skipped is appended to `notices`. The number of `rows` and the names of the `classes` tell whether a
    first line is a header.
    """
    return read_row_labels(path, Wanted(rows, classes=classes), [] if notices is None else notices)


def read_row_labels(path: str | os.PathLike[str], wanted: Wanted, notices: list[Any]) -> NDArray[Any]:
    """As `read_labels`, in the order of the rows if the file has their ids."""
    return as_labels(_read_fitting(os.fspath(path), wanted, notices), str(formats.split_key(os.fspath(path))[0]))


def read_label_rows(path: str | os.PathLike[str], wanted: Wanted, notices: Notices) -> list[Any]:
    """For labels by token: what a file holds for each row, as a text or an array. The rows may differ in length."""
    file, key = formats.split_key(os.fspath(path))
    words = key is None and inner_suffix(file) in (".txt", ".json", "")
    return [row for part in _read_fitting(os.fspath(path), wanted, notices, words) for row in part]


def read_label_sets(path: str | os.PathLike[str], wanted: Wanted, notices: Notices) -> NDArray[Any]:
    """For rows with any number of labels: a table with a column for each label, or each row's list as text."""
    file, key = formats.split_key(os.fspath(path))
    if key is None and inner_suffix(file) in (".txt", ""):
        # An empty line is a row with no label, which the reader of tables would pass over.
        context = Context(ReadOptions())
        lines = [line.strip() for line in open_text(file, context).lines()]
        notices.merge(context.notices)
        return np.array(lines[: wanted.rows] if not any(lines[wanted.rows :]) else lines)
    if key is None and inner_suffix(file) == ".json":
        listed = load_json(open_text(file, Context(ReadOptions()), limits.JSON_BYTES))
        if isinstance(listed, list) and not any(isinstance(each, dict) for each in listed):
            return np.array([label_list(each) for each in listed])
    return read_row_labels(path, wanted, notices)


def pick_array(file: Path, key: str | None, context: Context) -> Stored:
    """The array that `key` names in a file of arrays, or else its only one."""
    opened = formats.open_file(file, key, context, words=False)
    assert not isinstance(opened, Table)
    if isinstance(opened, Stored):
        return opened
    if len(opened) != 1:
        raise InputError(f"{file} holds {listing(list(opened)) or 'nothing'}. Pick the labels as {file}:KEY.")
    return next(iter(opened.values()))()


def _read_fitting(path: str, wanted: Wanted, notices: list[Any], words: bool = False) -> list[Array]:
    """Where the first line may be a header, it is taken so that there are as many labels as `rows`.

    A line that could be a label is never dropped: with one label too many, every row would get the next one's.
    """
    rows, (parts, told) = wanted.rows, _read_parts(path, None, words, wanted)
    extra = 0 if rows is None else sum(map(len, parts)) - rows
    if extra == 1 and told.has(FIRST_LINE):
        if _could_be_labels(parts, wanted.classes):
            raise InputError(
                f"there are {rows} input rows, but {path} has {rows} labels after its first line, "
                f"{shorten(parts[0][0].tolist())}, which could be a label too. If it is the header, name the column, "
                "as in --labels FILE:NAME. Otherwise give one label for each row."
            )
        parts, told = _read_parts(path, True, words, wanted)
        told.add("label-header", f"{path}: its first line is taken as a header, which gives a label for each row.")
    elif extra == -1 and told.has(COUNTING_HEADER):
        parts, told = _read_parts(path, False, words, wanted)
        told.add("label-header", f"{path}: its first line is taken as data, which gives a label for each row.")
    notices += [each for each in told if rows is None or each.code != FIRST_LINE]
    return parts


def _could_be_labels(parts: list[Array], classes: Sequence[str]) -> bool:
    """Whether the first line holds numbers, classes, or what comes again below it."""
    first = str(parts[0][0].tolist() if parts[0].ndim == 1 else parts[0][0, 0]).strip()
    again = any(first == str(cell).strip() for cell in np.concatenate([part.ravel() for part in parts])[1:])
    return again or is_number(first) or first.casefold() in {name.casefold() for name in classes}


def _read_parts(path: str, header: bool | None, words: bool, wanted: Wanted) -> tuple[list[Array], Notices]:
    file, key = formats.split_key(path)
    context = Context(ReadOptions(header=header, label_column=key, label_set=wanted.label_set), widths=[1])
    opened = (None if key else _by_id(file, wanted)) or formats.open_file(file, None, context, words)
    if isinstance(opened, Table) and key and header is None and not any(opened.names) and key in opened.head.values[0]:
        # A number is no column's name unless it can be no position either, as the 0 that pandas writes.
        is_position = key.isdigit() and 1 <= int(key) <= len(opened.names)
        if not is_position:
            return _read_parts(path, True, words, wanted)
    if not isinstance(opened, Table):
        return [_array_labels(file, key, opened, wanted, context)], context.notices
    table = opened.with_index() if wanted.ids else opened
    join = join_of(table, key, wanted)
    if join and 0 not in join.used and header is None and context.notices.has(FIRST_LINE):
        return _read_parts(path, True, words, wanted)
    if (
        not join
        and table.delimiter == " "
        and not words
        and any(holds_words(table, at) for at in range(len(table.names)))
    ):
        return _read_parts(path, header, True, wanted)  # class names with spaces in them
    return table_labels(table, key, join, wanted, context), context.notices


def _by_id(file: Path, wanted: Wanted) -> Table | None:
    """A JSON object whose keys are the rows' ids."""
    if not (wanted.ids and file.suffix.lower() == ".json" and file.is_file()):
        return None
    with contextlib.suppress(InputError):
        document = load_json(open_text(file, Context(ReadOptions()), limits.JSON_BYTES))
        if isinstance(document, dict) and not any(isinstance(each, dict) for each in document.values()):
            table = mapping_table(document, str(file))
            join = join_of(table, None, wanted)
            return table if join and join.share else None
    return None


def _array_labels(file: Path, key: str | None, opened: Stored | Members, wanted: Wanted, context: Context) -> Array:
    if isinstance(opened, Stored) and key is None:
        return np.atleast_1d(opened.whole())
    labels = np.atleast_1d(pick_array(file, key, context).whole())
    assert not isinstance(opened, Stored)
    rows = wanted.ids() if wanted.ids and len(opened) > 1 else ()
    names = [each.name for each in rows if each.name and each.name in opened]
    ids = [Ids(name, list(map(as_text, opened[name]().whole().ravel().tolist()))) for name in names]
    join = find_join(rows, [each for each in ids if len(each.cells) == len(labels)])
    return join.ordered(labels, str(file), context.notices) if join else labels


def as_labels(parts: Sequence[Array], where: str) -> Array:
    if any(map(is_ragged, parts)) or len({part.shape[1:] for part in parts}) != 1:
        raise InputError(f"the labels in {where} differ in shape from row to row.")
    labels = np.concatenate(parts)
    if labels.dtype.kind in "cVMm":
        raise InputError(f"the labels in {where} are {labels.dtype}. Give numbers or class names.")
    with contextlib.suppress(ValueError):
        return labels.astype(np.float64)
    names, places = np.unique(labels, return_inverse=True)
    names = np.char.decode(names, errors="replace") if names.dtype.kind == "S" else names
    return np.array([plain_name(name) for name in names.tolist()])[places].reshape(labels.shape)


class ClassNames(list[str]):
    """Names that were read from `source`. `problem_type` is what its config says of the model's task."""

    source: str | None = None
    problem_type: str | None = None


def read_class_names(source: str | os.PathLike[str]) -> list[str]:
    """Names in the order of the classes.

    They come from a list such as "cat,dog", a text file with one on each line, a JSON list, or the `id2label` of a
    config.json, which may be given by its folder or its Hugging Face name.
    """
    text, found = os.fspath(source), ClassNames()
    if os.path.isfile(text):
        names, found.problem_type = _names_in(Path(text))
    elif "," in text:
        names = [name.strip() for name in text.split(",")]
    elif "/" not in text and is_repository(text):
        raise InputError(f"--class-names {text!r} is no file. Give a file, names with commas between, or org/model.")
    elif config := find_file(text, "config.json", "text"):
        names, found.problem_type = _names_in(config)
    else:
        raise InputError(f"found no config.json in {text}. Give a file with a class name on each line.")
    found += map(plain_name, names or [""])
    if not all(found):
        raise InputError(f"class {found.index('')} has no name in {text}. Name every class.")
    found.source = text
    return found


def check_class_names(names: object) -> list[str] | None:
    """As text, from a list, an array such as scikit-learn's `classes_`, or a mapping such as `id2label`."""
    if names is None:
        return None
    if isinstance(names, Mapping) and (ordered := in_index_order(names)) is not None:
        names = ordered
    listed = np.asarray(names, object)
    if listed.ndim != 1:
        raise OptionError(f"class_names must list the classes in the model's order, but is {names!r:.60}.")
    return [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in listed]


def _by_number(lines: list[str]) -> list[str]:
    """The names in lines such as "0,cat", if they number the classes from 0. Other lines stay as they are."""
    matches = (re.fullmatch(r'"?([0-9]{1,9})"?\s*(?:[,;\t]|:\s)(?![0-9]+$)(.+)', line) for line in lines)
    names = in_index_order({int(match[1]): match[2] for match in matches if match})
    return names if names and len(names) == len(lines) else lines


def _unquoted(name: str) -> str:
    """Spreadsheets and R save a name in double quotes."""
    match = re.fullmatch(r'"((?:[^"]|"")*)"', name.strip())
    return match[1].replace('""', '"') if match else name


def _names_in(path: Path) -> tuple[list[str], str | None]:
    context = Context(ReadOptions())
    if path.suffix.lower() != ".json":
        lines = [line.strip() for line in "".join(open_text(path, context).lines()).strip().splitlines()]
        return [_unquoted(name) for name in (lines[0].split(",") if len(lines) == 1 else _by_number(lines))], None
    names = load_json(open_text(path, context, limits.JSON_BYTES))
    problem = names.get("problem_type") if isinstance(names, dict) else None
    if isinstance(names, dict):
        by_index = names.get("id2label", names)
        names = in_index_order(by_index) if isinstance(by_index, dict) else None
    if not isinstance(names, list) or not all(isinstance(name, str | int) for name in names):
        raise InputError(f"{path} should hold a list of names, or an id2label that numbers them from 0.")
    spelled = [str(name).encode(errors="replace").decode() for name in names]
    return spelled, problem if isinstance(problem, str) else None
