"""A fitted calibration: the settings that it holds for, and how it applies to an estimate."""

import dataclasses
import functools
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from onnxdrop import model_io
from onnxdrop.calibration import stored
from onnxdrop.calibration.conformal import check_coverage
from onnxdrop.calibration.fits import ClassifierFit
from onnxdrop.calibration.outputs import check_task, from_estimate, like_output
from onnxdrop.errors import InputError, OptionError
from onnxdrop.mc.estimate import Estimate, Floats

if TYPE_CHECKING:
    from onnxdrop.mc.export import ExportReport
    from onnxdrop.mc.monte_carlo import MonteCarlo
    from onnxdrop.passes.result import Result

_FIELDS = ("prediction_set", "predictive_std", "lower", "upper", "abstain")


@dataclass(frozen=True, kw_only=True)
class CalibratedEstimate(Estimate):
    """An estimate whose `probs` and `entropy` are calibrated. Its other inherited fields stay as they were sampled.

    Attributes:
        coverage: the share of rows whose set or interval should hold the truth.
        prediction_set: for classifiers, bool [rows, classes]; [rows, 2] for a one-logit head. A set can be empty.
        predictive_std: for regressors, the calibrated standard deviation of the truth around `mean`.
        lower: with `upper`, the conformal interval, shaped as `mean`. It holds for all of a row's targets at once.
        abstain: bool [rows]. The set does not hold exactly one class, or the interval is unusually wide.
    """

    coverage: float
    abstain: NDArray[np.bool_]
    prediction_set: NDArray[np.bool_] | None = None
    predictive_std: Floats | None = None
    lower: Floats | None = None
    upper: Floats | None = None

    def fields(self) -> dict[str, NDArray[Any]]:
        return super().fields() | {name: value for name in _FIELDS if (value := getattr(self, name)) is not None}

    def row_axis_of(self, field: str) -> int | None:
        return 0 if field in ("prediction_set", "abstain") else super().row_axis_of(field)


class Calibration:
    """What `calibrate` returns and `Calibration.load` reads. It holds for one output of one model."""

    def __init__(self, record: stored.Record) -> None:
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

    def settings(self, **asked: Any) -> dict[str, Any]:
        """The arguments of MonteCarlo that the calibration holds for. The seed, threads and device are free.

        `asked` holds a caller's own values for them, None where it has none. One that differs is an error.
        """
        fixed = dataclasses.asdict(self._record.sampling) | {"outputs": [self.output]}
        for name, value in asked.items():
            if not self._agrees(name, value, fixed[name]):
                made = f"without {name}" if fixed[name] is None else f"with {name} {fixed[name]}"
                raise OptionError(
                    f"the calibration was made {made}, and does not hold for {name} {value}. "
                    "Leave that option out, or calibrate again with it."
                )
        return fixed

    def monte_carlo(
        self, model: model_io.Source, *, seed: int | None = 0, threads: int | None = None, device: str = "cpu"
    ) -> "MonteCarlo":
        """A sampler with the calibrated settings. Any model but the calibrated one is refused."""
        from onnxdrop.mc.monte_carlo import MonteCarlo

        loaded = model_io.load(model)
        self.check(loaded.sha256())
        return MonteCarlo(loaded, seed=seed, threads=threads, device=device, **self.settings())

    def mc_export(
        self, model: model_io.Source, *, coverage: float | None = None, seed: int = 0, portable: bool = False
    ) -> "Result[ExportReport]":
        """As `onnxdrop.mc_export`, with the calibrated settings, and with outputs that are what `apply` gives."""
        from onnxdrop.calibration.baking import calibrated_fields
        from onnxdrop.mc.export import build_export

        loaded, fixed, coverage = model_io.load(model), self._record.sampling, self._coverage(coverage)
        self.check(loaded.sha256(), coverage)
        if fixed.tolerance is not None:
            raise OptionError(
                f"the calibration was made with a tolerance of {fixed.tolerance:g}, but an exported model always draws "
                "every sample. Calibrate again without --tolerance."
            )
        amend = functools.partial(calibrated_fields, self._record, coverage)
        built = build_export(
            loaded, fixed.samples, seed, fixed.sites, fixed.rate, fixed.task, [self.output], portable, amend
        )
        built.report = dataclasses.replace(built.report, coverage=coverage)
        return built

    def check(self, model_hash: str, coverage: float | None = None) -> None:
        """Refuse another model, or a coverage that the held-out rows cannot support."""
        if model_hash != self._record.model_hash:
            raise InputError(
                f"the calibration was made for another model: it expects the hash {self._record.model_hash[:16]}, "
                f"but this model has {model_hash[:16]}. Run `onnxdrop calibrate` on this model."
            )
        self._record.monte_carlo.conformal.threshold(self._coverage(coverage))

    def apply(self, estimate: Estimate, *, coverage: float | None = None) -> CalibratedEstimate:
        """Calibrate an estimate of `output`. The coverage defaults to the one given to `calibrate`."""
        if isinstance(estimate, CalibratedEstimate):
            raise OptionError("the estimate is already calibrated. Give the one that MonteCarlo.run returned.")
        if not isinstance(estimate, Estimate):
            raise OptionError(
                f"apply takes one Estimate, but got a {type(estimate).__name__}. "
                f"Give `mc.run(inputs)[{self.output!r}]`."
            )
        coverage = self._coverage(coverage)
        fit, raw = self._record.monte_carlo, from_estimate(estimate, self.output)
        expected = (check_task(self._record.sampling.task, self.output), self._record.columns)
        if (estimate.task, raw.center.shape[1]) != expected:
            raise InputError(
                f"the calibration is for {expected[0]} with {expected[1]} values a row, but the estimate is for "
                f"{estimate.task} with {raw.center.shape[1]}. Give the estimate of output {self.output!r}."
            )
        self._check_samples(estimate)
        fields = {field.name: getattr(estimate, field.name) for field in dataclasses.fields(estimate)}
        if isinstance(fit, ClassifierFit):
            assert estimate.entropy is not None
            log_probs = fit.log_probs(raw)
            probs, sets = np.exp(log_probs), fit.sets(log_probs, coverage)
            fields["probs"] = like_output(probs if probs.size == estimate.mean.size else probs[:, 1:], estimate)
            fields["probs_stderr"] = None
            fields["entropy"] = -(probs * log_probs).sum(axis=1).reshape(estimate.entropy.shape)
            return CalibratedEstimate(**fields, coverage=coverage, prediction_set=sets, abstain=fit.abstains(sets))
        std = fit.std(raw)
        reach = fit.conformal.threshold(coverage) * std
        return CalibratedEstimate(
            **fields,
            coverage=coverage,
            predictive_std=like_output(std, estimate),
            lower=like_output(raw.center - reach, estimate),
            upper=like_output(raw.center + reach, estimate),
            abstain=fit.abstains(std),
        )

    def _agrees(self, name: str, asked: Any, fixed: Any) -> bool:
        if asked in (None, "auto", {self.output: fixed}, {self.output: "auto"}):
            return True
        if name == "sites" and fixed is not None:
            from onnxdrop.passes.sites.spec import AUTO, Spec, parse

            # `calibrate` stores `auto` as the kinds that it stood for.
            wanted, made = parse(asked), parse(fixed)
            same = wanted == made and list(wanted.patterns) == list(made.patterns)
            return same or wanted == Spec({AUTO: None}, last=made.last)
        return bool((list(asked) if name == "outputs" else asked) == fixed)

    def _coverage(self, asked: float | None) -> float:
        return self._record.coverage if asked is None else check_coverage(asked)

    def _check_samples(self, estimate: Estimate) -> None:
        """The number of samples is the one setting that an estimate shows."""
        fixed, used = self._record.sampling, estimate.samples_used
        for count in used[used != fixed.samples if fixed.tolerance is None else used > fixed.samples][:1]:
            raise InputError(
                f"the calibration holds for {fixed.samples} samples, but the estimate has a row of {count}. "
                "Sample with `calibration.monte_carlo(model)`, which has the calibrated settings."
            )


def record_of(calibration: Calibration) -> stored.Record:
    """The contents, for onnxdrop's own use. Only the file's format is public."""
    return calibration._record
