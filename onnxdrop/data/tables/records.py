"""Tables in JSON and JSON Lines."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from onnxdrop import limits
from onnxdrop.cells import listing, objects
from onnxdrop.data.arrays import Members, Stored, from_json
from onnxdrop.data.decoding import TextFile, load_json, open_text, parse_json
from onnxdrop.data.feed import CHUNK_BYTES, Context, reading
from onnxdrop.data.tables.header import asked_names
from onnxdrop.data.tables.table import CHUNK_CELLS, HEAD_ROWS, PAIR_NAMES, Cells, Table, check_width, fold
from onnxdrop.errors import InputError


def open_json_lines(file: TextFile, context: Context) -> Table:
    def records() -> Iterator[tuple[int, Any]]:
        for line, text in enumerate(file.lines(), 1):
            try:
                yield from [(line, parse_json(text, f"line {line} of {file.path}"))] if text.strip() else ()
            except InputError as error:
                yield line, error

    return _records_table(file.path, records, file.line_count, context, has_lines=True)


def open_json(path: Path, context: Context, words: bool) -> Stored | Members | Table:
    """One array, arrays by name, JSON Lines, or a table in any of pandas' orientations."""
    file = open_text(path, context, limits.JSON_BYTES)
    first, *second = [*itertools.islice(filter(str.strip, file.lines()), 2)] or [""]
    with contextlib.suppress(InputError):
        if second:
            parse_json(first, "the first line")
            return open_json_lines(file, context)
    value, ordered = load_json(file), False
    if isinstance(value, dict):
        cells, inputs = list(value.values()), not value.keys().isdisjoint(context.input_names)
        if "data" in value and value.keys() & {"columns", "index", "schema"}:
            with reading(path, "a table"):
                value, ordered = _split_rows(value), True
        elif cells and all(isinstance(each, dict) for each in cells):
            value, ordered = _nested_rows(value, path, context), True
        elif not inputs and all(key.isdigit() for key in value):
            value = cells
        elif inputs or not (words or context.options.columns or _are_columns(cells, context)):
            return {key: partial(from_json, each, f"{key!r} in {path}") for key, each in value.items()}
        else:
            with reading(path, "columns of one length"):
                columns = (each if isinstance(each, list) else [each] for each in cells)
                value = [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(value, list) and (words or any(isinstance(item, dict) for item in value)):
        return replace(_records_table(path, partial(enumerate, value, 1), len(value), context), ordered=ordered)
    return from_json(value, str(path))


def _are_columns(cells: list[Any], context: Context) -> bool:
    flat = not any(isinstance(each, list) and each and isinstance(each[0], list) for each in cells)
    return flat and len(cells) > 1 == len(context.input_names)


def _split_rows(value: dict[str, Any]) -> list[Any]:
    """The orientations `split` and `table`, without an index that has no name."""
    if "schema" in value:
        index = {"index"} & set(value["schema"].get("primaryKey", ()))
        return [{key: cell for key, cell in row.items() if key not in index} for row in value["data"]]
    names = list(map(str, value.get("columns", ())))
    return [dict(zip(names, row, strict=True)) if names else row for row in value["data"]]


def _nested_rows(value: dict[str, dict[str, Any]], path: Path, context: Context) -> list[Any]:
    """The orientations `columns` and `index`, which only their keys tell apart."""
    sides = list(value), list(dict.fromkeys(key for each in value.values() for key in each))
    known = {*asked_names(context), *map(fold, context.input_names)}
    named = [at for at, keys in enumerate(sides) if not known.isdisjoint(map(fold, keys))]
    worded = [at for at, keys in enumerate(sides) if not all(key.isdigit() for key in keys)]
    fitting = [at for at, keys in enumerate(sides) if len(keys) in context.widths]
    side = next((each[0] for each in (named, worded, fitting) if len(each) == 1), None)
    if side is None and list(map(len, sides)) != [1, 1]:
        raise InputError(f'cannot tell the rows of {path} from its columns. Save it with orient="records".')
    if side not in named:
        context.notices.add("column-order", f"{path}: the columns are taken to be {listing(sides[side or 0], 4)}.")
    return list(value.values()) if side else [{name: value[name].get(key) for name in value} for key in sides[1]]


def _records_table(
    path: Path, records: Callable[[], Iterator[tuple[int, Any]]], total: int, context: Context, has_lines: bool = False
) -> Table:
    """Objects are rows of named cells. Any other value is a row of one cell."""
    if context.options.tokenizer:
        records = partial(_with_named_pairs, records)
    sound = (record for _, record in records() if not isinstance(record, InputError))
    if (first := next(sound, ...)) is ...:
        raise next((record for _, record in records()), InputError(f"{path} holds no rows."))
    named = isinstance(first, dict)
    check_width(path, len(first) if named else 1)
    row_size = len(json.dumps(first))
    step = max(1, min(CHUNK_CELLS, CHUNK_BYTES // (8 * row_size)))
    head = itertools.islice(records(), min(step, HEAD_ROWS))
    keys = (
        dict.fromkeys(key for _, record in head if isinstance(record, dict) for key in record) if named else {"": None}
    )
    if not keys:
        raise InputError(f"the objects in {path} are empty.")

    def fault(number: int, record: Any) -> str:
        where = f"{'line' if has_lines else 'row'} {number} of {path}"
        if isinstance(record, InputError):
            return str(record)
        if isinstance(record, dict) != named:
            return f"{where} is {'not ' * named}an object, unlike the first row. Write all rows alike."
        if named and not record.keys() <= keys.keys():
            unseen = [key for key in record if key not in keys]
            context.notices.add(
                "unknown-keys", f"{where} has {listing(unseen)}, which the first rows lack: ignored.", about=str(path)
            )
        return ""

    def chunks() -> Iterator[Cells]:
        stream, done = records(), 0
        while part := list(itertools.islice(stream, step)):
            faults = {at: text for at, each in enumerate(part, done) if (text := fault(*each))}
            rows = ({} if at in faults else row if named else {"": row} for at, (_, row) in enumerate(part, done))
            values = objects([row.get(key) for row in rows for key in keys]).reshape(len(part), -1)
            yield Cells(values, done, [number for number, _ in part] if has_lines else None, faults=faults)
            done += len(part)

    context.used.add("decimal")
    return Table(str(path), list(keys), total, next(chunks()), chunks, context.options.decimal, ordered=False)


def _with_named_pairs(records: Callable[[], Iterator[tuple[int, Any]]]) -> Iterator[tuple[int, Any]]:
    """A list of two texts is a pair, as it is for transformers."""
    for number, record in records():
        is_pair = isinstance(record, list) and len(record) == 2 and all(isinstance(cell, str) for cell in record)
        yield number, dict(zip(PAIR_NAMES, record, strict=True)) if is_pair else record
