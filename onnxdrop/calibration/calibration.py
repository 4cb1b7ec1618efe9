"""A fitted calibration: the settings that it holds for, and how it applies to an estimate."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from onnxdrop import model_io
from onnxdrop.calibration import places, stored
from onnxdrop.calibration.conformal import check_coverage, check_risk
from onnxdrop.calibration.fits import Fit
from onnxdrop.calibration.tables import FITS, check_row_axis, from_estimate
from onnxdrop.data import ReadOptions
from onnxdrop.engine.estimate import BY_ROW, Estimate, Floats, placed, rows_first
from onnxdrop.engine.export import Amendment, ExportReport, Form, build_export
from onnxdrop.engine.monte_carlo import MonteCarlo, sampler_for, settings_of, sites_of, twin_of
from onnxdrop.engine.program import Output
from onnxdrop.engine.settings import POSITION, InMain, Settings
from onnxdrop.errors import InputError, OptionError
from onnxdrop.graph.flow import Tape
from onnxdrop.passes.result import Result
from onnxdrop.passes.sites.spec import AUTO, Spec, parse
from onnxdrop.runtime.providers import EXACT, FAST, FLOAT16, INT8
from onnxdrop.signature import Array
from onnxdrop.tasks import TASKS
from onnxdrop.tasks.classes import Classification, Segmentation
from onnxdrop.tasks.entities import Entities
from onnxdrop.tasks.values import Regression

# The options that a calibration leaves to its caller.
_FREE = ("seed", "threads", "device", "row_keys", "problem_type", "min_score", "box_format", "classes")
# What a calibration sets in a sampler that it is given.
_IMPOSED: tuple[str, ...] = ("sites", "rate", "main_only", "tolerance", "min_samples", "shared_masks", "sure")
_IMPOSED += ("precision", "row_keys", "calibrated", "taps")
# The sampled field whose shape each calibrated one has.
_LIKE = {"probs": "mean", "entropy": "entropy", "predictive_std": "mean", "lower": "mean", "upper": "mean"}


@dataclass(frozen=True, kw_only=True)
class CalibratedEstimate(Estimate):
    """An estimate whose `probs` and `entropy` are calibrated. Its other inherited fields stay as they were sampled.

    Attributes:
        coverage: the share of rows whose set or interval should hold the truth. For pixels or tokens, it is the share
            of a row's, on average over rows.
        prediction_set: for classifiers, bool [rows, classes]; [rows, 2] for a one-logit head. A set can be empty.
            For pixels or tokens it is [rows, *places, classes], and `abstain` is [rows, *places].
        predictive_std: for regressors, the calibrated standard deviation of the truth around `mean`.
        lower: with `upper`, the conformal interval, shaped as `mean`. It holds for all of a row's targets at once.
        abstain: bool [rows]. The set does not hold exactly one class, or the interval is unusually wide.
            With a `risk`: the row is too doubtful for it, or is novel.
        novelty: [rows], the distance from the calibration's rows. `novel` says whether that is unusual. Both are None
            without a bank, and for an estimate of any sampler but the calibration's own.
    """

    coverage: float
    prediction_set: NDArray[np.bool_] | None = None
    predictive_std: Floats | None = None
    lower: Floats | None = None
    upper: Floats | None = None
    abstain: NDArray[np.bool_]
    risk: float | None = None
    novelty: Floats | None = None
    novel: NDArray[np.bool_] | None = None


class Calibration:
    """What `calibrate` returns and `Calibration.load` reads. It holds for one output of one model."""

    def __init__(self, record: stored.Record[Fit]) -> None:
        self._record = record

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls(stored.load(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        stored.save(self._record, path)

    @property
    def output(self) -> str:
        """The name of the calibrated output."""
        return self._record.output

    @property
    def notices(self) -> tuple[str, ...]:
        """What was worth saying about the fit."""
        return self._record.notices

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """Those that `calibrate` was given."""
        return self._record.class_names

    def read_options(self, options: ReadOptions | None = None) -> ReadOptions:
        """`options`, for a `Source` that finds the calibration's columns by name and reads as it did."""
        return replace(options or ReadOptions(), remembered=self._record.reading)

    def settings(self, **asked: Any) -> dict[str, Any]:
        """The arguments of MonteCarlo that the calibration holds for. The seed, threads and device are free.

        `asked` holds a caller's own values for them, None where it has none. One that differs is an error.
        """
        fixed = asdict(self._record.sampling) | {"outputs": [self.output]}
        for name, value in asked.items():
            if name == "task" and (reading := self._other_reading(value)):
                fixed[name] = reading
            elif not self._agrees(name, value, fixed[name]):
                made = f"without {name}" if fixed[name] is None else f"with {name} {fixed[name]}"
                raise OptionError(
                    f"the calibration was made {made}, and does not hold for {name} {value}. "
                    "Leave that option out, or calibrate again with it."
                )
        if self._record.version == 1 and fixed["sites"]:
            fixed["sites"] = InMain(fixed["sites"])
        return {name: value for name, value in fixed.items() if name not in stored.LATER or value is not None}

    def monte_carlo(
        self,
        model: model_io.Source,
        *,
        seed: int | None = 0,
        threads: int | None = None,
        device: str = "cpu",
        row_keys: str | None = None,
    ) -> MonteCarlo:
        """A sampler with the calibrated settings. Any model but the calibrated one is refused.

        Without `row_ids`, its rows are keyed by their content: or else all one-row calls would share one error.
        """
        loaded = model_io.load(model)
        self.check(loaded.sha256())
        return sampler_for(loaded, settle(self, seed=seed, threads=threads, device=device, row_keys=row_keys))

    def mc_export(
        self,
        model: model_io.Source,
        *,
        coverage: float | None = None,
        seed: int = 0,
        portable: bool = False,
        row_keys: str | None = None,
        inline: bool = False,
        seed_input: bool = False,
        risk: float | None = None,
    ) -> Result[ExportReport]:
        """As `onnxdrop.mc_export`, with the calibrated settings, and with outputs that are what `apply` gives."""
        loaded, settings = model_io.load(model), settle(self, seed=seed, row_keys=row_keys)
        fit, novelty = self._record.monte_carlo, self._record.novelty
        coverage, risk = self._coverage(coverage), self._risk(risk)
        self.check(loaded.sha256(), coverage, risk)
        if settings.is_adaptive:
            flag = "--sure" if settings.tolerance is None else "--tolerance"
            raise OptionError(
                f"the calibration was made with {flag}, but an exported model always draws every sample. "
                f"Calibrate again without {flag}."
            )

        def amend(tape: Tape, fields: Mapping[str, str], taps: Sequence[str], output: Output) -> dict[str, str]:
            shape = output.place.shape
            if self._record.over:
                return places.write(tape, fit, coverage, fields, shape, output.axis, self._record.columns)
            single, columns = set(shape) <= {1}, math.prod(filter(None, shape)) if fit.head else self._record.columns
            # 0 keeps the number of rows, so that a row of any other length is an error.
            center = tape.reshape(fields[fit.reads[0]], 0, 1 if single else columns)
            spread = tape.reshape(fields[fit.reads[1]], 0, -1)
            given = fit.write_read(tape, {"center": center, "spread": spread}, columns)
            given |= {name: tape.constant(value, np.float64) for name, value in fit.goal(coverage, risk).items()}
            measured = novelty.write(tape, taps[0]) if novelty else {}
            given |= {"novel": measured["novel"]} if measured and fit.heeds_novelty(risk) else {}
            found = {
                name: table for name, table in fit.decide(tape, given, single).items() if name in (*_LIKE, *BY_ROW)
            }
            for name in filter(_LIKE.__contains__, found):
                like = tape.op("Shape", fields[_LIKE[name]])
                found[name] = (
                    tape.reshape(found[name], 0, *_resized(shape))
                    if fit.head
                    else tape.op("Reshape", found[name], like)
                )
            return found | measured

        amendment = Amendment(amend, fit.resized, bool(self._record.over))
        built = build_export(loaded, settings, Form(portable, inline, seed_input), amendment)
        built.report = replace(built.report, coverage=coverage, risk=risk)
        return built

    def check(self, model_hash: str, coverage: float | None = None, risk: float | None = None) -> None:
        """Refuse another model, or a coverage or a risk that the held-out rows cannot support."""
        if model_hash != self._record.model_hash:
            raise InputError(
                f"the calibration was made for another model: it expects the hash {self._record.model_hash[:16]}, "
                f"but this model has {model_hash[:16]}. Run `onnxdrop calibrate` on this model."
            )
        self._record.monte_carlo.conformal.threshold(self._coverage(coverage))
        self._risk(risk)

    def apply(
        self, estimate: Estimate, *, coverage: float | None = None, risk: float | None = None
    ) -> CalibratedEstimate:
        """Calibrate an estimate of `output`. The coverage and the risk default to those given to `calibrate`."""
        if isinstance(estimate, CalibratedEstimate):
            raise OptionError("the estimate is already calibrated. Give the one that MonteCarlo.run returned.")
        if not isinstance(estimate, Estimate):
            raise OptionError(
                f"apply takes one Estimate, but got a {type(estimate).__name__}. "
                f"Give `mc.run(inputs)[{self.output!r}]`."
            )
        coverage, risk, novelty = self._coverage(coverage), self._risk(risk), self._record.novelty
        if self._record.over:
            self._check_places(estimate, self._record.over)
            return _calibrated(estimate, places.apply(self._record.monte_carlo, estimate, coverage), coverage, None)
        fit, raw = self._record.monte_carlo, from_estimate(estimate, self.output, self._record.head)
        columns = TASKS[estimate.task].class_count(raw.center.shape[1]) or raw.center.shape[1]
        if (FITS[estimate.task].task, columns) != (fit.task, self._record.columns):
            raise InputError(
                f"the calibration is for {fit.task} with {self._record.columns} values a row, but the estimate is for "
                f"{estimate.task} with {columns}. Give the estimate of output {self.output!r}."
            )
        self._check_samples(estimate)
        measured = novelty.measure(estimate._taps[0]) if novelty and estimate._taps else {}
        if novelty and risk and not measured:
            raise InputError(
                "under a risk, novel rows abstain, but this estimate does not carry the features that tell. "
                "Sample with `calibration.monte_carlo(model)`."
            )
        shapes = {name: values.shape for name, values in rows_first(estimate).items()}
        shapes["mean"] = (shapes["mean"][0], *_resized(shapes["mean"][1:])) if fit.head else shapes["mean"]
        found = {
            name: table if name in BY_ROW else table.reshape(shapes[_LIKE[name]])
            for name, table in (fit.apply(raw, coverage, risk, measured.get("novel")) | measured).items()
            if name in (*_LIKE, *BY_ROW)
        }
        return _calibrated(estimate, found, coverage, risk)

    def _check_places(self, estimate: Estimate, over: str) -> None:
        rank, axis, record = len(places.grid_of(estimate)), estimate.class_axis, self._record
        columns = TASKS[estimate.task].class_count(1 if axis is None else estimate.mean.shape[axis])
        is_alike = FITS.get(estimate.task) is type(record.monte_carlo) and columns == record.columns
        if not is_alike or min(rank, 2) != 1 + (over == places.PIXELS):
            raise InputError(
                f"the calibration is for {over} of {record.columns} classes, but the estimate is for {estimate.task}, "
                f"with the shape {list(estimate.mean.shape)}. Give the estimate of output {self.output!r}."
            )
        check_row_axis(estimate, self.output)
        self._check_samples(estimate)

    def _other_reading(self, task: Any) -> str | None:
        """The task that a caller asks for, if it only decodes the calibrated probabilities in another way."""
        task, over = task.get(self.output) if isinstance(task, Mapping) and len(task) == 1 else task, self._record.over
        alike = (Classification.name, Segmentation.name if over == places.PIXELS else Entities.name)
        return task if over and task in alike and self._record.sampling.task in alike else None

    def _agrees(self, name: str, asked: Any, fixed: Any) -> bool:
        if asked is False:
            return name == "shared_masks"
        if asked in (None, "auto", {self.output: fixed}, {self.output: "auto"}):
            return True
        if name == "precision":
            return asked == (fixed or EXACT) or (asked == FAST and fixed in (INT8, FLOAT16))
        if name == "sites" and fixed is not None:
            # `calibrate` stores `auto` as the kinds that it stood for.
            wanted, made = parse(asked), parse(fixed)
            same = wanted == made and list(wanted.patterns) == list(made.patterns)
            return same or wanted == Spec({AUTO: None}, last=made.last)
        return bool((list(asked) if name == "outputs" else asked) == fixed)

    def _coverage(self, asked: float | None) -> float:
        return self._record.coverage if asked is None else check_coverage(asked)

    def _risk(self, asked: float | None) -> float | None:
        if (risk := check_risk(asked) or self._record.risk) is None:
            return None
        if self._record.over:
            raise places.no_risk(self._record.over)
        if (table := self._record.monte_carlo.risk) is None:
            flag = " with --max-error" * (self._record.sampling.task == Regression.name)
            raise InputError(
                f"the calibration holds nothing to bound a risk with. Run `onnxdrop calibrate`{flag} again."
            )
        table.check(risk)
        return risk

    def _completed(self, sampler: MonteCarlo) -> MonteCarlo:
        """A sampler that the caller may have built, with the calibrated settings. It may spell the sites otherwise."""
        given = settings_of(sampler)
        asked: dict[str, Any] = {name: given.extras().get(name) for name in ("shared_masks", "sure", "precision")}
        wanted = settle(self, seed=given.seed, row_keys=given.row_keys, tolerance=given.tolerance, **asked)
        rows = wanted.rows if given.rows is None else given.rows
        found = twin_of(sampler, replace(given, rows=rows, **{name: getattr(wanted, name) for name in _IMPOSED}))
        if sites_of(found) != sites_of(sampler):
            raise OptionError(
                "the sampler's dropout has other sites or rates than the calibration's. Sample with "
                "`calibration.monte_carlo(model)`, which has the calibrated settings."
            )
        return found

    def _check_samples(self, estimate: Estimate) -> None:
        """The number of samples is the one setting that an estimate shows."""
        fixed, used = self._record.sampling, estimate.samples_used
        used = used if fixed.sure is None else used[used != 0]
        for count in used[used != fixed.samples if fixed.tolerance is None else used > fixed.samples][:1]:
            raise InputError(
                f"the calibration holds for {fixed.samples} samples, but the estimate has a row of {count}. "
                "Sample with `calibration.monte_carlo(model)`, which has the calibrated settings."
            )


def _calibrated(
    estimate: Estimate, found: Mapping[str, Array], coverage: float, risk: float | None
) -> CalibratedEstimate:
    """The fields in `found` have their rows first."""
    fields: dict[str, Any] = {**vars(estimate), "probs_stderr": None, "coverage": coverage, "risk": risk, **found}
    return placed(CalibratedEstimate(**fields), found)


def _resized(shape: Sequence[int | None]) -> list[int]:
    """A row's shape, for another number of values."""
    return [1 if size == 1 else -1 for size in shape]


def settle(calibration: Calibration | None, *, numbered: bool = False, **asked: Any) -> Settings:
    """The settings for a caller's options, None where it has none. `numbered` is for a command that reads files."""
    if calibration is None:
        return Settings.of(**asked)
    record, free = calibration._record, {name: asked.pop(name, None) for name in _FREE}
    # Content keys are not forced on a caller who gives row ids, as Ray's does.
    if numbered or record.row_keys == POSITION:
        free["row_keys"] = free["row_keys"] or record.row_keys
    if record.sampling.shared_masks:
        if free["seed"] not in (None, record.seed):
            raise OptionError(
                f"the calibration was made with shared masks, so it holds only for those of its seed, {record.seed}. "
                "Give that seed, or calibrate again."
            )
        free["seed"] = record.seed
    taps = (record.novelty.tensor,) if record.novelty else ()
    own = {"calibrated": True, "main_only": record.version == 1, "one_pass": record.method is not None, "taps": taps}
    # Result files record the sites, so they keep their stored spelling, and `main_only` says the rest.
    return Settings.of(**calibration.settings(**asked) | {"sites": record.sampling.sites}, **free, **own)


def record_of(calibration: Calibration) -> stored.Record[Fit]:
    """The contents, for onnxdrop's own use. Only the file's format is public."""
    return calibration._record
