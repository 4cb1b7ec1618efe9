"""Turning a table's cells into a model's inputs."""

import json
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from onnxdrop.cells import objects, shorten
from onnxdrop.data import fit
from onnxdrop.data.arrays import from_json
from onnxdrop.data.features import FeatureMatcher
from onnxdrop.data.feed import Chunk, Context, Feed, Part, Role, stack
from onnxdrop.data.tables.columns import TEXTS, choose_columns, holds_lists, holds_words, is_index
from onnxdrop.data.tables.header import asked_names
from onnxdrop.data.tables.ids import Ids, id_cells, read_ids, telling_columns
from onnxdrop.data.tables.numbers import NumberReader
from onnxdrop.data.tables.table import Cells, Table, as_text, fold
from onnxdrop.data.tables.totals import without_totals
from onnxdrop.data.text import Encoder
from onnxdrop.errors import InputError, RowError
from onnxdrop.notices import Notices
from onnxdrop.signature import Array, InputSpec, Shape, cast, takes_text

Converter = Callable[[Cells], Chunk]
# An input, and the columns that fill it.
Fed = tuple[InputSpec, list[int]]


def table_feed(table: Table, specs: Sequence[InputSpec], context: Context, encoder: Encoder | None) -> Feed:
    if any(fold(name) in asked_names(context) or name in context.input_names for name, _ in table.index):
        table = table.with_index()
    chosen = choose_columns(table, specs, context, encoder is not None)
    fed = [spec for spec in specs if spec.name in chosen.inputs]
    numeric = [column for spec in fed if not takes_text(spec) for column in chosen.inputs[spec.name]]
    numbers = NumberReader(table, numeric + chosen.labels, context.hint("decimal"))
    converters = _converters(table, [(spec, chosen.inputs[spec.name]) for spec in fed], numbers, context.notices)
    converters += [_text_converter(table, chosen.inputs[TEXTS], encoder)] if encoder else []
    context.kept = context.kept or [table.names[column] or f"column{column + 1}" for column in chosen.kept]

    def convert(cells: Cells, with_inputs: bool, cut: _CutTexts, rows: slice) -> Chunk:
        cells = cells.sound(rows)
        chunk = {key: values for each in converters if with_inputs for key, values in each(cells).items()}
        if encoder and Role.TRUNCATED in chunk:
            cut.add(cells.first + np.flatnonzero(chunk[Role.TRUNCATED]), encoder.length)
        if chosen.labels:
            chunk[Role.LABEL] = label_cells(table, cells, chosen.labels, numbers, context.options.label_set)
        return chunk

    def keys(cells: Cells) -> Chunk:
        found: Chunk = {}
        if chosen.ids:
            found[Role.ID] = objects(id_cells(cells, chosen.ids))
        if chosen.kept:
            found[Role.KEPT] = np.frompyfunc(as_text, 1, 1)(cells.take(chosen.kept))
        return found

    # A text or a class may well be the word "total".
    worded = {*chosen.inputs.get(TEXTS, ()), *chosen.labels}
    worded.update(column for spec in fed if takes_text(spec) for column in chosen.inputs[spec.name])
    titled = [column for column in (0, *chosen.ids) if column not in worded]

    def parts(with_inputs: bool) -> Iterator[Part]:
        cut = _CutTexts(table.name, context.notices)
        for cells in without_totals(table, titled, context):
            yield Part(len(cells), partial(convert, cells, with_inputs, cut), partial(keys, cells))

    def row_ids() -> list[Ids]:
        whole, read = table.with_index(), set(chosen.labels).union(*chosen.inputs.values())
        unread = [column for column in range(len(whole.names)) if column not in read]
        marked = [chosen.ids, list(whole.index_columns), *([at] for at in unread if is_index(whole, at))]
        others = ([at] for at in telling_columns(whole, (*unread, *chosen.inputs.get(TEXTS, ()))))
        found = read_ids(whole, without_totals(whole, titled, context), [*marked, *others])
        return [replace(each, is_marked=list(each.columns) in marked) for each in found]

    provided = (*(encoder.inputs if encoder else ()), *(spec.name for spec in fed))
    return Feed(table.name, table.total, provided, parts, bool(chosen.ids), row_ids)


@dataclass
class _CutTexts:
    """Counts the texts that one pass over a table cuts."""

    where: str
    notices: Notices
    count: int = 0
    first: int = 0

    def add(self, rows: Array, length: int) -> None:
        if len(rows):
            self.count, self.first = self.count + len(rows), self.first or int(rows[0]) + 1
            self.notices.add(
                "truncated",
                f"{self.where}: truncated {self.count} {'text' if self.count == 1 else 'texts'} to {length} tokens, "
                f"the first in row {self.first}. --max-length sets the limit.",
                about=self.where,
            )


def label_cells(
    table: Table,
    cells: Cells,
    columns: list[int],
    numbers: NumberReader,
    label_set: Sequence[str] | None,
    needed: Container[int] | None = None,
) -> Array:
    """Strings, [rows] or [rows, columns], with numbers spelled so that `float` reads them.

    With a `label_set`, a cell may be empty, a single column holds lists, and columns of those names take that order.
    So may a cell be empty whose row is not among those `needed`.
    """
    if label_set is not None and len(columns) == 1:
        return np.array([label_list(cell) for cell in cells.column(columns[0])])
    columns = in_class_order(table, columns, label_set or ())
    block = cells.take(columns)
    if len(columns) == 1 and isinstance(block[0, 0], list | np.ndarray):
        # Labels by token differ in number from row to row.
        lists = (from_json(cell, table.place(cells, row, columns[0])) for row, cell in enumerate(block[:, 0]))
        return stack([each.whole().astype(str) for each in lists])
    numbers.find_decimal_mark(block.flat)
    spelled = []
    for (row, at), cell in np.ndenumerate(block):
        text = as_text(cell).strip()
        if not text and label_set is None and (needed is None or cells.first + row in needed):
            raise InputError(f"{table.place(cells, row, columns[at])} is empty, where a label is expected.")
        spelled.append((isinstance(cell, str) and not text.isalpha() and numbers.spell(text)) or text)
    return np.array(spelled).reshape(block.shape if len(columns) > 1 else -1)


def in_class_order(table: Table, columns: list[int], classes: Sequence[str]) -> list[int]:
    """Columns that are called as the classes take their order. Where only some are, those must be in their places."""
    if len(classes) != len(columns):
        return columns
    by_name = {fold(table.names[column]): column for column in columns}
    if sorted(by_name) == sorted(map(fold, classes)):
        return [by_name[fold(name)] for name in classes]
    for name, column in zip(classes, columns, strict=True):
        if fold(name) and by_name.get(fold(name), column) != column:
            raise InputError(
                f"{table.name}: the columns {table.titles(columns)} are not all called as the classes, and "
                f"{name!r} is not in the model's order. Call each column as --class-names does."
            )
    return columns


def label_list(cell: object) -> str:
    """A row's labels as text. Those that come as a list are spelled in JSON."""
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    if isinstance(cell, list | tuple | set | frozenset):
        return json.dumps([as_text(each) for each in cell], ensure_ascii=False)
    return as_text(cell).strip()


def _converters(table: Table, inputs: list[Fed], numbers: NumberReader, notices: Notices) -> list[Converter]:
    """A model may have an input for each column, so those of one kind of number are parsed at once."""
    converters: list[Converter] = []
    numeric: dict[bool, list[Fed]] = {}
    for spec, columns in inputs:
        if len(columns) == 1 and holds_lists(table, columns[0]):
            converters.append(partial(_nested, table, columns[0], spec))
        elif takes_text(spec):
            converters.append(_string_converter(table, columns, spec, notices))
        else:
            numeric.setdefault(spec.dtype.kind in "iu", []).append((spec, columns))
    return [_number_converter(table, group, numbers, exact, notices) for exact, group in numeric.items()] + converters


def _row_shape(table: Table, columns: list[int], spec: InputSpec) -> Shape:
    shape = fit.fit_cells(len(columns), fit.row_pattern(spec)) if columns else None
    if shape is None:
        raise InputError(
            f"input {spec.name!r} expects {spec.describe()}, but {table.name} gives {len(columns)} "
            f"{'column' if len(columns) == 1 else 'columns'}. {table.describe_columns()} {_width_cure(table, spec)}"
        )
    return shape


def _place(table: Table, cells: Cells, columns: list[int], row: int, at: int) -> str:
    return table.place(cells, row, columns[at])


def _string_converter(table: Table, columns: list[int], spec: InputSpec, notices: Notices) -> Converter:
    shape, matcher = _row_shape(table, columns, spec), FeatureMatcher(spec, notices, table.decimal, table.guessed_page)

    def convert(cells: Cells) -> Chunk:
        block = cells.take(columns)
        if spec.features:
            return {spec.name: matcher.matched(block, partial(_place, table, cells, columns)).reshape(-1, *shape)}
        texts = objects([as_text(cell) for cell in block.flat]).reshape(block.shape)
        return {spec.name: texts.reshape(-1, *shape), Role.TEXT: objects([" | ".join(row) for row in texts])}

    return convert


def _number_converter(
    table: Table, inputs: list[Fed], numbers: NumberReader, exact: bool, notices: Notices
) -> Converter:
    shapes = [_row_shape(table, columns, spec) for spec, columns in inputs]
    matchers = [FeatureMatcher(spec, notices) for spec, _ in inputs]
    every = [column for _, columns in inputs for column in columns]
    takes_gaps = np.concatenate(
        [
            each.takes_gaps if spec.features else [False] * len(own)
            for each, (spec, own) in zip(matchers, inputs, strict=True)
        ]
    )

    def convert(cells: Cells) -> Chunk:
        chunk: Chunk = {}
        rest = numbers.read(cells, every, takes_gaps, exact)
        for (spec, columns), shape, matcher in zip(inputs, shapes, matchers, strict=True):
            block, rest = rest[:, : len(columns)], rest[:, len(columns) :]
            place = partial(_place, table, cells, columns)
            values, lost = cast(matcher.matched(block, place) if spec.features else block, spec)
            if lost is not None:
                raise RowError(
                    f"{place(*lost)} holds {shorten(cells.take(columns)[lost])}, "
                    f"which input {spec.name!r} cannot hold as {spec.dtype}. Correct it."
                )
            chunk[spec.name] = values.reshape(-1, *shape)
        return chunk

    return convert


def _width_cure(table: Table, spec: InputSpec) -> str:
    if spec.dtype.kind in "iu" and any(holds_words(table, at) for at in range(len(table.names))):
        return "For text, give --tokenizer."
    if len(table.names) == 1 and table.delimiter:
        return "If its cells were not split, give --delimiter."
    return "Choose the features with --columns or --exclude, or name the rows with --id-column."


def _nested(table: Table, column: int, spec: InputSpec, cells: Cells) -> Chunk:
    """A column whose cells are whole rows."""
    pattern = fit.row_pattern(spec)
    rows = []
    for row, cell in enumerate(cells.column(column)):
        where = table.place(cells, row, column)
        values = from_json(cell, where).whole()
        shape = fit.fit_row(values.shape, pattern)
        if shape is None and values.ndim == 1:
            shape = fit.fit_cells(len(values), pattern)
        if shape is None or not values.size:
            raise RowError(f"input {spec.name!r} expects {spec.describe()}, but {where} holds {list(values.shape)}.")
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise RowError(f"{where} holds a value that is not a finite number. Correct it.")
        rows.append(fit.convert(values.reshape(1, *shape), spec, table.name, cells.first + row)[0, ...])
    return {spec.name: stack(rows)}


def _text_converter(table: Table, columns: list[int], encoder: Encoder) -> Converter:
    if len(columns) > 2:
        raise InputError(f"a tokenizer takes one column, or two for pairs, but --columns names {len(columns)}.")

    def convert(cells: Cells) -> Chunk:
        block = cells.take(columns)
        texts = [tuple(as_text(cell).strip() for cell in row) for row in block]
        for row, parts in enumerate(texts):
            for column, cell, text in zip(columns, block[row], parts, strict=True):
                if isinstance(cell, list | dict | np.ndarray):
                    raise RowError(
                        f"{table.place(cells, row, column)} holds {shorten(cell)}, where a text is expected. Join its "
                        "parts with spaces, or give a pair as two columns."
                    )
                if not text:
                    raise RowError(f"{table.place(cells, row, column)} holds no text. Fill it in, or remove the row.")
        cells_read = [as_text(cell) for cell in cells.column(columns[-1])]
        return encoder.encode(texts, cells_read, cells.first, table.name)

    return convert
