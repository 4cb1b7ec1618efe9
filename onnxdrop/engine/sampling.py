"""One Monte Carlo run: which rows and samples go through the sessions together, and when a row has had enough."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from onnxdrop.engine.estimate import Estimate, placed
from onnxdrop.engine.plan import FOLDED
from onnxdrop.engine.program import NO_SUMS
from onnxdrop.engine.running import Indices, Machine
from onnxdrop.engine.settings import Settings
from onnxdrop.errors import ModelError
from onnxdrop.signature import Array, InputSpec, take_rows

Progress = Callable[[float], object]
# By output, [rows, groups of a row, planes, places].
_Sums = dict[str, Array]


class Run:
    """Samples the rows of one call. Inside, every array has its rows first, and an output without any is one row."""

    def __init__(
        self, machine: Machine, settings: Settings, specs: Sequence[InputSpec], feeds: dict[str, Array], ids: Indices
    ) -> None:
        self._machine, self._settings, self._specs, self._feeds, self._ids = machine, settings, specs, feeds, ids
        self._program, self._layout = machine.program, machine.program.layout
        self._at_a_time = self._layout.rows_at_a_time(self._program.plan) or len(ids)
        self._fields: dict[str, dict[str, Array]] = {name: {} for name in self._program.outputs}
        if self._layout.whole and self._at_a_time != len(ids):
            raise ModelError(
                f"the output {self._layout.whole[0]!r} has no entry for each row, so it is only defined for the "
                f"{self._at_a_time} rows that the model takes. Give exactly that many."
            )

    def plain(self) -> dict[str, Array]:
        """One pass with dropout off."""
        for members, shared in self._groups(active=False):
            for rows in self._chunks(np.arange(len(members)), 1):
                drawn = self._machine.step(shared, rows, range(1), dict.fromkeys(self._fields, NO_SUMS), True, False)
                for name, (*_, values) in drawn.items():
                    self._store(name, "plain", members[rows], values)
        return {
            name: values[0, ...] if axis is None else np.moveaxis(values, 0, axis)
            for name, fields in self._fields.items()
            for values, axis in [(fields["plain"], self._layout.outputs[name].axis)]
        }

    def estimates(self, keep: bool, progress: Progress) -> dict[str, Estimate]:
        total, tolerance = self._settings.samples, self._settings.tolerance
        used = np.zeros(len(self._ids), np.int64)
        for members, shared in self._groups(active=True):
            active, sums = np.arange(len(members)), None
            for stage in self._settings.stages():
                parts = _split(stage, self._machine.capacity)
                work = partial(self._draw, shared, members, active, sums, parts, keep)
                found = self._share_out(work, self._chunks(np.arange(len(active)), len(parts[0])), len(stage), progress)
                used[members[active]] = stage.stop
                if tolerance is None or stage.stop == total:
                    break
                going = self._unsettled(members[active], tolerance)
                progress(float((~going).sum()) * (1 - stage.stop / total))
                if not going.any():
                    break
                sums = {name: np.concatenate([each[name] for each in found]) for name in self._fields}
                if not going.all():
                    active, sums = active[going], {name: each[going] for name, each in sums.items()}
        return {name: self._estimate(name, used) for name in self._fields}

    def _groups(self, active: bool) -> Iterator[tuple[Indices, dict[str, Any]]]:
        """The rows that go through the prefix together, and what it makes of them."""
        for start in range(0, len(self._ids), self._at_a_time):
            members = np.arange(start, min(start + self._at_a_time, len(self._ids)))
            # A short group is filled up with its own rows again.
            given = np.resize(members, self._layout.group) if self._layout.group else members
            everything = len(members) == len(given) == len(self._ids)
            feeds = self._feeds if everything else take_rows(self._feeds, self._specs, given)
            yield members, self._machine.share(feeds, self._ids[given], self._settings.seed, active)

    def _chunks(self, rows: Indices, samples: int) -> list[Indices]:
        folded = self._program.plan.kind == FOLDED
        return _split(rows, max(self._machine.capacity // samples, 1)) if folded else [rows]

    def _share_out(
        self, work: Callable[[Indices, bool, Progress], _Sums], chunks: list[Indices], samples: int, progress: Progress
    ) -> list[_Sums]:
        """Chunks hold different rows, so their order cannot change a result."""
        if self._machine.workers == 1 or len(chunks) <= 2 * self._machine.workers:
            return [work(chunk, False, progress) for chunk in chunks]
        # The first makes the session and the arrays that the others share.
        found = [work(chunks[0], True, progress)]
        pool = ThreadPoolExecutor(self._machine.workers)
        try:
            for chunk, sums in zip(chunks[1:], pool.map(lambda at: work(at, True, float), chunks[1:]), strict=True):
                found.append(sums)
                progress(len(chunk) * samples / self._settings.samples)
        finally:
            pool.shutdown(cancel_futures=True)
        return found

    def _draw(
        self,
        shared: Mapping[str, Any],
        members: Indices,
        active: Indices,
        earlier: _Sums | None,
        parts: list[range],
        keep: bool,
        chunk: Indices,
        alone: bool,
        progress: Progress,
    ) -> _Sums:
        """Take a `chunk` of a group's active rows through a stage, and store their statistics so far."""
        rows, sums, shapes = active[chunk], dict.fromkeys(self._fields, NO_SUMS), {}
        for name, each in (earlier or {}).items():
            sums[name] = each[chunk[0] : chunk[-1] + 1].reshape(-1, *each.shape[2:])
        for samples in parts:
            for name, (total, shape, *kept) in self._machine.step(shared, rows, samples, sums, keep, alone).items():
                sums[name], shapes[name] = total, shape.tolist()
                if kept:
                    values = kept[0].reshape(len(samples), *shapes[name]).swapaxes(0, 1)
                    self._store(name, "samples", members[rows], values, samples)
            progress(len(rows) * len(samples) / self._settings.samples)
        for name, fields in self._machine.finish(sums).items():
            for field, values in fields.items():
                dropped = self._program.outputs[name].dropped_axis(field)
                shape = shapes[name] if dropped is None else shapes[name][:dropped] + shapes[name][dropped + 1 :]
                self._store(name, field, members[rows], values.reshape(shape))
        if parts[-1].stop == self._settings.samples:
            return {}
        return {name: each.reshape(shapes[name][0], -1, *each.shape[1:]) for name, each in sums.items()}

    def _store(self, name: str, field: str, rows: Indices, values: Array, samples: range | None = None) -> None:
        fields, whole = self._fields[name], self._layout.outputs[name].axis is None
        count = 1 if whole else len(self._ids)
        if samples is None and len(values) == count:
            fields[field] = values
            return
        shape = values.shape[1:] if samples is None else (self._settings.samples, *values.shape[2:])
        if field not in fields:
            fields[field] = np.full((count, *shape), np.nan, values.dtype)
        if fields[field].shape[1:] != shape:
            raise ModelError(f"the rows of the output {name!r} differ in shape. Choose outputs of a fixed shape.")
        at = slice(None) if whole else slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] == len(rows) - 1 else rows
        fields[field][at if samples is None else (at, slice(samples.start, samples.stop))] = values

    def _unsettled(self, rows: Indices, tolerance: float) -> Array:
        """By the error of the probabilities, or else of the mean. An output of all rows keeps them going together."""
        going = np.zeros(len(rows), np.bool_)
        for name, fields in self._fields.items():
            errors = fields.get("probs_stderr", fields["stderr"])
            errors = errors if name in self._layout.whole else errors[rows]
            going |= ~(errors.reshape(len(errors), -1).max(axis=1, initial=0) < tolerance)
        return going | (bool(self._layout.whole) and going.any())

    def _estimate(self, name: str, used: Indices) -> Estimate:
        output, fields = self._program.outputs[name], self._fields[name]
        if "entropy" in fields and np.isnan(fields["entropy"].sum()):
            if np.isnan(mean := fields["mean"]).any():
                raise ModelError(
                    f"the output {name!r} holds NaN, so it has no class probabilities. Check the input for NaN and "
                    "for values far from those that the model was trained on."
                )
            raise ModelError(
                f"the output {name!r} is to hold probabilities, but its values leave 0 to 1 or do not sum to 1: their "
                f"means run from {mean.min():.3g} to {mean.max():.3g}. For logits, give --task classification."
            )
        class_axis = output.class_axis if "probs" in fields else None
        arrays: dict[str, Any] = {**fields, "samples_used": used.copy()}
        return placed(
            Estimate(task=output.task.name, row_axis=output.place.axis, class_axis=class_axis, **arrays), fields
        )


def _split(items: Any, most: int) -> list[Any]:
    """As few slices as hold at most `most` items each, all of about one length."""
    size = -(-len(items) // -(-len(items) // most))
    return [items[start : start + size] for start in range(0, len(items), size)]
