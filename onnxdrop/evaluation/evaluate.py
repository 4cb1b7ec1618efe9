"""Judging Monte Carlo uncertainty against what one plain pass gives."""

import math
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from onnxdrop import model_io
from onnxdrop.calibration.examples import Examples, label_column, open_unlabelled
from onnxdrop.calibration.observing import Observed, observe, with_taps
from onnxdrop.calibration.problem import STATISTICS, Problem, load_problem, with_output
from onnxdrop.calibration.recipe import check_recipe, find_features
from onnxdrop.data.label_tables import in_rows_order
from onnxdrop.data.opening import Inputs, PathLike
from onnxdrop.errors import InputError, OptionError
from onnxdrop.evaluation import dense
from onnxdrop.evaluation.comparison import METHODS, MOST_RESAMPLES, compare, verdict
from onnxdrop.evaluation.cross_fit import FOLDS, CrossFit, Measured
from onnxdrop.evaluation.deploying import deploying_command
from onnxdrop.evaluation.evaluation import Evaluation
from onnxdrop.evaluation.evidence import ChartData, list_doubtful
from onnxdrop.evaluation.groups import check_groups, column_cells, groups
from onnxdrop.evaluation.objects import JudgedObjects
from onnxdrop.evaluation.thumbnails import thumbnails
from onnxdrop.evaluation.unknown import detections
from onnxdrop.fits.features import Features
from onnxdrop.fits.fit import check_rows, fewest_rows
from onnxdrop.fits.guarantees import guarantee, sharing
from onnxdrop.fits.scaling import FEW_ERRORS
from onnxdrop.notices import Notices
from onnxdrop.options import FOR_EVALUATE
from onnxdrop.options.declaring import changed_in
from onnxdrop.options.keywords import with_keywords
from onnxdrop.passes.find import has_dropout
from onnxdrop.predict.predictor import Predictor
from onnxdrop.predict.resolving import CalibrationSource, record_of
from onnxdrop.predict.survey import RATES, WreckedError, survey
from onnxdrop.progress import Progress, no_progress
from onnxdrop.signature import Array
from onnxdrop.tasks.common.choosing import plainest_task
from onnxdrop.tasks.common.task import PIXELS, ROWS

FEWEST_ROWS: Final = 10
# A whole run that is this brief is timed again: one stall would swamp it.
BRIEF_SECONDS = 0.1


class _Run(NamedTuple):
    """`seen` holds the labelled rows, and `every` the out-of-distribution ones after them."""

    predictor: Predictor
    seen: Observed
    every: Observed
    seconds: Array
    features: Features | None


@with_keywords(FOR_EVALUATE)
def evaluate(
    model: model_io.Source,
    inputs: Inputs,
    labels: ArrayLike | PathLike,
    *,
    calibration: CalibrationSource = None,
    ood: Inputs | None = None,
    by: str | ArrayLike | None = None,
    output: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Evaluation:
    """Measure MC dropout and one plain pass on labelled rows, and say which is better.

    The arguments are those of `calibrate`, and:
        calibration: fixes the sampling settings, and holds both methods' fits. Without it, they are cross-fitted.
        ood: rows from outside the model's domain, in any form that `inputs` takes.
        by: a column of `inputs`, or an array, that puts each row in a group.
    """
    predictor, notices = Predictor(model, with_output(options, output), record_of(calibration)), Notices()
    grouped = _keeping(predictor, by, inputs)
    problem = load_problem(predictor, inputs, labels, notices, **grouped)
    predictor = problem.named(predictor)
    _check(predictor, problem, has_ood=ood is not None)
    cells = _groups_of(in_rows_order(by, problem.examples.wanted(), notices, "the groups"), problem)
    unknown = None if ood is None else open_unlabelled(predictor, ood, label_column(labels, inputs), grouped)

    try:
        predictor, _ = survey(predictor, problem.examples.source, STATISTICS)
    except WreckedError:
        # The figures are there to show what that costs.
        predictor = predictor.with_options({"rate": min(RATES)})
        notices.add("wrecked", f"dropout wrecks the model's answers even at the lowest usual rate, {min(RATES):g}.")
    predictor, seen, every, seconds, features = _measure(predictor, problem, unknown, progress or no_progress)
    warnings = problem.check_agreement(seen.plain)

    record, decision, settings = predictor.calibration, predictor.options.decision, predictor.engine.settings
    count, ood_rows, label_sample = len(problem.positions), unknown.count if unknown else 0, problem.label_sample
    methods = [name for name in METHODS if name.startswith("one_pass") or not settings.one_pass]
    cross_fit = CrossFit(problem, every, record, decision, features, settings.seed)
    measured = {method: cross_fit.measure(method, deployed=method == methods[-1]) for method in methods}
    resamples, lead = MOST_RESAMPLES if problem.over == ROWS else dense.RESAMPLES, measured[methods[-1]]
    assert lead.fit is not None
    measures = {method: each.metrics for method, each in measured.items()}
    comparisons = compare(measures, len(problem.rows), ood_rows, settings.seed, resamples)
    if settings.one_pass:
        word, summary = "one pass", "one pass. The calibration draws no samples: to compare with MC, leave it out."
    else:
        word, summary = verdict(problem.classes, comparisons, seconds[0] / seconds[1], decision)
    source, sampled = problem.examples.source, word == "better"
    command = deploying_command(
        predictor, source, model=model, inputs=inputs, labels=labels, output=output, sampled=sampled
    )
    notices = Notices(notices, source.notices, unknown.source.notices if unknown else (), predictor.notices)
    _tell_of_the_figures(predictor, problem, lead, notices)

    tallies = dict(zip(("monte_carlo", "one_pass"), seen.tallies, strict=False)) if problem.over == PIXELS else {}
    return Evaluation(
        verdict=word,
        summary=f"{summary} To deploy {'MC' if sampled else 'one pass'}: {command}",
        task=plainest_task(problem.fit.calibrator, problem.over),
        output=problem.output,
        rows=count,
        ood_rows=ood_rows,
        coverage=decision.coverage,
        settings=_settings(predictor),
        cross_fitted=record is None,
        metrics=comparisons,
        seconds={"one_pass": float(seconds[1]), "monte_carlo": float(seconds[0])},
        warnings=tuple(warnings),
        notices=tuple(notices),
        risk=decision.risk,
        ood_scores=detections(cross_fit.ood_scores(methods), count, ood_rows, settings.seed) if ood_rows else {},
        groups={} if cells is None else groups(cells, lead.scored, label_sample),
        over=problem.over,
        guarantee=guarantee(lead.fit, record.over or ROWS if record else problem.over, decision.coverage),
        by_class=lead.judged.figures(predictor.card.class_names or problem.folder_names) if lead.judged else {},
        class_iou=dense.class_iou(
            {name: tallies[name] for name in methods if name in tallies}, predictor.card.class_names
        ),
        evidence=_chart_data(predictor, problem, seen, measured, lead),
    )


def _keeping(predictor: Predictor, by: object, inputs: Inputs) -> dict[str, Any]:
    """The reading options that put the column of the groups first among those that are kept."""
    if not isinstance(by, str):
        return {}
    if isinstance(inputs, Mapping):
        raise OptionError("by names a column, but the inputs are arrays. Give an array of the rows' groups.")
    return {"keep_columns": ",".join(filter(None, (by, predictor.options.reading.keep_columns)))}


def _groups_of(by: str | ArrayLike | None, problem: Problem) -> Array | None:
    if by is None:
        return None
    if problem.annotations:
        raise OptionError("--by is not for a detector. Evaluate the images of each group by themselves.")
    cells = check_groups(
        column_cells(by, problem.examples) if isinstance(by, str) else np.asarray(by), problem.examples.count
    )
    return cells if problem.label_sample else cells[problem.positions]


def _check(predictor: Predictor, problem: Problem, *, has_ood: bool) -> None:
    record, decision, count = predictor.calibration, predictor.options.decision, len(problem.rows)
    if problem.over != ROWS and has_ood:
        raise OptionError(
            f"--ood needs one answer a row, but the model has one for each of a row's {problem.over}. Leave it out."
        )
    if record is None:
        check_rows(count, math.ceil(fewest_rows(decision.coverage) * FOLDS / (FOLDS - 1)), decision.coverage)
        check_recipe(decision, problem, 1 - 1 / FOLDS)
    elif count < FEWEST_ROWS:
        raise InputError(f"{count} labelled rows are too few to evaluate on. Give at least {FEWEST_ROWS}.")
    elif (problem.over != ROWS) != bool(record.over):
        raise InputError(
            f"the calibration is for {record.over or ROWS}, but on these inputs the model answers for {problem.over}. "
            "Calibrate on inputs of this shape."
        )
    elif problem.columns != record.columns:
        raise InputError(
            f"the calibration is for {record.columns} values a row, but these inputs give {problem.columns}. "
            "Calibrate on inputs of this shape."
        )


def _measure(predictor: Predictor, problem: Problem, unknown: Examples | None, progress: Progress) -> _Run:
    """The calibration's own taps come first. The logits give the energy of unknown rows."""
    record, features = predictor.calibration, find_features(predictor, problem)
    logits = features.logits if features and unknown else None
    taps = (record.novelty.taps if record.novelty else ()) if record else (features.taps if features else ())
    predictor = with_taps(predictor, problem, (*taps, logits) if logits and logits not in taps else taps)
    settings = predictor.engine.settings
    logits = dict(zip(settings.taps, settings.tapped, strict=True)).get(logits or "")

    share = problem.examples.count / (problem.examples.count + (unknown.count if unknown else 0))
    seen = every = observe(predictor, problem, lambda done: progress(done * share), converge=True, logits=logits)
    seconds = seen.seconds
    for _ in range(3 if seconds.sum() < BRIEF_SECONDS else 0):
        seconds = np.minimum(seconds, observe(predictor, problem).seconds)
    if unknown:
        every = seen.before(
            observe(predictor, problem, lambda done: progress(done * (1 - share)), others=unknown, logits=logits)
        )
    return _Run(predictor, seen, every, seconds, features)


def _tell_of_the_figures(predictor: Predictor, problem: Problem, measured: Measured, notices: Notices) -> None:
    record, risk, lead = predictor.calibration, predictor.options.decision.risk, measured.scored
    if measured.fit and (
        rare := sharing(measured.fit, predictor.options.decision.coverage, predictor.card.class_names)
    ):
        notices.add("shared-threshold", rare if record else f"in a fold's fit, {rare}")
    if risk and lead.abstain is not None and lead.abstain.all():
        notices.add("few-rows", f"these rows are too few to show a risk of {risk:g}, so all abstain. Give more rows.")
    if problem.classes and not problem.annotations and (errors := int(lead.risk.sum())) < FEW_ERRORS:
        notices.add(
            "few-errors",
            f"the model is wrong on {errors} of the {problem.over}, too few for reliable intervals. Give more rows.",
        )
    if problem.label_sample:
        notices.add("basis", dense.basis(problem.label_sample))
    if record and record.over and record.over != problem.over:
        notices.add(
            "basis", f"the calibration's coverage is over {record.over}, and these figures are over {problem.over}."
        )


def _settings(predictor: Predictor) -> dict[str, Any]:
    used = predictor.engine.settings
    sites = used.sites or ("none" if used.one_pass else "existing" if has_dropout(predictor.model) else "auto")
    if (basis := predictor.engine.prepared.basis).is_trained:
        sites = basis.spec
    always = {
        "samples": used.samples,
        "seed": used.seed,
        "sites": sites,
        "rate": used.rate,
        "tolerance": used.tolerance,
    }
    return always | {
        name: value for name, value in changed_in(used).items() if name not in (*always, "task", "outputs")
    }


def _chart_data(
    predictor: Predictor, problem: Problem, seen: Observed, measured: Mapping[str, Measured], lead: Measured
) -> ChartData:
    captions = problem.examples.captions
    spread = lead.judged.spread() if isinstance(lead.judged, JudgedObjects) else seen.sampled.spread.mean(axis=1)
    if isinstance(lead.judged, JudgedObjects):
        doubtful = lead.judged.doubtful(problem.positions, captions)
    elif problem.label_sample:
        doubtful = dense.list_doubtful(lead.scored, problem.label_sample, captions)
    else:
        doubtful = list_doubtful(
            seen.sampled, lead.scored, problem.labels, problem.positions, captions, predictor.card.class_names
        )
    return ChartData(
        risk=predictor.options.decision.risk,
        classes=problem.classes,
        scored={method: each.scored for method, each in measured.items()},
        spread=spread if problem.classes else np.sqrt(spread),
        convergence=seen.convergence,
        doubtful=doubtful.lines,
        thumbnails=thumbnails(problem.examples, predictor.engine.inputs, doubtful.rows),
        confusion=lead.judged.confusion(predictor.card.class_names) if lead.judged else [],
        over=problem.over,
    )
