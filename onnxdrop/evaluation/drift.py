"""Testing, with no labels, whether new rows are still like a calibration's."""

import heapq
import math
import os
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any, Final

import numpy as np

from onnxdrop import model_io
from onnxdrop.calibration import fingerprints, reference
from onnxdrop.calibration.calibration import Calibration, record_of, settle
from onnxdrop.calibration.conformal import check_share
from onnxdrop.calibration.examples import Inputs, PathLike, captions, open_inputs
from onnxdrop.calibration.novelty import DEFAULT_FALSE_ALARM
from onnxdrop.calibration.observing import Progress
from onnxdrop.calibration.tables import from_estimate
from onnxdrop.data import ReadOptions
from onnxdrop.engine.monte_carlo import sampler_for
from onnxdrop.errors import InputError, OptionError
from onnxdrop.pipeline.prints import of_rows
from onnxdrop.pipeline.rows import Rows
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
    notices: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def drift(
    model: model_io.Source,
    inputs: Inputs,
    calibration: Calibration | PathLike,
    *,
    false_alarm: float = DEFAULT_FALSE_ALARM,
    top: int = 10,
    read_options: ReadOptions | None = None,
    seed: int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    progress: Progress | None = None,
) -> Drift:
    """Compare these rows with the calibration's held-out rows, and list the `top` that differ most.

    The other arguments are those of `evaluate`. The seed is by default the calibration's.
    """
    false_alarm = check_share(false_alarm, "false-alarm rate", DEFAULT_FALSE_ALARM)
    if not isinstance(top, int) or top < 0:
        raise OptionError(f"top must be a number of rows, from 0 up, but is {top!r}.")
    if not isinstance(calibration, Calibration | str | os.PathLike):
        raise OptionError(f"calibration must be a Calibration or its file's path, but is {calibration!r:.60}.")
    fitted = calibration if isinstance(calibration, Calibration) else Calibration.load(calibration)
    record, loaded = record_of(fitted), model_io.load(model)
    fitted.check(loaded.sha256())
    if record.over:
        raise InputError(
            f"drift compares rows that have one answer each, but the calibration is for {record.over}. To check it on "
            "new rows, label some and run `onnxdrop evaluate --calibration`."
        )
    if not record.reference:
        raise InputError("the calibration holds nothing to compare new rows with. Run `onnxdrop calibrate` again.")
    seed = record.seed if seed is None else seed
    sampler = sampler_for(loaded, settle(fitted, numbered=True, seed=seed, threads=threads, device=device))
    source, notices = open_inputs(inputs, sampler.inputs, fitted.read_options(read_options)), list[str]()
    score, advance = "novelty" if record.novelty else "doubt", progress or (lambda _: None)
    parts: list[dict[str, Array]] = []
    worst: list[tuple[float, int, str | None]] = []
    prints: list[Array] = []
    for batch in chain.from_iterable(Rows(sampler, notices).windows(source, held=lambda rows: rows << 12)):
        estimate = sampler.run(batch.inputs, batch.rows, progress=lambda done: advance(done / source.total))[
            record.output
        ]
        raw = from_estimate(estimate, record.output, record.head)
        if len(bad := batch.rows[~np.isfinite(raw.center).all(axis=1)]):
            raise InputError(
                f"output {record.output!r} is NaN or infinite on row {bad[0]} (counting from 0). Check it."
            )
        novelty = record.novelty.measure(estimate._taps[0])["novelty"] if record.novelty else None
        parts.append(reference.signals(record.monte_carlo, raw, novelty))
        prints.append(of_rows(batch.inputs, sampler.inputs))
        named = captions(batch)
        rows = zip(parts[-1][score].tolist(), batch.rows.tolist(), strict=True)
        worst = heapq.nlargest(top, [*worst, *((value, -row, named.get(row)) for value, row in rows)])

    before = {
        name: np.frombuffer(data, reference.SIGNAL) for name, data in record.reference.items() if name in parts[0]
    }
    now = {name: np.concatenate([part[name] for part in parts]) for name in before}
    # The bank's own rows have a novelty of 0, and rows that lie closer to it are no danger.
    found = {
        name: (np.median(old), np.median(now[name]), smirnov(old, now[name], rise=name == "novelty"))
        for name, old in before.items()
    }
    reused, exact = fingerprints.count_reused(np.concatenate(prints), record.fingerprints)
    if reused:
        notices.append(
            f"{'' if exact else 'at least '}{reused:,} of these {len(now['doubt']):,} rows are also among the "
            "calibration's. If they are copies of those, they can hide a drift of the others: leave them out."
        )
    if record.novelty and "novelty" in before:
        old, new = (each["novelty"] > record.novelty.threshold * (1 + _SLACK) + _SLACK for each in (before, now))
        found["novel"] = old.mean(), new.mean(), fisher(int(old.sum()), len(old), int(new.sum()), len(new))
    level = false_alarm / len(found)
    tests = {name: Shift(float(old), float(new), p, p <= level) for name, (old, new, p) in found.items()}
    return Drift(
        drifted=any(test.drifted for test in tests.values()),
        p_value=min(1.0, len(tests) * min(test.p_value for test in tests.values())),
        false_alarm=false_alarm,
        rows=len(now["doubt"]),
        reference_rows=len(before["doubt"]),
        tests=tests,
        unusual=[{"row": -row, "input": caption, score: value} for value, row, caption in worst],
        notices=tuple(dict.fromkeys((*notices, *source.notices, *sampler.notices))),
    )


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
