"""The labels in a table, a data frame or a series, in the order of the rows that they belong to."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Final

from onnxdrop.data import feed, formats
from onnxdrop.data.feed import Context
from onnxdrop.data.joining import Join, RowIds, find_join
from onnxdrop.data.tables.columns import LABEL_NAMES, holds_words, is_index
from onnxdrop.data.tables.feeding import in_class_order, label_cells
from onnxdrop.data.tables.frames import as_frame, columns_of, frame_table, is_series
from onnxdrop.data.tables.ids import read_ids
from onnxdrop.data.tables.numbers import NumberReader
from onnxdrop.data.tables.table import Cells, Table, as_text, fold, table_of
from onnxdrop.data.tables.totals import without_totals
from onnxdrop.errors import InputError
from onnxdrop.notices import Notices
from onnxdrop.options.reading import ReadOptions
from onnxdrop.signature import Array

_FILE_NAMES: Final = re.compile(r"(image|img|photo|picture|file)(name|path|file|id)?|path|fname|name")
_CLASS_IDS: Final = re.compile(r"(label|class|category|target)(id|idx|index)")


@dataclass(frozen=True)
class Wanted:
    """The rows whose labels are read.

    Attributes:
        rows: their number, if it is known.
        label_set: as in `ReadOptions`.
    """

    rows: int | None
    ids: RowIds | None = None
    classes: Sequence[str] = ()
    label_set: tuple[str, ...] | None = None


def in_rows_order(given: Any, wanted: Wanted, notices: Notices, name: str = "the labels") -> Any:
    """A series, a data frame or a mapping from ids, as an entry for each row. Anything else stays as it is."""
    if isinstance(given, Mapping):
        table = mapping_table(given, name)
    elif (frame := as_frame(given)) is not None:
        columns = columns_of(frame)
        columns = {"label": next(iter(columns.values()))} if is_series(frame) else columns
        table = replace(frame_table(frame, columns), name=name).with_index()
    else:
        return given
    join, context = join_of(table, None, wanted), Context(ReadOptions(label_set=wanted.label_set), notices=notices)
    own = _own_columns(table, join)
    if len(own) > 1:
        return feed.join(table_labels(table, None, join, wanted, context))
    # A cell may be a list, a mask or a path, which only its task can read.
    cells = feed.join([each.column(own[0]) for each in table.chunks()])
    return (join.ordered(cells, name, notices) if join else cells).tolist()


def mapping_table(labels: Mapping[Any, Any], name: str) -> Table:
    return replace(table_of({"": list(labels), "label": list(labels.values())}), name=name, index_columns=(0,))


def join_of(table: Table, key: str | None, wanted: Wanted) -> Join | None:
    """`key` names the columns of the labels."""
    if not wanted.ids or len(table.names) < 2 or not (rows := wanted.ids()):
        return None
    taken = table.select(key) if key else ()
    free = [at for at, name in enumerate(table.names) if at not in taken and not _CLASS_IDS.fullmatch(fold(name))]
    by_name = {fold(table.names[at]): at for at in free if table.names[at]}
    parts = ([fold(name) for name in each.name.split(",")] for each in rows if each.name)
    choices = [[by_name[name] for name in names] for names in parts if all(name in by_name for name in names)]
    choices += [list(table.index_columns)]
    choices += [[at] for at in free if _may_name_rows(table, at)]
    choices = [columns for columns in choices if len(columns) < len(table.names)]
    return find_join(rows, read_ids(table, _chunks(table, taken, Context(ReadOptions())), choices))


def table_labels(table: Table, key: str | None, join: Join | None, wanted: Wanted, context: Context) -> list[Array]:
    """In runs of rows, as `label_cells` spells them."""
    columns = in_class_order(table, table.select(key) if key else _label_columns(table, join, context), wanted.classes)
    is_lone = not key and len(table.names) == 1 and not _CLASS_IDS.fullmatch(fold(table.names[0]))
    if is_lone and wanted.ids and is_index(table, 0) and table.names[0] in [each.name or None for each in wanted.ids()]:
        raise InputError(f"{table.name} holds only the rows' ids, {table.titles(columns)}. Add a column of labels.")
    numbers, needed = NumberReader(table, columns), join.used if join else None
    parts = [
        label_cells(table, each.sound(slice(0, len(each))), columns, numbers, wanted.label_set, needed)
        for each in _chunks(table, () if join and not key else columns, context)
    ]
    return [join.ordered(feed.join(parts), table.name, context.notices)] if join else parts


def _chunks(table: Table, labels: Sequence[int], context: Context) -> Iterator[Cells]:
    return without_totals(table, [] if 0 in labels else [0], context)


def _may_name_rows(table: Table, column: int) -> bool:
    if is_index(table, column) or _FILE_NAMES.fullmatch(fold(table.names[column])):
        return True
    is_first = column == 0 and not LABEL_NAMES.fullmatch(table.names[0])
    return is_first or formats.is_image(Path(as_text(table.head.column(column)[-1]).strip()))


def _own_columns(table: Table, join: Join | None) -> list[int]:
    keys = {*table.index_columns, *(join.labels.columns if join else ())}
    return [at for at in range(len(table.names)) if at not in keys] or [0]


def _label_columns(table: Table, join: Join | None, context: Context) -> list[int]:
    every = _own_columns(table, join)
    columns = [at for at in every if not is_index(table, at)] or every[-1:]
    named = [at for at in columns if LABEL_NAMES.fullmatch(table.names[at])]
    label_set = set(map(fold, context.options.label_set or ()))
    if label_set and label_set <= set(map(fold, table.names)):
        columns = [at for at in every if fold(table.names[at]) in label_set]
    elif len(named) == 1 and any(holds_words(table, at) for at in columns):
        columns = named
    if left := [at for at in every if at not in columns]:
        context.notices.add(
            "label-columns",
            f"{table.name}: the labels are {table.titles(columns)}, and {table.titles(left)} is left out.",
        )
    return columns
