"""Fitting a calibration to labelled rows."""

from collections.abc import Mapping
from typing import Any, Final

import numpy as np
from numpy.typing import ArrayLike

from onnxdrop import model_io
from onnxdrop.calibration.choices import choose
from onnxdrop.calibration.observing import Observed, observe, with_taps
from onnxdrop.calibration.problem import STATISTICS, Problem, load_problem, with_output
from onnxdrop.calibration.recipe import Features, check_recipe, fit_method, fit_novelty
from onnxdrop.data.opening import Inputs, PathLike
from onnxdrop.data.remembering import how_read
from onnxdrop.errors import OptionError
from onnxdrop.fits import reference
from onnxdrop.fits.digest import InputDigest
from onnxdrop.fits.features import find_inner, is_hidden
from onnxdrop.fits.fit import Fit, Ints, check_rows, fewest_rows, split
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

# A copy in the bank makes its row seem usual, so this share of repeated rows draws a notice.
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
    fits a temperature or a variance model. The other half sets the conformal thresholds. The seed splits them.

    Args:
        inputs: as for `infer`.
        labels: an array, a file, or the name of a column of `inputs`. Classes are indices, or are in `class_names`.
            A model with a class for each pixel takes masks: a folder, or [rows, height, width]. One with a class for
            each token takes a list for each row, by token or by word.
        output: the output that the labels belong to, if there are several.
        progress: gets the share of the work done since its last call.
    """
    advance, of_the_files, of_the_fit = progress or no_progress, Notices(), Notices()
    predictor = Predictor(model, _as_it_will_be_used(with_output(options, output)))
    decision = predictor.options.decision
    problem = load_problem(predictor, inputs, labels, of_the_files)
    check_recipe(decision, problem)
    check_rows(len(problem.rows), fewest_rows(decision.coverage), decision.coverage)
    halves = split(problem.rows, predictor.options.sampling.seed)

    predictor, _ = survey(_for_one_output(predictor, problem), problem.examples.source, STATISTICS)
    choices = choose(predictor, problem, halves[0], advance, of_the_fit)
    predictor.engine.release()
    predictor = predictor.with_options(choices.options)
    features = _features(predictor, problem)
    predictor = with_taps(predictor, problem, (features.tensor,) if features else ())

    plain_too = not predictor.options.sampling.one_pass
    seen = observe(predictor, problem, lambda done: advance(done * choices.share_left), plain_too=plain_too)
    of_the_fit.merge(problem.check_agreement(seen.plain))
    bank = fit_novelty(decision, seen, features, halves[0])
    _tell_of_the_bank(decision, problem, bank, of_the_fit)
    record = _fitted(predictor, problem, seen, bank, halves, choices.trials, of_the_fit)
    return Calibration(record, Notices(of_the_files, problem.examples.source.notices))


def _as_it_will_be_used(asked: Mapping[str, Any]) -> dict[str, Any]:
    """Rows are keyed as they will be when the calibration is applied: by their content."""
    if not isinstance(asked.get("sites"), str | None):
        raise OptionError(f"sites must be one string, such as 'ffn=0.1,head', but is {asked['sites']!r}.")
    has_no_keys = asked.get("shared_masks") or asked.get("method") == ONE_PASS
    return {"calibrated": True, "row_keys": None if has_no_keys else CONTENT, **asked}


def _for_one_output(predictor: Predictor, problem: Problem) -> Predictor:
    """With its task spelled out, so that a stored calibration does not follow a later guess."""
    task = predictor.options.sampling.task
    task = task if isinstance(task, str) else task.get(problem.output, AUTO)
    if task == AUTO:
        task = predictor.task_of(problem.output).name
    predictor.engine.release()
    return predictor.with_options({"task": task, "outputs": [problem.output]})


def _features(predictor: Predictor, problem: Problem) -> Features | None:
    if not predictor.options.decision.novelty or problem.label_sample:
        return None
    tensor = find_inner(predictor.model, problem.output).features
    return Features(tensor, is_hidden(predictor.model, tensor)) if tensor else None


def _tell_of_the_bank(decision: Decision, problem: Problem, bank: Novelty | None, notices: Notices) -> None:
    if not decision.novelty:
        if decision.false_alarm != DEFAULT_FALSE_ALARM:
            notices.add("no-effect", "--false-alarm has no effect with --no-novelty.")
    elif problem.label_sample:
        notices.add(
            "no-novelty", f"a calibration of {problem.over} has no novelty, and nothing for `drift` to compare with."
        )
    elif not bank:
        notices.add(
            "no-novelty",
            "rows get no novelty: the model has no last features of one size, or no hidden layer and under 40 rows.",
        )
    elif bank.false_alarm > decision.false_alarm != DEFAULT_FALSE_ALARM:
        notices.add(
            "false-alarm",
            f"a bank of {bank.rows:,} rows cannot hold a false-alarm rate of {decision.false_alarm:g}, so the rate is "
            f"{bank.false_alarm:g}.",
        )
    hashes = problem.examples.hashes
    if (repeats := len(hashes) - len(np.unique(hashes))) > _FEW_REPEATS * len(hashes):
        notices.add(
            "repeated-rows",
            f"{repeats:,} of the {len(hashes):,} rows repeat another. Unless new rows will repeat these as often, "
            "the coverage, the risk and the false-alarm rate do not hold: leave out copies, such as oversampled rows.",
        )


def _fitted(
    predictor: Predictor,
    problem: Problem,
    seen: Observed,
    bank: Novelty | None,
    halves: tuple[Ints, Ints],
    trials: list[Trial],
    notices: Notices,
) -> Record[Fit]:
    decision, settings, names = predictor.options.decision, predictor.engine.settings, predictor.card.class_names
    (tuning, held_out), label_sample = halves, problem.label_sample
    measured = bank.measure(seen.features) if bank and seen.features is not None else {}
    fit = fit_method(decision, problem, seen.sampled, seen.plain, halves, measured.get("novel"))
    baseline = fit_method(decision, problem, seen.plain, seen.sampled, halves, measured.get("novel"))
    if decision.risk and fit.risk:
        fit.risk.check(decision.risk)
    notices.merge(predictor.notices)
    if label_sample:
        signals = {}
        notices.merge(label_sample.notices(fit, seen.sampled, held_out, decision.coverage, names))
    else:
        signals = reference.signals(fit, seen.sampled, measured.get("novelty"))
        sampled = not settings.one_pass
        notices.merge(
            fit.notices(seen.sampled, problem.labels, tuning, decision.coverage, risk=decision.risk, sampled=sampled)
        )
    is_scalar = sum(values.size for values in problem.first.inputs.values()) == len(problem.first.rows)
    return Record(
        model_hash=predictor.engine.model_hash,
        output=problem.output,
        columns=problem.columns,
        rows=len(problem.rows),
        seed=settings.seed,
        coverage=decision.coverage,
        sampling=stored_sampling(settings),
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
        reference=reference.pack({name: values[held_out] for name, values in signals.items()}, blur=is_scalar) or None,
        novelty=bank,
        over=problem.over if label_sample else None,
        ignore_index=decision.ignore_index,
        output_covers=decision.output_covers,
    )
