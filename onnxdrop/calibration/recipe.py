"""What to fit, and fitting it. `calibrate` and the cross-fitting of `evaluate` share this."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Final

from onnxdrop.calibration import risk as risks
from onnxdrop.calibration.classifier import ClassifierFit
from onnxdrop.calibration.conformal import check_risk, check_share
from onnxdrop.calibration.fits import Fit, Ints, Raw
from onnxdrop.calibration.novelty import DEFAULT_FALSE_ALARM, Novelty
from onnxdrop.calibration.observing import Observed
from onnxdrop.calibration.places import no_risk
from onnxdrop.calibration.problem import Problem
from onnxdrop.calibration.tables import HEADS
from onnxdrop.errors import InputError, OptionError
from onnxdrop.signature import Array

MC, ONE_PASS = "mc", "one-pass"
_SETS: Final = ("lac", "aps")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The arguments of `calibrate` that have these names."""

    risk: float | None = None
    max_error: float | None = None
    sets: str = "lac"
    head: str | None = None
    false_alarm: float = DEFAULT_FALSE_ALARM

    def __post_init__(self) -> None:
        object.__setattr__(self, "risk", check_risk(self.risk))
        object.__setattr__(self, "false_alarm", check_share(self.false_alarm, "false-alarm rate", DEFAULT_FALSE_ALARM))
        for name, value, known in (("sets", self.sets, _SETS), ("head", self.head, (None, *HEADS))):
            if value not in known:
                raise OptionError(f"{name} must be {' or '.join(filter(None, known))}, but is {value!r}.")
        if (error := self.max_error) is not None:
            if not (isinstance(error, Real) and 0 < error < math.inf):
                raise OptionError(f"max_error must be a number above 0, in the targets' units, but is {error!r}.")
            object.__setattr__(self, "max_error", float(error))

    def check(self, problem: Problem, share: float = 1) -> None:
        """Before the sampling. `share` is the part of the rows that one fit gets."""
        if problem.classes and self.max_error is not None:
            raise OptionError("--max-error is for a regressor: a classifier's answer is right or wrong. Leave it out.")
        if not problem.classes and self.sets != _SETS[0]:
            raise OptionError("--sets is for a classifier: a regressor gets intervals. Leave it out.")
        if self.risk is None:
            return
        if problem.places:
            raise no_risk(problem.over)
        if not problem.classes and self.max_error is None:
            raise OptionError("for a regressor, --risk needs --max-error: the error beyond which an answer is wrong.")
        if (count := problem.examples.count) < (needed := math.ceil(risks.rows_needed(self.risk) / share)):
            raise InputError(
                f"{count} labelled rows are too few: a risk of {self.risk:g} needs at least {needed:,}, and more if "
                "the model makes mistakes. Give more rows, or ask for a higher --risk."
            )

    def novelty(self, seen: Observed, tensor: str | None, tuning: Ints) -> Novelty | None:
        return (
            Novelty.fit(tensor, seen.features[tuning], self.false_alarm)
            if tensor and seen.features is not None
            else None
        )

    def fit(self, problem: Problem, raw: Raw, rival: Raw, halves: tuple[Ints, Ints], novel: Array | None) -> Fit:
        """`halves` holds rows, also where the predictions are those of their pixels or tokens."""
        labels, held_out = problem.labels, problem.entries(halves[1])
        fit = problem.fit.fit(raw, labels, problem.entries(halves[0]), held_out, rival)
        if isinstance(fit, ClassifierFit) and problem.places:
            with_sets = fit.with_adaptive_sets if self.sets == "aps" else fit.with_sets_by_row
            return with_sets(raw.take(held_out), labels[held_out], problem.places.owner[held_out])
        if isinstance(fit, ClassifierFit) and self.sets == "aps":
            fit = fit.with_adaptive_sets(raw.take(held_out), labels[held_out])
        return fit.with_risk(raw, labels, *halves, novel, self.max_error)
