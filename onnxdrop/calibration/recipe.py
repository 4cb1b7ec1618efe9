"""Fitting what the options ask for. `calibrate` and the cross-fitting of `evaluate` share this."""

import math
from typing import NamedTuple

from onnxdrop.calibration.observing import Observed
from onnxdrop.calibration.problem import Problem
from onnxdrop.errors import InputError, OptionError
from onnxdrop.fits import risk as risks
from onnxdrop.fits.classifier import ClassifierFit
from onnxdrop.fits.dense import no_risk
from onnxdrop.fits.fit import Fit, Ints, Raw
from onnxdrop.fits.novelty import Novelty
from onnxdrop.options.decision import ADAPTIVE_SETS, Decision
from onnxdrop.signature import Array


class Features(NamedTuple):
    """The tensor in which novelty is measured, and whether it lies behind a hidden layer."""

    tensor: str
    is_hidden: bool


def check_recipe(decision: Decision, problem: Problem, share: float = 1) -> None:
    """Before the sampling. `share` is the part of the rows that one fit gets."""
    if problem.classes and decision.max_error is not None:
        raise OptionError("--max-error is for a regressor: a classifier's answer is right or wrong. Leave it out.")
    if not problem.classes and decision.sets == ADAPTIVE_SETS:
        raise OptionError("--sets is for a classifier: a regressor gets intervals. Leave it out.")
    if decision.risk is None:
        return
    if problem.label_sample:
        raise no_risk(problem.over)
    if not problem.classes and decision.max_error is None:
        raise OptionError("for a regressor, --risk needs --max-error: the error beyond which an answer is wrong.")
    if (count := len(problem.rows)) < (needed := math.ceil(risks.rows_needed(decision.risk) / share)):
        raise InputError(
            f"{count} labelled rows are too few: a risk of {decision.risk:g} needs at least {needed:,}, and more if "
            "the model makes mistakes. Give more rows, or ask for a higher --risk."
        )


def fit_novelty(decision: Decision, seen: Observed, features: Features | None, tuning: Ints) -> Novelty | None:
    if features is None or seen.features is None:
        return None
    fit = Novelty.fit if features.is_hidden else Novelty.fit_pooled
    return fit(features.tensor, seen.features[tuning], decision.false_alarm)


def fit_method(
    decision: Decision, problem: Problem, raw: Raw, rival: Raw, halves: tuple[Ints, Ints], novel: Array | None
) -> Fit:
    """`halves` holds rows, also where the predictions are those of their pixels or tokens."""
    labels, held_out, is_adaptive = problem.labels, problem.entries(halves[1]), decision.sets == ADAPTIVE_SETS
    fit = problem.fit.fit(raw, labels, problem.entries(halves[0]), held_out, rival)
    if isinstance(fit, ClassifierFit) and problem.label_sample:
        with_sets = fit.with_adaptive_sets if is_adaptive else fit.with_sets_by_row
        return with_sets(raw.take(held_out), labels[held_out], problem.label_sample.owner[held_out])
    if isinstance(fit, ClassifierFit) and is_adaptive:
        fit = fit.with_adaptive_sets(raw.take(held_out), labels[held_out])
    return fit.with_risk(raw, labels, *halves, novel, decision.max_error)
