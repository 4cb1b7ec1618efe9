"""One Monte Carlo run: which rows and samples go through the sessions together, and when a row has had enough."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from onnxdrop.errors import ModelError
from onnxdrop.mc.engine import Engine
from onnxdrop.mc.estimate import Estimate
from onnxdrop.mc.plan import BATCHED, FOLDED, ROWWISE
from onnxdrop.mc.settings import Schedule
from onnxdrop.mc.statistics import Statistics
from onnxdrop.mc.tasks import Head
from onnxdrop.signature import Array

Indices = NDArray[np.int64]

# How far a row that runs alone may be from the same row in a batch, as a share of the output's largest value.
_ROUNDING: Final = {2: 1e-2, 4: 1e-4, 8: 1e-9}


@dataclass(frozen=True)
class Batch:
    """A caller's checked arrays. `row_axes` names those that hold rows."""

    feeds: dict[str, Array]
    row_axes: Mapping[str, int]
    ids: Indices

    def take(self, rows: Indices) -> dict[str, Array]:
        axes = self.row_axes
        return {name: np.take(value, rows, axes[name]) if name in axes else value for name, value in self.feeds.items()}

    def varied(self) -> "Batch":
        """Itself if its rows differ. Or else its first row is changed: floats are scaled, and the rest is rotated."""
        rows = {
            name: np.moveaxis(self.feeds[name], axis, 0) for name, axis in self.row_axes.items() if name in self.feeds
        }
        if any((value != value[:1]).any() for value in rows.values()):
            return self
        feeds = dict(self.feeds)
        for name, value in rows.items():
            first = value[:1] / 2 + 0.25 if value.dtype.kind == "f" else np.roll(value[:1], 1)
            feeds[name] = np.ascontiguousarray(np.moveaxis(np.concatenate([first, value[1:]]), 0, self.row_axes[name]))
        return replace(self, feeds=feeds)


class Run:
    """Samples one batch."""

    def __init__(self, engine: Engine, batch: Batch, heads: Mapping[str, Head], hints: Mapping[str, int]) -> None:
        """`hints` holds the axis on which an output declares the rows, for when tracing did not find them."""
        self._engine, self._plan, self._batch, self._heads, self._hints = engine, engine.plan, batch, heads, hints
        self._count = len(batch.ids)
        self._axes: dict[str, int | None] = {}
        self._group = self._plan.group or self._count
        if self._plan.kind == ROWWISE and self._plan.group is None and self._count > 1 and self._rows_are_independent():
            self._group = 1
        self.masks_follow_batch = self._plan.kind == ROWWISE and self._group > 1
        self.padded = self._count % self._group != 0

    def plain(self) -> dict[str, Array]:
        """One pass with dropout off."""
        parts: dict[str, list[Array]] = {name: [] for name in self._heads}
        for members, shared in self._groups():
            for rows in _chunks(np.arange(len(members)), self._most_rows(1)):
                for name, values in self._draw(shared, members, rows, range(1), 0, active=False).items():
                    parts[name].append(values[0])
        joined = {name: np.concatenate(each) for name, each in parts.items()}
        return {
            name: value[0, ...] if (axis := self._axes[name]) is None else np.moveaxis(value, 0, axis)
            for name, value in joined.items()
        }

    def estimates(self, schedule: Schedule, keep: bool, progress: Callable[[float], object]) -> dict[str, Estimate]:
        statistics: dict[str, Statistics] = {}
        adaptive = schedule.tolerance is not None

        def add(name: str, rows: Indices, start: int, values: Array) -> None:
            axis = self._axes[name]
            if name not in statistics:
                count, room = 1 if axis is None else self._count, schedule.samples * keep
                statistics[name] = Statistics(name, self._heads[name], values, axis, count, room, adaptive)
            statistics[name].add(slice(None) if axis is None else _slice_if_dense(rows), start, values)

        def work(shared: dict[str, Any], members: Indices, samples: range, rows: Indices, alone: bool) -> float:
            for name, values in self._draw(shared, members, rows, samples, schedule.seed, alone=alone).items():
                add(name, members[rows], samples.start, values)
            return len(rows) * len(samples) / schedule.samples

        for members, shared in self._groups():
            active = np.arange(len(members))
            for stage in schedule.stages():
                together = self._engine.capacity if self._plan.kind == FOLDED else self._engine.capacity // len(active)
                parts = _chunks(stage, max(together, 1))
                chunks = _chunks(active, self._most_rows(len(parts[0])))
                for samples in parts:
                    _share_out(partial(work, shared, members, samples), chunks, self._engine.workers, progress)
                if schedule.tolerance is not None and stage.stop < schedule.samples:
                    unsettled = self._unsettled(statistics, members[active], schedule.tolerance)
                    progress(float((~unsettled).sum()) * (1 - stage.stop / schedule.samples))
                    if not len(active := active[unsettled]):
                        break
        return {name: each.estimate(self._count) for name, each in statistics.items()}

    def _unsettled(self, statistics: Mapping[str, Statistics], rows: Indices, tolerance: float) -> NDArray[np.bool_]:
        """An output that belongs to all rows keeps them all going together."""
        whole = None in self._axes.values()
        unsettled = np.zeros(len(rows), np.bool_)
        for name, each in statistics.items():
            unsettled |= ~(each.worst_error(slice(None) if self._axes[name] is None else rows) < tolerance)
        return unsettled | (whole and unsettled.any())

    def _most_rows(self, samples: int) -> int:
        return max(self._engine.capacity // samples, 1) if self._plan.kind == FOLDED else self._group

    def _groups(self) -> Iterator[tuple[Indices, dict[str, Any]]]:
        """The rows that go through the prefix together, and what it makes of them."""
        everything = np.arange(self._count)
        if self._group == self._count:
            yield everything, self._engine.share(self._batch.feeds, self._count)
            return
        for start in range(0, self._count, self._group):
            members = everything[start : start + self._group]
            # A short last group is filled up with its own rows again.
            yield members, self._engine.share(self._batch.take(np.resize(members, self._group)), self._group)

    def _draw(
        self,
        shared: dict[str, Any],
        members: Indices,
        rows: Indices,
        samples: range,
        seed: int,
        active: bool = True,
        alone: bool = False,
    ) -> dict[str, Array]:
        """Some samples of some of a group's rows, shaped [samples, rows, ...]."""
        ids = self._batch.ids[members]
        if self._plan.kind == FOLDED:
            keys = _keys(seed, ids[rows], samples)
            outputs = self._engine.sample(shared, keys.reshape(-1, 4), np.tile(rows, len(samples)), active, alone)
            flat = {name: self._rows_first(name, value, keys.size // 4) for name, value in outputs.items()}
            return {name: value.reshape(len(samples), len(rows), *value.shape[1:]) for name, value in flat.items()}
        drawn: dict[str, list[Array]] = {name: [] for name in self._heads}
        for keys in _keys(seed, np.resize(ids, self._group if self._plan.kind == BATCHED else 1), samples):
            for name, value in self._engine.sample(shared, keys, None, active).items():
                value = self._rows_first(name, value, self._group)
                drawn[name].append(value if self._axes[name] is None else value[rows])
                if drawn[name][-1].shape != drawn[name][0].shape:
                    raise ModelError(
                        f"the output {name!r} changes its shape from sample to sample, so it has no mean. "
                        "Choose outputs of a fixed shape."
                    )
        return {name: np.stack(values) for name, values in drawn.items()}

    def _rows_first(self, name: str, value: Array, rows: int) -> Array:
        if name not in self._axes:
            self._axes[name] = self._row_axis(name, value.shape, rows)
            if self._axes[name] is None and self._group != self._count:
                raise ModelError(
                    f"the output {name!r} has the shape {list(value.shape)}, with no entry for each row, so it is "
                    f"only defined for the {self._group} rows that the model takes. Give exactly that many."
                )
        axis = self._axes[name]
        # A single row may have lost its axis to a Squeeze.
        if axis is None or value.shape[axis : axis + 1] != (rows,):
            return value[None]
        return np.moveaxis(value, axis, 0) if axis else value

    def _row_axis(self, name: str, shape: tuple[int, ...], rows: int) -> int | None:
        result, head = self._plan.results[name], self._heads[name]
        if result in self._plan.rows and self._plan.group != 1:
            place = self._plan.rows[result]
            axis = place.axis if place is not None and place.count == 1 else None
        else:
            place = self._plan.rows.get(result)
            likely = [place.axis if place else self._hints.get(name, 0), *range(len(shape))]
            axis = next((axis for axis in likely if shape[axis : axis + 1] == (rows,)), 0 if rows == 1 else None)
        if self._plan.kind == FOLDED:
            return axis
        # A Softmax across the rows makes one distribution of them all.
        return None if head.normalised and axis == len(shape) + head.axis and rows > 1 else axis

    def _rows_are_independent(self) -> bool:
        """With dropout off, whether each row gives alone what it gives in the batch. Equal rows would hide a mean."""
        given, self._batch = self._batch, self._batch.varied()
        try:
            together = self.plain()
            if None in self._axes.values():
                return False
            self._group = 1
            alone = self.plain()
        except (ModelError, ValueError):
            return False
        finally:
            self._batch, self._group = given, self._count
        return all(_close(alone[name], value) for name, value in together.items())


def _share_out(
    work: Callable[[Indices, bool], float], chunks: list[Indices], workers: int, progress: Callable[[float], object]
) -> None:
    """Chunks hold different rows, so their order cannot change a result."""
    if workers == 1 or len(chunks) <= 2 * workers:
        for rows in chunks:
            progress(work(rows, False))
        return
    # The first makes the session and the sums that the others share.
    progress(work(chunks[0], True))
    pool = ThreadPoolExecutor(workers)
    try:
        for done in pool.map(lambda rows: work(rows, True), chunks[1:]):
            progress(done)
    finally:
        pool.shutdown(cancel_futures=True)


def _close(one: Array, other: Array) -> bool:
    scale = float(np.abs(other[np.isfinite(other)]).max(initial=0))
    return one.shape == other.shape and np.allclose(one, other, 0, _ROUNDING[other.itemsize] * scale, equal_nan=True)


def _keys(seed: int, ids: Indices, samples: range) -> Indices:
    """[samples, rows, 4]: the seed, the row, the sample and the stream."""
    keys = np.zeros((len(samples), len(ids), 4), np.int64)
    keys[..., 0] = seed
    keys[..., 1] = ids
    keys[..., 2] = np.arange(samples.start, samples.stop)[:, None]
    return keys


def _chunks(items: Any, most: int) -> list[Any]:
    """As few slices as hold at most `most` items each, all of about one length."""
    size = -(-len(items) // -(-len(items) // most))
    return [items[start : start + size] for start in range(0, len(items), size)]


def _slice_if_dense(rows: Indices) -> slice | Indices:
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] == len(rows) - 1 else rows
