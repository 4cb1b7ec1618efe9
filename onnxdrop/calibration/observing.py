"""Running the model over the rows, with dropout and without, and keeping what the fits and metrics need."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

from onnxdrop.calibration import labels as label_forms
from onnxdrop.calibration.classifier import ClassifierFit, of_labels, scores
from onnxdrop.calibration.examples import Examples, Inputs, PathLike, open_labelled
from onnxdrop.calibration.fits import Fit, Ints, Labels, Raw
from onnxdrop.calibration.tables import centers, fit_for, from_estimate
from onnxdrop.data import ReadOptions
from onnxdrop.engine.estimate import Estimate, Floats, rows_first
from onnxdrop.engine.monte_carlo import MonteCarlo, task_of
from onnxdrop.errors import InputError, ModelError, OptionError
from onnxdrop.pipeline.rate import settle_rate
from onnxdrop.pipeline.rows import Rows
from onnxdrop.tasks import Task

Progress = Callable[[float], None]


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One output of a model, and labelled rows that fit it. `columns` counts its classes or targets."""

    output: str
    fit: type[Fit]
    columns: int
    examples: Examples
    labels: Labels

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
    """

    sampled: Raw
    plain: Raw
    seconds: Floats
    convergence: dict[int, float]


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
) -> Problem:
    """Read and check everything, for the only output or the only classifier's, at the cost of the first batch."""
    names = [name for name in sampler.outputs if len(sampler.outputs) == 1 or sampler.tasks[name] == ClassifierFit.task]
    if len(names) != 1:
        raise ModelError(
            f"the model has the outputs {list(sampler.outputs)}. Name the labelled one with --output-name."
        )
    output, fit = names[0], fit_for(sampler.tasks[names[0]], names[0])
    examples, written = open_labelled(inputs, labels, sampler.inputs, options, notices)
    settle_rate(sampler, examples.source)
    first = next(Rows(sampler, notices).windows(examples.source))[0]
    columns = from_estimate(sampler.run(first.inputs)[output], output).center.shape[1]
    columns = task_of(sampler, output).class_count(columns) or columns
    encoded = label_forms.encode(written, examples.count, fit is ClassifierFit, columns, class_names, notices)
    return Problem(output=output, fit=fit, columns=columns, examples=examples, labels=encoded)


def observe(
    sampler: MonteCarlo,
    problem: Problem,
    examples: Examples,
    progress: Progress,
    *,
    converge: bool = False,
    only: Ints | None = None,
) -> Observed:
    """For all rows, or just the samples of those at the positions `only`. `converge` needs the problem's own rows.

    `progress` gets the share of the rows done since its last call.
    """
    output, task, count = (
        problem.output,
        task_of(sampler, problem.output),
        examples.count if only is None else len(only),
    )
    counts = sorted({round(each) for each in np.geomspace(1, sampler.samples, 16).tolist()}) if converge else []
    positions, sampled, plain, seconds, totals = [], [], [], np.zeros(2), np.zeros(len(counts))
    size = 8 * problem.columns * (sampler.samples if converge else 8)
    for batch in chain.from_iterable(Rows(sampler, []).windows(examples.source, held=lambda n: n * size, only=only)):
        start = time.perf_counter()
        estimate = sampler.run(batch.inputs, batch.rows, converge, lambda done: progress(done / count))[output]
        middle = time.perf_counter()
        positions.append(batch.rows)
        sampled.append(raw := from_estimate(estimate, output))
        if only is None:
            values = sampler.run_plain(batch.inputs)[output]
            seconds += (middle - start, time.perf_counter() - middle)
            values = values if estimate.row_axis is None else np.moveaxis(values, estimate.row_axis, 0)
            plain.append(Raw(centers(values.reshape(raw.center.shape), task), np.zeros_like(raw.spread)))
        if converge:
            totals += _running_losses(estimate, problem, task, batch.rows, counts)
    rows = np.concatenate(positions)
    order = np.argsort(rows) if only is None else np.argsort(rows)[np.isin(np.sort(rows), only)]
    joined = [_joined(parts, rows, output).take(order) for parts in (sampled, plain or sampled)]
    means = totals / count if problem.classes else np.sqrt(totals / count)
    return Observed(joined[0], joined[1], seconds, dict(zip(counts, means.tolist(), strict=True)))


def _joined(parts: Sequence[Raw], rows: Ints, output: str) -> Raw:
    if len({part.center.shape[1] for part in parts}) > 1:
        raise ModelError(f"the size of output {output!r} differs between rows, so it cannot be calibrated.")
    raw = Raw(*(np.concatenate(field) for field in zip(*parts, strict=True)))
    if len(bad := rows[~(np.isfinite(raw.center).all(axis=1) & np.isfinite(raw.spread).all(axis=1))]):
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
    return np.array([((mean - labels) ** 2).mean(axis=1).sum() for mean in means])


def idle_notices(tolerance: float | None, min_samples: int | None) -> list[str]:
    return ["--min-samples has no effect without --tolerance."] if tolerance is None and min_samples else []
