"""The one loop over a source's rows. It decides which rows the model sees at once, for every command."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Final, TypeVar

import numpy as np

from onnxdrop.data import Batch, Source
from onnxdrop.data.source import windows
from onnxdrop.engine.layout import INDEPENDENT, TOGETHER, Layout
from onnxdrop.engine.monte_carlo import MonteCarlo, device_of, layout_of, settings_of
from onnxdrop.engine.probe import TRIAL_ROWS
from onnxdrop.errors import InputError, ModelError
from onnxdrop.signature import Array, take_rows
from onnxdrop.tasks.boxes import Boxes

MOST_BYTES_TOGETHER: Final = 1 << 28
_GROUPS_BYTES: Final = 1 << 20

_T = TypeVar("_T")


class Rows:
    """Cuts rows into batches that give each of them the result that it has in the whole input."""

    def __init__(self, sampler: MonteCarlo, notices: list[str]) -> None:
        self._sampler, self._notices = sampler, notices

    def windows(
        self, source: Source, size: int | None = None, held: Callable[[int], int] = int, only: Array | None = None
    ) -> Iterator[list[Batch]]:
        """Runs of consecutive rows, each as batches of one shape.

        Args:
            held: the bytes that the caller held for the last run's rows, so that the next can be sized.
            only: the positions of the rows that are needed. Rows that mix come with all the others.
        """
        first = first_sound(source, TRIAL_ROWS)[0]
        row_bytes = max(sum(values.nbytes for values in first.inputs.values()) // len(first.rows), 1)
        try:
            layout = layout_of(self._sampler, first.inputs)
        except ModelError as error:
            # The rows may be the time steps of a model that needs many. If not, this error is the one to tell.
            window = next(windows(source, MOST_BYTES_TOGETHER // row_bytes + 1))
            if len(window) > 1 or not len(first.rows) < len(window[0].rows) <= MOST_BYTES_TOGETHER // row_bytes:
                raise error from None
            layout = layout_of(self._sampler, window[0].inputs)
        together, group = layout.rows == TOGETHER, layout.group or 1
        if together:
            self.notice(
                f"{layout.reason}, so {f'each {group}' if layout.group else 'all the'} rows run together"
                f"{', whatever --batch-size says' * bool(size)}. If the rows lie otherwise, give --rows AXIS or none."
            )
        if together and not layout.group:
            size = MOST_BYTES_TOGETHER // row_bytes + 1
        elif group > 1:
            size = group * (1 if layout.whole else max((size or _GROUPS_BYTES // row_bytes) // group, 1))
        for window in overlapped(windows(source, size, held), self._sampler):
            if not together:
                yield [part for batch in window for part in self.cut(batch, only)]
            elif errors := [batch.errors[0] for batch in window if batch.errors]:
                raise InputError(f"{layout.reason}, so no row can be skipped, and {errors[0]}")
            elif len(window) > 1:
                raise _refusal(layout, "they differ in shape. Give rows of one shape")
            elif not layout.group and len(window[0].rows) == size:
                raise _refusal(layout, f"they pass the limit of {MOST_BYTES_TOGETHER >> 20} MiB. Split the input")
            else:
                self._tell_of_whole(layout, "is the same for all the rows that ran together")
                yield window

    def cut(self, batch: Batch, only: Array | None = None) -> list[Batch]:
        """For a batch that is only some of the rows."""
        if batch.errors:
            return [batch]
        layout = layout_of(self._sampler, batch.inputs)
        if layout.rows == TOGETHER:
            raise _refusal(layout, "these come in parts. Give them to MonteCarlo.run at once")
        chosen = np.arange(len(batch.rows)) if only is None else np.flatnonzero(np.isin(batch.rows, only))
        if layout.rows == INDEPENDENT and layout.whole and not layout.group:
            self._tell_of_whole(layout, "is computed for each row by itself")
            return [self.take(batch, row) for row in chosen[:, None]]
        # A detector's list may tell of more classes for one image than for another.
        if settings_of(self._sampler).listed is Boxes:
            return [self.take(batch, row) for row in chosen[:, None]]
        return [batch] if len(chosen) == len(batch.rows) else [self.take(batch, chosen)] * bool(len(chosen))

    def take(self, batch: Batch, rows: Array) -> Batch:
        ids, texts, errors = (
            cells and [cells[row] for row in rows] for cells in (batch.ids, batch.texts, batch.errors)
        )
        return Batch(
            inputs=batch.inputs and take_rows(batch.inputs, self._sampler.inputs, rows),
            rows=batch.rows[rows],
            ids=ids,
            texts=texts,
            kept={name: cells[rows] for name, cells in batch.kept.items()},
            errors=errors,
            _real=None if batch._real is None else batch._real[rows],
            _origins=None if batch._origins is None else batch._origins[rows],
        )

    def _tell_of_whole(self, layout: Layout, what: str) -> None:
        if layout.whole and (layout.rows != TOGETHER or len(layout.whole) < len(layout.outputs)):
            self.notice(f"output {layout.whole[0]!r} has no axis of rows, so it {what}. --outputs can omit it.")

    def notice(self, text: str) -> None:
        if text not in self._notices:
            self._notices.append(text)


def first_sound(source: Source, size: int) -> list[Batch]:
    """The batches that could be read, of the first `size` rows that have any."""
    first = None
    for window in windows(source, size):
        if sound := [batch for batch in window if not batch.errors]:
            return sound
        first = first or window[0].errors
    raise nothing_left(first[0] if first else "")


def nothing_left(first_error: str) -> InputError:
    return InputError(f"every row would be skipped. The first: {first_error}")


def overlapped(items: Iterator[_T], sampler: MonteCarlo) -> Iterator[_T]:
    """Beside a GPU, another thread makes each item while the caller uses the one before. A CPU has no core to spare."""
    if device_of(sampler).name == "cpu":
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
