"""Judging Monte Carlo uncertainty against what one plain pass gives."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from onnxdrop import model_io
from onnxdrop.calibration import fingerprints, fits
from onnxdrop.calibration.calibration import Calibration, record_of, settle
from onnxdrop.calibration.classifier import FEW_ERRORS
from onnxdrop.calibration.conformal import DEFAULT_COVERAGE, check_coverage
from onnxdrop.calibration.examples import Examples, Inputs, PathLike, label_column, open_unlabelled
from onnxdrop.calibration.fits import Fit, Raw
from onnxdrop.calibration.labels import check_class_names
from onnxdrop.calibration.observing import Observed, Problem, Progress, idle_notices, load_problem, observe, only_output
from onnxdrop.calibration.stored import Record
from onnxdrop.data import ReadOptions
from onnxdrop.data.labels import problem_of
from onnxdrop.engine.monte_carlo import sampler_for, settings_of
from onnxdrop.errors import InputError, OptionError
from onnxdrop.evaluation import metrics, scoring
from onnxdrop.evaluation.comparison import CANDIDATE, METHODS, compare, verdict
from onnxdrop.evaluation.evaluation import Evaluation
from onnxdrop.evaluation.evidence import Evidence, list_doubtful
from onnxdrop.passes.find import has_dropout

FOLDS = 5
FEWEST_ROWS = 10
# A whole run that is this brief is timed again: one stall would swamp it.
BRIEF_SECONDS = 0.1


def evaluate(
    model: model_io.Source,
    inputs: Inputs,
    labels: ArrayLike | PathLike,
    *,
    calibration: Calibration | PathLike | None = None,
    ood: Inputs | None = None,
    coverage: float | None = None,
    samples: int | None = None,
    sites: str | None = None,
    rate: float | str | None = None,
    task: str | Mapping[str, str] = "auto",
    output: str | None = None,
    tolerance: float | None = None,
    min_samples: int | None = None,
    class_names: Sequence[str] | None = None,
    read_options: ReadOptions | None = None,
    seed: int | None = 0,
    threads: int | None = None,
    device: str = "cpu",
    progress: Progress | None = None,
    rows: int | str | None = None,
    row_keys: str | None = None,
    shared_masks: bool = False,
    sure: float | None = None,
    precision: str | None = None,
) -> Evaluation:
    """Measure MC dropout and one plain pass on labelled rows, and say which is better.

    The arguments are those of `calibrate`, and:
        calibration: fixes the sampling settings, and holds both methods' fits. Without it, they are cross-fitted.
        ood: rows from outside the model's domain, in any form that `inputs` takes.
    """
    if coverage is not None:
        coverage = check_coverage(coverage)
    if not isinstance(calibration, Calibration | str | os.PathLike | None):
        raise OptionError(f"calibration must be a Calibration or its file's path, but is {calibration!r:.60}.")
    problem_type, class_names = problem_of(class_names), check_class_names(class_names)
    model = model_io.load(model)
    if calibration is not None and not isinstance(calibration, Calibration):
        calibration = Calibration.load(calibration)
    settings = settle(
        calibration, numbered=True, samples=samples, seed=seed, sites=sites, rate=rate, task=task,
        outputs=only_output(output), tolerance=tolerance, min_samples=min_samples, rows=rows, row_keys=row_keys,
        shared_masks=shared_masks, threads=threads, device=device, sure=sure, precision=precision,
        problem_type=problem_type,
    )  # fmt: skip
    record = record_of(calibration) if calibration else None
    coverage = coverage or (record.coverage if record else DEFAULT_COVERAGE)
    if calibration:
        calibration.check(model.sha256(), coverage)
        read_options, class_names = calibration.read_options(read_options), class_names or calibration.class_names
    sampler = sampler_for(model, settings)

    notices = idle_notices(settings.tolerance, min_samples)
    problem = load_problem(sampler, inputs, labels, read_options, class_names, notices)
    examples, count = problem.examples, problem.examples.count
    _check_size(problem, record, coverage)
    strangers = (
        None if ood is None else open_unlabelled(ood, label_column(labels, inputs), sampler.inputs, read_options)
    )
    ood_rows = strangers.count if strangers else 0
    share = count / (count + ood_rows)
    advance = progress or (lambda _: None)
    seen = observe(sampler, problem, examples, lambda done: advance(done * share), converge=True)
    seconds = seen.seconds
    for _ in range(3 if seconds.sum() < BRIEF_SECONDS else 0):
        seconds = np.minimum(seconds, observe(sampler, problem, examples, lambda _: None).seconds)
    unseen = observe(sampler, problem, strangers, lambda done: advance(done * (1 - share))) if strangers else None

    scored, measures = {}, {}
    for method in METHODS:
        scored[method], measures[method] = _measure(method, problem, seen, unseen, record, coverage, sampler.seed)
    comparisons = compare(measures, count, ood_rows, sampler.seed)
    word, summary = verdict(problem.classes, comparisons, seconds[0] / seconds[1])

    notices += [*examples.source.notices, *(strangers.source.notices if strangers else ()), *sampler.notices]
    if problem.classes and (errors := int(scored[CANDIDATE].risk.sum())) < FEW_ERRORS:
        notices.append(f"the model is wrong on {errors} of the rows, too few for reliable intervals. Give more rows.")
    spread = seen.sampled.spread.mean(axis=1)
    used = {"samples": sampler.samples, "seed": sampler.seed}
    numbers = {"rate": settings_of(sampler).rate, "tolerance": settings.tolerance}
    return Evaluation(
        verdict=word,
        summary=summary,
        task=problem.fit.task,
        output=problem.output,
        rows=count,
        ood_rows=ood_rows,
        coverage=coverage,
        settings=used
        | {"sites": settings.sites or ("existing" if has_dropout(model) else "auto")}
        | {name: value and float(value) for name, value in numbers.items()}
        | settings_of(sampler).extras(),
        cross_fitted=record is None,
        metrics=comparisons,
        seconds={"one_pass": float(seconds[1]), "monte_carlo": float(seconds[0])},
        warnings=(*_reuse_warnings(examples, record), *problem.warnings(seen.plain)),
        notices=tuple(dict.fromkeys(notices)),
        _evidence=Evidence(
            classes=problem.classes,
            scored=scored,
            spread=spread if problem.classes else np.sqrt(spread),
            convergence=seen.convergence,
            doubtful=list_doubtful(seen.sampled, scored[CANDIDATE], problem.labels, examples.captions, class_names),
        ),
    )


def _check_size(problem: Problem, record: Record[Fit] | None, coverage: float) -> None:
    if record is None:
        fits.check_rows(problem.examples.count, math.ceil(fits.fewest_rows(coverage) * FOLDS / (FOLDS - 1)), coverage)
    elif problem.examples.count < FEWEST_ROWS:
        raise InputError(
            f"{problem.examples.count} labelled rows are too few to evaluate on. Give at least {FEWEST_ROWS}."
        )
    elif problem.columns != record.columns:
        raise InputError(
            f"the calibration is for {record.columns} values a row, but these inputs give {problem.columns}. "
            "Calibrate on inputs of this shape."
        )


def _reuse_warnings(rows: Examples, record: Record[Fit] | None) -> list[str]:
    reused, exact = fingerprints.count_reused(rows.prints, record.fingerprints) if record else (0, True)
    if not reused:
        return []
    return [
        f"{'' if exact else 'at least '}{reused} of these {rows.count} rows were used to calibrate, which flatters the "
        "calibrated figures. Evaluate on other rows, or leave out the calibration to cross-fit on these."
    ]


def _measure(
    method: str,
    problem: Problem,
    seen: Observed,
    unseen: Observed | None,
    record: Record[Fit] | None,
    coverage: float,
    seed: int,
) -> tuple[scoring.Scored, dict[str, metrics.Metric]]:
    """Score one method. Out-of-distribution rows take the folds' fits in turn."""
    classes, sampled = problem.classes, method.startswith("monte_carlo")
    raw = seen.sampled if sampled else seen.plain
    folds: list[fits.Ints] = [np.arange(problem.examples.count)]
    fitted: Sequence[Fit | None] = [None]
    if method.endswith("calibrated") and record:
        fitted = [record.monte_carlo if sampled else record.one_pass]
    elif method.endswith("calibrated"):
        folds, fitted = _cross_fit(problem, raw, seen.plain if sampled else seen.sampled, seed)
    parts = [
        scoring.score(classes, raw.take(fold), problem.labels[fold], fit, coverage, sampled=sampled)
        for fold, fit in zip(folds, fitted, strict=True)
    ]
    rows = problem.examples.count
    if unseen:
        strange = unseen.sampled if sampled else unseen.plain
        raw = Raw(np.concatenate([raw.center, strange.center]), np.concatenate([raw.spread, strange.spread]))
    fit_of_row = np.arange(len(raw.center)) % len(fitted)
    for index, fold in enumerate(folds):
        fit_of_row[fold] = index
    ranking = scoring.ranks(classes, raw, fitted, fit_of_row, coverage)
    scored = dataclasses.replace(scoring.gather(parts, folds), ranking=ranking[:rows])
    found = scoring.metrics_of(scored)
    if unseen:
        outside = np.arange(len(ranking)) >= rows
        found["ood_auroc"] = metrics.auroc(ranking, outside)
        if method == "monte_carlo" and classes:
            found["ood_auroc_mutual_information"] = metrics.auroc(raw.spread[:, 0], outside)
    return scored, found


def _cross_fit(problem: Problem, raw: Raw, rival: Raw, seed: int) -> tuple[list[fits.Ints], list[Fit]]:
    """Folds, and for each a fit on the other folds' rows. The seed alone sets them, so all methods get the same."""
    folds = np.array_split(np.random.default_rng(seed % 2**64).permutation(len(problem.labels)), FOLDS)
    others = [np.concatenate(folds[:index] + folds[index + 1 :]) for index in range(FOLDS)]
    return folds, [problem.fit.fit(raw, problem.labels, *fits.split(rows, seed), rival) for rows in others]
