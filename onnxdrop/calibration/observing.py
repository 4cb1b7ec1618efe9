"""Running the model over the rows, with dropout and without, and keeping what the fits and metrics need."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxdrop.calibration.examples import Examples
from onnxdrop.calibration.label_sample import LabelSample, Tally
from onnxdrop.calibration.objects import observe_objects
from onnxdrop.calibration.problem import Problem
from onnxdrop.engine.layout import Layout
from onnxdrop.errors import InputError, ModelError
from onnxdrop.fits.classifier import ClassifierFit
from onnxdrop.fits.dense import classes_last
from onnxdrop.fits.features import MOST_FEATURES
from onnxdrop.fits.fit import Ints, Raw
from onnxdrop.fits.tables import centers, from_estimate
from onnxdrop.predict.loop import Loop
from onnxdrop.predict.predictor import Outcome, Predictor, Request
from onnxdrop.progress import Progress, no_progress
from onnxdrop.signature import Array
from onnxdrop.tasks.common.estimate import Estimate, Floats, class_axis_of, rows_first, take_estimate
from onnxdrop.tasks.common.task import Task


@dataclass(frozen=True)
class Observed:
    """Both kinds of prediction, in the rows' order, and the seconds that each took.

    Attributes:
        convergence: the uncalibrated log loss or RMSE, by the number of samples used. Empty unless asked for.
        taps: the mean of each, as far as they have a fixed, bounded size.
        energy: minus the log of the sum of the exponentials of a plain pass's logits, if those can be had.
        tallies: for pixels or tokens, the exact counts of the sampled and of the plain answers.
        strata: the predictions for the strata of a sample of pixels or tokens.
    """

    sampled: Raw
    plain: Raw
    seconds: Floats
    convergence: dict[int, float]
    taps: tuple[Array, ...]
    energy: Floats | None
    tallies: tuple[Array, ...] = ()
    strata: "Observed | None" = None

    def of(self, *, sampled: bool) -> Raw:
        return self.sampled if sampled else self.plain

    def before(self, other: "Observed") -> "Observed":
        """With the other's rows after these."""

        def joined(one: Array | None, two: Array | None) -> Array | None:
            return None if one is None or two is None or one.shape[1:] != two.shape[1:] else np.concatenate([one, two])

        raws = Raw.join([self.sampled, other.sampled]), Raw.join([self.plain, other.plain])
        return Observed(
            *raws, self.seconds, {}, _leading(map(joined, self.taps, other.taps)), joined(self.energy, other.energy)
        )


def _leading(taps: Iterable[Array | None]) -> tuple[Array, ...]:
    """Those before the first that is missing."""
    return tuple(tap for tap in itertools.takewhile(lambda tap: tap is not None, taps) if tap is not None)


def with_taps(predictor: Predictor, problem: Problem, taps: tuple[str, ...]) -> Predictor:
    """One with these taps, unless they would change what a row is."""

    def outline(layout: Layout) -> object:
        return layout.inputs, layout.rows, bool(layout.whole)

    if taps == predictor.options.sampling.taps:
        return predictor
    predictor.engine.release()
    with contextlib.suppress(ModelError, InputError):
        tapped = predictor.with_options({"taps": taps})
        if outline(tapped.engine.layout(problem.first.inputs)) == outline(problem.layout):
            return tapped
    return predictor


def observe(
    predictor: Predictor,
    problem: Problem,
    progress: Progress = no_progress,
    *,
    others: Examples | None = None,
    converge: bool = False,
    only: Ints | None = None,
    logits: str | None = None,
    plain_too: bool = True,
) -> Observed:
    """For the problem's rows, or just the samples of those at the positions `only`, or for all of some `others`.

    For pixels or tokens, the predictions are those of the problem's sample, and `converge` asks for the tallies in its
    stead: every sample of every pixel is too much to hold.

    Args:
        progress: gets the share of the rows done since its last call.
        logits: the output or tap that has them.
        plain_too: without it, the samples stand for the plain pass.
    """
    examples = others or problem.examples
    positions = np.arange(others.count) if others else problem.positions if only is None else only
    is_wanted = np.zeros(examples.count, bool)
    is_wanted[positions] = True
    if problem.annotations:
        is_annotated, has_plain = problem.annotations.is_annotated, plain_too and only is None
        sampled, plain, seconds = observe_objects(predictor, examples, is_wanted, is_annotated, progress, has_plain)
        return Observed(sampled, plain, seconds, {}, (), None)
    request = Request(
        keep_samples=converge and not problem.label_sample, plain_too=plain_too and only is None, lists=False
    )
    loop = Loop(predictor, request, lambda rows: progress(rows / examples.count))
    outcomes = loop.outcomes(examples.source, lambda batch: is_wanted[batch.rows])
    if problem.label_sample:
        return _observe_dense(predictor, outcomes, problem, problem.label_sample, only, with_tallies=converge)
    return _observe_rows(predictor, outcomes, problem, is_wanted, logits, converge=converge)


def _observe_rows(
    predictor: Predictor,
    outcomes: Iterator[Outcome],
    problem: Problem,
    is_wanted: Array,
    logits: str | None,
    *,
    converge: bool,
) -> Observed:
    output, settings, task = problem.output, predictor.engine.settings, predictor.task_of(problem.output)
    counts = sorted({round(each) for each in np.geomspace(1, settings.samples, 16).tolist()}) if converge else []
    positions, sampled, plain, taps, energies = [], [], [], [], []
    totals, seconds = np.zeros(len(counts)), np.zeros(2)
    for outcome in outcomes:
        rows, estimate, passed = outcome.batch.rows, outcome.estimates[output], outcome.plain
        positions.append(rows)
        sampled.append(from_estimate(estimate, output, problem.fit.head))
        taps.append([tap.astype(np.float32) if tap.shape[1] <= MOST_FEATURES else None for tap in estimate.taps])
        seconds += outcome.seconds
        if passed:
            axis, whole = estimate.row_axis, from_estimate(estimate, output)
            center = centers(_as_table(passed[output], axis, whole), task)
            plain.append(sampled[-1] if settings.one_pass else problem.fit.read(center, np.zeros_like(whole.spread)))
            if logits:
                values = _as_table(passed[logits], axis, whole).astype(np.float64)
                # One logit is the difference of two.
                values = values if values.shape[1] > 1 else values * [-0.5, 0.5]
                energies.append(-np.logaddexp.reduce(values, axis=1))
        if converge:
            counted = take_estimate(estimate, np.flatnonzero(is_wanted[rows]))
            totals += _running_losses(
                counted, problem, task, np.searchsorted(problem.positions, rows[is_wanted[rows]]), counts
            )

    # Rows that mix come with others that were not asked for.
    rows = np.concatenate(positions)
    order = np.argsort(rows)[is_wanted[np.sort(rows)]]
    joined = [_joined(parts, rows, output).take(order) for parts in (sampled, plain or sampled)]
    means = totals / len(order) if problem.classes else np.sqrt(totals / len(order))
    tables = _leading(_whole_tap(parts, len(rows), order) for parts in zip(*taps, strict=True))
    energy = np.concatenate(energies)[order] if energies else None
    return Observed(joined[0], joined[1], seconds, dict(zip(counts, means.tolist(), strict=True)), tables, energy)


def _whole_tap(parts: Sequence[Array | None], rows: int, order: Ints) -> Array | None:
    usable = [part for part in parts if part is not None]
    if sum(map(len, usable)) != rows or len({part.shape[1] for part in usable}) != 1:
        return None
    table = np.concatenate(usable)
    return table[order] if np.isfinite(table).all() else None


def _observe_dense(
    predictor: Predictor,
    outcomes: Iterator[Outcome],
    problem: Problem,
    label_sample: LabelSample,
    only: Ints | None,
    *,
    with_tallies: bool,
) -> Observed:
    output, task = problem.output, predictor.task_of(problem.output)
    tallies = [Tally(label_sample, problem.columns) for _ in range(2)] if with_tallies and problem.classes else []
    samples = [label_sample, *([label_sample.strata] if label_sample.strata and only is None else [])]
    tables: list[list[Floats]] = []
    seconds = np.zeros(2)
    for outcome in outcomes:
        rows, estimate = outcome.batch.rows, outcome.estimates[output]
        fields, axis = rows_first(estimate), problem.target_axis or class_axis_of(estimate)
        seconds += outcome.seconds
        # All are [rows, *grid, columns]: the two fields that the fit reads, and what a plain pass gives.
        center, spread = (fields[name] for name in problem.fit.reads)
        found = [classes_last(center, axis), classes_last(spread, None if problem.classes else axis)]
        if outcome.plain:
            values, rows_at = outcome.plain[output], estimate.row_axis
            found.append(classes_last(values[None] if rows_at is None else np.moveaxis(values, rows_at, 0), axis))
        tables = tables or [[np.zeros((len(each.owner), part.shape[-1])) for part in found] for each in samples]
        _check_places(found[::2], tables[0][0].shape[1], rows, output, has_logits=problem.classes)
        for at, row in enumerate(rows.tolist()):
            for sample, own in zip(samples, tables, strict=True):
                part, cells = sample.located(row, found[0].shape[1:-1])
                for table, values in zip(own, found, strict=True):
                    table[part] = values[at][cells]
            if tallies and part.stop > part.start:
                truth = label_sample.truth.labels(row)
                tallies[0].add(row, truth, _likeliest(found[0][at], None))
                tallies[1].add(row, truth, _likeliest(found[2][at], task))

    def observed(center: Floats, spread: Floats, passed: Floats | None = None) -> Observed:
        sampled = Raw(center, spread) if only is None else Raw(center, spread).take(label_sample.of(only))
        if passed is None or predictor.engine.settings.one_pass:
            return Observed(sampled, sampled, seconds, {}, (), None)
        return Observed(sampled, Raw(centers(passed, task), 0 * spread), seconds, {}, (), None)

    strata = observed(*tables[1]) if len(tables) > 1 else None
    return replace(observed(*tables[0]), tallies=tuple(each.counts for each in tallies), strata=strata)


def _check_places(found: Sequence[Array], columns: int, rows: Ints, output: str, *, has_logits: bool) -> None:
    if found[0].shape[-1] != columns:
        raise ModelError(f"the classes of output {output!r} differ between rows, so it cannot be calibrated.")
    # A logit of minus infinity is no fault.
    flags = (values < np.inf if has_logits else np.isfinite(values) for values in found)
    sound = np.all([each.all(axis=tuple(range(1, each.ndim))) for each in flags], axis=0)
    if not sound.all():
        raise InputError(
            f"output {output!r} is NaN or infinite on row {rows[~sound].min()} (counting from 0). Check its input, "
            "or leave it out."
        )


def _likeliest(values: Array, task: Task | None) -> Array:
    """The class at each place, from probabilities or from the values of a `task`, with the classes last."""
    if values.shape[-1] > 1:
        return np.asarray(values.argmax(axis=-1))
    return np.asarray((values if task is None else centers(values, task))[..., 0] > 0.5, np.int64)


def _as_table(values: Array, row_axis: int | None, like: Raw) -> Array:
    return (values if row_axis is None else np.moveaxis(values, row_axis, 0)).reshape(like.center.shape)


def _joined(parts: Sequence[Raw], rows: Ints, output: str) -> Raw:
    if len({part.center.shape[1] for part in parts}) > 1:
        raise ModelError(f"the size of output {output!r} differs between rows, so it cannot be calibrated.")
    raw = Raw.join(parts)
    if len(bad := rows[~np.isfinite(np.hstack([each for each in raw if each is not None])).all(axis=1)]):
        raise InputError(
            f"output {output!r} is NaN or infinite on {len(bad)} of {len(rows)} rows, first on row {bad.min()} "
            "(counting from 0). Check the inputs of those rows, or leave them out."
        )
    return raw


def _running_losses(estimate: Estimate, problem: Problem, task: Task, rows: Ints, counts: Sequence[int]) -> Floats:
    """For each count, the rows' total log loss or squared error, with the mean of so many samples."""
    kept, labels = rows_first(estimate)["samples"], problem.labels[rows]
    sums = centers(np.nan_to_num(kept.reshape(*kept.shape[:2], -1)), task).cumsum(axis=1)
    used, unsampled = np.maximum(estimate.samples_used, 1), (estimate.samples_used == 0)[:, None]
    center = from_estimate(estimate, problem.output).center
    means = (
        np.where(unsampled, center, sums[np.arange(len(n)), n - 1] / n[:, None]) for n in np.minimum.outer(counts, used)
    )
    if issubclass(problem.fit, ClassifierFit):
        return np.array([problem.fit.unfitted().losses(Raw(mean, mean), labels).sum() for mean in means])
    return np.array([((problem.fit.read(mean, mean).center - labels) ** 2).mean(axis=1).sum() for mean in means])
