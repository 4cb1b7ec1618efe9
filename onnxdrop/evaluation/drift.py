"""Testing, with no labels, whether new rows are still like a calibration's."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Final

import numpy as np

from onnxdrop import model_io
from onnxdrop.calibration.examples import captions, open_whole
from onnxdrop.calibration.problem import STATISTICS
from onnxdrop.data.opening import Inputs
from onnxdrop.errors import InputError, OptionError
from onnxdrop.fits import reference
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
from onnxdrop.signature import Array

# Values this close count as equal, since rows that tie on one machine may differ in their rounding on another.
_SLACK: Final = 1e-4
# Values far from 0, such as years, can all be that close. Their slack is a share of their range, and a few roundings.
_SLACK_OF_RANGE, _ROUNDING = 1e-3, 1e-6


@dataclass(frozen=True)
class Shift:
    """One test. `before` and `now` are medians, or for `novel` the shares of novel rows."""

    before: float
    now: float
    p_value: float
    drifted: bool


@dataclass(frozen=True, kw_only=True)
class Drift:
    """What `drift` found.

    Attributes:
        drifted: some test rejects. For rows like the calibration's, that has at most the chance `false_alarm`.
        p_value: of all the tests together.
        tests: of `doubt` and `prediction`, and with a bank of `novelty` and `novel`.
        unusual: the rows that differ most, each with `row`, `input` and the score that ranks them.
    """

    drifted: bool
    p_value: float
    false_alarm: float
    rows: int
    reference_rows: int
    tests: dict[str, Shift]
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
    for outcome in loop.outcomes(source):
        rows, named = outcome.batch.rows, captions(outcome.batch)
        parts.append(
            _signals(record, outcome) | {"row": rows, "hash": row_hashes(outcome.batch.inputs, predictor.engine.inputs)}
        )
        for at in np.argsort(-parts[-1][score], kind="stable")[:top]:
            unusual.append({"row": int(rows[at]), "input": named.get(rows[at]), score: float(parts[-1][score][at])})
        unusual = sorted(unusual, key=lambda each: (-each[score], each["row"]))[:top]
    order = np.argsort(np.concatenate([part["row"] for part in parts]))
    now = {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}
    now = _without_own_rows(record, now, loop.notices)

    false_alarm = predictor.options.decision.false_alarm
    stored = record.reference or {}
    before = {name: np.frombuffer(data, reference.SIGNAL) for name, data in stored.items() if name in now}
    tests = _tests(record, before, now, false_alarm)
    return Drift(
        drifted=any(test.drifted for test in tests.values()),
        p_value=min(1.0, len(tests) * min(test.p_value for test in tests.values())),
        false_alarm=false_alarm,
        rows=len(now["doubt"]),
        reference_rows=len(before["doubt"]),
        tests=tests,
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
    novelty = record.novelty.measure(estimate.taps[0])["novelty"] if record.novelty else None
    return reference.signals(record.monte_carlo, raw, novelty)


def _without_own_rows(record: Record[Fit], now: dict[str, Array], notices: Notices) -> dict[str, Array]:
    """The calibration's own rows would hide a drift of the others."""
    seen = record.input_digest.find(now["hash"]) if record.input_digest else range(0)
    if len(seen) == len(now["hash"]):
        notices.add("seen-rows", f"these {len(seen):,} rows are those that the calibration was made on.")
        return now
    if seen:
        notices.merge([left_out_notice(seen)])
    return {name: np.delete(values, seen) for name, values in now.items()}


def _tests(
    record: Record[Fit], before: dict[str, Array], now: dict[str, Array], false_alarm: float
) -> dict[str, Shift]:
    # The bank's own rows have a novelty of 0, and rows that lie closer to it are no danger.
    found = {
        name: (np.median(old), np.median(now[name]), smirnov(old, now[name], rise=name == "novelty"))
        for name, old in before.items()
    }
    if record.novelty and "novelty" in before:
        old, new = (each["novelty"] > record.novelty.threshold * (1 + _SLACK) + _SLACK for each in (before, now))
        found["novel"] = old.mean(), new.mean(), fisher(int(old.sum()), len(old), int(new.sum()), len(new))
    return {
        name: Shift(float(old), float(new), p, p <= false_alarm / len(found)) for name, (old, new, p) in found.items()
    }


def smirnov(one: Array, other: Array, *, rise: bool = False) -> float:
    """A bound on the p-value of the two-sample Kolmogorov-Smirnov test. With `rise`, only a higher `other` counts."""
    one, other = np.sort(one).astype(np.float64), np.sort(other).astype(np.float64)
    extent = np.ptp(np.quantile(one, [0.05, 0.95]))

    def lead(first: Array, second: Array) -> float:
        slack = np.minimum(_SLACK * np.abs(first), _SLACK_OF_RANGE * extent + _ROUNDING * np.abs(first))
        reached = np.searchsorted(second, first + slack, "right") / len(second)
        return float((np.arange(1, len(first) + 1) / len(first) - reached).max())

    gap = max(lead(one, other), 0 if rise else lead(other, one), 0)
    return min(1.0, 2 * math.exp(-2 * gap**2 * len(one) * len(other) / (len(one) + len(other))))


def fisher(old: int, old_rows: int, new: int, new_rows: int) -> float:
    """The chance that so few of all the flagged rows, or fewer, would be among the old ones."""

    def ways(count: int, chosen: int) -> float:
        return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)

    flagged = old + new
    terms = (ways(old_rows, at) + ways(new_rows, flagged - at) for at in range(max(0, flagged - new_rows), old + 1))
    return min(1.0, sum(math.exp(term - ways(old_rows + new_rows, flagged)) for term in terms))
