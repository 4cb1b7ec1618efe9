"""Judging Monte Carlo uncertainty against what one plain pass gives."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onnxdrop import model_io
from onnxdrop.calibration import fingerprints, fits
from onnxdrop.calibration.calibration import Calibration, record_of, settle
from onnxdrop.calibration.classifier import FEW_ERRORS
from onnxdrop.calibration.conformal import DEFAULT_COVERAGE, check_coverage
from onnxdrop.calibration.examples import Examples, Inputs, PathLike, label_column, open_unlabelled
from onnxdrop.calibration.features import Inner, find_inner
from onnxdrop.calibration.fits import Fit
from onnxdrop.calibration.novelty import DEFAULT_FALSE_ALARM
from onnxdrop.calibration.observing import Progress, idle_notices, observe, with_taps
from onnxdrop.calibration.places import PIXELS, ROWS, check_ignore_index, guarantee
from onnxdrop.calibration.problem import Problem, load_problem, only_output
from onnxdrop.calibration.recipe import MC, ONE_PASS, Recipe
from onnxdrop.calibration.stored import Record
from onnxdrop.data import ReadOptions
from onnxdrop.data.labels import check_class_names, problem_of
from onnxdrop.engine.monte_carlo import sampler_for, settings_of, task_of
from onnxdrop.engine.settings import Settings
from onnxdrop.errors import InputError, OptionError
from onnxdrop.evaluation import places as by_place
from onnxdrop.evaluation.comparison import METHODS, MOST_RESAMPLES, compare, verdict
from onnxdrop.evaluation.contest import FOLDS, Contest
from onnxdrop.evaluation.deploying import calibrate_command, spelled_out
from onnxdrop.evaluation.evaluation import Evaluation
from onnxdrop.evaluation.evidence import Evidence, list_doubtful
from onnxdrop.evaluation.groups import check_groups, column_cells, groups
from onnxdrop.evaluation.unknown import detections
from onnxdrop.graph.endings import LOGITS
from onnxdrop.passes.find import has_dropout
from onnxdrop.pipeline.opening import names_for
from onnxdrop.tasks.classes import Segmentation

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
    risk: float | None = None,
    max_error: float | None = None,
    sets: str | None = None,
    head: str | None = None,
    by: str | ArrayLike | None = None,
    ignore_index: int | None = None,
) -> Evaluation:
    """Measure MC dropout and one plain pass on labelled rows, and say which is better.

    The arguments are those of `calibrate`, and:
        calibration: fixes the sampling settings, and holds both methods' fits. Without it, they are cross-fitted.
        ood: rows from outside the model's domain, in any form that `inputs` takes.
        by: a column of `inputs`, or an array, that puts each row in a group.
    """
    ignore_index = check_ignore_index(ignore_index)
    if coverage is not None:
        coverage = check_coverage(coverage)
    if not isinstance(calibration, Calibration | str | os.PathLike | None):
        raise OptionError(f"calibration must be a Calibration or its file's path, but is {calibration!r:.60}.")
    told: dict[str, object] = {
        "labels": labels,
        "class_names": getattr(class_names, "source", None) or check_class_names(class_names),
    }
    problem_type, class_names = problem_of(class_names), check_class_names(class_names)
    given_model, model = model, model_io.load(model)
    task = "regression" if head and task == "auto" else task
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
    recipe = _recipe(record, risk=risk, max_error=max_error, sets=sets, head=head)
    if calibration:
        calibration.check(model.sha256(), coverage, recipe.risk)
        read_options, class_names = calibration.read_options(read_options), class_names or calibration.class_names
        ignore_index = record_of(calibration).ignore_index if ignore_index is None else ignore_index
    sampler = sampler_for(model, settings)

    notices = idle_notices(settings.tolerance, min_samples)
    grouped = read_options
    if isinstance(by, str):
        if isinstance(inputs, Mapping):
            raise OptionError("by names a column, but the inputs are arrays. Give an array of the rows' groups.")
        grouped = read_options or ReadOptions()
        grouped = dataclasses.replace(grouped, keep_columns=",".join(filter(None, (by, grouped.keep_columns))))
    class_names = names_for(settings.listed, class_names, read_options)
    problem = load_problem(sampler, inputs, labels, grouped, class_names, notices, recipe.head, ignore_index)
    examples, count, places = problem.examples, problem.examples.count, problem.places
    if places and ood is not None:
        raise OptionError(
            f"--ood needs one answer a row, but the model has one for each of a row's {problem.over}. Leave it out."
        )
    _check_size(problem, record, coverage)
    if record is None:
        recipe.check(problem, 1 - 1 / FOLDS)
    cells = (
        None
        if by is None
        else check_groups(column_cells(by, examples) if isinstance(by, str) else np.asarray(by), count)
    )
    column = label_column(labels, inputs)
    strangers = None if ood is None else open_unlabelled(ood, column, sampler.inputs, read_options, grouped)
    ood_rows = strangers.count if strangers else 0

    settings, needs_features = settings_of(sampler), ood_rows or recipe.risk or not problem.classes
    inner = find_inner(model, problem.output) if needs_features else Inner(None, None)
    tensor = inner.features if record is None else record.novelty.tensor if record.novelty else None
    tensor = tensor if needs_features else None
    is_logits = task_of(sampler, problem.output).kind == LOGITS
    tapped_logits = inner.logits if ood_rows and problem.classes and not is_logits else None
    if (taps := tuple(filter(None, (tensor, tapped_logits)))) != settings.taps:
        notices += sampler.notices
        sampler = with_taps(model, settings, problem, taps)
    tapped = dict(zip(settings_of(sampler).taps, settings_of(sampler).tapped, strict=True))
    logits = problem.output if is_logits and ood_rows else tapped.get(tapped_logits or "")

    share = count / (count + ood_rows)
    advance = progress or (lambda _: None)
    seen = observe(sampler, problem, examples, lambda done: advance(done * share), converge=True, logits=logits)
    seconds = seen.seconds
    for _ in range(3 if seconds.sum() < BRIEF_SECONDS else 0):
        seconds = np.minimum(seconds, observe(sampler, problem, examples, lambda _: None).seconds)
    every = seen
    if strangers:
        every = seen.before(
            observe(sampler, problem, strangers, lambda done: advance(done * (1 - share)), logits=logits)
        )

    methods = [name for name in METHODS if name.startswith("one_pass") or not settings.one_pass]
    contest = Contest(problem, every, record, recipe, tensor, coverage, sampler.seed)
    scored, measures = {}, {}
    for method in methods:
        scored[method], measures[method] = contest.measure(method, deployed=method == methods[-1])
    resamples, lead = by_place.RESAMPLES if places else MOST_RESAMPLES, scored[methods[-1]]
    comparisons = compare(measures, len(problem.rows), ood_rows, sampler.seed, resamples)
    if settings.one_pass:
        word, summary = "one pass", "one pass. The calibration draws no samples: to compare with MC, leave it out."
    else:
        word, summary = verdict(problem.classes, comparisons, seconds[0] / seconds[1], recipe.head is not None)
    told |= {"coverage": None if coverage == DEFAULT_COVERAGE else coverage, "output_name": output}
    told |= {"ignore_index": ignore_index}
    if record:
        told |= {"class_names": told["class_names"] or record.class_names} | _novelty_flags(record)
    told |= _flags(word == "better", settings, recipe)
    command = calibrate_command(given_model, inputs, told, spelled_out(grouped, examples.source))
    summary += f" To deploy {'MC' if word == 'better' else 'one pass'}: {command}"

    notices += [*examples.source.notices, *(strangers.source.notices if strangers else ()), *sampler.notices]
    if recipe.risk and lead.abstain is not None and lead.abstain.all():
        notices.append(f"these rows are too few to show a risk of {recipe.risk:g}, so all abstain. Give more rows.")
    if problem.classes and (errors := int(lead.risk.sum())) < FEW_ERRORS:
        notices.append(
            f"the model is wrong on {errors} of the {problem.over}, too few for reliable intervals. Give more rows."
        )
    if places:
        notices.append(by_place.basis(places))
    if record and record.over and record.over != problem.over:
        notices.append(f"the calibration's coverage is over {record.over}, and may not hold over these {problem.over}.")
    tallies = dict(zip(("monte_carlo", "one_pass"), seen.tallies, strict=True)) if problem.over == PIXELS else {}
    spread = seen.sampled.spread.mean(axis=1)
    used = {"samples": sampler.samples, "seed": sampler.seed}
    numbers = {"rate": settings_of(sampler).rate, "tolerance": settings.tolerance}
    return Evaluation(
        verdict=word,
        summary=summary,
        task=Segmentation.name if problem.over == PIXELS else problem.fit.task,
        output=problem.output,
        rows=count,
        ood_rows=ood_rows,
        coverage=coverage,
        settings=used
        | {"sites": settings.sites or ("none" if settings.one_pass else "existing" if has_dropout(model) else "auto")}
        | {name: value and float(value) for name, value in numbers.items()}
        | settings_of(sampler).extras(),
        cross_fitted=record is None,
        metrics=comparisons,
        seconds={"one_pass": float(seconds[1]), "monte_carlo": float(seconds[0])},
        warnings=(*_reuse_warnings(examples, record), *problem.warnings(seen.plain)),
        notices=tuple(dict.fromkeys(notices)),
        risk=recipe.risk,
        ood_scores=detections(contest.ood_scores(methods), count, ood_rows, sampler.seed) if ood_rows else {},
        groups={} if cells is None else groups(cells, lead, places),
        over=problem.over,
        guarantee=guarantee(record.over or ROWS if record else problem.over, coverage),
        class_iou=by_place.class_iou({name: tallies[name] for name in methods if name in tallies}, class_names),
        _evidence=Evidence(
            risk=recipe.risk,
            classes=problem.classes,
            scored=scored,
            spread=spread if problem.classes else np.sqrt(spread),
            convergence=seen.convergence,
            doubtful=by_place.list_doubtful(lead, places, examples.captions)
            if places
            else list_doubtful(seen.sampled, lead, problem.labels, examples.captions, class_names),
            over=problem.over,
        ),
    )


def _check_size(problem: Problem, record: Record[Fit] | None, coverage: float) -> None:
    count = len(problem.rows)
    if record is None:
        fits.check_rows(count, math.ceil(fits.fewest_rows(coverage) * FOLDS / (FOLDS - 1)), coverage)
    elif count < FEWEST_ROWS:
        raise InputError(f"{count} labelled rows are too few to evaluate on. Give at least {FEWEST_ROWS}.")
    elif bool(problem.places) != bool(record.over):
        raise InputError(
            f"the calibration is for {record.over or ROWS}, but on these inputs the model answers for {problem.over}. "
            "Calibrate on inputs of this shape."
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


def _recipe(record: Record[Fit] | None, **asked: Any) -> Recipe:
    """A calibration fixes all but the risk."""
    asked = {name: value for name, value in asked.items() if value is not None}
    if record is None:
        return Recipe(**asked)
    fit = record.monte_carlo
    fixed = {
        "sets": getattr(fit, "sets", None) or "lac",
        "head": record.head,
        "max_error": fit.risk and fit.risk.max_error,
    }
    for name in (name for name in fixed if asked.get(name, fixed[name]) != fixed[name]):
        raise OptionError(
            f"the calibration was not made with {name} {asked[name]}. Leave that out, or calibrate again."
        )
    return Recipe(**{"risk": record.risk, **asked, **fixed})


def _novelty_flags(record: Record[Fit]) -> dict[str, object]:
    """A user who kept the rows out of one file wants them out of the next. Version 1 had no such choice."""
    if record.over:
        return {}
    if record.novelty is None:
        return {"no_novelty": record.version > 1}
    return {"false_alarm": None if (rate := record.novelty.false_alarm) == DEFAULT_FALSE_ALARM else rate}


def _flags(sampled: bool, settings: Settings, recipe: Recipe) -> dict[str, object]:
    """The options of `calibrate` for one of the two methods, as it was measured."""
    task = (
        settings.task if isinstance(settings.task, str) else [f"{name}={each}" for name, each in settings.task.items()]
    )
    extras = settings.extras()
    flags: dict[str, object] = {"method": MC if sampled else ONE_PASS, "task": None if task == "auto" else task}
    flags |= {"risk": recipe.risk, "max_error": recipe.max_error, "head": recipe.head}
    flags |= {"sets": None if recipe.sets == "lac" else recipe.sets}
    if not sampled:
        return flags | {name: extras.get(name) for name in ("rows", "precision")}
    flags |= {"sites": settings.sites or "auto", "samples": settings.samples, "rate": settings.rate}
    return (
        flags | {"tolerance": settings.tolerance, "min_samples": settings.tolerance and settings.min_samples} | extras
    )
