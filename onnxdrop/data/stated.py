"""Which of the reading options that a model states hold for some rows."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Final

from onnxdrop.data.preprocess import can_follow
from onnxdrop.data.remembering import inherited
from onnxdrop.data.tables.table import Table
from onnxdrop.options.reading import IMAGE, SCALING, ReadOptions
from onnxdrop.signature import InputSpec

_NUMBERS: Final = re.compile(r"[\d\s.,;+\-\[\]]*")


def unopposed(stated: Mapping[str, Any], options: ReadOptions) -> dict[str, Any]:
    """Those that neither the caller nor a calibration overrides."""
    given = {name for name, value in vars(options).items() if value != getattr(ReadOptions, name)}
    given |= inherited(options).keys()
    overridden = given | (IMAGE if "preprocessor" in given else set())
    if not given.isdisjoint(SCALING):
        # A mean and a std hold for one scale. They are also the way round a processor that onnxdrop does not know.
        overridden.update(SCALING)
        if "preprocessor" in stated and not can_follow(stated["preprocessor"]):
            overridden.add("preprocessor")
    if not given.isdisjoint(("image_size", "image_pad")):
        overridden.add("image_resize")
    return {name: value for name, value in stated.items() if name not in overridden}


def holds_texts(table: Table, specs: Sequence[InputSpec], options: ReadOptions) -> bool:
    """Whether a table is for the model's own tokenizer. It may as well hold the ids of tokens."""

    def is_worded(column: int) -> bool:
        # The first row may be a header that was taken for a text.
        cells = table.head.values[:, column]
        return any(isinstance(cell, str) and not _NUMBERS.fullmatch(cell) for cell in cells[len(cells) > 1 :])

    named = [column for spec in specs if (column := table.find(spec.name)) is not None]
    if any(
        "=" in selection and selection.partition("=")[0] in [spec.name for spec in specs]
        for selection in options.columns
    ):
        return False
    if options.columns:
        return any(is_worded(column) for selection in options.columns for column in table.select(selection))
    others = (options.id_column, options.label_column, options.exclude)
    aside = {column for selection in others if selection for column in table.select(selection)}
    return any(map(is_worded, named or set(range(len(table.names))) - aside))
