"""Running the model over the rows, with dropout and without, and keeping what the fits and metrics need."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

from onnxdrop.calibration import labels as label_forms
from onnxdrop.calibration.classifier import ClassifierFit, of_labels, scores
from onnxdrop.calibration.examples import Examples, Inputs, PathLike, open_labelled
from onnxdrop.calibration.features import MOST_FEATURES
from onnxdrop.calibration.fits import Fit, Ints, Labels, Raw
from onnxdrop.calibration.tables import centers, fit_for, from_estimate
from onnxdrop.data import ReadOptions
from onnxdrop.engine.estimate import Estimate, Floats, rows_first
from onnxdrop.engine.layout import Layout
from onnxdrop.engine.monte_carlo import MonteCarlo, layout_of, plain_with_taps, sampler_for, settings_of, task_of
from onnxdrop.engine.settings import Settings
from onnxdrop.errors import InputError, ModelError, OptionError
from onnxdrop.model_io import Model
from onnxdrop.pipeline.rate import settle_rate
from onnxdrop.pipeline.rows import Rows
from onnxdrop.signature import Array
from onnxdrop.tasks import Task

Progress = Callable[[float], None]


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One output of a model, and labelled rows that fit it. `columns` counts its classes or targets.

    Attributes:
        first: the inputs of the first rows, and the `layout` that they have.
    """

    output: str
    fit: type[Fit]
    columns: int
    examples: Examples
    labels: Labels
    first: dict[str, Array]
    layout: Layout

    @property
    def classes(self) -> bool:
        return self.fit is ClassifierFit

    def warnings(self, plain: Raw) -> list[str]:
        """Labels that are shifted or named in another order look like a model that knows nothing."""
        finding = self.fit.against_chance(plain, self.labels)
        advice = "Check that the labels match the rows, and the model's classes or units."
        return [f"the model {finding}. {advice}"] if finding else []


@dataclass(frozen=True)
class Observed:
    """Both kinds of prediction, in the rows' order, and the seconds that each took.

    Attributes:
        convergence: the uncalibrated log loss or RMSE, by the number of samples used. Empty unless asked for.
        features: the mean of the sampler's first tap, if it has one of a fixed, bounded size.
        energy: minus the log of the sum of the exponentials of a plain pass's logits, if those can be had.
    """

    sampled: Raw
    plain: Raw
    seconds: Floats
    convergence: dict[int, float]
    features: Array | None
    energy: Floats | None

    def before(self, other: "Observed") -> "Observed":
        """With the other's rows after these."""

        def joined(one: Array | None, two: Array | None) -> Array | None:
            return None if one is None or two is None or one.shape[1:] != two.shape[1:] else np.concatenate([one, two])

        raws = Raw.join([self.sampled, other.sampled]), Raw.join([self.plain, other.plain])
        return Observed(
            *raws, self.seconds, {}, joined(self.features, other.features), joined(self.energy, other.energy)
        )


def only_output(output: str | None) -> list[str] | None:
    """`output` as MonteCarlo's `outputs`."""
    if not isinstance(output, str | None):
        raise OptionError(f"output must be the name of one output, but is {output!r:.60}.")
    return None if output is None else [output]


def load_problem(
    sampler: MonteCarlo,
    inputs: Inputs,
    labels: ArrayLike | PathLike,
    options: ReadOptions | None,
    class_names: Sequence[str] | None,
    notices: list[str],
    head: str | None = None,
) -> Problem:
    """Read and check everything, for the only output or the only classifier's, at the cost of the first batch."""
    names = [name for name in sampler.outputs if len(sampler.outputs) == 1 or sampler.tasks[name] == ClassifierFit.task]
    if len(names) != 1:
        raise ModelError(
            f"the model has the outputs {list(sampler.outputs)}. Name the labelled one with --output-name."
        )
    output, fit = names[0], fit_for(sampler.tasks[names[0]], names[0], head)
    examples, written = open_labelled(inputs, labels, sampler.inputs, options, notices)
    settle_rate(sampler, examples.source)
    first = next(Rows(sampler, notices).windows(examples.source))[0]
    columns = from_estimate(sampler.run(first.inputs)[output], output, head).center.shape[1]
    columns = task_of(sampler, output).class_count(columns) or columns
    encoded = label_forms.encode(written, examples.count, fit is ClassifierFit, columns, class_names, notices)
    layout = layout_of(sampler, first.inputs)
    return Problem(
        output=output, fit=fit, columns=columns, examples=examples, labels=encoded, first=first.inputs, layout=layout
    )


def with_taps(model: Model, settings: Settings, problem: Problem, taps: tuple[str, ...]) -> MonteCarlo:
    """A sampler with these taps, or with those of `settings` if they would change what a row is."""

    def outline(layout: Layout) -> object:
        return layout.inputs, layout.rows, bool(layout.whole)

    with contextlib.suppress(ModelError, InputError):
        sampler = sampler_for(model, replace(settings, taps=taps))
        if outline(layout_of(sampler, problem.first)) == outline(problem.layout):
            return sampler
    return sampler_for(model, settings)


def observe(
    sampler: MonteCarlo,
    problem: Problem,
    examples: Examples,
    progress: Progress,
    *,
    converge: bool = False,
    only: Ints | None = None,
    logits: str | None = None,
    plain_too: bool = True,
) -> Observed:
    """For all rows, or just the samples of those at the positions `only`. `converge` needs the problem's own rows.

    `progress` gets the share of the rows done since its last call. `logits` is the output or tap that has them.
    Without `plain_too`, the samples stand for the plain pass.
    """
    output, settings, count = problem.output, settings_of(sampler), examples.count if only is None else len(only)
    task, features, energies = task_of(sampler, output), [], []
    counts = sorted({round(each) for each in np.geomspace(1, sampler.samples, 16).tolist()}) if converge else []
    positions, sampled, plain, seconds, totals = [], [], [], np.zeros(2), np.zeros(len(counts))
    size = 8 * problem.columns * (sampler.samples if converge else 8)
    for batch in chain.from_iterable(Rows(sampler, []).windows(examples.source, held=lambda n: n * size, only=only)):
        start = time.perf_counter()
        estimate = sampler.run(batch.inputs, batch.rows, converge, lambda done: progress(done / count))[output]
        middle = time.perf_counter()
        positions.append(batch.rows)
        sampled.append(from_estimate(estimate, output, problem.fit.head))
        features += [tap.astype(np.float32) for tap in estimate._taps[:1] if tap.shape[1] <= MOST_FEATURES]
        if plain_too and only is None:
            passed = plain_with_taps(sampler, batch.inputs)
            seconds += (middle - start, time.perf_counter() - middle)
            axis, whole = estimate.row_axis, from_estimate(estimate, output)
            center = centers(_as_table(passed[output], axis, whole), task)
            plain.append(sampled[-1] if settings.one_pass else problem.fit.read(center, np.zeros_like(whole.spread)))
            if logits:
                values = _as_table(passed[logits], axis, whole).astype(np.float64)
                # One logit is the difference of two.
                values = values if values.shape[1] > 1 else values * [-0.5, 0.5]
                energies.append(-np.logaddexp.reduce(values, axis=1))
        if converge:
            totals += _running_losses(estimate, problem, task, batch.rows, counts)
    rows = np.concatenate(positions)
    order = np.argsort(rows) if only is None else np.argsort(rows)[np.isin(np.sort(rows), only)]
    joined = [_joined(parts, rows, output).take(order) for parts in (sampled, plain or sampled)]
    means = totals / count if problem.classes else np.sqrt(totals / count)
    table = np.concatenate(features) if len({each.shape[1] for each in features}) == 1 else None
    table = table[order] if table is not None and len(table) == len(rows) and np.isfinite(table).all() else None
    energy = np.concatenate(energies)[order] if energies else None
    return Observed(joined[0], joined[1], seconds, dict(zip(counts, means.tolist(), strict=True)), table, energy)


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
    means = (np.where(unsampled, center, of_labels(sums, n - 1) / n[:, None]) for n in np.minimum.outer(counts, used))
    if problem.classes:
        return np.array([of_labels(scores(Raw(mean, mean)), labels).sum() for mean in means])
    return np.array([((problem.fit.read(mean, mean).center - labels) ** 2).mean(axis=1).sum() for mean in means])


def idle_notices(tolerance: float | None, min_samples: int | None) -> list[str]:
    return ["--min-samples has no effect without --tolerance."] if tolerance is None and min_samples else []
