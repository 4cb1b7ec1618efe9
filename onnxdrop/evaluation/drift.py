"""Testing, with no labels, whether new rows are still like a calibration's."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Final, NamedTuple

import numpy as np

from onnxdrop import model_io
from onnxdrop.batch import Batch
from onnxdrop.calibration.examples import captions, open_whole
from onnxdrop.calibration.problem import STATISTICS
from onnxdrop.data.opening import Inputs
from onnxdrop.errors import InputError, OptionError
from onnxdrop.evaluation.two_samples import SLACK, any_share, binned, fisher, mix, smirnov
from onnxdrop.fits import reference
from onnxdrop.fits.classifier import ClassifierFit
from onnxdrop.fits.columns import BINS, bin_counts, columns_of, usual_value
from onnxdrop.fits.digest import left_out_notice
from onnxdrop.fits.fit import Fit
from onnxdrop.fits.stored import Record
from onnxdrop.fits.tables import from_estimate
from onnxdrop.notices import Notice, Notices
from onnxdrop.options import FOR_DRIFT
from onnxdrop.options.keywords import with_keywords
from onnxdrop.predict.hashes import row_hashes
from onnxdrop.predict.loop import Loop
from onnxdrop.predict.predictor import Outcome, Predictor
from onnxdrop.predict.resolving import CalibrationSource, record_of
from onnxdrop.progress import Progress, no_progress
from onnxdrop.signature import Array, InputSpec

_MOST_TESTS: Final = 5


@dataclass(frozen=True)
class Shift:
    """One test. `before` and `now` are medians, a column's means, or shares: of novel rows, or of one class.

    Attributes:
        of: that class or label, or the column that moved most. A column of texts has no means.
    """

    before: float | None
    now: float | None
    p_value: float
    drifted: bool
    of: str | None = None


class _Found(NamedTuple):
    before: float | None
    now: float | None
    p_value: float
    of: int | str | None = None

    def judged(self, level: float, names: Sequence[str] | None) -> Shift:
        before, now = (None if each is None else float(each) for each in (self.before, self.now))
        of = names[self.of] if names and isinstance(self.of, int) else self.of
        return Shift(before, now, self.p_value, self.p_value <= level, None if of is None else str(of))


@dataclass(frozen=True, kw_only=True)
class Drift:
    """What `drift` found.

    Attributes:
        drifted: some test rejects. For rows like the calibration's, that has at most the chance `false_alarm`.
        p_value: of all the tests together.
        tests: of `doubt` and `prediction`, perhaps of `novelty` and `novel`, and for a table of `columns`.
        columns: those of a table that moved, the surest first.
        unusual: the rows that differ most, each with `row`, `input` and the score that ranks them.
    """

    drifted: bool
    p_value: float
    false_alarm: float
    rows: int
    reference_rows: int
    tests: dict[str, Shift]
    columns: dict[str, Shift]
    unusual: list[dict[str, Any]]
    notices: tuple[Notice, ...]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@with_keywords(FOR_DRIFT)
def drift(
    model: model_io.Source,
    inputs: Inputs,
    calibration: CalibrationSource,
    *,
    top: int = 10,
    progress: Progress | None = None,
    **options: Any,
) -> Drift:
    """Compare these rows with the calibration's held-out rows, and list the `top` that differ most.

    The other arguments are those of `evaluate`.
    """
    if not isinstance(top, int) or top < 0:
        raise OptionError(f"top must be a number of rows, from 0 up, but is {top!r}.")
    record = _comparable(record_of(calibration))
    asked = {name: value for name, value in options.items() if value is not None}
    predictor, advance = Predictor(model, asked, record), progress or no_progress
    source = open_whole(predictor, inputs)
    loop = Loop(predictor, STATISTICS, lambda rows: advance(rows / source.total))
    score = "novelty" if record.novelty else "doubt"
    parts: list[dict[str, Array]] = []
    unusual: list[dict[str, Any]] = []
    columns = _Columns(record, predictor.engine.inputs)
    for outcome in loop.outcomes(source):
        columns.add(outcome.batch, np.ones(len(outcome.batch.rows), bool))
        rows, named = outcome.batch.rows, captions(outcome.batch)
        parts.append(
            _signals(record, outcome) | {"row": rows, "hash": row_hashes(outcome.batch.inputs, predictor.engine.inputs)}
        )
        for at in np.argsort(-parts[-1][score], kind="stable")[:top]:
            unusual.append({"row": int(rows[at]), "input": named.get(rows[at]), score: float(parts[-1][score][at])})
        unusual = sorted(unusual, key=lambda each: (-each[score], each["row"]))[:top]
    order = np.argsort(np.concatenate([part["row"] for part in parts]))
    now = {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}
    if seen := _own_rows(record, now["hash"], loop.notices):
        now = {name: np.delete(values, seen, axis=0) for name, values in now.items()}
        columns = _Columns(record, predictor.engine.inputs)
        for batch in source if record.histograms else ():
            columns.add(batch, (batch.rows < seen.start) | (batch.rows >= seen.stop))

    false_alarm = predictor.options.decision.false_alarm
    found, by_column = _tests(record, now, false_alarm / _MOST_TESTS), columns.tests()
    ranked = sorted(by_column, key=lambda name: by_column[name].p_value)
    if ranked:
        found["columns"] = by_column[ranked[0]]._replace(of=ranked[0])
    level = false_alarm / len(found)
    tests = {name: each.judged(level, record.class_names) for name, each in found.items()}
    return Drift(
        drifted=any(test.drifted for test in tests.values()),
        p_value=min(1.0, len(tests) * min(test.p_value for test in tests.values())),
        false_alarm=false_alarm,
        rows=len(now["doubt"]),
        reference_rows=len((record.reference or {})["doubt"]) // reference.SIGNAL.itemsize,
        tests=tests,
        columns={name: by_column[name].judged(level, None) for name in ranked if by_column[name].p_value <= level},
        unusual=unusual,
        notices=tuple(Notices(loop.notices, source.notices, predictor.notices)),
    )


def _comparable(record: Record[Fit] | None) -> Record[Fit]:
    if record is None:
        raise OptionError("calibration must be a Calibration or its file's path, but is None.")
    if record.over:
        raise InputError(
            f"drift compares rows that have one answer each, but the calibration is for {record.over}. To check it on "
            "new rows, label some and run `onnxdrop evaluate --calibration`."
        )
    if not record.reference:
        raise InputError("the calibration holds nothing to compare new rows with. Run `onnxdrop calibrate` again.")
    return record


def _signals(record: Record[Fit], outcome: Outcome) -> dict[str, Array]:
    estimate = outcome.estimates[record.output]
    raw = from_estimate(estimate, record.output, record.head)
    if len(bad := outcome.batch.rows[~np.isfinite(raw.center).all(axis=1)]):
        raise InputError(f"output {record.output!r} is NaN or infinite on row {bad[0]} (counting from 0). Check it.")
    novelty = record.novelty.measure(estimate.taps)["novelty"] if record.novelty else None
    return reference.signals(record.monte_carlo, raw, novelty)


def _own_rows(record: Record[Fit], hashes: Array, notices: Notices) -> range:
    """Those to leave out: the calibration's own rows would hide a drift of the others."""
    seen = record.input_digest.find(hashes) if record.input_digest else range(0)
    if len(seen) == len(hashes):
        notices.add("seen-rows", f"these {len(seen):,} rows are those that the calibration was made on.")
        return range(0)
    if seen:
        notices.merge([left_out_notice(seen)])
    return seen


def _tests(record: Record[Fit], now: dict[str, Array], level: float) -> dict[str, _Found]:
    """`level` is the least at which one of them is judged."""
    fit, stored, found = record.monte_carlo, record.reference or {}, dict[str, _Found]()
    before = {name: np.frombuffer(data, reference.SIGNAL) for name, data in stored.items() if name in now}
    for name, old in before.items():
        if name == "prediction" and isinstance(fit, ClassifierFit):
            found[name] = _classes(old, len(before["doubt"]), now[name], record.columns, level)
        else:
            # Rows that are less novel are no danger.
            p_value = smirnov(old, now[name], rise=name == "novelty")
            found[name] = _Found(float(np.median(old)), float(np.median(now[name])), p_value)
    if record.novelty and "novelty" in before:
        was, new = (each["novelty"] > record.novelty.threshold * (1 + SLACK) + SLACK for each in (before, now))
        found["novel"] = _Found(was.mean(), new.mean(), fisher(int(was.sum()), len(was), int(new.sum()), len(new)))
    return found


def _classes(old: Array, old_rows: int, new: Array, count: int, level: float) -> _Found:
    """`old` holds the predicted classes, or each label's count. The shares are of the one that moved most."""
    if new.ndim > 1:
        before, now = old.astype(np.int64), new.sum(axis=0, dtype=np.int64)
        p_value = any_share(before, old_rows, now, len(new))
    else:
        before, now = (np.bincount(each.astype(np.int64), minlength=count) for each in (old, new))
        # One finds a change in a single class, and the other small changes in many.
        p_value = min(1.0, 2 * min(any_share(before, old_rows, now, len(new)), mix(before, now, level / 2)))
    at = int(np.abs(before / old_rows - now / len(new)).argmax())
    return _Found(before[at] / old_rows, now[at] / len(new), p_value, at)


class _Columns:
    """Counts the new rows of a table in the calibration's bins. It keeps the first rows, for their means."""

    def __init__(self, record: Record[Fit], specs: Sequence[InputSpec]) -> None:
        self._histograms, self._specs = record.histograms or {}, specs
        self._names = record.reading.features if record.reading else {}
        self._counts = {name: np.zeros(BINS, np.int64) for name in self._histograms}
        self._first = {name: list[Array]() for name, each in self._histograms.items() if each.mean is not None}
        self._rows = 0

    def add(self, batch: Batch, counted: Array) -> None:
        for name, values in columns_of(batch, self._specs, self._names).items() if self._histograms else ():
            if histogram := self._histograms.get(name):
                self._counts[name] += bin_counts(values[counted], histogram.edges, histogram.divisor)
            if name in self._first and self._rows < reference.MOST_ROWS:
                self._first[name].append(values[counted])
        self._rows += int(counted.sum())

    def tests(self) -> dict[str, _Found]:
        """The p-values allow for the number of columns."""
        found = {}
        for name, histogram in self._histograms.items():
            if self._counts[name].any():
                p_value = binned(np.array(histogram.counts), self._counts[name]) * len(self._histograms)
                mean = (
                    usual_value(np.concatenate(self._first[name])[: reference.MOST_ROWS])
                    if name in self._first
                    else None
                )
                found[name] = _Found(histogram.mean, mean, min(1.0, p_value))
        return found
