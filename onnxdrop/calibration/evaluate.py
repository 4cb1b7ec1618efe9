"""Judging Monte Carlo uncertainty against what one plain pass gives."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onnxdrop import model_io
from onnxdrop.calibration import fingerprints, fits, metrics, scoring
from onnxdrop.calibration.calibration import Calibration, record_of
from onnxdrop.calibration.comparison import CANDIDATE, METHODS, compare, verdict
from onnxdrop.calibration.conformal import DEFAULT_COVERAGE, check_coverage
from onnxdrop.calibration.evaluation import Evaluation
from onnxdrop.calibration.evidence import Evidence, list_doubtful
from onnxdrop.calibration.fits import Fit, Labels
from onnxdrop.calibration.labels import check_class_names
from onnxdrop.calibration.observing import (
    Observed,
    Problem,
    Progress,
    chance_notices,
    idle_notices,
    observe,
    only_output,
    pose,
)
from onnxdrop.calibration.outputs import Raw
from onnxdrop.calibration.rows import Inputs, PathLike, Rows, label_column, open_unlabelled
from onnxdrop.calibration.stored import Record
from onnxdrop.data import ReadOptions
from onnxdrop.errors import InputError, OptionError
from onnxdrop.mc.monte_carlo import MonteCarlo
from onnxdrop.passes.find import has_dropout

FOLDS = 5
FEWEST_ROWS = 10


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
    rate: float | None = None,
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
) -> Evaluation:
    """Measure MC dropout and one plain pass on labelled rows, and say which is better.

    The arguments are those of `calibrate`, and:
        calibration: fixes the sampling settings, and holds both methods' fits. Without it, they are cross-fitted.
        ood: rows from outside the model's domain, in any form that `inputs` takes.
    """
    settings: dict[str, Any] = {"task": task, "samples": samples, "sites": sites, "rate": rate}
    settings |= {"tolerance": tolerance, "min_samples": min_samples, "outputs": only_output(output)}
    if coverage is not None:
        coverage = check_coverage(coverage)
    if not isinstance(calibration, Calibration | str | os.PathLike | None):
        raise OptionError(f"calibration must be a Calibration or its file's path, but is {calibration!r:.60}.")
    class_names = check_class_names(class_names)
    model = model_io.load(model)
    if calibration is None:
        record, coverage = None, coverage or DEFAULT_COVERAGE
        given = {name: value for name, value in settings.items() if value is not None}
        sampler = MonteCarlo(model, seed=seed, threads=threads, device=device, **given)
        settings["sites"] = sites or ("existing" if has_dropout(model) else "auto")
    else:
        calibration = calibration if isinstance(calibration, Calibration) else Calibration.load(calibration)
        record, settings = record_of(calibration), calibration.settings(**settings)
        coverage = coverage or record.coverage
        sampler = calibration.monte_carlo(model, seed=seed, threads=threads, device=device)
        calibration.check(sampler.model_hash, coverage)

    notices = idle_notices(settings["tolerance"], min_samples)
    problem = pose(sampler, inputs, labels, read_options, class_names, notices)
    rows = problem.rows
    _check_size(problem, record, coverage)
    strangers = (
        None if ood is None else open_unlabelled(ood, label_column(labels, inputs), sampler.inputs, read_options)
    )
    ood_rows = strangers.count if strangers else 0
    share = rows.count / (rows.count + ood_rows)
    advance = progress or (lambda _: None)
    seen = observe(sampler, problem, rows, lambda done: advance(done * share), converge=True)
    unseen = observe(sampler, problem, strangers, lambda done: advance(done * (1 - share))) if strangers else None

    scored, measures = {}, {}
    for method in METHODS:
        scored[method], measures[method] = _measure(method, problem, seen, unseen, record, coverage, sampler.seed)
    comparisons = compare(measures, rows.count, ood_rows, sampler.seed)
    word, summary = verdict(problem.task, comparisons, seen.sampled_seconds / seen.plain_seconds)

    notices += [*rows.notices, *(strangers.notices if strangers else ()), *sampler.notices]
    if problem.task == "classification" and (errors := int(scored[CANDIDATE].risk.sum())) < fits.FEW_ERRORS:
        notices.append(f"the model is wrong on {errors} of the rows, too few for reliable intervals. Give more rows.")
    spread = seen.sampled.spread.mean(axis=1)
    return Evaluation(
        verdict=word,
        summary=summary,
        task=problem.task,
        output=problem.output,
        rows=rows.count,
        ood_rows=ood_rows,
        coverage=coverage,
        settings={"samples": sampler.samples, "seed": sampler.seed, "sites": settings["sites"]}
        | {name: None if settings[name] is None else float(settings[name]) for name in ("rate", "tolerance")},
        cross_fitted=record is None,
        metrics=comparisons,
        seconds={"one_pass": seen.plain_seconds, "monte_carlo": seen.sampled_seconds},
        warnings=(*_reuse_warnings(rows, record), *chance_notices(problem, seen.plain)),
        notices=tuple(dict.fromkeys(notices)),
        _evidence=Evidence(
            task=problem.task,
            scored=scored,
            spread=spread if problem.task == "classification" else np.sqrt(spread),
            convergence=seen.convergence,
            doubtful=list_doubtful(
                problem.task, seen.sampled, scored[CANDIDATE], problem.labels, rows.captions, class_names
            ),
        ),
    )


def _check_size(problem: Problem, record: Record | None, coverage: float) -> None:
    if record is None:
        fits.check_rows(problem.rows.count, math.ceil(fits.fewest_rows(coverage) * FOLDS / (FOLDS - 1)), coverage)
    elif problem.rows.count < FEWEST_ROWS:
        raise InputError(f"{problem.rows.count} labelled rows are too few to evaluate on. Give at least {FEWEST_ROWS}.")
    elif problem.columns != record.columns:
        raise InputError(
            f"the calibration is for {record.columns} values a row, but these inputs give {problem.columns}. "
            "Calibrate on inputs of this shape."
        )


def _reuse_warnings(rows: Rows, record: Record | None) -> list[str]:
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
    record: Record | None,
    coverage: float,
    seed: int,
) -> tuple[scoring.Scored, dict[str, metrics.Metric]]:
    """Score one method. Out-of-distribution rows take the folds' fits in turn."""
    task, sampled = problem.task, method.startswith("monte_carlo")
    raw = seen.sampled if sampled else seen.plain
    folds: list[fits.Ints] = [np.arange(problem.rows.count)]
    fitted: Sequence[Fit | None] = [None]
    if method.endswith("calibrated") and record:
        fitted = [record.monte_carlo if sampled else record.one_pass]
    elif method.endswith("calibrated"):
        folds, fitted = _cross_fit(task, raw, seen.plain if sampled else seen.sampled, problem.labels, seed)
    parts = [
        scoring.score(task, raw.take(fold), problem.labels[fold], fit, coverage, sampled=sampled)
        for fold, fit in zip(folds, fitted, strict=True)
    ]
    rows = problem.rows.count
    if unseen:
        strange = unseen.sampled if sampled else unseen.plain
        raw = Raw(np.concatenate([raw.center, strange.center]), np.concatenate([raw.spread, strange.spread]))
    fit_of_row = np.arange(len(raw.center)) % len(fitted)
    for index, fold in enumerate(folds):
        fit_of_row[fold] = index
    ranking = scoring.ranks(task, raw, fitted, fit_of_row)
    scored = dataclasses.replace(scoring.gather(parts, folds), ranking=ranking[:rows])
    found = scoring.metrics_of(task, scored)
    if unseen:
        outside = np.arange(len(ranking)) >= rows
        found["ood_auroc"] = metrics.auroc(ranking, outside)
        if method == "monte_carlo" and task == "classification":
            found["ood_auroc_mutual_information"] = metrics.auroc(raw.spread[:, 0], outside)
    return scored, found


def _cross_fit(task: str, raw: Raw, rival: Raw, labels: Labels, seed: int) -> tuple[list[fits.Ints], list[Fit]]:
    """Folds, and for each a fit on the other folds' rows. The seed alone sets them, so all methods get the same."""
    folds = np.array_split(np.random.default_rng(seed % 2**64).permutation(len(labels)), FOLDS)
    others = [np.concatenate(folds[:index] + folds[index + 1 :]) for index in range(FOLDS)]
    return folds, [fits.fit(task, raw, labels, *fits.split(rows, seed), rival) for rows in others]
