"""Which rows the model sees at once, so that each gets the result that it has in the whole input."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Final, TypeVar

import numpy as np

from onnxdrop.batch import Batch
from onnxdrop.data.source import Source
from onnxdrop.engine.engine import Engine
from onnxdrop.engine.layout import INDEPENDENT, TOGETHER, Layout
from onnxdrop.engine.probe import TRIAL_ROWS
from onnxdrop.errors import InputError, ModelError
from onnxdrop.notices import Notices

MOST_BYTES_TOGETHER: Final = 1 << 28
_GROUPS_BYTES: Final = 1 << 20
_MOST_FIRST_ROWS: Final = 256
# One image of this size is enough for a trial.
_LARGE_ROW_BYTES: Final = 1 << 19
_T = TypeVar("_T")


def first_rows(engine: Engine, source: Source) -> tuple[Batch, Layout]:
    """Enough of them to show the layout, and that."""
    first = _first_sound(source, 1 if engine.geometry else TRIAL_ROWS)
    if engine.geometry and first.scenes is None and _row_bytes(first) < _LARGE_ROW_BYTES:
        first = _first_sound(source, TRIAL_ROWS)
    try:
        return first, engine.layout(first.inputs)
    except ModelError as error:
        # The rows may be the time steps of a model that needs many. If not, this error is the one to tell.
        most = MOST_BYTES_TOGETHER // _row_bytes(first)
        window = next(source.windows(most + 1))
        if len(window) > 1 or not len(first.rows) < len(window[0].rows) <= most:
            raise error from None
        return window[0], engine.layout(window[0].inputs)


def windows(
    engine: Engine, source: Source, notices: Notices, size: int | None = None, held: Callable[[int], int] = int
) -> Iterator[list[Batch]]:
    """Runs of consecutive rows, each as batches of one shape.

    Args:
        held: the bytes that the caller held for the last run's rows, so that the next can be sized.
    """
    first, layout = first_rows(engine, source)
    together, group = layout.rows == TOGETHER, layout.group or 1
    if together and first.scenes is not None:
        raise InputError(f"{layout.reason}, so tiles would change each other. Leave out --tile, or give --rows 0.")
    if together:
        notices.add(
            "rows-together",
            f"{layout.reason}, so {f'each {group}' if layout.group else 'all the'} rows run together"
            f"{', whatever --batch-size says' * bool(size)}. If the rows lie otherwise, give --rows AXIS or none.",
        )
    if together and not layout.group:
        size = MOST_BYTES_TOGETHER // _row_bytes(first) + 1
    elif group > 1:
        size = group * (1 if layout.whole else max((size or _GROUPS_BYTES // _row_bytes(first)) // group, 1))
    at_first = 1 if first.scenes is not None else _first_window(engine, layout, _row_bytes(first) + held(1))
    del first
    for window in overlapped(source.windows(size, held, first=at_first), engine):
        if not together:
            yield [part for batch in window for part in cut(engine, batch, notices)]
        elif errors := [batch.errors[0] for batch in window if batch.errors]:
            raise InputError(f"{layout.reason}, so no row can be skipped, and {errors[0]}")
        elif len(window) > 1:
            raise _refusal(layout, "they differ in shape. Give rows of one shape")
        elif not layout.group and len(window[0].rows) == size:
            raise _refusal(layout, f"they pass the limit of {MOST_BYTES_TOGETHER >> 20} MiB. Split the input")
        else:
            _tell_of_whole(layout, "is the same for all the rows that ran together", notices)
            yield window


def cut(engine: Engine, batch: Batch, notices: Notices) -> list[Batch]:
    """For a batch that is only some of the rows."""
    if batch.errors:
        return [batch]
    layout = engine.layout(batch.inputs)
    if layout.rows == TOGETHER:
        raise _refusal(layout, "these come in parts. Give them to MonteCarlo.run at once")
    if layout.rows == INDEPENDENT and layout.whole and not layout.group:
        _tell_of_whole(layout, "is computed for each row by itself", notices)
    elif batch.scenes is None and all(task.is_reduced for task in engine.tasks.values()):
        return [batch]
    # The lists of two rows may differ in their fields' sizes, and two images in tiles in their own.
    return [batch.take(row, engine.inputs) for row in np.arange(len(batch.rows))[:, None]]


def is_inseparable(layout: Layout) -> bool:
    """The rows of a batch cannot run without each other."""
    return layout.rows == TOGETHER or bool(layout.whole and layout.group)


def _tell_of_whole(layout: Layout, what: str, notices: Notices) -> None:
    if layout.whole and (layout.rows != TOGETHER or len(layout.whole) < len(layout.outputs)):
        notices.add(
            "no-row-axis", f"output {layout.whole[0]!r} has no axis of rows, so it {what}. --outputs can omit it."
        )


def _first_window(engine: Engine, layout: Layout, row_bytes: int) -> int:
    """One row, unless the model fixes the size of all, and of their results. A short input then takes one window."""
    given = (size for s in engine.inputs for axis, size in enumerate(s.shape or [None]) if axis != s.row_axis)
    if engine.prepared.whole_task or layout.whole or not all(isinstance(size, int) for size in given):
        return 1
    values = sum(math.prod(size or 1 for size in place.shape) for place in layout.outputs.values())
    # In float64: about eight statistics of each value, and perhaps its samples.
    result_bytes = 8 * values * (8 + engine.settings.samples)
    return min(max(_GROUPS_BYTES // (row_bytes + result_bytes), 1), _MOST_FIRST_ROWS)


def _first_sound(source: Source, rows: int) -> Batch:
    first_error = ""
    for window in source.windows(rows):
        for batch in window:
            if not batch.errors:
                return batch
            first_error = first_error or batch.errors[0]
    raise nothing_left(first_error)


def _row_bytes(batch: Batch) -> int:
    return max(sum(values.nbytes for values in batch.inputs.values()) // len(batch.rows), 1)


def nothing_left(first_error: str) -> InputError:
    return InputError(f"every row would be skipped. The first: {first_error}")


def overlapped(items: Iterator[_T], engine: Engine) -> Iterator[_T]:
    """Beside a GPU, another thread makes each item while the caller uses the one before. A CPU has no core to spare."""
    if engine.device.name == "cpu":
        yield from items
        return
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def _refusal(layout: Layout, problem: str) -> InputError:
    return InputError(
        f"{layout.reason}, so the rows must run together, but {problem}, or say where the rows are with --rows: an "
        "axis, or none for a model that takes one whole example."
    )
