"""Fitting what the options ask for. `calibrate` and the cross-fitting of `evaluate` share this."""

import math
from dataclasses import replace

from onnxdrop.calibration.observing import Observed
from onnxdrop.calibration.problem import Problem
from onnxdrop.errors import InputError, OptionError
from onnxdrop.fits import risk as risks
from onnxdrop.fits.classifier import Cases, ClassifierFit
from onnxdrop.fits.dense import no_risk
from onnxdrop.fits.detector import DetectorFit
from onnxdrop.fits.features import Features, find_inner, is_hidden
from onnxdrop.fits.fit import Fit, Ints, Raw
from onnxdrop.fits.novelty import Novelty
from onnxdrop.graph.endings import LOGITS
from onnxdrop.options.decision import ADAPTIVE_SETS, EACH_CLASS, Decision
from onnxdrop.predict.predictor import Predictor
from onnxdrop.signature import Array
from onnxdrop.tasks.common.task import CLASSES, LABELS, OBJECTS, PIXELS, ROWS


def check_recipe(decision: Decision, problem: Problem, share: float = 1) -> None:
    """Before the sampling. `share` is the part of the rows that one fit gets."""
    if problem.classes and decision.max_error is not None:
        raise OptionError("--max-error is for a regressor: a classifier's answer is right or wrong. Leave it out.")
    if problem.fit.calibrator != CLASSES and decision.sets == ADAPTIVE_SETS:
        raise OptionError("--sets is for a classifier whose classes exclude each other. Leave it out.")
    if decision.recall and not (
        problem.fit.calibrator in (LABELS, OBJECTS) or (problem.classes and problem.over == PIXELS)
    ):
        kind = f"one class for each of its {problem.over}" if problem.classes else "values"
        raise OptionError(
            f"--recall is for multilabel outputs, masks and boxes, but this output has {kind}. Give that share as "
            "--coverage, or give --task multilabel if each score stands for a label of its own."
        )
    if decision.risk is None:
        return
    if problem.over != ROWS:
        raise no_risk(problem.over)
    if not problem.classes and decision.max_error is None:
        raise OptionError("for a regressor, --risk needs --max-error: the error beyond which an answer is wrong.")
    if (count := len(problem.rows)) < (needed := math.ceil(risks.rows_needed(decision.risk) / share)):
        raise InputError(
            f"{count} labelled rows are too few: a risk of {decision.risk:g} needs at least {needed:,}, and more if "
            "the model makes mistakes. Give more rows, or ask for a higher --risk."
        )


def find_features(predictor: Predictor, problem: Problem) -> Features | None:
    """Logits count only where the classes exclude each other."""
    if problem.over != ROWS:
        return None
    inner = find_inner(predictor.model, problem.output)
    logits = problem.output if predictor.task_of(problem.output).kind == LOGITS else inner.logits
    if inner.features is None:
        return None
    is_exclusive = problem.fit.calibrator == CLASSES
    return Features(inner.features, is_hidden(predictor.model, inner.features), logits if is_exclusive else None)


def fit_novelty(
    decision: Decision, seen: Observed, features: Features | None, halves: tuple[Ints, Ints]
) -> Novelty | None:
    if features is None or not seen.taps:
        return None
    return Novelty.fit(features, seen.taps[: len(features.taps)], halves, decision.false_alarm)


def fit_method(
    decision: Decision,
    problem: Problem,
    seen: Observed,
    halves: tuple[Ints, Ints],
    novel: Array | None,
    *,
    sampled: bool,
) -> Fit:
    """Of the samples, or else of the plain pass. `halves` holds rows, also where pixels or tokens are labelled."""
    raw, labels, sample = seen.of(sampled=sampled), problem.labels, problem.label_sample
    tuning, held_out = map(problem.entries, halves)
    fit = problem.fit.fit(raw, labels, tuning, held_out, seen.of(sampled=not sampled), sample.owner if sample else None)
    if isinstance(fit, DetectorFit):
        return _with_goals(replace(fit, least=(problem.least,) * problem.columns), decision, problem, raw, halves)
    if isinstance(fit, ClassifierFit):
        cases = of_classes = sample.cases(raw, halves[1]) if sample else Cases(raw.take(held_out), labels[held_out])
        if sample and sample.strata and seen.strata:
            of_classes = sample.strata.cases(seen.strata.of(sampled=sampled), halves[1])
        if decision.sets == ADAPTIVE_SETS:
            fit = fit.with_sets(cases, adaptive=True)
        if decision.cover == EACH_CLASS:
            fit = fit.with_class_sets(of_classes)
        if decision.recall:
            fit = fit.with_recall(decision.recall, of_classes, by_class=decision.cover == EACH_CLASS)
    return fit if sample else fit.with_risk(raw, labels, *halves, novel, decision.max_error)


def _with_goals(
    fit: DetectorFit, decision: Decision, problem: Problem, raw: Raw, halves: tuple[Ints, Ints]
) -> DetectorFit:
    """The recall comes first, since the margins are for the objects that are then listed."""
    tuning, held_out = ((raw.take(rows), problem.labels[rows]) for rows in halves)
    by_class = decision.cover == EACH_CLASS
    if decision.recall:
        names = problem.annotations.names if problem.annotations else None
        fit = fit.with_recall(decision.recall, fit.judged(*held_out), names, by_class=by_class)
    fit = fit.with_blend(fit.judged(*tuning), decision.coverage)
    return fit.with_margins(fit.judged(*held_out), decision.coverage, by_class=by_class)
