"""Fitting a calibration to labelled rows."""

from collections.abc import Mapping
from typing import Any, Final

import numpy as np
from numpy.typing import ArrayLike

from onnxdrop import model_io
from onnxdrop.calibration.choices import choose
from onnxdrop.calibration.observing import Observed, observe, with_taps
from onnxdrop.calibration.problem import STATISTICS, Problem, load_problem, with_output
from onnxdrop.calibration.recipe import check_recipe, find_features, fit_method, fit_novelty
from onnxdrop.cells import listing
from onnxdrop.data.opening import Inputs, PathLike
from onnxdrop.data.remembering import how_read
from onnxdrop.errors import OptionError
from onnxdrop.fits import reference
from onnxdrop.fits.columns import Histogram, columns_of
from onnxdrop.fits.digest import InputDigest
from onnxdrop.fits.features import unseen_inputs
from onnxdrop.fits.fit import Fit, Ints, check_rows, fewest_rows, split
from onnxdrop.fits.guarantees import sharing
from onnxdrop.fits.novelty import Novelty
from onnxdrop.fits.stored import Record, Trial, stored_sampling
from onnxdrop.notices import Notices
from onnxdrop.options import FOR_CALIBRATE
from onnxdrop.options.decision import DEFAULT_FALSE_ALARM, ONE_PASS, Decision
from onnxdrop.options.keywords import with_keywords
from onnxdrop.options.sampling import AUTO, CONTENT
from onnxdrop.predict.calibration import Calibration
from onnxdrop.predict.predictor import Predictor
from onnxdrop.predict.survey import survey
from onnxdrop.progress import Progress, no_progress
from onnxdrop.signature import Array
from onnxdrop.tasks.common.task import ROWS

# A copy among the tuning rows makes its row seem usual, so this share of repeated rows draws a notice.
_FEW_REPEATS: Final = 0.1


@with_keywords(FOR_CALIBRATE)
def calibrate(
    model: model_io.Source,
    inputs: Inputs,
    labels: ArrayLike | PathLike,
    *,
    output: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Calibration:
    """Fit MC dropout's uncertainty to rows that the model was not trained on.

    A random half of the rows chooses the sites and the rate, where the model and the options leave them open, and
    scales the probabilities or fits a variance model. The others set the conformal thresholds. The seed splits them.

    Args:
        inputs: as for `infer`.
        labels: an array, a file, or the name of a column of `inputs`. Classes are indices, or are in `class_names`.
            A model with a class for each pixel takes masks: a folder, or [rows, height, width]. One with a class for
            each token takes a list for each row, by token or by word. A multilabel output takes 0 or 1 for each label,
            or a list of each row's labels. A map of values takes such maps, with NaN where there is none.
            A detector takes COCO's annotations, a folder of YOLO's labels, or for each image rows of a box and a class.
        output: the output that the labels belong to, if there are several.
        progress: gets the share of the work done since its last call.
    """
    advance, of_the_files, of_the_fit = progress or no_progress, Notices(), Notices()
    predictor = Predictor(model, _as_it_will_be_used(with_output(options, output)))
    decision = predictor.options.decision
    problem = load_problem(predictor, inputs, labels, of_the_files)
    predictor = problem.named(predictor)
    check_recipe(decision, problem)
    check_rows(len(problem.rows), fewest_rows(decision.coverage), decision.coverage)
    halves = split(problem.rows, predictor.options.sampling.seed)

    predictor, _ = survey(_for_one_output(predictor, problem), problem.examples.source, STATISTICS)
    choices = choose(predictor, problem, halves[0], advance, of_the_fit)
    predictor.engine.release()
    decided = predictor.whole_task.scoring().decided if predictor.whole_task and problem.annotations else {}
    predictor = predictor.with_options(choices.options | decided)
    features = find_features(predictor, problem) if decision.novelty else None
    predictor = with_taps(predictor, problem, features.taps if features else ())

    plain_too = not predictor.options.sampling.one_pass
    seen = observe(predictor, problem, lambda done: advance(done * choices.share_left), plain_too=plain_too)
    of_the_fit.merge(problem.check_agreement(seen.plain))
    novelty = fit_novelty(decision, seen, features, halves)
    _tell_of_novelty(decision, problem, novelty, of_the_fit)
    unseen = unseen_inputs(predictor.model, problem.output, novelty.taps) if novelty else []
    if unseen := [spec.name for spec in predictor.engine.inputs if spec.name in unseen and spec.row_axis is not None]:
        of_the_fit.add(
            "partial-novelty", f"novelty does not see {listing(unseen)}: the last features do not hold them."
        )
    record = _fitted(predictor, problem, seen, novelty, halves, choices.trials, of_the_fit)
    return Calibration(record, Notices(of_the_files, problem.examples.source.notices))


def _as_it_will_be_used(asked: Mapping[str, Any]) -> dict[str, Any]:
    """Rows are keyed as they will be when the calibration is applied: by their content."""
    if not isinstance(asked.get("sites"), str | None):
        raise OptionError(f"sites must be one string, such as 'ffn=0.1,head', but is {asked['sites']!r}.")
    has_no_keys = asked.get("shared_masks") or asked.get("method") == ONE_PASS
    return {"calibrated": True, "row_keys": None if has_no_keys else CONTENT, **asked}


def _for_one_output(predictor: Predictor, problem: Problem) -> Predictor:
    """With its task spelled out, so that a stored calibration does not follow a later guess."""
    if problem.annotations:
        return predictor
    task = predictor.options.sampling.task
    task = task if isinstance(task, str) else task.get(problem.output, AUTO)
    if task == AUTO:
        task = predictor.task_of(problem.output).name
    predictor.engine.release()
    return predictor.with_options({"task": task, "outputs": [problem.output]})


def _tell_of_novelty(decision: Decision, problem: Problem, novelty: Novelty | None, notices: Notices) -> None:
    if not decision.novelty:
        if decision.false_alarm != DEFAULT_FALSE_ALARM:
            notices.add("no-effect", "--false-alarm has no effect with --no-novelty.")
    elif problem.label_sample:
        notices.add(
            "no-novelty", f"a calibration of {problem.over} has no novelty, and nothing for `drift` to compare with."
        )
    elif not novelty and not problem.annotations:
        notices.add(
            "no-novelty",
            "rows get no novelty: the model has no last features of one size, or under 10 tuning rows differ in them.",
        )
    elif novelty and novelty.false_alarm > decision.false_alarm != DEFAULT_FALSE_ALARM:
        notices.add(
            "false-alarm",
            f"{len(problem.rows):,} rows cannot hold a false-alarm rate of {decision.false_alarm:g}, so the rate is "
            f"{novelty.false_alarm:g}.",
        )
    hashes = problem.examples.hashes
    if (repeats := len(hashes) - len(np.unique(hashes))) > _FEW_REPEATS * len(hashes):
        notices.add(
            "repeated-rows",
            f"{repeats:,} of the {len(hashes):,} rows repeat another. Unless new rows will repeat these as often, "
            "the coverage, the risk and the false-alarm rate do not hold: leave out copies, such as oversampled rows.",
        )


def _histograms(predictor: Predictor, problem: Problem, halves: tuple[Ints, Ints]) -> dict[str, Histogram]:
    """Of a table's columns, from one more reading of its rows."""
    source, specs = problem.examples.source, predictor.engine.inputs
    names = source.opened.context.features
    if not (titles := list(columns_of(problem.first, specs, names))) or problem.examples.largest:
        return {}
    wanted = [problem.positions[half[: reference.MOST_ROWS]] for half in halves]
    found = [{title: list[Array]() for title in titles} for _ in wanted]
    for batch in source:
        columns = columns_of(batch, specs, names)
        for parts, rows in zip(found, wanted, strict=True):
            chosen = np.isin(batch.rows, rows)
            for title in titles:
                parts[title].append(columns[title][chosen])
    return {title: Histogram.fit(*(np.concatenate(parts[title]) for parts in found)) for title in titles}


def _fitted(
    predictor: Predictor,
    problem: Problem,
    seen: Observed,
    novelty: Novelty | None,
    halves: tuple[Ints, Ints],
    trials: list[Trial],
    notices: Notices,
) -> Record[Fit]:
    decision, settings, names = predictor.options.decision, predictor.engine.settings, predictor.card.class_names
    (tuning, held_out), label_sample = halves, problem.label_sample
    measured = novelty.measure(seen.taps) if novelty else {}
    baseline = fit = fit_method(decision, problem, seen, halves, measured.get("novel"), sampled=True)
    if not settings.one_pass:
        baseline = fit_method(decision, problem, seen, halves, measured.get("novel"), sampled=False)
    fit.conformal.threshold(decision.coverage)
    if decision.risk and fit.risk:
        fit.risk.check(decision.risk)
    notices.merge(predictor.notices)
    if not (label_sample and problem.classes):
        notices.merge(fit.notices(seen.sampled, problem.labels, tuning, sampled=not settings.one_pass))
    if rare := sharing(fit, decision.coverage, names):
        notices.add("shared-threshold", rare)
    signals = {} if problem.over != ROWS else reference.signals(fit, seen.sampled, measured.get("novelty"))
    of_held_out = {name: values[held_out] for name, values in signals.items()}
    is_scalar = sum(values.size for values in problem.first.inputs.values()) == len(problem.first.rows)
    return Record(
        model_hash=predictor.engine.model_hash,
        output=problem.output,
        columns=problem.columns,
        rows=len(problem.rows),
        seed=settings.seed,
        coverage=decision.coverage,
        sampling=stored_sampling(settings)
        | ({"outputs": settings.outputs} if problem.annotations and settings.outputs else {}),
        search=tuple(trials),
        notices=tuple(notices),
        monte_carlo=fit,
        one_pass=baseline,
        input_digest=InputDigest.of(problem.examples.hashes),
        row_keys=settings.row_keys,
        reading=how_read(problem.examples.source.opened.context),
        class_names=tuple(names) if names and problem.classes else None,
        method=ONE_PASS if settings.one_pass else None,
        head=decision.head,
        risk=decision.risk,
        reference=reference.pack(of_held_out, has_classes=problem.classes, blur=is_scalar) or None,
        histograms=None if problem.over != ROWS else _histograms(predictor, problem, halves) or None,
        novelty=novelty,
        over=None if problem.over == ROWS else problem.over,
        category_ids=problem.annotations.category_ids if problem.annotations else None,
        target_axis=problem.target_axis,
        ignore_index=decision.ignore_index,
        output_covers=decision.output_covers,
    )
