"""Choosing a table's columns, and turning their cells into a model's inputs."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from onnxdrop.data import fit
from onnxdrop.data.arrays import from_json
from onnxdrop.data.feed import Chunk, Context, Feed, Role, listing, objects, shorten, stack
from onnxdrop.data.options import KEYS
from onnxdrop.data.tables.numbers import NumberReader, is_missing, is_number
from onnxdrop.data.tables.table import TEXT_NAMES, Cells, Table, fold, mentioned_columns
from onnxdrop.data.text import Encoder
from onnxdrop.errors import InputError
from onnxdrop.signature import Array, InputSpec, cast, takes_text

Converter = Callable[[Cells, NumberReader], Chunk]

_TOTALS = {"total", "totals", "grandtotal", "sum", "average", "mean"}


def table_feed(table: Table, specs: Sequence[InputSpec], context: Context, encoder: Encoder | None) -> Feed:
    options = context.options
    context.used |= {"columns", *KEYS}
    ids = table.select(options.id_column) if options.id_column else []
    labels = table.select(options.label_column) if options.label_column else []
    reserved = {*ids, *labels}
    free = [column for column in range(len(table.names)) if column not in reserved]
    plain, by_input = _selections(table, specs, context)
    _tell_numbered(table, reserved.union(plain, *by_input.values()), context)
    # A text can be its own id, but an id among numbers is a range that is off by one.
    for role, columns in (("labels", labels), ("ids", () if encoder else ids)):
        if leaked := set(columns) & set(plain).union(*by_input.values()):
            raise InputError(f"column {min(leaked) + 1} of {table.name} holds the {role}: leave it out of --columns.")

    converters: list[Converter] = []
    provided: list[str] = []
    if encoder is not None:
        converters.append(_text_converter(table, plain or _text_columns(table, free, context), encoder))
        provided += encoder.inputs
    else:
        by_input = _assign(table, specs, free, plain, by_input, context)
    for spec in specs:
        if spec.name in by_input:
            converters.append(_converter(table, by_input[spec.name], spec))
            provided.append(spec.name)

    def chunks(with_inputs: bool) -> Iterator[Chunk]:
        numbers = NumberReader(table)
        if encoder is not None and with_inputs:
            encoder.restart()
        for cells in table.chunks():
            chunk: Chunk = {}
            for convert in converters if with_inputs else ():
                chunk |= convert(cells, numbers)
            if ids:
                chunk[Role.ID] = objects([" ".join(map(_as_text, row)).strip() for row in cells.values[:, ids]])
            if labels:
                chunk[Role.LABEL] = label_cells(table, cells, labels, numbers)
            yield chunk
        if table.delimiter and encoder is None:
            for cell in cells.values[-1, [0, *ids]]:
                if fold(cell).rstrip(":") in _TOTALS:
                    context.notice(f"{table.name} ends in a row called {cell!r}, which is run like any other.")

    return Feed(table.name, table.total, tuple(provided), chunks, bool(ids))


def label_cells(table: Table, cells: Cells, columns: list[int], numbers: NumberReader) -> Array:
    """Strings, [rows] or [rows, columns], with numbers spelled so that `float` reads them."""
    block = cells.values[:, columns]
    if len(columns) == 1 and isinstance(block[0, 0], list):
        return from_json(block[:, 0].tolist(), f"column {columns[0] + 1} of {table.name}").whole().astype(str)
    numbers.settle(block.flat)
    spelled = []
    for (row, at), cell in np.ndenumerate(block):
        text = _as_text(cell).strip()
        if not text:
            raise InputError(f"{table.place(cells, row, columns[at])} is empty, where a label is expected.")
        spelled.append((isinstance(cell, str) and not text.isalpha() and numbers.spell(text)) or text)
    return np.array(spelled).reshape(block.shape if len(columns) > 1 else -1)


def _selections(table: Table, specs: Sequence[InputSpec], context: Context) -> tuple[list[int], dict[str, list[int]]]:
    """What --columns says: the columns for no input in particular, and those for each named one."""
    asked = context.options.columns
    plain: list[int] = []
    by_input: dict[str, list[int]] = {}
    for selection in [asked] if isinstance(asked, str) else asked:
        name, mark, rest = selection.partition("=")
        if mark and any(spec.name == name for spec in specs):
            by_input.setdefault(name, []).extend(table.select(rest))
        elif not mark or name not in context.input_names:
            plain += table.select(selection)
    return plain, by_input


def _tell_numbered(table: Table, chosen: set[int], context: Context) -> None:
    """Say so where a number in the options was taken for a column's name, though it is another's position too."""
    asked = mentioned_columns(context.options)
    items = [[end.strip() for end in re.split("[:-]", item) if end.strip()] for item in re.split("[,=]", asked)]
    names = set(table.names)
    numbers = {end for ends in items if names.issuperset(ends) for end in ends if re.fullmatch("[0-9]{1,9}", end)}
    for column in sorted(chosen):
        name = table.names[column]
        if name in numbers and int(name) != column + 1 and 1 <= int(name) <= len(table.names):
            context.notice(f"{table.name}: {name} is taken as the name of column {column + 1}, not as a position.")
            return


def _assign(
    table: Table,
    specs: Sequence[InputSpec],
    free: list[int],
    plain: list[int],
    by_input: dict[str, list[int]],
    context: Context,
) -> dict[str, list[int]]:
    """The columns of each input: those asked for, else the one of its own name, else all that are left."""
    assigned = {name: _in_first_order(table, columns, name, context) for name, columns in by_input.items()}
    required = [spec for spec in specs if not spec.optional and spec.name not in assigned]
    for spec in () if plain else specs:
        column = None if spec.name in assigned else table.find(spec.name)
        if column in free and (len(required) > 1 or _holds_lists(table, column) or _width(spec) == 1):
            assigned[spec.name] = [column]
    missing = [spec for spec in required or specs[: not assigned] if spec.name not in assigned]
    if len(missing) > 1 and not assigned:
        raise InputError(
            f"the model has the inputs {listing([spec.name for spec in missing])}, and {table.name} has no columns of "
            "those names. For text, give --tokenizer. Otherwise give --columns INPUT=COLUMNS for each."
        )
    if len(missing) == 1 and (plain or not assigned):
        (spec,) = missing
        if plain:
            assigned[spec.name] = _in_first_order(table, plain, spec.name, context)
        else:
            assigned[spec.name] = _as_before(table, _without_unnamed(table, free, spec, context), spec, context)
    return assigned


def _in_first_order(table: Table, columns: list[int], name: str, context: Context) -> list[int]:
    """A range may find the first file's columns in another order in a later one. Other names stay as chosen."""
    by_name = {fold(table.names[column]): column for column in columns}
    if "" in by_name or len(by_name) < len(columns):
        return columns
    before = context.features.setdefault(name, list(by_name))
    return [by_name[key] for key in before] if by_name.keys() == set(before) else columns


def _as_before(table: Table, columns: list[int], spec: InputSpec, context: Context) -> list[int]:
    """The columns in the order that they had in the first of several files."""
    names = [fold(table.names[column]) for column in columns]
    if not all(names) or len(set(names)) < len(names):
        return columns
    before = context.features.setdefault(spec.name, names)
    if before is names and len(names) > 1 and not table.ordered:
        shown = listing([table.names[column] for column in columns], 4)
        context.notice(f"{table.name}: the features are {shown}, in that order. --columns sets another.")
    if set(before) != set(names):
        raise InputError(
            f"{table.name} has other columns than the file before it: {listing(sorted(set(before) ^ set(names)))} "
            "are not in both. Rename them, or choose by position with --columns."
        )
    by_name = dict(zip(names, columns, strict=True))
    return [by_name[name] for name in before]


def _without_unnamed(table: Table, columns: list[int], spec: InputSpec, context: Context) -> list[int]:
    """Leave out a margin of empty columns, and the unnamed index that pandas and R write."""
    unnamed = [column for column in columns if not table.names[column] or table.names[column] == "Unnamed: 0"]
    spare = [column for column in unnamed if not any(_as_text(cell).strip() for cell in table.head.values[:, column])]
    if any(table.names):
        spare = unnamed
    if not spare or len(columns) == _width(spec):
        return columns
    context.notice(f"{table.name}: left out the unnamed column {listing([column + 1 for column in spare])}.")
    return sorted(set(columns) - set(spare))


def _width(spec: InputSpec) -> int | None:
    pattern = fit.row_pattern(spec)
    sizes = [size for size in pattern or () if isinstance(size, int)]
    return math.prod(sizes) if pattern is not None and len(sizes) == len(pattern) else None


def _holds_lists(table: Table, column: int) -> bool:
    return any(isinstance(cell, list) for cell in table.head.values[:, column])


def _converter(table: Table, columns: list[int], spec: InputSpec) -> Converter:
    if len(columns) == 1 and _holds_lists(table, columns[0]):
        return lambda cells, _: {spec.name: _nested(table, cells, columns[0], spec)}
    shape = fit.fit_cells(len(columns), fit.row_pattern(spec)) if columns else None
    if shape is None:
        raise InputError(
            f"input {spec.name!r} expects {spec.describe()}, but {table.name} gives {len(columns)} "
            f"{'column' if len(columns) == 1 else 'columns'}. {table.describe_columns()} {_width_cure(table, spec)}"
        )

    def convert(cells: Cells, numbers: NumberReader) -> Chunk:
        if takes_text(spec):
            texts = objects([_as_text(cell) for cell in cells.values[:, columns].flat]).reshape(-1, len(columns))
            return {spec.name: texts.reshape(-1, *shape), Role.TEXT: objects([" | ".join(row) for row in texts])}
        values, lost = cast(numbers.read(cells, columns, exact=spec.dtype.kind in "iu"), spec)
        if lost is not None:
            row, column = lost[0], columns[lost[1]]
            raise InputError(
                f"{table.place(cells, row, column)} holds {shorten(cells.values[row, column])}, "
                f"which input {spec.name!r} cannot hold as {spec.dtype}. Correct it."
            )
        return {spec.name: values.reshape(-1, *shape)}

    return convert


def _width_cure(table: Table, spec: InputSpec) -> str:
    if spec.dtype.kind in "iu" and any(_is_words(cell) for cell in table.head.values[0]):
        return "For text, give --tokenizer."
    if len(table.names) == 1 and table.delimiter:
        return "If its cells were not split, give --delimiter."
    return "Choose the features with --columns, or name the rows with --id-column."


def _nested(table: Table, cells: Cells, column: int, spec: InputSpec) -> Array:
    """A column whose cells are whole rows."""
    pattern = fit.row_pattern(spec)
    rows = []
    for row, cell in enumerate(cells.values[:, column]):
        where = table.place(cells, row, column)
        values = from_json(cell, where).whole()
        shape = fit.fit_row(values.shape, pattern)
        if shape is None and values.ndim == 1:
            shape = fit.fit_cells(len(values), pattern)
        if shape is None or not values.size:
            raise InputError(f"input {spec.name!r} expects {spec.describe()}, but {where} holds {list(values.shape)}.")
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise InputError(f"{where} holds a value that is not a finite number. Correct it.")
        rows.append(fit.convert(values.reshape(1, *shape), spec, table.name, cells.first + row)[0, ...])
    return stack(rows)


def _text_columns(table: Table, free: list[int], context: Context) -> list[int]:
    """The one column with a usual name for text, or else the one that holds words."""
    named = [at for at in free if TEXT_NAMES.fullmatch(fold(table.names[at]))]
    worded = [at for at in free if any(map(_is_words, table.head.values[:, at]))]
    found = free if len(free) == 1 else named if len(named) == 1 and set(named) <= set(worded) else worded
    if len(found) != 1:
        raise InputError(
            f"cannot tell which column of {table.name} holds the text. {table.describe_columns()} "
            "Name it with --columns, or name two for pairs of texts."
        )
    if len(free) > 1:
        context.notice(f"{table.name}: the text is column {table.names[found[0]] or found[0] + 1!r}.")
    return found


def _text_converter(table: Table, columns: list[int], encoder: Encoder) -> Converter:
    if len(columns) > 2:
        raise InputError(f"a tokenizer takes one column, or two for pairs, but --columns names {len(columns)}.")

    def convert(cells: Cells, _: NumberReader) -> Chunk:
        texts = [tuple(_as_text(cell).strip() for cell in row) for row in cells.values[:, columns]]
        for row, parts in enumerate(texts):
            for column, text in zip(columns, parts, strict=True):
                if not text or isinstance(cells.values[row, column], list | dict):
                    raise InputError(f"{table.place(cells, row, column)} holds no text. Fill it in, or remove the row.")
        return {**encoder.encode(texts, cells.first, table.name), Role.TEXT: objects([" | ".join(t) for t in texts])}

    return convert


def _is_words(cell: object) -> bool:
    return isinstance(cell, str) and not is_missing(cell) and not is_number(cell)


def _as_text(cell: Any) -> str:
    text = "" if cell is None else cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    # JSON can spell half of a surrogate pair, which no encoder accepts.
    return text if text.isascii() else text.encode(errors="replace").decode()
