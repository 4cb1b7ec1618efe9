"""One Monte Carlo run: which rows and samples go through the sessions together, and when a row has had enough."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from onnxdrop.cells import split
from onnxdrop.engine.executor import Executor, Indices
from onnxdrop.engine.layout import INDEPENDENT
from onnxdrop.engine.plan import FOLDED
from onnxdrop.engine.settings import Settings
from onnxdrop.errors import ModelError, NotANumberError, RunError
from onnxdrop.progress import Progress, no_progress
from onnxdrop.runtime.providers import FLOAT16
from onnxdrop.signature import Array, InputSpec, take_rows, token_mask_of
from onnxdrop.tasks.common.estimate import Estimate, placed

# By output, [rows, groups of a row, planes, places].
_Sums = dict[str, Array]
# A single pass has none of these.
SPREADS = ("variance", "std", "stderr", "probs_stderr")


class Run:
    """Samples the rows of one call. Inside, every array has its rows first, and an output without any is one row."""

    def __init__(
        self, executor: Executor, settings: Settings, specs: Sequence[InputSpec], feeds: dict[str, Array], ids: Indices
    ) -> None:
        self._executor, self._settings, self._specs, self._feeds, self._ids = executor, settings, specs, feeds, ids
        self._program, self._layout = executor.program, executor.program.layout
        self._at_a_time = self._layout.rows_at_a_time(self._program.plan) or len(ids)
        if executor.most_rows and self._layout.rows == INDEPENDENT and not (self._layout.whole or self._layout.group):
            self._at_a_time = min(self._at_a_time, executor.most_rows)
        self._fields: dict[str, dict[str, Array]] = {name: {} for name in self._program.outputs}
        self._kept: dict[int, dict[str, Any]] | None = None
        self._unwanted: Collection[str] = ()
        # The model's own noise is in a plain pass too, so it takes as many of those to see what dropout adds.
        self._plain_passes = settings.samples if settings.fixed_noise else 1
        if self._layout.whole and self._at_a_time != len(ids):
            raise ModelError(
                f"the output {self._layout.whole[0]!r} has no entry for each row, so it is only defined for the "
                f"{self._at_a_time} rows that the model takes. Give exactly that many."
            )

    def plain(self) -> dict[str, Array]:
        """One pass with dropout off."""
        for members, shared in self._groups():
            for chunk in self._chunks(len(members), 1):
                rows = _filled(chunk, self._executor.padded(len(chunk)))
                [drawn] = self._executor.steps(shared, rows, [range(1)], None, active=False, keep=True, alone=False)
                for name, (*_, values) in drawn.items():
                    self._store(name, "plain", members[chunk], np.asarray(values))
        return {
            name: values[0, ...] if axis is None else np.moveaxis(values, 0, axis)
            for name, fields in self._fields.items()
            for values, axis in [(fields["plain"], self._layout.outputs[name].axis)]
        }

    def estimates(
        self, *, keep_samples: bool = False, progress: Progress = no_progress, unwanted: Collection[str] = ()
    ) -> dict[str, Estimate]:
        """`unwanted` names SPREADS that the caller will not read. They are NaN, and take no room."""
        self._unwanted = () if self._settings.tolerance else unwanted
        used = np.zeros(len(self._ids), np.int64)
        if self._executor.use_single_row_session and len(used) == 1 and not keep_samples:
            self._fields = self._shaped(*self._executor.run_one(self._feeds, self._ids))
            used[0] = self._settings.samples
            progress(1.0)
        else:
            for members, shared in self._groups():
                self._sample(members, shared, keep_samples, used, progress)
        return self._estimates(used)

    def unsampled(self) -> dict[str, Estimate]:
        """The statistics of one plain pass, which has no spread."""
        self._unwanted = SPREADS
        for members, shared in self._groups():
            self._stage(shared, members, np.arange(len(members)), range(self._plain_passes), dropout=False)
        return self._estimates(np.zeros(len(self._ids), np.int64))

    def beside_plain(self, *, keep_samples: bool = False) -> tuple[dict[str, Estimate], dict[str, Estimate]]:
        """`estimates` and `unsampled`, for a few rows. What no dropout feeds runs once for both."""
        self._kept = {}
        sampled = self.estimates(keep_samples=keep_samples)
        self._fields = {name: {} for name in self._program.outputs}
        return sampled, self.unsampled()

    def _sample(self, members: Indices, shared: dict[str, Any], keep: bool, used: Indices, progress: Progress) -> None:
        """A plain pass if some rows may be sure, then stage after stage for the rows that are still going."""
        settings, active, sums = self._settings, np.arange(len(members)), None
        if settings.sure is not None:
            self._stage(shared, members, active, range(1), dropout=False, keep=keep)
            active = active[self._going(members, partial(self._is_unsure, settings.sure))]
            progress(float(len(members) - len(active)))
        for stage in settings.stages() if len(active) else ():
            found = self._stage(shared, members, active, stage, dropout=True, sums=sums, keep=keep, progress=progress)
            used[members[active]] = stage.stop
            if settings.tolerance is None or stage.stop == settings.samples:
                break
            going = self._going(members[active], partial(self._is_imprecise, settings.tolerance))
            progress(float((~going).sum()) * (1 - stage.stop / settings.samples))
            if not going.any():
                break
            sums = {name: np.concatenate([each[name] for each in found]) for name in self._fields}
            if not going.all():
                active, sums = active[going], {name: each[going] for name, each in sums.items()}

    def _stage(
        self,
        shared: Mapping[str, Any],
        members: Indices,
        active: Indices,
        stage: range,
        *,
        dropout: bool,
        sums: _Sums | None = None,
        keep: bool = False,
        progress: Progress = no_progress,
    ) -> list[_Sums]:
        parts = self._executor.parts(stage)
        work = partial(self._draw, shared, members, active, sums, parts, {"active": dropout, "keep": keep})
        return self._share_out(work, self._chunks(len(active), len(parts[0])), len(stage), progress)

    def _groups(self) -> Iterator[tuple[Indices, dict[str, Any]]]:
        """The rows that go through the prefix together, and what it makes of them."""
        for start in range(0, len(self._ids), self._at_a_time):
            members = np.arange(start, min(start + self._at_a_time, len(self._ids)))
            # A short group is filled up with its own rows again.
            given = _filled(members, self._layout.group or len(members))
            everything = len(members) == len(given) == len(self._ids)
            feeds = self._feeds if everything else take_rows(self._feeds, self._specs, given)
            yield members, self._shared(start, feeds, self._ids[given])

    def _shared(self, first_row: int, feeds: dict[str, Array], ids: Indices) -> dict[str, Any]:
        if self._kept is None:
            return self._executor.share(feeds, ids)
        if first_row not in self._kept:
            self._kept[first_row] = self._executor.share(feeds, ids)
        return self._kept[first_row]

    def _chunks(self, rows: int, samples: int) -> list[Indices]:
        folded = self._program.plan.kind == FOLDED
        return split(np.arange(rows), max(self._executor.capacity // samples, 1) if folded else rows)

    def _share_out(
        self, work: Callable[[Indices, bool, Progress], _Sums], chunks: list[Indices], samples: int, progress: Progress
    ) -> list[_Sums]:
        """Chunks hold different rows, so their order cannot change a result."""
        if self._executor.workers == 1 or len(chunks) <= 2 * self._executor.workers:
            return [work(chunk, False, progress) for chunk in chunks]
        # The first makes the session and the arrays that the others share.
        found = [work(chunks[0], True, progress)]
        pool = ThreadPoolExecutor(self._executor.workers)
        try:
            for chunk, sums in zip(
                chunks[1:], pool.map(lambda at: work(at, True, no_progress), chunks[1:]), strict=True
            ):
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
        how: dict[str, bool],
        chunk: Indices,
        alone: bool,
        progress: Progress,
    ) -> _Sums:
        """Take a `chunk` of a group's active rows through a stage, and store their statistics so far."""
        padded, rows = _filled(chunk, self._executor.padded(len(chunk))), members[active[chunk]]
        sums = earlier and {
            name: (each if name in self._layout.whole else each[padded]).reshape(-1, *each.shape[2:])
            for name, each in earlier.items()
        }
        steps = self._executor.steps(shared, active[padded], parts, sums, alone=alone, **how)
        for samples, drawn in zip(parts, steps, strict=True):
            for name, (_, shape, *kept) in drawn.items() if how["keep"] else ():
                values = np.asarray(kept[0]).reshape(len(samples), *shape).swapaxes(0, 1)
                self._store(name, "samples", rows, values if how["active"] else np.full_like(values, np.nan), samples)
            progress(len(rows) * len(samples) / self._settings.samples)
        sums, shapes = ({name: each[at] for name, each in drawn.items()} for at in (0, 1))
        found = self._executor.finish(sums, self._unwanted)
        if not how["active"]:
            for fields in found.values():
                _zero_spreads(fields)
        for name, fields in self._shaped(found, {name: shape.tolist() for name, shape in shapes.items()}).items():
            for field, values in fields.items():
                self._store(name, field, rows, values)
        if parts[-1].stop == self._settings.samples or not how["active"]:
            return {}
        return {
            name: np.asarray(each).reshape(shapes[name][0], -1, *each.shape[1:])[: len(rows)]
            for name, each in sums.items()
        }

    def _shaped(self, found: dict[str, dict[str, Array]], shapes: dict[str, list[int]]) -> dict[str, dict[str, Array]]:
        """Give each of the flat fields its shape, in place."""
        for name, fields in found.items():
            output, shape = self._program.outputs[name], shapes[name]
            for field, values in fields.items():
                at = output.dropped_axis(field)
                fields[field] = values.reshape(shape if at is None else shape[:at] + shape[at + 1 :])
        return found

    def _store(self, name: str, field: str, rows: Indices, values: Array, samples: range | None = None) -> None:
        """`values` may end in rows of padding."""
        fields, whole = self._fields[name], self._layout.outputs[name].axis is None
        count, values = 1 if whole else len(self._ids), values[: len(rows)]
        if samples is None and len(values) == count:
            fields[field] = values
            return
        shape = values.shape[1:] if samples is None else (self._settings.samples, *values.shape[2:])
        if field not in fields:
            fields[field] = np.full((count, *shape), np.nan, values.dtype)
        if fields[field].shape[1:] != shape:
            raise RunError(f"the rows of the output {name!r} differ in shape. Choose outputs of a fixed shape.")
        at = slice(None) if whole else slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] == len(rows) - 1 else rows
        fields[field][at if samples is None else (at, slice(samples.start, samples.stop))] = values

    def _going(self, rows: Indices, needs_more: Callable[[str, Indices | slice], Array]) -> Array:
        """The rows that some output needs more samples of. An output of all rows keeps them going together."""
        going, whole = np.zeros(len(rows), np.bool_), self._layout.whole
        for name in self._fields.keys() - self._settings.tapped:
            going |= needs_more(name, slice(None) if name in whole else rows)
        return going | (bool(whole) and going.any())

    def _is_unsure(self, sure: float, name: str, rows: Indices | slice) -> Array:
        probs, mask = self._fields[name].get("probs"), token_mask_of(self._feeds, self._specs)
        mask = None if mask is None else mask[rows]
        return np.array(False) if probs is None else ~(self._program.outputs[name].sureness(probs[rows], mask) >= sure)

    def _is_imprecise(self, tolerance: float, name: str, rows: Indices | slice) -> Array:
        errors = self._fields[name].get("probs_stderr", self._fields[name]["stderr"])[rows]
        return ~(errors.reshape(len(errors), -1).max(axis=1, initial=0) < tolerance)  # type: ignore[no-any-return]

    def _estimates(self, used: Indices) -> dict[str, Estimate]:
        means = (self._fields.pop(name)["mean"] for name in self._settings.tapped)
        taps = tuple(mean.reshape(len(mean), -1) for mean in means)
        return {name: self._estimate(name, used, taps) for name in self._fields}

    def _estimate(self, name: str, used: Indices, taps: tuple[Array, ...]) -> Estimate:
        output, fields = self._program.outputs[name], self._fields[name]
        unknown = np.broadcast_to(np.nan if used.any() else 0.0, fields["mean"].shape)
        fields |= {field: unknown for field in self._unwanted if field in output.reducer.fields}
        if self._settings.one_pass:
            _zero_spreads(fields)
        if "entropy" in fields and math.isnan(fields["entropy"].sum()):
            if np.isnan(mean := fields["mean"]).any():
                raise NotANumberError(
                    f"the output {name!r} holds NaN, so it has no class probabilities. Check the input for NaN and "
                    "for values far from those that the model was trained on."
                    + " Half precision overflows at 65,504: try --precision exact."
                    * (self._settings.precision == FLOAT16)
                )
            raise ModelError(
                f"the output {name!r} is to hold probabilities, but its values leave 0 to 1 or do not sum to 1: their "
                f"means run from {mean.min():.3g} to {mean.max():.3g}. For logits, give --task classification."
            )
        class_axis = output.class_axis if "probs" in fields else None
        arrays: dict[str, Any] = {**fields, "samples_used": used.copy(), "taps": taps}
        estimate = Estimate(task=output.task.name, row_axis=output.place.axis, class_axis=class_axis, **arrays)
        return estimate if output.place.axis == 0 and "samples" not in fields else placed(estimate, fields)


def _zero_spreads(fields: dict[str, Array]) -> None:
    fields |= {field: np.zeros(fields[field].shape) for field in SPREADS if field in fields}


def _filled(rows: Indices, count: int) -> Indices:
    return rows if len(rows) == count else np.resize(rows, count)
